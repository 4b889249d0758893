// The int8 linear. Weights are packed in panels, each holding kPanelWidth outputs in the order
// that a tile reads them.
#pragma once

#include "kernels/linear.h"

namespace vbp::VBP_ISA {

constexpr int kPanelWidth = kPanelVectors * kLanes;
constexpr int kStepBytes = kPanelWidth * kDepthStep;

struct Int8Tile {
  const DotInput* x;
  int64_t depth;  // padded; also the distance between rows of x
  int64_t row, col;
  // While it works, the tile asks for the weights at this offset from its own, moving on by
  // `prefetch_step` bytes at each step.
  int64_t prefetch_offset, prefetch_step;
};

template <int Rows, int Panels>
void int8_tile(const Int8LinearCall& call, const Int8Tile& tile) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t depth = tile.depth, panel_bytes = depth * kPanelWidth;
  const int8_t* panel = call.packed_weight + tile.col * depth;
  const int8_t* ahead = panel + tile.prefetch_offset;

  Ints sums[Rows][kVectors] = {};
  for (int64_t k = 0; k < depth; k += kDepthStep) {
    decltype(broadcast_inputs(tile.x)) inputs[Rows];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) inputs[r] = broadcast_inputs(tile.x + r * depth + k);
    VBP_UNROLL for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + p * panel_bytes);
    VBP_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto weights = load_weights(panel + v / kPanelVectors * panel_bytes +
                                        v % kPanelVectors * kLanes * kDepthStep);
      VBP_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = dot(sums[r][v], inputs[r], weights);
    }
    panel += kStepBytes;
    ahead += tile.prefetch_step;
  }

  VBP_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t col = tile.col + v * kLanes, remaining = call.out.values.cols - col;
    if (remaining <= 0) break;
    const Floats weight_scales = load(&call.weight_scales[col], remaining);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats products = __builtin_convertvector(sums[r][v], Floats);
      finish(call.out, tile.row + r, col, products * call.x_scales[tile.row + r] * weight_scales);
    }
  }
}

inline Grid grid(const Int8LinearCall& call, int threads) {
  const int64_t row_bytes = round_up(call.x.cols, kDepthStep) * sizeof(DotInput);
  return {call.out.values, row_bytes, kInt8TileRows, kPanelWidth, threads};
}

inline Plan plan(const Int8LinearCall& call, int threads) { return grid(call, threads).plan(); }

// Few tokens: memory is the limit, and it serves several streams faster than one.
template <int Rows>
void stream_panels(const Int8LinearCall& call, const DotInput* x, int64_t depth, int64_t row,
                   Range cols) {
  constexpr int kPanels = kInt8TileRows / Rows;
  constexpr int64_t kPrefetchBytes = 1024;
  for (int64_t col = cols.begin; col < cols.end; col += kPanels * kPanelWidth) {
    with_constant<kPanels>(ceil_div(cols.end - col, kPanelWidth), [&](auto panels) {
      int8_tile<Rows, panels>(call, {x, depth, row, col, kPrefetchBytes, kStepBytes});
    });
  }
}

// Many tokens: each panel serves all of them, and each tile prefetches its share of the next.
inline void reuse_panels(const Int8LinearCall& call, const DotInput* x, int64_t depth, Range rows,
                         Range cols) {
  const int64_t panel_bytes = depth * kPanelWidth, tiles = ceil_div(rows.size(), kInt8TileRows);
  const int64_t share = ceil_div(panel_bytes, tiles), step = ceil_div(kStepBytes, tiles);
  for (int64_t col = cols.begin; col < cols.end; col += kPanelWidth) {
    for (int64_t t = 0; t < tiles; ++t) {
      const int64_t r = t * kInt8TileRows;
      with_constant<kInt8TileRows>(rows.size() - r, [&](auto tile_rows) {
        int8_tile<tile_rows, 1>(
            call, {x + r * depth, depth, rows.begin + r, col, panel_bytes + t * share, step});
      });
    }
  }
}

inline void run(const Int8LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t depth = round_up(call.x.cols, kDepthStep);
  auto* x = reinterpret_cast<DotInput*>(task.scratch);
  for (int64_t r = 0; r < rows.size(); ++r) {
    DotInput* padding = std::copy_n(call.x.row<int8_t>(rows.begin + r), call.x.cols, x + r * depth);
    std::fill_n(padding, depth - call.x.cols, 0);
  }
  if (rows.size() > kInt8TileRows) return reuse_panels(call, x, depth, rows, cols);
  with_constant<kInt8TileRows>(rows.size(), [&](auto tile_rows) {
    stream_panels<tile_rows>(call, x, depth, rows.begin, cols);
  });
}

}  // namespace vbp::VBP_ISA
