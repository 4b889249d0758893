// Runs a list of calls on torch's OpenMP threads, with work stealing within each call.
#include <dlfcn.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "runtime/isa.h"

namespace vbp {
namespace {

// Looks up a function in the OpenMP runtime that torch has loaded. We link none of our own, because
// two thread pools that spin on the same cores slow each other badly.
template <class Function>
Function* torch_openmp(const char* name) {
  void* torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  void* symbol = torch ? dlsym(torch, name) : nullptr;
  if (!symbol) {
    throw std::runtime_error(std::string("torch's thread pool has no ") + name +
                             ". Install a torch built with OpenMP, as its Linux wheels are.");
  }
  return reinterpret_cast<Function*>(symbol);
}

// An aligned buffer that only grows, so that calls seldom allocate.
class Buffer {
 public:
  std::byte* at_least(int64_t bytes) {
    const size_t count = bytes / kScratchAlignment + 1;
    if (lines_.size() < count) lines_ = std::vector<Line>(count);
    return lines_.data()->bytes;
  }

 private:
  struct alignas(kScratchAlignment) Line {
    std::byte bytes[kScratchAlignment];
  };
  std::vector<Line> lines_;
};

int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A call that is ready for its tasks to run.
struct Prepared {
  Prepared() = default;
  Prepared(const Isa& isa, const Call& call, int threads, Buffer& buffer, CallTimes* times)
      : isa(&isa),
        call(&call),
        times(times),
        threads(threads),
        plan(isa.plan(call, threads)),
        shared(buffer.at_least(plan.shared_bytes)) {
    isa.prepare(call, threads, shared);
  }

  void run(int64_t index, int64_t previous) const {
    thread_local Buffer scratch;
    const int64_t start = times ? nanoseconds() : 0;
    isa->run(*call,
             {index, threads, scratch.at_least(plan.scratch_bytes), shared, isa->tiles, previous});
    if (times) std::atomic_ref(times->busy) += nanoseconds() - start;
  }

