// Lets the first warp group end each tile early. The second waits before its last steps, and
// multiplies them during the first one's epilogue. The first then multiplies the next tile's first
// steps during the second one's epilogue.
#pragma once

#include <deadline.cuh>

namespace dg::sm90 {

class HeadStart {
 public:
  // The second group also holds the stage before these, so the ring needs one more.
  static constexpr int lead = 3;

  struct Shared {
    // The first group's warps arrive, the second's wait: the tile's last step has been started.
    Mbarrier ended;

    DG_DEVICE void init() {
      if (ptx::lane_index() == 0) ptx::init(&ended, group_warps);
    }
  };

  DG_DEVICE HeadStart(Shared& shared, Waiter& waiter, int warp)
      : shared(shared), waiter(waiter), is_first(warp < group_warps) {}

  // `steps` is the tile's, or 0 for no head start. With fewer steps than stages, the first group
  // could end another tile before the second has seen this one's phase.
  DG_DEVICE void begin_tile(int steps) { left = is_first ? steps : steps - lead; }

  DG_DEVICE void between_steps() {
    if (--left != 0) return;
    if (!is_first) waiter.wait(&shared.ended, phase);
    else if (ptx::elect_one()) ptx::arrive(&shared.ended);
    ptx::sync_warp();
    phase ^= 1;
  }

 private:
  static constexpr int group_warps = 4;

  Shared& shared;
  Waiter& waiter;
  const bool is_first;
  int left = 0;  // steps until this warp arrives or waits
  u32 phase = 0;
};

}  // namespace dg::sm90
