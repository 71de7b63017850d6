// The two ways to put each value of a fragment through a function: f(value, row, col) -> value,
// with the place within the tile. Both go a piece at a time, and call prepare(p) before piece p.
#pragma once

#include <tile.cuh>

namespace dg {

// The instructions of a function that is copied for each value of a fragment, and of a piece. More
// would take seconds to compile.
inline constexpr int most_unrolled = 24, most_for_a_piece = 120;

template <class Config> struct Pieces {
  static constexpr int size = smaller(Fragment<Config>::size & -Fragment<Config>::size, 16);
  static constexpr int count = Fragment<Config>::size / size;
  static constexpr int span = 2 * size;  // along n

  // Calls visit(values, first n) for each Step values in a loop, so that its code exists once.
  // Registers have no index, so the fragment moves past the loop instead.
  template <int Step, class Prepare, class Visit>
  DG_DEVICE static void loop(Fragment<Config>& fragment, Prepare prepare, Visit visit) {
    DG_UNROLL
    for (int p = 0; p < count; ++p) prepare(p);
    DG_NO_UNROLL
    for (int first = 0; first < fragment.size; first += Step) {
      float values[Step];
      DG_UNROLL
      for (int i = 0; i < Step; ++i) values[i] = fragment.value[i];
      visit(values, 2 * first);
      DG_UNROLL
      for (int i = 0; i < fragment.size; ++i) {
        const int past_end = i + Step - fragment.size;
        fragment.value[i] = past_end < 0 ? fragment.value[i + Step] : values[past_end];
      }
    }
  }
};

// Where the tensor cores left them.
template <class Config> struct RegisterWalk {
  struct Shared {};

  template <int Instructions, class Prepare, class Function>
  DG_DEVICE static void run(Shared&, Fragment<Config>& fragment, Prepare prepare, Function f) {
    using Piece = Pieces<Config>;
    constexpr int step = Instructions > most_for_a_piece ? 4 : Piece::size;
    const int row = fragment.row(0), col = fragment.col(0);
    const auto visit = [&](float* values, int n) {
      DG_UNROLL
      for (int i = 0; i < step; ++i) {
        values[i] = f(values[i], row + Fragment<Config>::rows_on(i) + (Config::swap_ab ? n : 0),
                      col + Fragment<Config>::cols_on(i) + (Config::swap_ab ? 0 : n));
      }
    };
    if constexpr (Instructions > most_unrolled) {
      Piece::template loop<step>(fragment, prepare, visit);
    } else {
      DG_UNROLL
      for (int p = 0; p < Piece::count; ++p) {
        prepare(p);
        visit(&fragment.value[p * Piece::size], p * Piece::span);
      }
    }
  }
};

// Through shared memory, from which neighbouring lanes take neighbouring columns of a row.
template <class Config> struct StagedWalk {
  using Piece = Pieces<Config>;
  static constexpr int rows = Config::swap_ab ? Piece::span : 16;
  static constexpr int cols = Config::swap_ab ? 16 : Piece::span;

  struct Shared {
    float values[Config::consumer_warps][rows][cols + 1];  // the odd pitch spreads the banks
  };

  template <int Instructions, class Prepare, class Function>
  DG_DEVICE static void run(Shared& shared, Fragment<Config>& fragment, Prepare prepare,
                            Function f) {
    auto& staged = shared.values[fragment.warp];
    const auto own = [&](int i) -> float& {
      const int m = Fragment<Config>::m(0, i), n = Fragment<Config>::n(i);
      return Config::swap_ab ? staged[n][m] : staged[m][n];
    };
    Piece::template loop<Piece::size>(fragment, prepare, [&](float* values, int n) {
      DG_UNROLL
      for (int i = 0; i < Piece::size; ++i) own(i) = values[i];
      ptx::sync_warp();
      const int m = fragment.warp * 16;
      const int row = ptx::lane_index() / cols, col = ptx::lane_index() % cols;
      constexpr int step = Instructions > most_for_a_piece ? 1 : Piece::size;
      constexpr int rows_at_once = warp_size / cols;
      DG_NO_UNROLL
      for (int first = row; first < rows; first += step * rows_at_once) {
        float taken[step];
        DG_UNROLL
        for (int i = 0; i < step; ++i) {
          const int own_row = first + i * rows_at_once;
          taken[i] = f(staged[own_row][col], (Config::swap_ab ? n : m) + own_row,
                       (Config::swap_ab ? m : n) + col);
        }
        DG_UNROLL
        for (int i = 0; i < step; ++i) staged[first + i * rows_at_once][col] = taken[i];
      }
      ptx::sync_warp();
      DG_UNROLL
      for (int i = 0; i < Piece::size; ++i) values[i] = own(i);
    });
  }
};

}  // namespace dg
