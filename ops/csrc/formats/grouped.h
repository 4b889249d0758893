// The linear on the grouped format. Each group's sum is an exact integer, and one function adds
// those up, for few tokens and for many. So a token's result does not depend on its batch.
#pragma once

#include "formats/floats.h"
#include "formats/grouped_inputs.h"
#include "formats/grouped_weights.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

constexpr int kPanelSlices = kGroupedPanel / kLanes;
// Up to this many tokens take their levels straight from the panels.
constexpr int kGroupedDirectRows = 4;
// A tile this narrow has the registers for its float totals too.
constexpr int kGroupedVectors = 2;
constexpr int kGroupedTileCols = kGroupedVectors * kLanes;
constexpr int kGroupedTilePanels = ceil_div(kGroupedTileCols, kGroupedPanel);

// Adds the products of `units` units, with `Groups` groups in each, to the totals.
template <int Rows, int Vectors, int Groups, class Weights>
VBP_INLINE void grouped_tile(Weights weights, const RoundedUnit* x, int64_t stride, int64_t units,
                             Floats (*__restrict totals)[Vectors]) {
  for (; units > 0; --units, x += stride, weights.next()) {
    VBP_UNROLL for (int group = 0; group < Groups; ++group) {
      const int which = Groups - 1 + group;
      Ints sums[Rows][Vectors];
      VBP_UNROLL for (int r = 0; r < Rows; ++r) {
        VBP_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Ints{} + x[r].first_sums[which];
      }
      VBP_UNROLL for (int i = 0; i < kUnitSteps / Groups; ++i) {
        const int step = group * kUnitSteps / Groups + i;
        Ints levels[Vectors];
        VBP_UNROLL for (int v = 0; v < Vectors; ++v) levels[v] = weights.levels(v, step);
        VBP_UNROLL for (int r = 0; r < Rows; ++r) {
          int32_t inputs;
          std::memcpy(&inputs, x[r].values + 4 * step, sizeof inputs);
          VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
            sums[r][v] = dot_levels(sums[r][v], Ints{} + inputs, levels[v]);
          }
        }
      }
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats scale = weights.scale(v, group);
        const Floats offset = weights.shifted() ? weights.offset(v, group) : Floats{};
        VBP_UNROLL for (int r = 0; r < Rows; ++r) {
          const Floats sum = __builtin_convertvector(sums[r][v], Floats);
          Floats total = multiply_add(sum, scale * x[r].scale, totals[r][v]);
          if (weights.shifted())
            total = multiply_add(offset, splat(x[r].negated_sums[which]), total);
          totals[r][v] = total;
        }
      }
    }
  }
}

template <int Vectors>
void finish_tile(const LinearOutput& out, Range rows, int64_t col, Floats (*totals)[Vectors]) {
  for (int64_t r = 0; r < rows.size(); r += kInt8TileRows) {
    const size_t count = std::min<int64_t>(kInt8TileRows, rows.size() - r);
    for (int v = 0; v < Vectors && col + v * kLanes < out.values.cols; ++v) {
      Floats products[kInt8TileRows];
      for (size_t i = 0; i < count; ++i) products[i] = totals[r + i][v];
      finish(out, rows.begin + r, col + v * kLanes, {products, count});
    }
  }
}

// Few tokens: memory is the limit, and the panels are one stream.
template <int Bits>
struct StreamedUnits : PackedUnits<Bits, kPanelSlices> {
  using PackedUnits<Bits, kPanelSlices>::PackedUnits;

  VBP_INLINE void next() {
    constexpr int kAhead = 8192;
    VBP_UNROLL for (int line = 0; line <= Bits; ++line) {
      __builtin_prefetch(this->words() + kAhead + line * kScratchAlignment);
    }
    PackedUnits<Bits, kPanelSlices>::next();
  }
};

