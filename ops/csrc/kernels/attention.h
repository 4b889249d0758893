// Paged causal attention. A task takes a few tokens of one sequence and all the query heads that
// share one KV head, so it reads each key and value once for all of them.
//
// Keys are taken in spans at fixed positions, each with a softmax of its own, merged in order. A
// token's result therefore does not depend on which other tokens are in the call.
#pragma once

#include "kernels/math.h"
#include "kernels/multiply.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

constexpr int64_t kSpan = 128;

// A row is one query head of one token.
struct AttentionShape {
  int64_t group, tile_tokens, tile_rows, padded_head;

  explicit AttentionShape(const AttentionCall& call)
      : group(call.query.cols / call.cache.head_size / call.cache.heads),
        tile_tokens(std::max<int64_t>(1, 8 * kMultiplyTileRows / group)),
        tile_rows(tile_tokens * group),
        padded_head(round_up(call.cache.head_size, kLanes)) {}

  // Numbers the tiles without a table: a sequence's first follows all that earlier ones can need.
  int64_t first_tile(const AttentionCall& call, int64_t sequence) const {
    return call.query_starts[sequence] / tile_tokens + sequence;
  }
};

template <class T>
class AttentionTile {
 public:
  AttentionTile(const AttentionCall& call, Task task, int64_t sequence, Range tokens, int64_t head)
      : call_(call),
        shape_(call),
        blocks_(call.block_table.row<int32_t>(sequence)),
        tokens_(tokens),
        kv_head_(head),
        rows_(tokens.size() * shape_.group),
        first_position_(call.seq_lens[sequence] - (call.query_starts[sequence + 1] - tokens.begin)),
        queries_(take_rows(task, shape_.padded_head)),
        outputs_(take_rows(task, shape_.padded_head)),
        span_outputs_(take_rows(task, shape_.padded_head)),
        scores_(take_rows(task, kSpan)),
        total_{take_floats(task, rows_), take_floats(task, rows_)},
        span_{take_floats(task, rows_), take_floats(task, rows_)} {}

  static int64_t scratch_bytes(const AttentionShape& shape) {
    return 3 * float_bytes(shape.tile_rows * shape.padded_head) +
           float_bytes(shape.tile_rows * kSpan) + 4 * float_bytes(shape.tile_rows);
  }

  void compute() {
    for (int64_t r = 0; r < rows_; ++r) start(r);
    const Range keys{visible(0).begin, visible(rows_ - 1).end};
    for (int64_t origin = keys.begin / kSpan * kSpan; origin < keys.end; origin += kSpan) {
      const Range span{std::max(origin, keys.begin), std::min(origin + kSpan, keys.end)};
      const Range padded{span.begin / kBlockSizeStep * kBlockSizeStep,
                         round_up(span.end, kBlockSizeStep)};
      score(origin, padded);
      for (int64_t r = 0; r < rows_; ++r) weigh(r, origin, padded);
      sum_values(origin, span);
      for (int64_t r = 0; r < rows_; ++r) merge(r);
    }
    for (int64_t r = 0; r < rows_; ++r) finish(r);
  }

 private:
  // For each row, its largest score and its sum of exp(score - largest).
  struct Softmax {
    float *largest, *sum;
  };

  Strided<float> take_rows(Task& task, int64_t width) const {
    return {take_floats(task, rows_ * width), width};
  }
  int64_t token(int64_t r) const { return tokens_.begin + r / shape_.group; }
  int64_t head(int64_t r) const { return kv_head_ * shape_.group + r % shape_.group; }

  Range visible(int64_t r) const {
    const int64_t end = first_position_ + r / shape_.group + 1;
    return {call_.window ? std::max<int64_t>(0, end - call_.window) : 0, end};
  }

  // Calls f(block, offset in it, first position, count) for each block that holds some of `keys`.
  template <class F>
  void for_each_block(Range keys, F f) const {
    const int64_t block_size = call_.cache.block_size;
    for (int64_t position = keys.begin; position < keys.end;) {
      const int64_t offset = position % block_size;
      const int64_t count = std::min(block_size - offset, keys.end - position);
      f(blocks_[position / block_size], offset, position, count);
      position += count;
    }
  }

  void start(int64_t r) {
    const int64_t size = call_.cache.head_size;
    read_floats(call_.query, token(r), head(r) * size, size, queries_[r]);
    std::fill_n(outputs_[r], shape_.padded_head, 0.f);
    // A sink is a key that has no value.
    total_.largest[r] = call_.sinks.empty() ? -kInfinity : call_.sinks[head(r)];
    total_.sum[r] = call_.sinks.empty() ? 0 : 1;
  }

