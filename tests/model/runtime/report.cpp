// What a failed run says.
#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace dg::model {

std::string text(const char* format, ...) {
  char line[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(line, sizeof line, format, values);
  va_end(values);
  return line;
}

std::string name_of(const Block& block) {
  return text("rank %d %s block %d", grid_of(block).rank, grid_of(block).name.c_str(), block.index);
}

// Python turns this into source lines.
std::string name_of(Site site) {
  Dl_info library;
  if (!dladdr(site, &library)) return "an unknown place";
  return text("<<%s|%zx>>", library.dli_fname, uintptr_t(site) - uintptr_t(library.dli_fbase) - 1);
}

std::string name_of(const Region& region, const void* address) {
  return text("byte %td of %s", (const u8*)address - region.base, region.name.c_str());
}

static std::string name_of(Block& block, const Poll& poll) {
  if (poll.parity < 0) {
    const Region& region = std::prev(machine->regions.upper_bound((const u8*)poll.address))->second;
    u64 value = 0;
    memcpy(&value, poll.address, -poll.parity);
    return text("%s, which holds 0x%llx,", name_of(region, poll.address).c_str(), value);
  }
  const size_t offset = (const u8*)poll.address - block.shared.base;
  const Barrier& barrier = barrier_at(block, offset);
  return text("parity %d of the mbarrier at %zu (phase %u lacks %d of %d arrivals and %lld bytes)",
              poll.parity, offset, barrier.phase, barrier.pending, barrier.arrivals, barrier.bytes);
}

// A line for each place where lanes of the warp wait, told by the first lane there.
static std::vector<std::string> waits_of(Warp& warp) {
  std::vector<std::string> lines;
  std::vector<Site> told;
  const auto is_new = [&](Site site) {
    if (std::count(told.begin(), told.end(), site)) return false;
    told.push_back(site);
    return true;
  };
  for (Lane& lane : warp.lanes) {
    // Lanes that wait for a polling lane's vote are no news.
    const auto& voters = warp.meeting.waiting;
    if (lane.exited || (warp.parked && std::count(voters.begin(), voters.end(), &lane))) continue;
    if (lane.blocked_in) {
      if (is_new(lane.site)) lines.push_back(lane.blocked_in + (" at " + name_of(lane.site)));
      continue;
    }
    for (const Poll& poll : lane.polls) {
      if (is_new(poll.site))
        lines.push_back(name_of(*warp.block, poll) + " at " + name_of(poll.site));
    }
  }
  return lines;
}

static std::string who_waits(Block& block) {
  std::map<std::string, std::string> warps_by_wait;
  for (Warp& warp : block.warps) {
    for (const std::string& wait : waits_of(warp)) warps_by_wait[wait] += text(" %d", warp.index);
  }
  std::string lines;
  for (const auto& [wait, warps] : warps_by_wait) {
    lines += "\n  " + name_of(block) + " warp" + warps + " waits for " + wait;
  }
  return lines;
}

std::string who_waits() {
  std::string lines;
  for (Rank& rank : machine->ranks) {
    for (auto& grid : rank.stream) {
      if (!grid->started) break;
      if (!grid->kernel) lines += text("\n  rank %d waits in %s", grid->rank, grid->name.c_str());
      for (Cluster& cluster : grid->clusters) {
        for (Block& block : cluster.blocks) lines += who_waits(block);
      }
      if (!grid->unstarted.empty()) {
        lines += text("\n  rank %d %s has %zu clusters that wait for an SM", grid->rank,
                      grid->name.c_str(), grid->unstarted.size());
      }
    }
  }
  return lines;
}

void fail(const std::string& message) {
  machine->failure = message;
  if (current) {
    machine->failure += text("\n  in %s thread %d at ", name_of(block_of(*current)).c_str(),
                             current->thread) + name_of(current->site);
  }
  current = nullptr;
  machine->failure_exit.jump();
}

}  // namespace dg::model
