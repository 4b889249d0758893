// The parts of attention that differ for MLA. Its cache has one row for each token, shared by all
// heads, so vectors run across queries instead of keys.
#pragma once

#include "kernels/multiply.h"

namespace vbp::VBP_ISA {

inline Matrix latent_rows(const KvCache& cache, int64_t block) {
  return {cache.data + block * cache.block_stride * size_of(cache.dtype), cache.dtype,
          cache.block_size, cache.head_size, cache.head_size};
}

inline Plan plan(const LatentWriteCall& call, int threads) {
  return {row_tasks(call.x, threads), float_bytes(call.x.cols)};
}

inline void run(const LatentWriteCall& call, Task task) {
  float* row = take_floats(task, call.x.cols);
  const int64_t block_size = call.cache.block_size;
  for_each_row(call.x, task, [&](int64_t token) {
    const int64_t slot = call.slots[token];
    if (slot < 0) return;
    read_floats(call.x, token, 0, call.x.cols, row);
    write_floats(latent_rows(call.cache, slot / block_size), slot % block_size, 0, call.x.cols,
                 row);
  });
}

class LatentScorer {
 public:
  static int64_t bytes(int64_t rows, int64_t width) {
    return (width + kMultiplyTileRows) * float_bytes(rows) + kMultiplyTileRows * float_bytes(width);
  }

  LatentScorer(Strided<float> queries, int64_t rows, int64_t width, Task task)
      : rows_(rows),
        width_(width),
        columns_(take_rows(task, width, rows)),
        products_(take_rows(task, kMultiplyTileRows, rows)),
        keys_(take_rows(task, kMultiplyTileRows, width)) {
    for (int64_t i = 0; i < width; ++i) {
      for (int64_t r = 0; r < columns_.stride; ++r) columns_[i][r] = r < rows ? queries[r][i] : 0;
    }
  }

  void score(const Matrix& keys, Strided<float> scores) const {
    for (int64_t first = 0; first < keys.rows; first += kMultiplyTileRows) {
      const int64_t count = std::min<int64_t>(kMultiplyTileRows, keys.rows - first);
      for (int64_t i = 0; i < count; ++i) read_floats(keys, first + i, 0, width_, keys_[i]);
      multiply<false>(keys_, columns_, products_, count, width_, round_up(rows_, kLanes), 0);
      for (int64_t r = 0; r < rows_; ++r) {
        for (int64_t i = 0; i < count; ++i) scores[r][first + i] = products_[i][r];
      }
    }
  }

 private:
  const int64_t rows_, width_;
  const Strided<float> columns_, products_, keys_;
};

}  // namespace vbp::VBP_ISA
