// Bindings of the grouped format's linear and embedding, both as ops and stacked by expert.
#include <algorithm>
#include <cstring>
#include <utility>

#include "python/experts.h"

namespace vbp {
namespace {

struct Part {
  GroupedLayout layout;
  const int8_t* panels;

  Matrix floats() const {
    const int64_t width = int64_t{layout.blocks} * layout.span;
    auto* data = reinterpret_cast<std::byte*>(const_cast<int8_t*>(panels));
    const Matrix whole{data, layout.scale_type, layout.outputs, width, width};
    return whole.columns(layout.first_input, layout.inputs);
  }
};

bool is_valid(const GroupedLayout& layout, int64_t bytes) {
  const auto within = [](auto value, int64_t least, int64_t most) {
    return int64_t(value) >= least && int64_t(value) <= most;
  };
  const int64_t most_span = layout.group || layout.high_bits ? kMostFineSpan : 1 << 20;
  const bool known_bits = layout.has_floats()
                              ? layout.bits == 8 * (layout.scale_type == DType::f32 ? 4 : 2)
                              : within(layout.bits, 1, 6) || layout.bits == 8;
  const bool known = known_bits && within(layout.span, kUnit, most_span) &&
                     layout.span % kUnit == 0 && within(layout.group, 0, kUnit) &&
                     layout.group % (kUnit / 2) == 0 && within(layout.scale_type, 0, 2) &&
                     within(layout.shift, 0, 2) &&
                     within(layout.fine_type, 0, layout.bits <= 4 ? 2 : 0) &&
                     within(layout.high_bits, 0, layout.bits == 2);
  if (!known || !within(layout.first_input, 0, layout.span - 1) || layout.inputs < 1) return false;
  const int64_t end = int64_t{layout.first_input} + layout.inputs;
  return layout.blocks == ceil_div(end, layout.span) &&
         within(layout.outputs, 1, bytes / (layout.blocks * layout.block_bytes()) * kGroupedPanel);
}

// Parses and validates a packed weight's parts. `packed` has a row for each expert, and all rows
// must have the same headers.
std::vector<Part> parts_of(const Matrix& packed, int64_t outputs = kAny) {
  std::vector<Part> parts;
  require(packed.cols % kScratchAlignment == 0, "weight must be what pack_rows makes");
  require(reinterpret_cast<uintptr_t>(packed.data) % 4 == 0 && packed.stride % 4 == 0,
          "weight must be aligned; call .clone()");
  int64_t found = 0;
  for (int64_t at = 0; at < packed.cols || parts.empty(); at = round_up(at, kScratchAlignment)) {
    const int8_t* header = packed.row<int8_t>(0) + at;
    Part& part = parts.emplace_back(Part{{}, header + sizeof(GroupedLayout)});
    GroupedLayout& layout = part.layout;
    at += sizeof layout;
    if (at <= packed.cols) std::memcpy(&layout, header, sizeof layout);
    require(is_valid(layout, packed.cols - at), "weight must be what pack_rows makes");
    require(layout.inputs == parts[0].layout.inputs &&
                layout.first_input % kUnit == parts[0].layout.first_input % kUnit,
            "weight's parts must have the same inputs");
    for (int64_t expert = 1; expert < packed.rows; ++expert) {
      require(std::memcmp(header + expert * packed.stride, header, sizeof layout) == 0,
              "weight must have the same layout for every expert");
    }
    const int64_t panels = ceil_div(layout.outputs, kGroupedPanel);
    at += panels * layout.blocks * layout.block_bytes(), found += layout.outputs;
  }
  require(outputs == kAny || outputs == found, "outputs is ", outputs, ", but weight has ", found);
  return parts;
}

// Builds the call that quantizes a linear's inputs, into memory from `allocate(bytes)`. `order` and
// `smooth` have a row for each expert.
template <class Allocate>
RoundInputsCall round_inputs_call(const Matrix& x, const GroupedLayout& layout, const Matrix& order,
                                  const Matrix& smooth, Allocate allocate) {
  require(order || x.cols == layout.inputs, "x must be as wide as weight's ", layout.inputs,
          " inputs, not ", x.cols);
  for (int64_t row = 0; order && row < order.rows; ++row) {
    const auto [least, most] = std::ranges::minmax(std::span(order.row<int32_t>(row), order.cols));
    require(least >= 0 && most < x.cols, "input_order must name only x's ", x.cols, " columns");
  }
  // An odd stride spreads a token's units over the cache's sets.
  const int64_t first = layout.first_input % kUnit, stride = x.rows | 1;
  const int64_t units = ceil_div(first + layout.inputs, kUnit);
  auto* memory = reinterpret_cast<RoundedUnit*>(allocate(units * stride * sizeof(RoundedUnit)));
  return {x, order, smooth, first, layout.inputs, layout.first_level(), {memory, units, stride}};
}

// Calls f with each call of the linear. The inputs are rounded again for a part whose levels
// differ. A part in floats takes them as they are.
template <class F>
void for_each_call(std::span<const Part> parts, RoundInputsCall round, const LinearOutput& out,
                   F f) {
  bool rounded = false;
  for (int64_t col = 0; const Part& part : parts) {
    const LinearOutput own = out.columns(col, part.layout.outputs);
    col += part.layout.outputs;
    if (part.layout.has_floats()) {
      require(!round.order && !round.smooth, "weight has floats, so its inputs must be x itself");
      f(LinearCall{round.x, part.floats(), own});
      continue;
    }
    const auto first_level = part.layout.first_level();
    if (std::exchange(round.first_level, first_level) != first_level || !rounded) f(round);
    rounded = true;
    f(GroupScaledCall{round.out, part.layout, part.panels, own});
  }
}

void group_scaled_linear(Object out, Object input, Object weight, int64_t outputs,
                         Object input_order, Object smooth, Object bias, Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const auto parts = parts_of(matrix("weight", weight, {DType::i8}, {kAny}), outputs);
  const int64_t inputs = parts[0].layout.inputs;
  nb::object memory;
  const RoundInputsCall round = round_inputs_call(
      x, parts[0].layout, optional_matrix("input_order", input_order, {DType::i32}, {inputs}),
      optional_matrix("smooth", smooth, {DType::f32}, {inputs}), [&](int64_t bytes) {
        memory = new_tensor(DType::i8, 1, bytes);
        return matrix("the working memory", memory, {DType::i8}, {1, bytes}).data;
      });
  std::vector<Call> calls;
  for_each_call(parts, round, linear_output(out, bias, residual, x.rows, outputs),
                [&](const auto& call) { calls.push_back(call); });
  submit(calls);
}

void group_scaled_embedding(Object out, Object token_ids, Object weight, int64_t width,
                            Object /* out_dtype */) {
  const auto ids = vector<const int32_t>("token_ids", token_ids, kAny);
  const auto parts = parts_of(matrix("weight", weight, {DType::i8}, {kAny}));
  const GroupedLayout& layout = parts[0].layout;
  require(parts.size() == 1 && layout.first_input == 0 && !layout.has_floats(),
          "weight must be whole rows of one quantized layout");
  require(width == layout.inputs, "width is ", width, ", but weight has ", layout.inputs);
  const RowOutput rows{matrix("out", out, kFloats, {std::ssize(ids), width})};
  submit(GroupScaledEmbeddingCall{ids.data(), layout, parts[0].panels, rows},
         [ids, count = layout.outputs] { require_indices("token_ids", ids, 0, count); });
}

StackedLinear stacked_grouped(ExpertRows& rows, const StackedWeight& weight) {
  const auto& fields = weight.fields;
  const Matrix packed = matrix(weight.name, fields[0], {DType::i8}, {rows.experts, kAny});
  const int64_t outputs = shared_setting("outputs", fields[1], rows.experts);
  const auto parts = parts_of(packed, outputs);
  const Shape by_input = {rows.experts, parts[0].layout.inputs};
  const RowOutput x = rows.float_rows(weight.inputs);
  const RoundInputsCall round = round_inputs_call(
      x.values, parts[0].layout, optional_matrix("input_order", fields[3], {DType::i32}, by_input),
      optional_matrix("smooth", fields[4], {DType::f32}, by_input),
      [&](int64_t bytes) { return rows.allocate(DType::i8, 1, bytes).data; });
  const LinearOutput out = rows.output(outputs, weight.bias);
  StackedLinear linear{x, {}, out.values};
  for_each_call(parts, round, out, [&](const auto& call) {
    linear.calls.push_back(rows.per_expert(call, packed.stride));
  });
  return linear;
}

const Format kFormat{"grouped", 5, stacked_grouped};

const Kernel kKernels[] = {{"group_scaled_linear", group_scaled_linear},
                           {"group_scaled_embedding", group_scaled_embedding}};

}  // namespace

}  // namespace vbp
