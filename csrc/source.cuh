// Brings the operands' tiles into shared memory. TMA's zero fill masks every ragged edge.
#pragma once

#include <scheduler.cuh>

namespace dg {

// One operand's share of a stage: Extent values of m or n, by 64 of K, in swizzled 128-byte lines.
// K-major, a line is one m or n. Otherwise it is one k, and each 64 of m or n are a panel.
template <int Extent, bool KMajor> struct alignas(1024) OperandTile {
  static constexpr bool k_major = KMajor;
  static constexpr int line_bytes = 128, panel_lines = KMajor ? Extent : 64;
  static constexpr int panels = Extent / panel_lines;
  static_assert(Extent % panel_lines == 0);

  u8 line[panels][panel_lines][line_bytes];
};

template <class Config> class TmaSource {
 public:
  struct Stage {
    OperandTile<Config::tile_m, Config::m_k_major> m;
    OperandTile<Config::tile_n, Config::n_k_major> n;
  };

  struct Params {
    TensorMap m, n;
    Eviction m_eviction, n_eviction;
    int prefetch_steps;  // of the m operand, while the grid ahead of this one still runs
  };

  DG_DEVICE explicit TmaSource(const Params& params)
      : params(params),
        m_policy(ptx::cache_policy(params.m_eviction)),
        n_policy(ptx::cache_policy(params.n_eviction)) {}

  // `work` is only a guess at this block's first.
  DG_DEVICE void warm_up(const Work& work) const {
    ptx::prefetch_map(&params.m);
    ptx::prefetch_map(&params.n);
    const int k_end = smaller(work.k_end, work.k_begin + params.prefetch_steps);
    DG_NO_UNROLL
    for (int k = work.k_begin; k < k_end; ++k) {
      for_each_box<decltype(Stage::m), Config::cluster_n>(
          m_of(work.tile), k, Config::block_n(),
          [&](int, int, int x, int y) { ptx::tma_prefetch(&params.m, x, y, work.tile.batch); });
    }
  }

  // Blocks that need the same operand tile each load a part of it for all.
  DG_DEVICE void load(Stage& stage, const Tile& tile, int k, Mbarrier* filled) const {
    constexpr u16 same_n = (1 << Config::cluster_m) - 1;
    constexpr u16 same_m = ((1 << Config::multicast_blocks) - 1) / same_n;
    ptx::arrive_expecting(filled, sizeof(Stage));
    load<Config::cluster_n>(stage.m, params.m, m_policy, tile.batch, m_of(tile), k,
                            Config::block_n(), same_m << Config::block_m(), filled);
    load<Config::cluster_m>(stage.n, params.n, n_policy, tile.batch, n_of(tile), k,
                            Config::block_m(), same_n << Config::block_n() * Config::cluster_m,
                            filled);
  }

 private:
  DG_DEVICE static int m_of(const Tile& tile) { return Config::swap_ab ? tile.col : tile.row; }
  DG_DEVICE static int n_of(const Tile& tile) { return Config::swap_ab ? tile.row : tile.col; }

  template <class Operand, int Parts, class Copy>
  DG_DEVICE static void for_each_box(int first, int k, int part, Copy copy) {
    static_assert(Operand::panel_lines % (8 * Parts) == 0, "a part is whole swizzle periods");
    const int line = part * (Operand::panel_lines / Parts);
    DG_UNROLL
    for (int panel = 0; panel < Operand::panels; ++panel) {
      if constexpr (Operand::k_major) copy(panel, line, k * Config::tile_k, first + line);
      else copy(panel, line, first + panel * 64, k * Config::tile_k + line);
    }
  }

  template <int Parts, class Operand>
  DG_DEVICE static void load(Operand& operand, const TensorMap& map, u64 policy, int batch,
                             int first, int k, int part, u16 blocks, Mbarrier* filled) {
    for_each_box<Operand, Parts>(first, k, part, [&](int panel, int line, int x, int y) {
      void* target = operand.line[panel][line];
      if constexpr (Parts == 1) ptx::tma_load(target, &map, x, y, batch, filled, policy);
      else ptx::tma_multicast(target, &map, x, y, batch, filled, blocks, policy);
    });
  }

  const Params& params;
  const u64 m_policy, n_policy;
};

}  // namespace dg
