// The small kernels of sync="barrier": a barrier, the GEMM, a barrier, then the sum.
#pragma once

#include <scatter/reduce.cuh>

namespace dg {

// Counts this rank into a barrier, in every peer's memory and the host's. With `wait` it is the
// barrier. Without, NVSHMEM's follows, and the counts tell the watchdog who is missing from it.
// A call's first one has its signature, and greets: a peer in another form comes to no barrier.
template <int Peers> struct BarrierKernel {
  struct Arguments {
    Workspace workspace;
    u32 signature;
    int wait;
  };

  static constexpr int threads = warp_size;

  DG_DEVICE static void run(const Arguments& arguments) {
    const Workspace& workspace = arguments.workspace;
    Control& own = workspace.control(workspace.rank);
    const Call<Peers> call(workspace);
    const u32 count = ptx::load_acquire(&own.barriers[workspace.rank]) + 1;
    const int lane = ptx::lane_index();
    ptx::sync_warp();
    if (lane == 0 && !arguments.wait) {
      ptx::store_relaxed(&workspace.status->barrier, count | 1u << 31);
    }
    if (call.cut_off()) return;

    ptx::fence_system();
    if (lane < Peers) ptx::store_relaxed(&workspace.control(lane).barriers[workspace.rank], count);
    if (arguments.signature) {
      call.greet(arguments.signature);
      call.await_greetings(arguments.signature);
    }
    const bool failing = ptx::ballot(ptx::load_acquire(&own.cell_tickets) & Control::failing);
    if (failing || !arguments.wait) return;
    PeerWait(workspace, call.epoch()).until(Peers, [&](int peer) {
      return int(ptx::load_acquire(&own.barriers[peer]) - count) >= 0;
    });
  }
};

template <int Peers, class Wire, class Epilogue> struct ReduceKernel {
  using Arguments = Reduction<Peers, Wire, Epilogue>;

  static constexpr int threads = 256;

  DG_DEVICE static void run(const Arguments& reduction) {
    const Workspace& workspace = reduction.exchange.workspace;
    if (ptx::block_index() == 0 && ptx::thread_index() == 0) {
      ptx::store_relaxed(&workspace.status->barrier, 0u);
    }
    const Call<Peers> call(workspace);
    reduction.template run<false>(call, ptx::grid_blocks() * (threads / warp_size));
  }
};

}  // namespace dg
