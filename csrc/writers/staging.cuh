// Tiles on their way from the consumers' registers, through shared memory, to a store warp.
//
// A tile goes in chunks along n, through a ring of buffers. A chunk is a few pieces, and a piece is
// one TMA box: swizzled 128-byte lines, each contiguous in the destination. The ring is smaller
// than a wide tile, so the last chunks wait in registers and leave during the next tile's steps.
#pragma once

#include <pipeline.cuh>
#include <tile.cuh>

namespace dg {

// `Transposed`: the destination's lines run down the product's rows.
template <class Config, class T, bool Transposed> struct Staging {
  static constexpr int line_bytes = 128, line_length = line_bytes / sizeof(T);
  static constexpr bool lines_along_n = Config::swap_ab == Transposed;
  // Lines along m can come in any number: the most that divides the tile and fits 16 words a thread.
  static constexpr int chunk_n =
      lines_along_n ? line_length : smaller(Config::tile_n & -Config::tile_n, line_length);
  static constexpr int piece_lines = lines_along_n ? 64 : chunk_n;
  static constexpr int pieces = Config::tile_m / (lines_along_n ? 64 : line_length);
  static constexpr int chunks = Config::tile_n / chunk_n;
  static_assert(Config::tile_n % chunk_n == 0);

  struct alignas(1024) Piece {
    u8 line[piece_lines][line_bytes];

    DG_DEVICE u8* at(int line_index, int byte) { return &line[line_index][byte ^ line_index % 8 * 16]; }
  };

  using Chunk = Packed<T, chunk_n / 2>;  // a thread's part of one
  static constexpr int buffers = smaller(chunks, Config::staging_bytes / (pieces * sizeof(Piece)));
  // fp32 has no rounding to move it out of the accumulators, and a copy would spill.
  static constexpr int held_chunks =
      sizeof(T) == 2 ? smaller(chunks - buffers, Config::held_words / Chunk::words) : 0;
  static_assert(buffers >= smaller(chunks, 2));

  struct Shared {
    Piece piece[buffers][pieces];
    Tile tile[buffers];  // beside a tile's first chunk; a negative batch ends the store warp
    RingBarriers<buffers> barriers;  // filled by the consumer warps, emptied by the store warp

    DG_DEVICE void init() { barriers.init(Config::consumer_warps, 1); }
  };

  // A consumer warp's end.
  class Filler {
   public:
    DG_DEVICE Filler(Shared& shared, Waiter& waiter, int warp)
        : shared(shared), ring(shared.barriers, waiter), warp(warp) {}

    DG_DEVICE void stage(const Tile& tile, const Fragment<Config>& fragment) {
      drain<true>();
      DG_UNROLL
      for (int c = 0; c < chunks; ++c) {
        const Chunk chunk = Chunk::round(&fragment.value[c * chunk_n / 2]);
        if (c < chunks - held_chunks) {
          ring.wait_emptied();
          if (c == 0) label(tile);
          put(chunk);
        } else {
          held[c - (chunks - held_chunks)] = chunk;
        }
      }
      next_held = 0;
    }

    // Stages the held chunks: all of them, or without `Wait` those that find a free buffer.
    template <bool Wait> DG_DEVICE void drain() {
      if (next_held == held_chunks) return;
      DG_UNROLL
      for (int c = 0; c < held_chunks; ++c) {
        if (c != next_held) continue;
        if constexpr (Wait) ring.wait_emptied();
        else if (ptx::ballot(!ring.is_emptied())) return;
        put(held[c]);
        ++next_held;
      }
    }

    DG_DEVICE void close() {
      drain<true>();
      ring.wait_emptied();
      label({-1, 0, 0});
      hand_over();
    }

   private:
    DG_DEVICE void label(const Tile& tile) {
      if (warp == 0 && ptx::lane_index() == 0) shared.tile[ring.slot] = tile;
    }

    DG_DEVICE void put(const Chunk& chunk) {
      if constexpr (sizeof(T) == 2) put_matrices(chunk);
      else put_words(chunk);
      ptx::fence_async_shared();
      hand_over();
    }

    DG_DEVICE void hand_over() {
      ptx::sync_warp();
      if (ptx::lane_index() == 0) ptx::arrive(ring.filled());
      ring.advance();
    }

    // Where the chunk's element (m, n) goes.
    DG_DEVICE u8* place(int m, int n) const {
      Piece* piece = shared.piece[ring.slot];
      if constexpr (lines_along_n) return piece[m / 64].at(m % 64, n * sizeof(T));
      else return piece[m / line_length].at(n, m % line_length * sizeof(T));
    }

    DG_DEVICE void put_matrices(const Chunk& chunk) const {
      constexpr int count = smaller(Chunk::words, 4);
      const int matrix = ptx::lane_index() / 8 % count, line = ptx::lane_index() % 8;
      const int m = warp * 16 + matrix % 2 * 8 + (lines_along_n ? line : 0);
      const int n = matrix / 2 * 8 + (lines_along_n ? 0 : line);
      DG_UNROLL
      for (int i = 0; i < Chunk::words; i += count) {
        ptx::store_matrices<count, !lines_along_n>(place(m, n + i * 4), &chunk.word[i]);
      }
    }

    DG_DEVICE void put_words(const Chunk& chunk) const {
      constexpr int run = lines_along_n ? 2 : 1;
      DG_UNROLL
      for (int i = 0; i < Chunk::words; i += run) {
        Packed<T, run> words;
        DG_UNROLL
        for (int w = 0; w < run; ++w) words.word[w] = chunk.word[i + w];
        // The swizzle repeats every 8 lines, so those further on are at a fixed distance.
        const int m = Fragment<Config>::m(warp, i), n = Fragment<Config>::n(i);
        const int lines_on = lines_along_n ? i / 2 % 2 * 8 : i / 4 * 8;
        u8* target = lines_along_n ? place(m - lines_on, n) : place(m, n - lines_on);
        *reinterpret_cast<Packed<T, run>*>(target + lines_on * line_bytes) = words;
      }
    }

    Shared& shared;
    Ring<buffers> ring;
    const int warp;
    Chunk held[larger(held_chunks, 1)];
    int next_held = held_chunks;
  };

  // The store warp's life. It calls send(piece, its first element) for each piece, which may start
  // TMA stores from the elected lane, and sent(tile) once the tile's buffers are free again.
  template <class Send, class Sent>
  DG_DEVICE static void serve(Shared& shared, Waiter& waiter, Send send, Sent sent) {
    Ring<buffers> ring(shared.barriers, waiter);
    while (true) {
      ring.wait_filled();
      const Tile tile = shared.tile[ring.slot];
      if (tile.batch < 0 || waiter.stalled) return;
      int in_use = 0;
      DG_NO_UNROLL
      for (int c = 0; c < chunks; ++c, ring.advance()) {
        ring.wait_filled();
        DG_NO_UNROLL
        for (int p = 0; p < pieces; ++p) {
          const int m = p * (Config::tile_m / pieces), n = c * chunk_n;
          send(shared.piece[ring.slot][p], Tile{tile.batch, tile.row + (Config::swap_ab ? n : m),
                                                tile.col + (Config::swap_ab ? m : n)});
        }
        ptx::sync_warp();
        if (ptx::elect_one()) {
          ptx::commit_stores();
          if (c > 0) release<1>(&shared.barriers.emptied[in_use]);
          if (c == chunks - 1) release<0>(ring.emptied());
        }
        in_use = ring.slot;
      }
      sent(tile);
    }
  }

 private:
  template <int Pending> DG_DEVICE static void release(Mbarrier* emptied) {
    ptx::wait_until_stores_read<Pending>();
    ptx::arrive(emptied);
  }
};

}  // namespace dg
