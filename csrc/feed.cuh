// How a kernel uses its source. A source that waits for peers specialises it: gather/source.cuh.
#pragma once

#include <scheduler.cuh>

namespace dg {

template <class Source> inline constexpr int most_stages = 1 << 30;

// The loading thread keeps one, from its first tile to its last.
template <class Source> class PlainFeed {
  using Params = typename Source::Params;

 public:
  DG_DEVICE explicit PlainFeed(const Params& params) : params(params) {}

  // Only a hint, before the grid ahead has ended, for steps that may not be this block's.
  DG_DEVICE static void warm_up(const Params& params, const Work& work) {
    Source(params, work.tile).warm_up(work.k_begin, work.k_end);
  }

  // Every role applies it to each tile that the scheduler gives: a source may reorder them.
  DG_DEVICE static void place(const Params&, Tile&) {}

  // How many ticks `open` may add to the block's own waits.
  DG_DEVICE static constexpr u32 patience(const Params&) { return 0; }

  // A placed tile's loads, once they may start.
  template <class AnyTile> DG_DEVICE Source open(const AnyTile& tile) const {
    return Source(params, tile);
  }

 private:
  const Params& params;
};

template <class Source> struct Feed : PlainFeed<Source> {
  using PlainFeed<Source>::PlainFeed;
};

// What each consumer warp does to a stage that has landed. Only sm90/shifting.cuh does anything.
template <class Source> struct Unpacker {
  static constexpr bool has_work = false;

  struct Shared {
    DG_DEVICE void init() {}
  };

  DG_DEVICE Unpacker(const typename Source::Params&, typename Source::Stage*, Shared&, Waiter&,
                     int /* warp */) {}
  DG_DEVICE void unpack(int /* slot */) const {}
};

}  // namespace dg
