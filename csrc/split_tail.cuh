// Sums the tiles of a last, partial wave, whose K is shared out among clusters all over the chip.
//
// The block that ends its part last adds the others', which they leave in global memory. So it
// waits only for blocks that are at their last step, never for one that has yet to start. It adds
// them in the order of K, so the bits do not depend on who was last.
//
// A thread's loads take a round trip for each part. So the copy engine fetches at once as many as
// fit the shared memory that the block has no more use for.
#pragma once

#include <scheduler.cuh>

namespace dg {

// Spare shared memory: `bytes` at `start`, once wait_until_free() has returned.
struct NoRoom {
  static constexpr int bytes = 0;
  static constexpr void* start = nullptr;

  DG_DEVICE void wait_until_free() const {}
};

template <class Config, bool Enabled = Config::splits_tail> class SplitTail {
  static constexpr int vectors = Fragment<Config>::size / 4;
  using Part = Bytes16[vectors][Config::consumer_warps * warp_size];

  // A block's tile has a line for its tally, then its parts. The memory is not cleared: a tally
  // without the mark, two NaNs that no arithmetic makes, counts as zero.
  static constexpr int tally_bytes = 128;
  static constexpr u64 mark = 0x7fb5'c3e9'ffa6'0000;
  static constexpr u64 one_arrived = 1, one_warp_stored = 1 << 8, counts = 0xffff;

 public:
  struct Shared {
    // Filled by the first consumer thread, emptied by the consumer warps.
    RingBarriers<1> barriers;
    int is_last;

    DG_DEVICE void init() { barriers.init(1, Config::consumer_warps); }
  };

  DG_DEVICE SplitTail(const Tail& tail, Shared& shared, Waiter& waiter, int warp)
      : tail(tail), shared(shared), waiter(waiter), ring(shared.barriers, waiter),
        thread(warp * warp_size + ptx::lane_index()) {}

  // These two start round trips that the tile's steps, and its last step, hide.
  DG_DEVICE void begin(const Work& work) {
    if (thread == 0 && work.in_tail >= 0) seen = ptx::load_relaxed(tally(work));
  }

  DG_DEVICE void arrive(const Work& work) {
    if (thread != 0 || work.in_tail < 0) return;
    if ((seen & ~counts) != mark) ptx::compare_and_swap(tally(work), seen, mark);
    seen = ptx::atomic_add(tally(work), one_arrived);
  }

  // Whether this block now holds the whole sum.
  template <class Room = NoRoom>
  DG_DEVICE bool combine(const Work& work, Fragment<Config>& fragment, const Room& room = {}) {
    if (work.in_tail < 0) return true;
    Part* const copies = static_cast<Part*>(room.start);
    const int copied = room.bytes ? smaller(room.bytes / int(sizeof(Part)), tail.parts) : 0;
    if (thread == 0) announce(work, room, copied);
    ring.wait_filled();
    const bool is_last = ptx::from_lane(shared.is_last, 0);
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::arrive(ring.emptied());
    ring.advance();

    // The first two parts can be added in either order. A later one must take its turn.
    const bool keeps_own = is_last && work.part < 2;
    if (!keeps_own && is_last && work.part < copied) {
      DG_UNROLL
      for (int v = 0; v < vectors; ++v) copies[work.part][v][thread] = fragment.vector(v);
    } else if (!keeps_own) {
      store(part(work, work.part), fragment);
    }
    if (is_last) {
      DG_UNROLL
      for (float& value : fragment.value) value = keeps_own ? value : -0.0f;
      DG_NO_UNROLL
      for (int p = 0; p < copied; ++p) {
        if (keeps_own && p == work.part) continue;
        DG_UNROLL
        for (int v = 0; v < vectors; ++v) fragment.add_vector(v, copies[p][v][thread]);
      }
      DG_NO_UNROLL
      for (int p = copied; p < tail.parts; ++p) {
        if (!keeps_own || p != work.part) add(part(work, p), fragment);
      }
    } else {
      ptx::sync_warp();
      if (ptx::lane_index() == 0) {
        ptx::fence_gpu();
        ptx::atomic_add(tally(work), one_warp_stored);
      }
    }
    return is_last;
  }

 private:
  DG_DEVICE u8* memory(const Work& work) const {
    const int index = work.in_tail * Config::multicast_blocks() + ptx::cluster_rank();
    return tail.memory + index * (tally_bytes + tail.parts * sizeof(Part));
  }
  DG_DEVICE u64* tally(const Work& work) const { return reinterpret_cast<u64*>(memory(work)); }
  DG_DEVICE Part& part(const Work& work, int index) const {
    return reinterpret_cast<Part*>(memory(work) + tally_bytes)[index];
  }

  // Tells the warps whether the block is the last; if it is, once the other parts are there.
  template <class Room> DG_DEVICE void announce(const Work& work, const Room& room, int copied) {
    const bool is_last = u8(seen) == tail.parts - 1;
    if (is_last) {
      if (copied) room.wait_until_free();
      const int other_warps = (tail.parts - 1) * Config::consumer_warps;
      const u64 all = mark + tail.parts * one_arrived + other_warps * one_warp_stored;
      waiter.until([&] { return ptx::load_acquire(tally(work)) == all; });
      ptx::store_relaxed(tally(work), u64(0));  // a mark left behind could be half overwritten
    }
    ring.wait_emptied();
    shared.is_last = is_last;
    if (!is_last || !copied || waiter.stalled) return ptx::arrive(ring.filled());
    ptx::fence_async_global();
    ptx::arrive_expecting(ring.filled(), (copied - (work.part < copied)) * sizeof(Part));
    DG_NO_UNROLL
    for (int p = 0; p < copied; ++p) {
      Part* const copy = static_cast<Part*>(room.start) + p;
      if (p != work.part) ptx::bulk_load(copy, &part(work, p), sizeof(Part), ring.filled());
    }
  }

  DG_DEVICE void store(Part& target, const Fragment<Config>& fragment) const {
    DG_UNROLL
    for (int v = 0; v < vectors; ++v) ptx::store_global(&target[v][thread], fragment.vector(v));
  }

  DG_DEVICE void add(const Part& source, Fragment<Config>& fragment) const {
    constexpr int in_flight = smaller(vectors, vectors > 16 ? 8 : 16);  // as registers allow
    Bytes16 loaded[in_flight];
    DG_UNROLL
    for (int v = -in_flight; v < vectors; ++v) {
      const int next = v + in_flight;
      if (v >= 0) fragment.add_vector(v, loaded[v % in_flight]);
      if (next < vectors) loaded[next % in_flight] = ptx::load_global(&source[next][thread]);
    }
  }

  const Tail& tail;
  Shared& shared;
  Waiter& waiter;
  Ring<1> ring;
  const int thread;
  u64 seen = 0;  // of the tally, in the first thread
};

template <class Config> struct SplitTail<Config, false> {
  struct Shared {
    DG_DEVICE void init() {}
  };

  DG_DEVICE SplitTail(const Tail&, Shared&, Waiter&, int) {}
  DG_DEVICE void begin(const WorkOf<Config>&) {}
  DG_DEVICE void arrive(const WorkOf<Config>&) {}
  template <class... Room>
  DG_DEVICE bool combine(const WorkOf<Config>&, Fragment<Config>&, const Room&...) { return true; }
};

}  // namespace dg
