// AVX2 with the 256-bit VNNI dot product. isa/portable.h explains the primitives.
#pragma once

#include "isa/avx2_base.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "avx-vnni";

constexpr int kInt8TileRows = 6, kInt8TilePanels = 1, kPanelVectors = 2, kDepthStep = 4;
constexpr bool kUnsignedWeights = true;
using DotInput = int8_t;

inline Ints dot(Ints sums, __m256i inputs, __m256i weights) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), weights, inputs));
}

constexpr int kLevelBias = 128;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  return dot(sums, __m256i(inputs), __m256i(levels));
}

}  // namespace vbp::VBP_ISA

#include "isa/tiles.h"

namespace vbp::VBP_ISA {

using Tiles = PlainTiles;

}  // namespace vbp::VBP_ISA
