#include <cstring>

#include "python/module.h"

namespace vbp {

// A packed weight starts with its shape and layout, which the padding would hide.
const int8_t* int8_panels(const Matrix& packed, int64_t outputs, int64_t inputs) {
  // Any more products of -128 by -128 would overflow an int32.
  constexpr int64_t kMostInputs = (1 << 17) - 1;
  require(inputs <= kMostInputs, "x may be at most ", kMostInputs, " wide, not ", inputs);
  const int64_t width = active_isa().panel_width, step = active_isa().depth_step;
  const int64_t header[8] = {outputs, inputs, width, step, active_isa().unsigned_weights};
  const int64_t bytes = (outputs + width - 1) / width * width * ((inputs + step - 1) / step * step);
  require(packed.cols == bytes + int64_t{sizeof header} &&
              std::memcmp(packed.data, header, sizeof header) == 0,
          "weight must be what pack_int8_weight makes of shape [", outputs, ", ", inputs, "] on ",
          active_isa().name, ", to match its scales and x");
  return packed.row<int8_t>(0) + sizeof header;
}

namespace {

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

void int8_linear(nb::handle out, nb::handle input, nb::handle x_scales, nb::handle packed_weight,
                 nb::handle weight_scales, nb::handle bias, nb::handle residual) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  const Matrix packed =
      matrix("weight (from pack_int8_weight)", packed_weight, {DType::i8}, {kAny});
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const int64_t outputs = scales.size();
  submit(Int8LinearCall{x, vector<const float>("x_scales", x_scales, x.rows),
                        int8_panels(packed, outputs, x.cols), scales,
                        linear_output(out, bias, residual, x.rows, outputs)});
}

void weight_only_linear(nb::handle out, nb::handle input, nb::handle weights,
                        nb::handle weight_scales, nb::handle weight_zeros, nb::handle bias,
                        nb::handle residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix weight = matrix("weight", weights, {DType::i8}, {kAny, x.cols});
  const Matrix scales = matrix("weight_scales", weight_scales, {DType::f32}, {weight.rows, kAny});
  require(scales.cols > 0 && x.cols % scales.cols == 0, "weight_scales has ", scales.cols,
          " groups, which must divide the ", x.cols, " inputs");
  submit(WeightOnlyCall{
      x, weight, scales,
      optional_matrix("weight_zeros", weight_zeros, {DType::i8}, {weight.rows, scales.cols}),
      linear_output(out, bias, residual, x.rows, weight.rows)});
}

void zero_point_terms(nb::handle out, nb::handle input, nb::handle x_scales, nb::handle x_zeros,
                      nb::handle weight_scales, nb::handle weight_zeros, nb::handle weight_sums,
                      nb::handle residual) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const int64_t outputs = scales.size();
  submit(ZeroPointCall{x, vector<const float>("x_scales", x_scales, x.rows),
                       optional_vector<const float>("x_zeros", x_zeros, x.rows), scales,
                       vector<const float>("weight_zeros", weight_zeros, outputs),
                       vector<const float>("weight_sums", weight_sums, outputs),
                       linear_output(out, nb::none(), residual, x.rows, outputs)});
}

}  // namespace

void bind_linear(nb::module_& module) {
  define(module, "linear", linear);
  define(module, "int8_linear", int8_linear);
  define(module, "weight_only_linear", weight_only_linear);
  define(module, "zero_point_terms", zero_point_terms);
}

}  // namespace vbp
