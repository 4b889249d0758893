// Prints the share of 64 threads' time that a call keeps busy, on a model of the work stealing.
// Usage: int8|float TOKENS OUTPUTS INPUTS, or attention (LENGTH QUERIES)...
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <numeric>
#include <string>

#include "kernels.cpp"

using namespace vbp;
using namespace vbp::VBP_ISA;

constexpr int kThreads = 64;

double busy_share(const Plan& plan, auto cost) {
  std::vector<std::deque<int64_t>> queues(kThreads);
  for (int64_t task = 0; task < plan.tasks; ++task) {
    const int64_t run = ((task + 1) * kThreads - 1) / plan.tasks;
    queues[plan.in_runs ? run : task % kThreads].push_back(task);
  }
  std::vector<int64_t> ends(kThreads);
  std::vector<int> working(kThreads);
  std::iota(working.begin(), working.end(), 0);
  while (!working.empty()) {
    // Of the threads that are free first, one with tasks of its own goes before a thief.
    const int thread = std::ranges::min(working, {}, [&](int each) {
      return std::pair(ends[each], queues[each].empty());
    });
    auto& own = queues[thread];
    for (int distance = 1; own.empty() && distance < kThreads; distance *= 2) {
      auto& other = queues[(thread + distance) % kThreads];
      own.assign(other.begin() + other.size() / 2, other.end());
      other.resize(other.size() / 2);
    }
    if (own.empty()) {
      std::erase(working, thread);
    } else {
      ends[thread] += cost(own.front());
      own.pop_front();
    }
  }
  return std::accumulate(ends.begin(), ends.end(), 0.0) / kThreads / std::ranges::max(ends);
}

template <class Linear>
double of_linear(int64_t tokens, int64_t outputs, int64_t inputs) {
  Linear call{};
  call.x = {nullptr, DType::f32, tokens, inputs, inputs};
  call.out.values = {nullptr, DType::f32, tokens, outputs, outputs};
  const Grid tasks = grid(call, kThreads);
  return busy_share(tasks.plan(0), [&](int64_t index) {
    return tasks.rows({index}).size() * tasks.cols({index}).size();
  });
}

double of_attention(const std::vector<int32_t>& pairs) {
  std::vector<int32_t> lengths, starts{0};
  for (size_t i = 0; i < pairs.size(); i += 2) {
    lengths.push_back(pairs[i]);
    starts.push_back(starts.back() + pairs[i + 1]);
  }
  AttentionCall call{};
  call.query.rows = starts.back();
  call.query.cols = 15 * 16;
  call.cache.heads = 5;
  call.cache.head_size = 16;
  call.seq_lens = lengths;
  call.query_starts = starts;
  std::vector<int64_t> costs;
  for_each_item(call, kThreads, [&](const AttentionItem& item) {
    costs.push_back(item.tokens.size() * item.own_spans().size());
  });
  return busy_share(plan(call, kThreads), [&](int64_t index) {
    return costs.at(item_and_head(call, costs.size(), index).first);
  });
}

int main(int count, char** arguments) {
  const std::string kind = arguments[1];
  std::vector<int32_t> sizes;
  for (int i = 2; i < count; ++i) sizes.push_back(std::atoi(arguments[i]));
  std::printf("%f\n", kind == "attention" ? of_attention(sizes)
                      : kind == "int8"    ? of_linear<Int8LinearCall>(sizes[0], sizes[1], sizes[2])
                                          : of_linear<LinearCall>(sizes[0], sizes[1], sizes[2]));
}
