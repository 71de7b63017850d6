// Copies factors whose rows TMA cannot follow, since they do not start at multiples of 16 bytes.
#pragma once

#include <arithmetic.cuh>

namespace dg {

// Rows of 16-bit values, in pieces of 16 bytes. Strides count bytes.
struct Padding {
  const u8* source;
  u8* target;  // its rows follow each other through all batches
  i64 batch_stride, row_stride, target_stride;
  Divisor rows, pieces_in_row;
  int pieces, row_bytes;
};

struct PadKernel {
  struct Arguments {
    Padding factors[2];
    int blocks_of_first;
  };

  static constexpr int threads = 256, pieces_of_thread = 2;

  DG_DEVICE static void run(const Arguments& arguments) {
    const bool is_second = ptx::block_index() >= arguments.blocks_of_first;
    const Padding& job = arguments.factors[is_second];
    const int block = ptx::block_index() - is_second * arguments.blocks_of_first;
    const int first = block * threads * pieces_of_thread + ptx::thread_index();
    const u64 steps = u64(job.source) | job.batch_stride | job.row_stride | job.row_bytes;
    if (steps % 8 == 0) copy<u64>(job, first);
    else if (steps % 4 == 0) copy<u32>(job, first);
    else copy<u16>(job, first);
  }

 private:
  struct Piece {
    const u8* source;
    u8* target;
    int bytes;  // from here to the row's end; 0 past the last row
  };

  DG_DEVICE static Piece piece_at(const Padding& job, int index) {
    if (index >= job.pieces) return {job.source, job.target, 0};
    const int row = job.pieces_in_row.divide(index), batch = job.rows.divide(row);
    const int byte = (index - row * job.pieces_in_row.value) * 16;
    const i64 start = batch * job.batch_stride + (row - batch * job.rows.value) * job.row_stride;
    return {job.source + start + byte, job.target + row * job.target_stride + byte,
            job.row_bytes - byte};
  }

  template <class Word> DG_DEVICE static Bytes16 load(const Piece& piece) {
    Bytes16 data{};
    DG_UNROLL
    for (int byte = 0; byte < 16; byte += sizeof(Word)) {
      const u64 bits = byte < piece.bytes ? *reinterpret_cast<const Word*>(piece.source + byte) : 0;
      data.word[byte / 4] |= u32(bits) << byte % 4 * 8;
      if constexpr (sizeof(Word) == 8) data.word[byte / 4 + 1] = u32(bits >> 32);
    }
    return data;
  }

  template <class Word> DG_DEVICE static void copy(const Padding& job, int first) {
    Piece pieces[pieces_of_thread];
    DG_UNROLL
    for (int i = 0; i < pieces_of_thread; ++i) {
      pieces[i] = piece_at(job, first + i * threads);
      if (pieces[i].bytes) ptx::prefetch_line(pieces[i].source);
    }
    ptx::wait_for_prior_grid();
    ptx::allow_next_grid();
    Bytes16 data[pieces_of_thread];
    DG_UNROLL
    for (int i = 0; i < pieces_of_thread; ++i) data[i] = load<Word>(pieces[i]);
    DG_UNROLL
    for (int i = 0; i < pieces_of_thread; ++i) {
      if (pieces[i].bytes) ptx::store_global(pieces[i].target, data[i]);
    }
  }
};

}  // namespace dg
