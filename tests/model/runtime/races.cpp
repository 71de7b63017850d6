// Finds two accesses that nothing orders, whichever of them this schedule happened to run first.
#include "machine.h"

namespace dg::model {

// A warp's time moves on only when it acts again, so that its 32 lanes share one snapshot.
Snapshot Warp::release() {
  if (!frozen) frozen = std::make_shared<Clock>(clock);
  return frozen;
}

void Warp::thaw() {
  if (!frozen) return;
  frozen.reset();
  clock.raise(actor, tick());
}

void Warp::acquire(const Snapshot& other) {
  if (!other || other == last_acquired) return;
  thaw();
  clock.join(*other);
  last_acquired = other;
}

Access access_by(Lane& lane, u16 kind) {
  Warp& warp = *lane.warp;
  warp.thaw();
  return {warp.actor, warp.clock[warp.actor], kind, lane.site, &warp.clock};
}

namespace {

std::string describe(Actor actor, Time time, u16 kind, Site site) {
  const std::string& name = std::prev(machine->actors[actor].names.lower_bound(time))->second;
  return text("\n  a %s by %s at ", kind & writes ? "write" : "read", name.c_str()) + name_of(site);
}

[[noreturn, gnu::cold]] void report(const char* fault, const Region& region, uintptr_t address,
                                    const History::Entry& first, const Access& second) {
  current = nullptr;  // both sides are named here
  fail(fault + (" on " + name_of(region, (const void*)address)) +
       describe(first.actor, first.time, first.kind, Site(u64(first.site))) +
       describe(second.actor, second.time, second.kind, second.site));
}

void record(const Region& region, History& history, uintptr_t address, u16 bytes,
            const Access& access) {
  const Clock& after = *access.after;
  const bool needs_proxy_fence = region.is_shared && access.kind == (reads | async);
  History::Entry *vacant = nullptr, *same = nullptr;
  for (History::Entry& entry : history.entries) {
    if (entry.bytes & bytes) {
      const bool ordered = after[entry.actor] >= entry.time;
      const bool conflicts = (entry.kind | access.kind) & writes;
      if (!ordered && conflicts && !(entry.kind & access.kind & strong)) {
        report("data race", region, address + __builtin_ctz(entry.bytes & bytes), entry, access);
      }
      if (needs_proxy_fence && entry.kind == writes &&
          after[machine->actors[entry.actor].fenced] < entry.time) {
        report("no fence_async_shared between two accesses", region, address, entry, access);
      }
      // Whatever would race with the old access now races with the new one.
      const bool superseded = access.kind & writes || !(entry.kind & writes);
      if (superseded && (ordered || entry.actor == access.actor)) entry.bytes &= ~bytes;
    }
    if (!entry.bytes) {
      vacant = &entry;
    } else if (entry.time == access.time && entry.actor == access.actor &&
               entry.kind == access.kind) {
      same = &entry;
    }
  }
  if (same) {
    same->bytes |= bytes;
    return;
  }
  if (!vacant) {  // forgetting can hide a race, but never invents one
    const int index = random(4);
    vacant = &history.entries[history.entries[index].kind & writes ? (index + 1) % 4 : index];
  }
  *vacant = {u64(access.site), access.kind, access.time, access.actor, bytes};
}

}  // namespace

void record(Region& region, const void* address, size_t bytes, const Access& access) {
  if (!machine->options.check_races) return;
  if (!region.history)
    region.history.reset((History*)calloc(region.bytes / 16 + 2, sizeof(History)));
  const uintptr_t first = uintptr_t(region.base) / 16, end = uintptr_t(address) + bytes;
  for (uintptr_t at = uintptr_t(address); at < end; at = (at | 15) + 1) {
    const uintptr_t piece = at & ~uintptr_t(15);
    const u32 mask = (1u << std::min<uintptr_t>(end - piece, 16)) - (1u << at % 16);
    record(region, region.history[at / 16 - first], piece, mask, access);
  }
}

}  // namespace dg::model
