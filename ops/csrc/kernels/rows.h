// Ops that turn one row into another, in float32, and then store or quantize it.
#pragma once

#include "kernels/quantize.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

template <class RowCall>
  requires std::is_same_v<decltype(RowCall::out), RowOutput>
Plan plan(const RowCall& call, int threads) {
  return {row_tasks(call.out.values, threads), float_bytes(call.out.values.cols)};
}

// `compute(index, row)` fills `row`, and pads it with zeros to whole vectors.
template <class RowCall, class F>
void produce_rows(const RowCall& call, Task task, F compute) {
  const Matrix& values = call.out.values;
  float* row = take_floats(task, values.cols);
  for_each_row(values, task, [&](int64_t index) {
    compute(index, row);
    if (values.dtype == DType::i8) {
      quantize_row(row, index, call.out);
    } else {
      write_floats(values, index, 0, values.cols, row);
    }
  });
}

inline void run(const QuantizeCall& call, Task task) {
  produce_rows(call, task, [&](int64_t index, float* row) {
    read_floats(call.x, call.source_rows ? call.source_rows[index] : index, 0, call.x.cols, row);
  });
}

// Threads share out pieces of rows, since a recurrent state is copied as one very wide row.
constexpr int64_t kEmbeddingPiece = 4096;

inline Plan plan(const EmbeddingCall& call, int threads) {
  const int64_t pieces = ceil_div(call.out.rows * call.out.cols, kEmbeddingPiece);
  return {std::min(pieces, threads * kTasksPerThread), float_bytes(kEmbeddingPiece)};
}

inline void run(const EmbeddingCall& call, Task task) {
  const int64_t width = call.out.cols, tasks = plan(call, task.threads).tasks;
  float* values = take_floats(task, kEmbeddingPiece);
  const Range own = piece(call.out.rows * width, kEmbeddingPiece, tasks, task.index);
  for (int64_t done = own.begin, count; done < own.end; done += count) {
    const int64_t row = done / width, col = done % width;
    count = std::min({kEmbeddingPiece, width - col, own.end - done});
    read_floats(call.table, call.ids[row], col, count, values);
    write_floats(call.out, row, col, count, values);
  }
}

inline void subtract_mean(float* row, int64_t width) {
  Floats sum{};
  for (int64_t i = 0; i < width; i += kLanes) sum += load(row + i);
  const float mean = sum_lanes(sum) / width;
  for (int64_t i = 0; i < width; ++i) row[i] -= mean;
}

inline void rms_normalize(float* row, int64_t width, const Matrix& weight, float eps) {
  Floats squares{};
  for (int64_t i = 0; i < width; i += kLanes) {
    squares = multiply_add(load(row + i), load(row + i), squares);
  }
  const float inverse = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats normed = load(row + i) * inverse;
    store(row + i, weight ? normed * load(weight, 0, i) : normed);
  }
}

inline void add_row(float* row, const Matrix& addend, int64_t index) {
  for (int64_t i = 0; i < addend.cols; i += kLanes) {
    store(row + i, load(row + i) + load(addend, index, i));
  }
}

inline void run(const NormCall& call, Task task) {
  const int64_t width = call.x.cols;
  produce_rows(call, task, [&](int64_t index, float* row) {
    read_floats(call.x, index, 0, width, row);
    if (call.residual) {
      add_row(row, call.residual, index);
      write_floats(call.residual, index, 0, width, row);
    }
    if (call.subtract_mean) subtract_mean(row, width);
    rms_normalize(row, width, call.weight, call.eps);
    if (call.bias) add_row(row, call.bias, 0);
  });
}

inline void run(const ScaledAddCall& call, Task task) {
  produce_rows(call, task, [&](int64_t index, float* row) {
    for (int64_t i = 0; i < call.x.cols; i += kLanes) {
      const Floats scaled = load(call.x, index, i) * call.scale;
      store(row + i, call.other ? scaled + load(call.other, index, i) * call.other_scale : scaled);
    }
  });
}

VBP_INLINE Floats activate(Floats x, Activation activation) {
  if (activation == Activation::silu) return x * sigmoid(x);
  if (activation == Activation::gelu) return x * normal_cdf(x);
  if (activation == Activation::quick_gelu) return x * sigmoid(1.702f * x);
  // (1 + tanh u) / 2 is sigmoid(2u).
  return x * sigmoid(1.59576912f * x * polynomial(x * x, 1.f, 0.044715f));
}

VBP_INLINE Floats activate(Floats gate, Floats up, Activation activation) {
  if (activation != Activation::clamped_swiglu) return activate(gate, activation) * up;
  const Floats limit = splat(7);
  up = up > limit ? limit : up < -limit ? -limit : up;
  return activate(gate > limit ? limit : gate, Activation::quick_gelu) * (up + 1.f);
}

inline void run(const ActivationCall& call, Task task) {
  const int64_t width = call.out.values.cols;
  const bool gated = call.x.cols > width;
  with_float_type(call.x.dtype, [&]<class T>(T) {
    produce_rows(call, task, [&](int64_t index, float* row) {
      const T* x = call.x.row<T>(index);
      for (int64_t i = 0; i < width; i += kLanes) {
        const Floats first = load(x + i, width - i);
        store(row + i, gated ? activate(first, load(x + width + i, width - i), call.activation)
                             : activate(first, call.activation));
      }
    });
  });
}

}  // namespace vbp::VBP_ISA
