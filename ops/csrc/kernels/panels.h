// The right side of a product that many rows use. It is turned into operands once, and laid out so
// that a tile reads one run of memory. The sums have the same bits as those of `multiply`.
#pragma once

#include "kernels/multiply.h"

namespace vbp::VBP_ISA {

// The vectors and the columns of one panel.
constexpr int kTileVectors = kMultiplySums / kMultiplyTileRows, kTileCols = kTileVectors * kLanes;

// Holds operands as [panel, step, kTileVectors] vectors.
template <class Products>
class Panels {
 public:
  static int64_t bytes(int64_t depth, int64_t cols) {
    return float_bytes(ceil_div(depth, Products::kDepth) * round_up(cols, kTileCols));
  }

  Panels(Task& task, int64_t depth, int64_t cols)
      : data_(take_floats(task, bytes(depth, cols) / sizeof(float))),
        steps_(ceil_div(depth, Products::kDepth)) {}

  float* at(int64_t step, int64_t col) const {
    return data_ + (col / kTileCols * steps_ + step) * kTileCols + col % kTileCols;
  }

  // Fills `Vectors` vectors of one panel, from row `first` and column `col` on. `b` is as in
  // `multiply_tile`.
  template <int Vectors, class Right>
  VBP_INLINE void fill(int64_t first, int64_t col, int64_t depth, Right b) const {
    float* to = at(first / Products::kDepth, col);
    for_each_step<Products>(depth, [&](int64_t step, int rows) VBP_INLINE_LAMBDA {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        store(to + step * kTileCols + v * kLanes, b(step, v, rows));
      }
    });
  }

  // Writes `cols` of c, summed over `depth`. They begin at a panel and at a step. There must be at
  // least a tile's rows, since the last tile overlaps the one before it.
  [[gnu::noinline]] void multiply(Strided<const float> a, Strided<float> c, int64_t rows,
                                  Range depth, Range cols) const {
    const int64_t first = depth.begin / Products::kDepth;
    const int64_t whole = round_up(depth.size(), Products::kDepth);
    for (int64_t col = cols.begin; col < cols.end; col += kTileCols) {
      const auto right = [panel = at(first, col)](int64_t step, int v, int) {
        return load(panel + step * kTileCols + v * kLanes);
      };
      with_constant<kTileVectors>(ceil_div(cols.end - col, kLanes), [&](auto vectors) {
        for (int64_t next = 0; next < rows; next += kMultiplyTileRows) {
          const int64_t r = std::min(next, rows - kMultiplyTileRows);
          multiply_tile<Products, kMultiplyTileRows, vectors, false>(a.from(r, first), right,
                                                                     c.from(r, col), whole);
        }
      });
    }
  }

 private:
  float* const data_;
  const int64_t steps_;
};

}  // namespace vbp::VBP_ISA