  const Isa* isa;
  const Call* call = nullptr;
  CallTimes* times = nullptr;
  int threads;
  Plan plan;
  std::byte* shared;
};

// Waits are microseconds long, unless a thread has lost its core to another process.
void spin_wait(int attempt) {
  constexpr int kAttemptsBeforeYielding = 2000;
  if (attempt > kAttemptsBeforeYielding) return static_cast<void>(sched_yield());
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// Shares out a call's tasks by work stealing. Each thread runs its own from first to last, and then
// takes the later half of what another has left. A thread that has yet to start keeps all its own.
class TaskQueues {
 public:
  explicit TaskQueues(int threads) : queues_(threads) {}

  template <class F>
  void drain(int32_t thread, int32_t team, const Plan& plan, F run) {
    const int32_t step = plan.in_runs ? 1 : team;
    const auto start = [&](int64_t of) { return int32_t(plan.tasks * of / team); };
    auto& own = queues_[thread].left;
    Tasks tasks =
        plan.in_runs ? Tasks{start(thread), start(thread + 1)} : Tasks{thread, int32_t(plan.tasks)};
    for (; !tasks.empty(); tasks = steal(thread, team, step)) {
      own = {tasks.next + step, tasks.end};
      run(tasks.next);
      for (tasks = own; !tasks.empty(); tasks = own) {
        if (own.compare_exchange_weak(tasks, {tasks.next + step, tasks.end})) run(tasks.next);
      }
    }
  }

 private:
  struct alignas(8) Tasks {
    int32_t next, end;
    bool empty() const { return next >= end; }
  };
  struct alignas(kScratchAlignment) Queue {
    std::atomic<Tasks> left = Tasks{};
  };

  // Takes half of another thread's remaining tasks. Only the threads 1, 2, 4, ... places further on
  // are tried, which keeps stealing cheap in a large team.
  Tasks steal(int32_t thread, int32_t team, int32_t step) {
    for (int32_t distance = 1; distance < team; distance *= 2) {
      auto& other = queues_[(thread + distance) % team].left;
      for (Tasks tasks = other; !tasks.empty();) {
        const int32_t count = (tasks.end - tasks.next + step - 1) / step;
        const int32_t middle = tasks.next + count / 2 * step;
        if (other.compare_exchange_weak(tasks, {tasks.next, middle})) return {middle, tasks.end};
      }
    }
    return {};
  }

  std::vector<Queue> queues_;
};

// A tree of counters that tells which thread finishes a call last. Threads arrive in groups of
// eight, and the last of each group moves up a level.
class Arrivals {
 public:
  explicit Arrivals(int threads) : arrived_(threads) {}

  bool is_last(int64_t place, int64_t count) {
    for (Counter* level = arrived_.data(); count > 1; level += count = groups_of(count)) {
      place /= kGroup;
      if (++level[place].value < std::min(kGroup, count - place * kGroup)) return false;
      level[place].value = 0;
    }
    return true;
  }

 private:
  static constexpr int64_t kGroup = 8;
  static int64_t groups_of(int64_t count) { return (count + kGroup - 1) / kGroup; }

  struct alignas(kScratchAlignment) Counter {
    std::atomic<int64_t> value = 0;
  };
  std::vector<Counter> arrived_;
};

// The calls of one launch. The last thread to finish a call plans the next one, because a plan may
// depend on earlier results.
class Job {
 public:
  Job(const Isa& isa, std::span<const Call> calls, CallTimes* times, int threads, Buffer& shared)
      : isa_(isa),
        waiting_(calls),
        times_(times),
        threads_(threads),
        shared_(shared),
        queues_(threads),
        arrivals_(threads) {
    advance();
  }

  bool finished() const { return opened_.load().tasks == 0; }
  std::exception_ptr error() const { return error_; }

  // OpenMP may give a `team` of fewer threads than were asked for.
  void work(int64_t thread, int64_t team) {
    for (Opened seen{}, now; true; seen = now) {
      for (int attempt = 0; (now = opened_.load()).number == seen.number; ++attempt) {
        spin_wait(attempt);
      }
      if (now.tasks == 0) return;
      if (thread >= now.tasks) continue;  // The call does not wait for it, and may be over already.
      int64_t previous = -1;
      const auto run = [&](int64_t index) { current_.run(index, std::exchange(previous, index)); };
      now.tasks > team ? queues_.drain(thread, team, current_.plan, run) : run(thread);
      if (arrivals_.is_last(thread, std::min<int64_t>(team, now.tasks))) advance();
    }
  }

 private:
  struct alignas(8) Opened {
    int32_t number, tasks;
  };

  // Opens the next call to the team. An exception must not escape a pool thread, so it is stored
  // and ends the job.
  void advance() {
    int32_t tasks = 0;
    try {
      tasks = next_shared_call();
    } catch (...) {
      error_ = std::current_exception();
    }
    opened_ = {opened_.load().number + 1, tasks};
  }

  // Runs calls on this thread until one is worth sharing. Returns its task count, or 0 at the end.
  int64_t next_shared_call() {
    while (end_timing(), !waiting_.empty()) {
      current_ = {isa_, waiting_.front(), threads_, shared_, times_ ? times_++ : nullptr};
      waiting_ = waiting_.subspan(1);
      const int64_t tasks = current_.plan.tasks;
      if (threads_ > 1 && tasks > 1) return tasks;
      for (int64_t index = 0; index < tasks; ++index) current_.run(index, index - 1);
    }
    return 0;
  }

  void end_timing() {
    if (!times_) return;
    const int64_t before = std::exchange(last_end_, nanoseconds());
    if (current_.times) current_.times->elapsed = last_end_ - before;
  }

  const Isa& isa_;
  std::span<const Call> waiting_;
  CallTimes* times_;
  int64_t last_end_ = 0;
  const int threads_;
  Buffer& shared_;
  TaskQueues queues_;
  Arrivals arrivals_;
  Prepared current_;
  std::exception_ptr error_;
  alignas(kScratchAlignment) std::atomic<Opened> opened_ = Opened{};
};

}  // namespace

void launch(const Isa& isa, std::span<const Call> calls, CallTimes* times) {
  static auto* max_threads = torch_openmp<int()>("omp_get_max_threads");
  static auto* thread = torch_openmp<int()>("omp_get_thread_num");
  static auto* team = torch_openmp<int()>("omp_get_num_threads");
  static auto* parallel =
      torch_openmp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");

  thread_local Buffer shared;

  const int threads = max_threads();
  Job job(isa, calls, times, threads, shared);
  // Always the whole pool: OpenMP ends and restarts threads when a team's size changes.
  const auto work = [](void* job) { static_cast<Job*>(job)->work(thread(), team()); };
  if (!job.finished()) parallel(work, &job, threads, 0);
  if (job.error()) std::rethrow_exception(job.error());
}

}  // namespace vbp
