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

template <class T>
class AttentionTile {
  using Products = ProductsOf<T>;
  static constexpr bool kInt8 = std::is_same_v<T, int8_t>;

 public:
  AttentionTile(const AttentionCall& call, const AttentionItem& item, int64_t head, Task task)
      : call_(call),
        item_(item),
        shape_(call),
        kv_head_(head),
        rows_(item.tokens.size() * shape_.group),
        keys_{visible(0).begin, visible(rows_ - 1).end},
        queries_{take_floats(task, rows_ * shape_.padded_head), shape_.padded_head},
        scores_{take_floats(task, shape_.band * kScoresStride), kScoresStride},
        bounds_(reinterpret_cast<Bounds*>(take_floats(task, 2 * rows_))),
        total_(take_result(task, rows_)),
        band_(take_result(task, shape_.band)),
        spare_(task) {}

  void compute(std::byte* partials) {
    prefetch_heads(call_.query, call_.cache.head_size);
    for (int64_t r = 0; r < rows_; ++r) start(r);
    prefetch_heads(call_.out, value_size(call_));
    SpanProducts<T> products(call_, call_.block_table.row<int32_t>(item_.sequence), kv_head_,
                             queries_, rows_, keys_.end, spare_);
    if (item_.parts == 1) {
      for (int64_t span = item_.spans.begin; span < item_.spans.end; ++span) {
        for_each_band(products, span, [&](Range rows, Range keys) {
          attend(products, span, rows, keys, band_);
          merge(rows, band_);
        });
      }
    } else {
      const auto result = [&](int64_t span) {
        const int64_t before = (span - item_.spans.begin) * shape_.result_bytes(rows_);
        Task room{.scratch = partials + kScratchAlignment + before};
        return take_result(room, rows_);
      };
      const Range own = item_.own_spans();
      for (int64_t span = own.begin; span < own.end; ++span) {
        for_each_band(products, span, [&](Range rows, Range keys) {
          attend(products, span, rows, keys, result(span).from(rows.begin));
        });
      }
      // The last part to finish merges the results of all.
      if (++std::atomic_ref(*reinterpret_cast<int64_t*>(partials)) < item_.parts) return;
      for (int64_t span = item_.spans.begin; span < item_.spans.end; ++span) {
        merge({0, rows_}, result(span));
      }
    }
    for (int64_t r = 0; r < rows_; ++r) finish(r);
  }

 private:
  // A partial softmax. For each row: the largest score, and the sums of exp(score - largest) with
  // and without the values.
  struct Result {
    Strided<float> values;
    float *largest, *sum;

    Result from(int64_t row) const { return {values.from(row, 0), largest + row, sum + row}; }
  };

  // The first and the last key that a row sees.
  struct Bounds {
    int32_t first, own;
  };

  Result take_result(Task& task, int64_t rows) const {
    return {{take_floats(task, rows * shape_.padded_head), shape_.padded_head},
            take_floats(task, rows + kLanes),
            take_floats(task, rows + kLanes)};
  }

