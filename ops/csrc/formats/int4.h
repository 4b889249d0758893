// The 4-bit linear. Each group of a row's codes names a table of int8 levels, so the weight is an
// int8 matrix in fewer bytes, and its sums are as exact. formats/int4.py describes the panels.
#pragma once

#include "formats/int8.h"

namespace vbp::VBP_ISA {

// A vector holds 16 bytes for each of kLanes / 4 outputs. Four of them make a slice of a panel.
constexpr int kInt4Slices = kInt4PanelWidth / kLanes;
constexpr int kInt4Vectors = 4 * kInt4Slices;
// There are three ways, which give the same sums:
// - `few_rows` multiplies the levels as they are looked up, for up to kInt4FewRows tokens;
// - `more_rows` first transposes them in registers, if there are 32, for up to kInt4DirectRows;
// - `expand_and_reuse` writes them out for the int8 tiles, for any more.
constexpr int kInt4FewRows = 4;
constexpr int kInt4TileRows = 16;
constexpr int kInt4DirectRows = kDepthStep != 4    ? 0
                                : kRegisters == 16 ? kInt4FewRows
                                                   : 2 * kInt4TileRows;
constexpr int kInt4RowsBeforeAmx = 9;
constexpr int kInt4TileCols = std::max<int>(kInt4PanelWidth, kInt8TilePanels* kPanelWidth);
// The scratch holds either expanded panels, or the inputs in the order that tiles read them.
constexpr int kInt4ScratchRows = std::max(kInt4TileCols, kInt4DirectRows);
// The levels have seven bits, so with this added no single `dot` saturates.
constexpr int kInt4Bias = kUnsignedWeights ? 64 : 0;

// One task's state. Functions that need primitives which the portable set lacks take its type as a
// template parameter, so that they are never instantiated there.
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

// Looks up the levels of one vector of codes. `place` counts outputs in the block's own order.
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

// A group's levels for one slice of outputs, a vector for each four inputs, as int8 tiles take
// them.
template <class Table>
VBP_INLINE void transposed_levels(const Table* tables, const int8_t* block, int slice,
                                  Ints (&steps)[2][4]) {
  VBP_UNROLL for (int v = 0; v < 4; ++v) {
    const Levels levels = levels_of(tables, block, 4 * v + slice * kLanes / 4);
    steps[0][v] = levels.halves[0], steps[1][v] = levels.halves[1];
  }
  transpose_words(steps[0]), transpose_words(steps[1]);
}

// Some groups of one panel, for tiles that pass over them once or more.
class Int4Panel {
 public:
  // `x` is laid out as [group, token, input]. The passes take turns to prefetch the blocks
  // `distance` bytes ahead. The first pass over those needs them all, so prefetching starts early.
  VBP_INLINE Int4Panel(const int8_t* blocks, int64_t groups, const int8_t* x, int64_t rows,
                       int64_t passes, int64_t distance)
      : blocks_(blocks),
        x_(x),
        groups_(groups),
        x_stride_(rows * kInt4Group),
        step_(ceil_div(kInt4BlockBytes, passes)),
        ahead_(blocks + groups * (kInt4BlockBytes - step_) + distance) {}

  // Calls f(block, the inputs of `row`) for each group, and prefetches at most `Share` bytes each
  // time.
  template <int Share, class F>
  VBP_INLINE void pass(int64_t row, F f) {
    const int8_t *block = blocks_, *inputs = x_ + row * kInt4Group, *next = ahead_;
    for (int64_t left = groups_; left > 0; --left) {
      prefetch_to_l2<Share>(next);
      if (kUnpackedStreams == 1 && Share == kInt4BlockBytes)
        prefetch_to_l2<Share>(block + kStreamAgain);
      f(block, inputs);
      block += kInt4BlockBytes, inputs += x_stride_, next += step_;
    }
    ahead_ = next;
  }

 private:
  const int8_t *blocks_, *x_;
  int64_t groups_, x_stride_, step_;
  const int8_t* ahead_;
};

// The widest tile that fits the registers. They must hold the sums, and two vectors for each token
// or each vector, whichever are fewer.
constexpr int few_rows_vectors(int rows, int vectors = kInt4Vectors) {
  const bool fits = rows * vectors + 2 * std::min(rows, vectors) <= kRegisters - 4;
  return fits ? vectors : few_rows_vectors(rows, vectors / 2);
}

// Each output's sum builds up in four lanes of one vector.
template <int Rows, class Table>
VBP_INLINE void few_rows_tile(const Table* tables, Int4Panel panel,
                              Ints (&totals)[Rows][kInt4Vectors]) {
  constexpr int kVectors = few_rows_vectors(Rows);
  VBP_UNROLL for (int first = 0; first < kInt4Vectors; first += kVectors) {
    Ints sums[Rows][kVectors];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = totals[r][first + v];
    }
    const auto add = [&](const int8_t* block, const Table* x) VBP_INLINE_LAMBDA {
      VBP_UNROLL for (int i = 0; i < Rows * kVectors; ++i) {
        const int r = Rows <= kVectors ? i % Rows : i / kVectors;
        const int v = Rows <= kVectors ? i / Rows : i % kVectors;
        const Levels levels = levels_of(tables, block, (first + v) * kLanes / 4);
        VBP_UNROLL for (int half = 0; half < 2; ++half) {
          const auto inputs = broadcast_16_inputs(x + r * kInt4Group + 16 * half);
          sums[r][v] = dot(sums[r][v], inputs, decltype(inputs)(levels.halves[half]));
        }
      }
    };
    panel.pass<kInt4BlockBytes * kVectors / kInt4Vectors>(0, add);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < kVectors; ++v) totals[r][first + v] = sums[r][v];
    }
  }
}

