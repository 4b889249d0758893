// How kernels cut their work into tasks, and carve up a task's scratch memory.
#pragma once

#include "isa.h"
#include "kernels/simd.h"

namespace vbp::VBP_ISA {

// Enough tasks for each thread that one which is held up delays the others little.
constexpr int64_t kTasksPerThread = 4;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal pieces of [0, total), cut at multiples of `step`.
inline Range piece(int64_t total, int64_t step, int64_t parts, int64_t index) {
  const int64_t steps = ceil_div(total, step);
  return {steps * index / parts * step, std::min(total, steps * (index + 1) / parts * step)};
}

// For ops on independent rows. Little work stays in one task, which wakes no thread.
inline int64_t row_tasks(const Matrix& x, int threads) {
  constexpr int64_t kElementsPerTask = 4096;
  return std::min({x.rows, x.rows * x.cols / kElementsPerTask + 1, threads * kTasksPerThread});
}

template <class F>
void for_each_row(const Matrix& x, Task task, F f) {
  const Range rows = piece(x.rows, 1, row_tasks(x, task.threads), task.index);
  for (int64_t row = rows.begin; row < rows.end; ++row) f(row);
}

// The tasks of a matrix product: blocks of rows that stay in the L2 cache, by ranges of columns.
class Grid {
 public:
  Grid(const Matrix& out, int64_t row_bytes, int64_t tile_rows, int64_t tile_cols, int threads)
      : out_(out), row_bytes_(row_bytes), tile_rows_(tile_rows), tile_cols_(tile_cols) {
    constexpr int64_t kBlockBytes = 192 << 10;
    const int64_t row_tiles = ceil_div(out.rows, tile_rows);
    row_parts_ = std::clamp<int64_t>(ceil_div(out.rows * row_bytes, kBlockBytes), 1,
                                     std::max<int64_t>(row_tiles, 1));
    // With few rows the time goes to reading weights, which is fastest in long runs.
    const int64_t wanted = threads * (row_tiles > 1 ? kTasksPerThread : 1);
    col_parts_ =
        std::min(round_up(ceil_div(wanted, row_parts_), threads), ceil_div(out.cols, tile_cols));
  }

  Plan plan() const {
    const int64_t most_rows = ceil_div(ceil_div(out_.rows, tile_rows_), row_parts_) * tile_rows_;
    return {out_.rows ? row_parts_ * col_parts_ : 0, most_rows * row_bytes_};
  }
  Range rows(Task task) const {
    return piece(out_.rows, tile_rows_, row_parts_, task.index / col_parts_);
  }
  Range cols(Task task) const {
    return piece(out_.cols, tile_cols_, col_parts_, task.index % col_parts_);
  }

 private:
  const Matrix& out_;
  int64_t row_bytes_, tile_rows_, tile_cols_, row_parts_, col_parts_;
};

// The bytes that `take_floats` uses for `count` floats.
constexpr int64_t float_bytes(int64_t count) {
  return round_up(count * sizeof(float), kScratchAlignment);
}

inline float* take_floats(Task& task, int64_t count) {
  return reinterpret_cast<float*>(std::exchange(task.scratch, task.scratch + float_bytes(count)));
}

}  // namespace vbp::VBP_ISA
