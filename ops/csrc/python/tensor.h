// Converts torch tensors to views, after checking their dtype, shape and strides.
#pragma once

#include <nanobind/nanobind.h>

#include <initializer_list>
#include <sstream>
#include <stdexcept>

#include "runtime/views.h"

namespace vbp {

// Unless `condition` holds, raises ValueError with the parts of `message` joined.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (condition) [[likely]]
    return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

using DTypes = std::initializer_list<DType>;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kAny = -1;
inline constexpr DTypes kFloats = {DType::f32, DType::bf16, DType::f16};

// A torch tensor in host memory, of one of `dtypes` and of `shape`, whose last dimension is dense.
class Tensor {
 public:
  Tensor(const char* name, nanobind::handle object, DTypes dtypes, Shape shape);

  // The rows of a 2-D tensor, or a 1-D tensor as one row.
  Matrix matrix() const;
  // The heads of a 3-D tensor.
  Heads heads() const;
  // Whether the dimensions from `first` on are contiguous.
  bool dense_from(int first) const;

  static constexpr int kMostDimensions = 4;
  std::byte* data;
  DType dtype;
  int dimensions;
  int64_t sizes[kMostDimensions], strides[kMostDimensions];
};

Matrix matrix(const char* name, nanobind::handle object, DTypes dtypes, Shape shape);
// Like `matrix`, but None gives an empty view.
Matrix optional_matrix(const char* name, nanobind::handle object, DTypes dtypes, Shape shape);
// Accepts a float tensor of [rows, heads, size] or [rows, heads * size].
Heads heads(const char* name, nanobind::handle object, int64_t rows, int64_t count, int64_t size);
// The size of a tensor's first dimension.
int64_t length(const char* name, nanobind::handle object);
// Allocates through torch, so that a graph being recorded can supply the memory from its pool.
nanobind::object new_tensor(DType dtype, int64_t rows, int64_t cols);
// Checks that the rows do not overlap, since several threads will write them.
Matrix writable(const char* name, const Matrix& matrix);

template <class T>
std::span<T> vector(const char* name, nanobind::handle object, int64_t size) {
  constexpr DType dtype = std::is_floating_point_v<T> ? DType::f32
                          : sizeof(T) == 4            ? DType::i32
                                                      : DType::i64;
  const Tensor tensor(name, object, {dtype}, {size});
  return {reinterpret_cast<T*>(tensor.data), static_cast<size_t>(tensor.sizes[0])};
}

template <class T>
std::span<T> optional_vector(const char* name, nanobind::handle object, int64_t size) {
  return object.is_none() ? std::span<T>{} : vector<T>(name, object, size);
}

template <class T>
void require_indices(const char* name, std::span<T> indices, int64_t begin, int64_t end) {
  for (const int64_t index : indices) {
    require(index >= begin && index < end, name, " holds ", index, ", outside [", begin, ", ", end,
            ")");
  }
}

}  // namespace vbp
