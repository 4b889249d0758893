// Vector loads, stores and reductions, built on an instruction set's primitives.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "isa/inline.h"
#include "runtime/isa.h"
#include VBP_ISA_HEADER

namespace vbp::VBP_ISA {

using Words = uint32_t __attribute__((vector_size(sizeof(Floats))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Calls f(std::integral_constant<int, n>), for n in [1, Max].
template <int Max, class F>
VBP_INLINE void with_constant(int64_t n, F f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

// Calls f with a value of the float type that `dtype` names.
template <class F>
VBP_INLINE auto with_float_type(DType dtype, F f) {
  if (dtype == DType::f32) return f(float{});
  return dtype == DType::bf16 ? f(BFloat16{}) : f(Float16{});
}

template <class F>
VBP_INLINE void with_cache_type(DType dtype, F f) {
  return dtype == DType::i8 ? f(int8_t{}) : with_float_type(dtype, f);
}

// The vector whose lane i is f(i).
template <class Vector, class F>
VBP_INLINE Vector from_lanes(F f) {
  return [&]<int... I>(std::integer_sequence<int, I...>) {
    return Vector{f(I)...};
  }(std::make_integer_sequence<int, kLanes>{});
}

VBP_INLINE Floats splat(float value) {
  return from_lanes<Floats>([=](int) { return value; });
}

VBP_INLINE Ints lane_indices() {
  return from_lanes<Ints>([](int lane) { return lane; });
}

// Exchanges each lane with the one `Distance` away.
template <int Distance, class Vector>
VBP_INLINE Vector swap_lanes(Vector v) {
  return from_lanes<Vector>([&](int lane) { return v[lane ^ Distance]; });
}

template <int Distance = 1>
VBP_INLINE void transpose(Floats (&v)[kLanes]) {
  if constexpr (Distance < kLanes) {
    VBP_UNROLL for (int i = 0; i < kLanes; ++i) {
      if (i & Distance) continue;
      const Floats a = v[i], b = v[i + Distance];
      v[i] = from_lanes<Floats>([&](int n) { return n & Distance ? b[n ^ Distance] : a[n]; });
      v[i + Distance] =
          from_lanes<Floats>([&](int n) { return n & Distance ? b[n] : a[n ^ Distance]; });
    }
    transpose<2 * Distance>(v);
  }
}

template <class Vector>
VBP_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <int Distance = kLanes / 2, class Vector>
VBP_INLINE auto sum_lanes(Vector v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return sum_lanes<Distance / 2>(v + swap_lanes<Distance>(v));
  }
}

// Lane i of the result is sum_lanes(v[i]), with the same roundings. It overwrites the vectors.
template <int Distance = kLanes / 2>
VBP_INLINE Floats sum_each(Floats (&v)[kLanes]) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    VBP_UNROLL for (int i = 0; i < Distance; ++i) {
      const Floats a = v[i], b = v[i + Distance];
      v[i] = from_lanes<Floats>([&](int n) { return n & Distance ? b[n ^ Distance] : a[n]; }) +
             from_lanes<Floats>([&](int n) { return n & Distance ? b[n] : a[n ^ Distance]; });
    }
    return sum_each<Distance / 2>(v);
  }
}

template <int Distance = kLanes / 2, class Vector>
VBP_INLINE auto max_lane(Vector v) {
  if constexpr (Distance == 0) {
    return v[0];
  } else {
    return max_lane<Distance / 2>(larger(v, swap_lanes<Distance>(v)));
  }
}

template <class T>
VBP_INLINE Floats load(const T* p) {
  if constexpr (std::is_same_v<T, float>) {
    Floats v;
    std::memcpy(&v, p, sizeof v);
    return v;
  } else {
    return widen(p);
  }
}

template <class T>
[[gnu::noinline]] Floats load_tail(const T* p, int64_t count, float fill) {
  return from_lanes<Floats>([&](int lane) { return lane < count ? float(p[lane]) : fill; });
}

// Loads at most `count` elements. The remaining lanes hold `fill`.
template <class T>
VBP_INLINE Floats load(const T* p, int64_t count, float fill = 0) {
  return count >= kLanes ? load(p) : load_tail(p, count, fill);
}

VBP_INLINE Floats load(const Matrix& m, int64_t row, int64_t col) {
  if (m.dtype == DType::f32) return load(m.row<float>(row) + col, m.cols - col);
  if (m.dtype == DType::bf16) return load(m.row<BFloat16>(row) + col, m.cols - col);
  return load(m.row<Float16>(row) + col, m.cols - col);
}

VBP_INLINE void store(float* p, Floats v) { std::memcpy(p, &v, sizeof v); }

// Prefetches `count` elements of a row, from `col` on.
VBP_INLINE void prefetch(const Matrix& m, int64_t row, int64_t col, int64_t count) {
  const int64_t size = size_of(m.dtype);
  const std::byte* first = m.data + (row * m.stride + col) * size;
  for (int64_t byte = 0; byte < count * size; byte += kScratchAlignment) {
    __builtin_prefetch(first + byte);
  }
}

// Copies `count` elements of a row, from `col` on, and pads them with zeros to whole vectors.
[[gnu::noinline]] inline void read_floats(const Matrix& m, int64_t row, int64_t col, int64_t count,
                                          float* to) {
  with_float_type(m.dtype, [&]<class T>(T) {
    const T* from = m.row<T>(row) + col;
    for (int64_t i = 0; i < count; i += kLanes) store(to + i, load(from + i, count - i));
  });
}

[[gnu::noinline]] inline void write_floats(const Matrix& m, int64_t row, int64_t col, int64_t count,
                                           const float* from) {
  with_float_type(m.dtype, [&]<class T>(T) {
    std::transform(from, from + count, m.row<T>(row) + col, [](float value) { return T(value); });
  });
}

VBP_INLINE void store(const Matrix& m, int64_t row, int64_t col, Floats v) {
  if (m.dtype == DType::f32 && m.cols - col >= kLanes) return store(m.row<float>(row) + col, v);
  float lanes[kLanes];
  store(lanes, v);
  write_floats(m, row, col, std::min<int64_t>(kLanes, m.cols - col), lanes);
}

}  // namespace vbp::VBP_ISA
