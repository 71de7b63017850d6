// Which tile a block works on next, and over which part of K.
//
// The loading thread and each consumer warp keep a scheduler of their own, and see the same work.
// Before that thread makes its own, its whole warp calls prepare().
//
// One that `is_fixed` lets any number of threads run it, and gives its first work before the grid
// ahead has ended. If it `guesses`, that work is the block's only once confirm() has returned true;
// after false, it starts again. confirm() waits for the one warp that calls reserve().
// If it `draws`, that work is only a hint until take_seat(), which waits for one warp's `Draw`.
#pragma once

#include <mailbox.cuh>
#include <order.cuh>

namespace dg {

template <class AnyTile> struct WorkOn {
  AnyTile tile;
  int k_begin, k_end;  // in steps of tile_k; never empty
  int in_tail = -1, part = 0;  // which of the tail's tiles, if any, and which part of its K
};

using Work = WorkOn<Tile>;
template <class Config> using WorkOf = WorkOn<TileOf<Config>>;

template <class Scheduler> inline constexpr bool guesses = false;
template <class Scheduler> inline constexpr bool draws = false;

// The last tiles, fewer than the clusters, each in several parts: see split_tail.cuh. All but the
// last part of each tile get a cluster. The spare clusters share the last parts, which are shorter.
struct Tail {
  int first, first_short;  // among the pieces of work
  int parts;
  Divisor tiles;
  u8* memory;
};

struct Schedule {
  Order order;  // of the clusters' tiles
  int count;    // of the pieces of work: whole tiles, then the tail's parts
  int k_steps, k_steps_per_part;
  int warm_steps;  // of b, that a block asks L2 for before the grid ahead has ended
  int cluster_m;   // for a kernel with `any_cluster`
  Tail tail;
  u32* tickets;  // for ClaimingScheduler: zero between launches

  template <class Config> DG_DEVICE Work work(int index) const {
    const bool in_tail = Config::splits_tail && index >= tail.first;
    const int part = in_tail ? tail.tiles.divide(index - tail.first) : 0;
    index -= part * tail.tiles.value;
    Tile tile = order[index];
    Config::move_to_block(tile, cluster_m);
    if (Config::max_split == 1 && !in_tail) return {tile, 0, k_steps};
    const int k_begin = (in_tail ? part : ptx::cluster_rank()) * k_steps_per_part;
    const int k_end = smaller(k_begin + k_steps_per_part, k_steps);
    return {tile, k_begin, k_end, in_tail ? index - tail.first : -1, part};
  }

  // The next piece of the cluster that has just had `index`, of so many that have any.
  template <class Config> DG_DEVICE int after(int index, int clusters) const {
    if (!Config::splits_tail || index < tail.first) return index + clusters;
    const int spare_clusters = clusters - (tail.first_short - tail.first);
    return index < tail.first_short ? count : index + spare_clusters;
  }
};

// Cluster c takes tiles c, c + clusters, and so on. Only for writers that never wait for a tile.
template <class Config> class StridingScheduler {
 public:
  using Params = Schedule;
  static constexpr bool is_fixed = true;

  struct Shared {
    DG_DEVICE void init() {}
  };

  DG_DEVICE static void prepare(const Schedule&, Shared&) {}

  DG_DEVICE StridingScheduler(const Schedule& schedule, Shared&, Waiter&) : schedule(schedule) {}

  DG_DEVICE void look_ahead() {}
  DG_DEVICE bool next_to_load(Work& work) { return next_to_multiply(work); }
  DG_DEVICE void finish_loading() {}
  DG_DEVICE bool is_done() const { return index >= schedule.count; }

  DG_DEVICE bool next_to_multiply(Work& work) {
    if (is_done()) return false;
    work = schedule.work<Config>(index);
    index = schedule.after<Config>(index, ptx::grid_clusters());
    return true;
  }

 private:
  const Schedule& schedule;
  int index = ptx::cluster_index();
};

// Clusters draw tickets from a counter, so a cluster that has not started holds no tile, and those
// that run can finish the product alone. The first block's loading thread draws and posts them.
template <class Config> class ClaimingScheduler {
  using Mail = Mailbox<Config, u32>;

 public:
  using Params = Schedule;
  using Shared = typename Mail::Shared;
  static constexpr bool is_fixed = false;

  DG_DEVICE static void prepare(const Schedule&, Shared&) {}

  DG_DEVICE ClaimingScheduler(const Schedule& schedule, Shared& shared, Waiter& waiter)
      : schedule(schedule), mail(shared, waiter) {}

  // Called once before each next_to_load, early enough to hide the counter's latency.
  DG_DEVICE void look_ahead() {
    if (Mail::sends()) drawn = ptx::atomic_add(schedule.tickets, 1);
  }

  DG_DEVICE bool next_to_load(Work& work) {
    mail.share(drawn);
    return !mail.stalled() && accept(drawn, work);
  }

  DG_DEVICE bool next_to_multiply(Work& work) { return accept(mail.receive(~0u), work); }

  DG_DEVICE void finish_loading() {
    if (!Mail::sends()) return;
    // Each cluster draws one ticket past the end, so the highest is the last.
    if (drawn == u32(schedule.count + ptx::grid_clusters() - 1)) {
      ptx::store_relaxed(schedule.tickets, 0u);
    }
    mail.close();
  }

 private:
  DG_DEVICE bool accept(u32 ticket, Work& work) {
    if (ticket >= u32(schedule.count)) return false;
    work = schedule.work<Config>(ticket);
    return true;
  }

  const Schedule& schedule;
  Mail mail;
  u32 drawn = 0;
};

// A consumer warp's work. With `Early`, each piece is fetched by a look_ahead() in the one before.
template <class Config, class Scheduler, bool Early> class Upcoming {
 public:
  DG_DEVICE explicit Upcoming(Scheduler& scheduler) : scheduler(scheduler) { look_ahead(); }

  DG_DEVICE void look_ahead() {
    if constexpr (Early) has_next = scheduler.next_to_multiply(next);
  }

  DG_DEVICE bool take(WorkOf<Config>& work) {
    if constexpr (!Early) return scheduler.next_to_multiply(work);
    work = next;
    return has_next;
  }

 private:
  Scheduler& scheduler;
  WorkOf<Config> next;
  bool has_next;
};

}  // namespace dg
