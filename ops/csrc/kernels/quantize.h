// Smooths, rotates and quantizes one row of floats, padded with zeros to whole vectors.
#pragma once

#include "kernels/math.h"

namespace vbp::VBP_ISA {

template <int Distance = 1>
VBP_INLINE Floats butterflies_within(Floats v, int64_t block) {
  if constexpr (Distance < kLanes) {
    if (Distance < block) {
      const Floats other = swap_lanes<Distance>(v);
      return butterflies_within<2 * Distance>((lane_indices() & Distance) ? other - v : other + v,
                                              block);
    }
  }
  return v;
}

// The orthonormal Walsh-Hadamard transform of each `block` adjacent values.
inline void rotate(float* row, int64_t width, int64_t block) {
  const float norm = 1 / __builtin_sqrtf(block);
  for (int64_t i = 0; i < width; i += kLanes) {
    store(row + i, butterflies_within(load(row + i) * norm, block));
  }
  for (int64_t distance = kLanes; distance < block; distance *= 2) {
    for (int64_t start = 0; start < width; start += 2 * distance) {
      for (int64_t i = start; i < start + distance; i += kLanes) {
        const Floats a = load(row + i), b = load(row + i + distance);
        store(row + i, a + b);
        store(row + i + distance, a - b);
      }
    }
  }
}

inline void smooth_and_rotate(float* row, const RowOutput& out) {
  const int64_t width = out.values.cols;
  if (out.smooth) {
    for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, load(row + i) * load(out.smooth, 0, i));
  }
  if (out.rotation > 1) rotate(row, width, out.rotation);
}

inline void quantize_row(float* row, int64_t index, const RowOutput& out) {
  const int64_t width = out.values.cols;
  smooth_and_rotate(row, out);

  // Compared as integers, NaN is largest, so it reaches the scale and from there the output.
  Ints largest{};
  for (int64_t i = 0; i < width; i += kLanes) {
    largest = larger(largest, Ints(magnitude(load(row + i))));
  }
  const float scale =
      std::max(std::bit_cast<float>(max_lane(largest)) / 127, std::numeric_limits<float>::min());
  out.scales[index] = scale;

  int8_t* __restrict values = out.values.row<int8_t>(index);
  for (int64_t i = 0; i < width; ++i) {
    values[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(row[i] / scale + kRoundingBias));
  }
}

}  // namespace vbp::VBP_ISA
