// Reads the panels of the grouped format, which formats/grouped.py describes, a unit at a time.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

constexpr int kUnitSteps = kUnit / 4, kWordBytes = 4 * kGroupedPanel;

// How a layout's codes are unpacked. If they count up, they are multiplied as they are.
template <int Bits, bool CountsUp>
struct Codes {
  static constexpr int kBits = Bits, kWidth = CountsUp ? Bits : 8;
  static constexpr bool kCountsUp = CountsUp;
};

template <class F>
VBP_INLINE void with_codes(const GroupedLayout& layout, F f) {
  if (layout.bits == 8) return f(Codes<8, false>{});
  if (layout.first_level()) {
    return with_constant<5>(layout.bits - 1, [&](auto fewer) { f(Codes<fewer + 1, true>{}); });
  }
  with_constant<3>(layout.bits - 1, [&](auto fewer) { f(Codes<fewer + 1, false>{}); });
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
        fine(layout.group != 0),
        groups(layout.group == kUnit / 2 ? 2 : 1),
        block_units(layout.span / kUnit),
        first_unit(layout.first_input / kUnit),
        shifts(kGroupedPanel * size_of(scale_type)),
        fine_scales(shifts + kGroupedPanel * layout.shift_bytes()),
        fine_offsets(fine_scales + kGroupedPanel * block_units * groups),
        words(block_bytes - block_units * layout.bits * kWordBytes) {
    int8_t biased[16];
    std::ranges::transform(layout.levels, biased, [](int8_t level) { return level + kLevelBias; });
    const int8_t* tables[] = {biased, biased, biased, biased};
    table = load_tables(tables);
  }

  // The block that holds a unit of an output. Past the last panel, that one is read again.
  const int8_t* block(int64_t col, int64_t unit) const {
    return panels + std::min(col / kGroupedPanel, last_panel) * panel_bytes +
           (first_unit + unit) / block_units * block_bytes;
  }

  const int8_t* panels;
  int64_t last_panel, block_bytes, panel_bytes;
  DType scale_type;
  Shift shift;
  bool fine;
  int groups, block_units, first_unit;  // `groups` are those of a unit
  int shifts, fine_scales, fine_offsets, words;
  decltype(load_tables(nullptr)) table;
};

// Walks along one panel. Its vectors of outputs are numbered by `v`.
template <class Codes>
class PackedUnits {
  static constexpr int kBits = Codes::kBits;

 public:
  VBP_INLINE PackedUnits(const GroupedPanels& all, int64_t col)
      : all_(all),
        block_(all.block(col, 0)),
        unit_(all.first_unit % all.block_units),
        words_(find_words()) {}

  VBP_INLINE const int8_t* words() const { return words_; }

  // Four inputs' codes or levels for each output, as `Tiles::add_group` takes them.
  VBP_INLINE Ints levels(int v, int step) const {
    Ints codes{};
    VBP_UNROLL for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      const int lowest = kBits & ~(2 * width - 1), steps = 8 / width;
      Ints word;
      std::memcpy(&word, words() + (lowest + step / steps) * kWordBytes + v * sizeof word,
                  sizeof word);
      const int down = step % steps * width - lowest;
      const Words moved = down < 0 ? Words(word) << -down : Words(word) >> down;
      codes |= Ints(moved & 0x01010101u * ((1u << width) - 1) << lowest);
    }
    if (Codes::kCountsUp) return codes;
    if (kBits <= 4) return look_up(all_.table, codes);
    return kLevelBias ? codes : Ints(Words(codes) ^ 0x80808080u);
  }

  VBP_INLINE Floats scale(int v, int group) const {
    return refined(coarse(v, 0), v, all_.fine_scales, group);
  }

  VBP_INLINE Floats zero(int v) const {
    return all_.shift == Shift::zeros ? load(own(block_ + all_.shifts, v)) : Floats{};
  }

  VBP_INLINE Floats offset(int v, int group) const {
    if (all_.shift == Shift::zeros) return scale(v, group) * zero(v);
    return refined(coarse(v, all_.shifts), v, all_.fine_offsets, group);
  }

  // Returns the same unit of the panel that lies `bytes` further on.
  VBP_INLINE PackedUnits moved(int64_t bytes) const {
    PackedUnits other = *this;
    other.block_ = opaque(block_ + bytes), other.words_ = opaque(words_ + bytes);
    return other;
  }

  VBP_INLINE void next() {
    if (++unit_ == all_.block_units) unit_ = 0, block_ += all_.block_bytes;
    words_ = find_words();
  }

 private:
  VBP_INLINE const int8_t* find_words() const {
    return block_ + all_.words + unit_ * kBits * kWordBytes;
  }

  template <class T>
  VBP_INLINE const T* own(const T* panel, int v) const {
    return panel + v * kLanes;
  }

  VBP_INLINE Floats coarse(int v, int place) const {
    const void* p = block_ + place;
    if (all_.scale_type == DType::f16) return load(own(static_cast<const Float16*>(p), v));
    if (all_.scale_type == DType::bf16) return load(own(static_cast<const BFloat16*>(p), v));
    return load(own(static_cast<const float*>(p), v));
  }

  VBP_INLINE Floats refined(Floats coarse, int v, int place, int group) const {
    if (!all_.fine) return coarse;
    return coarse * load(own(block_ + place + (unit_ * all_.groups + group) * kGroupedPanel, v));
  }

  const GroupedPanels& all_;
  const int8_t* block_;
  int64_t unit_;
  const int8_t* words_;
};

}  // namespace vbp::VBP_ISA
