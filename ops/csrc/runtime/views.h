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

// A strided 2-D view whose rows are contiguous. A vector is one row. An optional argument that was
// not given has null `data`.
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

// A [rows, count, size] view of heads, which lie `stride` elements apart within a row.
struct Heads {
  Matrix rows;
  int64_t count = 0, size = 0, stride = 0;

  explicit operator bool() const { return bool(rows); }
  Matrix of_row(int64_t index) const {
    return {rows.slice(index, 1).data, rows.dtype, count, size, stride};
  }
};

// The range of the experts op's sorted rows that is routed to one expert.
struct Group {
  int32_t expert, begin, size;

  Matrix rows(const Matrix& all) const { return all.slice(begin, size); }
  template <class T>
  std::span<T> rows(std::span<T> all) const {
    return all.empty() ? all : all.subspan(begin, size);
  }
  // Returns this expert's slice of `all`, which has `count` elements for each expert.
  template <class T>
  std::span<T> own(std::span<T> all, int64_t count) const {
    return all.subspan(expert * count, count);
  }
};

// The output of a row-wise op. If `values` is int8, each row is smoothed, rotated and quantized.
struct RowOutput {
  Matrix values;
  std::span<float> scales = {};
  Matrix smooth = {};
  int64_t rotation = 1;

  RowOutput of(Group group) const {
    return {group.rows(values), group.rows(scales), smooth.slice(group.expert, 1), rotation};
  }
};

// The output of a linear, with the optional bias and residual to add to it.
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
