// Filtering, sampling and scoring of float32 logits, one row at a time. Nothing here sorts.
#pragma once

#include <cmath>

#include "kernels/math.h"
#include "kernels/tasks.h"

namespace vbp::VBP_ISA {

// Sums are taken in float32 over this many values, and in float64 across such runs.
constexpr int64_t kRun = 16 * kLanes;

template <class LogitsCall>
  requires requires(LogitsCall call) { call.logits; }
Plan plan(const LogitsCall& call, int threads) {
  return {row_tasks(call.logits, threads), 2 * float_bytes(round_up(call.logits.cols, kRun))};
}

// One row of logits, padded with minus infinity to whole runs, and a weight for each.
class Distribution {
 public:
  Distribution(const Matrix& logits, int64_t row, Task task)
      : size_(round_up(logits.cols, kRun)),
        logits_(take_floats(task, size_)),
        weights_(take_floats(task, size_)) {
    std::fill(std::copy_n(logits.row<float>(row), logits.cols, logits_), logits_ + size_,
              -kInfinity);
    Floats largest = splat(-kInfinity);
    for (int64_t i = 0; i < size_; i += kLanes) largest = larger(load(logits_ + i), largest);
    largest_ = max_lane(largest);
  }

  float largest() const { return largest_; }

  // The argmax. A tie goes to the first token, and a row of NaN gives 0.
  int64_t most_likely() const {
    return largest_ > -kInfinity ? std::find(logits_, logits_ + size_, largest_) - logits_ : 0;
  }

  void weigh_equally() { std::fill_n(weights_, size_, 1.f); }

  // Weighs each token by its probability, up to a common factor. Returns their sum.
  double weigh_by_probability(float temperature = 1, float floor = -kInfinity) {
    for (int64_t i = 0; i < size_; i += kLanes) {
      const Floats logits = load(logits_ + i);
      store(weights_ + i, logits < floor ? Floats{} : exp((logits - largest_) / temperature));
    }
    double total = 0;
    for (int64_t start = 0; start < size_; start += kRun) total += run_weight(start);
    return total;
  }

  // Returns the highest threshold for which the tokens at or above it weigh at least `target`. It
  // bisects over the floats' bit patterns, mapped to integers in the same order.
  float floor_keeping(double target) const {
    const auto flip = [](int32_t bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; };
    const auto value = [&](int64_t rank) { return std::bit_cast<float>(flip(rank)); };
    int64_t low = flip(std::bit_cast<int32_t>(-kInfinity));
    int64_t high = flip(std::bit_cast<int32_t>(largest_));
    while (low < high) {
      const int64_t middle = low + (high - low + 1) / 2;
      if (weight_from(value(middle)) >= target) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return value(low);
  }

  // The token at which the running sum of the weights passes `target`.
  int64_t token_at(double target) const {
    int64_t start = 0;
    for (; start < size_; start += kRun) {
      const float weight = run_weight(start);
      if (weight > target) break;
      target -= weight;
    }
    // Rounding can leave a little of the target over; the last possible token then takes it.
    int64_t token = -1;
    for (int64_t i = start; i < std::min(start + kRun, size_) && target >= 0; ++i) {
      if (weights_[i] > 0) token = i;
      target -= weights_[i];
    }
    return token >= 0 ? token : most_likely();
  }

 private:
  float run_weight(int64_t start) const {
    Floats sum{};
    for (int64_t i = start; i < start + kRun; i += kLanes) sum += load(weights_ + i);
    return sum_lanes(sum);
  }

  double weight_from(float floor) const {
    double total = 0;
    for (int64_t start = 0; start < size_; start += kRun) {
      Floats sum{};
      for (int64_t i = start; i < start + kRun; i += kLanes) {
        sum += load(logits_ + i) >= floor ? load(weights_ + i) : Floats{};
      }
      total += sum_lanes(sum);
    }
    return total;
  }

  const int64_t size_;
  float *const logits_, *const weights_;
  float largest_;
};

inline void run(const TemperatureCall& call, Task task) {
  for_each_row(call.logits, task, [&](int64_t row) {
    float* logits = call.logits.row<float>(row);
    const float temperature = call.temperatures[row];
    if (temperature == 0 || temperature == 1) return;
    for (int64_t i = 0; i < call.logits.cols; ++i) logits[i] /= temperature;
  });
}

inline void run(const FilterLogitsCall& call, Task task) {
  const int64_t vocabulary = call.logits.cols;
  for_each_row(call.logits, task, [&](int64_t row) {
    const bool by_min_p = !call.min_p.empty() && call.min_p[row] > 0;
    const bool by_k = !call.top_k.empty() && call.top_k[row] > 0 && call.top_k[row] < vocabulary;
    const bool by_p = !call.top_p.empty() && call.top_p[row] < 1;
    if (!(by_min_p || by_k || by_p)) return;
    Distribution distribution(call.logits, row, task);
    float floor = -kInfinity;
    if (by_min_p) floor = distribution.largest() + std::log(std::min(call.min_p[row], 1.f));
    if (by_k) {
      distribution.weigh_equally();
      floor = std::max(floor, distribution.floor_keeping(call.top_k[row]));
    }
    if (by_p) {
      const double total = distribution.weigh_by_probability(1, floor);
      floor = std::max(floor, distribution.floor_keeping(call.top_p[row] * total));
    }
    float* logits = call.logits.row<float>(row);
    for (int64_t i = 0; i < vocabulary; ++i) logits[i] = logits[i] < floor ? -kInfinity : logits[i];
  });
}

inline uint64_t splitmix64(uint64_t state) {
  state += 0x9e3779b97f4a7c15;
  state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
  state = (state ^ state >> 27) * 0x94d049bb133111eb;
  return state ^ state >> 31;
}

inline void run(const SampleCall& call, Task task) {
  for_each_row(call.logits, task, [&](int64_t row) {
    Distribution distribution(call.logits, row, task);
    const float temperature = call.temperatures[row];
    const double total = temperature > 0 ? distribution.weigh_by_probability(temperature) : 0;
    const uint64_t bits = splitmix64(splitmix64(call.seeds[row]) + call.positions[row]);
    call.out[row] = total > 0 ? distribution.token_at((bits >> 11) * 0x1p-53 * total)
                              : distribution.most_likely();
  });
}

inline void run(const LogprobsCall& call, Task task) {
  for_each_row(call.logits, task, [&](int64_t row) {
    Distribution distribution(call.logits, row, task);
    const double normalizer =
        distribution.largest() + std::log(distribution.weigh_by_probability());
    for (int64_t i = 0; i < call.out.cols; ++i) {
      const int64_t token = call.token_ids.row<int64_t>(row)[i];
      call.out.row<float>(row)[i] = call.logits.row<float>(row)[token] - normalizer;
    }
  });
}

inline void run(const RanksCall& call, Task task) {
  for_each_row(call.logits, task, [&](int64_t row) {
    const float* logits = call.logits.row<float>(row);
    const float own = logits[call.token_ids[row]];
    call.out[row] =
        std::count_if(logits, logits + call.logits.cols, [=](float other) { return other >= own; });
  });
}

}  // namespace vbp::VBP_ISA
