// The primitives that the NEON sets share.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#else
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/arm/neon.h>
#endif

#include <bit>
#include <cstdint>

#include "isa/float16.h"

namespace vbp::VBP_ISA {

constexpr int kLanes = 4, kRegisters = 32;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline Floats widen(const Float16* p) {
  return vcvt_f32_f16(std::bit_cast<float16x4_t>(vld1_u16(&p->bits)));
}
inline Floats widen(const BFloat16* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&p->bits), 16));
}
inline Floats widen(const int8_t* p) {
  return __builtin_convertvector(Ints{p[0], p[1], p[2], p[3]}, Floats);
}

constexpr int kInt8TileRows = 6, kInt8TilePanels = 1, kPanelVectors = 4, kDepthStep = 4;
constexpr bool kUnsignedWeights = false;
using DotInput = int8_t;

inline int8x16_t load_weights(const int8_t* p) { return vld1q_s8(p); }
inline int8x16_t broadcast_inputs(const DotInput* p) {
  int32_t quad;
  __builtin_memcpy(&quad, p, sizeof quad);
  return vreinterpretq_s8_s32(vdupq_n_s32(quad));
}
inline Ints dot(Ints sums, int8x16_t inputs, int8x16_t weights) {
  return Ints(vdotq_s32(int32x4_t(sums), inputs, weights));
}

constexpr int kLevelBias = 0;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  return dot(sums, int8x16_t(inputs), int8x16_t(levels));
}

inline int8x16_t broadcast_16_inputs(const DotInput* p) { return vld1q_s8(p); }
inline int8x16_t load_tables(const int8_t* const* tables) { return vld1q_s8(tables[0]); }
inline Ints look_up(int8x16_t table, Ints codes) {
  return Ints(vqtbl1q_s8(table, uint8x16_t(codes)));
}

}  // namespace vbp::VBP_ISA
