// Hopper's matrix instructions, a stage at a time.
#pragma once

#include <tile.cuh>

namespace dg::sm90 {

template <class Config, class Stage> class Multiplier {
  using M = decltype(Stage::m);
  using N = decltype(Stage::n);

 public:
  DG_DEVICE Multiplier(const Stage* stages, int warp)
      : m(start_of(stages->m, warp / 4 * 64)), n(start_of(stages->n, 0)) {}

  // Starts the stage's product, added to the fragment or in place of it. Calls begun() after the
  // first instruction.
  template <class Begun>
  DG_DEVICE void multiply(Fragment<Config>& fragment, int stage, bool add, Begun begun) const {
    const u32 offset = stage * (sizeof(Stage) / unit);
    ptx::mma_fence();
    DG_UNROLL
    for (int k = 0; k < Config::tile_k; k += 16) {
      if constexpr (Config::tile_n <= widest) {
        start<0, Config::tile_n>(fragment, offset, k, add);
      } else {
        start<0, 128>(fragment, offset, k, add);
        start<128, Config::tile_n>(fragment, offset, k, add);
      }
      if (k == 0) begun();
    }
    ptx::mma_commit();
  }

  // For FP8: starts the stage's product for the values of n from `first` on, in place of `d`.
  template <int Size> DG_DEVICE void multiply_afresh(float (&d)[Size], int stage, int first) const {
    const u32 offset = stage * (sizeof(Stage) / unit);
    ptx::mma_fence();
    DG_UNROLL
    for (int pairs = 0; pairs < Config::tile_k / 2; pairs += 16) {
      ptx::mma_fp8<typename Config::Input, typename Config::InputN>(
          d, describe<M>(m + offset, pairs),
          describe<N>(n + offset + first * N::line_bytes / unit, pairs), pairs > 0);
    }
    ptx::mma_commit();
  }

 private:
  static constexpr int unit = 16;  // descriptors count bytes in these
  // n of one instruction. ptxas fits it into the registers that a thread starts with.
  static constexpr int widest = Config::tile_m > 128 ? 192 : 256;

  template <int FirstN, int EndN>
  DG_DEVICE void start(Fragment<Config>& fragment, u32 offset, int k, bool add) const {
    using Values = float[(EndN - FirstN) / 2];
    ptx::mma<typename Config::Input, !M::k_major, !N::k_major>(
        reinterpret_cast<Values&>(fragment.value[FirstN / 2]), describe<M>(m + offset, k),
        describe<N>(n + offset + FirstN * N::line_bytes / unit, k), add || k > 0);
  }

  // Where the operand starts, `first` values of m or n into its tile.
  template <class Operand> DG_DEVICE static u32 start_of(const Operand& operand, int first) {
    return (ptx::shared_address(&operand) + first * Operand::line_bytes) % (1 << 18) / unit;
  }

  // `k` is in units of 16 bits.
  template <class Operand> DG_DEVICE static u64 describe(u32 start, int k) {
    constexpr u64 swizzle_128_bytes = 1;
    constexpr u64 eight_lines = 8 * Operand::line_bytes / unit;
    constexpr u32 next_panel = Operand::k_major ? 0 : sizeof(Operand::line[0]) / unit;
    const u32 along_k = k * (Operand::k_major ? 2 : Operand::line_bytes) / unit;
    return swizzle_128_bytes << 62 | eight_lines << 32 | u32((next_panel << 16) + start + along_k);
  }

  const u32 m, n;
};

}  // namespace dg::sm90
