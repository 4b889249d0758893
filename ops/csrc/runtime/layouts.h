// The memory layouts of packed weights, of quantized inputs and of the KV cache.
#pragma once

#include <algorithm>
#include <optional>

#include "runtime/views.h"

namespace vbp {

// The 4-bit format, which formats/int4.py describes.
constexpr int kInt4Group = 32, kInt4Tables = 256, kInt4Levels = 16, kInt4PanelWidth = 16;
constexpr int kInt4BlockBytes = kInt4PanelWidth * (1 + kInt4Group / 2);

// Outputs in each panel of an fp8 weight.
constexpr int kFp8Panel = 64;

// The grouped format. A unit is a run of inputs that share an activation scale.
constexpr int kUnit = 32, kGroupedPanel = 16;
// A block with fine factors or high bits has at most this span. Its high bits fill one int32 word.
constexpr int kMostFineSpan = 256, kHighBitRun = 8, kNibblesInWord = 8;
// The levels of IQ3_S, MXFP4 and NVFP4 lie within this many bits of the lowest.
constexpr int kNarrowTableBits = 5;

enum class Shift : int32_t { none, offsets, zeros };
enum class FineType : int16_t { int8, nibble, e4m3 };

// The 64-byte header before a part. formats/grouped_rows.py explains the fields.
struct GroupedLayout {
  int32_t bits, span, group;
  DType scale_type;
  Shift shift;
  int32_t blocks, first_input, inputs;
  FineType fine_type;
  int16_t high_bits;
  float first_nibble, nibble_step;
  int8_t levels[16];
  int32_t outputs;

  bool has_floats() const { return bits > 8; }

  // Whether kernels multiply the codes directly, with no table look-up. Their levels are then
  // consecutive, or for one bit 2 apart.
  bool counts_up() const {
    if (bits >= 8 || high_bits || (bits > 2 && fine_type != FineType::int8)) return false;
    for (int code = 0; bits > 1 && bits <= 4 && code < 1 << bits; ++code) {
      if (levels[code] != levels[0] + code) return false;
    }
    return true;
  }

  // Returns the lowest level, if kernels multiply the small amounts by which levels exceed it.
  std::optional<int32_t> first_level() const {
    if (counts_up()) return levels[0];
    const auto [least, most] = std::ranges::minmax(levels);
    if (bits == 4 && most - least < 1 << kNarrowTableBits) return least;
    return {};
  }

  // The bytes of one output's fields in a block.
  int64_t shift_bytes() const {
    return shift == Shift::offsets ? size_of(scale_type) : shift == Shift::zeros;
  }
  int64_t fine_bytes() const {
    const int64_t count = group ? span / group : 0;
    return fine_type == FineType::nibble ? 4 * ceil_div(count, kNibblesInWord) : count;
  }

  int64_t block_bytes() const {
    const int64_t factors = size_of(scale_type) + shift_bytes() + 4 * high_bits +
                            fine_bytes() * (1 + (shift == Shift::offsets));
    return kGroupedPanel * ((has_floats() ? 0 : factors) + span / 8 * bits);
  }
};

// One unit of int8 inputs, padded to a cache line. Each array of sums holds the sum of all the
// values, and then that of each half.
struct RoundedUnit {
  int8_t values[kUnit];
  int32_t first_sums[3];  // make up for how the multiplied values differ from the levels
  float negated_sums[3], scale, unused;
};

// Quantized inputs, stored as [unit, token].
struct RoundedRows {
  RoundedUnit* first;
  int64_t units, stride;

  RoundedUnit* at(int64_t row, int64_t unit) const { return first + unit * stride + row; }
};

// Kernels read keys this many tokens at a time, so a block holds a multiple of it.
constexpr int64_t kBlockSizeStep = 16;

// The paged KV cache. Each head of each block holds keys as [head_size, block_size], then values as
// [block_size, head_size]. In int8, the keys' scales follow, and then the values'.
struct KvCache {
  std::byte* data;
  DType dtype;
  int64_t blocks, heads, block_size, head_size, block_stride, head_stride;

  template <class T>
  T* keys(int64_t block, int64_t head) const {
    return reinterpret_cast<T*>(data) + block * block_stride + head * head_stride;
  }
  template <class T>
  T* values(int64_t block, int64_t head) const {
    return keys<T>(block, head) + block_size * head_size;
  }
  float* scales(int64_t block, int64_t head) const {
    return reinterpret_cast<float*>(values<int8_t>(block, head) + block_size * head_size);
  }
  int64_t rotation() const { return head_size & -head_size; }
};

}  // namespace vbp
