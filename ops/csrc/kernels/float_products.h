// Multiply-add policies for float32 and bfloat16. Each loads kStep adjacent values as a vector of
// operands, and adds the products of two such vectors to kLanes float32 sums. A lane holds kDepth
// values, whose products go to one sum.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

struct InFloat32 {
  static constexpr int kDepth = 1, kStep = kLanes;

  template <class T>
  VBP_INLINE static Floats operands(const T* p, int64_t count) {
    return load(p, count);
  }
  // Each lane takes one of `count` columns, from `rows` rows. Up to kDepth, the others are zero.
  template <class T>
  VBP_INLINE static Floats columns(const T* p, int64_t /*stride*/, int /*rows*/, int64_t count) {
    return load(p, count);
  }
  VBP_INLINE static Floats add_products(Floats a, Floats b, Floats sums) {
    return multiply_add(a, b, sums);
  }
};

// Packs two bfloat16 values in each lane. Inputs of other types are rounded to bfloat16.
template <class OwnTiles>
struct InBFloat16 {
  static constexpr int kDepth = 2, kStep = 2 * kLanes;

  template <class T>
  VBP_INLINE static Floats operands(const T* p, int64_t count) {
    if (std::is_same_v<T, BFloat16> && count >= kStep) {
      Floats pairs;
      std::memcpy(&pairs, p, sizeof pairs);
      return pairs;
    }
    return OwnTiles::round_pairs(load(p, count), load(p + kLanes, count - kLanes));
  }
  VBP_INLINE static Floats columns(const BFloat16* p, int64_t stride, int rows, int64_t count) {
    if (rows == kDepth && count >= kLanes) return OwnTiles::interleave(p, p + stride);
    BFloat16 padded[kDepth][kLanes] = {};
    for (int r = 0; r < rows; ++r) {
      std::copy_n(p + r * stride, std::min<int64_t>(count, kLanes), padded[r]);
    }
    return OwnTiles::interleave(padded[0], padded[1]);
  }
  // An int8 is exact in bfloat16, which is the upper half of its float.
  VBP_INLINE static Floats columns(const int8_t* p, int64_t stride, int rows, int64_t count) {
    const Words second = rows == kDepth ? Words(load(p + stride, count)) : Words{};
    return Floats(Words(load(p, count)) >> 16 | second);
  }
  VBP_INLINE static Floats add_products(Floats a, Floats b, Floats sums) {
    return OwnTiles::dot_pairs(a, b, sums);
  }
};

// Writes `count` values as operands, padded with zeros to whole vectors. It works in place too.
template <class Products, class T>
VBP_INLINE void write_operands(const T* from, int64_t count, float* to) {
  for (int64_t k = 0; k < count; k += Products::kStep, to += kLanes) {
    store(to, Products::operands(from + k, count - k));
  }
}

// The policy for weights or a cache of type T. It never depends on the number of rows.
template <class T>
using ProductsOf = std::conditional_t<(std::is_same_v<T, BFloat16> || std::is_same_v<T, int8_t>) &&
                                          Tiles::kMultipliesBFloat16,
                                      InBFloat16<Tiles>, InFloat32>;

}  // namespace vbp::VBP_ISA
