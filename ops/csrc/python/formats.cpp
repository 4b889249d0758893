// Bindings of each weight format's linear, both as an op and stacked by expert.
#include <cstring>
#include <utility>

#include "python/experts.h"

namespace vbp {

LinearOutput linear_output(Object values, Object bias, Object residual, int64_t rows,
                           int64_t cols) {
  return {matrix("out", values, kFloats, {rows, cols}),
          optional_matrix("bias", bias, kFloats, {cols}),
          optional_matrix("residual", residual, kFloats, {rows, cols})};
}

namespace {

// Checks a packed int8 weight's header, and returns its panels. The header holds the shape and the
// layout, because padding makes the size alone ambiguous.
const int8_t* int8_panels(const Matrix& packed, int64_t outputs, int64_t inputs) {
  // Any more products of -128 by -128 would overflow an int32.
  constexpr int64_t kMostInputs = (1 << 17) - 1;
  require(inputs <= kMostInputs, "x may be at most ", kMostInputs, " wide, not ", inputs);
  const int64_t width = active_isa().panel_width, step = active_isa().depth_step;
  const int64_t header[8] = {outputs, inputs, width, step, active_isa().unsigned_weights};
  const int64_t bytes = round_up(outputs, width) * round_up(inputs, step);
  require(packed.cols == bytes + int64_t{sizeof header} &&
              std::memcmp(packed.data, header, sizeof header) == 0,
          "weight must be what pack_int8_weight makes of shape [", outputs, ", ", inputs, "] on ",
          active_isa().name, ", to match its scales and x");
  return packed.row<int8_t>(0) + sizeof header;
}

void linear(Object out, Object input, Object weights, Object bias, Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix weight = matrix("weight", weights, kFloats, {kAny, x.cols});
  submit(LinearCall{x, weight, linear_output(out, bias, residual, x.rows, weight.rows)});
}

void int8_linear(Object out, Object input, Object x_scales, Object packed_weight,
                 Object weight_scales, Object bias, Object residual, Object /* out_dtype */) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  const Matrix packed =
      matrix("weight (from pack_int8_weight)", packed_weight, {DType::i8}, {kAny});
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const int64_t outputs = scales.size();
  submit(Int8LinearCall{x, vector<const float>("x_scales", x_scales, x.rows),
                        int8_panels(packed, outputs, x.cols), scales,
                        linear_output(out, bias, residual, x.rows, outputs)});
}

// Submits a quantized embedding. `with_table(call, rows, width)` checks the weight, and returns the
// call that reads it.
template <class Table>
void submit_embedding(Object out, Object token_ids, Object weight_scales, Object smooth,
                      int64_t rotation, Table with_table) {
  const auto ids = vector<const int32_t>("token_ids", token_ids, kAny);
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const auto factors = vector<const float>("smooth", smooth, kAny);
  const int64_t width = factors.size(), tokens = ids.size();
  const RowOutput rows{matrix("out", out, kFloats, {tokens, width})};
  const Int8EmbeddingCall call{
      ids.data(), nullptr, scales.data(), factors.data(), checked_rotation(rotation, width), rows};
  submit(with_table(call, std::ssize(scales), width),
         [=] { require_indices("token_ids", ids, 0, scales.size()); });
}

void int8_embedding(Object out, Object token_ids, Object packed_weight, Object weight_scales,
                    Object smooth, int64_t rotation, Object /* out_dtype */) {
  const Matrix packed =
      matrix("weight (from pack_int8_weight)", packed_weight, {DType::i8}, {kAny});
  const auto with_table = [&](Int8EmbeddingCall call, int64_t rows, int64_t width) {
    call.packed_weight = int8_panels(packed, rows, width);
    return call;
  };
  submit_embedding(out, token_ids, weight_scales, smooth, rotation, with_table);
}

// Checks the shape of 4-bit panels, which may be stacked by expert, and returns their data.
const int8_t* int4_panels(const Tensor& panels, int64_t outputs, int64_t inputs) {
  const int64_t groups = ceil_div(inputs, kInt4Group);
  const int64_t count = ceil_div(outputs, kInt4PanelWidth);
  const int last = panels.dimensions - 1;
  require(panels.sizes[last - 1] == count && panels.sizes[last] == groups * kInt4BlockBytes &&
              panels.dense_from(last - 1),
          "weight must be what pack_panels makes of ", outputs, " outputs and ", groups,
          " groups, to match its scales and its inputs");
  return reinterpret_cast<int8_t*>(panels.data);
}

void int4_embedding(Object out, Object token_ids, Object weight, Object weight_scales,
                    Object tables, Object smooth, int64_t rotation, Object /* out_dtype */) {
  const Tensor panels("weight", weight, {DType::i8}, {kAny, kAny});
  const Matrix levels = matrix("tables", tables, {DType::i8}, {kInt4Tables * kInt4Levels});
  const auto with_table = [&](Int8EmbeddingCall call, int64_t rows, int64_t width) {
    call.packed_weight = int4_panels(panels, rows, width);
    return Int4EmbeddingCall{call, levels.row<int8_t>(0)};
  };
  submit_embedding(out, token_ids, weight_scales, smooth, rotation, with_table);
}

// `panels` and `tables` may be stacked by expert.
Int4LinearCall int4_call(const Int8LinearCall& product, const Tensor& panels, const Tensor& tables,
                         int64_t first_input) {
  require(first_input >= 0 && first_input < kInt4Group, "first_input must be from 0 to 31");
  require(product.x.cols < 1 << 17, "x must be at most 131071 wide, not ", product.x.cols);
  require(tables.dense_from(0), "tables must be contiguous");
  Int4LinearCall call{product, reinterpret_cast<int8_t*>(tables.data), first_input};
  call.product.packed_weight =
      int4_panels(panels, product.out.values.cols, first_input + product.x.cols);
  return call;
}

void int4_linear(Object out, Object input, Object x_scales, Object weight, Object weight_scales,
                 Object tables, int64_t first_input, Object bias, Object residual,
                 Object /* out_dtype */) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  submit(int4_call({x, vector<const float>("x_scales", x_scales, x.rows), nullptr, scales,
                    linear_output(out, bias, residual, x.rows, scales.size())},
                   {"weight", weight, {DType::i8}, {kAny, kAny}},
                   {"tables", tables, {DType::i8}, {kInt4Tables * kInt4Levels}}, first_input));
}

