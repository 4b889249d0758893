// The innermost loops of the linears, built on the primitives that are included before this file.
// An instruction set's `Tiles` is `PlainTiles`, or derives from it and brings faster ones.
#pragma once

#include <cstdint>

#include "isa/inline.h"

namespace vbp::VBP_ISA {

VBP_INLINE Ints broadcast_word(const void* p) {
  int32_t word;
  __builtin_memcpy(&word, p, sizeof word);
  return Ints{} + word;
}

struct PlainTiles {
  // How many tokens one instruction multiplies.
  static constexpr int kRowsAtOnce = 1;
  // Whether the set has `dot_pairs`, `round_pairs` and `interleave`, for products in bfloat16.
  static constexpr bool kMultipliesBFloat16 = false;
  // The `Width` to state for weights that have only seven bits. It is 7 if that makes tiles faster.
  static constexpr int kNarrowWidth = 8;

  // Returns a bit for each of the next kLanes steps, set if `add_two_steps` would overflow on that
  // step unless its inputs are halved.
  template <int Width>
  static unsigned inexact_steps(const DotInput*) {
    return 0;
  }

  // Puts sums in the order that `add_two_steps` and `add_group` keep them in, or back again.
  template <int Rows, int Vectors>
  VBP_INLINE static void rearrange(Ints (&)[Rows][Vectors]) {}

  // Adds the int8 products of `inputs(r, step)`, a pointer, and `weights(v, step)`, which have
  // `Width` bits.
  template <int Width, int Rows, int Vectors, class Inputs, class Weights>
  VBP_INLINE static void add_two_steps(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                       Weights weights) {
    VBP_UNROLL for (int step = 0; step < 2; ++step) {
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        const auto own = broadcast_inputs(inputs(r, step));
        VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = dot(sums[r][v], own, weights(v, step));
        }
      }
    }
  }

  // Adds the products of a group: 4 * Steps bytes at `inputs(r)`, and `levels[step][v]`. With a
  // `Width` of 8, the levels are as `dot_levels` takes them. Else they are from 0 to 2^Width - 1.
  template <int Width, int Steps, int Rows, int Vectors, class Inputs>
  VBP_INLINE static void add_group(Ints (&sums)[Rows][Vectors], Inputs inputs,
                                   const Ints (*levels)[Vectors]) {
    VBP_UNROLL for (int step = 0; step < Steps; ++step) {
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        const Ints own = broadcast_word(inputs(r) + 4 * step);
        VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[r][v] = dot_levels(sums[r][v], own, levels[step][v]);
        }
      }
    }
  }
};

}  // namespace vbp::VBP_ISA
