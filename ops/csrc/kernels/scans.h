// The gated delta rule and Mamba2's scan. A task takes one value head of one sequence.
//
// Tokens are taken one by one, so that no result depends on where a prefill was cut. The state's
// columns are independent: a strip of them stays in the L1 cache for many tokens, and a single pass
// over it both writes one token and reads for the next.
#pragma once

#include "kernels/recurrent.h"

namespace vbp::VBP_ISA {

constexpr int kStripVectors = kLanes == 16 ? 4 : 2, kStripWidth = kStripVectors * kLanes;
constexpr int64_t kScanTokens = 32, kStateRowsAhead = 16;

inline Plan plan(const ScanCall& call, int) {
  const int64_t per_token =
      2 * float_bytes(call.key.size) + float_bytes(round_up(call.value_size(), kStripWidth));
  return {std::ssize(call.sequences.slots) * std::ssize(call.decay_rates),
          float_bytes(call.key.size * kStripWidth) + kScanTokens * per_token};
}

// With `Delta`, a token writes only how its value differs from what the state recalls.
template <bool Delta>
class HeadScan {
 public:
  HeadScan(const ScanCall& call, int64_t head, Task task)
      : call_(call),
        head_(head),
        key_head_(head / call.time_steps.size),
        member_(head % call.time_steps.size),
        depth_(call.key.size),
        size_(call.value_size()),
        strip_{take_floats(task, depth_ * kStripWidth), kStripWidth},
        queries_(take_rows(task, kScanTokens, depth_)),
        keys_(take_rows(task, kScanTokens, depth_)),
        values_(take_rows(task, kScanTokens, round_up(size_, kStripWidth))) {}

  void compute(const Strip& sequence) {
    float* state = call_.state + sequence.slot * call_.slot_stride + head_ * depth_ * size_;
    if (sequence.fresh) std::fill_n(state, depth_ * size_, 0.f);
    for (int64_t first = sequence.tokens.begin; first < sequence.tokens.end; first += kScanTokens) {
      const int64_t count = std::min(kScanTokens, sequence.tokens.end - first);
      for (int64_t t = 0; t < count; ++t) read_token(first + t, t);
      for (int64_t col = 0; col < size_; col += kStripWidth) {
        const int64_t width = std::min<int64_t>(kStripWidth, size_ - col);
        const Strided<float> own{state + col, size_};
        if (width == kStripWidth) {
          scan_strip(own, col, count);
        } else {
          std::fill_n(strip_.data, depth_ * kStripWidth, 0.f);
          copy(own, strip_, width);
          scan_strip(strip_, col, count);
          copy(strip_, own, width);
        }
      }
      for (int64_t t = 0; t < count; ++t) {
        write_floats(call_.out, first + t, head_ * size_, size_, values_[t]);
      }
    }
  }

 private:
  struct Token {
    float decay, share, overlap;
  };

  struct Sums {
    Floats by_key[kStripVectors], by_query[kStripVectors];
  };

  void copy(Strided<float> from, Strided<float> to, int64_t width) const {
    for (int64_t k = 0; k < depth_; ++k) std::copy_n(from[k], width, to[k]);
  }

  float dot(const float* a, const float* b) const {
    Floats sum{};
    for (int64_t i = 0; i < depth_; i += kLanes) sum = multiply_add(load(a + i), load(b + i), sum);
    return sum_lanes(sum);
  }

  void to_length(float* x, float length) const {
    const float factor = length / __builtin_sqrtf(dot(x, x) + 1e-6f);
    for (int64_t i = 0; i < depth_; i += kLanes) store(x + i, load(x + i) * factor);
  }

  float own(const Heads& all, int64_t token) const {
    return with_float_type(all.rows.dtype, [&]<class T>(T) {
      return float(all.of_row(token).template row<T>(key_head_)[member_]);
    });
  }

  void read_token(int64_t token, int64_t t) {
    read_floats(call_.query.of_row(token), key_head_, 0, depth_, queries_[t]);
    read_floats(call_.key.of_row(token), key_head_, 0, depth_, keys_[t]);
    std::fill(values_[t] + size_, values_[t + 1], 0.f);
    read_floats(call_.value.of_row(token), key_head_, member_ * size_, size_, values_[t]);
    const float raw = own(call_.time_steps, token) + call_.step_bias[head_];
    const float step = raw > 20 ? raw : __builtin_log1pf(exp(raw));
    float share = step;
    if constexpr (Delta) {
      to_length(queries_[t], 1 / __builtin_sqrtf(depth_));
      to_length(keys_[t], 1);
      share = call_.most_written / (1 + exp(-own(call_.write_gates, token)));
    }
    tokens_[t] = {exp(-call_.decay_rates[head_] * step), share, dot(queries_[t], keys_[t])};
  }

  // One pass over the state: writes token t - 1, whose values are `written`, and reads for token t.
  template <bool Writes, bool Reads>
  VBP_INLINE Sums pass(int64_t t, const Floats* written, Strided<float> from,
                       Strided<float> to) const {
    Sums sums{};
    const Floats decay = splat(Writes ? tokens_[t - 1].decay : 1);
    const float *last_key = keys_[t - Writes], *key = keys_[t], *query = queries_[t];
    for (int64_t k = 0, depth = depth_; k < depth; ++k) {
      // The first pass is the one that reads from memory.
      if (!Writes) prefetch_to_l2<kStripWidth * sizeof(float)>(from[k + kStateRowsAhead]);
      const Floats old_key = splat(last_key[k]);
      const Floats new_key = splat(Reads ? key[k] : 0), new_query = splat(Reads ? query[k] : 0);
      VBP_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        Floats kept = load(from[k] + v * kLanes);
        if (Writes)
          store(to[k] + v * kLanes, kept = multiply_add(old_key, written[v], kept * decay));
        if (Reads && Delta) sums.by_key[v] = multiply_add(new_key, kept, sums.by_key[v]);
        if (Reads) sums.by_query[v] = multiply_add(new_query, kept, sums.by_query[v]);
      }
    }
    return sums;
  }

  // Each token's results replace its values. Between the first and the last, the state lies in
  // `strip_`, whose rows are close together.
  void scan_strip(Strided<float> state, int64_t col, int64_t count) {
    Floats written[kStripVectors] = {};
    for (int64_t t = 0; t < count; ++t) {
      const Sums sums = t ? pass<true, true>(t, written, t == 1 ? state : strip_, strip_)
                          : pass<false, true>(t, written, state, {});
      const auto [decay, share, overlap] = tokens_[t];
      VBP_UNROLL for (int v = 0; v < kStripVectors; ++v) {
        float* place = values_[t] + col + v * kLanes;
        const Floats value = load(place);
        written[v] = share * (Delta ? value - decay * sums.by_key[v] : value);
        const Floats result = decay * sums.by_query[v] + overlap * written[v];
        store(place, Delta ? result : result + call_.skip[head_] * value);
      }
    }
    pass<true, false>(count, written, count == 1 ? state : strip_, state);
  }

  const ScanCall& call_;
  const int64_t head_, key_head_, member_, depth_, size_;
  const Strided<float> strip_, queries_, keys_, values_;
  Token tokens_[kScanTokens];
};

inline void run(const ScanCall& call, Task task) {
  const int64_t heads = call.decay_rates.size();
  const Strip sequence(call.sequences, task.index / heads);
  if (sequence.tokens.size() == 0) return;
  call.write_gates ? HeadScan<true>(call, task.index % heads, task).compute(sequence)
                   : HeadScan<false>(call, task.index % heads, task).compute(sequence);
}

}  // namespace vbp::VBP_ISA
