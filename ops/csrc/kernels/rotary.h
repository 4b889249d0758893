// Per-head norm, rotary embedding and the write into the paged cache.
#pragma once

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

// Writes a head's elements `step` apart. In int8 it first rotates and rounds them, in `bytes`.
template <class T>
VBP_INLINE void store_head(const KvCache& cache, float* head, int8_t* bytes, T* to, int64_t step,
                           float* scale) {
  const int64_t size = cache.head_size;
  if constexpr (std::is_same_v<T, int8_t>) {
    const Matrix rounded{reinterpret_cast<std::byte*>(bytes), DType::i8, 1, size, size};
    quantize_row(head, 0, {rounded, {scale, 1}, {}, cache.rotation()});
    for (int64_t i = 0; i < size; ++i) to[i * step] = bytes[i];
  } else {
    for (int64_t i = 0; i < size; ++i) to[i * step] = T(head[i]);
  }
}

template <class T>
void cache_token(const RotaryCacheWriteCall& call, int64_t token, float* head, int8_t* bytes) {
  const KvCache& cache = call.cache;
  const int64_t size = cache.head_size, block_size = cache.block_size;
  const int64_t block = call.slots[token] / block_size, offset = call.slots[token] % block_size;
  for (int64_t h = 0; h < cache.heads; ++h) {
    float* scale = cache.scales(block, h) + offset;
    read_floats(call.key.of_row(token), h, 0, size, head);
    if (call.cos_sin) embed_position(call, token, call.key_norm, head);
    store_head(cache, head, bytes, cache.keys<T>(block, h) + offset, block_size, scale);

    read_floats(call.value.of_row(token), h, 0, size, head);
    store_head(cache, head, bytes, cache.values<T>(block, h) + offset * size, 1,
               scale + block_size);
  }
}

inline const Matrix& tokens(const RotaryCacheWriteCall& call) {
  return call.query ? call.query.rows : call.key.rows;
}

inline Plan plan(const RotaryCacheWriteCall& call, int threads) {
  return {row_tasks(tokens(call), threads), 2 * float_bytes(call.cache.head_size)};
}

inline void run(const RotaryCacheWriteCall& call, Task task) {
  const int64_t size = call.cache.head_size;
  float* head = take_floats(task, size);
  for_each_row(tokens(call), task, [&](int64_t token) {
    for (int64_t h = 0; h < call.query.count; ++h) {
      read_floats(call.query.of_row(token), h, 0, size, head);
      embed_position(call, token, call.query_norm, head);
      write_floats(call.rotated_query, token, h * size, size, head);
    }
    if (call.key && call.slots[token] >= 0) {
      auto* bytes = reinterpret_cast<int8_t*>(task.scratch);
      with_cache_type(call.cache.dtype,
                      [&]<class T>(T) { cache_token<T>(call, token, head, bytes); });
    }
  });
}

}  // namespace vbp::VBP_ISA
