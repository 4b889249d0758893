// How kernels cut their work into tasks, and carve up a task's scratch memory.
#pragma once

#include "kernels/simd.h"
#include "runtime/isa.h"

namespace vbp::VBP_ISA {

// With several tasks for each thread, a stalled thread delays the others little.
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

// The number of tasks for a row-wise op. A small call stays in one task, which wakes no thread.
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

// The first columns of `count` tiles whose weights are read together, `spread` apart from `col` on.
struct Streams {
  int64_t col, spread, count;

  int64_t operator[](int64_t index) const { return col + index * spread; }
};

// Splits a matrix product into tasks: blocks of rows that fit the L2 cache, by ranges of columns.
// Each thread of a block gets a share of the columns. A share is cut into consecutive tasks, so its
// weights are read in one long run, unless a faster thread steals the end of it.
class Grid {
 public:
  Grid(const Matrix& out, int64_t row_bytes, int64_t tile_rows, int64_t tile_cols, int threads)
      : rows_(out.rows), cols_(out.cols), tile_rows_(tile_rows), tile_cols_(tile_cols) {
    constexpr int64_t kBlockBytes = 192 << 10, kLeastTiles = 4, kMostCuts = 16;
    const int64_t row_tiles = std::max<int64_t>(1, ceil_div(out.rows, tile_rows));
    const int64_t col_tiles = std::max<int64_t>(1, ceil_div(out.cols, tile_cols));
    // Rows are split further only if there are too few columns to go round.
    const int64_t for_threads =
        std::min(ceil_div(threads * kTasksPerThread, col_tiles), row_tiles / kLeastTiles);
    blocks_ = std::clamp<int64_t>(
        std::max(ceil_div(out.rows * row_bytes, kBlockBytes), for_threads), 1, row_tiles);
    shares_ = std::min(ceil_div(threads, blocks_), col_tiles);
    const int64_t cuts = col_tiles / (shares_ * ceil_div(kLeastTiles, row_tiles));
    cuts_ = threads > 1 ? std::clamp<int64_t>(cuts, 1, kMostCuts) : 1;
  }

  // Splits by rows alone, so each row is copied only once. Suits many rows on weights that fit L2.
  void split_only_rows(int threads) {
    blocks_ = std::max<int64_t>(blocks_, threads * kTasksPerThread);
    shares_ = cuts_ = 1;
  }

  Plan plan(int64_t scratch_bytes) const {
    return {rows_ && cols_ ? blocks_ * per_block() : 0, scratch_bytes, 0, true};
  }
  int64_t most_rows() const { return ceil_div(ceil_div(rows_, tile_rows_), blocks_) * tile_rows_; }

  Range rows(Task task) const {
    return piece(rows_, tile_rows_, blocks_, task.index / per_block());
  }
  // Whether the scratch still holds these rows, as copied by this thread's previous task.
  bool inherits_rows(Task task) const {
    return task.previous >= 0 && task.previous / per_block() == task.index / per_block();
  }
  Range cols(Task task) const {
    return piece(cols_, tile_cols_, per_block(), task.index % per_block());
  }

  // Walks a task's columns as `count` parallel streams of tiles, each `width` wide, and calls
  // f(Streams) at each step. Consecutive tasks of a share continue the same streams.
  template <class F>
  void for_each_step(Task task, int64_t width, int64_t count, F f) const {
    const Range share = piece(cols_, tile_cols_, shares_, task.index / cuts_ % shares_);
    const int64_t spread = share.size() / (count * width) * width, cut = task.index % cuts_;
    const Range own = piece(spread, width, cuts_, cut);
    for (int64_t col = own.begin; col < own.end; col += width) {
      f(Streams{share.begin + col, spread, count});
    }
    // The share's last task also takes the columns that are left over.
    if (const int64_t col = share.begin + count * spread; cut == cuts_ - 1 && col < share.end) {
      f(Streams{col, width, ceil_div(share.end - col, width)});
    }
  }

 private:
  int64_t per_block() const { return shares_ * cuts_; }

  int64_t rows_, cols_, tile_rows_, tile_cols_, blocks_, shares_, cuts_;
};

// The bytes that `take_floats` uses for `count` floats.
constexpr int64_t float_bytes(int64_t count) {
  return round_up(count * sizeof(float), kScratchAlignment);
}

inline float* take_floats(Task& task, int64_t count) {
  return reinterpret_cast<float*>(std::exchange(task.scratch, task.scratch + float_bytes(count)));
}

}  // namespace vbp::VBP_ISA
