// The parts of attention that differ for MLA. Its cache has one row for each token, shared by all
// heads, so vectors run across queries instead of keys.
#pragma once

#include "kernels/panels.h"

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

template <class T>
class LatentScorer {
  using Products = ProductsOf<T>;

 public:
  static int64_t bytes(int64_t rows, int64_t width) {
    return Panels<Products>::bytes(width, rows) +
           kMultiplyTileRows * (float_bytes(rows) + float_bytes(width));
  }

  // The queries are operands already.
  LatentScorer(Strided<float> queries, int64_t rows, int64_t width, Task& task)
      : rows_(rows),
        width_(width),
        queries_(task, width, rows),
        products_(take_rows(task, kMultiplyTileRows, rows)),
        keys_(take_rows(task, kMultiplyTileRows, width)) {
    for (int64_t step = 0; step * Products::kDepth < width; ++step) {
      for (int64_t r = 0; r < round_up(rows, kLanes); ++r) {
        *queries_.at(step, r) = r < rows ? queries[r][step] : 0;
      }
    }
  }

  void score(const Matrix& keys, Strided<float> scores) const {
    for (int64_t first = 0; first < keys.rows; first += kMultiplyTileRows) {
      const int64_t count = std::min<int64_t>(kMultiplyTileRows, keys.rows - first);
      for (int64_t i = 0; i < kMultiplyTileRows; ++i) {
        write_operands<Products>(keys.row<T>(first + std::min(i, count - 1)), width_, keys_[i]);
      }
      queries_.multiply(keys_, products_, kMultiplyTileRows, {0, width_}, {0, rows_});
      for (int64_t r = 0; r < rows_; ++r) {
        for (int64_t i = 0; i < count; ++i) scores[r][first + i] = products_[i][r];
      }
    }
  }

 private:
  const int64_t rows_, width_;
  const Panels<Products> queries_;
  const Strided<float> products_, keys_;
};

}  // namespace vbp::VBP_ISA