  void score(int64_t origin, Range keys) {
    const KvCache& cache = call_.cache;
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t position, int64_t count) {
      multiply<false>(queries_,
                      Strided<T>{cache.keys<T>(block, kv_head_) + offset, cache.block_size},
                      scores_.from(0, position - origin), rows_, cache.head_size, count);
    });
  }

  // Turns a row's scores into weights, which are 0 for the keys that it cannot see.
  void weigh(int64_t r, int64_t origin, Range keys) {
    float* scores = scores_[r];
    const int32_t begin = keys.begin - origin, end = keys.end - origin;
    const int32_t first = visible(r).begin - origin, own = visible(r).end - 1 - origin;
    const float scale = call_.scale, cap = call_.soft_cap;
    const float slope = call_.alibi_slopes.empty() ? 0 : call_.alibi_slopes[head(r)];

    Floats largest = splat(-kInfinity);
    for (int32_t i = begin; i < end; i += kLanes) {
      const Ints key = lane_indices() + i;
      Floats score = load(scores + i) * scale;
      if (cap != 0) score = cap * tanh(score / cap);
      if (slope != 0) score += slope * __builtin_convertvector(key - own, Floats);
      if (i < first || i + kLanes > own) {
        score = ((key >= first) & (key <= own)) ? score : splat(-kInfinity);
      }
      store(scores + i, score);
      largest = larger(largest, score);
    }
    // Kept finite, so that a row that sees none of this span gets weights of 0 and not NaN.
    span_.largest[r] = std::max(max_lane(largest), std::numeric_limits<float>::lowest());

    const Floats shift = splat(span_.largest[r]);
    Floats sum{};
    for (int32_t i = begin; i < end; i += kLanes) {
      const Floats weight = exp(load(scores + i) - shift);
      store(scores + i, weight);
      sum += weight;
    }
    span_.sum[r] = sum_lanes(sum);
  }

  // Reads no slot past the sequence's end, which may hold another request's NaN.
  void sum_values(int64_t origin, Range keys) {
    const int64_t size = call_.cache.head_size;
    std::fill_n(span_outputs_[0], rows_ * shape_.padded_head, 0.f);
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t position, int64_t count) {
      multiply<true>(scores_.from(0, position - origin),
                     Strided<T>{call_.cache.values<T>(block, kv_head_) + offset * size, size},
                     span_outputs_, rows_, count, size);
    });
  }

  void merge(int64_t r) {
    const float largest = std::max(total_.largest[r], span_.largest[r]);
    const float old = exp(total_.largest[r] - largest), added = exp(span_.largest[r] - largest);
    total_.largest[r] = largest;
    total_.sum[r] = total_.sum[r] * old + span_.sum[r] * added;
    for (int64_t i = 0; i < shape_.padded_head; i += kLanes) {
      store(outputs_[r] + i, load(outputs_[r] + i) * old + load(span_outputs_[r] + i) * added);
    }
  }

  void finish(int64_t r) {
    const int64_t size = call_.cache.head_size;
    for (int64_t i = 0; i < size; i += kLanes) {
      store(outputs_[r] + i, load(outputs_[r] + i) / total_.sum[r]);
    }
    write_floats(call_.out, token(r), head(r) * size, size, outputs_[r]);
  }

  const AttentionCall& call_;
  const AttentionShape shape_;
  const int32_t* const blocks_;
  const Range tokens_;
  const int64_t kv_head_, rows_, first_position_;
  const Strided<float> queries_, outputs_, span_outputs_, scores_;
  const Softmax total_, span_;
};

inline Plan plan(const AttentionCall& call, int) {
  const AttentionShape shape(call);
  return {shape.first_tile(call, call.seq_lens.size()) * call.cache.heads,
          AttentionTile<float>::scratch_bytes(shape)};
}

inline void run(const AttentionCall& call, Task task) {
  const AttentionShape shape(call);
  const int64_t sequences = call.seq_lens.size();
  // Late tokens see the most keys, so their tiles go first.
  const int64_t tile = shape.first_tile(call, sequences) - 1 - task.index / call.cache.heads;
  int64_t sequence = 0;
  for (int64_t step = std::bit_floor<uint64_t>(sequences); step > 0; step /= 2) {
    if (sequence + step < sequences && shape.first_tile(call, sequence + step) <= tile) {
      sequence += step;
    }
  }
  const int64_t begin =
      call.query_starts[sequence] + (tile - shape.first_tile(call, sequence)) * shape.tile_tokens;
  const int64_t end = std::min<int64_t>(begin + shape.tile_tokens, call.query_starts[sequence + 1]);
  if (begin >= end) return;
  with_float_type(call.cache.dtype, [&]<class T>(T) {
    AttentionTile<T>(call, task, sequence, {begin, end}, task.index % call.cache.heads).compute();
  });
}

}  // namespace vbp::VBP_ISA
