// Bindings of the ops of recurrent layers.
#include <algorithm>

#include "python/module.h"

namespace vbp {
namespace {

void grouped_linear(Object out, Object input, Object weights, Object bias) {
  const Tensor weight("weight", weights, kFloats, {kAny, kAny, kAny});
  const int64_t groups = weight.sizes[0], inputs = weight.sizes[1], outputs = weight.sizes[2];
  require(groups > 0 && inputs > 0 && outputs > 0, "weight must not be empty");
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  require(x.cols == groups * inputs, "x is ", x.cols, " wide, which must be the weight's ", groups,
          " blocks of ", inputs, " inputs");
  submit(GroupedLinearCall{x,
                           {weight.data, weight.dtype, inputs, outputs, weight.strides[1]},
                           groups,
                           weight.strides[0],
                           optional_matrix("bias", bias, kFloats, {groups, outputs}),
                           matrix("out", out, kFloats, {x.rows, groups * outputs})});
}

Sequences sequences(Object slots, Object query_starts, Object seq_lens) {
  const auto lengths = vector<const int32_t>("seq_lens", seq_lens, kAny);
  return {vector<const int32_t>("slots", slots, lengths.size()),
          vector<const int32_t>("query_starts", query_starts, lengths.size() + 1), lengths};
}

Check sequence_check(const Sequences& all, int64_t tokens, int64_t slots) {
  return [=] {
    require_query_starts(all.query_starts, tokens);
    require_indices("slots", all.slots, 0, slots);
    for (size_t i = 0; i < all.slots.size(); ++i) {
      const int64_t queries = all.query_starts[i + 1] - all.query_starts[i];
      require(all.seq_lens[i] >= queries, "seq_lens[", i, "] is ", all.seq_lens[i],
              ", less than its ", queries, " tokens");
    }
  };
}

void causal_conv(Object out, Object input, Object weights, Object bias, Object states, Object slots,
                 Object query_starts, Object seq_lens) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Matrix weight = matrix("weight", weights, kFloats, {kAny, x.cols});
  require(weight.rows > 0, "weight must have at least one tap");
  const Heads state = Tensor("state", states, kFloats, {kAny, weight.rows - 1, x.cols}).heads();
  writable("state", state.of_row(0));
  writable("state", state.rows);
  const ConvCall call{x,
                      weight,
                      optional_matrix("bias", bias, kFloats, {x.cols}),
                      state,
                      sequences(slots, query_starts, seq_lens),
                      matrix("out", out, kFloats, {x.rows, x.cols})};
  submit(call, sequence_check(call.sequences, x.rows, state.rows.rows));
}

void rg_lru(Object out, Object input, Object input_gate, Object recurrent_gate, Object decay_rates,
            Object state, Object slots, Object query_starts, Object seq_lens, Object input_bias,
            Object recurrent_bias, Object output_gate, Object output_bias) {
  const Matrix x = matrix("x", input, kFloats, {kAny, kAny});
  const Heads gate = Tensor("input_gate", input_gate, kFloats, {x.rows, kAny, kAny}).heads();
  require(x.cols > 0 && gate.count * gate.size == x.cols, "x is ", x.cols,
          " wide, which must be the gates' ", gate.count, " blocks of ", gate.size);
  require(output_bias.is_none() || !output_gate.is_none(),
          "output_bias must come with an output_gate");
  const RgLruCall call{
      .x = x,
      .input_gate = gate,
      .recurrent_gate =
          Tensor("recurrent_gate", recurrent_gate, kFloats, {x.rows, gate.count, gate.size})
              .heads(),
      .decay_rates = matrix("decay_rates", decay_rates, {DType::f32}, {x.cols}),
      .state = writable("state", matrix("state", state, {DType::f32}, {kAny, x.cols})),
      .sequences = sequences(slots, query_starts, seq_lens),
      .input_bias = optional_matrix("input_bias", input_bias, kFloats, {x.cols}),
      .recurrent_bias = optional_matrix("recurrent_bias", recurrent_bias, kFloats, {x.cols}),
      .output_gate = optional_matrix("output_gate", output_gate, kFloats, {x.rows, x.cols}),
      .output_bias = optional_matrix("output_bias", output_bias, kFloats, {x.cols}),
      .out = matrix("out", out, kFloats, {x.rows, x.cols}),
  };
  submit(call, sequence_check(call.sequences, x.rows, call.state.rows));
}

// Builds the part of a ScanCall that both scans share, with its index check.
std::pair<ScanCall, Check> scan_call(Object out, Object query, Object key, Object value,
                                     Object time_steps, Object step_bias, Object decay_rates,
                                     Object states, const Sequences& all) {
  ScanCall call{};
  call.query = Tensor("query", query, kFloats, {kAny, kAny, kAny}).heads();
  const int64_t tokens = call.query.rows.rows, key_heads = call.query.count;
  call.key = Tensor("key", key, kFloats, {tokens, key_heads, call.query.size}).heads();
  call.value = Tensor("value", value, kFloats, {tokens, key_heads, kAny}).heads();
  call.time_steps = Tensor("time_steps", time_steps, kFloats, {tokens, key_heads, kAny}).heads();
  const int64_t heads = key_heads * call.time_steps.size;
  require(heads > 0 && call.key.size > 0 && call.value.size > 0 &&
              call.value.size % call.time_steps.size == 0,
          "value must have a head for each of time_steps, and no head may be empty");
  call.step_bias = vector<const float>("step_bias", step_bias, heads);
  call.decay_rates = vector<const float>("decay_rates", decay_rates, heads);
  const Tensor state("state", states, {DType::f32},
                     {kAny, heads, call.key.size, call.value_size()});
  require(state.dense_from(1), "state must be contiguous in each slot");
  const int64_t slots = state.sizes[0], size = heads * call.key.size * call.value_size();
  writable("state", {state.data, DType::f32, slots, size, state.strides[0]});
  call.state = reinterpret_cast<float*>(state.data);
  call.slot_stride = state.strides[0];
  call.sequences = all;
  call.out = matrix("out", out, kFloats, {tokens, heads * call.value_size()});
  return {call, sequence_check(all, tokens, slots)};
}

void gated_delta_rule(Object out, Object query, Object key, Object value, Object time_steps,
                      Object step_bias, Object decay_rates, Object state, Object slots,
                      Object query_starts, Object seq_lens, Object write_gates,
                      float most_written) {
  auto [call, check] = scan_call(out, query, key, value, time_steps, step_bias, decay_rates, state,
                                 sequences(slots, query_starts, seq_lens));
  call.write_gates = Tensor("write_gates", write_gates, kFloats,
                            {call.out.rows, call.key.count, call.time_steps.size})
                         .heads();
  call.most_written = most_written;
  submit(call, check);
}

void selective_scan(Object out, Object query, Object key, Object value, Object time_steps,
                    Object step_bias, Object decay_rates, Object state, Object slots,
                    Object query_starts, Object seq_lens, Object skip) {
  auto [call, check] = scan_call(out, query, key, value, time_steps, step_bias, decay_rates, state,
                                 sequences(slots, query_starts, seq_lens));
  call.skip = vector<const float>("skip", skip, call.decay_rates.size());
  submit(call, check);
}

const Kernel kKernels[] = {{"grouped_linear", grouped_linear},
                           {"causal_conv", causal_conv},
                           {"rg_lru", rg_lru},
                           {"gated_delta_rule", gated_delta_rule},
                           {"selective_scan", selective_scan}};

}  // namespace

}  // namespace vbp
