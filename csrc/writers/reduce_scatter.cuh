// Each tile to its owner's inbox, this rank's own included.
//
// The consumers only stage tiles, as for a local store, and never wait for a peer. Helper 0 sends
// and signals them. With `Signalled`, helpers 1 and 2 meanwhile sum the cells that have landed, and
// every other warp joins them once its tiles are done.
#pragma once

#include <scatter/reduce.cuh>
#include <writers/output_writer.cuh>
#include <writers/staging.cuh>

namespace dg {

template <class Config, int Peers, class Wire, class Epilogue, bool Signalled>
class ReduceScatterWriter : public OutputWriter {
  using Stages = Staging<Config, Wire, false>;
  using Piece = typename Stages::Piece;

 public:
  static constexpr bool needs_sync = true;
  static constexpr int num_peers = Peers;
  static constexpr int helper_registers = 120;

  using Shared = typename Stages::Shared;

  struct Params {
    TensorMap slots[num_peers];  // this rank's slot in each owner's inbox: column, row, half
    Reduction<Peers, Wire, Epilogue> reduction;
    Eviction eviction;
  };

  DG_DEVICE ReduceScatterWriter(const Params& params, Shared& shared, Waiter& waiter, int warp)
      : params(params), staging(shared, waiter, warp), call(params.reduction.exchange.workspace) {}

  DG_DEVICE void between_steps() { staging.template drain<false>(); }

  DG_DEVICE void write_batched(const Tile& tile, Fragment<Config>& fragment, float alpha) {
    fragment.scale(alpha);
    staging.stage(tile, fragment);
  }

  DG_DEVICE void finish() {
    staging.close();
    reduce(params, call);
  }

  DG_DEVICE static void help(const Params& params, Shared& shared, Waiter& waiter, int helper) {
    const Exchange& exchange = params.reduction.exchange;
    const Call<Peers> call(exchange.workspace);
    if (helper == 0) {
      const u64 policy = ptx::cache_policy(params.eviction);
      Stages::serve(
          shared, waiter,
          [&](Piece& piece, const Tile& at) {
            if (!call.cut_off()) send(params, call.half(), policy, piece, at);
          },
          [&](const Tile& tile) {
            if (Signalled && !call.cut_off()) signal(exchange.shards, call, tile);
          });
      if (!Signalled && ptx::elect_one()) ptx::wait_until_stores_land<0>();
    } else if (!Signalled && helper == 1 && ptx::block_index() == 0) {
      call.greet(exchange.signature);
    }
    reduce(params, call);
  }

 private:
  DG_DEVICE static void reduce(const Params& params, const Call<Peers>& call) {
    if constexpr (Signalled) {
      const int warps = ptx::grid_blocks() * (helper_warps + Config::consumer_warps);
      params.reduction.template run<true>(call, warps);
    }
  }

  DG_DEVICE static void send(const Params& params, int half, u64 policy, Piece& piece,
                             const Tile& at) {
    const Shards& shards = params.reduction.exchange.shards;
    const int rows = smaller(Stages::piece_lines, shards.shape.rows - at.row);
    const int cols = smaller(Stages::line_length, shards.shape.cols - at.col);
    if (rows <= 0 || cols <= 0) return;
    const int row = shards.flat_row(at), last_row = row + rows - 1;
    const int owner = shards.owner(row, at.col), local_row = shards.local_row(owner, row);
    const bool one_box = rows == Stages::piece_lines &&
                         shards.owner(last_row, at.col + cols - 1) == owner &&
                         shards.local_row(owner, last_row) == local_row + rows - 1;
    if (!one_box) {
      send_by_lines(params.reduction.exchange, half, piece, row, at.col, rows);
    } else if (ptx::elect_one()) {
      ptx::tma_store(&params.slots[owner], shards.inbox_col(owner, at.col), local_row, half, &piece,
                     policy);
    }
  }

  // For a piece with a shard's edge in it: plain stores of 16 bytes, each to those who own a part.
  DG_DEVICE static void send_by_lines(const Exchange& exchange, int half, Piece& piece,
                                      int first_row, int first_col, int rows) {
    constexpr int width = 16 / sizeof(Wire);
    const Shards& shards = exchange.shards;
    const int unit = ptx::lane_index() % 8, col = first_col + unit * width;
    const int last_col = smaller(col + width, shards.shape.cols) - 1;
    if (last_col < col) return;
    for (int line = ptx::lane_index() / 8; line < rows; line += 4) {
      const int row = first_row + line;
      const Bytes16 data = *reinterpret_cast<const Bytes16*>(piece.at(line, unit * 16));
      DG_NO_UNROLL
      for (int owner = shards.owner(row, col); owner <= shards.owner(row, last_col); ++owner) {
        const int local_row = shards.local_row(owner, row);
        ptx::store_global(
            exchange.address<Wire>(owner, half, exchange.workspace.rank, local_row, col), data);
      }
    }
  }

  // A tile is whole cells, one for each lane.
  DG_DEVICE static void signal(const Shards& shards, const Call<Peers>& call, const Tile& tile) {
    using Unit = Cell<Peers>;
    constexpr int across = Config::tile_cols / Unit::cols;
    constexpr int cells = across * ceil_div(Config::tile_rows, Unit::rows);
    static_assert(Config::tile_cols % Unit::cols == 0 && cells <= warp_size);
    const int lane = ptx::lane_index();
    const Tile cell{tile.batch, tile.row + lane / across * Unit::rows,
                    tile.col + lane % across * Unit::cols};
    u32 owners = 0;
    DG_UNROLL
    for (int owner = 0; owner < Peers; ++owner) {
      owners |= u32(lane < cells && shards.owns_any(owner, cell, Unit::rows, Unit::cols)) << owner;
    }
    call.signal(Unit::index(shards.shape, cell), owners);
  }

  const Params& params;
  typename Stages::Filler staging;
  const Call<Peers> call;
};

}  // namespace dg
