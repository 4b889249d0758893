// The linear on the grouped format. Each group's sum is an exact integer, and one function adds
// those up, for few tokens and for many. So a token's result does not depend on its batch.
#pragma once

#include "formats/floats.h"
#include "formats/grouped_inputs.h"
#include "formats/grouped_weights.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

// A unit's levels for this many vectors of outputs stay in registers, while all tokens pass them.
constexpr int kGroupedVectors = kRegisters / (2 * kUnitSteps);
constexpr int kGroupedTilePanels = ceil_div(kGroupedVectors, kPanelSlices);

// One token's totals in a tile of that many panels.
template <int Panels>
using GroupedTotals = Floats[Panels * kPanelSlices];

template <int Vectors, int Groups>
struct UnpackedUnit {
  Ints levels[kUnitSteps][Vectors];
  Floats scales[Groups][Vectors], offsets[Groups][Vectors];
};

// Adds one unit's products to the totals of `Rows` tokens, from their vector `first` on.
template <int Rows, int Width, int Vectors, int Groups, class Totals>
VBP_INLINE void add_unit(const UnpackedUnit<Vectors, Groups>& unit, bool shifted,
                         const RoundedUnit* x, Totals* totals, int first) {
  constexpr int kSteps = kUnitSteps / Groups;
  Floats products[Rows][Vectors] = {};
  VBP_UNROLL for (int group = 0; group < Groups; ++group) {
    const int which = Groups - 1 + group;
    Ints sums[Rows][Vectors];
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Ints{} + x[r].first_sums[which];
    }
    const auto inputs = [&](int r) VBP_INLINE_LAMBDA { return x[r].values + 4 * kSteps * group; };
    Tiles::rearrange(sums);
    Tiles::add_group<Width, kSteps>(sums, inputs, unit.levels + kSteps * group);
    Tiles::rearrange(sums);
    VBP_UNROLL for (int r = 0; r < Rows; ++r) {
      VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats sum = __builtin_convertvector(sums[r][v], Floats);
        const Floats scale = unit.scales[group][v];
        Floats& product = products[r][v];
        product = group ? multiply_add(sum, scale, product) : sum * scale;
        if (shifted) {
          product = multiply_add(unit.offsets[group][v], splat(x[r].negated_sums[which]), product);
        }
      }
    }
  }
  VBP_UNROLL for (int r = 0; r < Rows; ++r) {
    const Floats scale = splat(x[r].scale);
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      totals[r][first + v] = multiply_add(products[r][v], scale, totals[r][first + v]);
    }
  }
}

// Adds the products of one unit of a tile's panels to the totals of `count` tokens.
template <int Groups, int Panels, class Codes>
VBP_INLINE void add_panels(const PackedUnits<Codes>& first, const PackedUnits<Codes>& last,
                           bool shifted, const RoundedUnit* x, int64_t count,
                           GroupedTotals<Panels>* totals) {
  constexpr int kVectors = std::min(kGroupedVectors, Panels * kPanelSlices);
  // Enough sums to hide the dot product's latency. The portable one is long enough by itself.
  constexpr int kRows = kDepthStep == 1 ? 1 : 4;
  VBP_UNROLL for (int place = 0; place < Panels * kPanelSlices; place += kVectors) {
    UnpackedUnit<kVectors, Groups> unit{};
    VBP_UNROLL for (int v = 0; v < kVectors; ++v) {
      const PackedUnits<Codes>& panel = place + v < kPanelSlices ? first : last;
      const int slice = (place + v) % kPanelSlices;
      VBP_UNROLL for (int group = 0; group < Groups; ++group) {
        unit.scales[group][v] = panel.scale(slice, group);
        if (shifted) unit.offsets[group][v] = panel.offset(slice, group);
      }
      VBP_UNROLL for (int s = 0; s < kUnitSteps; ++s) unit.levels[s][v] = panel.levels(slice, s);
    }
    const auto add_rows = [&](bool with_offsets) VBP_INLINE_LAMBDA {
      int64_t r = 0;
      for (; kRows > 1 && r + kRows <= count; r += kRows) {
        add_unit<kRows, Codes::kWidth>(unit, with_offsets, x + r, totals + r, place);
      }
      _Pragma("GCC unroll 1") for (; r < count; ++r) {
        add_unit<1, Codes::kWidth>(unit, with_offsets, x + r, totals + r, place);
      }
    };
    shifted ? add_rows(true) : add_rows(false);
  }
}

// With more rows, the totals of several streams would overflow the L1 cache.
constexpr int64_t kMostStreamedRows = 16;

