// Copies a task's int8 inputs into a form on which tiles cannot overflow.
#pragma once

#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

// A step on which a tile would overflow is taken twice, with half of each input each time.
struct SecondHalf {
  int32_t k;
  DotInput inputs[kDepthStep];
};

struct InputRow {
  const DotInput* inputs;
  std::span<const SecondHalf> second_halves;
  int32_t first_sum;  // takes back what unsigned weights add
};

// Rows are padded with zeros to whole vectors of steps, and to whole groups of 4-bit weights.
constexpr int64_t padded_inputs(int64_t width) {
  return round_up(width, std::max(kLanes * kDepthStep, kInt4Group));
}

constexpr int64_t input_row_bytes(int64_t width) { return padded_inputs(width) * sizeof(DotInput); }

// The extra line keeps rows from falling into one set of the cache.
constexpr int64_t input_stride(int64_t width) { return padded_inputs(width) + kScratchAlignment; }

// The scratch size for the inputs. It has spare rows, because AMX tiles read past the last one.
constexpr int64_t input_bytes(int64_t rows, int64_t width) {
  const int64_t halves = padded_inputs(width) / kDepthStep * sizeof(SecondHalf);
  return round_up(rows * sizeof(InputRow), kScratchAlignment) +
         (rows + kTileRows) * input_stride(width) * sizeof(DotInput) + rows * halves;
}

// Halves the inputs of each step that would overflow, and appends the other halves to `halves`.
// Returns the new end of that list.
template <int Width>
SecondHalf* halve_inexact_steps(DotInput* inputs, int64_t count, SecondHalf* halves) {
  for (int32_t first = 0; first < count; first += kLanes * kDepthStep) {
    for (unsigned steps = Tiles::inexact_steps<Width>(inputs + first); steps != 0;
         steps &= steps - 1, ++halves) {
      const int32_t k = halves->k = first + std::countr_zero(steps) * kDepthStep;
      for (int i = 0; i < kDepthStep; ++i) {
        halves->inputs[i] = inputs[k + i] / 2;
        inputs[k + i] -= halves->inputs[i];
      }
    }
  }
  return halves;
}

inline int32_t sum_of_bytes(const void* inputs, int64_t count) {
  DotInput ones[kDepthStep];
  std::ranges::fill(ones, 1);
  Ints sums{};
  for (int64_t k = 0; k < count; k += kLanes * kDepthStep) {
    sums = dot(sums, load_weights(static_cast<const int8_t*>(inputs) + k), broadcast_inputs(ones));
  }
  return sum_lanes(sums);
}

// Copies `rows` into `scratch`, which then starts with an InputRow for each. The inputs follow
// `offset` zeros. `Bias` is what was added to each weight. With `halve`, steps that would overflow
// on weights of `Width` bits are split.
template <int Bias, int Width>
void copy_inputs(const Matrix& x, Range rows, std::byte* scratch, int64_t offset, bool halve) {
  const int64_t width = x.cols, padded = padded_inputs(offset + width);
  const int64_t stride = input_stride(offset + width);
  auto* copies = reinterpret_cast<InputRow*>(scratch);
  auto* inputs = reinterpret_cast<DotInput*>(
      scratch + round_up(rows.size() * sizeof(InputRow), kScratchAlignment));
  auto* halves = reinterpret_cast<SecondHalf*>(inputs + rows.size() * stride);
  for (int64_t r = 0; r < rows.size(); ++r, inputs += stride) {
    const int8_t* row = x.row<int8_t>(rows.begin + r);
    std::fill(std::copy_n(row, width, std::fill_n(inputs, offset, 0)), inputs + padded, 0);
    const int32_t sum = Bias ? sum_of_bytes(inputs, padded) : 0;
    SecondHalf* first = halves;
    if (halve) halves = halve_inexact_steps<Width>(inputs, padded, halves);
    copies[r] = {inputs, {first, halves}, -Bias * sum};
  }
}

}  // namespace vbp::VBP_ISA
