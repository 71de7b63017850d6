// The output-writer policy: the kernel makes tiles, and a writer decides where they go.
//
// A writer derives from OutputWriter, hides the defaults that it needs to, and adds:
//
//   struct Params;   its part of the kernel's arguments, laid out as its Python half lays it out
//   Writer(const Params&, Shared&, Waiter&, int warp);   in each consumer warp, before any tile
//   void write_batched(const TileOf<Config>&, Fragment<Config>&, float alpha);
//
// Every function is called by whole warps. A tile may reach past the product's edge, or lie
// outside.
#pragma once

#include <deadline.cuh>
#include <tile.cuh>

namespace dg {

struct OutputWriter {
  static constexpr bool needs_sync = false;  // whether other ranks wait for its tiles
  static constexpr int num_peers = 1;        // how many destinations it has a tensor map for
  static constexpr int helper_registers = 40;

  // Its shared memory. One warp calls init before anything else runs.
  struct Shared {
    DG_DEVICE void init() {}
  };

  // In the consumer warps: before a tile's first step along K, while the tensor cores work on each
  // step, and after the last tile.
  DG_DEVICE void begin_tile(const Tile&) {}
  DG_DEVICE void between_steps() {}
  DG_DEVICE void finish() {}
  // Before work on a finished tile that needs all the registers it can get.
  DG_DEVICE void free_registers() {}

  // The whole life of the block's spare warps 0, 1 and 2, which may wait without stalling a tile.
  // Without `needs_sync`, the kernel may keep the last one for itself.
  static constexpr int helper_warps = 3;
  template <class Params, class Memory>
  DG_DEVICE static void help(const Params&, Memory&, Waiter&, int /* helper */) {}
};

}  // namespace dg
