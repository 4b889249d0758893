// The arguments of each kernel: pointers and sizes, already checked. What each op computes is
// stated by its contract, in vllm_backend_ops/contracts.
#pragma once

#include <optional>
#include <span>
#include <variant>

#include "runtime/layouts.h"
#include "runtime/views.h"

namespace vbp {

// --- Norms, activations and quantization ---

struct QuantizeCall {
  Matrix x;
  RowOutput out;
  const int32_t* source_rows = nullptr;  // if given, which row of x each row of out comes from
};

struct EmbeddingCall {
  Matrix table;
  const int32_t* ids;
  Matrix out;
};

struct AffineQuantizeCall {
  Matrix x;
  std::optional<int64_t> static_zero;
  RowOutput out;
  std::span<float> zeros;
  std::span<const int32_t> static_zero_by_expert = {};
};

struct NormCall {
  Matrix x, residual, weight, bias;
  float eps;
  bool subtract_mean;
  RowOutput out;
};

struct ScaledAddCall {
  Matrix x, other;
  float scale, other_scale;
  RowOutput out;
};

enum class Activation { silu, gelu, gelu_tanh, quick_gelu, clamped_swiglu };

// The activation is gated if `x` is twice as wide as the output.
struct ActivationCall {
  Matrix x;
  Activation activation;
  RowOutput out;
};

enum class Gate { none, sigmoid, silu, gelu_tanh };

// Copies each head, with an RMSNorm if `eps` is set and a gate if `gates` is.
struct HeadsCall {
  Heads x, out, gates;
  Gate gate;
  Matrix weight;
  std::optional<float> eps;
};

// --- Linears and embeddings ---

struct LinearCall {
  Matrix x, weight;
  LinearOutput out;
};

struct Int8LinearCall {
  Matrix x;
  std::span<const float> x_scales;
  const int8_t* packed_weight;
  std::span<const float> weight_scales;
  LinearOutput out;
};

struct Int8EmbeddingCall {
  const int32_t* token_ids;
  const int8_t* packed_weight;
  const float *weight_scales, *smooth;
  int64_t rotation;
  RowOutput out;
};

struct Int4LinearCall {
  Int8LinearCall product;  // whose packed weight is panels of codes
  const int8_t* tables;
  int64_t first_input;
};

struct Int4EmbeddingCall : Int8EmbeddingCall {
  const int8_t* tables;
};

struct RoundInputsCall {
  Matrix x, order, smooth;
  int64_t first_input, inputs;
  std::optional<int32_t> first_level;  // of the weights that they will meet
  RoundedRows out;
};

struct GroupScaledCall {
  RoundedRows x;
  GroupedLayout layout;
  const int8_t* panels;
  LinearOutput out;
};

struct GroupScaledEmbeddingCall {
  const int32_t* token_ids;
  GroupedLayout layout;
  const int8_t* panels;
  RowOutput out;
};

struct Fp8LinearCall {
  Matrix x;
  const int8_t* panels;
  Matrix scales;
  int64_t group_size, first_input;
  LinearOutput out;
};

struct WeightOnlyCall {
  Matrix x, weight, scales, zeros;
  LinearOutput out;
};

struct ZeroPointCall {
  Matrix x;
  std::span<const float> x_scales, x_zeros, weight_scales, weight_zeros, weight_sums;
  LinearOutput out;
};

// --- Mixture of experts ---

struct RouteCall {
  Matrix scores;
  bool renormalize;
  Matrix expert_ids, expert_weights;
};

struct GroupedRouteCall {
  RouteCall route;
  bool sigmoid;
  Matrix bias, scales;
  int64_t groups, top_groups;
};

// The routing table of the experts op, which has a row for each (token, chosen expert) pair, sorted
// by expert.
struct Grouping {
  int32_t* count;  // of the experts that were chosen
  Group* groups;
  int32_t *token_of_row, *row_of_choice;
};

struct GroupCall {
  Matrix expert_ids;
  int64_t experts;
  Grouping grouping;
};

// Runs `Inner` once for each chosen expert. The weights in `all` are expert 0's. Those of later
// experts are in the following rows, or `weight_stride` bytes apart.
template <class Inner>
struct PerExpert {
  Inner all;
  Grouping grouping;
  int64_t weight_stride = 0;
};

struct CombineCall {
  Matrix rows, expert_weights;
  Grouping grouping;
  LinearOutput out;
};

// --- Attention ---

// Rotary embedding and cache write. Without `query` and `cos_sin`, it only writes the cache.
struct RotaryCacheWriteCall {
  Heads query, key, value;
  Matrix rotated_query;
  KvCache cache;
  std::span<const int64_t> slots, positions;
  Matrix cos_sin;
  bool interleaved = false;
  Matrix query_norm, key_norm;
  float norm_eps = 0;
  bool norm_after_rotary = false;
};

struct AttentionCall {
  Matrix query, out;
  KvCache cache;
  Matrix block_table;
  std::span<const int32_t> query_starts, seq_lens;
  float scale;
  int64_t window;  // 0: none
  float soft_cap;  // 0: none
  std::span<const float> sinks, alibi_slopes;
  std::span<const int32_t> prefix_lens, lookaheads;
  int64_t latent_size;  // 0 unless the cache has one row a token, which begins with its value
  // For each head, a bias for each distance from a query to a key. The middle column is 0's.
  Matrix biases;
};

struct LatentWriteCall {
  Matrix x;
  KvCache cache;
  std::span<const int64_t> slots;
};

// --- Recurrent layers ---

// A block-diagonal linear. `weight` is the first block, and the others lie `group_stride` apart.
struct GroupedLinearCall {
  Matrix x, weight;
  int64_t groups, group_stride;
  Matrix bias, out;
};

struct Sequences {
  std::span<const int32_t> slots, query_starts, seq_lens;
};

struct ConvCall {
  Matrix x, weight, bias;
  Heads state;
  Sequences sequences;
  Matrix out;
};

struct RgLruCall {
  Matrix x;
  Heads input_gate, recurrent_gate;
  Matrix decay_rates, state;
  Sequences sequences;
  Matrix input_bias, recurrent_bias, output_gate, output_bias, out;
};

// The gated delta rule if `write_gates` is given, and Mamba2's selective scan otherwise.
struct ScanCall {
  Heads query, key, value, time_steps, write_gates;
  std::span<const float> step_bias, decay_rates, skip;
  float most_written;
  float* state;
  int64_t slot_stride;
  Sequences sequences;
  Matrix out;

