// Per-head norm, rotary embedding and the write into the paged cache.
#pragma once

#include "kernels/multiply.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

// Rotates pair i, which is head[i * Step] and head[i * Step + partner].
template <int Step>
void rotate_pairs(float* head, int64_t partner, const float* __restrict cos_sin, int64_t pairs) {
  for (int64_t i = 0; i < pairs; ++i) {
    const float a = head[i * Step], b = head[i * Step + partner];
    const float cos = cos_sin[i], sin = cos_sin[pairs + i];
    head[i * Step] = a * cos - b * sin;
    head[i * Step + partner] = b * cos + a * sin;
  }
}

inline void embed_position(const RotaryCacheWriteCall& call, int64_t token, const Matrix& norm,
                           float* head) {
  const int64_t size = call.cache.head_size, pairs = call.cos_sin.cols / 2;
  const float* cos_sin = call.cos_sin.row<float>(call.positions[token]);
  if (norm && !call.norm_after_rotary) rms_normalize(head, size, norm, call.norm_eps);
  if (call.interleaved) {
    rotate_pairs<2>(head, 1, cos_sin, pairs);
  } else {
    rotate_pairs<1>(head, pairs, cos_sin, pairs);
  }
  if (norm && call.norm_after_rotary) rms_normalize(head, size, norm, call.norm_eps);
}

// Hadamard-rotates and quantizes a head for the int8 cache. The integers overwrite `head` as
// floats.
inline void round_head(const KvCache& cache, float* head, int8_t* bytes, float* scale) {
  const int64_t size = cache.head_size;
  const Matrix rounded{reinterpret_cast<std::byte*>(bytes), DType::i8, 1, size, size};
  quantize_row(head, 0, {rounded, {scale, 1}, {}, cache.rotation()});
  std::copy_n(bytes, size, head);
}

// Stores the keys of `count` tokens transposed: side by side, with elements `step` apart.
template <class T>
void store_keys(Strided<float> keys, int64_t count, int64_t size, T* to, int64_t step) {
  if (count < kLanes) {
    for (int64_t t = 0; t < count; ++t) {
      for (int64_t i = 0; i < size; ++i) to[i * step + t] = T(keys[t][i]);
    }
    return;
  }
  for (int64_t first = 0; first < size; first += kLanes) {
    Floats square[kLanes];
    VBP_UNROLL for (int t = 0; t < kLanes; ++t) square[t] = load(keys[t] + first);
    transpose(square);
    for (int64_t i = first; i < std::min(size, first + kLanes); ++i) {
      float lanes[kLanes];
      store(lanes, square[i - first]);
      std::transform(lanes, lanes + kLanes, to + i * step, [](float value) { return T(value); });
    }
  }
}

// Caches up to kLanes tokens, whose slots are adjacent in one block.
template <class T>
void cache_tokens(const RotaryCacheWriteCall& call, Range tokens, Range heads, Task task) {
  const KvCache& cache = call.cache;
  const int64_t size = cache.head_size, block_size = cache.block_size;
  const int64_t slot = call.slots[tokens.begin], block = slot / block_size;
  const Strided<float> keys = take_rows(task, kLanes, size);
  float* value = take_floats(task, size);
  auto* bytes = reinterpret_cast<int8_t*>(task.scratch);
  constexpr int kHeadsAhead = 2;
  for (int64_t h = heads.begin; h < heads.end; ++h) {
    // A token's key touches most lines of its block's keys.
    for (int64_t i = 0; h + kHeadsAhead < heads.end && i < size; ++i) {
      prefetch_to_l2<1>(cache.keys<T>(block, h + kHeadsAhead) + i * block_size + slot % block_size);
    }
    for (int64_t t = 0, offset = slot % block_size; t < tokens.size(); ++t, ++offset) {
      const int64_t token = tokens.begin + t;
      if (h + 1 < heads.end) {
        prefetch(call.key.of_row(token), h + 1, 0, size);
        prefetch(call.value.of_row(token), h + 1, 0, size);
      }
      read_floats(call.key.of_row(token), h, 0, size, keys[t]);
      read_floats(call.value.of_row(token), h, 0, size, value);
      if (call.cos_sin) embed_position(call, token, call.key_norm, keys[t]);
      if constexpr (std::is_same_v<T, int8_t>) {
        round_head(cache, keys[t], bytes, cache.scales(block, h) + offset);
        round_head(cache, value, bytes, cache.scales(block, h) + block_size + offset);
      }
      std::transform(value, value + size, cache.values<T>(block, h) + offset * size,
                     [](float each) { return T(each); });
    }
    store_keys(keys, tokens.size(), size, cache.keys<T>(block, h) + slot % block_size, block_size);
  }
}

// The tokens from `first` on that `cache_tokens` can take together.
inline Range adjacent_tokens(const RotaryCacheWriteCall& call, int64_t first, int64_t limit) {
  int64_t end = first + 1;
  while (end < limit && call.slots[end] == call.slots[end - 1] + 1 && call.slots[end] % kLanes)
    ++end;
  return {first, end};
}

inline const Matrix& tokens(const RotaryCacheWriteCall& call) {
  return call.query ? call.query.rows : call.key.rows;
}

// With few tokens there would be too few tasks, so the heads are split into this many parts too.
inline int64_t head_parts(const RotaryCacheWriteCall& call, int threads) {
  constexpr int64_t kElementsPerTask = 512;
  const int64_t most =
      tokens(call).rows * call.cache.heads * call.cache.head_size / kElementsPerTask;
  const int64_t wanted = threads / std::max<int64_t>(1, row_tasks(tokens(call), threads));
  return std::clamp<int64_t>(std::min(most, wanted), 1, call.cache.heads);
}

inline Plan plan(const RotaryCacheWriteCall& call, int threads) {
  return {row_tasks(tokens(call), threads) * head_parts(call, threads),
          (kLanes + 2) * float_bytes(call.cache.head_size)};
}

inline void run(const RotaryCacheWriteCall& call, Task task) {
  const int64_t size = call.cache.head_size;
  const int64_t parts = head_parts(call, task.threads), part = task.index % parts;
  const Range heads = piece(call.cache.heads, 1, parts, part);
  const Range queries = piece(call.query.count, 1, parts, part);
  task.index /= parts;
  const Range own = own_rows(tokens(call), task);
  float* head = reinterpret_cast<float*>(task.scratch);
  for (int64_t token = own.begin; token < own.end; ++token) {
    for (int64_t h = queries.begin; h < queries.end; ++h) {
      read_floats(call.query.of_row(token), h, 0, size, head);
      embed_position(call, token, call.query_norm, head);
      write_floats(call.rotated_query, token, h * size, size, head);
    }
  }
  for (int64_t token = own.begin; call.key && token < own.end;) {
    if (call.slots[token] < 0) {
      ++token;
      continue;
    }
    const Range run = adjacent_tokens(call, token, own.end);
    with_cache_type(call.cache.dtype, [&]<class T>(T) { cache_tokens<T>(call, run, heads, task); });
    token = run.end;
  }
}

}  // namespace vbp::VBP_ISA
