// The primitives that AVX2 and AVX-VNNI share: all but the int8 dot product.
#pragma once

#include <cstdint>

#include "isa/float16.h"
#include "isa/x86.h"

namespace vbp::VBP_ISA {

constexpr int kLanes = 8, kRegisters = 16;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

inline __m128i load_half(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

inline __m256i load_weights(const int8_t* p) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(p));
}
inline __m256i broadcast_inputs(const int8_t* p) { return _mm256_set1_epi32(load_int32(p)); }

inline __m256i broadcast_16_inputs(const int8_t* p) {
  return _mm256_broadcastsi128_si256(load_half(p));
}
inline __m256i load_tables(const int8_t* const* tables) {
  return _mm256_set_m128i(load_half(tables[1]), load_half(tables[0]));
}
inline Ints look_up(__m256i tables, Ints codes) {
  return Ints(_mm256_shuffle_epi8(tables, __m256i(codes)));
}

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats widen(const Float16* p) { return _mm256_cvtph_ps(load_half(p)); }
inline Floats widen(const BFloat16* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_half(p)), 16));
}
inline Floats widen(const int8_t* p) {
  return _mm256_cvtepi32_ps(
      _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}

}  // namespace vbp::VBP_ISA
