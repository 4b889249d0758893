// The interface to each instruction set's kernels, and the launcher that runs them.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/calls.h"
#include "runtime/tiles.h"

namespace vbp {

// How a call is split into tasks. Any thread may run them, in any order, with the same result. Only
// a call with a single task may throw.
struct Plan {
  int64_t tasks;
  int64_t scratch_bytes;     // for each thread
  int64_t shared_bytes = 0;  // for all of them, filled by `prepare`
  // If true, each thread starts with a run of consecutive tasks. Otherwise they go round-robin.
  bool in_runs = false;
};

struct Task {
  int64_t index = 0;
  int threads = 1;  // as given to `plan`
  std::byte *scratch = nullptr, *shared = nullptr;
  TileKernel* tiles = nullptr;
  int64_t previous = -1;  // the task of this call whose scratch it inherits, if any
};

constexpr int64_t kScratchAlignment = 64;

// The entry points and the int8 weight layout of one instruction set.
struct Isa {
  const char* name;
  // Int8 weights are packed as [N / panel_width, K / depth_step, panel_width, depth_step].
  int64_t panel_width, depth_step;
  bool unsigned_weights;  // with 128 added to each
  Plan (*plan)(const Call&, int threads);
  void (*prepare)(const Call&, int threads, std::byte* shared);
  void (*run)(const Call&, Task);
  TileKernel* tiles = nullptr;  // if set, it takes the int8 products of many rows
};

// Returns the instruction sets that this build holds and this CPU can run, best first.
std::vector<const Isa*> supported_isas();

// Returns the supported set of that name, or throws std::invalid_argument with the cause.
const Isa& find_isa(std::string_view name);

// The timings of one call, in nanoseconds.
struct CallTimes {
  int64_t elapsed;  // until the next call began
  int64_t busy;     // in its tasks, summed over the threads
};

// Runs the calls in turn, in one parallel region of torch's thread pool. If given, `times` has a
// zeroed entry for each.
void launch(const Isa& isa, std::span<const Call> calls, CallTimes* times = nullptr);

}  // namespace vbp
