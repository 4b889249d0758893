// Bindings of the per-head ops: gate, norm and concatenation.
#include "python/module.h"

namespace vbp {
namespace {

Heads nonempty_heads(const char* name, Object x, int64_t tokens = kAny, int64_t count = kAny) {
  const Heads all = Tensor(name, x, kFloats, {tokens, count, kAny}).heads();
  require(all.count > 0 && all.size > 0, name, " must have heads that are not empty");
  return all;
}

// Builds a call that copies x's heads to `out`, whose heads are `more` elements wider.
HeadsCall heads_call(Object out, const Heads& x, int64_t more = 0) {
  HeadsCall call{};
  call.x = x;
  call.out = heads("out", out, x.rows.rows, x.count, x.size + more);
  return call;
}

Gate parse_gate(std::string_view name) {
  if (name == "none") return Gate::none;
  if (name == "sigmoid") return Gate::sigmoid;
  if (name == "silu") return Gate::silu;
  require(name == "gelu_tanh", "activation must be one of none, sigmoid, silu, gelu_tanh, not ",
          name);
  return Gate::gelu_tanh;
}

void gate(Object out, Object x, Object gates, std::string_view activation) {
  HeadsCall call = heads_call(out, nonempty_heads("x", x));
  call.gates = nonempty_heads("gates", gates, call.x.rows.rows, call.x.count);
  require(call.gates.size == 1 || call.gates.size == call.x.size, "gates must have 1 or ",
          call.x.size, " for each head, not ", call.gates.size);
  call.gate = parse_gate(activation);
  submit(call);
}

void head_norm(Object out, Object x, Object weight, float eps) {
  HeadsCall call = heads_call(out, nonempty_heads("x", x));
  call.weight = optional_matrix("weight", weight, kFloats, {call.x.count, call.x.size});
  call.eps = eps;
  submit(call);
}

void join_heads(Object out, Object first, Object second) {
  const Heads left = nonempty_heads("first", first);
  if (second.is_none()) return submit(heads_call(out, left));
  const Heads right = nonempty_heads("second", second, left.rows.rows, left.count);
  HeadsCall later = heads_call(out, right, left.size);
  later.out.rows = later.out.rows.columns(left.size, later.out.rows.cols - left.size);
  const Call calls[] = {heads_call(out, left, right.size), later};
  submit(calls);
}

const Kernel kKernels[] = {{"gate", gate}, {"head_norm", head_norm}, {"join_heads", join_heads}};

}  // namespace

}  // namespace vbp
