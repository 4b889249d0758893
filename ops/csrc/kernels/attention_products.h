// The two products of attention over one span of the cache: queries by keys, and weights by values.
//
// A few rows read the cache as it is stored. For more, the span is first packed into panels. Either
// way, each sum has the same bits.
#pragma once

#include <array>

#include "kernels/latent.h"

namespace vbp::VBP_ISA {

// Keys are taken in spans of this many, at fixed positions.
constexpr int64_t kSpan = 128;

// Few rows need a wide tile of scores to keep the multipliers busy.
constexpr int score_vectors(int rows) {
  return std::min(8u, std::bit_floor<unsigned>(kMultiplySums / rows));
}
// The last tile of a row of scores may run past the span.
constexpr int64_t kScoresStride = kSpan + score_vectors(1) * kLanes + kBlockSizeStep;

inline int64_t value_size(const AttentionCall& call) {
  return call.latent_size ? call.latent_size : call.cache.head_size;
}

// Widens a range to multiples of `step`.
inline Range widened(Range range, int64_t step) {
  return {range.begin / step * step, round_up(range.end, step)};
}

// Keys are numbered from the span's first position. Queries and weights are operands.
template <class T>
class SpanProducts {
  using Products = ProductsOf<T>;
  static constexpr bool kInt8 = std::is_same_v<T, int8_t>;
  static constexpr int64_t kVectors = kSpan / kLanes, kLeastPackedRows = 65;

 public:
  static int64_t bytes(const AttentionCall& call, int64_t rows) {
    const int64_t size = call.cache.head_size;
    return Panels<Products>::bytes(size, call.latent_size ? 0 : kSpan) +
           Panels<Products>::bytes(kSpan, value_size(call)) +
           (call.latent_size ? LatentScorer<T>::bytes(rows, size) : 0);
  }

  // `end` is the end of the keys that any of the queries see.
  SpanProducts(const AttentionCall& call, const int32_t* blocks, int64_t head,
               Strided<float> queries, int64_t rows, int64_t end, Task task)
      : cache_(call.cache),
        blocks_(blocks),
        head_(head),
        end_(end),
        value_size_(value_size(call)),
        packs_(rows >= kLeastPackedRows),
        queries_(queries),
        keys_(task, cache_.head_size, call.latent_size ? 0 : kSpan),
        values_(task, kSpan, value_size_) {
    if (call.latent_size) latent_.emplace(queries, rows, cache_.head_size, task);
  }

  // Moves to the span at `origin`, of which `keys` will be used.
  void open(int64_t origin, Range keys) {
    origin_ = origin;
    if (!latent_) find_keys(keys);
    if (packs_ && !latent_) pack_keys(keys);
    if (packs_) pack_values(keys);
  }

  // Scores at least `keys`. With a latent cache, `rows` must be all of them.
  void score(Range rows, Range keys, Strided<float> scores) const {
    const Strided<float> queries = queries_.from(rows.begin, 0);
    if (latent_) return score_latents(keys, scores);
    if (packs_ && rows.size() >= kMultiplyTileRows) {
      return keys_.multiply(queries, scores, rows.size(), {0, cache_.head_size},
                            {keys.begin / kTileCols * kTileCols, keys.end});
    }
    keys = widened(keys, kBlockSizeStep);
    // Only the last tile prefetches, which leaves the others all their registers.
    int64_t r = 0;
    for (; r + kMultiplyTileRows < rows.size(); r += kMultiplyTileRows) {
      score_stored<kMultiplyTileRows, false>(queries.from(r, 0), keys, scores.from(r, 0));
    }
    with_constant<kMultiplyTileRows>(rows.size() - r, [&](auto count) {
      score_stored<count, true>(queries.from(r, 0), keys, scores.from(r, 0));
    });
  }

  // Sums the weighted values of `keys`. It reads no slot past the sequence's end, which may hold
  // another request's NaN.
  void sum_values(Strided<const float> weights, int64_t rows, Range keys,
                  Strided<float> sums) const {
    if (packs_ && rows >= kMultiplyTileRows) {
      return values_.multiply(weights, sums, rows, from_whole_step(keys), {0, value_size_});
    }
    std::fill_n(sums[0], rows * sums.stride, 0.f);
    for_each_run_of_values(keys, [&](Strided<T> values, Range run, int64_t ahead) {
      multiply<true, Products>(weights.from(0, run.begin / Products::kDepth), values, sums, rows,
                               run.size(), value_size_, ahead);
    });
  }

  // The scales of an int8 cache, for a vector of keys.
  Floats key_scales(int64_t key) const { return load(scales_[size_t(key) / kLanes]); }
  Floats value_scales(int64_t key) const {
    return load(scales_[size_t(key) / kLanes] + cache_.block_size);
  }

 private:
  // Calls f(block, offset in it, its keys) for each block that holds some of `keys`.
  template <class F>
  void for_each_block(Range keys, F f) const {
    for (int64_t key = keys.begin; key < keys.end;) {
      const int64_t position = origin_ + key, offset = position % cache_.block_size;
      const int64_t end = std::min(key + cache_.block_size - offset, keys.end);
      f(blocks_[position / cache_.block_size], offset, Range{key, end});
      key = end;
    }
  }

