// The kernels of one instruction set, and which sets this CPU can run.
#pragma once

#include <vector>

#include "calls.h"

namespace vbp {

// A call is cut into tasks that any thread may run, in any order, with the same result.
struct Plan {
  int64_t tasks;
  int64_t scratch_bytes;  // for each thread
};

struct Task {
  int64_t index;
  int threads;  // as given to `plan`
  std::byte* scratch;
};

constexpr int64_t kScratchAlignment = 64;

struct Isa {
  const char* name;
  // Int8 weights are packed as [N / panel_width, K / depth_step, panel_width, depth_step].
  int64_t panel_width, depth_step;
  Plan (*plan)(const Call&, int threads);
  void (*run)(const Call&, Task);
};

// Best first.
std::vector<const Isa*> supported_isas();

}  // namespace vbp
