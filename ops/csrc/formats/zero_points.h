// Quantization and zero-point corrections for static and asymmetric int8.
#pragma once

#include <numeric>

#include "formats/floats.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

inline void run(const AffineQuantizeCall& call, Task task) {
  const int64_t width = call.x.cols;
  float* row = take_floats(task, width);
  for_each_row(call.x, task, [&](int64_t index) {
    read_floats(call.x, index, 0, width, row);
    smooth_and_rotate(row, call.out);
    Floats highest{}, negated_lowest{}, poison{};
    for (int64_t i = 0; i < width; i += kLanes) {
      highest = larger(highest, load(row + i));
      negated_lowest = larger(negated_lowest, -load(row + i));
      poison += load(row + i) * 0;  // NaN, unless the row is finite
    }
    const float below = max_lane(negated_lowest);
    const float span =
        std::max((max_lane(highest) + below) / 255, std::numeric_limits<float>::min());
    const auto round = [](float value) { return value + kRoundingBias - kRoundingBias; };
    const float scale = call.static_zero ? 1 : span;
    const float zero = call.static_zero ? *call.static_zero : round(below / scale) - 128;
    call.out.scales[index] = scale + sum_lanes(poison);
    call.zeros[index] = zero;

    int8_t* __restrict values = call.out.values.row<int8_t>(index);
    for (int64_t i = 0; i < width; ++i) {
      const float steps = std::clamp(row[i] / scale, -128 - zero, 127 - zero);
      values[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(round(steps) + zero + kRoundingBias));
    }
  });
}

inline Plan plan(const ZeroPointCall& call, int threads) {
  return {row_tasks(call.out.values, threads), 0};
}

inline void run(const ZeroPointCall& call, Task task) {
  const int64_t outputs = call.out.values.cols;
  for_each_row(call.out.values, task, [&](int64_t token) {
    const int8_t* x = call.x.row<int8_t>(token);
    const float zero = call.x_zeros.empty() ? 0 : call.x_zeros[token];
    const float sum = std::accumulate(x, x + call.x.cols, int32_t{0}) - zero * call.x.cols;
    for (int64_t col = 0; col < outputs; col += kLanes) {
      const auto of = [&](std::span<const float> all) { return load(&all[col], outputs - col); };
      const Floats excess = zero * of(call.weight_sums) + sum * of(call.weight_zeros);
      const Floats terms = -excess * call.x_scales[token] * of(call.weight_scales);
      finish(call.out, token, col, {&terms, 1});
    }
  });
}

inline AffineQuantizeCall part(const PerExpert<AffineQuantizeCall>& call, Group group) {
  const AffineQuantizeCall& all = call.all;
  AffineQuantizeCall one{group.rows(all.x), {}, all.out.of(group), group.rows(all.zeros)};
  if (!all.static_zero_by_expert.empty()) one.static_zero = all.static_zero_by_expert[group.expert];
  return one;
}

inline ZeroPointCall part(const PerExpert<ZeroPointCall>& call, Group group) {
  const ZeroPointCall& all = call.all;
  const auto own = [&](auto values) { return group.own(values, all.out.values.cols); };
  return {group.rows(all.x),      group.rows(all.x_scales), group.rows(all.x_zeros),
          own(all.weight_scales), own(all.weight_zeros),    own(all.weight_sums),
          all.out.of(group)};
}

}  // namespace vbp::VBP_ISA
