// The int8 linear. Weights are packed in panels, each holding kPanelWidth outputs in the order
// that a tile reads them.
#pragma once

#include "formats/floats.h"
#include "formats/int8_inputs.h"
#include "kernels/prefetch.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kStepBytes = kPanelWidth * kDepthStep;
// Up to this many tokens, a tile has the registers to read three panels at once.
constexpr int kStreamedRows = std::max(kInt8TileRows, kInt8TileRows* kInt8TilePanels / 3);

struct Int8Tile {
  const InputRow* x;
  int64_t row, col;
  int64_t spread;  // outputs from one of its panels to the next
  // The tile prefetches the weights at this offset from its own. If tiles reuse a panel, each
  // prefetches only a share, moving on by `prefetch_step` bytes at every other step.
  int64_t prefetch_offset, prefetch_step = 0, prefetch_spread = 0;
};

// Whether the outputs up to `end` exist, and they and any residual are float32.
VBP_INLINE bool is_plain(const LinearOutput& out, int64_t end) {
  return end <= out.values.cols && out.values.dtype == DType::f32 &&
         (!out.residual || out.residual.dtype == DType::f32);
}

// `finish`, straight from the registers. With few inputs, the epilogue is much of the work.
template <int Rows, int Vectors>
VBP_INLINE void finish_plain(const Int8LinearCall& call, int64_t row, int64_t col,
                             const Ints (&sums)[Rows][Vectors]) {
  const LinearOutput out = call.out;
  Floats scales[Vectors], biases[Vectors];
  VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
    scales[v] = load(&call.weight_scales[col + v * kLanes]);
    biases[v] = splat(-0.f);  // Adding this changes no bit.
  }
  if (out.bias) {
    with_float_type(out.bias.dtype, [&]<class T>(T) VBP_INLINE_LAMBDA {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) biases[v] =
          load(out.bias.row<T>(0) + col + v * kLanes);
    });
  }
  const float* x_scales = &call.x_scales[row];
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    const float scale = x_scales[r];
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      Floats sum = __builtin_convertvector(sums[r][v], Floats) * scale * scales[v] + biases[v];
      if (out.residual) sum += load(out.residual.row<float>(row + r) + col + v * kLanes);
      store(out.values.row<float>(row + r) + col + v * kLanes, sum);
    }
  }
}

template <int Rows, int Panels, bool Reuse, int Width = 8>
[[gnu::noinline]] void int8_tile(const Int8LinearCall& call, const Int8Tile& tile) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t depth = round_up(call.x.cols, kDepthStep), spread = tile.spread * depth;
  const int8_t* const panels = call.packed_weight + tile.col * depth;
  const auto weights = [&](int v, int64_t k) VBP_INLINE_LAMBDA {
    return load_weights(panels + v / kPanelVectors * spread + k * kPanelWidth +
                        v % kPanelVectors * kLanes * kDepthStep);
  };

  if (Reuse) prefetch_rows(call.out, tile.row, Rows, tile.col, kVectors * kLanes);
  VBP_UNROLL for (int p = 0; p < !Reuse * Panels; ++p) {
    __builtin_prefetch(call.weight_scales.data() + tile.col + p * tile.spread);
  }

  Ints sums[Rows][kVectors];
  const DotInput* x[Rows];
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    x[r] = tile.x[r].inputs;
    VBP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Ints{} + tile.x[r].first_sum;
  }
  int64_t k = 0;
  Tiles::rearrange(sums);
  for (const int8_t* ahead = panels + tile.prefetch_offset; k + kDepthStep < depth;
       k += 2 * kDepthStep, ahead += Reuse ? tile.prefetch_step : 2 * kStepBytes) {
    // Prefetch every line of a stream: skipping some upsets the hardware prefetcher.
    VBP_UNROLL for (int p = 0; p < Panels; ++p) {
      prefetch_to_l2<Reuse ? 1 : 2 * kStepBytes>(ahead +
                                                 p * (Reuse ? tile.prefetch_spread : spread));
    }
    Tiles::add_two_steps<Width>(
        sums, [&](int r, int step) VBP_INLINE_LAMBDA { return x[r] + k + step * kDepthStep; },
        [&](int v, int step) VBP_INLINE_LAMBDA { return weights(v, k + step * kDepthStep); });
  }
  Tiles::rearrange(sums);

  const auto add_step = [&](int r, const DotInput* own, int64_t at) VBP_INLINE_LAMBDA {
    const auto inputs = broadcast_inputs(own);
    VBP_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[r][v] = dot(sums[r][v], inputs, weights(v, at));
    }
  };
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    if (k < depth) add_step(r, x[r] + k, k);
    for (const SecondHalf& half : tile.x[r].second_halves) add_step(r, half.inputs, half.k);
  }

  if (Reuse && is_plain(call.out, tile.col + kVectors * kLanes)) {
    return finish_plain(call, tile.row, tile.col, sums);
  }
  Floats products[kVectors][Rows];
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    const float scale = call.x_scales[tile.row + r];
    VBP_UNROLL for (int v = 0; v < kVectors; ++v) {
      products[v][r] = __builtin_convertvector(sums[r][v], Floats) * scale;
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    const int64_t col = tile.col + v / kPanelVectors * tile.spread + v % kPanelVectors * kLanes;
    const int64_t remaining = call.out.values.cols - col;
    if (remaining <= 0) break;
    const Floats scales = load(&call.weight_scales[col], remaining);
    for (int r = 0; r < Rows; ++r) products[v][r] *= scales;
    finish(call.out, tile.row, col, products[v]);
  }
}

