// Rounds the inputs of the grouped linear to int8, with a scale for each unit.
#pragma once

#include "kernels/math.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

inline Plan plan(const RoundInputsCall& call, int threads) {
  return {row_tasks(call.x, threads),
          float_bytes(call.x.cols) + float_bytes(call.out.units * kUnit + kLanes)};
}

VBP_INLINE void round_unit(const float* x, int32_t level_shift, RoundedUnit& out) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  // Compared as integers, NaN is largest, so it reaches the scale and from there the output.
  Ints largest{};
  VBP_UNROLL for (int i = 0; i < kUnit; i += kLanes) {
    largest = larger(largest, Ints(magnitude(load(x + i))));
  }
  out.scale = std::bit_cast<float>(max_lane(largest)) / 127;
  const float step = std::max(out.scale, std::numeric_limits<float>::min());
  Ints halves[2] = {};
  VBP_UNROLL for (int i = 0; i < kUnit; i += kLanes) {
    const Ints values = Ints(load(x + i) / step + kRoundingBias) << 24 >> 24;
    const Bytes bytes = __builtin_convertvector(values, Bytes);
    std::memcpy(out.values + i, &bytes, sizeof bytes);
    halves[2 * i / kUnit] += values;
  }
  const int32_t first = sum_lanes(halves[0]), second = sum_lanes(halves[1]);
  const int32_t sums[] = {first + second, first, second};
  VBP_UNROLL for (int i = 0; i < 3; ++i) {
    out.first_sums[i] = level_shift * sums[i];
    out.negated_sums[i] = -sums[i];
  }
}

inline void run(const RoundInputsCall& call, Task task) {
  float* given = take_floats(task, call.x.cols);
  float* padded = take_floats(task, call.out.units * kUnit + kLanes);
  float* row = std::fill_n(padded, call.first_input, 0.f);
  for_each_row(call.x, task, [&](int64_t index) {
    read_floats(call.x, index, 0, call.x.cols, call.order ? given : row);
    for (int64_t k = 0; call.order && k < call.inputs; ++k) {
      row[k] = given[call.order.row<int32_t>(0)[k]];
    }
    for (int64_t k = 0; call.smooth && k < call.inputs; ++k) {
      row[k] *= call.smooth.row<float>(0)[k];
    }
    std::fill(row + call.inputs, padded + call.out.units * kUnit, 0.f);
    for (int64_t unit = 0; unit < call.out.units; ++unit) {
      round_unit(padded + unit * kUnit, call.first_level.value_or(-kLevelBias),
                 *call.out.at(index, unit));
    }
  });
}

inline RoundInputsCall part(const PerExpert<RoundInputsCall>& call, Group group) {
  RoundInputsCall own = call.all;
  own.x = group.rows(own.x), own.out.first += group.begin;
  own.order = own.order.slice(group.expert, 1), own.smooth = own.smooth.slice(group.expert, 1);
  return own;
}

}  // namespace vbp::VBP_ISA
