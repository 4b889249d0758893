// The linear on e4m3 weights and float inputs. formats/fp8.py describes the panels.
#pragma once

#include "formats/grouped.h"
#include "kernels/e4m3.h"
#include "kernels/multiply.h"

namespace vbp::VBP_ISA {

constexpr int kFp8Vectors = kFp8Panel / kLanes;

inline Grid grid(const Fp8LinearCall& call, int threads) {
  return {call.out.values, float_bytes(call.x.cols), kMultiplyTileRows, kFp8Panel, threads};
}

inline Plan plan(const Fp8LinearCall& call, int threads) {
  const Grid tasks = grid(call, threads);
  return tasks.plan(tasks.most_rows() *
                    (float_bytes(operand_stride(call.x.cols)) + 2 * float_bytes(kFp8Panel)));
}

inline void run(const Fp8LinearCall& call, Task task) {
  // A piece of a panel this deep stays in the L1 cache while all the rows pass it.
  constexpr int64_t kMostDepth = 128, kAhead = kMostDepth * kFp8Panel;
  const Grid tasks = grid(call, task.threads);
  const Range rows = tasks.rows(task), cols = tasks.cols(task);
  const int64_t inputs = call.x.cols, stride = operand_stride(inputs);
  const Strided<const float> x{copy_floats(call.x, rows, task, tasks.inherits_rows(task)), stride};
  const Strided<float> sums{take_floats(task, rows.size() * kFp8Panel), kFp8Panel};
  auto* totals = reinterpret_cast<Floats(*)[kFp8Vectors]>(task.scratch);
  for (int64_t col = cols.begin; col < cols.end; col += kFp8Panel) {
    const Strided<const Fp8> panel{reinterpret_cast<const Fp8*>(call.panels) + col * inputs,
                                   kFp8Panel};
    std::memset(totals, 0, rows.size() * sizeof *totals);
    for (int64_t k = 0, end; k < inputs; k = end) {
      const int64_t group = (call.first_input + k) / call.group_size;
      end = std::min({(group + 1) * call.group_size - call.first_input, k + kMostDepth, inputs});
      multiply<false>(x.from(0, k), panel.from(k, 0), sums, rows.size(), end - k, kFp8Panel,
                      kAhead);
      for (int v = 0; v < kFp8Vectors && col + v * kLanes < call.scales.cols; ++v) {
        const Floats scales = load(call.scales, group, col + v * kLanes) * 256;
        for (int64_t r = 0; r < rows.size(); ++r) {
          totals[r][v] = multiply_add(load(sums[r] + v * kLanes), scales, totals[r][v]);
        }
      }
    }
    finish_tile(call.out, rows, col, totals);
  }
}

inline Fp8LinearCall part(const PerExpert<Fp8LinearCall>& call, Group group) {
  Fp8LinearCall own = call.all;
  own.x = group.rows(own.x), own.panels += group.expert * call.weight_stride;
  own.scales = own.scales.slice(group.expert * own.scales.rows, own.scales.rows);
  own.out = own.out.of(group);
  return own;
}

}  // namespace vbp::VBP_ISA
