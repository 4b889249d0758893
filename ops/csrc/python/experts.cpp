// Bindings of the routers and the experts op.
#include "python/experts.h"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <limits>
#include <map>

namespace vbp {
namespace {

auto& formats() {
  static std::map<std::string_view, std::pair<size_t, Format::Bind>> all;
  return all;
}

StackedLinear bind(std::string_view format, ExpertRows& rows, const StackedWeight& weight) {
  const auto found = formats().find(format);
  require(found != formats().end(), weight.name, " must have a known format, not ", format);
  const auto [fields, bind] = found->second;
  require(weight.fields.size() == fields, weight.name, " must have the ", fields, " fields of ",
          format);
  return bind(rows, weight);
}

RouteCall route_call(Object expert_ids, Object expert_weights, Object logits, int64_t top_k,
                     bool renormalize) {
  const Matrix scores = matrix("logits", logits, kFloats, {kAny, kAny});
  require(top_k > 0 && top_k <= scores.cols, "top_k must be from 1 to the ", scores.cols,
          " experts, not ", top_k);
  return {scores, renormalize, matrix("expert_ids", expert_ids, {DType::i32}, {scores.rows, top_k}),
          matrix("expert_weights", expert_weights, {DType::f32}, {scores.rows, top_k})};
}

void route(Object expert_ids, Object expert_weights, Object logits, int64_t top_k,
           bool renormalize) {
  submit(route_call(expert_ids, expert_weights, logits, top_k, renormalize));
}

void grouped_route(Object expert_ids, Object expert_weights, Object logits, int64_t top_k,
                   bool renormalize, std::string_view scoring, Object bias, int64_t groups,
                   int64_t top_groups, Object scales) {
  const RouteCall route = route_call(expert_ids, expert_weights, logits, top_k, renormalize);
  const int64_t experts = route.scores.cols;
  require(scoring == "softmax" || scoring == "sigmoid", "scoring must be softmax or sigmoid, not ",
          scoring);
  require(top_groups > 0 && top_groups <= groups && experts % groups == 0 &&
              experts / groups * top_groups >= top_k,
          "groups must divide the experts, and top_groups of them must hold top_k");
  submit(GroupedRouteCall{
      route, scoring == "sigmoid", optional_matrix("bias", bias, kFloats, {experts}),
      optional_matrix("scales", scales, kFloats, {experts}), groups, top_groups});
}

void stacked_experts(Object out, Object input, Object expert_ids, Object expert_weights,
                     std::string_view gate_up_format, std::vector<nb::object> gate_up,
                     std::string_view down_format, std::vector<nb::object> down,
                     std::string_view activation, Object gate_up_bias, Object down_bias,
                     Object residual) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix ids = matrix("expert_ids", expert_ids, {DType::i32}, {x.rows, kAny});
  ExpertRows rows(gate_up.empty() ? 0 : length("gate_up", gate_up[0]), ids.rows * ids.cols);
  const StackedLinear first =
      bind(gate_up_format, rows, {"gate_up", gate_up, gate_up_bias, x.cols});
  require(first.output.cols % 2 == 0, "gate_up must have an even number of outputs");
  const StackedLinear second =
      bind(down_format, rows, {"down", down, down_bias, first.output.cols / 2});
  require(second.output.cols == x.cols, "down must have as many outputs as x is wide, ", x.cols);
  for (int64_t token = 0; token < ids.rows; ++token) {
    require_indices("expert_ids", std::span(ids.row<int32_t>(token), ids.cols), 0, rows.experts);
  }

  std::vector<Call> calls{GroupCall{ids, rows.experts, rows.grouping},
                          rows.per_expert(QuantizeCall{x, first.input})};
  calls.insert(calls.end(), first.calls.begin(), first.calls.end());
  calls.push_back(rows.per_expert(
      ActivationCall{first.output, parse_activation(activation, true), second.input}));
  calls.insert(calls.end(), second.calls.begin(), second.calls.end());
  calls.push_back(CombineCall{
      second.output, matrix("expert_weights", expert_weights, {DType::f32}, {ids.rows, ids.cols}),
      rows.grouping, linear_output(out, nb::none(), residual, x.rows, x.cols)});
  submit(calls);
}

const Kernel kKernels[] = {
    {"route", route}, {"grouped_route", grouped_route}, {"stacked_experts", stacked_experts}};

}  // namespace

int64_t shared_setting(const char* name, Object field, int64_t experts) {
  const auto all = vector<const int32_t>(name, field, experts);
  require(std::ranges::count(all, all[0]) == experts, name, " must be the same for every expert");
  return all[0];
}

Format::Format(std::string_view name, size_t fields, Bind bind) {
  formats()[name] = {fields, bind};
}

ExpertRows::ExpertRows(int64_t experts, int64_t rows) : experts(experts), count(rows) {
  require(experts > 0, "gate_up must hold at least one expert");
  require(rows <= std::numeric_limits<int32_t>::max(), "expert_ids must have under 2^31 entries");
  int32_t* all = allocate(DType::i32, 1, 1 + 2 * rows + 3 * experts).row<int32_t>(0);
  grouping = {all, reinterpret_cast<Group*>(all + 1 + 2 * rows), all + 1, all + 1 + rows};
}

Matrix ExpertRows::allocate(DType dtype, int64_t rows, int64_t cols) {
  memory_.push_back(new_tensor(dtype, rows, cols));
  return matrix("the working memory", memory_.back(), {dtype}, {rows, cols});
}

}  // namespace vbp
