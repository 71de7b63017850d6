// Seats, as in seats.cuh, for clusters that multicast.
//
// A cluster lies within a GPC, but on any of its SMs, so they do not tell it a seat. The grid has
// as many clusters as fit, and each draws the next place in its GPC. The first to come get seats.
// One that finds its GPC's places gone draws in another.
#pragma once

#include <sm90/seats.cuh>

namespace dg::sm90 {

// A byte for each GPC.
struct PerGpc {
  static constexpr int gpcs = 8;
  u64 bytes;

  DG_DEVICE static u64 one(int gpc) { return u64(1) << 8 * gpc; }
  DG_DEVICE int operator[](int gpc) const { return u8(bytes >> 8 * gpc); }
};

struct ClusterSchedule : Schedule {
  Claims* claims;  // if null, a cluster's number is its seat
  PerGpc places;   // they add up to the grid's clusters
  PerGpc shares;   // how many of those are seats
  PerGpc firsts;   // and which is the first
  int seats;
  u32 gpc_of_sm[most_sms / 4];  // a byte for each
};

// Seat s takes tiles s, s + seats, and so on.
template <class Config> class ClusterScheduler {
  static_assert(Config::multicasts && !Config::splits_tail);

 public:
  using Params = ClusterSchedule;
  static constexpr bool is_fixed = true;

  struct Shared {
    Bytes16 message;  // the seat, and its first tile
    Mbarrier told;

    DG_DEVICE void init() {
      if (ptx::elect_one()) ptx::init(&told, 1);
    }
  };

  // One warp of each block makes it before the cluster meets, and calls announce() after that.
  //
  // It need not wait for the grid ahead. That one has let this one start only after its own
  // announce(), by which time the counts are zero again.
  class Draw {
   public:
    DG_DEVICE explicit Draw(const Params& params) : params(params) {
      if (!is_needed()) return;
      const int sm = smaller(ptx::from_lane(ptx::sm_index(), 0), most_sms - 1);
      ask(u8(params.gpc_of_sm[sm / 4] >> sm % 4 * 8));
    }

    DG_DEVICE void announce(Shared& shared, Status* status) {
      if (!is_needed()) return;
      const int lane = ptx::lane_index(), asker = ptx::lowest_bit(ptx::ballot(ptx::elect_one()));
      PerGpc after;
      u32 open;
      bool has_place;
      // Counts only grow until all have places, so no GPC is asked twice.
      DG_NO_UNROLL
      for (int tries = 1;; ++tries) {
        after = {u64(ptx::from_lane(before >> 32, asker)) << 32 | ptx::from_lane(before, asker)};
        after.bytes += PerGpc::one(gpc);
        open = ptx::ballot(lane < PerGpc::gpcs && after[lane % 8] < params.places[lane % 8]);
        has_place = after[gpc] <= params.places[gpc];
        if (has_place || !open || tries == PerGpc::gpcs) break;
        ask(ptx::lowest_bit(open));
      }
      const int place = after[gpc] - 1;
      const bool has_seat = has_place && place < params.shares[gpc];
      const auto of_place = [&](int value) { return ptx::from_lane(value, place % warp_size); };
      const Bytes16 message{u32(has_seat ? params.firsts[gpc] + place : params.count),
                            of_place(tile.batch), of_place(tile.row), of_place(tile.col)};
      if (lane < Config::multicast_blocks()) {
        ptx::arrive_expecting_at(lane, &shared.told, sizeof(message));
        ptx::store_at(lane, &shared.message, message, &shared.told);
      }
      // Whoever takes the last place is the last to draw.
      bool is_sound = has_place;
      if (!open && lane == 0) {
        is_sound &= ptx::compare_and_swap(&params.claims->drawn, after.bytes, 0) == after.bytes;
      }
      if (!ptx::ballot(!is_sound)) return;
      ptx::wait_for_prior_grid();
      if (lane == 0) status->report(Fault::stalled, 0, 0);
    }

   private:
    DG_DEVICE bool is_needed() const { return params.claims && ptx::cluster_rank() == 0; }

    // Finding a tile takes as long as the answer, so each lane finds that of one place meanwhile.
    DG_DEVICE void ask(int next) {
      const int lane = ptx::lane_index();
      gpc = next;
      // In any other branch, ptxas would sum it over the warp, and wait for it on the spot.
      if (ptx::elect_one()) before = ptx::atomic_add(&params.claims->drawn, PerGpc::one(gpc));
      tile = params.order[smaller(params.firsts[gpc] + lane, params.count - 1)];
    }

    const Params& params;
    int gpc = 0;
    u64 before = 0;
    Tile tile{};
  };

  DG_DEVICE static void prepare(const Params&, Shared&) {}

  DG_DEVICE ClusterScheduler(const Params& params, Shared& shared, Waiter& waiter)
      : params(params), shared(shared), waiter(waiter) {}

  // For a consumer warp, before its first work.
  DG_DEVICE void take_seat() {
    if (!params.claims) return;
    waiter.wait(&shared.told, 0);
    index = ptx::from_lane(waiter.stalled ? params.count : shared.message.word[0], 0);
  }

  // For a loading warp: puts the seat's first work in place of what next_to_load() has given.
  DG_DEVICE void take_seat(Work& work, bool& has_work) {
    if (!params.claims) return;
    take_seat();
    has_work = !is_done();
    if (!has_work) return;
    const auto word = [&](int i) { return int(ptx::from_lane(shared.message.word[i], 0)); };
    work = {{word(1), word(2), word(3)}, 0, params.k_steps};
    Config::move_to_block(work.tile, params.cluster_m);
    index += params.seats;
  }

  DG_DEVICE void look_ahead() {}
  DG_DEVICE bool next_to_load(Work& work) { return next_to_multiply(work); }
  DG_DEVICE void finish_loading() {}
  DG_DEVICE bool is_done() const { return index >= params.count; }

  DG_DEVICE bool next_to_multiply(Work& work) {
    if (is_done()) return false;
    work = params.template work<Config>(index);
    index += params.seats;
    return true;
  }

 private:
  const Params& params;
  Shared& shared;
  Waiter& waiter;
  int index = ptx::cluster_index();
};

}  // namespace dg::sm90

template <class Config> inline constexpr bool dg::draws<dg::sm90::ClusterScheduler<Config>> = true;
