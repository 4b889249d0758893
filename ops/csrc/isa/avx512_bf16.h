// AVX-512 with VNNI, and with the dot product of bfloat16 pairs.
#pragma once

#include "isa/avx512_base.h"
#include "isa/tiles.h"
#include "runtime/calls.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "avx512-bf16";
using OwnCalls = std::variant<LinearCall, PerExpert<LinearCall>, AttentionCall>;

struct Tiles : PlainTiles {
  static constexpr bool kMultipliesBFloat16 = true;

#ifndef VBP_EMULATED
  // Each lane of `a` and `b` holds two bfloat16 values. Subnormal numbers count as zero.
  VBP_INLINE static Floats dot_pairs(Floats a, Floats b, Floats sums) {
    return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
  }

  // Rounds the values of `first` and then of `second` to nearest even.
  VBP_INLINE static Floats round_pairs(Floats first, Floats second) {
    return Floats(_mm512_cvtne2ps_pbh(second, first));
  }

  // Lane i holds first[i] and second[i].
  VBP_INLINE static Floats interleave(const BFloat16* first, const BFloat16* second) {
    const Ints order = Ints{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001;
    return Floats(_mm512_permutex2var_epi16(_mm512_castsi256_si512(load_half(first)),
                                            __m512i(order + (32 << 16)),
                                            _mm512_castsi256_si512(load_half(second))));
  }
#else
  // A model of those instructions, which SIMDe lacks.
  static float flushed(float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; }

  static Floats dot_pairs(Floats a, Floats b, Floats sums) {
    BFloat16 left[2 * kLanes], right[2 * kLanes];
    __builtin_memcpy(left, &a, sizeof a), __builtin_memcpy(right, &b, sizeof b);
    for (int i = 2 * kLanes - 1; i >= 0; --i) {
      const float x = flushed(float(left[i])), y = flushed(float(right[i]));
      sums[i / 2] = flushed(__builtin_fmaf(x, y, flushed(sums[i / 2])));
    }
    return sums;
  }

  static Floats round_pairs(Floats first, Floats second) {
    BFloat16 all[2 * kLanes];
    for (int i = 0; i < kLanes; ++i) {
      all[i] = BFloat16(flushed(first[i])), all[kLanes + i] = BFloat16(flushed(second[i]));
    }
    return std::bit_cast<Floats>(all);
  }

  static Floats interleave(const BFloat16* first, const BFloat16* second) {
    BFloat16 all[2 * kLanes];
    for (int i = 0; i < kLanes; ++i) all[2 * i] = first[i], all[2 * i + 1] = second[i];
    return std::bit_cast<Floats>(all);
  }
#endif
};

}  // namespace vbp::VBP_ISA
