// The kernels of Griffin's recurrent block. In those with a state, a task takes a strip of one
// sequence's columns through all its tokens.
#pragma once

#include "formats/floats.h"
#include "kernels/multiply.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

constexpr int64_t kGroupedRows = 8 * kMultiplyTileRows;

inline Plan plan(const GroupedLinearCall& call, int) {
  return {call.groups * ceil_div(call.x.rows, kGroupedRows),
          kGroupedRows *
              (float_bytes(operand_stride(call.weight.rows)) + float_bytes(call.weight.cols))};
}

inline void run(const GroupedLinearCall& call, Task task) {
  const int64_t inputs = call.weight.rows, outputs = call.weight.cols;
  const int64_t group = task.index % call.groups, first = task.index / call.groups * kGroupedRows;
  const int64_t rows = std::min(kGroupedRows, call.x.rows - first);
  const Strided<float> x{reinterpret_cast<float*>(task.scratch), operand_stride(inputs)};
  copy_floats(call.x.columns(group * inputs, inputs), {first, first + rows}, task);
  const Strided<float> products{take_floats(task, 0), float_bytes(outputs) / 4};
  with_float_type(call.weight.dtype, [&]<class T>(T) {
    const Strided<T> weight{call.weight.row<T>(0) + group * call.group_stride, call.weight.stride};
    multiply<false>(x, weight, products, rows, inputs, outputs, 4 * kLanes);
  });
  for (int64_t r = 0; r < rows; ++r) {
    if (call.bias) add_row(products[r], call.bias, group);
    write_floats(call.out, first + r, group * outputs, outputs, products[r]);
  }
}

constexpr int64_t kScanColumns = 256;

// One sequence's state slot and tokens. It is `fresh` if it starts in this call.
struct Strip {
  int64_t slot;
  Range tokens;
  bool fresh;

  Strip(const Sequences& sequences, int64_t i)
      : slot(sequences.slots[i]),
        tokens{sequences.query_starts[i], sequences.query_starts[i + 1]},
        fresh(sequences.seq_lens[i] == tokens.size()) {}
};

inline Plan plan(const ConvCall& call, int) {
  return {std::ssize(call.sequences.slots) * ceil_div(call.x.cols, kScanColumns),
          (2 * call.weight.rows + 1) * float_bytes(kScanColumns)};
}

inline void run(const ConvCall& call, Task task) {
  const int64_t strips = ceil_div(call.x.cols, kScanColumns), taps = call.weight.rows;
  const Strip strip(call.sequences, task.index / strips);
  if (strip.tokens.size() == 0) return;
  const int64_t col = task.index % strips * kScanColumns;
  const int64_t count = std::min(kScanColumns, call.x.cols - col);
  const Strided<float> weights{take_floats(task, taps * kScanColumns), kScanColumns};
  // The last `taps` inputs, in a ring: the state's come first, and then the tokens'.
  const Strided<float> ring{take_floats(task, taps * kScanColumns), kScanColumns};
  float* sums = take_floats(task, kScanColumns);

  const Matrix state = call.state.of_row(strip.slot);
  for (int64_t k = 0; k < taps; ++k) read_floats(call.weight, k, col, count, weights[k]);
  for (int64_t k = 0; k < taps - 1; ++k) {
    strip.fresh ? void(std::fill_n(ring[k], kScanColumns, 0.f))
                : read_floats(state, k, col, count, ring[k]);
  }
  for (int64_t t = 0; t < strip.tokens.size(); ++t) {
    read_floats(call.x, strip.tokens.begin + t, col, count, ring[(t + taps - 1) % taps]);
    call.bias ? read_floats(call.bias, 0, col, count, sums)
              : void(std::fill_n(sums, kScanColumns, 0.f));
    for (int64_t k = 0; k < taps; ++k) {
      const float *weight = weights[k], *input = ring[(t + k) % taps];
      for (int64_t i = 0; i < count; i += kLanes) {
        store(sums + i, multiply_add(load(weight + i), load(input + i), load(sums + i)));
      }
    }
    write_floats(call.out, strip.tokens.begin + t, col, count, sums);
  }
  for (int64_t k = 0; k < taps - 1; ++k) {
    write_floats(state, k, col, count, ring[(strip.tokens.size() + k) % taps]);
  }
}

