// Bindings of the row-wise ops: norms, activations, quantization and the float embedding.
#include <nanobind/stl/optional.h>

#include <bit>
#include <utility>

#include "python/module.h"

namespace vbp {

int64_t checked_rotation(int64_t rotation, int64_t width) {
  require(rotation > 0 && std::has_single_bit<uint64_t>(rotation) && width % rotation == 0,
          "rotation must be a power of two that divides the width ", width, ", not ", rotation);
  return rotation;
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

// The output arguments of a row-wise op: floats, or int8 values and their scales.
struct Destination {
  Object values, scales = {}, smooth = {};
  int64_t rotation = 1;

  RowOutput of(int64_t rows, int64_t width) const {
    require(width > 0, "x must have at least one column");
    if (!scales) return {matrix("out", values, kFloats, {rows, width})};
    return {matrix("out", values, {DType::i8}, {rows, width}),
            vector<float>("scales", scales, rows),
            optional_matrix("smooth", smooth, kFloats, {width}), checked_rotation(rotation, width)};
  }
};

void quantize(Object values, Object scales, Object input, Object smooth, int64_t rotation) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(QuantizeCall{x, Destination{values, scales, smooth, rotation}.of(x.rows, x.cols)});
}

void affine_quantize(Object values, Object scales, Object zeros, Object input, Object smooth,
                     int64_t rotation, std::optional<int64_t> static_zero) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  require(std::in_range<int8_t>(static_zero.value_or(0)), "static_zero must be from -128 to 127");
  submit(AffineQuantizeCall{x, static_zero,
                            Destination{values, scales, smooth, rotation}.of(x.rows, x.cols),
                            vector<float>("zeros", zeros, x.rows)});
}

void embedding(Object out, Object token_ids, Object weight) {
  const Matrix table = matrix("weight", weight, kFloats, {kAny, kAny});
  const auto ids = vector<const int32_t>("token_ids", token_ids, kAny);
  const Matrix rows = matrix("out", out, kFloats, {std::ssize(ids), table.cols});
  submit(EmbeddingCall{table, ids.data(), rows},
         [=] { require_indices("token_ids", ids, 0, table.rows); });
}

void norm(Destination out, Object input, Object weight, Object bias, float eps, bool subtract_mean,
          Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(NormCall{
      x, writable("residual", optional_matrix("residual", residual, kFloats, {x.rows, x.cols})),
      optional_matrix("weight", weight, kFloats, {x.cols}),
      optional_matrix("bias", bias, kFloats, {x.cols}), eps, subtract_mean,
      out.of(x.rows, x.cols)});
}

void rms_norm(Object out, Object x, Object weight, float eps, Object residual) {
  norm({out}, x, weight, nb::none(), eps, false, residual);
}

void layer_norm(Object out, Object x, Object weight, Object bias, float eps, Object residual) {
  norm({out}, x, weight, bias, eps, true, residual);
}

void rms_norm_quant(Object values, Object scales, Object x, Object weight, float eps,
                    Object residual, Object smooth, int64_t rotation) {
  norm({values, scales, smooth, rotation}, x, weight, nb::none(), eps, false, residual);
}

void layer_norm_quant(Object values, Object scales, Object x, Object weight, Object bias, float eps,
                      Object residual, Object smooth, int64_t rotation) {
  norm({values, scales, smooth, rotation}, x, weight, bias, eps, true, residual);
}

template <bool Gated>
void activation_quant(Object values, Object scales, Object input, std::string_view name,
                      Object smooth, int64_t rotation) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  require(!Gated || x.cols % 2 == 0, "x holds gate and up side by side, so its width must be even");
  const Destination out{values, scales, smooth, rotation};
  submit(ActivationCall{x, parse_activation(name, Gated), out.of(x.rows, x.cols / (1 + Gated))});
}

template <bool Gated>
void activation(Object out, Object x, std::string_view name) {
  activation_quant<Gated>(out, {}, x, name, {}, 1);
}

void scaled_add(Object out, Object input, float scale, Object other, float other_scale) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  submit(ScaledAddCall{x, optional_matrix("other", other, kFloats, {x.rows, x.cols}), scale,
                       other_scale, Destination{out}.of(x.rows, x.cols)});
}

const Kernel kKernels[] = {{"quantize", quantize},
                           {"affine_quantize", affine_quantize},
                           {"embedding", embedding},
                           {"rms_norm", rms_norm},
                           {"layer_norm", layer_norm},
                           {"rms_norm_quant", rms_norm_quant},
                           {"layer_norm_quant", layer_norm_quant},
                           {"activation", activation<false>},
                           {"activation_quant", activation_quant<false>},
                           {"gated_activation", activation<true>},
                           {"gated_activation_quant", activation_quant<true>},
                           {"scaled_add", scaled_add}};

}  // namespace

}  // namespace vbp
