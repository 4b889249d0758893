// Multiply-add policies for float32 and bfloat16. Each loads kStep adjacent values as a vector of
// operands, and adds the products of two such vectors to kLanes float32 sums.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

struct InFloat32 {
  static constexpr int kStep = kLanes;

  template <class T>
  VBP_INLINE static Floats operands(const T* p, int64_t count) {
    return load(p, count);
  }
  VBP_INLINE static Floats add_products(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

// Packs two bfloat16 values in each lane. Inputs of other types are rounded to bfloat16.
template <class OwnTiles>
struct InBFloat16 {
  static constexpr int kStep = 2 * kLanes;

  template <class T>
  VBP_INLINE static Floats operands(const T* p, int64_t count) {
    if (std::is_same_v<T, BFloat16> && count >= kStep) {
      Floats pairs;
      std::memcpy(&pairs, p, sizeof pairs);
      return pairs;
    }
    return OwnTiles::round_pairs(load(p, count), load(p + kLanes, count - kLanes));
  }
  VBP_INLINE static Floats add_products(Floats a, Floats b, Floats sums) {
    return OwnTiles::dot_pairs(a, b, sums);
  }
};

// The policy for weights of type T. It never depends on the number of rows.
template <class T>
using ProductsOf = std::conditional_t<std::is_same_v<T, BFloat16> && Tiles::kMultipliesBFloat16,
                                      InBFloat16<Tiles>, InFloat32>;

}  // namespace vbp::VBP_ISA
