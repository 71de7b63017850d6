// The tiles of a grouped product. Each expert's tiles start at its own first row, so only the
// device knows how many there are. A line is a row of one expert's tiles.
//
// The first block's loading thread finds each tile while the consumers still work on earlier ones.
#pragma once

#include <experts/offsets.cuh>
#include <scheduler.cuh>

namespace dg {

struct GroupedSchedule : Schedule {
  Offsets offsets;
  Status* status;
  Divisor across;  // tiles in a line
  Divisor ways;    // the order takes a tile from each of so many equal parts in turn: see order.cuh
  int band;        // the most lines that are swept from side to side together
};

// With `Claims` the clusters draw tickets, as in ClaimingScheduler. Otherwise they stride.
template <class Config, bool Claims> class GroupedScheduler {
  using Mail = Mailbox<Config, Bytes16>;
  using Work = WorkOn<GroupTile>;
  static_assert(Config::max_split == 1 && !Config::splits_tail);

 public:
  using Params = GroupedSchedule;
  static constexpr bool is_fixed = false;

  struct Shared {
    typename Mail::Shared mail;
    // Written by the loading warp, for its own use. Each lane counts one run of groups.
    int lines_before[warp_size];
    int tiles;
    bool spoiled;

    DG_DEVICE void init() { mail.init(); }
  };

  DG_DEVICE static void prepare(const Params& params, Shared& shared) {
    if (!Mail::sends()) return;
    const Offsets& offsets = params.offsets;
    const int lane = ptx::lane_index(), run = groups_in_run(offsets);
    const int stop = smaller((lane + 1) * run, offsets.experts + 1);
    u32 own = 0;
    bool falls = false;
    for (int group = lane * run; group < stop; ++group) {
      const int start = offsets.start(group), end = offsets.end(group);
      falls |= end < start;
      own += lines_of(u32(end) - u32(start));
    }
    u32 through = own;
    DG_UNROLL
    for (int step = 1; step < warp_size; step *= 2) {
      const u32 before = ptx::from_lane(through, larger(lane - step, 0));
      if (lane >= step) through += before;
    }
    const bool spoiled = ptx::ballot(falls);
    shared.lines_before[lane] = through - own;
    if (lane == warp_size - 1) {
      shared.spoiled = spoiled;
      shared.tiles = (spoiled ? lines_of(offsets.rows) : through) * params.across.value;
      if (spoiled && ptx::block_index() == 0) ptx::store_relaxed(&params.status->bad_offsets, 1u);
    }
    ptx::sync_warp();
  }

  DG_DEVICE GroupedScheduler(const Params& params, Shared& shared, Waiter& waiter)
      : params(params), shared(shared), mail(shared.mail, waiter) {}

  DG_DEVICE void look_ahead() {
    if constexpr (!Claims) ticket += ptx::grid_clusters();
    else if (Mail::sends()) ticket = ptx::atomic_add(params.tickets, 1);
  }

  DG_DEVICE bool next_to_load(Work& work) {
    Bytes16 message{};
    if (Mail::sends() && ticket < shared.tiles) {
      const GroupTile tile = find(Claims ? in_turn(ticket, shared.tiles, params.ways) : ticket);
      message = {{u32(tile.row), u32(tile.col), u32(tile.expert), u32(tile.end_row)}};
    }
    mail.share(message);
    return !mail.stalled() && accept(message, work);
  }

  DG_DEVICE bool next_to_multiply(Work& work) { return accept(mail.receive({}), work); }

  DG_DEVICE void finish_loading() {
    if (!Mail::sends()) return;
    // Each cluster draws one ticket past the end, so the highest is the last.
    if (Claims && ticket == shared.tiles + ptx::grid_clusters() - 1) {
      ptx::store_relaxed(params.tickets, 0u);
    }
    mail.close();
  }

 private:
  static constexpr int row_step =
      Config::tile_rows * (Config::swap_ab ? Config::cluster_n : Config::cluster_m);
  static constexpr int col_step =
      Config::tile_cols * (Config::swap_ab ? Config::cluster_m : Config::cluster_n);

  DG_DEVICE static u32 lines_of(u32 rows) { return (rows + row_step - 1) / row_step; }
  DG_DEVICE static int groups_in_run(const Offsets& offsets) {
    return offsets.experts / warp_size + 1;
  }

  DG_DEVICE GroupTile find(int index) const {
    const Offsets& offsets = params.offsets;
    if (shared.spoiled) return tile_in(GroupTile::spoiled, 0, offsets.rows, index);
    const int line = params.across.divide(index);
    int run = 0;
    DG_UNROLL
    for (int step = warp_size / 2; step > 0; step /= 2) {
      if (shared.lines_before[run + step] <= line) run += step;
    }
    int group = run * groups_in_run(offsets), first_line = shared.lines_before[run];
    int start = offsets.start(group), end = offsets.end(group);
    DG_NO_UNROLL
    while (group < offsets.experts && line >= first_line + int(lines_of(end - start))) {
      first_line += lines_of(end - start);
      start = end;
      end = offsets.end(++group);
    }
    const int expert = group < offsets.experts ? group : GroupTile::unused;
    return tile_in(expert, start, end, index - first_line * params.across.value);
  }

  DG_DEVICE GroupTile tile_in(int expert, int start, int end, int index) const {
    const int first_line = u32(params.across.divide(index)) / params.band * params.band;
    const u32 height = smaller(params.band, lines_of(end - start) - first_line);
    const u32 within = index - first_line * params.across.value;
    const int line = first_line + within % height, place = within / height;
    return {{0, start + line * row_step, place * col_step}, expert, end};
  }

  // A tile of no expert still takes one step, since the main loop cannot take none.
  DG_DEVICE bool accept(const Bytes16& message, Work& work) const {
    GroupTile tile{{0, int(message.word[0]), int(message.word[1])}, int(message.word[2]),
                   int(message.word[3])};
    if (tile.end_row == 0) return false;
    Config::move_to_block(tile, params.cluster_m);
    work = {tile, 0, tile.expert >= 0 ? params.k_steps : 1};
    return true;
  }

  const Params& params;
  const Shared& shared;
  Mail mail;
  int ticket = ptx::cluster_index() - ptx::grid_clusters();
};

}  // namespace dg
