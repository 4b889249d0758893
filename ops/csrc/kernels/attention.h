// Paged attention. A task takes all the query heads that share one KV head, so it reads
// each key and value once for all of them.
//
// Each span of keys has a softmax of its own, and the spans are merged in order. A token's result
// therefore depends neither on the other tokens in the call nor on how its keys were shared out.
#pragma once

#include <atomic>

#include "kernels/attention_tasks.h"
#include "kernels/quantize.h"

namespace vbp::VBP_ISA {

// Computes query-key scores for the vectors of keys at `places`, which may lie in several blocks.
template <int Rows, bool Prefetch, class T, int Vectors = score_vectors(Rows)>
[[gnu::noinline]] void score_rows(Strided<const float> queries, const KvCache& cache,
                                  const int64_t* places, int64_t vectors, Strided<float> scores) {
  for (int64_t first = 0; first < vectors; first += Vectors) {
    int64_t own[Vectors];
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) own[v] = places[std::min(first + v, vectors - 1)];
    multiply_tile<Rows, Vectors, false, Prefetch * 2 * kBlockSizeStep>(
        queries, Strided<T>{cache.keys<T>(0, 0), cache.block_size}, [&](int v) { return own[v]; },
        scores.from(0, first * kLanes), cache.head_size, cache.block_size * cache.head_size);
  }
}

template <class T>
class AttentionTile {
  static constexpr bool kInt8 = std::is_same_v<T, int8_t>;

 public:
  AttentionTile(const AttentionCall& call, const AttentionItem& item, int64_t head, Task task)
      : call_(call),
        item_(item),
        shape_(call),
        blocks_(call.block_table.row<int32_t>(item.sequence)),
        kv_head_(head),
        rows_(item.tokens.size() * shape_.group),
        keys_{visible(0).begin, visible(rows_ - 1).end},
        queries_{take_floats(task, rows_ * shape_.padded_head), shape_.padded_head},
        scores_{take_floats(task, rows_ * kScoresStride), kScoresStride},
        bounds_(reinterpret_cast<Bounds*>(take_floats(task, 2 * rows_))),
        total_(result_at(task.scratch, 0)),
        span_(result_at(task.scratch, 1)),
        value_size_(call.latent_size ? call.latent_size : call.cache.head_size),
        spare_(task.scratch + 2 * shape_.result_bytes(rows_)) {}

  void compute(std::byte* partials) {
    prefetch_heads(call_.query, call_.cache.head_size);
    for (int64_t r = 0; r < rows_; ++r) start(r);
    prefetch_heads(call_.out, value_size_);
    if (call_.latent_size) {
      latent_.emplace(queries_, rows_, call_.cache.head_size, Task{.scratch = spare_});
    }
    if (item_.parts == 1) {
      for (int64_t span = item_.spans.begin; span < item_.spans.end; ++span) {
        attend(span, span_);
        merge(span_);
      }
    } else {
      const auto result = [&](int64_t span) {
        return result_at(partials + kScratchAlignment, span - item_.spans.begin);
      };
      const Range own = item_.own_spans();
      for (int64_t span = own.begin; span < own.end; ++span) attend(span, result(span));
      // The last part to finish merges the results of all.
      if (++std::atomic_ref(*reinterpret_cast<int64_t*>(partials)) < item_.parts) return;
      for (int64_t span = item_.spans.begin; span < item_.spans.end; ++span) merge(result(span));
    }
    for (int64_t r = 0; r < rows_; ++r) finish(r);
  }

 private:
  // A partial softmax. For each row: the largest score, and the sums of exp(score - largest) with
  // and without the values.
  struct Result {
    Strided<float> values;
    float *largest, *sum;
  };

  // The first and the last key that a row sees.
  struct Bounds {
    int32_t first, own;
  };

  Result result_at(std::byte* results, int64_t index) const {
    Task room{.scratch = results + index * shape_.result_bytes(rows_)};
    return {{take_floats(room, rows_ * shape_.padded_head), shape_.padded_head},
            take_floats(room, rows_),
            take_floats(room, rows_)};
  }

