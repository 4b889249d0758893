#include "launch.h"

#include <dlfcn.h>

#include <atomic>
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

struct Job {
  const Isa& isa;
  const Call& call;
  int threads;
  int64_t tasks;
  CacheLine* scratch;
  int64_t lines_per_thread;
  alignas(CacheLine) std::atomic<int64_t> next_task = 0;
  std::atomic<int64_t> next_thread = 0;
};

void work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  auto* scratch = job.scratch + job.next_thread++ * job.lines_per_thread;
  for (int64_t index; (index = job.next_task++) < job.tasks;) {
    job.isa.run(job.call, {index, job.threads, reinterpret_cast<std::byte*>(scratch)});
  }
}

}  // namespace

void launch(const Isa& isa, const Call& call) {
  static auto* max_threads = torch_openmp<int()>("omp_get_max_threads");
  static auto* parallel =
      torch_openmp<void(void (*)(void*), void*, unsigned, unsigned)>("GOMP_parallel");
  thread_local std::vector<CacheLine> scratch;

  const int threads = max_threads();
  const Plan plan = isa.plan(call, threads);
  const int64_t lines = plan.scratch_bytes / kScratchAlignment + 1;
  if (std::ssize(scratch) < lines * threads) scratch.resize(lines * threads);

  Job job{isa, call, threads, plan.tasks, scratch.data(), lines};
  // Always the whole pool: OpenMP ends and restarts threads when a team's size changes.
  if (threads > 1 && plan.tasks > 1) {
    parallel(work, &job, threads, 0);
  } else {
    work(&job);
  }
}

}  // namespace vbp
