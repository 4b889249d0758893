// The primitives that the AVX-512 sets share.
#pragma once

#include "isa/float16.h"
#include "isa/x86.h"

namespace vbp::VBP_ISA {

constexpr int kLanes = 16, kRegisters = 32;
using Floats = float __attribute__((vector_size(64)));
using Ints = int32_t __attribute__((vector_size(64)));

inline __m256i load_half(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}
inline __m128i load_quarter(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats widen(const Float16* p) { return _mm512_cvtph_ps(load_half(p)); }
inline Floats widen(const BFloat16* p) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_half(p)), 16));
}
inline Floats widen(const int8_t* p) {
  return __builtin_convertvector(Ints(_mm512_cvtepi8_epi32(load_quarter(p))), Floats);
}

constexpr int kInt8TileRows = 6, kInt8TilePanels = 4, kPanelVectors = 1, kDepthStep = 4;
constexpr bool kUnsignedWeights = true;
using DotInput = int8_t;

inline __m512i load_weights(const int8_t* p) { return _mm512_loadu_si512(p); }
inline __m512i broadcast_inputs(const DotInput* p) { return _mm512_set1_epi32(load_int32(p)); }
inline Ints dot(Ints sums, __m512i inputs, __m512i weights) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), weights, inputs));
}

constexpr int kLevelBias = 128;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  return dot(sums, __m512i(inputs), __m512i(levels));
}

inline __m512i broadcast_16_inputs(const DotInput* p) {
  return _mm512_broadcast_i32x4(load_quarter(p));
}
// Masked broadcasts are fewer instructions, but slower on Zen 4.
inline __m512i load_tables(const int8_t* const* tables) {
  const __m256i low = _mm256_set_m128i(load_quarter(tables[1]), load_quarter(tables[0]));
  const __m256i high = _mm256_set_m128i(load_quarter(tables[3]), load_quarter(tables[2]));
  return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}
inline Ints look_up(__m512i tables, Ints codes) {
  return Ints(_mm512_shuffle_epi8(tables, __m512i(codes)));
}

}  // namespace vbp::VBP_ISA
