// How kernels ask for weights, cached keys and states before they need them.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

// Memory serves four streams about a fifth faster than one. A kernel that reads four asks this many
// bytes ahead in each.
constexpr int kQuickStreamAhead = 1 << 10;
// One that reads a single stream asks much further ahead. A core drops requests while its queue is
// full, and a line that is missed stalls it, so it asks for each line again when that is nearer.
constexpr int kStreamAhead = 16 << 10, kStreamAgain = 4 << 10;

// The streams that the 4-bit and grouped kernels read, and how far ahead they ask. They have much
// to unpack for each byte, and were quickest with four streams on AVX2, and with one on AVX-512.
constexpr int kUnpackedStreams = kLanes == 8 ? 4 : 1;
constexpr int kUnpackedAhead =
    kUnpackedStreams > 1 ? kQuickStreamAhead + kScratchAlignment : kStreamAhead;

// Otherwise GCC works out each address of an inner loop beforehand, and keeps them on the stack.
template <class T>
VBP_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// They go only to the L2 cache. A request for L1 would hold one of its few line buffers until
// memory answered, which keeps a core well under the rate at which it can read.
template <int Bytes>
VBP_INLINE void prefetch_to_l2(const void* first) {
  VBP_UNROLL for (int byte = 0; byte < Bytes; byte += kScratchAlignment) {
    __builtin_prefetch(static_cast<const std::byte*>(first) + byte, 0, 2);
  }
}

}  // namespace vbp::VBP_ISA
