// The linear on 16- and 32-bit weights. It reads them unpacked, so a tied head can share its table
// with the embedding.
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

// Prefetches a tile's outputs and residuals. Rows lie far apart, so `finish` would stall on each.
VBP_INLINE void prefetch_rows(const LinearOutput& out, int64_t row, int rows, int64_t col,
                              int64_t cols = 1) {
  for (const Matrix* m : {&out.values, &out.residual}) {
    for (int r = 0; *m && r < rows; ++r) prefetch(*m, row + r, col, cols);
  }
}

// AVX-512 has the registers for twice the rows, which halves the widening of weights.
constexpr int kFloatTileRows = kLanes == 16 ? 6 : 3, kFloatTileCols = 4;

// A prefetch cursor over upcoming weights. It moves `step` bytes for each cache line that is read.
struct Lookahead {
  const std::byte* next = nullptr;
  int64_t step = 0;
};

// Calls f(r, c, v), where the lanes of v add up to x[r] . weights[c]. `x` holds operands. Each lane
// is summed in the same order whatever `Rows` is.
template <int Rows, bool Reuse, class T, class F>
VBP_INLINE void float_tile(const float* x, int64_t x_stride, const T* const* weights, int64_t depth,
                           Lookahead& ahead, F f) {
  using Products = ProductsOf<T>;
  constexpr int kStep = Products::kStep, kLine = kScratchAlignment / sizeof(T);
  Floats sums[Rows][kFloatTileCols] = {};
  int64_t k = 0;
  const auto step = [&](int64_t count) VBP_INLINE_LAMBDA {
    Floats inputs[Rows];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = load(x + r * x_stride);
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) {
      const Floats weight = Products::operands(weights[c] + k, count);
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        sums[r][c] = Products::add_products(inputs[r], weight, sums[r][c]);
      }
    }
    k += kStep, x += kLanes;
  };
  // A tile that reuses its weights prefetches its share of the next column, and prefetches again
  // the rows that it will read next.
  const int64_t own_ahead = Reuse ? kFloatTileCols * depth : kQuickStreamAhead / sizeof(T);
  while (k + kLine <= depth) {
    if (Reuse) {
      for (int64_t byte = 0; byte < ahead.step; byte += kScratchAlignment) {
        prefetch_to_l2<1>(ahead.next + byte);
      }
      ahead.next += ahead.step;
    }
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c)
        prefetch_to_l2<1>(weights[c] + k + own_ahead);
    VBP_UNROLL for (int i = 0; i < kLine; i += kStep) step(kStep);
  }
  while (k + kStep <= depth) step(kStep);
  if (k < depth) step(depth - k);
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    VBP_UNROLL for (int c = 0; c < kFloatTileCols; ++c) f(r, c, sums[r][c]);
  }
}

// Returns an output's row of weights. Past the end it repeats the last; `finish` drops those lanes.
template <class T>
VBP_INLINE const T* weights_of(const LinearCall& call, int64_t output) {
  return call.weight.row<T>(std::min(output, call.weight.rows - 1));
}

// Computes one token's vector of outputs from each stream. Missing streams repeat the last one.
template <class T>
[[gnu::noinline]] void streamed_outputs(const LinearCall& call, const float* x, int64_t row,
                                        Streams streams) {
  Floats products[kFloatTileCols][1];
  Lookahead none;
  for (int lane = 0; lane < kLanes; ++lane) {
    const T* weights[kFloatTileCols];
    for (int64_t c = 0; c < kFloatTileCols; ++c) {
      weights[c] = weights_of<T>(call, streams[std::min(c, streams.count - 1)] + lane);
    }
    float_tile<1, false>(x, 0, weights, call.weight.cols, none,
                         [&](int, int c, Floats sums) { products[c][0][lane] = sum_lanes(sums); });
  }
  for (int c = 0; c < streams.count; ++c) finish(call.out, row, streams[c], products[c]);
}

// Computes one vector of outputs for `Rows` tokens, on weights that other tiles read too.
template <int Rows, class T>
[[gnu::noinline]] void reused_outputs(const LinearCall& call, const float* x, int64_t x_stride,
                                      int64_t row, int64_t col, Lookahead ahead) {
  Floats all[Rows][kLanes], products[Rows];
  for (int lane = 0; lane < kLanes; lane += kFloatTileCols) {
    const T* weights[kFloatTileCols];
    for (int c = 0; c < kFloatTileCols; ++c) weights[c] = weights_of<T>(call, col + lane + c);
    float_tile<Rows, true>(x, x_stride, weights, call.weight.cols, ahead,
                           [&](int r, int c, Floats sums) { all[r][lane + c] = sums; });
  }
  for (int r = 0; r < Rows; ++r) products[r] = sum_each(all[r]);
  finish(call.out, row, col, products);
}

