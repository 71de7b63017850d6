// Chooses, from the seed, which warp or asynchronous operation goes next.
#include "machine.h"

namespace dg::model {

u64 random(u64 limit) {
  u64 bits = machine->random_state += 0x9e3779b97f4a7c15;  // SplitMix64
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return (unsigned __int128)(bits ^ bits >> 31) * limit >> 64;
}

namespace {

// A fair coin keeps everyone abreast, and so finds little. Instead, for a stretch of steps, some
// ranks, blocks and roles run only when nothing else can.
struct Bias {
  u64 ranks = 0, blocks = 0, roles = 0, until = 0;
  bool split_warps = false;

  static u64 half() { return random(~0ull); }

  static Bias draw() {
    Bias bias;
    if (random(2)) bias.ranks = random(2) ? 1ull << random(machine->ranks.size()) % 64 : half();
    if (!random(3)) bias.blocks = half();
    if (random(2)) bias.roles = u32(random(2) ? 1u << random(12) : half() & half());
    bias.roles |= half() << loading;
    bias.split_warps = !random(4);
    bias.until = machine->steps + (16 << random(12));
    return bias;
  }

  bool starves(const Task& task) const {
    return (ranks >> task.rank % 64 | blocks >> task.block % 64 | roles >> task.role) & 1;
  }
};

void enqueue(Warp& warp) {
  if (warp.queued || !warp.runnable) return;
  warp.queued = true;
  machine->ready.push_back({grid_of(*warp.block).rank, warp.block->index, warp.index, &warp, {}});
}

// Lanes poll together and then vote, so news for one is news for all.
void tell(Warp& warp) {
  ++warp.news;
  warp.runnable |= std::exchange(warp.parked, 0);
  enqueue(warp);
}

void lane_body() {
  Lane& lane = *current;
  grid_of(lane).kernel(grid_of(lane).arguments.data());
  exit_lane(lane);
  lane.fiber.pause();
}

void run_warp(Warp& warp, const Bias& bias) {
  const u32 chosen = warp.runnable & (bias.split_warps ? Bias::half() : ~0u);
  const int shuffle = random(warp_size);
  for (int i = 0; i < warp_size; ++i) {
    if (!(chosen >> (i ^ shuffle) & 1)) continue;
    Lane& lane = warp.lanes[i ^ shuffle];
    current = &lane;
    lane.fiber.resume(lane_body);
    if (lane.exited) lane.fiber.free();
  }
  current = nullptr;
  warp.queued = false;
  enqueue(warp);
}

Task take(std::vector<Task>& tasks) {
  std::swap(tasks[random(tasks.size())], tasks.back());
  Task task = std::move(tasks.back());
  tasks.pop_back();
  return task;
}

// False when there is none.
bool run_task(Bias& bias) {
  auto &ready = machine->ready, &starved = machine->starved;
  if (machine->steps >= bias.until) {
    bias = Bias::draw();
    while (!starved.empty()) ready.push_back(take(starved));
  }
  if (ready.empty() && starved.empty()) return false;
  const bool last_resort = ready.empty();
  Task task = take(last_resort ? starved : ready);
  if (!last_resort && bias.starves(task)) {
    starved.push_back(std::move(task));
    return true;
  }
  ++machine->steps;
  machine->trace = machine->trace * 1000003 + (task.rank << 16 ^ task.block << 6 ^ task.role);
  if (task.warp) {
    run_warp(*task.warp, bias);
  } else {
    ++machine->progress;
    task.action();
  }
  return true;
}

void tell_everyone() {
  for (Rank& rank : machine->ranks) {
    for (auto& grid : rank.stream) {
      for (Cluster& cluster : grid->clusters) {
        for (Block& block : cluster.blocks) {
          for (Warp& warp : block.warps) tell(warp);
        }
      }
    }
  }
}

bool finished() {
  return std::all_of(machine->ranks.begin(), machine->ranks.end(),
                     [](const Rank& rank) { return rank.stream.empty(); });
}

}  // namespace

void later(const Block& block, Role role, std::function<void()> action) {
  machine->ready.push_back({grid_of(block).rank, block.index, role, nullptr, std::move(action)});
}

void wake(Lane& lane) {
  lane.blocked_in = nullptr;
  lane.warp->runnable |= 1u << lane.index;
  enqueue(*lane.warp);
}

void yield() { current->fiber.pause(); }

// A point of switching before an operation that a spin would not repeat.
void step() {
  yield();
  current->polls.clear();
  ++machine->progress;
}

void suspend(const char* operation) {
  current->blocked_in = operation;
  current->warp->runnable &= ~(1u << current->index);
  yield();
}

// A lane that asks twice about the same place, with no news in between, sleeps until there is some.
void poll(const void* address, int parity) {
  Lane& lane = *current;
  Warp& warp = *lane.warp;
  const auto same = [&](const Poll& earlier) { return earlier.address == address; };
  if (lane.polls_news == warp.news && std::any_of(lane.polls.begin(), lane.polls.end(), same)) {
    warp.runnable &= ~(1u << lane.index);
    warp.parked |= 1u << lane.index;
    yield();
  }
  if (std::exchange(lane.polls_news, warp.news) != warp.news) lane.polls.clear();
  lane.polls.push_back({address, lane.site, parity});
  auto& watchers = machine->watchers[uintptr_t(address) / 8];
  if (std::find(watchers.begin(), watchers.end(), &warp) == watchers.end())
    watchers.push_back(&warp);
}

void changed(const void* address) {
  const auto found = machine->watchers.find(uintptr_t(address) / 8);
  if (found == machine->watchers.end()) return;
  for (Warp* warp : found->second) tell(*warp);
  found->second.clear();
}

// The clock stands still while anything can move, so a slow schedule never looks like a dead peer.
void run() {
  constexpr int patience = 64;  // rounds in which every sleeper polls again, to no effect
  constexpr int patience_for_deadlines = 4096;  // 16 s on the model's clock
  const Options& options = machine->options;
  machine->random_state = options.seed;
  machine->elected_lane = random(warp_size);
  Bias bias;
  advance_streams();
  int idle_rounds = 0;
  for (u64 progress = 0;; tell_everyone()) {
    while (run_task(bias)) {
      if (machine->steps > options.max_steps) fail("livelock: out of steps" + who_waits());
    }
    if (finished()) return;
    if (std::exchange(progress, machine->progress) != machine->progress) idle_rounds = 0;
    if (++idle_rounds <= patience) continue;
    if (!options.let_deadlines_expire || idle_rounds > patience_for_deadlines) {
      fail("deadlock" + who_waits());
    }
    machine->now_ns += 4'000'000;
    machine->options.check_races = false;  // a call that gives up reads what never came
  }
}

}  // namespace dg::model
