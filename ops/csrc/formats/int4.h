// The 4-bit linear. Each group of a row's codes names a table of int8 levels, so the weight is an
// int8 matrix in fewer bytes, and its sums are as exact. formats/int4.py describes the panels.
#pragma once

#include "formats/int8.h"

namespace vbp::VBP_ISA {

// A vector holds 16 bytes for each of kLanes / 4 outputs. Four of them make a slice of a panel.
constexpr int kInt4Slices = kInt4PanelWidth / kLanes;
constexpr int kInt8Sums = kInt8TileRows * kInt8TilePanels * kPanelVectors;
// A tile of this many tokens takes the levels straight from registers.
constexpr int kInt4TileRows = kDepthStep == 4 ? kInt8Sums / (4 * kInt4Slices) : 0;
// Looking them up again for half a tile more is still quicker than sharing an expanded copy.
constexpr int kInt4DirectRows = ceil_div(3 * kInt4TileRows, 2);
constexpr int kInt4TileCols = std::max<int>(kInt4PanelWidth, kInt8TilePanels* kPanelWidth);
// The levels have seven bits, so with this added no `dot` saturates.
constexpr int kInt4Bias = kUnsignedWeights ? 64 : 0;

// A task's view of a call. Functions take its type as a parameter where they use primitives that
// the portable set lacks, so that it never compiles them.
struct Int4Work {
  const Int4LinearCall& call;
  const int8_t* tables;  // with the bias added
  const InputRow* x;
  int64_t groups;

  int64_t panel_bytes() const { return groups * kInt4BlockBytes; }
  const int8_t* panel(int64_t col) const {
    return call.product.packed_weight + col / kInt4PanelWidth * panel_bytes();
  }
};

struct Levels {
  Ints halves[2];  // of the first 16 inputs of a group, and of the last
};

// `place` counts outputs in the order in which a block holds them.
template <class Table>
VBP_INLINE Levels levels_of(const Table* tables, const int8_t* block, int place) {
  const Table* chosen[kLanes / 4];
  VBP_UNROLL for (int i = 0; i < kLanes / 4; ++i) {
    chosen[i] = tables + uint8_t(block[place + i]) * size_t{kInt4Levels};
  }
  const auto table = load_tables(chosen);
  Ints codes;
  std::memcpy(&codes, block + kInt4PanelWidth + place * 16, sizeof codes);
  return {{look_up(table, codes & 0x0f0f0f0f), look_up(table, (codes >> 4) & 0x0f0f0f0f)}};
}

// Interleaves two words of each four in a and b, from the `First` on.
template <int First, int... I>
VBP_INLINE Ints zip(Ints a, Ints b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (I % 2 * kLanes + I / 4 * 4 + I % 4 / 2 + First)...);
#else
  return __builtin_shuffle(a, b, Ints{(I % 2 * kLanes + I / 4 * 4 + I % 4 / 2 + First)...});
#endif
}

// Transposes each 4 by 4 square of words that the vectors form.
VBP_INLINE void transpose_words(Ints (&v)[4]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  const Ints a = zip<0>(v[0], v[2], lanes), b = zip<0>(v[1], v[3], lanes);
  const Ints c = zip<2>(v[0], v[2], lanes), d = zip<2>(v[1], v[3], lanes);
  v[0] = zip<0>(a, b, lanes), v[1] = zip<2>(a, b, lanes);
  v[2] = zip<0>(c, d, lanes), v[3] = zip<2>(c, d, lanes);
}

// One panel for a few tokens. Unlike int8's, its weights come fastest as a single stream.
template <int Rows, class Work>
[[gnu::noinline]] void int4_tile(const Work& work, int64_t task_row, int64_t row, int64_t col) {
  const auto* x = work.x + task_row;
  constexpr int kAhead = 8192;
  const int8_t* block = work.panel(col);
  Ints sums[kInt4Slices][Rows][4] = {};
  for (int64_t k = 0; k < work.groups * kInt4Group; k += kInt4Group, block += kInt4BlockBytes) {
    VBP_UNROLL for (int byte = 0; byte < kInt4BlockBytes; byte += kScratchAlignment) {
      __builtin_prefetch(block + kAhead + byte);
    }
    VBP_UNROLL for (int i = 0; i < 4 * kInt4Slices; ++i) {
      const Levels levels = levels_of(work.tables, block, i * kLanes / 4);
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        Ints& sum = sums[i % kInt4Slices][r][i / kInt4Slices];
        VBP_UNROLL for (int half = 0; half < 2; ++half) {
          const auto inputs = broadcast_16_inputs(x[r].inputs + k + 16 * half);
          sum = dot(sum, inputs, decltype(inputs)(levels.halves[half]));
        }
      }
    }
  }

  const Int8LinearCall& call = work.call.product;
  VBP_UNROLL for (int slice = 0; slice < kInt4Slices; ++slice) {
    const int64_t first = col + slice * kLanes, remaining = call.out.values.cols - first;
    if (remaining <= 0) break;
    Floats products[Rows];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      auto& parts = sums[slice][r];
      transpose_words(parts);
      const Ints sum = parts[0] + parts[1] + parts[2] + parts[3] + x[r].first_sum;
      products[r] = __builtin_convertvector(sum, Floats) * call.x_scales[row + r] *
                    load(&call.weight_scales[first], remaining);
    }
    finish(call.out, row, first, products);
  }
}

