// Small kernels that test the model itself. Each is right, until `flaw` names a step to get wrong.
#pragma once

#include <ptx/ptx.cuh>

using namespace dg;

struct Arguments {
  TensorMap map;
  Bytes16* data[2];  // by rank
  u32* flag[2];
  float* out;
  int probe, flaw, rank;
};

struct Shared {
  alignas(1024) u8 box[64][128];
  Mbarrier barrier;
  u32 word;
};

// test_model_itself.py reads these names.
enum Probe { message, copy_message, square, neighbours, chained };
enum Flaw {
  none, no_release, no_acquire, no_signal, past_the_end, misaligned, no_proxy_fence,
  only_read, early_reuse, negative, no_wait, no_mma_fence, no_mma_wait, few_bytes, early_exit,
  no_cluster_sync, divergent,
};

DG_DEVICE Shared& shared() { return *static_cast<Shared*>(ptx::shared_memory()); }

DG_DEVICE void wait(Mbarrier* barrier) {
  while (!ptx::try_wait(barrier, 0)) {}
}

DG_DEVICE void signal(const Arguments& a) {
  if (a.flaw != no_release) ptx::fence_system();
  if (a.flaw != no_signal) ptx::store_relaxed(a.flag[1], 1u);
}

// Rank 1 copies the first word of each lane's 16 bytes, or gives -1 after a second.
DG_DEVICE void receive(const Arguments& a) {
  const int lane = ptx::lane_index();
  const u64 start = ptx::now_ns();
  while (a.flaw != no_acquire && !ptx::load_acquire(a.flag[1])) {
    if (ptx::now_ns() - start < 1'000'000'000) continue;
    a.out[lane] = -1;
    return;
  }
  ptx::sync_warp();
  float* out = (float*)((u8*)a.out + 2 * (a.flaw == misaligned)) + (a.flaw == past_the_end);
  out[lane] = ptx::float_of(ptx::load_global(a.data[1] + lane).word[0]);
}

DG_DEVICE void send_by_stores(const Arguments& a) {
  const int lane = ptx::lane_index();
  ptx::store_global(a.data[1] + lane, {{ptx::bits_of(lane)}});
  if (a.flaw == divergent && lane == 3) ptx::ballot(true);
  ptx::sync_warp();
  if (lane == 0) signal(a);
}

DG_DEVICE void send_by_copy(const Arguments& a) {
  const int lane = ptx::lane_index();
  float* mine = (float*)&shared().box[lane / 8][(lane % 8 ^ lane / 8) * 16];
  *mine = lane;
  if (a.flaw != no_proxy_fence) ptx::fence_async_shared();
  ptx::sync_warp();
  if (lane != 0) return;
  ptx::tma_store(&a.map, 0, -(a.flaw == negative), 0, shared().box);
  ptx::commit_stores();
  if (a.flaw == early_reuse) *mine = 7;
  if (a.flaw == only_read) ptx::wait_until_stores_read<0>();
  else ptx::wait_until_stores_land<0>();
  signal(a);
}

// out = x[:, :16] @ x[:8, :16].T for a 64 x 64 matrix x.
DG_DEVICE void multiply(const Arguments& a) {
  const int thread = ptx::thread_index();
  if (thread == 0) ptx::init(&shared().barrier, 1);
  ptx::sync_block();
  if (thread == 0) {
    ptx::arrive_expecting(&shared().barrier, sizeof(Shared::box) - 16 * (a.flaw == few_bytes));
    ptx::tma_load(shared().box, &a.map, 0, 0, 0, &shared().barrier, 0);
  }
  if (a.flaw != no_wait || thread < 96) wait(&shared().barrier);
  const u64 descriptor = 1ull << 62 | 64ull << 32 | ptx::shared_address(shared().box) / 16;
  float d[4];
  if (a.flaw != no_mma_fence) ptx::mma_fence();
  ptx::mma<bf16, false, false>(d, descriptor, descriptor, false);
  ptx::mma_commit();
  if (a.flaw != no_mma_wait) ptx::mma_wait<0>();
  for (int i = 0; i < 4; ++i) {
    a.out[(thread / 32 * 16 + thread % 32 / 4 + i / 2 * 8) * 8 + thread % 4 * 2 + i % 2] = d[i];
  }
}

// Block 1 sends a word to block 0.
DG_DEVICE void tell_neighbour(const Arguments& a) {
  if (ptx::thread_index() == 0) ptx::init(&shared().barrier, 1);
  ptx::fence_barrier_init();
  if (a.flaw != no_cluster_sync) {
    ptx::cluster_arrive();
    ptx::cluster_wait();
  }
  if (ptx::thread_index() != 0) return;
  if (ptx::cluster_rank() == 1) {
    ptx::arrive_expecting_at(0, &shared().barrier, 4);
    ptx::store_at(0, &shared().word, 5, &shared().barrier);
  } else if (a.flaw != early_exit) {
    wait(&shared().barrier);
    *a.out = shared().word;
  }
}

DG_DEVICE void count(const Arguments& a) {
  ptx::allow_next_grid();
  if (a.flaw != no_wait) ptx::wait_for_prior_grid();
  if (ptx::thread_index() == 0) *a.out += 1;
}

DG_KERNEL(128) probes(DG_PARAMETER Arguments a) {
  if (a.rank == 1) receive(a);
  else if (a.probe == message) send_by_stores(a);
  else if (a.probe == copy_message) send_by_copy(a);
  else if (a.probe == square) multiply(a);
  else if (a.probe == neighbours) tell_neighbour(a);
  else count(a);
}
