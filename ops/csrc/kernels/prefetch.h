// How kernels ask for weights, cached keys and states before they need them.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

// A kernel that has much to do for each byte reads one stream, and asks this many bytes ahead.
constexpr int kStreamAhead = 16 << 10;
// A core drops requests while its queue is full, and a line that is missed stalls it. So kernels
// ask for each line again, this many bytes ahead.
constexpr int kStreamAgain = 4 << 10;
// A kernel that is far quicker than memory does better with four streams, each this far ahead.
constexpr int kQuickStreamAhead = 1 << 10;

// They go only to the L2 cache. A request for L1 would hold one of its few line buffers until
// memory answered, which keeps a core well under the rate at which it can read.
template <int Bytes>
VBP_INLINE void prefetch_to_l2(const void* first) {
  VBP_UNROLL for (int byte = 0; byte < Bytes; byte += kScratchAlignment) {
    __builtin_prefetch(static_cast<const std::byte*>(first) + byte, 0, 2);
  }
}

}  // namespace vbp::VBP_ISA