// Sums the products of each stream's panels for all the rows, and prefetches the next panels. The
// streams take turns, a unit at a time.
template <class Codes, int Groups, int Panels, bool OneRow>
[[gnu::noinline]] void grouped_tile(const RoundedRows x, const GroupedPanels all, Range rows,
                                    Streams streams, GroupedTotals<Panels>* __restrict totals,
                                    const LinearOutput& out) {
  constexpr int kUnitBytes = (Codes::kBits + 1) * kWordBytes;  // at most, with its scales
  FineFactors factors[kUnpackedStreams][Panels];
  PackedUnits<Codes> first(all, streams.col, nullptr),
      last(all, streams.col + (Panels - 1) * kGroupedPanel, nullptr);
  const int8_t* ahead = first.words() + (Panels - 1) * all.panel_bytes + kUnpackedAhead;
  const int64_t step = Panels * all.block_bytes / all.block_units, count = OneRow ? 1 : rows.size();
  const int64_t turns = kUnpackedStreams > 1 ? streams.count : 1;
  const int64_t spread = streams.spread / kGroupedPanel * all.panel_bytes;
  // Many rows' outputs are prefetched a few at each unit, since a burst of requests would stall.
  const int64_t few =
      count > kMostStreamedRows ? ceil_div(count, std::max<int64_t>(x.units, 1)) : 0;

  std::memset(totals, 0, turns * count * sizeof *totals);
  for (int64_t index = 0; index < x.units; ++index, ahead += step, first.next(), last.next()) {
    if (const int64_t r = index * few; few && r < count) {
      prefetch_rows(out, rows.begin + r, std::min(few, count - r), streams.col,
                    Panels * kGroupedPanel);
    }
    _Pragma("GCC unroll 1") for (int64_t s = 0; s < turns; ++s) {
      prefetch_to_l2<Panels * kUnitBytes>(opaque(ahead + s * spread));
      if (kUnpackedStreams == 1) prefetch_to_l2<kUnitBytes>(first.words() + kStreamAgain);
      if (Panels > 1) prefetch_to_l2<kUnitBytes>(last.words() + kStreamAgain);
      const auto own_first = first.moved(s * spread, &factors[s][0]);
      const auto own_last = last.moved(s * spread, &factors[s][Panels - 1]);
      own_first.unpack_factors(index == 0);
      if (Panels > 1) own_last.unpack_factors(index == 0);
      add_panels<Groups, Panels>(own_first, own_last, all.shift != Shift::none,
                                 x.at(rows.begin, index), count, totals + s * count);
    }
  }
}

// One token's tile is up to 15% quicker if it is compiled apart: on AVX2, and for codes so narrow
// that unpacking them takes longer than reading them.
template <class Codes, int Groups, int Panels>
auto* tile_for(Range rows) {
  constexpr bool kApart = kLanes == 8 || (kLanes == 16 && Panels == 1 && Codes::kBits <= 3);
  return rows.size() == 1 ? grouped_tile<Codes, Groups, Panels, kApart>
                          : grouped_tile<Codes, Groups, Panels, false>;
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

constexpr int64_t grouped_streams(int64_t rows) {
  return rows <= kMostStreamedRows ? kUnpackedStreams : 1;
}

// Each task unpacks its panels anew, so it takes many rows however long they are.
inline Grid grid(const GroupScaledCall& call, int threads) {
  constexpr int64_t kRowBytes = 1472;
  return {call.out.values, kRowBytes, kInt8TileRows, kGroupedTilePanels * kGroupedPanel, threads};
}

inline Plan plan(const GroupScaledCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  return tasks.plan(kUnpackedStreams * tasks.most_rows() *
                    sizeof(GroupedTotals<kGroupedTilePanels>));
}

template <int Panels>
void run_tiles(const GroupScaledCall& call, const Grid& tasks, Task task) {
  const Range rows = tasks.rows(task);
  const GroupedPanels all(call.layout, call.panels);
  auto* totals = reinterpret_cast<GroupedTotals<Panels>*>(task.scratch);
  with_codes(call.layout, [&]<class Codes>(Codes) {
    const auto tile =
        all.groups == 1 ? tile_for<Codes, 1, Panels>(rows) : tile_for<Codes, 2, Panels>(rows);
    tasks.for_each_step(task, Panels * kGroupedPanel, grouped_streams(rows.size()),
                        [&](Streams streams) {
                          tile(call.x, all, rows, streams, totals, call.out);
                          for (int s = 0; s < streams.count; ++s)
                            finish_tile(call.out, rows, streams[s], totals + s * rows.size());
                        });
  });
}

inline void run(const GroupScaledCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  // Up to about one row for each bit of a code, a tile waits for memory. That delivers one panel
  // after another 10% to 20% faster than two side by side.
  if (tasks.rows(task).size() <= call.layout.bits) return run_tiles<1>(call, tasks, task);
  run_tiles<kGroupedTilePanels>(call, tasks, task);
}

template <class Codes>
void read_grouped_row(const GroupScaledEmbeddingCall& call, int64_t id, float* row) {
  const GroupedPanels all(call.layout, call.panels);
  const int v = id % kGroupedPanel / kLanes, lane = id % kLanes;
  const int64_t width = call.out.values.cols;
  FineFactors factors;
  PackedUnits<Codes> weights(all, id, &factors);
  for (int64_t k = 0; k < width; k += kUnit, weights.next()) {
    weights.unpack_factors(k == 0);
    for (int step = 0; step < kUnitSteps; ++step) {
      const int group = step * all.groups / kUnitSteps;
      const float scale = weights.scale(v, group)[lane], zero = weights.zero(v)[lane];
      const float offset = all.shift == Shift::offsets ? weights.offset(v, group)[lane] : 0;
      const int32_t word = weights.levels(v, step)[lane];
      for (int64_t i = 0, at = k + 4 * step; i < 4 && at < width; ++i, ++at) {
        const int8_t level = (word >> 8 * i) + all.first_level;
        row[at] = scale * (level - zero) - offset;
      }
    }
  }
}

inline void run(const GroupScaledEmbeddingCall& call, Task task) {
  produce_rows(call, task, [&](int64_t index, float* row) {
    with_codes(call.layout, [&]<class Codes>(Codes) {
      read_grouped_row<Codes>(call, call.token_ids[index], row);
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
