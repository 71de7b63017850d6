// The Hopper kernel: persistent, with one function per warp role.
//
//   warp 0       one thread loads operand tiles into a ring of stages
//   warps 1-3    the writer's helpers; for small tiles, the last may load every other step instead
//   warps 4-15   consumers, in one to three warp groups: multiply, then hand the tile to the writer
#pragma once

#include <arguments.cuh>
#include <scheduler.cuh>
#include <sm90/loader.cuh>
#include <sm90/plain_loop.cuh>
#include <split_k.cuh>
#include <split_tail.cuh>
#include <writers/output_writer.cuh>

namespace dg::sm90 {

template <class Config, class Source, class Scheduler, class Writer,
          class Loop = PlainLoop<Config, typename Source::Stage>>
class Gemm {
 public:
  using Arguments = GemmArguments<Source, Scheduler, Writer, Loop>;

  static constexpr int threads = (4 + Config::consumer_warps) * warp_size;

  DG_DEVICE static void run(const Arguments& arguments) {
    Shared& shared = *static_cast<Shared*>(ptx::shared_memory());
    const int warp = ptx::from_lane(ptx::thread_index() / warp_size, 0);
    Waiter waiter(arguments.status, Feed<Source>::patience(arguments.source));
    if (warp < 4) {
      if constexpr (moves_registers) ptx::shrink_registers<helper_registers>();
      if (warp == 0 || (loaders == 2 && warp == 3)) {
        load(arguments, shared, waiter, loaders == 2 && warp == 3);
      } else {
        if (warp == 1) init_barriers(shared);
        if constexpr (draws<Scheduler>) {
          if (warp == 2) draw(arguments, shared);
          else meet();
        } else {
          meet();
        }
        start(arguments, shared, warp == 2);
        Writer::help(arguments.writer, shared.writer, waiter, warp - 1);
      }
    } else {
      touch(arguments, shared, warp - 4);
      if constexpr (moves_registers) ptx::grow_registers<consumer_registers>();
      meet();
      start(arguments, shared);
      consume(arguments, shared, waiter, warp - 4);
    }
  }

 private:
  using Stage = typename Source::Stage;

  // The warp groups start with an even share of the registers, too few for the widest tiles.
  static constexpr int groups = Config::consumer_warps / 4, even_share = 512 / (groups + 1) / 8 * 8;
  static constexpr bool moves_registers = groups > 1 && Config::tile_n > 128;
  static constexpr int helper_registers = groups > 2 ? 32 : Writer::helper_registers;
  static_assert(groups <= 2 || !Writer::needs_sync, "no registers for the warps that serve peers");
  static constexpr int consumer_registers =
      ((groups + 1) * even_share - helper_registers) / groups / 8 * 8;

  // One thread takes longer to start a short step's multicast, or the loads of the smallest tiles,
  // than the tensor cores take to use them. Larger seated tiles merge more of theirs with one.
  static constexpr bool is_smallest = Config::tile_m + Config::tile_n <= 128 && guesses<Scheduler>;
  static constexpr bool multicasts_often =
      Config::multicasts && Config::tile_m * Config::tile_n < 64 * 128;
  static constexpr int loaders = 1 + (Scheduler::is_fixed && (is_smallest || multicasts_often));
  static_assert(!(Scheduler::is_fixed && Writer::needs_sync), "see docs/protocol.md: no deadlock");

  // Fetching a claimed tile takes some 400 cycles, which the last step of the one before can hide.
  static constexpr bool looks_ahead = Writer::needs_sync && Loop::has_time_at_the_end;

  struct Rest {
    typename SplitK<Config>::Shared split;
    typename SplitTail<Config>::Shared tail;
    typename Scheduler::Shared scheduler;
    typename Unpacker<Source>::Shared unpacker;
  };

  // The stages get all the shared memory that nothing else needs. The writer's is aligned to 1 KiB,
  // so each struct around it would take another.
  static constexpr int other_bytes = sizeof(typename Writer::Shared) + sizeof(Rest) + 512;
  static constexpr int stages =
      smaller((Config::shared_bytes - other_bytes) / sizeof(Stage), most_stages<Source>);
  static_assert(stages >= 2, "the writer leaves no room for two stages in shared memory");

  struct Shared {
    Stage stage[stages];
    typename Writer::Shared writer;
    Rest rest;
    // Filled by the loading thread and the stage's bytes. Emptied by the consumer warps of every
    // block that this one's loads reach.
    RingBarriers<stages> barriers;
    u32 touched[Config::consumer_warps];
  };
  static_assert(sizeof(Shared) <= Config::shared_bytes);

  struct ConsumersRing : Ring<stages> {
    RingBarriers<stages>& barriers;
    const Unpacker<Source> unpacker;

    DG_DEVICE void wait_filled() {
      Ring<stages>::wait_filled();
      unpacker.unpack(this->slot);
    }

    // If so, there is no need to call wait_filled.
    DG_DEVICE bool is_filled() const { return !unpacker.has_work && Ring<stages>::is_filled(); }

    DG_DEVICE void release(int slot) const {
      const int lane = ptx::lane_index();
      if (lane >= Config::multicast_blocks()) return;
      if constexpr (Config::multicasts) ptx::arrive_at(lane, &barriers.emptied[slot]);
      else ptx::arrive(&barriers.emptied[slot]);
    }

    DG_DEVICE void discard(int steps) {
      DG_NO_UNROLL
      for (; steps > 0; --steps, this->advance()) {
        this->wait_filled();
        ptx::sync_warp();  // or a late lane could find the slot's next lap
        release(this->slot);
      }
    }
  };

  struct IdleStages {
    int bytes;
    void* start;
    ConsumersRing& ring;