// Strips do not cross the gates' blocks.
inline int64_t strips_of(const RgLruCall& call) {
  return call.input_gate.count * ceil_div(call.input_gate.size, kScanColumns);
}

inline Plan plan(const RgLruCall& call, int) {
  return {std::ssize(call.sequences.slots) * strips_of(call), 9 * float_bytes(kScanColumns)};
}

// sqrt(1 - a * a), for a = exp(-u). As a nears 1 the closed form cancels, so a series takes over.
VBP_INLINE Floats input_share(Floats a, Floats u) {
  const Floats v = 2.f * u;
  const Floats series =
      v * polynomial(v, 1.f, -1.f / 2, 1.f / 6, -1.f / 24, 1.f / 120, -1.f / 720, 1.f / 5040);
  const Floats square = v < 0.35f ? series : 1.f - a * a;
  return from_lanes<Floats>([&](int lane) { return __builtin_sqrtf(square[lane]); });
}

inline void run(const RgLruCall& call, Task task) {
  const int64_t blocks = call.input_gate.count, size = call.input_gate.size;
  const Strip strip(call.sequences, task.index / strips_of(call));
  if (strip.tokens.size() == 0) return;
  const int64_t block = task.index % blocks;
  const int64_t offset = task.index % strips_of(call) / blocks * kScanColumns;
  const int64_t col = block * size + offset, count = std::min(kScanColumns, size - offset);
  const auto columns = [&](const Matrix& matrix, int64_t row) {
    float* copy = take_floats(task, kScanColumns);
    matrix ? read_floats(matrix, row, col, count, copy)
           : void(std::fill_n(copy, kScanColumns, 0.f));
    return copy;
  };
  const float *rates = columns(call.decay_rates, 0), *input_bias = columns(call.input_bias, 0),
              *recurrent_bias = columns(call.recurrent_bias, 0),
              *output_bias = columns(call.output_bias, 0);
  float* state = columns(strip.fresh ? Matrix{} : call.state, strip.slot);

  for (int64_t token = strip.tokens.begin; token < strip.tokens.end; ++token) {
    const Task unused = task;
    float *x = columns(call.x, token), *output = columns(call.output_gate, token);
    float *input = take_floats(task, kScanColumns), *recurrent = take_floats(task, kScanColumns);
    task = unused;
    read_floats(call.input_gate.of_row(token), block, offset, count, input);
    read_floats(call.recurrent_gate.of_row(token), block, offset, count, recurrent);
    const bool first = strip.fresh && token == strip.tokens.begin;
    // Short loops, so that the processor overlaps many of their long chains.
    for (int64_t i = 0; i < count; i += kLanes) {
      store(x + i, load(x + i) * sigmoid(load(input + i) + load(input_bias + i)));
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      store(recurrent + i,
            load(rates + i) * sigmoid(load(recurrent + i) + load(recurrent_bias + i)));
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      const Floats u = load(recurrent + i), a = exp(-u), gated = load(x + i);
      store(state + i, first ? gated : multiply_add(a, load(state + i), input_share(a, u) * gated));
    }
    for (int64_t i = 0; call.output_gate && i < count; i += kLanes) {
      const Floats gate = load(output + i) + load(output_bias + i);
      store(output + i, load(state + i) * activate(gate, Activation::gelu_tanh));
    }
    write_floats(call.out, token, col, count, call.output_gate ? output : state);
  }
  write_floats(call.state, strip.slot, col, count, state);
}

}  // namespace vbp::VBP_ISA