template <class Work>
void stream_int4(const Work& work, Range rows, Range cols) {
  if constexpr (kInt4DirectRows > 0) {
    const int64_t tiles = ceil_div(rows.size(), kInt4TileRows);
    for (int64_t col = cols.begin; col < cols.end; col += kInt4PanelWidth) {
      for (int64_t t = 0; t < tiles; ++t) {
        const Range own = piece(rows.size(), 1, tiles, t);
        with_constant<kInt4TileRows>(own.size(), [&](auto tile_rows) {
          int4_tile<tile_rows>(work, own.begin, rows.begin + own.begin, col);
        });
      }
    }
  }
}

// Writes the levels of one panel as `int8_tile` reads them.
template <class Work>
void expand_panel(const Work& work, const int8_t* block, int8_t* out) {
  const int64_t depth = work.groups * kInt4Group;
  for (int64_t k = 0; k < depth; k += kInt4Group, block += kInt4BlockBytes) {
    if constexpr (kDepthStep == 4) {
      VBP_UNROLL for (int slice = 0; slice < kInt4Slices; ++slice) {
        Ints steps[2][4];
        VBP_UNROLL for (int v = 0; v < 4; ++v) {
          const Levels levels = levels_of(work.tables, block, 4 * v + slice * kLanes / 4);
          steps[0][v] = levels.halves[0], steps[1][v] = levels.halves[1];
        }
        transpose_words(steps[0]), transpose_words(steps[1]);
        VBP_UNROLL for (int s = 0; s < 8; ++s) {
          const Ints step = steps[s / 4][s % 4];
          std::memcpy(out + k * kPanelWidth + s * kStepBytes + slice * sizeof step, &step,
                      sizeof step);
        }
      }
    } else {
      for (int place = 0; place < kInt4PanelWidth; ++place) {
        const int col = place % 4 * 4 + place / 4;
        const int8_t* table = work.tables + uint8_t(block[place]) * kInt4Levels;
        int8_t* to = out + (col / kPanelWidth * depth + k) * kPanelWidth + col % kPanelWidth;
        for (int i = 0; i < 16; ++i) {
          const uint8_t codes = block[kInt4PanelWidth + place * 16 + i];
          to[i * kPanelWidth] = table[codes & 15], to[(i + 16) * kPanelWidth] = table[codes >> 4];
        }
      }
    }
  }
}

// The int8 tiles do the work, and meanwhile prefetch the codes that will be expanded next.
inline void expand_and_reuse(const Int4Work& work, Range rows, Range cols, int8_t* expanded,
                             TileKernel* amx) {
  const Int8LinearCall& all = work.call.product;
  const int64_t depth = work.groups * kInt4Group;
  for (int64_t col = cols.begin; col < cols.end; col += kInt4TileCols) {
    const int64_t count = std::min<int64_t>(kInt4TileCols, cols.end - col);
    for (int64_t c = 0; c < count; c += kInt4PanelWidth) {
      expand_panel(work, work.panel(col + c), expanded + c * depth);
    }
    const Int8LinearCall these{all.x.columns(0, depth), all.x_scales, expanded,
                               all.weight_scales.subspan(col, count), all.out.columns(col, count)};
    const Upcoming next{work.panel(col + count),
                        work.panel_bytes() * kPanelWidth / kInt4PanelWidth};
    reuse_panels(these, work.x, rows, {0, count}, next, amx);
  }
}

inline int64_t int4_groups(const Int4LinearCall& call) {
  return ceil_div(call.first_input + call.product.x.cols, kInt4Group);
}

// Each task expands its panels anew, so it takes many rows however long they are.
inline Grid grid(const Int4LinearCall& call, int threads) {
  constexpr int64_t kRowBytes = 736;
  return {call.product.out.values, kRowBytes, kInt8TileRows, kInt4PanelWidth, threads};
}

inline Plan plan(const Int4LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  const int64_t depth = int4_groups(call) * kInt4Group;
  return {tasks.count(), kInt4Tables * kInt4Levels + kInt4TileCols * depth +
                             input_bytes(tasks.most_rows(), depth)};
}

inline void run(const Int4LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t groups = int4_groups(call), depth = groups * kInt4Group;
  auto* tables = reinterpret_cast<int8_t*>(task.scratch);
  int8_t* expanded = std::transform(call.tables, call.tables + kInt4Tables * kInt4Levels, tables,
                                    [](int8_t level) { return level + kInt4Bias; });
  auto* inputs = reinterpret_cast<std::byte*>(expanded + kInt4TileCols * depth);
  const Int4Work work{
      call, tables, copy_inputs<kInt4Bias>(call.product.x, rows, inputs, call.first_input), groups};
  if (rows.size() > kInt4DirectRows)
    return expand_and_reuse(work, rows, cols, expanded, task.tiles);
  stream_int4(work, rows, cols);
}

inline Int4LinearCall part(const PerExpert<Int4LinearCall>& call, Group group) {
  const Int4LinearCall& all = call.all;
  return {part(PerExpert<Int8LinearCall>{all.product, call.grouping, call.weight_stride}, group),
          all.tables + group.expert * kInt4Tables * kInt4Levels, all.first_input};
}

}  // namespace vbp::VBP_ISA
