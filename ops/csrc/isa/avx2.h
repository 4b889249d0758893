// AVX2 with FMA and F16C. isa/portable.h explains the primitives.
#pragma once

#include <algorithm>

#include "isa/avx2_base.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "avx2";

constexpr int kInt8TileRows = 4, kInt8TilePanels = 1, kPanelVectors = 2, kDepthStep = 4;
constexpr bool kUnsignedWeights = true;
using DotInput = int8_t;

inline Ints add_pairs(Ints sums, __m256i pairs) {
  // Left to itself, GCC postpones the additions, and spills the products or copies the sums.
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  return sums;
}

inline Ints dot(Ints sums, __m256i inputs, __m256i weights) {
  return add_pairs(sums, _mm256_maddubs_epi16(weights, inputs));
}

// With the levels' signs moved to the inputs, no pair of products saturates.
constexpr int kLevelBias = 0;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  return dot(sums, _mm256_sign_epi8(__m256i(inputs), __m256i(levels)),
             _mm256_abs_epi8(__m256i(levels)));
}

}  // namespace vbp::VBP_ISA

#include "isa/tiles.h"

namespace vbp::VBP_ISA {

// vpmaddubsw sums two products in 16 bits. Where it is safe, these tiles add more of them there.
struct Tiles : PlainTiles {
  static constexpr int kNarrowWidth = 7;

  // 16 bits hold 255 * 128. So with weights of 8 bits, two neighbouring inputs may add up to ±128,
  // which about one pair in seventy exceeds. With 7 bits, two steps' pairs are summed. Those of one
  // sign may add up to ±258, which hardly any exceed.
  template <int Width>
  static unsigned inexact_steps(const DotInput* p) {
    const auto pairs = [](__m256i x) { return _mm256_maddubs_epi16(_mm256_set1_epi8(1), x); };
    const auto fours = [&](__m256i x) {
      return _mm256_abs_epi16(_mm256_add_epi16(pairs(x), _mm256_shuffle_epi32(pairs(x), 0xb1)));
    };
    const __m256i x = load_weights(p), zero{};
    const __m256i sizes = Width == 8 ? _mm256_abs_epi16(pairs(x))
                                     : _mm256_max_epi16(fours(_mm256_max_epi8(x, zero)),
                                                        fours(_mm256_min_epi8(x, zero)));
    const __m256i large = _mm256_cmpgt_epi16(sizes, _mm256_set1_epi16(Width == 8 ? 128 : 258));
    return _mm256_movemask_ps(__m256(Ints(large) != 0));
  }

  template <int Width, int Rows, int Vectors, class Inputs, class Weights>
  VBP_INLINE static void add_two_steps(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                       Weights weights) {
    if constexpr (Width == 8) return PlainTiles::add_two_steps<Width>(sums, inputs, weights);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      const __m256i first = broadcast_inputs(inputs(r, 0)), second = broadcast_inputs(inputs(r, 1));
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const __m256i fours = _mm256_add_epi16(_mm256_maddubs_epi16(weights(v, 0), first),
                                               _mm256_maddubs_epi16(weights(v, 1), second));
        sums[r][v] = add_pairs(sums[r][v], fours);
      }
    }
  }

  // Products with narrow levels are so small that several steps always fit.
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
