// The bias and a 16-bit residual, added to a fragment a piece at a time, from loads that run ahead.
//
// L1 serves one line a cycle, and a warp's load meets 8 rows whatever its width. So each lane loads
// 16 bytes, and the four lanes of a row then swap words to get the columns that they hold.
#pragma once

#include <epilogue.cuh>
#include <lambdas/walks.cuh>

namespace dg {

template <class Config, class Epilogue> class StreamedAddends {
  using Piece = Pieces<Config>;

 public:
  static constexpr bool possible =
      Epilogue::aligned && Epilogue::residual_bytes == 2 && !Config::swap_ab && Piece::span == 32;

  DG_DEVICE StreamedAddends(const FragmentEpilogue<Config, Epilogue>& all, const Tile& tile,
                            Fragment<Config>& fragment)
      : fragment(fragment),
        own(all.epilogue.from({tile.batch, tile.row + fragment.row(0), tile.col})),
        rows(all.shape.rows - tile.row - fragment.row(0)),
        cols(all.shape.cols - tile.col) {
    DG_UNROLL
    for (int p = 0; p < ahead; ++p) load(p);
  }

  DG_DEVICE void add(int p) {
    Loaded piece = loaded[p % ahead];
    if (p + ahead < Piece::count) load(p + ahead);
    DG_UNROLL
    for (int half = 0; half < 2; ++half) {
      transpose(piece.residual[half].word);
      DG_UNROLL
      for (int run = 0; run < 4; ++run) {
        float* values = &fragment.value[p * Piece::size + run * 4 + half * 2];
        own.template apply<2>(values, piece.bias[run], {{piece.residual[half].word[run]}});
      }
    }
  }

 private:
  // In pieces. ptxas moves loads up as far as registers allow, and with more it spills.
  static constexpr int ahead = 1;

  struct Loaded {
    typename Epilogue::template ResidualRun<8> residual[2];  // of the thread's two rows
    typename Epilogue::template BiasRun<2> bias[4];
  };

  DG_DEVICE void load(int p) {
    const int lane = ptx::lane_index() % 4, first = p * Piece::span;
    Loaded& piece = loaded[p % ahead] = {};
    DG_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Tile place{0, half * 8, first + lane * 8};
      if (place.row < rows && place.col < cols) own.load(piece.residual[half], place);
    }
    DG_UNROLL
    for (int run = 0; run < 4; ++run) {
      if (first + run * 8 < cols) own.load(piece.bias[run], first + run * 8 + lane * 2);
    }
  }

  // Word w of lane l becomes word l of lane w, among each four lanes.
  DG_DEVICE static void transpose(u32 (&word)[4]) {
    const int lane = ptx::lane_index();
    DG_UNROLL
    for (int bit = 1; bit <= 2; ++bit) {
      DG_UNROLL
      for (int pair = 0; pair < 2; ++pair) {
        u32 &low = word[pair * (3 - bit)], &high = word[pair * (3 - bit) + bit];
        const u32 received = ptx::from_lane(lane & bit ? low : high, lane ^ bit);
        low = lane & bit ? received : low;
        high = lane & bit ? high : received;
      }
    }
  }

  Fragment<Config>& fragment;
  const Epilogue own;
  const int rows, cols;
  Loaded loaded[ahead];
};

}  // namespace dg
