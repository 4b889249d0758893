// The linear on 16- and 32-bit weights, which it reads where they lie: a tied head shares its
// table with the embedding.
#pragma once

#include "kernels/packed_floats.h"

namespace vbp::VBP_ISA {

// Adds the bias and the residual to one vector of products for each of some rows, and stores them.
[[gnu::noinline]] inline void finish(const LinearOutput& out, int64_t row, int64_t col,
                                     std::span<const Floats> products) {
  const Floats bias = out.bias ? load(out.bias, 0, col) : Floats{};
  for (Floats sum : products) {
    if (out.bias) sum += bias;
    if (out.residual) sum += load(out.residual, row, col);
    store(out.values, row++, col, sum);
  }
}

// Rows lie far apart, so without this `finish` would wait for each of them.
VBP_INLINE void prefetch_rows(const LinearOutput& out, int64_t row, int rows, int64_t col,
                              int64_t cols = 1) {
  for (const Matrix* m : {&out.values, &out.residual}) {
    for (int r = 0; *m && r < rows; ++r) prefetch(*m, row + r, col, cols);
  }
}

// How far ahead, in all, the streams of a few-row linear ask for their weights.
constexpr int kBytesInFlight = 1536;

// AVX-512 has the registers for twice the rows, which halves the widening of weights.
constexpr int kFloatTileRows = kLanes == 16 ? 6 : 3, kFloatTileCols = 4;

// The weights that tiles which reuse theirs ask for next: `step` bytes further at each line read.
struct Lookahead {
  const std::byte* next = nullptr;
  int64_t step = 0;
};

// Calls f(r, c, x[r] . weights[c]), summed in the same order whatever `Rows` is.
template <int Rows, bool Reuse, class T, class F>
VBP_INLINE void float_tile(const float* x, int64_t x_stride, const T* const* weights, int64_t depth,
                           Lookahead& ahead, F f) {
  Floats sums[Rows][kFloatTileCols] = {};
  const auto step = [&](int64_t k, int64_t count) VBP_INLINE_LAMBDA {
    Floats inputs[Rows];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * x_stride + k);
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) {
      const Floats weight = load(weights[c] + k, count);
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][c] = multiply_add(inputs[r], weight, sums[r][c]);
      }
    }
  };
  int64_t k = 0;
  constexpr int kLine = kScratchAlignment / sizeof(T),
                kAhead = kBytesInFlight / kFloatTileCols / sizeof(T);
  for (; k + kLine <= depth; k += kLine) {
    if (Reuse) __builtin_prefetch(ahead.next += ahead.step, 0, 2);
    // With few tiles, each one's share is more than a line at a time.
    if (Reuse && ahead.step > kScratchAlignment) {
      __builtin_prefetch(ahead.next - kScratchAlignment, 0, 2);
    }
    VBP_UNROLL for (int c = 0; c < !Reuse * kFloatTileCols; ++c)
        __builtin_prefetch(weights[c] + k + kAhead);
    VBP_UNROLL for (int i = 0; i < kLine; i += kLanes) step(k + i, kLanes);
  }
  for (; k + kLanes <= depth; k += kLanes) step(k, kLanes);
  if (k < depth) step(k, depth - k);
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) f(r, c, sum_lanes(sums[r][c]));
  }
}

// `Vectors` vectors of outputs, `spread` apart from column `col` on, for `Rows` tokens.
template <int Rows, int Vectors, class T>
[[gnu::noinline]] void float_outputs(const LinearCall& call, const float* x, int64_t x_stride,
                                     int64_t row, int64_t col, int64_t spread,
                                     Lookahead ahead = {}) {
  const Matrix& weight = call.weight;
  Floats products[Vectors][Rows];
  for (int lane = 0; lane < kLanes; lane += kFloatTileCols / Vectors) {
    const T* weights[kFloatTileCols];
    for (int c = 0; c < kFloatTileCols; ++c) {
      // Past the last output, repeat it; `finish` drops those lanes.
      const int64_t output = col + c % Vectors * spread + lane + c / Vectors;
      weights[c] = weight.row<T>(std::min(output, weight.rows - 1));
    }
    float_tile<Rows, Vectors == 1>(
        x, x_stride, weights, weight.cols, ahead,
        [&](int r, int c, float sum) { products[c % Vectors][r][lane + c / Vectors] = sum; });
  }
  for (int v = 0; v < Vectors; ++v) finish(call.out, row, col + v * spread, products[v]);
}

