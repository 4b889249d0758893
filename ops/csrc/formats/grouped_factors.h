// Finds the fields of the grouped format's blocks, and reads their scales and offsets.
#pragma once

#include "kernels/e4m3.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

constexpr int kUnitSteps = kUnit / 4, kWordBytes = 4 * kGroupedPanel;
constexpr int kPanelSlices = kGroupedPanel / kLanes;

// Loads one of a field's int32 words, for the panel's vector of outputs `v`.
VBP_INLINE Words word_of(const int8_t* field, int index, int v) {
  Words word;
  std::memcpy(&word, field + index * kWordBytes + v * sizeof word, sizeof word);
  return word;
}

// Sizes and offsets derived once from a weight's layout. Offsets are bytes into a panel's block.
struct GroupedPanels {
  GroupedPanels(const GroupedLayout& layout, const int8_t* panels)
      : panels(panels),
        last_panel((layout.outputs - 1) / kGroupedPanel),
        block_bytes(layout.block_bytes()),
        panel_bytes(layout.blocks * block_bytes),
        scale_type(layout.scale_type),
        shift(layout.shift),
        fine_type(layout.fine_type),
        fine(layout.group != 0),
        first_nibble(layout.first_nibble),
        nibble_step(layout.nibble_step),
        groups(layout.group == kUnit / 2 ? 2 : 1),
        block_units(layout.span / kUnit),
        first_unit(layout.first_input / kUnit),
        shifts(kGroupedPanel * size_of(scale_type)),
        fine_scales(shifts + kGroupedPanel * layout.shift_bytes()),
        fine_offsets(fine_scales + kGroupedPanel * layout.fine_bytes()),
        words(block_bytes - block_units * layout.bits * kWordBytes),
        high_bits(words - kWordBytes),
        first_level(layout.first_level().value_or(-kLevelBias)) {
    int8_t biased[16];
    std::ranges::transform(layout.levels, biased,
                           [&](int8_t level) { return level - first_level; });
    const int8_t* tables[] = {biased, biased, biased, biased};
    table = load_tables(tables);
  }

  // The block that holds a unit of an output. Past the last panel, that one is read again.
  const int8_t* block(int64_t col, int64_t unit) const {
    return panels + std::min(col / kGroupedPanel, last_panel) * panel_bytes +
           (first_unit + unit) / block_units * block_bytes;
  }

  // Loads a block's own scales or offsets.
  VBP_INLINE Floats coarse(const void* field, int v) const {
    if (scale_type == DType::f16) return load(static_cast<const Float16*>(field) + v * kLanes);
    if (scale_type == DType::bf16) return load(static_cast<const BFloat16*>(field) + v * kLanes);
    return load(static_cast<const float*>(field) + v * kLanes);
  }

  const int8_t* panels;
  int64_t last_panel, block_bytes, panel_bytes;
  DType scale_type;
  Shift shift;
  FineType fine_type;
  bool fine;
  float first_nibble, nibble_step;
  int groups, block_units, first_unit;  // `groups` are those of a unit
  int shifts, fine_scales, fine_offsets, words, high_bits;
  int first_level;  // what the multiplied values lack of the levels
  decltype(load_tables(nullptr)) table;
};

// The whole scale and offset of each group in one block of a panel.
struct FineFactors {
  using Each = Floats[2 * kMostFineSpan / kUnit][kPanelSlices];
  Each scales, offsets;
};

// Multiplies a block's scales or offsets by each of their fine factors.
VBP_INLINE void refine(const GroupedPanels& all, const int8_t* coarse_field,
                       const int8_t* fine_field, FineFactors::Each& __restrict out) {
  const int count = all.block_units * all.groups;
  VBP_UNROLL for (int v = 0; v < kPanelSlices; ++v) {
    const Floats coarse = all.coarse(coarse_field, v);
    const auto for_bytes = [&](auto widened) VBP_INLINE_LAMBDA {
      _Pragma("GCC unroll 8") for (int i = 0; i < count; ++i) {
        out[i][v] = coarse * widened(fine_field + i * kGroupedPanel + v * kLanes);
      }
    };
    if (all.fine_type == FineType::int8) {
      for_bytes([](const int8_t* p) { return load(p); });
    } else if (all.fine_type == FineType::e4m3) {
      for_bytes([](const int8_t* p) { return load(reinterpret_cast<const Fp8*>(p)) * 256; });
    } else {
      const Floats first = splat(all.first_nibble), step = splat(all.nibble_step);
      for (int i = 0; i < count; i += kNibblesInWord) {
        const Words word = word_of(fine_field, i / kNibblesInWord, v);
        VBP_UNROLL for (int n = 0; n < kNibblesInWord; ++n) {
          const Floats nibble = __builtin_convertvector(Ints(word >> 4 * n & 15), Floats);
          out[i + n][v] = coarse * multiply_add(nibble, step, first);
        }
      }
    }
  }
}

// This is done once for a block, and out of line, so that the tiles need not know the fine types.
[[gnu::noinline]] inline void unpack_fine_factors(const GroupedPanels& all, const int8_t* block,
                                                  FineFactors& out) {
  refine(all, block, block + all.fine_scales, out.scales);
  if (all.shift == Shift::offsets) {
    refine(all, block + all.shifts, block + all.fine_offsets, out.offsets);
  }
}

}  // namespace vbp::VBP_ISA
