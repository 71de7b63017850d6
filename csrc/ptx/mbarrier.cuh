// Barriers in shared memory, which count arrivals and bytes. `rank` names a block of the cluster,
// and the pointers beside it name this block's copy of the place.
#pragma once

namespace dg::ptx {

DG_DEVICE void init(Mbarrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DG_DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

DG_DEVICE void arrive(Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];"
               ::"r"(shared_address(barrier)) : "memory");
}

DG_DEVICE void arrive_at(int rank, Mbarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
               ::"r"(cluster_address(barrier, rank)) : "memory");
}

DG_DEVICE void arrive_expecting(Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

DG_DEVICE void arrive_expecting_at(int rank, Mbarrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;"
               ::"r"(cluster_address(barrier, rank)), "r"(bytes) : "memory");
}

// Whether the phase of that parity is over. try_wait may sleep for a short while first.
#define DG_PHASE_CHECK(name)                                                             \
  DG_DEVICE bool name(Mbarrier* barrier, u32 parity) {                                   \
    u32 over;                                                                            \
    asm volatile("{ .reg .pred p; mbarrier." #name ".parity.shared::cta.b64 p, [%1], %2;" \
                 " selp.u32 %0, 1, 0, p; }"                                              \
                 : "=r"(over) : "r"(shared_address(barrier)), "r"(parity) : "memory");   \
    return over;                                                                         \
  }
DG_PHASE_CHECK(try_wait)
DG_PHASE_CHECK(test_wait)
#undef DG_PHASE_CHECK

// Asynchronous stores to block `rank`, whose barrier counts the bytes as they land.
DG_DEVICE void store_at(int rank, u32* target, u32 value, Mbarrier* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(cluster_address(target, rank)), "r"(value),
                 "r"(cluster_address(barrier, rank)) : "memory");
}

DG_DEVICE void store_at(int rank, Bytes16* target, const Bytes16& data, Mbarrier* barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.u32"
               " [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(cluster_address(target, rank)), "r"(data.word[0]), "r"(data.word[1]),
                 "r"(data.word[2]), "r"(data.word[3]), "r"(cluster_address(barrier, rank))
               : "memory");
}

}  // namespace dg::ptx
