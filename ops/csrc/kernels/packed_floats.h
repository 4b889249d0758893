// The float product of many rows. Both sides are transposed first, so that a vector holds several
// outputs, and a tile reads a third of the bytes.
//
// With few rows, lane j of a vector sums the products of operands j, j + kLanes and so on, and
// `sum_lanes` adds up the lanes. Here a pass does the work of one lane, and passes are added in
// that same order, so both ways give the same bits.
#pragma once

#include "kernels/float_products.h"
#include "kernels/prefetch.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

constexpr int kPackedTileRows = std::max(4, kLanes / 2), kPackedVectors = 3;
constexpr int kPackedCols = kPackedVectors * kLanes;

// Bit-reverses a pass's index to give its lane. In this order, `sum_lanes` adds neighbours first.
constexpr int reversed(int index, int half = kLanes / 2) {
  return half ? index % 2 * half + reversed(index / 2, half / 2) : 0;
}

// Holds `Vectors` times kLanes rows of a matrix, as [pass, step, Vectors] vectors.
template <int Vectors, class Products>
struct Packed {
  static constexpr int kStep = Products::kStep;

  Floats* data;
  int64_t steps;

  static int64_t bytes(int64_t depth) {
    return float_bytes(kLanes * Packed{nullptr, ceil_div(depth, kStep)}.pass_size() * kLanes);
  }
  static Packed take(Task& task, int64_t depth) {
    return {reinterpret_cast<Floats*>(take_floats(task, bytes(depth) / sizeof(float))),
            ceil_div(depth, kStep)};
  }

  // An odd size keeps the passes from falling into one set of the cache.
  int64_t pass_size() const { return steps * Vectors | 1; }
  Floats* pass(int index) const { return data + index * pass_size(); }

  // Transposes the rows from `first` on into this buffer. The last row repeats to fill it.
  void fill(const Matrix& m, int64_t first) const {
    with_float_type(m.dtype, [&]<class T>(T) {
      for (int v = 0; v < Vectors; ++v, first += kLanes) {
        const T* rows[kLanes];
        for (int r = 0; r < kLanes; ++r) rows[r] = m.row<T>(std::min(first + r, m.rows - 1));
        const auto square = [&](int64_t step, int64_t count) VBP_INLINE_LAMBDA {
          Floats lanes[kLanes];
          VBP_UNROLL for (int r = 0; r < kLanes; ++r) lanes[r] =
              Products::operands(rows[r] + step * kStep, count);
          transpose(lanes);
          VBP_UNROLL for (int j = 0; j < kLanes; ++j) pass(j)[step * Vectors + v] =
              lanes[reversed(j)];
        };
        for (int64_t step = 0; step < m.cols / kStep; ++step) square(step, kStep);
        if (m.cols % kStep) square(steps - 1, m.cols % kStep);
      }
    });
  }
};

// The weights to be packed next. Each pass prefetches `lines` cache lines of them.
struct NextWeights {
  const std::byte* next;
  int64_t lines;
};

using PackedSums = Floats[kPackedVectors][kPackedTileRows];

// Runs one pass, and adds passes pairwise: `waiting[n]` holds the sum of 2^n passes until as many
// again are done. Its last entry ends up with the result.
template <class Products>
VBP_INLINE void packed_pass(const float* x, const Floats* weights, int64_t steps, unsigned index,
                            PackedSums* waiting) {
  constexpr int kAhead = 1024 / sizeof(Floats);
  PackedSums sums = {};
  for (int64_t step = 0; step < steps; ++step, x += kLanes, weights += kPackedVectors) {
    __builtin_prefetch(x + 2 * kAhead * kLanes);
    VBP_UNROLL for (int v = 0; v < kPackedVectors; v += kScratchAlignment / sizeof(Floats)) {
      __builtin_prefetch(weights + kAhead * kPackedVectors + v);
    }
    VBP_UNROLL for (int r = 0; r < kPackedTileRows; ++r) {
      const Floats input = splat(x[r]);
      VBP_UNROLL for (int v = 0; v < kPackedVectors; ++v) {
        sums[v][r] = Products::add_products(input, weights[v], sums[v][r]);
      }
    }
  }
  for (; index & 1; index >>= 1, ++waiting) {
    VBP_UNROLL for (int v = 0; v < kPackedVectors; ++v) {
      VBP_UNROLL for (int r = 0; r < kPackedTileRows; ++r) sums[v][r] += (*waiting)[v][r];
    }
  }
  VBP_UNROLL for (int v = 0; v < kPackedVectors; ++v) {
    VBP_UNROLL for (int r = 0; r < kPackedTileRows; ++r)(*waiting)[v][r] = sums[v][r];
  }
}

// Multiplies the first `rows` of `x`, and calls f(first row, sums) for each tile.
template <class Products, class F>
[[gnu::noinline]] void multiply_packed(Packed<1, Products> x, int64_t rows,
                                       Packed<kPackedVectors, Products> weights, NextWeights& ahead,
                                       F f) {
  constexpr int kLevels = std::bit_width<unsigned>(kLanes);
  PackedSums waiting[kLanes / kPackedTileRows][kLevels];
  const int64_t tiles = ceil_div(std::min<int64_t>(rows, kLanes), kPackedTileRows);
  for (unsigned index = 0; index < kLanes; ++index) {
    for (int64_t i = 0; i < ahead.lines; ++i, ahead.next += kScratchAlignment) {
      prefetch_to_l2<1>(ahead.next);
    }
    for (int64_t t = 0; t < tiles; ++t) {
      packed_pass<Products>(reinterpret_cast<const float*>(x.pass(index)) + t * kPackedTileRows,
                            weights.pass(index), x.steps, index, waiting[t]);
    }
  }
  for (int64_t t = 0; t < tiles; ++t) f(t * kPackedTileRows, waiting[t][kLevels - 1]);
}

}  // namespace vbp::VBP_ISA