void require_groups(int64_t groups, int64_t inputs) {
  require(groups > 0 && inputs % groups == 0, "weight_scales has ", groups,
          " groups, which must divide the ", inputs, " inputs");
}

void weight_only_linear(Object out, Object input, Object weights, Object weight_scales,
                        Object weight_zeros, Object bias, Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix weight = matrix("weight", weights, {DType::i8}, {kAny, x.cols});
  const Matrix scales = matrix("weight_scales", weight_scales, {DType::f32}, {weight.rows, kAny});
  require_groups(scales.cols, x.cols);
  submit(WeightOnlyCall{
      x, weight, scales,
      optional_matrix("weight_zeros", weight_zeros, {DType::i8}, {weight.rows, scales.cols}),
      linear_output(out, bias, residual, x.rows, weight.rows)});
}

// `panels` and `scales` may be stacked by expert.
Fp8LinearCall fp8_call(const Matrix& x, const Tensor& panels, const Matrix& scales,
                       int64_t group_size, int64_t first_input, const LinearOutput& out) {
  require(first_input >= 0 && first_input < group_size && group_size < 1 << 30,
          "first_input must be from 0 to under group_size, and that under 2^30");
  const int64_t groups = ceil_div(first_input + x.cols, group_size);
  require(scales.rows == groups, "weight_scales must have ", groups, " groups, to match x");
  const int first = panels.dimensions - 3;
  require(panels.sizes[first] == ceil_div(scales.cols, kFp8Panel) && panels.dense_from(first),
          "weight must be what pack_fp8 makes of ", scales.cols, " outputs, to match its scales");
  return {x, reinterpret_cast<int8_t*>(panels.data), scales, group_size, first_input, out};
}

