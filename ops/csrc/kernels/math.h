// Elementary functions on vectors, good to about float32's last bits. NaN in gives NaN out.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

// Adding this rounds a small float to the nearest integer, which lands in the sum's low bits.
constexpr float kRoundingBias = 0x1.8p23f;

template <class... Rest>
VBP_INLINE Floats polynomial(Floats x, float constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, splat(constant));
  }
}

VBP_INLINE Floats magnitude(Floats x) { return Floats(Ints(x) & 0x7fffffff); }

// Exactly 0 below -87, and finite always.
VBP_INLINE Floats exp(Floats x) {
  x = x > 88.f ? splat(88.f) : x;
  const Floats biased = multiply_add(x, splat(1.44269504f), splat(kRoundingBias));
  const Floats n = biased - kRoundingBias;
  // x - n ln 2, with ln 2 in two parts so that the first product is exact.
  const Floats r =
      multiply_add(n, splat(-1.42860677e-6f), multiply_add(n, splat(-0x1.62e4p-1f), x));
  const Floats taylor =
      polynomial(r, 1.f, 1.f, 1.f / 2, 1.f / 6, 1.f / 24, 1.f / 120, 1.f / 720, 1.f / 5040);
  const Floats power_of_two = Floats((Words(biased) + 127) << 23);
  return x < -87.f ? Floats{} : taylor * power_of_two;
}

// For x <= 0, where the result will be rounded to bfloat16. It is good to 1.1e-4, and exactly 0
// below -88.
VBP_INLINE Floats coarse_exp(Floats x) {
  constexpr float kLog2E = 1.44269504f, kBias = kRoundingBias + 127;
  x = larger(splat(-88.f), x);
  const Floats biased = multiply_add(x, splat(kLog2E), splat(kBias));
  const Floats fraction = multiply_add(x, splat(kLog2E), kBias - biased);
  return polynomial(fraction, 1.f, 0.69328293f, 0.24221096f, 0.05500893f) *
         Floats(Words(biased) << 23);
}

inline float exp(float x) { return exp(splat(x))[0]; }

VBP_INLINE Floats sigmoid(Floats x) { return 1.f / (1.f + exp(-x)); }

VBP_INLINE Floats tanh(Floats x) {
  // Near zero the closed form cancels, so a series takes over.
  const Floats series = x * polynomial(x * x, 1.f, -1.f / 3, 2.f / 15, -17.f / 315, 62.f / 2835);
  return magnitude(x) < 0.25f ? series : 2.f * sigmoid(2.f * x) - 1.f;
}

// The standard normal distribution function (Abramowitz and Stegun, 26.2.19), which needs no exp.
VBP_INLINE Floats normal_cdf(Floats x) {
  const Floats z = magnitude(x);
  Floats excess = z * polynomial(z, 0.0498673470f, 0.0211410061f, 0.0032776263f, 0.0000380036f,
                                 0.0000488906f, 0.0000053830f);
  // The tail is (1 + excess)^-16 / 2. The 1 is added late, since each squaring doubles its
  // rounding.
  VBP_UNROLL for (int i = 0; i < 2; ++i) excess = multiply_add(excess, excess, excess + excess);
  const Floats fourth = 1.f + excess, eighth = fourth * fourth, tail = 0.5f / (eighth * eighth);
  return x < 0.f ? tail : 1.f - tail;
}

}  // namespace vbp::VBP_ISA