    DG_DEVICE void wait_until_free() const { ring.wait_last_emptied(); }
  };

  // After a block's last piece of work, nothing is loaded into them.
  DG_DEVICE static auto idle_stages(const Scheduler& scheduler, Shared& shared,
                                    ConsumersRing& ring) {
    if constexpr (Scheduler::is_fixed) {
      return IdleStages{scheduler.is_done() ? int(sizeof(shared.stage)) : 0, shared.stage, ring};
    } else {
      return NoRoom{};
    }
  }

  DG_DEVICE static void init_barriers(Shared& shared) {
    shared.barriers.init(1, Config::consumer_warps * Config::multicast_blocks());
    shared.writer.init();
    shared.rest.split.init();
    shared.rest.tail.init();
    shared.rest.scheduler.init();
    shared.rest.unpacker.init();
    ptx::fence_barrier_init();
  }

  // Every warp calls these two once: before it uses a barrier, and before it uses global memory.
  DG_DEVICE static void meet() {
    ptx::sync_block();
    if (Config::clustered && ptx::cluster_blocks() > 1) {
      ptx::cluster_arrive();
      ptx::cluster_wait();
    }
  }

  DG_DEVICE static void draw(const Arguments& arguments, Shared& shared) {
    typename Scheduler::Draw draw(arguments.schedule);
    meet();
    draw.announce(shared.rest.scheduler, arguments.status);
  }

  DG_DEVICE static void start(const Arguments& arguments, Shared& shared, bool reserves = false) {
    if constexpr (guesses<Scheduler>) {
      if (reserves) Scheduler::reserve(arguments.schedule, shared.rest.scheduler, arguments.status);
    }
    ptx::wait_for_prior_grid();
    // The next grid must reserve or draw after this one.
    if ((guesses<Scheduler> || draws<Scheduler>) && !reserves) return;
    if (!Writer::needs_sync && arguments.next_grid == NextGrid::early) ptx::allow_next_grid();
  }

  // The first read of each line of the arguments comes from memory: get that over with now.
  DG_DEVICE static void touch(const Arguments& arguments, Shared& shared, int warp) {
    constexpr int line = 64, warps = Config::consumer_warps;
    const u8* bytes = reinterpret_cast<const u8*>(&arguments);
    u32 seen = 0;
    DG_NO_UNROLL
    for (int at = warp * line; at < int(sizeof(Arguments)); at += warps * line) seen += bytes[at];
    if (ptx::lane_index() == 0) shared.touched[warp] = seen;
  }

  DG_DEVICE static void load(const Arguments& arguments, Shared& shared, Waiter& waiter, int turn) {
    const bool needs_guess = guesses<Scheduler> && turn > 0;
    if (needs_guess) meet();
    else if (guesses<Scheduler>) Scheduler::prepare(arguments.schedule, shared.rest.scheduler);
    Scheduler scheduler(arguments.schedule, shared.rest.scheduler, waiter);
    Loader<Config, Source, Scheduler, stages, loaders> loader(
        arguments.source, scheduler, shared.stage, {shared.barriers, waiter}, turn);
    const int warm_steps = arguments.schedule.warm_steps;
    if constexpr (Scheduler::is_fixed) {
      const auto meet_once = [&] {
        if (!needs_guess) meet();
      };
      loader.run_fixed(warm_steps, meet_once, [&] { start(arguments, shared); });
    } else {
      const Work guess = arguments.schedule.template work<Config>(ptx::cluster_index());
      loader.run_guessing(guess, warm_steps, [&] {
        meet();
        start(arguments, shared);
        Scheduler::prepare(arguments.schedule, shared.rest.scheduler);
      });
    }
  }

  DG_DEVICE static void consume(const Arguments& arguments, Shared& shared, Waiter& waiter,
                                int warp) {
    Scheduler scheduler(arguments.schedule, shared.rest.scheduler, waiter);
    SplitK<Config> split(shared.rest.split, waiter);
    SplitTail<Config> tail(arguments.schedule.tail, shared.rest.tail, waiter, warp);
    Writer writer(arguments.writer, shared.writer, waiter, warp);
    ConsumersRing ring{{shared.barriers, waiter},
                       shared.barriers,
                       {arguments.source, shared.stage, shared.rest.unpacker, waiter, warp}};
    if constexpr (guesses<Scheduler>) {
      if (!scheduler.confirm()) ring.discard(smaller(scheduler.guessed_steps(), stages));
    }
    if constexpr (draws<Scheduler>) scheduler.take_seat();
    const Loop loop(arguments.loop, shared.stage, warp);
    const float alpha = arguments.alpha_on_device ? *arguments.alpha_on_device : arguments.alpha;

    Upcoming<Config, Scheduler, looks_ahead> upcoming(scheduler);
    for (WorkOf<Config> work; upcoming.take(work);) {
      Feed<Source>::place(arguments.source, work.tile);
      writer.begin_tile(work.tile);
      tail.begin(work);
      Fragment<Config> fragment;
      // With undefined values on a path through the tail, ptxas serialises the matrix instructions.
      if constexpr (Config::splits_tail) fragment = {};
      fragment.warp = warp;
      loop.run(work, fragment, ring, writer, [&] {
        tail.arrive(work);
        upcoming.look_ahead();
      });
      if constexpr (Config::splits_tail) writer.free_registers();
      if (!split.combine(fragment)) continue;
      if (!tail.combine(work, fragment, idle_stages(scheduler, shared, ring))) continue;
      writer.write_batched(work.tile, fragment, alpha);
    }
    if (arguments.next_grid == NextGrid::after_the_tiles) ptx::allow_next_grid();
    split.finish();
    writer.finish();
  }
};

}  // namespace dg::sm90
