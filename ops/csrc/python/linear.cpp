#include <cstring>

#include "python/module.h"

namespace vbp {
namespace {

// Any more products of -128 by -128 would overflow an int32.
constexpr int64_t kMostInt8Inputs = (1 << 17) - 1;

LinearOutput linear_output(nb::handle values, nb::handle bias, nb::handle residual, int64_t rows,
                           int64_t cols) {
  return {matrix("out", values, kFloats, {rows, cols}),
          optional_matrix("bias", bias, kFloats, {cols}),
          optional_matrix("residual", residual, kFloats, {rows, cols})};
}

void linear(nb::handle out, nb::handle input, nb::handle weights, nb::handle bias,
            nb::handle residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix weight = matrix("weight", weights, kFloats, {kAny, x.cols});
  submit(LinearCall{x, weight, linear_output(out, bias, residual, x.rows, weight.rows)});
}

// A packed weight starts with its shape and layout, which the padding would hide.
const int8_t* panels(nb::handle packed_weight, int64_t outputs, int64_t inputs) {
  const int64_t width = active_isa().panel_width, step = active_isa().depth_step;
  const int64_t header[8] = {outputs, inputs, width, step};
  const int64_t bytes = (outputs + width - 1) / width * width * ((inputs + step - 1) / step * step);
  const Matrix weight =
      matrix("weight (from pack_int8_weight)", packed_weight, {DType::i8}, {kAny});
  require(weight.cols == bytes + int64_t{sizeof header} &&
              std::memcmp(weight.data, header, sizeof header) == 0,
          "weight must be what pack_int8_weight makes of shape [", outputs, ", ", inputs, "] on ",
          active_isa().name, ", to match weight_scales and x");
  return weight.row<int8_t>(0) + sizeof header;
}

void int8_linear(nb::handle out, nb::handle input, nb::handle x_scales, nb::handle packed_weight,
                 nb::handle weight_scales, nb::handle bias, nb::handle residual) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  require(x.cols <= kMostInt8Inputs, "x may be at most ", kMostInt8Inputs, " wide, not ", x.cols);
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const int64_t outputs = scales.size();
  submit(Int8LinearCall{x, vector<const float>("x_scales", x_scales, x.rows),
                        panels(packed_weight, outputs, x.cols), scales,
                        linear_output(out, bias, residual, x.rows, outputs)});
}

}  // namespace

void bind_linear(nb::module_& module) {
  define(module, "linear", linear);
  define(module, "int8_linear", int8_linear);
}

}  // namespace vbp