  int64_t value_size() const { return value.size / time_steps.size; }
};

// --- Sampling ---

struct TemperatureCall {
  Matrix logits;
  std::span<const float> temperatures;
};

struct FilterLogitsCall {
  Matrix logits;
  std::span<const int32_t> top_k;
  std::span<const float> top_p, min_p;
};

struct SampleCall {
  Matrix logits;
  std::span<const float> temperatures;
  std::span<const int64_t> seeds, positions;
  std::span<int64_t> out;
};

struct LogprobsCall {
  Matrix logits, token_ids, out;
};

struct RanksCall {
  Matrix logits;
  std::span<const int64_t> token_ids;
  std::span<int64_t> out;
};

// --- Collectives over shared memory ---

// Shared memory through which the ranks of one host exchange tensors, called terms. Each rank has a
// turn counter and two buffers, so it can write the next term while others still read the last.
struct Exchange {
  float* terms;
  Matrix turns;
  int64_t capacity, rank;

  uint32_t& turn_of(int64_t owner) const { return *turns.row<uint32_t>(owner); }
  float* term(int64_t owner, uint32_t turn) const {
    return terms + (2 * owner + turn % 2) * capacity;
  }
};

struct PostTermCall {
  Matrix x;
  Exchange exchange;
};

struct AwaitRanksCall {
  Exchange exchange;
  float timeout_seconds;
};

// An all-reduce of the ranks' terms, or an all-gather if `out` is wider than `width`.
struct JoinTermsCall {
  Exchange exchange;
  int64_t width;
  RowOutput out;
};

// Every call that a kernel can run.
using Call =
    std::variant<QuantizeCall, EmbeddingCall, NormCall, ActivationCall, LinearCall, Int8LinearCall,
                 Int4LinearCall, PerExpert<Int4LinearCall>, Int8EmbeddingCall, Int4EmbeddingCall,
                 AffineQuantizeCall, WeightOnlyCall, ZeroPointCall, RouteCall, GroupCall,
                 PerExpert<QuantizeCall>, PerExpert<ActivationCall>, PerExpert<LinearCall>,
                 PerExpert<Int8LinearCall>, PerExpert<WeightOnlyCall>,
                 PerExpert<AffineQuantizeCall>, PerExpert<ZeroPointCall>, CombineCall,
                 RotaryCacheWriteCall, AttentionCall, ScaledAddCall, GroupedLinearCall, ConvCall,
                 RgLruCall, TemperatureCall, FilterLogitsCall, SampleCall, LogprobsCall, RanksCall,
                 RoundInputsCall, PerExpert<RoundInputsCall>, GroupScaledCall,
                 PerExpert<GroupScaledCall>, GroupScaledEmbeddingCall, Fp8LinearCall,
                 PerExpert<Fp8LinearCall>, HeadsCall, GroupedRouteCall, LatentWriteCall, ScanCall,
                 PostTermCall, AwaitRanksCall, JoinTermsCall>;

}  // namespace vbp
