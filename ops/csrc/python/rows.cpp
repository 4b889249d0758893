#include <nanobind/stl/optional.h>

#include <bit>
#include <utility>

#include "python/module.h"

namespace vbp {

RowOutput row_output(nb::handle values, nb::handle scales, Matrix smooth, int64_t rotation,
                     int64_t rows, int64_t width) {
  require(width > 0, "x must have at least one column");
  if (scales.is_none()) return {matrix("out", values, kFloats, {rows, width}), {}, {}, 1};
  require(rotation > 0 && std::has_single_bit<uint64_t>(rotation) && width % rotation == 0,
          "rotation must be a power of two that divides the width ", width, ", not ", rotation);
  return {matrix("out", values, {DType::i8}, {rows, width}), vector<float>("scales", scales, rows),
          smooth, rotation};
}

Activation parse_activation(std::string_view name, bool gated) {
  if (name == "silu") return Activation::silu;
  if (name == "gelu") return Activation::gelu;
  if (name == "gelu_tanh") return Activation::gelu_tanh;
  if (name == "quick_gelu") return Activation::quick_gelu;
  require(gated && name == "clamped_swiglu",
          "activation must be silu, gelu, gelu_tanh, quick_gelu or, if gated, clamped_swiglu, not ",
          name);
  return Activation::clamped_swiglu;
}

namespace {

Matrix smoothing(nb::handle smooth, int64_t width) {
  return optional_matrix("smooth", smooth, kFloats, {width});
}

void quantize(nb::handle values, nb::handle scales, nb::handle input, nb::handle smooth,
              int64_t rotation) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(QuantizeCall{
      x, row_output(values, scales, smoothing(smooth, x.cols), rotation, x.rows, x.cols)});
}

void affine_quantize(nb::handle values, nb::handle scales, nb::handle zeros, nb::handle input,
                     nb::handle smooth, int64_t rotation, std::optional<int64_t> static_zero) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  require(std::in_range<int8_t>(static_zero.value_or(0)), "static_zero must be from -128 to 127");
  submit(AffineQuantizeCall{
      x, static_zero,
      row_output(values, scales, smoothing(smooth, x.cols), rotation, x.rows, x.cols),
      vector<float>("zeros", zeros, x.rows)});
}

void embedding(nb::handle out, nb::handle token_ids, nb::handle weight) {
  const Matrix table = matrix("weight", weight, kFloats, {kAny, kAny});
  const auto ids = vector<const int32_t>("token_ids", token_ids, kAny);
  submit(
      QuantizeCall{table, row_output(out, nb::none(), {}, 1, ids.size(), table.cols), ids.data()},
      [=] { require_indices("token_ids", ids, 0, table.rows); });
}

void norm(nb::handle values, nb::handle scales, nb::handle input, nb::handle weight,
          nb::handle bias, float eps, bool subtract_mean, nb::handle residual, nb::handle smooth,
          int64_t rotation) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(NormCall{
      .x = x,
      .residual =
          writable("residual", optional_matrix("residual", residual, kFloats, {x.rows, x.cols})),
      .weight = optional_matrix("weight", weight, kFloats, {x.cols}),
      .bias = optional_matrix("bias", bias, kFloats, {x.cols}),
      .eps = eps,
      .subtract_mean = subtract_mean,
      .out = row_output(values, scales, smoothing(smooth, x.cols), rotation, x.rows, x.cols),
  });
}

void activation(nb::handle values, nb::handle scales, nb::handle input, std::string_view name,
                bool gated, nb::handle smooth, int64_t rotation) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  require(!gated || x.cols % 2 == 0, "x holds gate and up side by side, so its width must be even");
  const int64_t width = gated ? x.cols / 2 : x.cols;
  submit(ActivationCall{
      x, parse_activation(name, gated),
      row_output(values, scales, smoothing(smooth, width), rotation, x.rows, width)});
}

void scaled_add(nb::handle out, nb::handle input, float scale, nb::handle other,
                float other_scale) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(ScaledAddCall{x, optional_matrix("other", other, kFloats, {x.rows, x.cols}), scale,
                       other_scale, row_output(out, nb::none(), {}, 1, x.rows, x.cols)});
}

}  // namespace

void bind_rows(nb::module_& module) {
  define(module, "quantize", quantize);
  define(module, "affine_quantize", affine_quantize);
  define(module, "embedding", embedding);
  define(module, "norm", norm);
  define(module, "activation", activation);
  define(module, "scaled_add", scaled_add);
}

}  // namespace vbp
