// A tile of the product, and the part of it that one thread holds.
//
// There are two frames. The product has rows and columns. The tensor cores have m and n, which are
// rows and columns too, or with `swap_ab` columns and rows: n can be as narrow as 8, and m cannot.
#pragma once

#include <arithmetic.cuh>

namespace dg {

struct Tile {
  int batch, row, col;  // its first element
};

struct Shape {
  int rows, cols;  // of one batch
};

// A tile of a grouped product. It may start at any row, and holds nothing from `end_row` on.
struct GroupTile : Tile {
  // In place of an expert: past the last offset, and everywhere if the offsets are not valid.
  static constexpr int unused = -1, spoiled = -2;

  int expert, end_row;
};

template <class Config> using TileOf = typename Choice<Config::grouped, GroupTile, Tile>::Type;

// The row that the tile's values end before.
DG_DEVICE int end_row(const Tile&, const Shape& shape) { return shape.rows; }
DG_DEVICE int end_row(const GroupTile& tile, const Shape&) { return tile.end_row; }
// Negative where the bias and the lambdas are skipped.
DG_DEVICE int expert_of(const Tile&) { return 0; }
DG_DEVICE int expert_of(const GroupTile& tile) { return tile.expert; }
// Which of b's matrices it is made from.
DG_DEVICE int matrix_of(const Tile& tile) { return tile.batch; }
DG_DEVICE int matrix_of(const GroupTile& tile) { return larger(tile.expert, 0); }

// A block among the tiles of its cluster.
struct ClusterPlace {
  int m, n;
  u16 same_m, same_n;  // a bit for each block that has the same operand
};

// Adds what follows from a configuration's own fields. With `any_cluster`, its `cluster_m` and
// `cluster_n` are 0, and the launch chooses them.
template <class Fields> struct Derived : Fields {
  static constexpr int tile_k = 128 / sizeof(typename Fields::Input);
  static constexpr int tile_rows = Fields::swap_ab ? Fields::tile_n : Fields::tile_m;
  static constexpr int tile_cols = Fields::swap_ab ? Fields::tile_m : Fields::tile_n;
  static constexpr int consumer_warps = Fields::tile_m / 16;
  static constexpr bool multicasts = Fields::cluster_m * Fields::cluster_n != 1;
  // A step is so short that the instructions around it set the pace.
  static constexpr bool short_steps = Fields::tile_m * Fields::tile_n <= 64 * 128;
  static constexpr bool clustered = multicasts || Fields::max_split > 1;
  static_assert(Fields::max_split == 1 || (!multicasts && !Fields::splits_tail));
  static_assert(!(Fields::any_cluster && Fields::grouped));

  DG_DEVICE static int multicast_blocks() {
    return Fields::any_cluster ? ptx::cluster_blocks() : Fields::cluster_m * Fields::cluster_n;
  }

  // Ranks count along m first. `blocks_m` is the launch's `cluster_m`.
  DG_DEVICE static ClusterPlace place(int blocks_m) {
    const int rank = ptx::cluster_rank();
    int m, n;
    if constexpr (Fields::any_cluster) {
      n = rank * for_size(0x080a0b0d10162040, blocks_m) >> 6;  // 64 / size, rounded up
      m = rank - n * blocks_m;
    } else {
      blocks_m = Fields::cluster_m;
      m = rank % blocks_m, n = rank / blocks_m % Fields::cluster_n;
    }
    const u32 firsts = for_size(0x01814121114955ff, blocks_m);  // a bit for each multiple of it
    const u16 same_m = (firsts & ((1 << multicast_blocks()) - 1)) << m;
    const u16 same_n = ((1 << blocks_m) - 1) << n * blocks_m;
    return {m, n, same_m, same_n};
  }

  // From the cluster's first element to this block's.
  DG_DEVICE static void move_to_block(Tile& tile, int blocks_m) {
    const ClusterPlace block = place(blocks_m);
    const int m = block.m * Fields::tile_m, n = block.n * Fields::tile_n;
    tile.row += Fields::swap_ab ? n : m;
    tile.col += Fields::swap_ab ? m : n;
  }

 private:
  // From a table with a byte for each size, from 1 in the lowest to 8.
  DG_DEVICE static int for_size(u64 table, int size) { return u8(table >> 8 * (size - 1)); }
};

// A thread's accumulators. Warp w holds 16 values of m from 16 w on, and all of n. Values 2 i and
// 2 i + 1 are neighbours along n.
template <class Config> struct Fragment {
  static constexpr int size = Config::tile_n / 2;
  float value[size];
  int warp;  // among the consumer warps

  // How far value i lies from value 0.
  DG_DEVICE static constexpr int m_on(int i) { return i / 2 % 2 * 8; }
  DG_DEVICE static constexpr int n_on(int i) { return i / 4 * 8 + i % 2; }
  DG_DEVICE static constexpr int rows_on(int i) { return Config::swap_ab ? n_on(i) : m_on(i); }
  DG_DEVICE static constexpr int cols_on(int i) { return Config::swap_ab ? m_on(i) : n_on(i); }

  // Its place within the tile.
  DG_DEVICE static int m(int warp, int i) { return warp * 16 + ptx::lane_index() / 4 + m_on(i); }
  DG_DEVICE static int n(int i) { return ptx::lane_index() % 4 * 2 + n_on(i); }
  DG_DEVICE int row(int i) const { return Config::swap_ab ? n(i) : m(warp, i); }
  DG_DEVICE int col(int i) const { return Config::swap_ab ? m(warp, i) : n(i); }

  DG_DEVICE void scale(float alpha) {
    if (alpha == 1.0f) return;
    DG_UNROLL
    for (int i = 0; i < size; ++i) value[i] *= alpha;
  }

  // Four values at a time, as the parts of a split K travel.
  DG_DEVICE Bytes16 vector(int v) const {
    Bytes16 data;
    DG_UNROLL
    for (int i = 0; i < 4; ++i) data.word[i] = ptx::bits_of(value[4 * v + i]);
    return data;
  }

  DG_DEVICE void add_vector(int v, const Bytes16 data) {
    DG_UNROLL
    for (int i = 0; i < 4; ++i) value[4 * v + i] += ptx::float_of(data.word[i]);
  }
};

}  // namespace dg
