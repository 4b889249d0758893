// Chooses each token's experts, and weighs them.
#pragma once

#include <numeric>

#include "kernels/rows.h"

namespace vbp::VBP_ISA {

// Orders `count` indices so that the `best` highest scores come first. A tie goes to the earlier.
inline void select_best(const float* scores, int32_t* order, int64_t count, int64_t best) {
  for (int32_t* next = order; next < order + best; ++next) {
    int32_t* found = std::max_element(next, order + count,
                                      [&](int32_t a, int32_t b) { return scores[a] < scores[b]; });
    std::rotate(next, found, found + 1);
  }
}

inline int32_t* take_indices(Task& task, int64_t count) {
  return reinterpret_cast<int32_t*>(take_floats(task, count));
}

inline Plan plan(const RouteCall& call, int threads) {
  return {row_tasks(call.scores, threads), 2 * float_bytes(call.scores.cols)};
}

inline void run(const RouteCall& call, Task task) {
  const int64_t experts = call.scores.cols, top_k = call.expert_ids.cols;
  float* scores = take_floats(task, experts);
  int32_t* order = take_indices(task, experts);
  for_each_row(call.scores, task, [&](int64_t token) {
    read_floats(call.scores, token, 0, experts, scores);
    std::iota(order, order + experts, 0);
    select_best(scores, order, experts, top_k);
    std::copy_n(order, top_k, call.expert_ids.row<int32_t>(token));

    const auto weight = [&](int64_t rank) { return exp(scores[order[rank]] - scores[order[0]]); };
    double total = 0;
    for (int64_t i = 0; i < (call.renormalize ? top_k : experts); ++i) total += weight(i);
    for (int64_t i = 0; i < top_k; ++i)
      call.expert_weights.row<float>(token)[i] = weight(i) / total;
  });
}

inline Plan plan(const GroupedRouteCall& call, int threads) {
  return {row_tasks(call.route.scores, threads), 6 * float_bytes(call.route.scores.cols)};
}

inline void to_probabilities(float* scores, int64_t count, bool each_alone) {
  const float largest = *std::max_element(scores, scores + count);
  for (int64_t i = 0; i < count; i += kLanes) {
    store(scores + i, each_alone ? sigmoid(load(scores + i)) : exp(load(scores + i) - largest));
  }
  if (each_alone) return;
  const float total = std::accumulate(scores, scores + count, 0.0);
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / total);
}

inline void run(const GroupedRouteCall& call, Task task) {
  const RouteCall& route = call.route;
  const int64_t experts = route.scores.cols, top_k = route.expert_ids.cols;
  const int64_t size = experts / call.groups, counted = call.bias && size > 1 ? 2 : 1;
  float *scores = take_floats(task, experts), *biased = take_floats(task, experts);
  float *group_scores = take_floats(task, experts), *scales = take_floats(task, experts);
  int32_t *order = take_indices(task, experts), *groups = take_indices(task, experts);
  call.scales ? read_floats(call.scales, 0, 0, experts, scales)
              : void(std::fill_n(scales, experts, 1.f));
  for_each_row(route.scores, task, [&](int64_t token) {
    read_floats(route.scores, token, 0, experts, scores);
    to_probabilities(scores, experts, call.sigmoid);
    std::copy_n(scores, round_up(experts, kLanes), biased);
    if (call.bias) add_row(biased, call.bias, 0);
    for (int32_t g = 0; g < call.groups; ++g) {
      std::iota(order, order + size, g * size);
      select_best(biased, order, size, counted);
      group_scores[g] = biased[order[0]] + (counted > 1 ? biased[order[1]] : 0);
      groups[g] = g;
    }
    select_best(group_scores, groups, call.groups, call.top_groups);
    std::sort(groups, groups + call.top_groups);
    for (int64_t g = 0; g < call.top_groups; ++g) {
      std::iota(order + g * size, order + (g + 1) * size, groups[g] * size);
    }
    select_best(biased, order, call.top_groups * size, top_k);
    std::copy_n(order, top_k, route.expert_ids.row<int32_t>(token));

    float total = route.renormalize ? 1e-20f : 1;
    for (int64_t i = 0; route.renormalize && i < top_k; ++i) total += scores[order[i]];
    for (int64_t i = 0; i < top_k; ++i) {
      route.expert_weights.row<float>(token)[i] = scores[order[i]] / total * scales[order[i]];
    }
  });
}

}  // namespace vbp::VBP_ISA
