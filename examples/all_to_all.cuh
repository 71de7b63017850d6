// Stores each value of the product in the memory of the rank that owns its column.
#pragma once

struct AllToAllWriter {
  dg::bf16* inbox[8];  // each rank's: [all ranks' rows, width]
  long long first_row;  // of this rank's rows
  long long width;

  template <class Tile> DG_DEVICE void write_batched(const Tile& tile) const {
    tile.for_each([&](float value, int /* batch */, int row, int col) {
      const int owner = col / int(width);
      inbox[owner][(first_row + row) * width + col - owner * width] = dg::round_to<dg::bf16>(value);
    });
  }
};
