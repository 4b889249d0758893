// Reads the panels of the grouped format, which formats/grouped.py describes, a unit at a time.
#pragma once

#include "formats/grouped_factors.h"
#include "kernels/prefetch.h"

namespace vbp::VBP_ISA {

// How a layout's codes are unpacked. If they count up, they are multiplied as they are.
template <int Bits, bool CountsUp, bool HighBits = false, int TableWidth = 8>
struct Codes {
  static constexpr int kBits = Bits, kWidth = CountsUp ? std::max(Bits, 2) : TableWidth;
  static constexpr bool kCountsUp = CountsUp, kHighBits = HighBits;
  // Whether the fine factors may be of any type, and so are unpacked a block at a time. Otherwise
  // they are int8, which is a few percent quicker to read where it lies.
  static constexpr bool kAnyFineType = Bits <= (CountsUp ? 2 : 4);
};

template <class F>
VBP_INLINE void with_codes(const GroupedLayout& layout, F f) {
  if (layout.bits == 8) return f(Codes<8, false>{});
  if (layout.high_bits) return f(Codes<2, false, true>{});
  if (layout.counts_up()) {
    return with_constant<6>(layout.bits, [&](auto bits) { f(Codes<bits, true>{}); });
  }
  if constexpr (Tiles::kNarrowWidth < 8) {  // These tiles are quicker with fewer bits.
    if (layout.first_level()) return f(Codes<4, false, false, kNarrowTableBits>{});
  }
  with_constant<3>(layout.bits - 1, [&](auto fewer) { f(Codes<fewer + 1, false>{}); });
}

// Walks along one panel. Its vectors of outputs are numbered by `v`.
template <class Codes>
class PackedUnits {
  static constexpr int kBits = Codes::kBits;

 public:
  // `factors` is room for those of one block.
  VBP_INLINE PackedUnits(const GroupedPanels& all, int64_t col, FineFactors* factors)
      : all_(all),
        block_(all.block(col, 0)),
        unit_(all.first_unit % all.block_units),
        words_(find_words()),
        factors_(factors) {}

  VBP_INLINE const int8_t* words() const { return words_; }

  // Call this for each unit, before its scales are read.
  VBP_INLINE void unpack_factors(bool is_first) const {
    if (Codes::kAnyFineType && all_.fine && (unit_ == 0 || is_first)) [[unlikely]] {
      unpack_fine_factors(all_, block_, *factors_);
    }
  }

  // Four inputs' codes or levels for each output, as `Tiles::add_group` takes them.
  VBP_INLINE Ints levels(int v, int step) const {
    Ints codes = kBits == 3 ? three_bits(v, step) : from_planes(v, step);
    if (Codes::kCountsUp) return codes;
    if (Codes::kHighBits) codes |= high_bit(v, step) & 0x04040404;
    if (kBits <= 4) return look_up(all_.table, codes);
    return kLevelBias ? codes : Ints(Words(codes) ^ 0x80808080u);
  }

  VBP_INLINE Floats scale(int v, int group) const {
    if (Codes::kAnyFineType && all_.fine) return factors_->scales[unit_ * all_.groups + group][v];
    return refined(0, all_.fine_scales, v, group);
  }

  VBP_INLINE Floats offset(int v, int group) const {
    if (all_.shift == Shift::zeros) return scale(v, group) * zero(v);
    if (Codes::kAnyFineType && all_.fine) return factors_->offsets[unit_ * all_.groups + group][v];
    return refined(all_.shifts, all_.fine_offsets, v, group);
  }

  VBP_INLINE Floats zero(int v) const {
    return all_.shift == Shift::zeros ? load(block_ + all_.shifts + v * kLanes) : Floats{};
  }

  // Returns the same unit of the panel that lies `bytes` further on, which has its own `factors`.
  VBP_INLINE PackedUnits moved(int64_t bytes, FineFactors* factors) const {
    PackedUnits other = *this;
    other.block_ = opaque(block_ + bytes), other.words_ = opaque(words_ + bytes);
    other.factors_ = factors;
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

  VBP_INLINE Floats refined(int coarse_field, int fine_field, int v, int group) const {
    const Floats coarse = all_.coarse(block_ + coarse_field, v);
    if (!all_.fine) return coarse;
    const int64_t index = unit_ * all_.groups + group;
    return coarse * load(block_ + fine_field + index * kGroupedPanel + v * kLanes);
  }

  VBP_INLINE Ints from_planes(int v, int step) const {
    Ints codes{};
    VBP_UNROLL for (int width = 8; width > 0; width /= 2) {
      if (!(kBits & width)) continue;
      const int lowest = kBits & ~(2 * width - 1), steps = 8 / width;
      const Words word = word_of(words(), lowest + step / steps, v);
      const int to = lowest + (kBits == 1);  // The levels of one bit are 2 apart.
      const int down = step % steps * width - to;
      const Words moved = down < 0 ? word << -down : word >> down;
      codes |= Ints(moved & 0x01010101u * ((1u << width) - 1) << to);
    }
    return codes;
  }

  // Three words hold a code in each nibble, and the nibbles' spare bits make a fourth such word.
  VBP_INLINE Ints three_bits(int v, int step) const {
    Words word{};
    VBP_UNROLL for (int i = 0; i < 3; ++i) {
      if (step / 2 == i) word = word_of(words(), i, v);
      if (step / 2 == 3) word |= word_of(words(), i, v) >> (3 - i) & 0x11111111u << i;
    }
    return Ints(word >> step % 2 * 4 & 0x07070707);
  }

  // Fills each lane with the high bit of this step's codes.
  VBP_INLINE Ints high_bit(int v, int step) const {
    const Words own = word_of(block_ + all_.high_bits, 0, v) >> int(unit_ * kUnit / kHighBitRun);
    return Ints(own << (31 - 4 * step / kHighBitRun)) >> 31;
  }

  const GroupedPanels& all_;
  const int8_t* block_;
  int64_t unit_;
  const int8_t* words_;
  FineFactors* factors_;
};

}  // namespace vbp::VBP_ISA