// Computes one vector of outputs for all `rows`. Each tile prefetches its share of the next one.
template <class T>
void float_column(const LinearCall& call, const float* x, int64_t x_stride, Range rows,
                  int64_t col) {
  const int64_t tiles = ceil_div(rows.size(), kFloatTileRows);
  const int64_t share = kLanes * call.weight.cols * sizeof(T) / tiles;
  const auto* next = reinterpret_cast<const std::byte*>(call.weight.row<T>(col + kLanes));
  const int64_t step = ceil_div(kFloatTileCols * kScratchAlignment, tiles);
  // Two tiles split the rows evenly, or the short one would finish before its prefetches arrived.
  const int64_t most = tiles == 2 ? ceil_div(rows.size(), 2) : kFloatTileRows;
  for (int64_t r = 0; r < rows.size(); r += most, next += share) {
    with_constant<kFloatTileRows>(std::min(most, rows.size() - r), [&](auto tile_rows) {
      reused_outputs<tile_rows, T>(call, x + r * x_stride, x_stride, rows.begin + r, col,
                                   {next, step});
    });
  }
}

// The floats that a row's operands take. An odd number of lines spreads rows over the cache's sets.
template <class Products = InFloat32>
constexpr int64_t operand_stride(int64_t width) {
  return (float_bytes(ceil_div(width, Products::kStep) * kLanes) | kScratchAlignment) /
         sizeof(float);
}

// Copies a task's rows as operands, `operand_stride` apart, unless it has inherited them.
template <class Products = InFloat32>
const float* copy_floats(const Matrix& x, Range rows, Task& task, bool inherited = false) {
  const int64_t stride = operand_stride<Products>(x.cols);
  float* first = take_floats(task, rows.size() * stride);
  with_float_type(x.dtype, [&]<class T>(T) {
    for (int64_t r = 0; !inherited && r < rows.size(); ++r) {
      write_operands<Products>(x.row<T>(rows.begin + r), x.cols, first + r * stride);
    }
  });
  return first;
}

// From this many rows on, transposing the weights pays off.
constexpr int64_t kLeastPackedRows = 48;

template <class Products>
void run_packed(const LinearCall& call, const Grid& tasks, Task task) {
  using Inputs = Packed<1, Products>;
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t depth = call.x.cols, groups = ceil_div(rows.size(), kLanes);
  const auto weights = Packed<kPackedVectors, Products>::take(task, depth);
  Task room = task;
  for (int64_t row = rows.begin; !tasks.inherits_rows(task) && row < rows.end; row += kLanes) {
    Inputs::take(room, depth).fill(call.x, row);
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
      multiply_packed(Inputs::take(room, depth), rows.end - row, weights, ahead, store_tile);
    }
  }
}

template <class T>
void run_unpacked(const LinearCall& call, const Grid& tasks, Task task) {
  const Range rows = tasks.rows(task);
  const int64_t stride = operand_stride<ProductsOf<T>>(call.x.cols);
  const float* x = copy_floats<ProductsOf<T>>(call.x, rows, task, tasks.inherits_rows(task));
  // One token: memory is the limit, and it serves several long streams faster than one.
  const bool one = rows.size() == 1;
  tasks.for_each_step(task, kLanes, one ? kFloatTileCols : 1, [&](Streams streams) {
    one ? streamed_outputs<T>(call, x, rows.begin, streams)
        : float_column<T>(call, x, stride, rows, streams.col);
  });
}

// The bytes that a row of inputs takes as operands.
inline int64_t operand_bytes(const LinearCall& call, int64_t width) {
  return with_float_type(call.weight.dtype, [&]<class T>(T) {
    return float_bytes(operand_stride<ProductsOf<T>>(width));
  });
}

inline Grid grid(const LinearCall& call, int threads) {
  const Matrix& out = call.out.values;
  if (out.rows < kLeastPackedRows) {
    return {out, operand_bytes(call, call.x.cols), kFloatTileRows, kLanes, threads};
  }
  // Packed rows are read slowly enough to come from the L3 cache, so a block may be much larger.
  constexpr int64_t kLarger = 16, kLeastWidth = 1536;
  const int64_t row_bytes = operand_bytes(call, std::max(call.x.cols, kLeastWidth)) / kLarger;
  return {out, row_bytes, kLanes, kPackedCols, threads};
}

inline Plan plan(const LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  const int64_t rows = tasks.most_rows(), depth = call.x.cols;
  if (call.x.rows < kLeastPackedRows) return tasks.plan(rows * operand_bytes(call, depth));
  return with_float_type(call.weight.dtype, [&]<class T>(T) {
    return tasks.plan(rows / kLanes * Packed<1, ProductsOf<T>>::bytes(depth) +
                      Packed<kPackedVectors, ProductsOf<T>>::bytes(depth));
  });
}

inline void run(const LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  with_float_type(call.weight.dtype, [&]<class T>(T) {
    call.x.rows < kLeastPackedRows ? run_unpacked<T>(call, tasks, task)
                                   : run_packed<ProductsOf<T>>(call, tasks, task);
  });
}

inline LinearCall part(const PerExpert<LinearCall>& call, Group group) {
  Matrix weight = call.all.weight;
  weight.data += group.expert * call.weight_stride;
  return {group.rows(call.all.x), weight, call.all.out.of(group)};
}

}  // namespace vbp::VBP_ISA
