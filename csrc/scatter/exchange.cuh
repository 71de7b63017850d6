// What both ends of one call know: the memory, the shards and the inbox's layout.
#pragma once

#include <scatter/shards.cuh>
#include <scatter/workspace.cuh>

namespace dg {

struct Exchange {
  Workspace workspace;
  Shards shards;
  u32 signature;  // of all that the ranks must agree on
  u32 pitch;      // bytes from one inbox row to the next
  i64 slot_bytes;

  template <class Wire>
  DG_DEVICE u8* address(int owner, int half, int sender, int local_row, int col) const {
    return workspace.inbox(owner, half) + sender * slot_bytes + i64(local_row) * pitch +
           shards.inbox_col(owner, col) * i64(sizeof(Wire));
  }
};

}  // namespace dg
