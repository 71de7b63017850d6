// A source for weights whose rows TMA cannot follow, which reads them once and in place.
//
// Whatever the pitch, rows that are 8 apart are a multiple of 16 bytes apart. So each of those 8
// classes has a tensor map. Its rows start early by a lead of up to 15 elements, at a sector where
// the pitch is even, and its boxes are a sector wider than a step. The consumer warps then shift the
// stage into the usual form, and drop the leads, which may hold anything.
#pragma once

#include <feed.cuh>
#include <source.cuh>

namespace dg {

template <class Config> class ShiftingSource {
  static_assert(Config::swap_ab && Config::tile_m == 128 && !Config::clustered);
  static_assert(sizeof(typename Config::Input) == 2 && !Config::grouped);

 public:
  static constexpr int classes = 8, class_rows = Config::tile_m / classes;
  using Landed = Bytes16[classes][class_rows][8 + 2];

  // `Landed` at first.
  struct Weights : OperandTile<Config::tile_m, true> {
    u8 overflow[sizeof(Landed) - sizeof(OperandTile<Config::tile_m, true>)];
  };

  struct Stage {
    Weights m;
    OperandTile<Config::tile_n, Config::n_k_major> n;
  };

  struct Params {
    TensorMap m[classes];
    OperandMaps n;
    Eviction eviction;
    int second_lead;  // that of class c is c times this, modulo 16
  };

  DG_DEVICE ShiftingSource(const Params& params, const Tile& tile)
      : params(params), first(tile.col / classes), policy(ptx::cache_policy(params.eviction)),
        n(params.n, 0, tile.row, 0, 1) {}

  // Asking L2 for the weights too would hold up the copy of `a`.
  DG_DEVICE void warm_up(int, int) const {
    n.prefetch_map();
    DG_UNROLL
    for (const TensorMap& map : params.m) ptx::prefetch_map(&map);
  }

  DG_DEVICE void load(Stage& stage, int k, Mbarrier* filled) const {
    Landed& landed = reinterpret_cast<Landed&>(stage.m);
    ptx::arrive_expecting(filled, sizeof(Landed) + n.bytes);
    DG_UNROLL
    for (int c = 0; c < classes; ++c) {
      ptx::tma_load(landed[c], &params.m[c], k * Config::tile_k, first, 0, filled, policy);
    }
    n.load(stage.n, k * Config::tile_k, filled);
  }

 private:
  const Params& params;
  const int first;
  const u64 policy;
  const OperandLoads<decltype(Stage::n), 1> n;
};

// Each thread moves half a row. Eight neighbouring lanes differ in their class, which spreads their
// writes over the banks, and in their row of it, which spreads their reads.
template <class Config> class Unpacker<ShiftingSource<Config>> {
  using Source = ShiftingSource<Config>;
  static constexpr int pieces = 4, words = 4 * pieces;

 public:
  static constexpr bool has_work = true;

  struct Shared {
    Mbarrier meeting;  // twice in each step: all have read the stage, and all have written it

    DG_DEVICE void init() {
      if (ptx::elect_one()) ptx::init(&meeting, Config::consumer_warps);
    }
  };

  DG_DEVICE Unpacker(const typename Source::Params& params, typename Source::Stage* stages,
                     Shared& shared, Waiter& waiter, int warp)
      : stages(stages), meeting(&shared.meeting), waiter(waiter),
        own_class(ptx::lane_index() % Source::classes),
        class_row((warp % 4 * 4 + ptx::lane_index() / 8 + own_class) % Source::class_rows),
        first_piece(warp / 4 * pieces),
        lead(own_class * params.second_lead % 16) {}

  DG_DEVICE void unpack(int slot) const {
    auto& weights = stages[slot].m;
    const auto& landed = reinterpret_cast<const typename Source::Landed&>(weights);
    u32 word[words + 4];
    DG_UNROLL
    for (int p = 0; p <= pieces; ++p) {
      const Bytes16 piece = landed[own_class][class_row][first_piece + p + lead / 8];
      DG_UNROLL
      for (int w = 0; w < 4; ++w) word[4 * p + w] = piece.word[w];
    }
    arrive();
    drop_lead(word);
    waiter.wait(meeting, 0);
    Bytes16* line = reinterpret_cast<Bytes16*>(weights.line[0][class_row * 8 + own_class]);
    DG_UNROLL
    for (int p = 0; p < pieces; ++p) {
      const u32* four = &word[4 * p];
      line[(first_piece + p) ^ own_class] = {four[0], four[1], four[2], four[3]};
    }
    ptx::fence_async_shared();
    arrive();
    waiter.wait(meeting, 1);
  }

 private:
  DG_DEVICE void arrive() const {
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::arrive(meeting);
  }

  // Bit by bit, since registers cannot be indexed.
  DG_DEVICE void drop_lead(u32 (&word)[words + 4]) const {
    DG_UNROLL
    for (int w = 0; w < words + 2; ++w) word[w] = lead & 4 ? word[w + 2] : word[w];
    DG_UNROLL
    for (int w = 0; w < words + 1; ++w) word[w] = lead & 2 ? word[w + 1] : word[w];
    DG_UNROLL
    for (int w = 0; w < words; ++w) word[w] = (u64(word[w + 1]) << 32 | word[w]) >> (lead & 1) * 16;
  }

  typename Source::Stage* const stages;
  Mbarrier* const meeting;
  Waiter& waiter;
  const int own_class, class_row, first_piece, lead;
};

}  // namespace dg