// One vector of outputs, for all the `rows`. Each tile prefetches its share of the next one.
template <class T>
void float_column(const LinearCall& call, const float* x, int64_t x_stride, Range rows,
                  int64_t col) {
  const int64_t tiles = ceil_div(rows.size(), kFloatTileRows);
  const int64_t share = kLanes * call.weight.cols * sizeof(T) / tiles;
  const auto* next = reinterpret_cast<const std::byte*>(call.weight.row<T>(col + kLanes));
  const int64_t step = ceil_div(kFloatTileCols * kScratchAlignment, tiles);
  // A second tile of few rows would end before its share had come.
  const int64_t most = tiles == 2 ? ceil_div(rows.size(), 2) : kFloatTileRows;
  for (int64_t r = 0; r < rows.size(); r += most, next += share) {
    with_constant<kFloatTileRows>(std::min(most, rows.size() - r), [&](auto tile_rows) {
      float_outputs<tile_rows, 1, T>(call, x + r * x_stride, x_stride, rows.begin + r, col, 0,
                                     {next, step});
    });
  }
}

// The copies are float_bytes(x.cols) apart.
inline const float* copy_floats(const Matrix& x, Range rows, Task& task) {
  const auto* first = reinterpret_cast<const float*>(task.scratch);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    read_floats(x, row, 0, x.cols, take_floats(task, x.cols));
  }
  return first;
}

// From this many rows on, they repay the transposing of the weights.
constexpr int64_t kLeastPackedRows = 48;

inline void run_packed(const LinearCall& call, Range rows, Range cols, Task task) {
  const int64_t depth = call.x.cols, groups = ceil_div(rows.size(), kLanes);
  const auto weights = Packed<kPackedVectors>::take(task, depth);
  Task room = task;
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    Packed<1>::take(room, depth).fill(call.x, row);
  }
  const int64_t row_bytes = call.weight.stride * size_of(call.weight.dtype);
  for (int64_t col = cols.begin; col < cols.end; col += kPackedCols) {
    weights.fill(call.weight, col);
    NextWeights ahead{call.weight.data + (col + kPackedCols) * row_bytes,
                      ceil_div(kPackedCols * row_bytes, groups * kLanes * kScratchAlignment)};
    room = task;
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      const auto store_tile = [&](int64_t first, const PackedSums& sums) {
        const size_t count = std::min<int64_t>(kPackedTileRows, rows.end - row - first);
        for (int v = 0; v < kPackedVectors && col + v * kLanes < cols.end; ++v) {
          finish(call.out, row + first, col + v * kLanes, {sums[v], count});
        }
      };
      multiply_packed(Packed<1>::take(room, depth), rows.end - row, weights, ahead, store_tile);
    }
  }
}

inline Grid unpacked_grid(const Matrix& x, const Matrix& out, int threads) {
  return {out, float_bytes(x.cols), kFloatTileRows, kLanes, threads};
}

inline Grid grid(const LinearCall& call, int threads) {
  if (call.x.rows < kLeastPackedRows) return unpacked_grid(call.x, call.out.values, threads);
  // Packed rows are read slowly enough to come from the L3 cache, so a block may be much larger.
  constexpr int64_t kLarger = 16, kLeastWidth = 1536;
  const int64_t row_bytes = float_bytes(std::max(call.x.cols, kLeastWidth)) / kLarger;
  return {call.out.values, row_bytes, kLanes, kPackedCols, threads};
}

inline Plan plan(const LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  const int64_t rows = tasks.most_rows(), depth = call.x.cols;
  if (call.x.rows < kLeastPackedRows) return {tasks.count(), rows * float_bytes(depth)};
  return {tasks.count(),
          rows / kLanes * Packed<1>::bytes(depth) + Packed<kPackedVectors>::bytes(depth)};
}

inline void run(const LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  if (call.x.rows >= kLeastPackedRows) return run_packed(call, rows, cols, task);
  const int64_t stride = float_bytes(call.x.cols) / sizeof(float);
  const float* x = copy_floats(call.x, rows, task);
  // Few tokens: memory is the limit, and it serves several long streams faster than one.
  const int64_t spread =
      rows.size() <= kFloatTileRows ? cols.size() / kLanes / kFloatTileCols * kLanes : 0;
  with_float_type(call.weight.dtype, [&]<class T>(T) {
    for (int64_t col = cols.begin; col < cols.begin + spread; col += kLanes) {
      with_constant<kFloatTileRows>(rows.size(), [&](auto tile_rows) {
        float_outputs<tile_rows, kFloatTileCols, T>(call, x, stride, rows.begin, col, spread);
      });
    }
    for (int64_t col = cols.begin + kFloatTileCols * spread; col < cols.end; col += kLanes) {
      float_column<T>(call, x, stride, rows, col);
    }
  });
}

inline LinearCall part(const PerExpert<LinearCall>& call, Group group) {
  Matrix weight = call.all.weight;
  weight.data += group.expert * call.weight_stride;
  return {group.rows(call.all.x), weight, call.all.out.of(group)};
}

}  // namespace vbp::VBP_ISA
