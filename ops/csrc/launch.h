#pragma once

#include "isa.h"

namespace vbp {

// Runs the calls in turn, in one parallel region of torch's thread pool.
void launch(const Isa& isa, std::span<const Call> calls);

}  // namespace vbp
