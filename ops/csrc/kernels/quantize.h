// Smooths, rotates and quantizes one row of floats, padded with zeros to whole vectors.
#pragma once

#include "kernels/math.h"

namespace vbp::VBP_ISA {

template <int Distance = 1>
VBP_INLINE Floats butterflies_within(Floats v, int64_t block) {
  if constexpr (Distance < kLanes) {
    if (Distance < block) {
      const Floats other = swap_lanes<Distance>(v);
      const Floats signs =
          from_lanes<Floats>([](int lane) { return lane & Distance ? -1.f : 1.f; });
      return butterflies_within<2 * Distance>(multiply_add(v, signs, other), block);
    }
  }
  return v;
}

// Applies the butterflies among `Count` vectors.
template <int Count>
VBP_INLINE void butterflies_across(Floats (&v)[Count]) {
  VBP_UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    VBP_UNROLL for (int i = 0; i < Count; ++i) {
      if (i & distance) continue;
      const Floats a = v[i], b = v[i + distance];
      v[i] = a + b, v[i + distance] = a - b;
    }
  }
}

// One pass over the row, for the butterflies from `distance` up to `Count` times that.
template <int Count, class Read>
VBP_INLINE void butterfly_pass(float* row, int64_t width, int64_t distance, Read read) {
  for (int64_t start = 0; start < width; start += Count * distance) {
    for (int64_t i = start; i < start + distance; i += kLanes) {
      Floats v[Count];
      VBP_UNROLL for (int n = 0; n < Count; ++n) v[n] = read(i + n * distance);
      butterflies_across(v);
      VBP_UNROLL for (int n = 0; n < Count; ++n) store(row + i + n * distance, v[n]);
    }
  }
}

// The orthonormal Walsh-Hadamard transform of each `block` adjacent values, which `read` gives.
template <class Read>
VBP_INLINE void rotate(float* row, int64_t width, int64_t block, Read read) {
  const float norm = 1 / __builtin_sqrtf(block);
  int64_t distance = kLanes;
  if (block >= 4 * kLanes) {
    butterfly_pass<4>(row, width, kLanes, [&](int64_t i) VBP_INLINE_LAMBDA {
      return butterflies_within(read(i) * norm, kLanes);
    });
    distance *= 4;
  } else {
    for (int64_t i = 0; i < width; i += kLanes)
      store(row + i, butterflies_within(read(i) * norm, block));
  }
  const auto again = [&](int64_t i) VBP_INLINE_LAMBDA { return load(row + i); };
  for (; 4 * distance <= block; distance *= 4) butterfly_pass<4>(row, width, distance, again);
  if (distance < block) butterfly_pass<2>(row, width, distance, again);
}

inline void rotate(float* row, int64_t width, int64_t block) {
  rotate(row, width, block, [&](int64_t i) VBP_INLINE_LAMBDA { return load(row + i); });
}

inline void smooth_and_rotate(float* row, const RowOutput& out) {
  const int64_t width = out.values.cols;
  if (out.smooth) {
    with_float_type(out.smooth.dtype, [&]<class T>(T) {
      const T* factors = out.smooth.row<T>(0);
      rotate(row, width, out.rotation, [&](int64_t i) VBP_INLINE_LAMBDA {
        return load(row + i) * load(factors + i, width - i);
      });
    });
  } else if (out.rotation > 1) {
    rotate(row, width, out.rotation);
  }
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

  const float inverse = 1 / scale;
  int8_t* __restrict values = out.values.row<int8_t>(index);
  for (int64_t i = 0; i < width; ++i) {
    values[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(row[i] * inverse + kRoundingBias));
  }
}

}  // namespace vbp::VBP_ISA
