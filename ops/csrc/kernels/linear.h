// The linear on 16- and 32-bit weights, which it reads where they lie: a tied head shares its
// table with the embedding.
#pragma once

#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

// Adds the bias and the residual to one vector of products, and stores it.
VBP_INLINE void finish(const LinearOutput& out, int64_t row, int64_t col, Floats products) {
  if (out.bias) products += load(out.bias, 0, col);
  if (out.residual) products += load(out.residual, row, col);
  store(out.values, row, col, products);
}

constexpr int kFloatTileRows = 3, kFloatTileCols = 4;

// results[r][c] = x[r] . weights[c], summed in the same order whatever `Rows` is.
template <int Rows, class T>
void float_tile(const float* x, int64_t x_stride, const T* const* weights, int64_t depth,
                int64_t prefetch_offset, float* results) {
  Floats sums[Rows][kFloatTileCols] = {};
  const auto step = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    Floats inputs[Rows];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * x_stride + k);
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) {
      if (Rows == 1) __builtin_prefetch(weights[c] + k + prefetch_offset);
      const Floats weight = load(weights[c] + k, count);
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][c] = multiply_add(inputs[r], weight, sums[r][c]);
      }
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= depth; k += kLanes) step(k, kLanes);
  if (k < depth) step(k, depth - k);
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) {
      results[r * kLanes + c] = sum_lanes(sums[r][c]);
    }
  }
}

inline Grid grid(const LinearCall& call, int threads) {
  return {call.out.values, float_bytes(call.x.cols), kFloatTileRows, kLanes, threads};
}

inline Plan plan(const LinearCall& call, int threads) { return grid(call, threads).plan(); }

// One vector of outputs, from column `col` on, for `Rows` tokens.
template <int Rows, class T>
void float_outputs(const LinearCall& call, const float* x, int64_t x_stride, int64_t row,
                   int64_t col) {
  const Matrix& weight = call.weight;
  float results[Rows * kLanes];
  for (int lane = 0; lane < kLanes; lane += kFloatTileCols) {
    const T* weights[kFloatTileCols];
    for (int c = 0; c < kFloatTileCols; ++c) {
      // Past the last output, repeat it; `finish` drops those lanes.
      weights[c] = weight.row<T>(std::min(col + lane + c, weight.rows - 1));
    }
    float_tile<Rows>(x, x_stride, weights, weight.cols, kFloatTileCols * weight.stride,
                     results + lane);
  }
  for (int r = 0; r < Rows; ++r) finish(call.out, row + r, col, load(results + r * kLanes));
}

inline void run(const LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t stride = float_bytes(call.x.cols) / sizeof(float);
  float* x = take_floats(task, rows.size() * stride);
  for (int64_t r = 0; r < rows.size(); ++r) {
    read_floats(call.x, rows.begin + r, 0, call.x.cols, x + r * stride);
  }
  with_float_type(call.weight.dtype, [&]<class T>(T) {
    for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
      for (int64_t r = 0; r < rows.size(); r += kFloatTileRows) {
        with_constant<kFloatTileRows>(rows.size() - r, [&](auto tile_rows) {
          float_outputs<tile_rows, T>(call, x + r * stride, stride, rows.begin + r, col);
        });
      }
    }
  });
}

}  // namespace vbp::VBP_ISA
