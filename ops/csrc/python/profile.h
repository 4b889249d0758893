// The name and the cost of each call, for profiles.
#pragma once

#include <string>

#include "runtime/calls.h"

namespace vbp {

// The name of the call's type, such as vbp::NormCall.
std::string kind_of(const Call& call);

// The minimum memory traffic and arithmetic of a call. Row-wise kernels count as zero.
struct Cost {
  int64_t bytes = 0;  // of weights, cached keys and states, moved to or from memory
  int64_t products = 0;
  const char* product_type = "float";
};

Cost cost_of(const Call& call);

}  // namespace vbp