template <int Rows, int Bits, int Groups>
[[gnu::noinline]] void stream_grouped(const GroupScaledCall& call, const GroupedPanels panels,
                                      int64_t row, Range cols) {
  for (int64_t col = cols.begin; col < cols.end; col += kGroupedPanel) {
    Floats totals[Rows][kPanelSlices] = {}, products[Rows][kPanelSlices];
    grouped_tile<Rows, kPanelSlices, Groups>(StreamedUnits<Bits>(panels, col, 0), call.x.at(row, 0),
                                             call.x.stride, call.x.units, totals);
    // The copy lets the totals stay in registers.
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < kPanelSlices; ++v) products[r][v] = totals[r][v];
    }
    finish_tile(call.out, {row, row + Rows}, col, products);
  }
}

// Many tokens: a chunk of units is expanded into the L1 cache, and serves all of them.
struct ExpandedUnit {
  Ints levels[kUnitSteps][kGroupedVectors];
  Floats factors[2][2][kGroupedVectors];  // each group's scales, then its offsets
};
constexpr int kChunkUnits = (20 << 10) / (kUnit * kGroupedTileCols * 5 / 4);

template <int Bits>
[[gnu::noinline]] void expand_units(const GroupedPanels panels, int64_t col, int64_t first,
                                    std::span<ExpandedUnit> out) {
  for (int v = 0; v < kGroupedVectors; ++v) {
    PackedUnits<Bits, 1> weights(panels, col + v * kLanes, first);
    for (ExpandedUnit& unit : out) {
      Ints levels[kUnitSteps];
      VBP_UNROLL for (int s = 0; s < kUnitSteps; ++s) levels[s] = weights.levels(0, s);
      VBP_UNROLL for (int s = 0; s < kUnitSteps; ++s) unit.levels[s][v] = levels[s];
      for (int group = 0; group < panels.groups; ++group) {
        unit.factors[group][0][v] = weights.scale(0, group);
        if (weights.shifted()) unit.factors[group][1][v] = weights.offset(0, group);
      }
      weights.next();
    }
  }
}

// The chunk that will be expanded next. Each unit of each tile asks for `step` bytes a panel.
struct NextChunk {
  const int8_t* bytes;
  int64_t step, panel_bytes;
};

template <bool Shifted>
struct ExpandedUnits {
  const ExpandedUnit* unit;
  NextChunk ahead;

  VBP_INLINE static bool shifted() { return Shifted; }
  VBP_INLINE Ints levels(int v, int step) const { return unit->levels[step][v]; }
  VBP_INLINE Floats scale(int v, int group) const { return unit->factors[group][0][v]; }
  VBP_INLINE Floats offset(int v, int group) const { return unit->factors[group][1][v]; }
  VBP_INLINE void next() {
    for (int64_t byte = 0; byte < ahead.step; byte += kScratchAlignment) {
      VBP_UNROLL for (int p = 0; p < kGroupedTilePanels; ++p) {
        __builtin_prefetch(ahead.bytes + p * ahead.panel_bytes + byte, 0, 2);
      }
    }
    ahead.bytes += ahead.step, ++unit;
  }
};

template <int Rows, int Groups, bool Shifted>
[[gnu::noinline]] void expanded_tile(std::span<const ExpandedUnit> chunk, NextChunk ahead,
                                     const RoundedUnit* x, int64_t stride,
                                     Floats (*totals)[kGroupedVectors]) {
  grouped_tile<Rows, kGroupedVectors, Groups>(ExpandedUnits<Shifted>{chunk.data(), ahead}, x,
                                              stride, chunk.size(), totals);
}

