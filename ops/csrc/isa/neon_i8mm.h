// Arm NEON with the int8 matrix extension, which multiplies two tokens by two outputs, eight deep.
// It reads the same packed weights as plain NEON.
#pragma once

#include "isa/neon_base.h"
#include "isa/tiles.h"
#include "runtime/calls.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "neon-i8mm";
using OwnCalls =
    std::variant<Int8LinearCall, Int4LinearCall, GroupScaledCall, PerExpert<Int8LinearCall>,
                 PerExpert<Int4LinearCall>, PerExpert<GroupScaledCall>>;

// Tokens go in pairs. Of a pair's two vectors of sums, the first holds both tokens' sums for two
// outputs, and the second for the other two. A last, odd token takes the plain dot product.
struct Tiles : PlainTiles {
  static constexpr int kRowsAtOnce = 2;

  template <int Rows, int Vectors>
  VBP_INLINE static void rearrange(Ints (&sums)[Rows][Vectors]) {
    VBP_UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const auto a = int64x2_t(sums[r][v]), b = int64x2_t(sums[r + 1][v]);
        sums[r][v] = Ints(vzip1q_s64(a, b)), sums[r + 1][v] = Ints(vzip2q_s64(a, b));
      }
    }
  }

  template <int Width, int Rows, int Vectors, class Inputs, class Weights>
  VBP_INLINE static void add_two_steps(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                       Weights weights) {
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto first = int32x4_t(weights(v, 0)), second = int32x4_t(weights(v, 1));
      const int8x16_t outputs[] = {int8x16_t(vzip1q_s32(first, second)),
                                   int8x16_t(vzip2q_s32(first, second))};
      VBP_UNROLL for (int r = 0; r + 1 < Rows; r += 2) {
        const int8x16_t both = vcombine_s8(vld1_s8(inputs(r, 0)), vld1_s8(inputs(r + 1, 0)));
        VBP_UNROLL for (int i = 0; i < 2; ++i) {
          sums[r + i][v] = Ints(vmmlaq_s32(int32x4_t(sums[r + i][v]), both, outputs[i]));
        }
      }
      if constexpr (Rows % 2) {
        Ints& last = sums[Rows - 1][v];
        last = dot(last, broadcast_inputs(inputs(Rows - 1, 0)), int8x16_t(first));
        last = dot(last, broadcast_inputs(inputs(Rows - 1, 1)), int8x16_t(second));
      }
    }
  }

  template <int Width, int Steps, int Rows, int Vectors, class Inputs>
  VBP_INLINE static void add_group(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                   const Ints (*levels)[Vectors]) {
    VBP_UNROLL for (int first = 0; first < Steps; first += 2) {
      add_two_steps<8>(
          sums, [&](int r, int step) VBP_INLINE_LAMBDA { return inputs(r) + 4 * (first + step); },
          [&](int v, int step) VBP_INLINE_LAMBDA { return levels[first + step][v]; });
    }
  }
};

}  // namespace vbp::VBP_ISA