void fp8_linear(Object out, Object input, Object weight, Object weight_scales, int64_t group_size,
                int64_t first_input, Object bias, Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix scales = matrix("weight_scales", weight_scales, {DType::f32}, {kAny, kAny});
  submit(fp8_call(x, {"weight", weight, {DType::i8}, {kAny, x.cols, kFp8Panel}}, scales, group_size,
                  first_input, linear_output(out, bias, residual, x.rows, scales.cols)));
}

void zero_point_terms(Object out, Object input, Object x_scales, Object x_zeros,
                      Object weight_scales, Object weight_zeros, Object weight_sums,
                      Object residual) {
  const Matrix x = matrix("x", input, {DType::i8}, {kAny, kAny});
  const auto scales = vector<const float>("weight_scales", weight_scales, kAny);
  const int64_t outputs = scales.size();
  submit(ZeroPointCall{x, vector<const float>("x_scales", x_scales, x.rows),
                       optional_vector<const float>("x_zeros", x_zeros, x.rows), scales,
                       vector<const float>("weight_zeros", weight_zeros, outputs),
                       vector<const float>("weight_sums", weight_sums, outputs),
                       linear_output(out, nb::none(), residual, x.rows, outputs)});
}

// Returns expert 0's matrix of a 3-D stack. Unless `gaps` is set, the stack must be contiguous.
Matrix first_expert(const char* name, const Tensor& all, bool gaps = false) {
  require(gaps || all.dense_from(0), name, " must be contiguous");
  return {all.data, all.dtype, all.sizes[1], all.sizes[2], all.strides[1]};
}

// Returns a contiguous float32 [experts, outputs] field as one span.
std::span<const float> per_output(const char* name, Object field, int64_t experts,
                                  int64_t outputs) {
  const Tensor all(name, field, {DType::f32}, {experts, outputs});
  require(all.dense_from(0), name, " must be contiguous");
  return {reinterpret_cast<float*>(all.data), size_t(experts * all.sizes[1])};
}

StackedLinear stacked_floats(ExpertRows& rows, const StackedWeight& weight) {
  const Tensor all(weight.name, weight.fields[0], kFloats, {rows.experts, kAny, weight.inputs});
  const RowOutput x = rows.float_rows(weight.inputs);
  const LinearCall call{x.values, first_expert(weight.name, all, true),
                        rows.output(all.sizes[1], weight.bias)};
  return {x, {rows.per_expert(call, all.strides[0] * size_of(all.dtype))}, call.out.values};
}

StackedLinear stacked_weight_only(ExpertRows& rows, const StackedWeight& weight) {
  const Object zeros = weight.fields[2];
  const Tensor all(weight.name, weight.fields[0], {DType::i8}, {rows.experts, kAny, weight.inputs});
  const Tensor scales("scales", weight.fields[1], {DType::f32}, {rows.experts, all.sizes[1], kAny});
  require_groups(scales.sizes[2], weight.inputs);
  const RowOutput x = rows.float_rows(weight.inputs);
  const Shape groups = {rows.experts, all.sizes[1], scales.sizes[2]};
  const WeightOnlyCall call{
      x.values, first_expert(weight.name, all, true), first_expert("scales", scales),
      zeros.is_none() ? Matrix{}
                      : first_expert("zeros", Tensor("zeros", zeros, {DType::i8}, groups)),
      rows.output(all.sizes[1], weight.bias)};
  return {x, {rows.per_expert(call, all.strides[0])}, call.out.values};
}

StackedLinear stacked_fp8(ExpertRows& rows, const StackedWeight& weight) {
  const auto& fields = weight.fields;
  const Tensor panels(weight.name, fields[0], {DType::i8},
                      {rows.experts, kAny, weight.inputs, kFp8Panel});
  const Matrix scales =
      first_expert("scales", {"scales", fields[1], {DType::f32}, {rows.experts, kAny, kAny}});
  const RowOutput x = rows.float_rows(weight.inputs);
  const Fp8LinearCall call =
      fp8_call(x.values, panels, scales, shared_setting("group_size", fields[2], rows.experts),
               shared_setting("first_input", fields[3], rows.experts),
               rows.output(scales.cols, weight.bias));
  return {x, {rows.per_expert(call, panels.strides[0])}, call.out.values};
}

