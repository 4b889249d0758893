// AVX2 with FMA and F16C. isa/portable.h explains the primitives.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "float16.h"

namespace vbp::avx2 {

constexpr const char* kName = "avx2";
constexpr int kLanes = 8;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline __m128i load_half(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Float16* p) { return _mm256_cvtph_ps(load_half(p)); }
inline Floats widen(const BFloat16* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(p)), 16));
}

// Products are taken in 16 bits. The 8-bit vpmaddubsw saturates, and the vpsignb that avoids that
// cannot negate -128 and costs as much as widening does.
constexpr int kInt8TileRows = 4, kPanelVectors = 2, kDepthStep = 2;
using DotInput = int16_t;

inline __m256i load_weights(const int8_t* p) { return _mm256_cvtepi8_epi16(load_half(p)); }
inline __m256i broadcast_inputs(const DotInput* p) {
  int32_t pair;
  __builtin_memcpy(&pair, p, sizeof pair);
  return _mm256_set1_epi32(pair);
}
inline Ints dot(Ints sums, __m256i inputs, __m256i weights) {
  sums += Ints(_mm256_madd_epi16(inputs, weights));
  asm("" : "+x"(sums));  // or GCC postpones the additions, and spills the products
  return sums;
}

}  // namespace vbp::avx2
