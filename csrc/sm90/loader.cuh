// The threads that fill the ring of stages: one, or two that take every other step.
#pragma once

#include <feed.cuh>

namespace dg::sm90 {

template <class Config, class Source, class Scheduler, int Stages, int Loaders> class Loader {
  using Stage = typename Source::Stage;

 public:
  // `turn` tells the loaders apart.
  DG_DEVICE Loader(const typename Source::Params& params, Scheduler& scheduler, Stage* stages,
                   const Ring<Stages>& ring, int turn)
      : params(params), scheduler(scheduler), stages(stages), ring(ring), ahead(turn) {
    this->ring.slot = turn;
  }

  // These two are called by a whole warp. They meet the rest of the cluster, and start() awaits the
  // grid ahead. Until then, only L2 is asked for anything.

  // Finding a tile takes half a microsecond, so a fixed schedule's first is found before the start.
  template <class Meet, class Start>
  DG_DEVICE void run_fixed(int warm_steps, Meet meet, Start start) {
    Work work{};
    bool has_work = scheduler.next_to_load(work);
    const Source likely(params, work.tile);
    if (has_work && ahead == 0 && ptx::elect_one()) {
      likely.warm_up(work.k_begin, end_after(work, warm_steps));
    }
    meet();
    if constexpr (draws<Scheduler>) scheduler.take_seat(work, has_work);
    const Source first = draws<Scheduler> ? Source(params, work.tile) : likely;
    start();
    if (!ptx::elect_one()) return;
    if constexpr (guesses<Scheduler>) {
      // The ring fills while the guess is checked. If it was wrong, the consumers discard that.
      Work head = work;
      head.k_end = work.k_begin = end_after(work, Stages);
      if (has_work) load(first, head);
      has_work &= scheduler.confirm();
    }
    if (has_work) load(first, work);
    load_the_rest();
  }

  // `guess` is what the block is likely to get.
  template <class Start> DG_DEVICE void run_guessing(Work guess, int warm_steps, Start start) {
    guess.k_end = end_after(guess, warm_steps);
    if (ptx::elect_one()) Feed<Source>::warm_up(params, guess);
    start();
    if (!ptx::elect_one()) return;
    scheduler.look_ahead();
    load_the_rest();
  }

 private:
  DG_DEVICE static int end_after(const Work& work, int steps) {
    return smaller(work.k_end, work.k_begin + steps);
  }

  DG_DEVICE void load_the_rest() {
    Feed<Source> feed(params);
    for (WorkOf<Config> work; scheduler.next_to_load(work);) {
      Feed<Source>::place(params, work.tile);
      load(feed.open(work.tile), work);
    }
    scheduler.finish_loading();
    if constexpr (Config::multicasts) ring.wait_all_emptied(ahead, Loaders);
  }

  template <class Loads> DG_DEVICE void load(const Loads& loads, const WorkOf<Config>& work) {
    int k = work.k_begin + ahead;
    DG_NO_UNROLL
    for (; k < work.k_end; k += Loaders, ring.advance(Loaders)) {
      wait_for_room();
      loads.load(stages[ring.slot], k, ring.filled());
      if (k == larger(work.k_begin, work.k_end - 2)) scheduler.look_ahead();
    }
    if constexpr (Loaders > 1) ahead = k - work.k_end;
  }

  // To keep a stage spare, each slot is awaited one step early.
  DG_DEVICE void wait_for_room() {
    constexpr bool has_time = Loaders == 1 && Config::tile_m + Config::tile_n > 192;
    if constexpr (guesses<Scheduler> && has_time && Stages > 5) {
      Ring<Stages> awaited = ring;
      awaited.advance(scheduler.spare_stages());
      awaited.wait_emptied();
    } else {
      ring.wait_emptied();
    }
  }

  const typename Source::Params& params;
  Scheduler& scheduler;
  Stage* const stages;
  Ring<Stages> ring;
  int ahead;  // the other loader's steps before this one's next
};

}  // namespace dg::sm90
