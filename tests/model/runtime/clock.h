// Vector clocks: what an actor is sure has happened. An actor is a warp, or one stream of
// asynchronous work, such as the bytes that an mbarrier counts or a thread's TMA stores.
#pragma once

#include <algorithm>
#include <memory>
#include <types.cuh>
#include <vector>

namespace dg::model {

using Actor = u16;  // 0 is nobody
using Time = u32;   // drawn from one counter, so that an Actor can be used again

class Clock {
 public:
  Time operator[](Actor actor) const { return actor < times_.size() ? times_[actor] : 0; }

  void raise(Actor actor, Time time) {
    if (actor >= times_.size()) times_.resize(actor + 1);
    times_[actor] = std::max(times_[actor], time);
  }

  // Keeps what either knows.
  void join(const Clock& other) {
    const size_t size = other.times_.size();
    if (size > times_.size()) times_.resize(size);
    for (size_t i = 0; i < size; ++i) times_[i] = std::max(times_[i], other.times_[i]);
  }

  // Keeps what both know.
  void meet(const Clock& other) {
    const size_t size = std::min(times_.size(), other.times_.size());
    times_.resize(size);
    for (size_t i = 0; i < size; ++i) times_[i] = std::min(times_[i], other.times_[i]);
  }

 private:
  std::vector<Time> times_;
};

using Snapshot = std::shared_ptr<const Clock>;

inline Snapshot joined(const Snapshot& a, const Snapshot& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto both = std::make_shared<Clock>(*a);
  both->join(*b);
  return both;
}

}  // namespace dg::model
