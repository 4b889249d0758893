// A small matrix product. Its left side holds operands, and its right side may be stored in fewer
// bits. Every element is summed in order of depth, so it does not depend on the tile that computes
// it.
#pragma once

#include "kernels/float_products.h"
#include "kernels/prefetch.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

template <class T>
struct Strided {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  operator Strided<const T>() const { return {data, stride}; }
  Strided from(int64_t row, int64_t col) const { return {(*this)[row] + col, stride}; }
};

inline Strided<float> take_rows(Task& task, int64_t rows, int64_t width) {
  const int64_t stride = float_bytes(width) / sizeof(float);
  return {take_floats(task, rows * stride), stride};
}

constexpr int kMultiplyTileRows = 6;

// The vectors of sums that a tile can keep in registers.
constexpr int kMultiplySums = kLanes == 16 ? 24 : 12;

// Reads a stored right side as operands. Vector v begins at `column(v)`, and has `count` lanes. It
// prefetches `ahead` elements further on, in every cache line if the rows are runs of at least
// `Run` elements. A `Run` of 0 turns prefetching off.
template <class Products, int Run, class T, class Column>
VBP_INLINE auto stored_operands(Strided<T> b, Column column, int64_t ahead,
                                int64_t count = kLanes) {
  return [=](int64_t step, int v, int rows) VBP_INLINE_LAMBDA {
    constexpr int kLine = std::clamp<int>(Run, 1, kScratchAlignment / sizeof(T));
    const T* first = b[step * Products::kDepth] + column(v);
    VBP_UNROLL for (int r = 0; r < Products::kDepth; ++r) {
      if (Run && v * kLanes % kLine == 0) prefetch_to_l2<1>(first + r * b.stride + ahead);
    }
    return Products::columns(first, b.stride, rows, count);
  };
}

// Calls f(step, rows) for each kDepth rows of a right side, and for any that are left.
template <class Products, class F>
VBP_INLINE void for_each_step(int64_t depth, F f) {
  const int64_t steps = depth / Products::kDepth;
  for (int64_t step = 0; step < steps; ++step) f(step, Products::kDepth);
  if (depth % Products::kDepth) f(steps, depth % Products::kDepth);
}

// Computes one tile of c, with the right side's operands from b(step, vector, rows).
template <class Products, int Rows, int Vectors, bool Accumulate, class Right>
VBP_INLINE void multiply_tile(Strided<const float> a, Right b, Strided<float> c, int64_t depth) {
  Floats sums[Rows][Vectors];
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = Accumulate ? load(c[r] + v * kLanes) : Floats{};
    }
  }
  for_each_step<Products>(depth, [&](int64_t step, int rows) VBP_INLINE_LAMBDA {
    Floats right[Vectors];
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) right[v] = b(step, v, rows);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats left = splat(a[r][step]);
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Products::add_products(left, right[v], sums[r][v]);
      }
    }
  });
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) store(c[r] + v * kLanes, sums[r][v]);
  }
}

template <class Products, int Rows, bool Accumulate, bool Prefetch, class T>
[[gnu::noinline]] void multiply_rows(Strided<const float> a, Strided<T> b, Strided<float> c,
                                     int64_t depth, int64_t cols, int64_t ahead) {
  int64_t col = 0;
  const auto tile = [&]<int Vectors>(int64_t count) VBP_INLINE_LAMBDA {
    const auto right = stored_operands<Products, Prefetch * Vectors * kLanes>(
        b.from(0, col), [](int v) { return v * kLanes; }, ahead, count);
    multiply_tile<Products, Rows, Vectors, Accumulate>(a, right, c.from(0, col), depth);
  };
  if constexpr (4 * Rows <= kMultiplySums) {
    for (; col + 4 * kLanes <= cols; col += 4 * kLanes) tile.template operator()<4>(kLanes);
  }
  for (; col + 2 * kLanes <= cols; col += 2 * kLanes) tile.template operator()<2>(kLanes);
  for (; col < cols; col += kLanes) tile.template operator()<1>(cols - col);
}

// c[rows, cols] = (or +=) a[rows, depth] b[depth, cols]. The rows of c hold whole vectors.
template <bool Accumulate, class Products = InFloat32, class T>
void multiply(Strided<const float> a, Strided<T> b, Strided<float> c, int64_t rows, int64_t depth,
              int64_t cols, int64_t ahead) {
  // Only the last tile prefetches, which leaves the others all their registers.
  int64_t r = 0;
  for (; r + kMultiplyTileRows < rows; r += kMultiplyTileRows) {
    multiply_rows<Products, kMultiplyTileRows, Accumulate, false>(a.from(r, 0), b, c.from(r, 0),
                                                                  depth, cols, 0);
  }
  if (r == rows) return;
  with_constant<kMultiplyTileRows>(rows - r, [&](auto tile_rows) {
    multiply_rows<Products, tile_rows, Accumulate, true>(a.from(r, 0), b, c.from(r, 0), depth, cols,
                                                         ahead);
  });
}

}  // namespace vbp::VBP_ISA
