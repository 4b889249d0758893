// A small float32 matrix product, whose right side may be stored in 16 bits. Every element is
// summed in order of depth, so it does not depend on the tile that computes it.
#pragma once

#include "kernels/simd.h"

namespace vbp::VBP_ISA {

template <class T>
struct Strided {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  operator Strided<const T>() const { return {data, stride}; }
  Strided from(int64_t row, int64_t col) const { return {(*this)[row] + col, stride}; }
};

constexpr int kMultiplyTileRows = 6;

// Reads `count` lanes of each vector of b, and asks for what lies `ahead` elements further on.
template <int Rows, int Vectors, bool Accumulate, class T>
VBP_INLINE void multiply_tile(Strided<const float> a, Strided<T> b, Strided<float> c, int64_t depth,
                              int64_t ahead, int64_t count = kLanes) {
  Floats sums[Rows][Vectors];
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = Accumulate ? load(c[r] + v * kLanes) : Floats{};
    }
  }
  for (int64_t k = 0; k < depth; ++k) {
    __builtin_prefetch(b[k] + ahead);
    Floats right[Vectors];
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = load(b[k] + v * kLanes, count);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats left = splat(a[r][k]);
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = multiply_add(left, right[v], sums[r][v]);
      }
    }
  }
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) store(c[r] + v * kLanes, sums[r][v]);
  }
}

template <int Rows, bool Accumulate, class T>
[[gnu::noinline]] void multiply_rows(Strided<const float> a, Strided<T> b, Strided<float> c,
                                     int64_t depth, int64_t cols, int64_t ahead) {
  int64_t col = 0;
  // Few rows need a wider tile to keep the multipliers busy.
  if constexpr (Rows <= 3) {
    for (; col + 4 * kLanes <= cols; col += 4 * kLanes) {
      multiply_tile<Rows, 4, Accumulate>(a, b.from(0, col), c.from(0, col), depth, ahead);
    }
  }
  for (; col + 2 * kLanes <= cols; col += 2 * kLanes) {
    multiply_tile<Rows, 2, Accumulate>(a, b.from(0, col), c.from(0, col), depth, ahead);
  }
  for (; col < cols; col += kLanes) {
    multiply_tile<Rows, 1, Accumulate>(a, b.from(0, col), c.from(0, col), depth, ahead, cols - col);
  }
}

// c[rows, cols] = (or +=) a[rows, depth] b[depth, cols]. The rows of c hold whole vectors.
template <bool Accumulate, class T>
void multiply(Strided<const float> a, Strided<T> b, Strided<float> c, int64_t rows, int64_t depth,
              int64_t cols, int64_t ahead) {
  for (int64_t r = 0; r < rows; r += kMultiplyTileRows) {
    with_constant<kMultiplyTileRows>(rows - r, [&](auto tile_rows) {
      multiply_rows<tile_rows, Accumulate>(a.from(r, 0), b, c.from(r, 0), depth, cols, ahead);
    });
  }
}

}  // namespace vbp::VBP_ISA
