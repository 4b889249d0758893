#include <nanobind/stl/array.h>

#include <limits>

#include "python/module.h"

namespace vbp {
namespace {

void route(nb::handle expert_ids, nb::handle expert_weights, nb::handle logits, bool renormalize) {
  const Matrix scores = matrix("logits", logits, kFloats, {kAny, kAny});
  const Matrix ids = matrix("expert_ids", expert_ids, {DType::i32}, {scores.rows, kAny});
  require(ids.cols > 0 && ids.cols <= scores.cols, "top_k must be from 1 to the ", scores.cols,
          " experts, not ", ids.cols);
  submit(RouteCall{scores, renormalize, ids,
                   matrix("expert_weights", expert_weights, {DType::f32}, {ids.rows, ids.cols})});
}

// What the float and the int8 op share: all but the linears, and the rows that they read.
struct Mixture {
  Matrix x, projected;
  int64_t rows, experts;
  GroupCall group;
  CombineCall combine;

  // `work` is room for the grouping, for the gates and ups, and for the experts' results.
  Mixture(nb::handle out, std::array<nb::handle, 3> work, nb::handle input, nb::handle expert_ids,
          nb::handle expert_weights, nb::handle residual, int64_t experts)
      : x(matrix("x", input, kFloats, {kAny, kAny})), experts(experts) {
    const Matrix ids = matrix("expert_ids", expert_ids, {DType::i32}, {x.rows, kAny});
    rows = ids.rows * ids.cols;
    require(experts > 0, "gate_up must hold at least one expert");
    require(rows <= std::numeric_limits<int32_t>::max(), "expert_ids must have under 2^31 entries");
    for (int64_t token = 0; token < ids.rows; ++token) {
      require_indices("expert_ids", std::span(ids.row<int32_t>(token), ids.cols), 0, experts);
    }

    int32_t* room = vector<int32_t>("grouping", work[0], 1 + 2 * rows + 3 * experts).data();
    const Grouping grouping{room, reinterpret_cast<Grouping::Group*>(room + 1 + 2 * rows), room + 1,
                            room + 1 + rows};
    group = {ids, experts, grouping};
    projected = matrix("projected", work[1], {DType::f32}, {rows, kAny});
    require(projected.cols % 2 == 0, "gate_up must have an even number of outputs");
    combine = {matrix("results", work[2], {DType::f32}, {rows, x.cols}),
               matrix("expert_weights", expert_weights, {DType::f32}, {ids.rows, ids.cols}),
               grouping,
               {matrix("out", out, kFloats, {x.rows, x.cols}),
                {},
                optional_matrix("residual", residual, kFloats, {x.rows, x.cols})}};
  }

  template <class Inner>
  PerExpert<Inner> each(Inner all, int64_t weight_stride = 0) const {
    return {all, group.grouping, weight_stride};
  }

  LinearOutput output(const Matrix& values, nb::handle bias) const {
    return {values, optional_matrix("bias", bias, kFloats, {experts, values.cols}), {}};
  }

  PerExpert<LinearCall> linear(const char* name, const RowOutput& input, nb::handle weights,
                               const LinearOutput& out) const {
    const Tensor all(name, weights, kFloats, {experts, out.values.cols, input.values.cols});
    const Matrix first{all.data, all.dtype, all.sizes[1], all.sizes[2], all.strides[1]};
    return each(LinearCall{input.values, first, out}, all.strides[0] * size_of(all.dtype));
  }

  PerExpert<Int8LinearCall> int8_linear(const char* name, const RowOutput& input,
                                        nb::handle weights, nb::handle weight_scales,
                                        const LinearOutput& out) const {
    const int64_t outputs = out.values.cols;
    const Matrix packed = matrix(name, weights, {DType::i8}, {experts, kAny});
    const Tensor scales("scales", weight_scales, {DType::f32}, {experts, outputs});
    require(scales.dense_from(0), name, "'s scales must be contiguous");
    return each(
        Int8LinearCall{input.values, input.scales, int8_panels(packed, outputs, input.values.cols),
                       std::span(reinterpret_cast<float*>(scales.data), experts * outputs), out},
        packed.stride);
  }

  void run(const RowOutput& inputs, const Call& gate_up, std::string_view activation,
           const RowOutput& activated, const Call& down) const {
    submit({group, each(QuantizeCall{x, inputs}), gate_up,
            each(ActivationCall{projected, parse_activation(activation, true), activated}), down,
            combine});
  }
};

void experts(nb::handle out, std::array<nb::handle, 3> work, nb::handle input_rows,
             nb::handle activated_rows, nb::handle x, nb::handle expert_ids,
             nb::handle expert_weights, nb::handle gate_up, nb::handle down,
             std::string_view activation, nb::handle gate_up_bias, nb::handle down_bias,
             nb::handle residual) {
  const int64_t count = Tensor("gate_up", gate_up, kFloats, {kAny, kAny, kAny}).sizes[0];
  const Mixture m(out, work, x, expert_ids, expert_weights, residual, count);
  const RowOutput inputs = row_output(input_rows, nb::none(), {}, 1, m.rows, m.x.cols);
  const RowOutput activated =
      row_output(activated_rows, nb::none(), {}, 1, m.rows, m.projected.cols / 2);
  m.run(inputs, m.linear("gate_up", inputs, gate_up, m.output(m.projected, gate_up_bias)),
        activation, activated,
        m.linear("down", activated, down, m.output(m.combine.rows, down_bias)));
}

using Quantized = std::array<nb::handle, 2>;

void int8_experts(nb::handle out, std::array<nb::handle, 3> work, Quantized input_rows,
                  Quantized activated_rows, nb::handle x, nb::handle expert_ids,
                  nb::handle expert_weights, nb::handle gate_up, nb::handle gate_up_scales,
                  nb::handle gate_up_smooth, int64_t gate_up_rotation, nb::handle down,
                  nb::handle down_scales, nb::handle down_smooth, int64_t down_rotation,
                  std::string_view activation, nb::handle gate_up_bias, nb::handle down_bias,
                  nb::handle residual) {
  const int64_t count = matrix("gate_up", gate_up, {DType::i8}, {kAny, kAny}).rows;
  const Mixture m(out, work, x, expert_ids, expert_weights, residual, count);
  const auto quantized = [&](Quantized room, nb::handle smooth, int64_t rotation, int64_t width) {
    return row_output(room[0], room[1], optional_matrix("smooth", smooth, kFloats, {count, width}),
                      rotation, m.rows, width);
  };
  const RowOutput inputs = quantized(input_rows, gate_up_smooth, gate_up_rotation, m.x.cols);
  const RowOutput activated =
      quantized(activated_rows, down_smooth, down_rotation, m.projected.cols / 2);
  m.run(inputs,
        m.int8_linear("gate_up", inputs, gate_up, gate_up_scales,
                      m.output(m.projected, gate_up_bias)),
        activation, activated,
        m.int8_linear("down", activated, down, down_scales, m.output(m.combine.rows, down_bias)));
}

}  // namespace

void bind_experts(nb::module_& module) {
  define(module, "route", route);
  define(module, "experts", experts);
  define(module, "int8_experts", int8_experts);
}

}  // namespace vbp
