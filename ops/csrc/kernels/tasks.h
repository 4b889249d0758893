// How kernels cut their work into tasks, and carve up a task's scratch memory.
#pragma once

#include "kernels/simd.h"
#include "runtime/isa.h"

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

inline Range own_rows(const Matrix& x, Task task) {
  return piece(x.rows, 1, row_tasks(x, task.threads), task.index);
}

template <class F>
void for_each_row(const Matrix& x, Task task, F f) {
  const Range rows = own_rows(x, task);
  for (int64_t row = rows.begin; row < rows.end; ++row) f(row);
}

// The tasks of a matrix product: blocks of rows that stay in the L2 cache, by ranges of columns.
// They come in rounds, each half the size of the last, so that threads of unequal speed end
// together.
class Grid {
 public:
  Grid(const Matrix& out, int64_t row_bytes, int64_t tile_rows, int64_t tile_cols, int threads)
      : rows_(out.rows), cols_(out.cols), tile_rows_(tile_rows), tile_cols_(tile_cols) {
    constexpr int64_t kBlockBytes = 192 << 10, kLeastTilesToSplit = 4, kMostRounds = 5;
    const int64_t row_tiles = std::max<int64_t>(1, ceil_div(out.rows, tile_rows));
    const int64_t col_tiles = std::max<int64_t>(1, ceil_div(out.cols, tile_cols));
    // Rows are split further only if there are too few columns to go round.
    const int64_t for_threads =
        std::min(ceil_div(threads * kTasksPerThread, col_tiles), row_tiles / kLeastTilesToSplit);
    row_parts_ = std::clamp<int64_t>(
        std::max(ceil_div(out.rows * row_bytes, kBlockBytes), for_threads), 1, row_tiles);

    per_round_ = std::min(ceil_div(threads, row_parts_), col_tiles);
    // With few rows the time goes to reading weights, which is fastest in long runs.
    rounds_ = std::min<int64_t>(threads > 1 && row_tiles > 1 ? kMostRounds : 1,
                                std::bit_width<uint64_t>(col_tiles / per_round_));
  }

  // For many rows on weights that stay in the L2 cache. Each row is then copied only once.
  void split_only_rows(int threads) {
    row_parts_ = std::max<int64_t>(row_parts_, threads * kTasksPerThread);
    per_round_ = rounds_ = 1;
  }

  int64_t count() const { return rows_ && cols_ ? row_parts_ * per_round_ * rounds_ : 0; }
  int64_t most_rows() const {
    return ceil_div(ceil_div(rows_, tile_rows_), row_parts_) * tile_rows_;
  }
  Range rows(Task task) const {
    return piece(rows_, tile_rows_, row_parts_, task.index % row_parts_);
  }
  Range cols(Task task) const {
    return {first_col(task.index / row_parts_), first_col(task.index / row_parts_ + 1)};
  }

 private:
  // In units of the smallest range. The last two rounds are of that size.
  int64_t first_col(int64_t range) const {
    const int64_t round = range / per_round_, units = per_round_ << (rounds_ - 1);
    if (round == rounds_) return cols_;
    const int64_t size = int64_t{1} << std::max<int64_t>(rounds_ - 2 - round, 0);
    const int64_t unit = units - (units >> round) + range % per_round_ * size;
    return piece(cols_, tile_cols_, units, unit).begin;
  }

  int64_t rows_, cols_, tile_rows_, tile_cols_, row_parts_, per_round_, rounds_;
};

// The bytes that `take_floats` uses for `count` floats.
constexpr int64_t float_bytes(int64_t count) {
  return round_up(count * sizeof(float), kScratchAlignment);
}

inline float* take_floats(Task& task, int64_t count) {
  return reinterpret_cast<float*>(std::exchange(task.scratch, task.scratch + float_bytes(count)));
}

}  // namespace vbp::VBP_ISA
