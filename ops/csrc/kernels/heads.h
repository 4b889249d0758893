// Ops on each head of each token.
#pragma once

#include "kernels/rows.h"

namespace vbp::VBP_ISA {

inline Plan plan(const HeadsCall& call, int threads) {
  return {row_tasks(call.x.rows, threads), 2 * float_bytes(call.x.size)};
}

VBP_INLINE Floats opened(Floats x, Gate gate) {
  if (gate == Gate::none) return x;
  if (gate == Gate::sigmoid) return sigmoid(x);
  return activate(x, gate == Gate::silu ? Activation::silu : Activation::gelu_tanh);
}

inline void run(const HeadsCall& call, Task task) {
  const int64_t size = call.x.size;
  float *head = take_floats(task, size), *gates = take_floats(task, size);
  for_each_row(call.x.rows, task, [&](int64_t token) {
    for (int64_t h = 0; h < call.x.count; ++h) {
      read_floats(call.x.of_row(token), h, 0, size, head);
      if (call.eps) rms_normalize(head, size, call.weight.slice(h, 1), *call.eps);
      if (call.gates) {
        read_floats(call.gates.of_row(token), h, 0, call.gates.size, gates);
        for (int64_t i = 0; i < size; i += kLanes) {
          const Floats own = call.gates.size == 1 ? splat(gates[0]) : load(gates + i);
          store(head + i, load(head + i) * opened(own, call.gate));
        }
      }
      write_floats(call.out.of_row(token), h, 0, size, head);
    }
  });
}

}  // namespace vbp::VBP_ISA