template <int Groups, bool Shifted>
void reuse_grouped(const GroupScaledCall& call, const GroupedPanels& panels, Range rows, Range cols,
                   std::byte* scratch) {
  auto* expanded = reinterpret_cast<ExpandedUnit*>(scratch);
  auto* totals = reinterpret_cast<Floats(*)[kGroupedVectors]>(expanded + kChunkUnits);
  const int64_t tiles = ceil_div(rows.size(), kInt8TileRows), units = call.x.units;
  const int64_t step = ceil_div(panels.block_bytes, panels.block_units * tiles);
  for (int64_t col = cols.begin; col < cols.end; col += kGroupedTileCols) {
    std::memset(totals, 0, rows.size() * sizeof *totals);
    for (int64_t first = 0, end; first < units; first = end) {
      end = std::min(first + kChunkUnits, units);
      const std::span chunk(expanded, end - first);
      with_bits(call.layout.bits,
                [&](auto bits) { expand_units<bits>(panels, col, first, chunk); });
      const int8_t* next =
          end < units ? panels.block(col, end) : panels.block(col + kGroupedTileCols, 0);
      for (int64_t t = 0; t < tiles; ++t, next += step * chunk.size()) {
        const Range own = piece(rows.size(), 1, tiles, t);
        with_constant<kInt8TileRows>(own.size(), [&](auto tile_rows) {
          expanded_tile<tile_rows, Groups, Shifted>(chunk, {next, step, panels.panel_bytes},
                                                    call.x.at(rows.begin + own.begin, first),
                                                    call.x.stride, totals + own.begin);
        });
      }
    }
    finish_tile(call.out, rows, col, totals);
  }
}

// Each task expands its panels anew, so it takes many rows however long they are.
inline Grid grid(const GroupScaledCall& call, int threads) {
  constexpr int64_t kRowBytes = 1472;
  const bool direct = call.out.values.rows <= kGroupedDirectRows;
  return {call.out.values, kRowBytes, kInt8TileRows,
          kGroupedPanel * (direct ? 1 : kGroupedTilePanels), threads};
}

inline Plan plan(const GroupScaledCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  return {tasks.count(), kChunkUnits * int64_t{sizeof(ExpandedUnit)} +
                             tasks.most_rows() * float_bytes(kGroupedTileCols)};
}

inline void run(const GroupScaledCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const GroupedPanels panels(call.layout, call.panels);
  with_constant<2>(panels.groups, [&](auto groups) {
    if (rows.size() > kGroupedDirectRows) {
      const bool shifted = panels.shift != Shift::none;
      const auto reuse = shifted ? reuse_grouped<groups, true> : reuse_grouped<groups, false>;
      return reuse(call, panels, rows, cols, task.scratch);
    }
    with_bits(call.layout.bits, [&](auto bits) {
      with_constant<kGroupedDirectRows>(rows.size(), [&](auto tile_rows) {
        stream_grouped<tile_rows, bits, groups>(call, panels, rows.begin, cols);
      });
    });
  });
}

template <int Bits>
void read_grouped_row(const GroupedPanels& panels, int64_t id, int64_t width, float* row) {
  const int lane = id % kLanes;
  PackedUnits<Bits, 1> weights(panels, id - lane, 0);
  for (int64_t k = 0; k < width; k += kUnit, weights.next()) {
    for (int step = 0; step < kUnitSteps; ++step) {
      const int group = step * panels.groups / kUnitSteps;
      const float scale = weights.scale(0, group)[lane], zero = weights.zero(0)[lane];
      const float offset = panels.shift == Shift::offsets ? weights.offset(0, group)[lane] : 0;
      const int32_t levels = weights.levels(0, step)[lane];
      for (int64_t i = 0, at = k + 4 * step; i < 4 && at < width; ++i, ++at) {
        row[at] = scale * (int8_t((levels >> 8 * i) ^ kLevelBias) - zero) - offset;
      }
    }
  }
}

inline void run(const GroupScaledEmbeddingCall& call, Task task) {
  const GroupedPanels panels(call.layout, call.panels);
  produce_rows(call, task, [&](int64_t index, float* row) {
    with_bits(call.layout.bits, [&](auto bits) {
      read_grouped_row<bits>(panels, call.token_ids[index], call.out.values.cols, row);
    });
  });
}

inline GroupScaledCall part(const PerExpert<GroupScaledCall>& call, Group group) {
  GroupScaledCall own = call.all;
  own.x.first += group.begin, own.panels += group.expert * call.weight_stride;
  own.out = own.out.of(group);
  return own;
}

}  // namespace vbp::VBP_ISA
