// Makes any source gather one of its operands. It knows no chip.
//
//   Gathered<Config, Inner, Peers>   the source: a tile's loads wait for the parcels that they read
//   WithGather<Config, Inner, ...>   its writer: two helpers transfer, and all end the call
#pragma once

#include <feed.cuh>
#include <gather/spoil.cuh>
#include <gather/transfer.cuh>
#include <writers/output_writer.cuh>

namespace dg {

// Reorders the product's rows, in whole cluster tiles: this rank's first, then the next rank's, as
// the shards arrive. Each `span` of rows has a `run` for every rank.
struct Rotation {
  Divisor run, shard;
  int span, first;

  DG_DEVICE int operator()(int row) const {
    const int way = shard.divide(row), within = row - way * shard.value;
    const int period = run.divide(within);
    const int place = first + (way - period) * run.value + within;
    return period * span + (place < span ? place : place - span);
  }
};

template <class Config, class Inner, int Peers> struct Gathered : Inner {
  struct Params {
    typename Inner::Params halves[2];  // with the operand in this rank's inbox
    typename Inner::Params own;        // with this rank's shard in its place
    Transfer<Peers> transfer;
    Rotation rotation;
    Divisor chunk_cols;
    int reads_own;
  };
};

template <class Config, class Inner, int Peers> struct Feed<Gathered<Config, Inner, Peers>> {
  using Params = typename Gathered<Config, Inner, Peers>::Params;

  DG_DEVICE explicit Feed(const Params& params)
      : params(params), call(params.transfer.workspace), seen(call.cut_off() ? ~0ull : 0) {}

  DG_DEVICE static void warm_up(const Params& params, const Work& work) {
    Inner(params.own, {work.tile.batch, 0, work.tile.col}).warm_up(work.k_begin, work.k_end);
  }

  DG_DEVICE static void place(const Params& params, Tile& tile) {
    tile.row = params.rotation(tile.row);
  }

  // A warp may have to wait out its own tile's peers, and before that those of its cluster's last.
  DG_DEVICE static u32 patience(const Params& params) {
    return 2 * smaller(params.transfer.workspace.timeout_ticks, 1 << 30);
  }

  DG_DEVICE Inner open(Tile tile) {
    const Shards& shards = params.transfer.shards;
    const int rank = params.transfer.workspace.rank;
    const int at = shards.period.remainder(tile.row) - shards.first(rank);
    const bool is_own = params.reads_own && tile.row < shards.shape.rows && at >= 0 &&
                        at + Config::tile_rows <= shards.length(rank);
    if (is_own) tile.row = shards.local_row(rank, tile.row);
    else await(params.transfer.by_column ? parcels_of_columns(tile) : parcels_of_rows(tile));
    return Inner(is_own ? params.own : params.halves[call.half()], tile);
  }

 private:
  DG_DEVICE u64 parcels_of_rows(const Tile& tile) const {
    const Transfer<Peers>& transfer = params.transfer;
    const Shards& shards = transfer.shards;
    u64 needed = 0;
    int row = shards.flat_row(tile);
    DG_NO_UNROLL
    for (int left = smaller(Config::tile_rows, shards.shape.rows - tile.row); left > 0;) {
      const int owner = shards.owner(row, 0), period = shards.period.divide(row);
      const int at = row - period * shards.period.value - shards.first(owner);
      const int count = smaller(left, shards.length(owner) - at);
      const int strip = period * transfer.strips_per_run.value;
      needed |= transfer.parcels(strip + transfer.strip_rows.divide(at),
                                 strip + transfer.strip_rows.divide(at + count - 1))
                << owner * max_parcels;
      row += count;
      left -= count;
    }
    return needed;
  }

  // The gathered operand is `b`, whose rows run along K.
  DG_DEVICE u64 parcels_of_columns(const Tile& tile) const {
    const int end = smaller(tile.col + Config::tile_cols, params.transfer.shards.shape.cols);
    if (end <= tile.col) return 0;
    const u64 of_each = params.transfer.parcels(params.chunk_cols.divide(tile.col),
                                                params.chunk_cols.divide(end - 1));
    return of_each * 0x0101010101010101 & params.transfer.expected;
  }

  // If the call fails, the tile is made of whatever the inbox holds, and spoiled at the end.
  DG_DEVICE void await(u64 needed) {
    needed &= ~seen;
    if (!needed) return;
    seen |= needed;
    const PeerWait wait(params.transfer.workspace, call.epoch());
    Deadline deadline;
    DG_NO_UNROLL
    for (; needed; needed &= needed - 1) {
      const int parcel =
          u32(needed) ? ptx::lowest_bit(u32(needed)) : 32 + ptx::lowest_bit(needed >> 32);
      const u8* flag = params.transfer.flag(call.half(), parcel);
      if (!wait.alone_until(flag, parcel / max_parcels, deadline)) {
        seen = ~0ull;
        return;
      }
    }
    ptx::fence_async_global();
  }

  const Params& params;
  const Call<Peers> call;
  u64 seen;  // the parcels that need no wait
};

template <class Config, class Inner, int Peers, class Epilogue>
class WithGather : public Inner {
 public:
  static constexpr bool needs_sync = true;
  static constexpr int helper_registers = larger(Inner::helper_registers, 72);

  struct Params {
    typename Inner::Params inner;
    Transfer<Peers> transfer;
    Spoiler<Epilogue> spoiler;
  };

  template <class... Rest>
  DG_DEVICE WithGather(const Params& params, Rest&&... rest)
      : Inner(params.inner, rest...), params(params) {}

  DG_DEVICE void finish() {
    Inner::finish();
    leave(params, Call<Peers>(params.transfer.workspace));
  }

  DG_DEVICE static void help(const Params& params, typename Inner::Shared& shared, Waiter& waiter,
                             int helper) {
    const Call<Peers> call(params.transfer.workspace);
    if (helper == 0) {
      Inner::help(params.inner, shared, waiter, 0);
      if (ptx::elect_one()) {
        ptx::wait_until_stores_land<0>();
        ptx::fence_async_global();
      }
    } else {
      params.transfer.run(call);
    }
    leave(params, call);
  }

 private:
  DG_DEVICE static void leave(const Params& params, const Call<Peers>& call) {
    const int warps = ptx::grid_blocks() * (Inner::helper_warps + Config::consumer_warps);
    params.transfer.leave(call, warps, [&] { params.spoiler.run(); });
  }

  const Params& params;
};

}  // namespace dg