  // Dividing costs as much as a short row's scores, so it is skipped where it can be.
  int64_t nth_token(int64_t r) const {
    return shape_.group == 1 ? r : int32_t(r) / int32_t(shape_.group);
  }
  int64_t token(int64_t r) const { return item_.tokens.begin + nth_token(r); }
  int64_t head(int64_t r) const { return (kv_head_ - nth_token(r)) * shape_.group + r; }
  int64_t position(int64_t r) const { return item_.first_position + nth_token(r); }
  Range visible(int64_t r) const { return visible_keys(call_, item_.sequence, position(r)); }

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
    write_operands<Products>(queries_[r], size, queries_[r]);
    bounds_[r] = {int32_t(visible(r).begin), int32_t(visible(r).end - 1)};
    std::fill_n(total_.values[r], shape_.padded_head, 0.f);
    // A sink is a key that has no value.
    total_.largest[r] = call_.sinks.empty() ? -kInfinity : call_.sinks[head(r)];
    total_.sum[r] = call_.sinks.empty() ? 0 : 1;
  }

  // Opens a span, and calls f(rows, the keys that they see in it) for each band that sees any.
  template <class F>
  void for_each_band(SpanProducts<T>& products, int64_t span, F f) const {
    const auto seen = [&](Range rows) {
      return Range{std::max<int64_t>(0, bounds_[rows.begin].first - span * kSpan),
                   std::min<int64_t>(kSpan, bounds_[rows.end - 1].own + 1 - span * kSpan)};
    };
    products.open(span * kSpan, seen({0, rows_}));
    for (int64_t first = 0; first < rows_; first += shape_.band) {
      const Range rows{first, std::min(rows_, first + shape_.band)}, keys = seen(rows);
      if (keys.size() > 0) f(rows, keys);
    }
  }

  void attend(const SpanProducts<T>& products, int64_t span, Range rows, Range keys,
              const Result& result) {
    const Range padded = widened(keys, std::max<int64_t>(kBlockSizeStep, Products::kStep));
    products.score(rows, keys, scores_);
    // With two passes, no row stalls waiting for its own largest score.
    for (int64_t r = 0; r < rows.size(); ++r) {
      result.largest[r] = adjust(products, scores_[r], rows.begin + r, span * kSpan, padded);
    }
    for (int64_t r = 0; r < rows.size(); ++r) {
      result.sum[r] = weigh(products, scores_[r], padded, result.largest[r]);
    }
    products.sum_values(scores_, rows.size(), keys, result.values);
  }

  // Scales, caps, biases and masks a row's scores, and returns the largest.
  float adjust(const SpanProducts<T>& products, float* scores, int64_t r, int64_t origin,
               Range keys) const {
    const int32_t first = bounds_[r].first - origin, own = bounds_[r].own - origin;
    const float scale = call_.scale, cap = call_.soft_cap;
    const float slope = call_.alibi_slopes.empty() ? 0 : call_.alibi_slopes[head(r)];
    const auto scaled = [&](int32_t i) VBP_INLINE_LAMBDA {
      return kInt8 ? load(scores + i) * scale * products.key_scales(i) : load(scores + i) * scale;
    };

    Floats largest = splat(-kInfinity);
    const auto keep = [&](int32_t i, Floats score) VBP_INLINE_LAMBDA {
      store(scores + i, score);
      largest = larger(largest, score);
    };
    if (cap == 0 && slope == 0 && !call_.biases && first <= 0 && own >= kSpan - 1) {
      VBP_UNROLL for (int32_t i = 0; i < kSpan; i += kLanes) keep(i, scaled(i));
    } else {
      const int64_t bias_row = call_.biases ? head(r) : 0;
      const int64_t first_bias = call_.biases ? call_.biases.cols / 2 + origin - position(r) : 0;
      for (int32_t i = keys.begin; i < keys.end; i += kLanes) {
        const Ints key = lane_indices() + i;
        Floats score = scaled(i);
        if (cap != 0) score = cap * tanh(score / cap);
        if (slope != 0) score += slope * __builtin_convertvector(key - own, Floats);
        if (call_.biases) score += load(call_.biases, bias_row, first_bias + i);
        keep(i, ((key >= first) & (key <= own)) ? score : splat(-kInfinity));
      }
    }
    // Kept finite, so that a row that sees none of this span gets weights of 0 and not NaN.
    return std::max(max_lane(largest), std::numeric_limits<float>::lowest());
  }

  // Turns a row's scores into weights, as operands, and returns their sum.
  static float weigh(const SpanProducts<T>& products, float* scores, Range keys, float largest) {
    Floats sum{};
    for (int64_t key = keys.begin; key < keys.end; key += Products::kStep) {
      float weights[Products::kStep];
      VBP_UNROLL for (int i = 0; i < Products::kStep; i += kLanes) {
        const Floats score = load(scores + key + i) - largest;
        const Floats weight = Products::kDepth == 1 ? exp(score) : coarse_exp(score);
        // A hidden key's scale may be NaN, and the key may share a lane with one that is seen.
        store(weights + i, !kInt8        ? weight
                           : weight == 0 ? weight
                                         : weight * products.value_scales(key + i));
        sum += weight;
      }
      write_operands<Products>(weights, Products::kStep, scores + size_t(key) / Products::kDepth);
    }
    return sum_lanes(sum);
  }

  void merge(Range rows, const Result& span) {
    for (int64_t first = 0; first < rows.size(); first += kLanes) {
      const Result total = total_.from(rows.begin + first), own = span.from(first);
      const int32_t count = std::min<int64_t>(kLanes, rows.size() - first);
      // The lanes past `count` belong to other rows, so nothing is added to them.
      const Ints inside = lane_indices() < count;
      const Floats so_far = load(total.largest), now = load(own.largest);
      const Floats largest = larger(now, so_far), sum = load(total.sum);
      const Floats old = exp(so_far - largest), added = exp(now - largest);
      store(total.largest, inside ? largest : so_far);
      store(total.sum, inside ? sum * old + load(own.sum) * added : sum);
      for (int32_t r = 0; r < count; ++r) {
        float *to = total.values[r], *from = own.values[r];
        const Floats kept = splat(old[r]), weight = splat(added[r]);
        for (int64_t i = 0; i < value_size(call_); i += kLanes) {
          store(to + i, load(to + i) * kept + load(from + i) * weight);
        }
      }
    }
  }

  void finish(int64_t r) {
    const int64_t size = value_size(call_);
    float* values = total_.values[r];
    const float sum = keys_.size() > 0 ? total_.sum[r] : 1;
    for (int64_t i = 0; i < size; i += kLanes) store(values + i, load(values + i) / sum);
    if (kInt8) rotate(values, size, call_.cache.rotation());
    write_floats(call_.out, token(r), head(r) * size, size, values);
  }

  const AttentionCall& call_;
  const AttentionItem& item_;
  const AttentionShape shape_;
  const int64_t kv_head_, rows_;
  const Range keys_;
  const Strided<float> queries_, scores_;
  Bounds* const bounds_;
  const Result total_, band_;
  const Task spare_;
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