template <int Rows, class Table>
[[gnu::noinline]] void transposing_tile(const Table* tables, Int4Panel& panel, int64_t row,
                                        Ints (*totals)[kInt4Slices]) {
  for (int slice = 0; slice < kInt4Slices; ++slice) {
    Ints sums[Rows][1] = {};
    const auto add = [&](const int8_t* block, const Table* x) VBP_INLINE_LAMBDA {
      Ints steps[2][4];
      transposed_levels(tables, block, slice, steps);
      VBP_UNROLL for (int first = 0; first < 8; first += 2) {
        const auto inputs = [&](int r, int step) VBP_INLINE_LAMBDA {
          return x + r * kInt4Group + 4 * (first + step);
        };
        Tiles::add_two_steps<8>(sums, inputs, [&](int, int step) VBP_INLINE_LAMBDA {
          return decltype(load_weights(x))(steps[first / 4][first % 4 + step]);
        });
      }
    };
    panel.pass<kInt4BlockBytes / kInt4Slices>(row, add);
    Tiles::rearrange(sums);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) totals[row + r][slice] = sums[r][0];
  }
}

// Copies the inputs in the order that the direct tiles read them.
inline void regroup_inputs(const Int4Work& work, int64_t rows, int8_t* x) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t group = 0; group < work.groups; ++group) {
      std::memcpy(x + (group * rows + r) * kInt4Group, work.x[r].inputs + group * kInt4Group,
                  kInt4Group);
    }
  }
}

// Scales and stores the sums of one panel.
inline void finish_panel(const Int4Work& work, Range rows, int64_t col,
                         const Ints (*totals)[kInt4Slices]) {
  const Int8LinearCall& call = work.call.product;
  const int64_t end = call.out.values.cols;
  Floats products[2 * kInt4TileRows];
  for (int slice = 0; slice < kInt4Slices && col < end; ++slice, col += kLanes) {
    const Floats scales = load(&call.weight_scales[col], end - col);
    for (int64_t r = 0; r < rows.size(); ++r) {
      const Floats sums = __builtin_convertvector(totals[r][slice] + work.x[r].first_sum, Floats);
      products[r] = sums * call.x_scales[rows.begin + r] * scales;
    }
    finish(call.out, rows.begin, col, std::span(products, rows.size()));
  }
}

inline void prefetch_outputs(const Int4Work& work, Range rows, int64_t col) {
  __builtin_prefetch(&work.call.product.weight_scales[col]);
  prefetch_rows(work.call.product.out, rows.begin, rows.size(), col);
}

// Multiplies a panel of each stream. They take turns, a few groups at a time.
template <int Rows, class Work>
[[gnu::noinline]] void few_rows(const Work& work, const int8_t* x, Range rows, Streams streams) {
  constexpr int kPasses = kInt4Vectors / few_rows_vectors(Rows);
  const int64_t turn = kUnpackedStreams > 1 ? kUnpackedAhead / kInt4BlockBytes : work.groups;
  const int64_t count = kUnpackedStreams > 1 ? streams.count : 1;
  Ints sums[kUnpackedStreams][Rows][kInt4Vectors] = {};
  const int8_t* panels[kUnpackedStreams];
  for (int s = 0; s < count; ++s) {
    panels[s] = work.panel(streams[s]);
    prefetch_outputs(work, rows, streams[s]);
  }
  for (int64_t first = 0; first < work.groups; first += turn) {
    const int64_t groups = std::min(turn, work.groups - first);
    const int8_t* inputs = x + first * Rows * kInt4Group;
    for (int s = 0; s < count; ++s) {
      const int8_t* blocks = panels[s] + first * kInt4BlockBytes;
      few_rows_tile(work.tables, {blocks, groups, inputs, Rows, kPasses, kUnpackedAhead}, sums[s]);
    }
  }
  for (int s = 0; s < count; ++s) {
    Ints totals[Rows][kInt4Slices];
    VBP_UNROLL for (int i = 0; i < Rows * kInt4Slices; ++i) {
      const int r = i / kInt4Slices, slice = i % kInt4Slices;
      Ints own[4];
      VBP_UNROLL for (int v = 0; v < 4; ++v) own[v] = sums[s][r][v * kInt4Slices + slice];
      transpose_words(own);
      totals[r][slice] = own[0] + own[1] + own[2] + own[3];
    }
    finish_panel(work, rows, streams[s], totals);
  }
}