// Allocates a linear's int8 inputs. The format's third and fourth fields are smooth and rotation.
RowOutput int8_rows(ExpertRows& rows, const StackedWeight& weight) {
  const int64_t rotation = shared_setting("rotation", weight.fields[3], rows.experts);
  return {rows.allocate(DType::i8, rows.count, weight.inputs), rows.float_per_row(),
          optional_matrix("smooth", weight.fields[2], kFloats, {rows.experts, weight.inputs}),
          checked_rotation(rotation, weight.inputs)};
}

StackedLinear stacked_int4(ExpertRows& rows, const StackedWeight& weight) {
  const auto& fields = weight.fields;
  const Tensor panels(weight.name, fields[0], {DType::i8}, {rows.experts, kAny, kAny});
  const auto scales = per_output("scales", fields[1], rows.experts, kAny);
  const RowOutput x = int8_rows(rows, weight);
  const LinearOutput out = rows.output(scales.size() / rows.experts, weight.bias);
  const Int4LinearCall call =
      int4_call({x.values, x.scales, nullptr, scales, out}, panels,
                {"tables", fields[4], {DType::i8}, {rows.experts, kInt4Tables * kInt4Levels}},
                shared_setting("first_input", fields[5], rows.experts));
  return {x, {rows.per_expert(call, panels.strides[0])}, out.values};
}

template <bool Affine>
StackedLinear stacked_int8(ExpertRows& rows, const StackedWeight& weight) {
  const auto& fields = weight.fields;
  const Matrix packed = matrix(weight.name, fields[0], {DType::i8}, {rows.experts, kAny});
  const auto scales = per_output("scales", fields[1], rows.experts, kAny);
  const int64_t outputs = scales.size() / rows.experts;
  const RowOutput x = int8_rows(rows, weight);
  Int8LinearCall product{x.values, x.scales, int8_panels(packed, outputs, weight.inputs), scales,
                         rows.output(outputs, weight.bias)};
  StackedLinear linear{x, {}, product.out.values};
  std::span<float> x_zeros;
  if (Affine) {
    const auto fixed = optional_vector<const int32_t>("static_zero", fields[6], rows.experts);
    require_indices("static_zero", fixed, -128, 128);
    linear.input = rows.float_rows(weight.inputs);
    x_zeros = rows.float_per_row();
    linear.calls.push_back(
        rows.per_expert(AffineQuantizeCall{linear.input.values, {}, x, x_zeros, fixed}));
  }
  if (!fields[4].is_none()) {
    const auto zeros = per_output("zeros", fields[4], rows.experts, outputs);
    const auto sums = per_output("sums", fields[5], rows.experts, outputs);
    const LinearOutput terms = rows.output(outputs, nb::none());
    const ZeroPointCall call{x.values, x.scales, x_zeros, scales, zeros, sums, terms};
    linear.calls.push_back(rows.per_expert(call));
    product.out.residual = terms.values;
  }
  linear.calls.push_back(rows.per_expert(product, packed.stride));
  return linear;
}

const Format kFormats[] = {
    {"float", 1, stacked_floats},     {"weight_only", 3, stacked_weight_only},
    {"fp8", 4, stacked_fp8},          {"int4", 6, stacked_int4},
    {"int8", 6, stacked_int8<false>}, {"affine_int8", 7, stacked_int8<true>}};

const Kernel kKernels[] = {{"linear", linear},
                           {"int8_linear", int8_linear},
                           {"int8_embedding", int8_embedding},
                           {"int4_linear", int4_linear},
                           {"int4_embedding", int4_embedding},
                           {"fp8_linear", fp8_linear},
                           {"weight_only_linear", weight_only_linear},
                           {"zero_point_terms", zero_point_terms}};

}  // namespace

}  // namespace vbp
