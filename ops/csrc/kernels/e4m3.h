// Widens e4m3 values, each to 1/256 of what it stands for.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

struct Fp8 {
  int8_t bits;

  explicit operator float() const { return float(std::bit_cast<Float16>(narrow(int16_t{bits}))); }
  // An e4m3's sign, exponent and mantissa, moved into a float16, give 1/256 of its value.
  template <class T>
  VBP_INLINE static T narrow(T extended) {
    return extended << 7 & ~0x4000;
  }
};

VBP_INLINE Floats widen(const Fp8* p) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
  Bytes bytes;
  std::memcpy(&bytes, p, sizeof bytes);
  Float16 halves[kLanes];
  const Halves moved = Fp8::narrow(from_lanes<Halves>([&](int lane) { return bytes[lane]; }));
  std::memcpy(halves, &moved, sizeof halves);
  return widen(halves);
}

}  // namespace vbp::VBP_ISA