template <class Work>
void more_rows(const Work& work, const int8_t* x, Range rows, int64_t col) {
  const int64_t tiles = ceil_div(rows.size(), kInt4TileRows);
  prefetch_outputs(work, rows, col);
  Int4Panel panel(work.panel(col), work.groups, x, rows.size(), tiles * kInt4Slices, kStreamAhead);
  Ints totals[2 * kInt4TileRows][kInt4Slices];
  for (int64_t t = 0; t < tiles; ++t) {
    const Range own = piece(rows.size(), 1, tiles, t);
    with_constant<kInt4TileRows>(own.size(), [&](auto size) {
      if constexpr (size > kInt4FewRows && size <= kInt4DirectRows)
        transposing_tile<size>(work.tables, panel, own.begin, totals);
    });
  }
  finish_panel(work, rows, col, totals);
}

// Multiplies the levels as they are looked up. `x` is from `regroup_inputs`.
template <class Work>
void stream_int4(const Work& work, const int8_t* x, const Grid& tasks, Task task) {
  if constexpr (kInt4DirectRows > 0) {
    const Range rows = tasks.rows(task);
    const bool few = rows.size() <= kInt4FewRows;
    tasks.for_each_step(task, kInt4PanelWidth, few ? kUnpackedStreams : 1, [&](Streams streams) {
      if (!few) return more_rows(work, x, rows, streams.col);
      with_constant<kInt4FewRows>(rows.size(),
                                  [&](auto count) { few_rows<count>(work, x, rows, streams); });
    });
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
        transposed_levels(work.tables, block, slice, steps);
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

// Expands the codes to int8 for the int8 tiles, which prefetch the codes to be expanded next.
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
    reuse_panels<Tiles::kNarrowWidth>(these, work.x, rows, {0, count}, next, amx);
  }
}

inline int64_t int4_groups(const Int4LinearCall& call) {
  return ceil_div(call.first_input + call.product.x.cols, kInt4Group);
}

// Each task expands its panels anew, so it takes many rows however long they are.
inline Grid grid(const Int4LinearCall& call, int threads) {
  constexpr int64_t kRowBytes = 736;
  const Matrix& out = call.product.out.values;
  const int64_t tile_cols = out.rows > kInt4DirectRows ? kInt4TileCols : kInt4PanelWidth;
  return {out, kRowBytes, kInt8TileRows, tile_cols, threads};
}

inline Plan plan(const Int4LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  const int64_t depth = int4_groups(call) * kInt4Group;
  return tasks.plan(kInt4Tables * kInt4Levels + kInt4ScratchRows * depth +
                    input_bytes(tasks.most_rows(), depth));
}

inline void run(const Int4LinearCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t groups = int4_groups(call), depth = groups * kInt4Group;
  auto* tables = reinterpret_cast<int8_t*>(task.scratch);
  int8_t* copy = tables + kInt4Tables * kInt4Levels;
  auto* inputs = reinterpret_cast<std::byte*>(copy + kInt4ScratchRows * depth);
  const Int4Work work{call, tables, reinterpret_cast<const InputRow*>(inputs), groups};
  const bool direct = rows.size() <= (task.tiles ? kInt4RowsBeforeAmx : kInt4DirectRows);
  if (!tasks.inherits_rows(task)) {
    std::transform(call.tables, call.tables + kInt4Tables * kInt4Levels, tables,
                   [](int8_t level) { return level + kInt4Bias; });
    copy_inputs<kInt4Bias, Tiles::kNarrowWidth>(call.product.x, rows, inputs, call.first_input,
                                                !direct);
    if (direct) regroup_inputs(work, rows.size(), copy);
  }
  direct ? stream_int4(work, copy, tasks, task)
         : expand_and_reuse(work, rows, cols, copy, task.tiles);
}

inline void run(const Int4EmbeddingCall& call, Task task) {
  const int64_t groups = ceil_div(call.out.values.cols, kInt4Group);
  look_up_rows(call, task, [&](int64_t id, int64_t k) {
    const int8_t* block =
        call.packed_weight + (id / kInt4PanelWidth * groups + k / kInt4Group) * kInt4BlockBytes;
    const int place = id % 4 * 4 + id % kInt4PanelWidth / 4;
    const uint8_t codes = block[kInt4PanelWidth + place * 16 + k % 16];
    return call.tables[uint8_t(block[place]) * kInt4Levels + (k & 16 ? codes >> 4 : codes & 15)];
  });
}

inline Int4LinearCall part(const PerExpert<Int4LinearCall>& call, Group group) {
  const Int4LinearCall& all = call.all;
  return {part(PerExpert<Int8LinearCall>{all.product, call.grouping, call.weight_stride}, group),
          all.tables + group.expert * kInt4Tables * kInt4Levels, all.first_input};
}

}  // namespace vbp::VBP_ISA
