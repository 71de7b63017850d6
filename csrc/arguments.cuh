// What either chip's kernel is launched with. dist_gemm/backends/gemm.py lays it out on the host.
#pragma once

#include <deadline.cuh>

namespace dg {

// When the next grid in the stream may start to set itself up. `early` is for local writers only.
enum class NextGrid : int { after_this_one, after_the_tiles, early };

// `Loop` is the part that multiplies: Hopper's main loop, or Blackwell's multiplier.
template <class Source, class Scheduler, class Writer, class Loop> struct GemmArguments {
  typename Source::Params source;
  typename Writer::Params writer;
  typename Scheduler::Params schedule;
  const float* alpha_on_device;  // used in place of `alpha` unless null
  Status* status;
  float alpha;
  NextGrid next_grid;
  typename Loop::Params loop;
};

}  // namespace dg
