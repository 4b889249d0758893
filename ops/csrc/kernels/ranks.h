// All-reduce and all-gather over shared memory, in three calls: post a term, wait, and join.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <string>

#include "kernels/rows.h"

namespace vbp::VBP_ISA {

inline Plan plan(const PostTermCall& call, int threads) { return {row_tasks(call.x, threads), 0}; }

inline void run(const PostTermCall& call, Task task) {
  const Exchange& own = call.exchange;
  const int64_t width = call.x.cols;
  float* term = own.term(own.rank, own.turn_of(own.rank) + 1);
  with_float_type(call.x.dtype, [&]<class T>(T) {
    for_each_row(call.x, task, [&](int64_t index) {
      const T* row = call.x.row<T>(index);
      std::transform(row, row + width, term + index * width, [](T value) { return float(value); });
    });
  });
}

inline Plan plan(const AwaitRanksCall&, int) { return {1, 0}; }

// Waits for every rank to post. Ranks are seldom far apart, so it yields before it sleeps. The
// timeout counts sleeps, not wall time, so a server that was suspended as a whole carries on.
inline void run(const AwaitRanksCall& call, Task) {
  using Clock = std::chrono::steady_clock;
  constexpr int kNapMicroseconds = 200;
  const Exchange& own = call.exchange;
  const uint32_t turn = ++std::atomic_ref(own.turn_of(own.rank));
  const auto first_nap = Clock::now() + std::chrono::milliseconds(2);
  double naps = call.timeout_seconds * 1e6 / kNapMicroseconds;
  for (int64_t other = 0; other < own.turns.rows; ++other) {
    while (int32_t(std::atomic_ref(own.turn_of(other)).load() - turn) < 0) {
      if (Clock::now() < first_nap) {
        sched_yield();
      } else if (naps-- > 0) {
        usleep(kNapMicroseconds);
      } else {
        throw std::runtime_error("Rank " + std::to_string(other) +
                                 " has not come to a sum in time. Start the server again.");
      }
    }
  }
}

inline void run(const JoinTermsCall& call, Task task) {
  const Exchange& own = call.exchange;
  const int64_t width = call.width;
  const uint32_t turn = own.turn_of(own.rank);
  produce_rows(call, task, [&](int64_t index, float* __restrict row) {
    for (int64_t other = 0; other < own.turns.rows; ++other) {
      const float* term = own.term(other, turn) + index * width;
      if (other == 0 || call.out.values.cols > width) {
        std::copy_n(term, width, row + other * width);
      } else {
        for (int64_t i = 0; i < width; ++i) row[i] += term[i];
      }
    }
  });
}

}  // namespace vbp::VBP_ISA
