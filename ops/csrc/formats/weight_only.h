// The linear on int8 weights and float inputs. It widens a vector of outputs' weights at a time,
// and gives those to the float linear's tiles.
#pragma once

#include "formats/floats.h"

namespace vbp::VBP_ISA {

inline void widen_row(const WeightOnlyCall& call, int64_t output, float* to) {
  const int8_t* from = call.weight.row<int8_t>(output);
  const int64_t size = call.weight.cols / call.scales.cols;
  for (int64_t group = 0, k = 0; group < call.scales.cols; ++group) {
    const float scale = call.scales.row<float>(output)[group];
    const int32_t zero = call.zeros ? call.zeros.row<int8_t>(output)[group] : 0;
    const int64_t end = k + size;
    for (; k + kLanes <= end; k += kLanes) {
      __builtin_prefetch(from + k + kLanes * call.weight.stride);
      const Ints values = from_lanes<Ints>([&](int lane) { return from[k + lane]; });
      store(to + k, __builtin_convertvector(values - zero, Floats) * scale);
    }
    for (; k < end; ++k) to[k] = (from[k] - zero) * scale;
  }
}

inline Grid grid(const WeightOnlyCall& call, int threads) {
  return {call.out.values, float_bytes(call.x.cols), kFloatTileRows, kLanes, threads};
}

inline Plan plan(const WeightOnlyCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  return tasks.plan((tasks.most_rows() + kLanes) * float_bytes(operand_stride(call.x.cols)));
}

inline void run(const WeightOnlyCall& call, Task task) {
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t stride = operand_stride(call.x.cols);
  const float* x = copy_floats(call.x, rows, task, tasks.inherits_rows(task));
  const Matrix widened{task.scratch, DType::f32, kLanes, call.x.cols, stride};
  for (int64_t col = cols.begin; col < cols.end; col += kLanes) {
    const int64_t count = std::min<int64_t>(kLanes, cols.end - col);
    for (int64_t c = 0; c < count; ++c) widen_row(call, col + c, widened.row<float>(c));
    const auto part = [&](const Matrix& m) { return m.columns(col, count); };
    const LinearOutput out{part(call.out.values), part(call.out.bias), part(call.out.residual)};
    float_column<float>({call.x, widened.slice(0, count), out}, x, stride, rows, 0);
  }
}

inline WeightOnlyCall part(const PerExpert<WeightOnlyCall>& call, Group group) {
  const WeightOnlyCall& all = call.all;
  Matrix weight = all.weight;
  weight.data += group.expert * call.weight_stride;
  const auto own = [&](const Matrix& m) {
    return m.slice(group.expert * weight.rows, weight.rows);
  };
  return {group.rows(all.x), weight, own(all.scales), own(all.zeros), all.out.of(group)};
}

}  // namespace vbp::VBP_ISA
