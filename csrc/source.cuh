// Brings the operands' tiles into shared memory. TMA's zero fill masks a ragged K.
#pragma once

#include <scheduler.cuh>

namespace dg {

// One operand's share of a stage: Extent values of m or n, by a step of K, in swizzled 128-byte
// lines. K-major, a line is one m or n. Otherwise (never in FP8) it is one k, and each 64 of m or n
// are a panel.
template <int Extent, bool KMajor> struct alignas(1024) OperandTile {
  static constexpr bool k_major = KMajor;
  static constexpr int extent = Extent;
  static constexpr int line_bytes = 128, panel_lines = KMajor ? Extent : 64;
  static constexpr int panels = Extent / panel_lines;
  static_assert(Extent % panel_lines == 0);

  u8 line[panels][panel_lines][line_bytes];
};

// TMA is slow to fill lines outside a tensor, so a K-major operand's last box has a map of its own
// that stops at the edge. The lines past it keep old values, which reach only results past the
// edge.
struct OperandMaps {
  TensorMap whole, last;
  int extent;  // where loading stops
  Eviction eviction;
  int parts;       // the blocks of a cluster that need one tile of it
  int part_lines;  // that each of them loads
};

// Parts are multiples of 8 lines, so in a cluster of any shape the tile may end within one. That
// part has a map of its own, and any after it are empty.
struct UnevenMaps : OperandMaps {
  TensorMap shorter;
};

// The loads of one operand for one tile. The `Parts` blocks that need it each load a part for all.
// With 0, the maps say how many.
template <class Operand, int Parts> class OperandLoads {
 public:
  using Maps = typename Choice<Parts == 0, UnevenMaps, OperandMaps>::Type;

  DG_DEVICE OperandLoads(const Maps& maps, int batch, int first, int part, u16 blocks)
      : bytes(larger(0, smaller(maps.extent - first, Operand::extent)) * Operand::line_bytes),
        policy(ptx::cache_policy(maps.eviction)),
        batch(batch),
        first(first),
        line(part * part_lines(maps)),
        blocks(blocks) {
    const int left = maps.extent - first - line;
    map = left >= part_lines(maps) ? &maps.whole : &maps.last;
    has_part = left > 0;
    if constexpr (Parts == 0) {
      const int in_tile = Operand::panel_lines - line;
      if (in_tile < maps.part_lines && in_tile <= left) map = &maps.shorter;
      has_part &= in_tile > 0;
    }
  }

  DG_DEVICE void prefetch_map() const {
    if (has_part) ptx::prefetch_map(map);
  }

  DG_DEVICE void prefetch(int k) const {
    for_each_box(k, [&](int, int x, int y) { ptx::tma_prefetch(map, x, y, batch); });
  }

  DG_DEVICE void load(Operand& operand, int k, Mbarrier* filled) const {
    for_each_box(k, [&](int panel, int x, int y) {
      void* target = operand.line[panel][line];
      if (is_alone()) ptx::tma_load(target, map, x, y, batch, filled, policy);
      else ptx::tma_multicast(target, map, x, y, batch, filled, blocks, policy);
    });
  }

  const int bytes;  // that reach this block at each step, from all parts

 private:
  DG_DEVICE static int part_lines(const OperandMaps& maps) {
    if constexpr (Parts == 0) return maps.part_lines;
    else return Operand::panel_lines / Parts;
  }

  // A multicast to one block would be right too, and up to a sixth slower.
  DG_DEVICE bool is_alone() const { return Parts == 0 ? !(blocks & (blocks - 1)) : Parts == 1; }

  template <class Visit> DG_DEVICE void for_each_box(int k, Visit visit) const {
    if (!has_part) return;
    DG_UNROLL
    for (int panel = 0; panel < Operand::panels; ++panel) {
      const int x = Operand::k_major ? k : first + panel * 64;
      visit(panel, x, (Operand::k_major ? first : k) + line);
    }
  }

  const u64 policy;
  const int batch, first, line;
  const u16 blocks;
  const TensorMap* map;
  bool has_part;
};

// Made anew for each tile, by the loading thread.
template <class Config> class TmaSource {
  using M = OperandTile<Config::tile_m, Config::m_k_major>;
  using N = OperandTile<Config::tile_n, Config::n_k_major>;
  using MLoads = OperandLoads<M, Config::cluster_n>;
  using NLoads = OperandLoads<N, Config::cluster_m>;

 public:
  struct Stage {
    M m;
    N n;
  };

  struct Params {
    typename MLoads::Maps m;
    typename NLoads::Maps n;
  };

  template <class AnyTile = Tile>
  DG_DEVICE TmaSource(const Params& params, const AnyTile& tile)
      : TmaSource(params, tile, Config::place(params.n.parts)) {}

  // Only a hint, for a tile that may not turn out to be this block's. Those steps of b come into L2
  // while memory would stand idle; a has just been made, and is likely there.
  DG_DEVICE void warm_up(int k_begin, int k_end) const {
    m.prefetch_map();
    n.prefetch_map();
    DG_NO_UNROLL
    for (int k = k_begin; k < k_end; ++k) {
      if constexpr (Config::swap_ab) m.prefetch(k * Config::tile_k);
      else n.prefetch(k * Config::tile_k);
    }
  }

  DG_DEVICE void load(Stage& stage, int k, Mbarrier* filled) const {
    load_from(stage, k * Config::tile_k, filled);
  }

  // From any element of K, and not only from a step's first.
  DG_DEVICE void load_from(Stage& stage, int element, Mbarrier* filled) const {
    ptx::arrive_expecting(filled, m.bytes + n.bytes);
    if constexpr (n_first) n.load(stage.n, element, filled);
    m.load(stage.m, element, filled);
    if constexpr (!n_first) n.load(stage.n, element, filled);
  }

 private:
  // On an H100, seated clusters of these tiles take 5% less time if they ask for `a` first.
  static constexpr bool n_first =
      Config::any_cluster && Config::swap_ab && Config::tile_m * Config::tile_n < 64 * 128;

  template <class AnyTile>
  DG_DEVICE TmaSource(const Params& params, const AnyTile& tile, const ClusterPlace& block)
      : m(params.m, Config::swap_ab ? matrix_of(tile) : tile.batch,
          Config::swap_ab ? tile.col : tile.row, block.n, block.same_m),
        n(params.n, Config::swap_ab ? tile.batch : matrix_of(tile),
          Config::swap_ab ? tile.row : tile.col, block.m, block.same_n) {}

  const MLoads m;
  const NLoads n;
};

}  // namespace dg
