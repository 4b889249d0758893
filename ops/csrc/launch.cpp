#include "launch.h"

#include <dlfcn.h>
#include <sched.h>

#include <atomic>
#include <limits>
#include <stdexcept>
#include <string>

namespace vbp {
namespace {

// Two pools spinning on the same cores ruin both, so we link no OpenMP runtime and call the very
// one that torch has loaded.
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

struct alignas(kScratchAlignment) CacheLine {
  std::byte bytes[kScratchAlignment];
};

void run_task(const Isa& isa, const Call& call, const Plan& plan, int64_t index, int threads) {
  thread_local std::vector<CacheLine> scratch;
  const int64_t lines = plan.scratch_bytes / kScratchAlignment + 1;
  if (std::ssize(scratch) < lines) scratch.resize(lines);
  isa.run(call, {index, threads, reinterpret_cast<std::byte*>(scratch.data())});
}

// Waits are microseconds long, unless a thread has lost its core to another process.
void wait_a_moment(int attempt) {
  constexpr int kAttemptsBeforeYielding = 2000;
  if (attempt > kAttemptsBeforeYielding) return static_cast<void>(sched_yield());
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

// The tasks of all the calls are numbered in one series, and threads draw those numbers. Whoever
// ends a call's last task plans the next call, whose tasks may depend on the results so far.
class Job {
 public:
  Job(const Isa& isa, std::span<const Call> calls, int threads)
      : isa_(isa), waiting_(calls), threads_(threads) {
    advance();
  }

  bool finished() const { return call_ == nullptr; }

  void work() {
    while (true) {
      const int64_t number = drawn_++;
      for (int attempt = 0; opened_.load(std::memory_order_acquire) <= number; ++attempt) {
        wait_a_moment(attempt);
      }
      if (finished()) return;
      const int64_t end = first_ + plan_.tasks;
      run_task(isa_, *call_, plan_, number - first_, threads_);
      if (++ended_ == end) advance();
    }
  }

 private:
  // Runs the calls that are not worth sharing, and opens the next one that is.
  void advance() {
    while (!waiting_.empty()) {
      call_ = &waiting_.front();
      waiting_ = waiting_.subspan(1);
      plan_ = isa_.plan(*call_, threads_);
      if (threads_ > 1 && plan_.tasks > 1) {
        first_ = ended_;
        return opened_.store(first_ + plan_.tasks, std::memory_order_release);
      }
      for (int64_t i = 0; i < plan_.tasks; ++i) run_task(isa_, *call_, plan_, i, threads_);
    }
    call_ = nullptr;
    opened_.store(std::numeric_limits<int64_t>::max(), std::memory_order_release);
  }

  const Isa& isa_;
  std::span<const Call> waiting_;
  const int threads_;
  const Call* call_;
  Plan plan_;
  int64_t first_;
  alignas(CacheLine) std::atomic<int64_t> opened_ = 0;
  alignas(CacheLine) std::atomic<int64_t> drawn_ = 0, ended_ = 0;
};

}  // namespace

void launch(const Isa& isa, std::span<const Call> calls) {
  static auto* max_threads = torch_openmp<int()>("omp_get_max_threads");
  static auto* parallel =
      torch_openmp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");

  const int threads = max_threads();
  Job job(isa, calls, threads);
  // Always the whole pool: OpenMP ends and restarts threads when a team's size changes.
  if (!job.finished())
    parallel([](void* job) { static_cast<Job*>(job)->work(); }, &job, threads, 0);
}

}  // namespace vbp
