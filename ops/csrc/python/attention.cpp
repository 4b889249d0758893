// Bindings of the attention and KV cache ops.
#include <algorithm>

#include "python/module.h"

namespace vbp {

void require_query_starts(std::span<const int32_t> starts, int64_t tokens) {
  require(starts.front() == 0 && starts.back() == tokens && std::ranges::is_sorted(starts),
          "query_starts must rise from 0 to the number of tokens, ", tokens);
}

namespace {

enum class CacheKind { floats, int8, latents };

KvCache kv_cache(Object object, CacheKind kind) {
  static constexpr DTypes kInt8 = {DType::i8};
  const bool int8 = kind == CacheKind::int8, latent = kind == CacheKind::latents;
  const Tensor cache("kv_cache", object, int8 ? kInt8 : kFloats,
                     {kAny, latent ? 1 : kAny, kAny, kAny});
  const auto [blocks, heads, block_size, stored] = cache.sizes;
  const int64_t width = latent ? 2 * stored : stored - int8 * 2 * sizeof(float);
  require(heads > 0 && width > 0 && width % 2 == 0,
          "kv_cache must have shape [blocks, KV heads, block size, 2 * head size",
          int8 ? " + 8]" : "]");
  require(block_size > 0 && block_size % kBlockSizeStep == 0,
          "kv_cache's block size must be a multiple of ", kBlockSizeStep, ", not ", block_size);
  require(cache.dense_from(2), "kv_cache must be contiguous in its last two dimensions");
  const auto address_bits =
      reinterpret_cast<intptr_t>(cache.data) | cache.strides[0] | cache.strides[1];
  require(!int8 || address_bits % sizeof(float) == 0,
          "kv_cache's heads must be aligned to 4 bytes");
  return {cache.data, cache.dtype, blocks,           heads,
          block_size, width / 2,   cache.strides[0], cache.strides[1]};
}

void require_whole_groups(const Matrix& query, const KvCache& cache) {
  const int64_t kv_width = cache.heads * cache.head_size;
  require(query.cols > 0 && query.cols % kv_width == 0, "query's width must be a multiple of ",
          kv_width, " (the cache's KV heads times its head size), not ", query.cols);
}

void set_keys_and_values(RotaryCacheWriteCall& call, Object key, Object value, Object slots,
                         int64_t tokens) {
  const KvCache& cache = call.cache;
  call.key = heads("key", key, tokens, cache.heads, cache.head_size);
  call.value = heads("value", value, call.key.rows.rows, cache.heads, cache.head_size);
  call.slots = vector<const int64_t>("slots", slots, call.key.rows.rows);
}

void submit_write(const RotaryCacheWriteCall& call) {
  submit(call, [=] {
    require_indices("slots", call.slots, -1, call.cache.blocks * call.cache.block_size);
    require_indices("positions", call.positions, 0, call.cos_sin.rows);
  });
}

template <CacheKind Kind>
void cache_write(Object key, Object value, Object cache, Object slots) {
  RotaryCacheWriteCall call{};
  call.cache = kv_cache(cache, Kind);
  set_keys_and_values(call, key, value, slots, kAny);
  submit_write(call);
}

template <CacheKind Kind>
void rotary_cache_write(Object out, Object query, Object key, Object value, Object cache,
                        Object slots, Object positions, Object cos_sin, bool interleaved,
                        Object query_norm, Object key_norm, float norm_eps,
                        bool norm_after_rotary) {
  RotaryCacheWriteCall call{};
  call.cache = kv_cache(cache, Kind);
  call.query = heads("query", query, kAny, kAny, call.cache.head_size);
  require_whole_groups(call.query.rows, call.cache);
  const int64_t tokens = call.query.rows.rows, head_size = call.cache.head_size;
  call.rotated_query = matrix("out", out, kFloats, {tokens, call.query.rows.cols});
  require(key.is_none() == value.is_none(), "key and value must be given together");
  if (!key.is_none()) set_keys_and_values(call, key, value, slots, tokens);

  call.cos_sin = matrix("cos_sin", cos_sin, {DType::f32}, {kAny, kAny});
  require(call.cos_sin.cols > 0 && call.cos_sin.cols % 2 == 0 && call.cos_sin.cols <= head_size,
          "cos_sin's width must be even and from 2 to the head size ", head_size, ", not ",
          call.cos_sin.cols);
  call.positions = vector<const int64_t>("positions", positions, tokens);
  call.interleaved = interleaved;

  call.query_norm = optional_matrix("query_norm", query_norm, kFloats, {head_size});
  call.key_norm = optional_matrix("key_norm", key_norm, kFloats, {head_size});
  call.norm_eps = norm_eps;
  call.norm_after_rotary = norm_after_rotary;
  submit_write(call);
}

void check_sequences(const AttentionCall& call) {
  const auto& starts = call.query_starts;
  require_query_starts(starts, call.query.rows);
  for (size_t i = 0; i < call.seq_lens.size(); ++i) {
    const int64_t length = call.seq_lens[i], queries = starts[i + 1] - starts[i];
    const bool sees_all =
        !call.prefix_lens.empty() && call.prefix_lens[i] >= length && !call.biases;
    require(length >= (sees_all ? 0 : queries), "seq_lens[", i, "] is ", length, ", less than its ",
            queries, " queries");
    const int64_t blocks = ceil_div(length, call.cache.block_size);
    require(blocks <= call.block_table.cols, "seq_lens[", i, "] needs ", blocks,
            " blocks, but block_table has ", call.block_table.cols, " columns");
    require_indices("block_table", std::span(call.block_table.row<int32_t>(i), blocks), 0,
                    call.cache.blocks);
    for (int64_t t = starts[i]; !call.lookaheads.empty() && t < starts[i + 1]; ++t) {
      const int64_t most = t + 1 < starts[i + 1] ? int64_t{call.lookaheads[t + 1]} + 1 : 0;
      require_indices("lookaheads", call.lookaheads.subspan(t, 1), 0, most + 1);
    }
  }
}

AttentionCall attention_call(Object out, Object query, const KvCache& cache, Object block_table,
                             Object query_starts, Object seq_lens, float scale, int64_t window,
                             float soft_cap, Object sinks, int64_t latent_size = 0) {
  AttentionCall call{};
  call.cache = cache;
  call.latent_size = latent_size;
  call.query = matrix("query", query, kFloats, {kAny, kAny});
  require_whole_groups(call.query, call.cache);
  call.seq_lens = vector<const int32_t>("seq_lens", seq_lens, kAny);
  const int64_t sequences = call.seq_lens.size(), heads = call.query.cols / call.cache.head_size;
  call.out = matrix("out", out, kFloats,
                    {call.query.rows, latent_size ? heads * latent_size : call.query.cols});
  call.query_starts = vector<const int32_t>("query_starts", query_starts, sequences + 1);
  call.block_table = matrix("block_table", block_table, {DType::i32}, {sequences, kAny});
  require(window >= 0 && soft_cap >= 0, "window and soft_cap must not be negative; 0 means none");
  call.scale = scale;
  call.window = window;
  call.soft_cap = soft_cap;
  call.sinks = optional_vector<const float>("sinks", sinks, heads);
  return call;
}

void submit_attention(const AttentionCall& call) {
  submit(call, [=] { check_sequences(call); });
}

template <CacheKind Kind>
void paged_attention(Object out, Object query, Object cache, Object block_table,
                     Object query_starts, Object seq_lens, float scale, int64_t window,
                     float soft_cap, Object sinks, Object alibi_slopes, Object prefix_lens) {
  AttentionCall call = attention_call(out, query, kv_cache(cache, Kind), block_table, query_starts,
                                      seq_lens, scale, window, soft_cap, sinks);
  const int64_t sequences = call.seq_lens.size(), heads = call.query.cols / call.cache.head_size;
  call.alibi_slopes = optional_vector<const float>("alibi_slopes", alibi_slopes, heads);
  call.prefix_lens = optional_vector<const int32_t>("prefix_lens", prefix_lens, sequences);
  require(prefix_lens.is_none() || (window == 0 && alibi_slopes.is_none()),
          "prefix_lens must not be given with a window or with alibi_slopes");
  submit_attention(call);
}

void span_attention(Object out, Object query, Object cache, Object block_table, Object query_starts,
                    Object seq_lens, Object lookaheads, float scale, int64_t window, float soft_cap,
                    Object sinks) {
  static constexpr DTypes kAll = {DType::f32, DType::bf16, DType::f16, DType::i8};
  const bool int8 = Tensor("kv_cache", cache, kAll, {kAny, kAny, kAny, kAny}).dtype == DType::i8;
  const CacheKind kind = int8 ? CacheKind::int8 : CacheKind::floats;
  AttentionCall call = attention_call(out, query, kv_cache(cache, kind), block_table, query_starts,
                                      seq_lens, scale, window, soft_cap, sinks);
  call.lookaheads = vector<const int32_t>("lookaheads", lookaheads, call.query.rows);
  submit_attention(call);
}

void relative_attention(Object out, Object query, Object cache, Object block_table,
                        Object query_starts, Object seq_lens, float scale, Object biases) {
  AttentionCall call = attention_call(out, query, kv_cache(cache, CacheKind::floats), block_table,
                                      query_starts, seq_lens, scale, 0, 0, nb::none());
  call.prefix_lens = call.seq_lens;
  call.biases =
      matrix("biases", biases, {DType::f32}, {call.query.cols / call.cache.head_size, kAny});
  require(call.biases.cols % 2 == 1, "biases must have an odd number of columns");
  submit(call, [=] {
    check_sequences(call);
    require_indices("seq_lens", call.seq_lens, 0, call.biases.cols / 2 + 2);
  });
}

void latent_cache_write(Object input, Object object, Object slots) {
  const KvCache cache = kv_cache(object, CacheKind::latents);
  const Matrix x = matrix("x", input, kFloats, {kAny, cache.head_size});
  const LatentWriteCall call{x, cache, vector<const int64_t>("slots", slots, x.rows)};
  submit(call, [=] { require_indices("slots", call.slots, -1, cache.blocks * cache.block_size); });
}

void latent_attention(Object out, Object query, Object object, int64_t latent_size,
                      Object block_table, Object query_starts, Object seq_lens, float scale) {
  const KvCache cache = kv_cache(object, CacheKind::latents);
  require(latent_size > 0 && latent_size <= cache.head_size,
          "latent_size must be from 1 to the cache's width ", cache.head_size);
  submit_attention(attention_call(out, query, cache, block_table, query_starts, seq_lens, scale, 0,
                                  0, nb::none(), latent_size));
}

const Kernel kKernels[] = {{"cache_write", cache_write<CacheKind::floats>},
                           {"rotary_cache_write", rotary_cache_write<CacheKind::floats>},
                           {"paged_attention", paged_attention<CacheKind::floats>},
                           {"int8_cache_write", cache_write<CacheKind::int8>},
                           {"rotary_int8_cache_write", rotary_cache_write<CacheKind::int8>},
                           {"int8_paged_attention", paged_attention<CacheKind::int8>},
                           {"span_attention", span_attention},
                           {"relative_attention", relative_attention},
                           {"latent_cache_write", latent_cache_write},
                           {"latent_attention", latent_attention}};

}  // namespace

}  // namespace vbp
