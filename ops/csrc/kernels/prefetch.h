// Prefetch distances and helpers, for weights, cached keys and states.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

// The prefetch distance in bytes for kernels that read four streams at once. Memory delivers four
// streams about a fifth faster than one.
constexpr int kQuickStreamAhead = 1 << 10;
// The two prefetch distances for kernels that read one stream. A core drops prefetches while its
// queue is full, and a missed line stalls it, so each line is prefetched far ahead and again
// nearby.
constexpr int kStreamAhead = 16 << 10, kStreamAgain = 4 << 10;

// The stream count and prefetch distance of the 4-bit and grouped kernels. They do much unpacking
// for each byte, and were fastest with four streams on AVX2 and one on AVX-512.
constexpr int kUnpackedStreams = kLanes == 8 ? 4 : 1;
constexpr int kUnpackedAhead =
    kUnpackedStreams > 1 ? kQuickStreamAhead + kScratchAlignment : kStreamAhead;

// Hides a pointer from the optimizer. Otherwise GCC precomputes each address of an inner loop, and
// spills them to the stack.
template <class T>
VBP_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Prefetches `Bytes` bytes into L2. A prefetch into L1 would hold one of its few line buffers until
// memory answered, which keeps a core well under its bandwidth.
template <int Bytes>
VBP_INLINE void prefetch_to_l2(const void* first) {
  VBP_UNROLL for (int byte = 0; byte < Bytes; byte += kScratchAlignment) {
    __builtin_prefetch(static_cast<const std::byte*>(first) + byte, 0, 2);
  }
}

}  // namespace vbp::VBP_ISA
