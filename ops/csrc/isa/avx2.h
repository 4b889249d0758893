// AVX2 with FMA and F16C. isa/portable.h explains the primitives.
#pragma once

#include <algorithm>

#include "isa/avx2_base.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "avx2";

constexpr int kInt8TileRows = 4, kInt8TilePanels = 1, kPanelVectors = 2, kDepthStep = 4;
constexpr bool kUnsignedWeights = true;
using DotInput = int8_t;

inline Ints dot(Ints sums, __m256i inputs, __m256i weights) {
  const __m256i pairs = _mm256_maddubs_epi16(weights, inputs);
  // Left to itself, GCC postpones the additions, and spills the products or copies the sums.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sums;
}

// With the levels' signs moved to the inputs, no pair of products saturates.
constexpr int kLevelBias = 0;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  return dot(sums, _mm256_sign_epi8(__m256i(inputs), __m256i(levels)),
             _mm256_abs_epi8(__m256i(levels)));
}

// vpmaddubsw sums two products in 16 bits, which hold 255 * 128 and little more. So it is exact
// unless two neighbouring inputs add up to more than ±128, as about one pair in seventy does.
inline unsigned inexact_steps(const DotInput* p) {
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), load_weights(p));
  const __m256i large = _mm256_cmpgt_epi16(_mm256_abs_epi16(pairs), _mm256_set1_epi16(128));
  return _mm256_movemask_ps(__m256(Ints(large) != 0));
}

}  // namespace vbp::VBP_ISA

#include "isa/tiles.h"

namespace vbp::VBP_ISA {

struct Tiles : PlainTiles {
  // Products with narrow levels are small, so several steps add up in 16 bits before they widen.
  template <int Width, int Steps, int Rows, int Vectors, class Inputs>
  VBP_INLINE static void add_group(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                   const Ints (*levels)[Vectors]) {
    if constexpr (Width == 8) return PlainTiles::add_group<Width, Steps>(sums, inputs, levels);
    constexpr int kAtOnce = std::clamp(128 >> Width, 1, Steps);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        __m256i narrow{};
        VBP_UNROLL for (int step = 0; step < Steps; ++step) {
          const __m256i pairs = _mm256_maddubs_epi16(__m256i(levels[step][v]),
                                                     broadcast_inputs(inputs(r) + 4 * step));
          narrow = step % kAtOnce ? _mm256_add_epi16(narrow, pairs) : pairs;
          asm("" : "+x"(narrow));  // or GCC postpones the additions, as in `dot`
          if ((step + 1) % kAtOnce) continue;
          sums[r][v] += Ints(_mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
        }
      }
    }
  }
};

}  // namespace vbp::VBP_ISA