inline Grid grid(const Int8LinearCall& call, int threads) {
  constexpr int64_t kSmallWeights = 640 << 10, kManyRows = 4 * kInt8TileRows;
  const Matrix& out = call.out.values;
  const int64_t tile_cols = out.rows >= kManyRows ? kInt8TilePanels * kPanelWidth : kPanelWidth;
  Grid tasks(out, input_row_bytes(call.x.cols), kInt8TileRows, tile_cols, threads);
  if (out.cols * call.x.cols <= kSmallWeights &&
      out.rows >= kManyRows * threads * kTasksPerThread) {
    tasks.split_only_rows(threads);
  }
  return tasks;
}

inline Plan plan(const Int8LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  return tasks.plan(input_bytes(tasks.most_rows(), call.x.cols));
}

// Few tokens: memory is the limit, and it serves several long streams faster than one.
template <int Rows>
void stream_panels(const Int8LinearCall& call, const InputRow* x, const Grid& tasks, Task task) {
  constexpr int kStreams = std::min(4, kInt8TileRows * kInt8TilePanels / Rows);
  constexpr int kAhead = (Rows == 1 ? 4 * kQuickStreamAhead : kStreamAhead) / kStreams;
  const int64_t row = tasks.rows(task).begin;
  tasks.for_each_step(task, kPanelWidth, kStreams, [&](Streams streams) {
    with_constant<kStreams>(streams.count, [&](auto panels) {
      int8_tile<Rows, panels, false>(call, {x, row, streams.col, streams.spread, kAhead});
    });
  });
}

// The weights that will be needed after a call's first tile of columns.
struct Upcoming {
  const int8_t* weights;
  int64_t panel_bytes;
};

// Many tokens on AMX. Its sums are the same integers, and are scaled in the same order.
inline void tile_panels(const Int8LinearCall& call, const InputRow* x, Range rows, Range cols,
                        TileKernel* kernel) {
  constexpr int64_t kRows = 8 * kTileRows;
  const int64_t depth = round_up(call.x.cols, kDepthStep);
  Ints sums[kRows][kTilePanels];
  Floats products[kRows];
  for (int64_t col = cols.begin; col < cols.end; col += kTilePanels * kLanes) {
    const int64_t panels = std::min(kTilePanels, ceil_div(cols.end - col, kLanes));
    for (int64_t first = 0; first < rows.size(); first += kRows) {
      const int64_t count = std::min(kRows, rows.size() - first), row = rows.begin + first;
      kernel({x[first].inputs, input_stride(call.x.cols), count, call.packed_weight + col * depth,
              panels, depth, sums});
      for (int64_t p = 0, own = col; p < panels; ++p, own += kLanes) {
        const Floats scales = load(&call.weight_scales[own], call.out.values.cols - own);
        for (int64_t r = 0; r < count; ++r) {
          const Ints sum = sums[r][p] + x[first + r].first_sum;
          products[r] = __builtin_convertvector(sum, Floats) * call.x_scales[row + r] * scales;
        }
        finish(call.out, row, own, std::span(products, count));
      }
    }
  }
}

