// How a batch's attention is cut into tasks of similar size. An item is a few tokens of one
// sequence, or a part of one token's keys; each KV head of each item is a task.
#pragma once

#include "kernels/attention_products.h"

namespace vbp::VBP_ISA {

// An item has many rows, over which the packing of a span is spread. They go through it in bands,
// whose scores stay in the L1 cache.
constexpr int64_t kItemRows = 32 * kMultiplyTileRows, kBandRows = 4 * kMultiplyTileRows;

// A row is one query head of one token.
struct AttentionShape {
  int64_t group, most_tokens, padded_head, band;

  explicit AttentionShape(const AttentionCall& call)
      : group(call.query.cols / call.cache.head_size / call.cache.heads),
        most_tokens(std::max<int64_t>(1, (call.latent_size ? 64 : kItemRows) / group)),
        padded_head(round_up(call.cache.head_size, kLanes)),
        band(call.latent_size ? most_tokens * group : kBandRows) {}

  // The size of a partial softmax: for each row, a weighted sum of values, a maximum and a sum.
  int64_t result_bytes(int64_t rows) const {
    return float_bytes(rows * padded_head) + 2 * float_bytes(rows + kLanes);
  }
};

struct AttentionItem {
  int64_t sequence;
  Range tokens, spans;
  int64_t first_position;
  int64_t part, parts;
  // If there are several parts, each head has `partials_bytes` for their results: a count of the
  // parts that have ended, then each span's result.
  int64_t partials, partials_bytes;

  Range own_spans() const {
    const Range own = piece(spans.size(), 1, parts, part);
    return {spans.begin + own.begin, spans.begin + own.end};
  }
};

inline Range visible_keys(const AttentionCall& call, int64_t sequence, int64_t position) {
  if (!call.prefix_lens.empty()) {
    const int64_t prefix = std::min(call.prefix_lens[sequence], call.seq_lens[sequence]);
    return {0, std::max(prefix, position + 1)};
  }
  const int64_t token = call.query_starts[sequence + 1] - call.seq_lens[sequence] + position;
  const bool looks_ahead = !call.lookaheads.empty() && token >= call.query_starts[sequence];
  return {call.window ? std::max<int64_t>(0, position + 1 - call.window) : 0,
          position + 1 + (looks_ahead ? call.lookaheads[token] : 0)};
}

// Calls f(item), the largest of a prefill first. Returns the bytes for partial results.
template <class F>
int64_t for_each_item(const AttentionCall& call, int threads, F f) {
  const AttentionShape shape(call);
  const int64_t sequences = call.seq_lens.size();
  const auto queries = [&](int64_t i) { return call.query_starts[i + 1] - call.query_starts[i]; };
  const auto size = [&](int64_t i) {
    return queries(i) * visible_keys(call, i, call.seq_lens[i] - 1).size();
  };
  int64_t total = 0, partials = 0;
  for (int64_t i = 0; i < sequences; ++i) total += size(i) * call.cache.heads;
  const int64_t share = total / (threads * kTasksPerThread) + 1;

  for (int64_t i = sequences - 1; i >= 0; --i) {
    if (queries(i) == 0) continue;
    // Tokens are split before keys are, which would take memory for each of them.
    const int64_t pieces = threads > 1 ? std::max<int64_t>(1, ceil_div(size(i), share)) : 1;
    const int64_t tokens = std::clamp<int64_t>(queries(i) / pieces, 1, shape.most_tokens);
    for (int64_t end = queries(i); end > 0; end -= tokens) {
      const int64_t begin = std::max<int64_t>(0, end - tokens), start = call.query_starts[i];
      const int64_t position = call.seq_lens[i] - queries(i) + begin;
      const Range spans{visible_keys(call, i, position).begin / kSpan,
                        ceil_div(visible_keys(call, i, position + end - begin - 1).end, kSpan)};
      const int64_t parts = std::clamp<int64_t>(spans.size(), 1, ceil_div(pieces, queries(i)));
      const int64_t bytes =
          parts > 1 ? kScratchAlignment + spans.size() * shape.result_bytes(shape.group) : 0;
      for (int64_t part = 0; part < parts; ++part) {
        f(AttentionItem{
            i, {start + begin, start + end}, spans, position, part, parts, partials, bytes});
      }
      partials += bytes * call.cache.heads;
    }
  }
  return partials;
}

// Maps a task to its item and KV head. The items of a long prompt read the same keys, and only one
// head's keys fit the L2 cache.
inline std::pair<int64_t, int64_t> item_and_head(const AttentionCall& call, int64_t items,
                                                 int64_t task) {
  if (call.query.rows >= kSpan * std::ssize(call.seq_lens)) return {task % items, task / items};
  return {task / call.cache.heads, task % call.cache.heads};
}

// The shared memory holds the address of the partial results, the items' count, the items, and
// those results.
struct AttentionTasks {
  std::byte* all_partials;
  int64_t count;

  AttentionItem* items() { return reinterpret_cast<AttentionItem*>(this + 1); }
  static int64_t bytes(int64_t items) {
    return round_up(sizeof(AttentionTasks) + items * sizeof(AttentionItem), kScratchAlignment);
  }
  std::byte* partials(const AttentionItem& item, int64_t head) const {
    return all_partials + item.partials + head * item.partials_bytes;
  }
};

inline Plan plan(const AttentionCall& call, int threads) {
  const AttentionShape shape(call);
  const int64_t rows = shape.most_tokens * shape.group;
  int64_t items = 0;
  const int64_t all_partials = for_each_item(call, threads, [&](const AttentionItem&) { ++items; });
  int64_t products = 0;
  with_cache_type(call.cache.dtype,
                  [&]<class T>(T) { products = SpanProducts<T>::bytes(call, rows); });
  return {items * call.cache.heads,
          float_bytes(rows * shape.padded_head) + float_bytes(shape.band * kScoresStride) +
              float_bytes(2 * rows) + shape.result_bytes(rows) + shape.result_bytes(shape.band) +
              products,
          AttentionTasks::bytes(items) + all_partials};
}

inline void prepare(const AttentionCall& call, int threads, std::byte* shared) {
  auto& tasks = *reinterpret_cast<AttentionTasks*>(shared);
  int64_t count = 0;
  for_each_item(call, threads, [&](const AttentionItem& item) { tasks.items()[count++] = item; });
  tasks.count = count;
  tasks.all_partials = shared + AttentionTasks::bytes(count);
  for (const AttentionItem& item : std::span(tasks.items(), count)) {
    for (int64_t head = 0; item.part == 1 && head < call.cache.heads; ++head) {
      *reinterpret_cast<int64_t*>(tasks.partials(item, head)) = 0;
    }
  }
}

}  // namespace vbp::VBP_ISA
