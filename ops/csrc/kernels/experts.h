// The steps of the experts op: sort the tokens' choices by expert, run the ordinary
// kernels on each chosen expert's rows, and sum each token's results in the order of its choices.
// Each format has a `part` that narrows its calls to one expert, and is included before this file.
#pragma once

#include "formats/floats.h"
#include "kernels/rows.h"

namespace vbp::VBP_ISA {

inline Plan plan(const GroupCall& call, int) { return {1, float_bytes(call.experts)}; }

inline void run(const GroupCall& call, Task task) {
  const Matrix& ids = call.expert_ids;
  const auto for_each_choice = [&](auto f) {
    for (int64_t token = 0; token < ids.rows; ++token) {
      for (int64_t i = 0; i < ids.cols; ++i) {
        // In a graph, the ids are computed after the checks have run, so they are clamped here.
        f(token, i, std::clamp<int64_t>(ids.row<int32_t>(token)[i], 0, call.experts - 1));
      }
    }
  };
  auto* rows = reinterpret_cast<int32_t*>(task.scratch);  // each expert's count, then next row
  std::fill_n(rows, call.experts, 0);
  for_each_choice([&](int64_t, int64_t, int64_t expert) { ++rows[expert]; });

  const Grouping& grouping = call.grouping;
  *grouping.count = 0;
  for (int32_t expert = 0, begin = 0; expert < call.experts; ++expert) {
    const int32_t size = std::exchange(rows[expert], begin);
    if (size > 0) grouping.groups[(*grouping.count)++] = {expert, begin, size};
    begin += size;
  }
  for_each_choice([&](int64_t token, int64_t i, int64_t expert) {
    grouping.token_of_row[rows[expert]] = token;
    grouping.row_of_choice[token * ids.cols + i] = rows[expert]++;
  });
}

inline QuantizeCall part(const PerExpert<QuantizeCall>& call, Group group) {
  return {call.all.x, call.all.out.of(group), call.grouping.token_of_row + group.begin};
}

inline ActivationCall part(const PerExpert<ActivationCall>& call, Group group) {
  return {group.rows(call.all.x), call.all.activation, call.all.out.of(group)};
}

// The experts' tasks are numbered consecutively. Shared memory holds each expert's first number.
template <class Inner>
Plan plan(const PerExpert<Inner>& call, int threads) {
  Plan all{0, 0, *call.grouping.count * int64_t{sizeof(int64_t)}, true};
  for (const Group& group : std::span(call.grouping.groups, *call.grouping.count)) {
    const Plan one = plan(part(call, group), threads);
    all.tasks += one.tasks, all.scratch_bytes = std::max(all.scratch_bytes, one.scratch_bytes);
  }
  return all;
}

template <class Inner>
void prepare(const PerExpert<Inner>& call, int threads, std::byte* shared) {
  auto* starts = reinterpret_cast<int64_t*>(shared);
  for (int64_t i = 0, start = 0; i < *call.grouping.count; ++i) {
    starts[i] = start;
    start += plan(part(call, call.grouping.groups[i]), threads).tasks;
  }
}

template <class Inner>
void run(const PerExpert<Inner>& call, Task task) {
  const auto* starts = reinterpret_cast<const int64_t*>(task.shared);
  const auto group_of = [&](int64_t index) {
    return std::upper_bound(starts, starts + *call.grouping.count, index) - starts - 1;
  };
  const int64_t group = group_of(task.index);
  task.index -= starts[group];
  task.previous = group_of(task.previous) == group ? task.previous - starts[group] : -1;
  run(part(call, call.grouping.groups[group]), task);
}

inline Plan plan(const CombineCall& call, int threads) {
  return {row_tasks(call.out.values, threads), 0};
}

inline void run(const CombineCall& call, Task task) {
  const int64_t top_k = call.expert_weights.cols;
  for_each_row(call.out.values, task, [&](int64_t token) {
    const int32_t* rows = call.grouping.row_of_choice + token * top_k;
    const float* weights = call.expert_weights.row<float>(token);
    for (int64_t col = 0; col < call.rows.cols; col += kLanes) {
      Floats sum{};
      for (int64_t i = 0; i < top_k; ++i) sum += load(call.rows, rows[i], col) * weights[i];
      finish(call.out, token, col, {&sum, 1});
    }
  });
}

}  // namespace vbp::VBP_ISA