// Many tokens: each panel serves all of them, and each tile prefetches its share of the next.
template <int Width>
void reuse_panels(const Int8LinearCall& call, const InputRow* x, Range rows, Range cols,
                  Upcoming next, TileKernel* amx) {
  if (kLanes == kTileRows && amx) return tile_panels(call, x, rows, cols, amx);
  const int64_t depth = round_up(call.x.cols, kDepthStep);
  const int64_t tiles = ceil_div(rows.size(), kInt8TileRows);
  const int64_t share = ceil_div(next.panel_bytes, tiles);
  const int64_t step = ceil_div(2 * kDepthStep * share, std::max<int64_t>(depth, 1));
  const int64_t offset = next.weights - (call.packed_weight + cols.begin * depth);
  for (int64_t col = cols.begin; col < cols.end; col += kInt8TilePanels * kPanelWidth) {
    with_constant<kInt8TilePanels>(ceil_div(cols.end - col, kPanelWidth), [&](auto panels) {
      for (int64_t t = 0, r = 0; t < tiles; ++t, r += kInt8TileRows) {
        const int64_t ahead = offset + t * share;
        with_constant<kInt8TileRows>(rows.size() - r, [&](auto tile_rows) {
          int8_tile<tile_rows, panels, true, Width>(
              call, {x + r, rows.begin + r, col, kPanelWidth, ahead, step, next.panel_bytes});
        });
      }
    });
  }
}

inline void run(const Int8LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const auto* x = reinterpret_cast<const InputRow*>(task.scratch);
  if (!tasks.inherits_rows(task)) {
    copy_inputs<kUnsignedWeights ? 128 : 0, 8>(call.x, rows, task.scratch, 0, true);
  }
  if (rows.size() > kStreamedRows) {
    const int64_t depth = round_up(call.x.cols, kDepthStep);
    const int8_t* next = call.packed_weight + (cols.begin + kInt8TilePanels * kPanelWidth) * depth;
    return reuse_panels<8>(call, x, rows, cols, {next, depth * kPanelWidth}, task.tiles);
  }
  with_constant<kStreamedRows>(
      rows.size(), [&](auto tile_rows) { stream_panels<tile_rows>(call, x, tasks, task); });
}

// Dequantizes embedding rows. `level(id, k)` reads element k of row `id` from the table.
template <class Level>
void look_up_rows(const Int8EmbeddingCall& call, Task task, Level level) {
  const int64_t width = call.out.values.cols;
  produce_rows(call, task, [&](int64_t index, float* row) {
    const int64_t id = call.token_ids[index];
    for (int64_t k = 0; k < width; ++k) row[k] = level(id, k) * call.weight_scales[id];
    std::fill(row + width, row + round_up(width, kLanes), 0.f);
    rotate(row, width, call.rotation);
    for (int64_t k = 0; k < width; ++k) row[k] *= call.smooth[k];
  });
}

inline void run(const Int8EmbeddingCall& call, Task task) {
  const int64_t depth = round_up(call.out.values.cols, kDepthStep);
  look_up_rows(call, task, [&](int64_t id, int64_t k) {
    const int64_t place = id % kPanelWidth;
    const int8_t* own = call.packed_weight + (id - place) * depth + place * kDepthStep;
    const int8_t value = own[k / kDepthStep * kStepBytes + k % kDepthStep];
    return int8_t(kUnsignedWeights ? value ^ -128 : value);
  });
}

inline Int8LinearCall part(const PerExpert<Int8LinearCall>& call, Group group) {
  const Int8LinearCall& all = call.all;
  return {group.rows(all.x), group.rows(all.x_scales),
          all.packed_weight + group.expert * call.weight_stride,
          group.own(all.weight_scales, all.out.values.cols), all.out.of(group)};
}

}  // namespace vbp::VBP_ISA
