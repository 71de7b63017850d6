// A few rows times weights that TMA cannot follow: reading those once beats copying them first.
// Each warp takes one column at a time, and its lanes share out K.
#pragma once

#include <epilogue.cuh>
#include <ptx/math.cuh>

namespace dg {

template <class T, int Rows, class Epilogue> struct DotsKernel {
  struct Arguments {
    const T *a, *b;  // contiguous along K
    i64 a_stride, b_stride;
    Epilogue epilogue;
    Shape shape;
    int k;
    float alpha;
    const float* alpha_on_device;  // used in place of `alpha` unless null
  };

  static constexpr int warps = 16, threads = warps * warp_size;

  DG_DEVICE static void run(const Arguments& arguments) {
    const u64 steps = u64(arguments.a) | u64(arguments.b) |
                      (arguments.a_stride | arguments.b_stride | arguments.k) * sizeof(T);
    if (steps % 8 == 0) multiply<u64>(arguments);
    else if (steps % 4 == 0) multiply<u32>(arguments);
    else multiply<u16>(arguments);
  }

 private:
  template <class Word> DG_DEVICE static void multiply(const Arguments& arguments) {
    const int blocks = ptx::grid_blocks(), stride = warps * blocks;
    int col = ptx::thread_index() / warp_size * blocks + ptx::block_index();
    prefetch(arguments, col);
    ptx::wait_for_prior_grid();
    ptx::allow_next_grid();
    const float alpha = arguments.alpha_on_device ? *arguments.alpha_on_device : arguments.alpha;
    DG_NO_UNROLL
    for (; col < arguments.shape.cols; col += stride) {
      prefetch(arguments, col + stride);
      float sums[Rows] = {};
      add_products<Word>(arguments, col, sums);
      const float sum = total_of_lanes_row(sums);
      if (const Tile place{0, ptx::lane_index(), col}; place.row < arguments.shape.rows) {
        arguments.epilogue.store(arguments.epilogue.apply(sum * alpha, place, col), place);
      }
    }
  }

  DG_DEVICE static void prefetch(const Arguments& arguments, int col) {
    constexpr int line = 128 / sizeof(T), most = 64 * line;  // all warps' together must fit in L2
    if (col >= arguments.shape.cols) return;
    for (int k = ptx::lane_index() * line; k < smaller(arguments.k, most); k += warp_size * line) {
      ptx::prefetch_line(arguments.b + col * arguments.b_stride + k);
    }
  }

  template <class Word>
  DG_DEVICE static void add_products(const Arguments& arguments, int col, float (&sums)[Rows]) {
    constexpr int count = sizeof(Word) / sizeof(T), step = warp_size * count;
    constexpr int in_flight = smaller(14, 36 / (Rows + 1));  // as many as registers hold
    const auto load = [&](const T* row, int k) {
      return k < arguments.k ? *reinterpret_cast<const Word*>(row + k) : Word(0);
    };
    const auto value = [](Word word, int i) { return to_float(T{u16(u64(word) >> 16 * i)}); };
    DG_NO_UNROLL
    for (int k = ptx::lane_index() * count; k < arguments.k; k += in_flight * step) {
      Word b[in_flight], a[in_flight][Rows];
      DG_UNROLL
      for (int s = 0; s < in_flight; ++s) {
        b[s] = load(arguments.b + col * arguments.b_stride, k + s * step);
        DG_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const int inside = smaller(row, arguments.shape.rows - 1);
          a[s][row] = load(arguments.a + inside * arguments.a_stride, k + s * step);
        }
      }
      DG_UNROLL
      for (int i = 0; i < in_flight * count; ++i) {
        const float weight = value(b[i / count], i % count);
        DG_UNROLL
        for (int row = 0; row < Rows; ++row) {
          sums[row] = ptx::multiply_add(value(a[i / count][row], i % count), weight, sums[row]);
        }
      }
    }
  }

  // Lane r gets the sum of all lanes' sums[r].
  DG_DEVICE static float total_of_lanes_row(const float (&sums)[Rows]) {
    const int lane = ptx::lane_index();
    float own = 0;
    DG_UNROLL
    for (int row = 0; row < Rows; ++row) {
      float sum = sums[row];
      DG_UNROLL
      for (int apart = warp_size / 2; apart > 0; apart /= 2) {
        sum += ptx::float_of(ptx::from_lane(ptx::bits_of(sum), lane ^ apart));
      }
      if (lane == row) own = sum;
    }
    return own;
  }
};

}  // namespace dg
