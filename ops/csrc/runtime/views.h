// Non-owning views of tensors, from which the arguments of kernels are built.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vbp {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

enum class DType { f32, bf16, f16, i8, i32, i64 };

constexpr int64_t size_of(DType dtype) {
  constexpr int64_t kSizes[] = {4, 2, 2, 1, 4, 8};
  return kSizes[static_cast<int>(dtype)];
}

// Rows of adjacent elements. A vector is one row, and an absent argument has no data.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0, cols = 0, stride = 0;

  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }

  Matrix slice(int64_t begin, int64_t count) const {
    return {data ? data + begin * stride * size_of(dtype) : data, dtype, count, cols, stride};
  }

  Matrix columns(int64_t begin, int64_t count) const {
    return {data ? data + begin * size_of(dtype) : data, dtype, rows, count, stride};
  }
};

// Rows of `count` heads each, which need not be adjacent.
struct Heads {
  Matrix rows;
  int64_t count = 0, size = 0, stride = 0;

  explicit operator bool() const { return bool(rows); }
  Matrix of_row(int64_t index) const {
    return {rows.slice(index, 1).data, rows.dtype, count, size, stride};
  }
};

// The rows of the experts op that go to one expert.
struct Group {
  int32_t expert, begin, size;

  Matrix rows(const Matrix& all) const { return all.slice(begin, size); }
  template <class T>
  std::span<T> rows(std::span<T> all) const {
    return all.empty() ? all : all.subspan(begin, size);
  }
  // This expert's share, where each has `count` elements.
  template <class T>
  std::span<T> own(std::span<T> all, int64_t count) const {
    return all.subspan(expert * count, count);
  }
};

// Where a row-wise op puts its rows: as floats, or, if `values` is int8, smoothed, rotated and
// quantized.
struct RowOutput {
  Matrix values;
  std::span<float> scales = {};
  Matrix smooth = {};
  int64_t rotation = 1;

  RowOutput of(Group group) const {
    return {group.rows(values), group.rows(scales), smooth.slice(group.expert, 1), rotation};
  }
};

struct LinearOutput {
  Matrix values, bias, residual;

  LinearOutput of(Group group) const {
    return {group.rows(values), bias.slice(group.expert, 1), group.rows(residual)};
  }
  LinearOutput columns(int64_t begin, int64_t count) const {
    return {values.columns(begin, count), bias.columns(begin, count),
            residual.columns(begin, count)};
  }
};

}  // namespace vbp