  // Dividing costs as much as a short row's scores, so it is skipped where it can be.
  int64_t nth_token(int64_t r) const {
    return shape_.group == 1 ? r : int32_t(r) / int32_t(shape_.group);
  }
  int64_t token(int64_t r) const { return item_.tokens.begin + nth_token(r); }
  int64_t head(int64_t r) const { return (kv_head_ - nth_token(r)) * shape_.group + r; }
  Range visible(int64_t r) const {
    return visible_keys(call_, item_.sequence, item_.first_position + nth_token(r));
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

  // Prefetches this task's heads of each token. Tokens lie far apart, so each would miss the cache.
  void prefetch_heads(const Matrix& m, int64_t head_size) const {
    const int64_t width = shape_.group * head_size;
    for (int64_t t = item_.tokens.begin; t < item_.tokens.end; ++t) {
      prefetch(m, t, kv_head_ * width, width);
    }
  }

  void start(int64_t r) {
    const int64_t size = call_.cache.head_size;
    read_floats(call_.query, token(r), head(r) * size, size, queries_[r]);
    if (kInt8) rotate(queries_[r], size, call_.cache.rotation());
    bounds_[r] = {int32_t(visible(r).begin), int32_t(visible(r).end - 1)};
    std::fill_n(total_.values[r], shape_.padded_head, 0.f);
    // A sink is a key that has no value.
    total_.largest[r] = call_.sinks.empty() ? -kInfinity : call_.sinks[head(r)];
    total_.sum[r] = call_.sinks.empty() ? 0 : 1;
  }

  void attend(int64_t span, const Result& result) {
    const int64_t origin = span * kSpan;
    const Range keys{std::max(origin, keys_.begin), std::min(origin + kSpan, keys_.end)};
    const Range padded{keys.begin / kBlockSizeStep * kBlockSizeStep,
                       round_up(keys.end, kBlockSizeStep)};
    latent_ ? score_latents(origin, keys) : score(origin, padded);
    if (kInt8) copy_scales(origin, padded);
    // With two passes, no row stalls waiting for its own largest score.
    for (int64_t r = 0; r < rows_; ++r) result.largest[r] = adjust(r, origin, padded);
    for (int64_t r = 0; r < rows_; ++r) result.sum[r] = weigh(r, origin, padded, result.largest[r]);
    sum_values(origin, keys, result);
  }

  // Scores `keys`, and prefetches each block's values while it reads that block's keys.
  void score(int64_t origin, Range keys) {
    const KvCache& cache = call_.cache;
    int64_t places[kSpan / kLanes], vectors = 0;
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t, int64_t count) {
      for (int64_t i = offset; i < offset + count; i += kLanes) {
        places[vectors++] = cache.keys<T>(block, kv_head_) - cache.keys<T>(0, 0) + i;
        if (kInt8) __builtin_prefetch(cache.scales(block, kv_head_) + i);
        if (kInt8) __builtin_prefetch(cache.scales(block, kv_head_) + i + cache.block_size);
      }
    });
    const Strided<float> scores = scores_.from(0, keys.begin - origin);
    // A few keys at a time serve all tiles but the last, so that they stay in the L1 cache.
    constexpr int kRows = kMultiplyTileRows, kVectors = score_vectors(kRows);
    const int64_t last = (rows_ - 1) / kRows * kRows;
    for (int64_t v = 0; last && v < vectors; v += kVectors) {
      with_constant<kVectors>(vectors - v, [&](auto count) {
        for (int64_t r = 0; r < last; r += kRows) {
          score_rows<kRows, false, T, count>(queries_.from(r, 0), cache, places + v, count,
                                             scores.from(r, v * kLanes));
        }
      });
    }
    with_constant<kRows>(rows_ - last, [&](auto rows) {
      score_rows<rows, true, T>(queries_.from(last, 0), cache, places, vectors,
                                scores.from(last, 0));
    });
  }

  void score_latents(int64_t origin, Range keys) {
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t position, int64_t count) {
      latent_->score(latent_rows(call_.cache, block).slice(offset, count),
                     scores_.from(0, position - origin));
    });
  }

  void copy_scales(int64_t origin, Range keys) {
    const KvCache& cache = call_.cache;
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t position, int64_t count) {
      const float* scales = cache.scales(block, kv_head_) + offset;
      for (int64_t i = 0; i < count; i += kLanes) {
        store(key_scales_ + position - origin + i, load(scales + i));
        store(value_scales_ + position - origin + i, load(scales + cache.block_size + i));
      }
    });
  }

  // Scales, caps and masks a row's scores, and returns the largest.
  float adjust(int64_t r, int64_t origin, Range keys) {
    float* scores = scores_[r];
    const int32_t begin = keys.begin - origin, end = keys.end - origin;
    const int32_t first = bounds_[r].first - origin, own = bounds_[r].own - origin;
    const float scale = call_.scale, cap = call_.soft_cap;
    const float slope = call_.alibi_slopes.empty() ? 0 : call_.alibi_slopes[head(r)];
    const auto scaled = [&](int32_t i) VBP_INLINE_LAMBDA {
      return kInt8 ? load(scores + i) * scale * load(key_scales_ + i) : load(scores + i) * scale;
    };

    Floats largest = splat(-kInfinity);
    const auto keep = [&](int32_t i, Floats score) VBP_INLINE_LAMBDA {
      store(scores + i, score);
      largest = larger(largest, score);
    };
    if (cap == 0 && slope == 0 && first <= 0 && own >= kSpan - 1) {
      VBP_UNROLL for (int32_t i = 0; i < kSpan; i += kLanes) keep(i, scaled(i));
    } else {
      for (int32_t i = begin; i < end; i += kLanes) {
        const Ints key = lane_indices() + i;
        Floats score = scaled(i);
        if (cap != 0) score = cap * tanh(score / cap);
        if (slope != 0) score += slope * __builtin_convertvector(key - own, Floats);
        keep(i, ((key >= first) & (key <= own)) ? score : splat(-kInfinity));
      }
    }
    // Kept finite, so that a row that sees none of this span gets weights of 0 and not NaN.
    return std::max(max_lane(largest), std::numeric_limits<float>::lowest());
  }

  // Turns a row's scores into weights, and returns their sum.
  float weigh(int64_t r, int64_t origin, Range keys, float largest) {
    float* scores = scores_[r];
    Floats sum{};
    for (int64_t i = keys.begin - origin; i < keys.end - origin; i += kLanes) {
      const Floats weight = exp(load(scores + i) - largest);
      store(scores + i, kInt8 ? weight * load(value_scales_ + i) : weight);
      sum += weight;
    }
    return sum_lanes(sum);
  }

  // Sums the weighted values, and prefetches the next span's keys. It reads no slot past the
  // sequence's end, which may hold another request's NaN.
  void sum_values(int64_t origin, Range keys, const Result& result) {
    const KvCache& cache = call_.cache;
    std::fill_n(result.values[0], rows_ * shape_.padded_head, 0.f);
    for_each_block(keys, [&](int64_t block, int64_t offset, int64_t position, int64_t count) {
      T* values = latent_ ? cache.keys<T>(block, 0) : cache.values<T>(block, kv_head_);
      const int64_t next = position + kSpan;
      const int64_t ahead =
          next < keys_.end ? cache.keys<T>(blocks_[next / cache.block_size], kv_head_) - values : 0;
      multiply<true>(scores_.from(0, position - origin),
                     Strided<T>{values + offset * cache.head_size, cache.head_size}, result.values,
                     rows_, count, value_size_, ahead);
    });
  }

  void merge(const Result& span) {
    for (int64_t first = 0; first < rows_; first += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, rows_ - first);
      const Floats so_far = load(total_.largest + first, count),
                   now = load(span.largest + first, count);
      const Floats largest = larger(now, so_far);
      const Floats old = exp(so_far - largest), added = exp(now - largest);
      store(total_.largest + first, largest);
      store(total_.sum + first,
            load(total_.sum + first, count) * old + load(span.sum + first, count) * added);
      for (int64_t lane = 0; lane < count; ++lane) {
        float* total = total_.values[first + lane];
        const float* values = span.values[first + lane];
        for (int64_t i = 0; i < shape_.padded_head; i += kLanes) {
          store(total + i, load(total + i) * old[lane] + load(values + i) * added[lane]);
        }
      }
    }
  }

  void finish(int64_t r) {
    const int64_t size = value_size_;
    float* values = total_.values[r];
    const float sum = keys_.size() > 0 ? total_.sum[r] : 1;
    for (int64_t i = 0; i < size; i += kLanes) store(values + i, load(values + i) / sum);
    if (kInt8) rotate(values, size, call_.cache.rotation());
    write_floats(call_.out, token(r), head(r) * size, size, values);
  }

  const AttentionCall& call_;
  const AttentionItem& item_;
  const AttentionShape shape_;
  const int32_t* const blocks_;
  const int64_t kv_head_, rows_;
  const Range keys_;
  const Strided<float> queries_, scores_;
  Bounds* const bounds_;
  const Result total_, span_;
  const int64_t value_size_;
  std::byte* const spare_;
  std::optional<LatentScorer> latent_;
  float key_scales_[kSpan], value_scales_[kSpan];
};

inline void run(const AttentionCall& call, Task task) {
  auto& tasks = *reinterpret_cast<AttentionTasks*>(task.shared);
  const auto [index, kv_head] = item_and_head(call, tasks.count, task.index);
  const AttentionItem& item = tasks.items()[index];
  const int64_t head = kv_head;  // Clang 14 cannot capture a structured binding.
  with_cache_type(call.cache.dtype, [&]<class T>(T) {
    AttentionTile<T>(call, item, head, task).compute(tasks.partials(item, head));
  });
}

}  // namespace vbp::VBP_ISA
