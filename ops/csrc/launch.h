#pragma once

#include "isa.h"

namespace vbp {

// Runs a call to its end on torch's threads.
void launch(const Isa& isa, const Call& call);

}  // namespace vbp
