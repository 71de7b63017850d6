// Deals out the tiles by where a block runs, and not by its number.
//
// The SMs of one GPC share a path to L2, on which loads of the same line merge. So a GPC should get
// tiles that lie together, and CUDA promises nothing about which blocks it gets. The grid has a
// block for each SM, and each SM has a seat in the order of the tiles. Two blocks may come to one SM
// in turn, so each claims its SM, and takes another that is unclaimed if it is too late.
#pragma once

#include <deadline.cuh>
#include <scheduler.cuh>

namespace dg::sm90 {

inline constexpr int most_sms = 144;

// They start at zero and only grow, so nothing clears them: after `n` grids, each SM's count is `n`.
// The grids that share them must have one size, and follow each other in a stream.
struct Claims {
  u32 blocks, of_sm[most_sms];
  u64 drawn;  // unlike those, zero between grids: see cluster_seats.cuh

  // By a whole warp: an SM that no other block of the grid gets, or -1 if the counts are spoilt.
  //
  // It need not wait for the grid ahead. That one has let this one start only after all its own
  // claims, and a claim's atomics have all been performed by the time it returns.
  DG_DEVICE int claim(int sm) {
    const int lane = ptx::lane_index(), sms = ptx::grid_blocks();
    const u32 before = lane < 2 ? ptx::atomic_increment(lane ? &of_sm[sm] : &blocks) : 0;
    const u32 ticket = ptx::from_lane(before, 0), count = ptx::from_lane(before, 1);
    // The ticket lies less than `sms` past the earlier grids' blocks, even if the counts wrap.
    const int ahead = count * sms - ticket;
    if (ahead <= 0) return ahead > -sms ? sm : -1;
    if (lane == 1) {
      ptx::atomic_add(&of_sm[sm], ~0u);
      ptx::fence_gpu();
    }
    return claim_any(count - ceil_div(ahead, sms), ticket);
  }

 private:
  // One pass is enough: an SM stays claimed, and the other blocks are too few to claim them all.
  DG_DEVICE int claim_any(u32 unclaimed, u32 ticket) {
    const int lane = ptx::lane_index(), sms = ptx::grid_blocks();
    DG_NO_UNROLL
    for (int first = 0; first < sms; first += warp_size) {
      const int sm = first + (lane + 7 * ticket) % warp_size;  // latecomers try different ones
      u32 left = ptx::ballot(sm < sms && ptx::load_acquire(&of_sm[sm]) == unclaimed);
      for (; left; left &= left - 1) {
        const int trier = ptx::lowest_bit(left);
        const bool won = lane == trier &&
                         ptx::compare_and_swap(&of_sm[sm], unclaimed, unclaimed + 1) == unclaimed;
        if (ptx::ballot(won)) return ptx::from_lane(sm, trier);
      }
    }
    return -1;
  }
};

struct SeatedSchedule : Schedule {
  Claims* claims;    // if null, a block's number stands for its SM
  int seats;         // that have tiles
  int spare_stages;  // 0 or 1, that a long ring leaves empty
  u32 seat_of_sm[most_sms / 4];  // a byte for each
};

// Seat s takes pieces s, s + seats, and so on.
template <class Config> class SeatedScheduler {
  static_assert(!Config::clustered);

 public:
  using Params = SeatedSchedule;
  static constexpr bool is_fixed = true;

  struct Shared {
    int guess, seat;
    Mbarrier reserved;

    DG_DEVICE void init() {
      if (ptx::elect_one()) ptx::init(&reserved, 1);
    }
  };

  // Once for the block, before it meets: a block that is preempted may go on on another SM.
  DG_DEVICE static void prepare(const Params& params, Shared& shared) {
    const int guess = seat_of(params, own_sm(params));
    if (ptx::elect_one()) shared.guess = guess;
    ptx::sync_warp();
  }

  DG_DEVICE static void reserve(const Params& params, Shared& shared, Status* status) {
    const int sm = params.claims ? params.claims->claim(own_sm(params)) : own_sm(params);
    if (!ptx::elect_one()) return;
    shared.seat = sm < 0 ? params.count : seat_of(params, sm);
    ptx::arrive(&shared.reserved);
    if (sm >= 0) return;
    ptx::wait_for_prior_grid();
    status->report(Fault::stalled, 0, 0);
  }

  DG_DEVICE SeatedScheduler(const Params& params, Shared& shared, Waiter& waiter)
      : params(params), shared(shared), waiter(waiter), guess(shared.guess) {}

  DG_DEVICE bool confirm() {
    waiter.wait(&shared.reserved, 0);
    const int seat = waiter.stalled ? params.count : shared.seat;
    if (seat != guess) index = seat;
    return seat == guess;
  }

  DG_DEVICE int guessed_steps() const {
    if (guess >= params.count) return 0;
    const Work work = params.template work<Config>(guess);
    return work.k_end - work.k_begin;
  }

  DG_DEVICE int spare_stages() const { return params.spare_stages; }
  DG_DEVICE void look_ahead() {}
  DG_DEVICE bool next_to_load(Work& work) { return next_to_multiply(work); }
  DG_DEVICE void finish_loading() {}
  DG_DEVICE bool is_done() const { return index >= params.count; }

  DG_DEVICE bool next_to_multiply(Work& work) {
    if (is_done()) return false;
    work = params.template work<Config>(index);
    index = params.template after<Config>(index, params.seats);
    return true;
  }

 private:
  DG_DEVICE static int own_sm(const Params& params) {
    if (!params.claims) return ptx::block_index();
    return smaller(ptx::from_lane(ptx::sm_index(), 0), ptx::grid_blocks() - 1);
  }

  // One without tiles counts as past the end.
  DG_DEVICE static int seat_of(const Params& params, int sm) {
    const int seat = params.claims ? u8(params.seat_of_sm[sm / 4] >> sm % 4 * 8) : sm;
    return seat < params.seats ? seat : params.count;
  }

  const Params& params;
  Shared& shared;
  Waiter& waiter;
  const int guess;
  int index = guess;
};

}  // namespace dg::sm90

template <class Config> inline constexpr bool dg::guesses<dg::sm90::SeatedScheduler<Config>> = true;