  // Keys share a lane at fixed positions. One that is taken along has a weight of zero.
  static Range from_whole_step(Range keys) {
    return {keys.begin / Products::kDepth * Products::kDepth, keys.end};
  }

  // Calls f(values, their keys, the distance to the next span's keys) for each block.
  template <class F>
  void for_each_run_of_values(Range keys, F f) const {
    for_each_block(from_whole_step(keys), [&](int64_t block, int64_t offset, Range run) {
      T* values = latent_ ? cache_.keys<T>(block, 0) : cache_.values<T>(block, head_);
      const int64_t next = origin_ + run.begin + kSpan;
      const T* ahead =
          next < end_ ? cache_.keys<T>(blocks_[next / cache_.block_size], head_) : values;
      f(Strided<T>{values + offset * cache_.head_size, cache_.head_size}, run, ahead - values);
    });
  }

  // Finds each vector of keys in the cache. Those outside `keys` repeat the nearest, so that tiles
  // may run over the ends.
  void find_keys(Range keys) {
    keys = widened(keys, kBlockSizeStep);
    for_each_block(keys, [&](int64_t block, int64_t offset, Range run) {
      for (int64_t v = run.begin / kLanes; v < run.end / kLanes; ++v, offset += kLanes) {
        places_[v] = cache_.keys<T>(block, head_) - cache_.keys<T>(0, 0) + offset;
        if (!kInt8) continue;
        scales_[v] = cache_.scales(block, head_) + offset;
        __builtin_prefetch(scales_[v]), __builtin_prefetch(scales_[v] + cache_.block_size);
      }
    });
    for (int64_t v = 0; keys.size() < kSpan && v < kVectors; ++v) {
      const int64_t nearest = std::clamp(v, keys.begin / kLanes, keys.end / kLanes - 1);
      places_[v] = places_[nearest];
      if (kInt8) scales_[v] = scales_[nearest];
    }
  }

  // Reads vectors of keys from `first` on, and prefetches their blocks' values if asked to.
  template <int Vectors, bool Prefetch>
  VBP_INLINE auto stored_keys(int64_t first) const {
    std::array<int64_t, Vectors> own;
    VBP_UNROLL for (int v = 0; v < Vectors; ++v) {
      own[v] = places_[std::min(first / kLanes + v, kVectors - 1)];
    }
    return stored_operands<Products, Prefetch * 2 * kBlockSizeStep>(
        Strided<T>{cache_.keys<T>(0, 0), cache_.block_size}, [own](int v) { return own[v]; },
        cache_.block_size * cache_.head_size);
  }

  template <int Rows, bool Prefetch, int Vectors = score_vectors(Rows)>
  [[gnu::noinline]] void score_stored(Strided<const float> queries, Range keys,
                                      Strided<float> scores) const {
    for (int64_t key = keys.begin; key < keys.end; key += Vectors * kLanes) {
      multiply_tile<Products, Rows, Vectors, false>(queries, stored_keys<Vectors, Prefetch>(key),
                                                    scores.from(0, key), cache_.head_size);
    }
  }

  void score_latents(Range keys, Strided<float> scores) const {
    for_each_block(keys, [&](int64_t block, int64_t offset, Range run) {
      latent_->score(latent_rows(cache_, block).slice(offset, run.size()),
                     scores.from(0, run.begin));
    });
  }

  [[gnu::noinline]] void pack_keys(Range keys) const {
    for (int64_t key = keys.begin / kTileCols * kTileCols; key < keys.end; key += kTileCols) {
      keys_.template fill<kTileVectors>(0, key, cache_.head_size,
                                        stored_keys<kTileVectors, true>(key));
    }
  }

  [[gnu::noinline]] void pack_values(Range keys) const {
    for_each_run_of_values(keys, [&](Strided<T> values, Range run, int64_t ahead) {
      int64_t col = 0;
      const auto fill = [&]<int Vectors>(int64_t count) VBP_INLINE_LAMBDA {
        const auto stored = stored_operands<Products, Vectors * kLanes>(
            values.from(0, col), [](int v) { return v * kLanes; }, ahead, count);
        values_.template fill<Vectors>(run.begin, col, run.size(), stored);
      };
      for (; col + kTileCols <= value_size_; col += kTileCols) {
        fill.template operator()<kTileVectors>(kLanes);
      }
      for (; col < value_size_; col += kLanes) fill.template operator()<1>(value_size_ - col);
    });
  }

  const KvCache& cache_;
  const int32_t* const blocks_;
  const int64_t head_, end_, value_size_;
  const bool packs_;
  const Strided<float> queries_;
  const Panels<Products> keys_, values_;
  std::optional<LatentScorer<T>> latent_;
  int64_t origin_ = 0;
  int64_t places_[kVectors];
  const float* scales_[kVectors];
};

}  // namespace vbp::VBP_ISA
