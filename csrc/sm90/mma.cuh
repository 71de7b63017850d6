// One stage's worth of Hopper's matrix instructions.
#pragma once

#include <tile.cuh>

namespace dg::sm90 {

// Describes to `wgmma` the operand that starts `first` values of m or n into its tile.
template <class Operand> DG_DEVICE u64 describe(const Operand& operand, int first) {
  constexpr u64 swizzle_128_bytes = 1;
  constexpr u64 eight_lines = 8 * Operand::line_bytes;
  constexpr u64 next_panel = Operand::k_major ? 0 : sizeof(operand.line[0]);
  const u32 start = ptx::shared_address(&operand) + first * Operand::line_bytes;
  return swizzle_128_bytes << 62 | eight_lines / 16 << 32 | next_panel / 16 << 16 |
         start % (1 << 18) / 16;
}

// What to add to a descriptor to go on by 16 along K.
template <class Operand>
inline constexpr u64 next_k = (Operand::k_major ? 16 * 2 : 16 * Operand::line_bytes) / 16;

// Starts the stage's product as one group, added to the fragment or in place of it.
template <class Config, class Stage>
DG_DEVICE void multiply(Fragment<Config>& fragment, const Stage& stage, bool add) {
  using M = decltype(stage.m);
  using N = decltype(stage.n);
  const u64 m = describe(stage.m, fragment.warp / 4 * 64), n = describe(stage.n, 0);
  ptx::mma_fence();
  DG_UNROLL
  for (int k = 0; k < Config::tile_k / 16; ++k) {
    ptx::mma<typename Config::Input, !M::k_major, !N::k_major>(
        fragment.value, m + k * next_k<M>, n + k * next_k<N>, add || k > 0);
  }
  ptx::mma_commit();
}

}  // namespace dg::sm90
