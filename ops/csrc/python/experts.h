// The interface between the experts op and the weight formats. A format supplies the calls that run
// one linear of every expert.
#pragma once

#include "python/module.h"

namespace vbp {

// The working memory of the experts op, with a row for each (token, chosen expert) pair.
class ExpertRows {
 public:
  ExpertRows(int64_t experts, int64_t rows);

  // Allocations last as long as this object.
  Matrix allocate(DType dtype, int64_t rows, int64_t cols);
  Matrix floats(int64_t width) { return allocate(DType::f32, count, width); }
  std::span<float> float_per_row() { return {floats(1).row<float>(0), size_t(count)}; }
  RowOutput float_rows(int64_t width) { return {floats(width)}; }
  LinearOutput output(int64_t width, Object bias) {
    return {floats(width), optional_matrix("bias", bias, kFloats, {experts, width}), {}};
  }

  template <class Inner>
  PerExpert<Inner> per_expert(Inner all, int64_t weight_stride = 0) const {
    return {all, grouping, weight_stride};
  }

  const int64_t experts, count;
  Grouping grouping;

 private:
  std::vector<nb::object> memory_;
};

// The fields of a format's Python class, in order, each stacked by expert.
struct StackedWeight {
  const char* name;
  std::vector<nb::object> fields;
  Object bias;
  int64_t inputs;
};

// The calls of one linear. They read `input`, which the op fills, and write `output`.
struct StackedLinear {
  RowOutput input;
  std::vector<Call> calls;
  Matrix output;
};

// Reads an int32 field that must hold the same value for every expert.
int64_t shared_setting(const char* name, Object field, int64_t experts);

// Registers a weight format with the experts op when constructed.
struct Format {
  using Bind = StackedLinear (*)(ExpertRows&, const StackedWeight&);
  Format(std::string_view name, size_t fields, Bind bind);
};

}  // namespace vbp
