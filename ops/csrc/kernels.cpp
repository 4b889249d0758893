// Compiled once for each instruction set, into VBP_ISA. The build first includes all of formats/.
#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/heads.h"
#include "kernels/ranks.h"
#include "kernels/recurrent.h"
#include "kernels/rotary.h"
#include "kernels/routing.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"
#include "kernels/scans.h"
#include "runtime/isa.h"

namespace vbp::VBP_ISA {

// Most kernels' tasks share nothing.
void prepare(const auto&, int, std::byte*) {}

extern const Isa kIsa = {
    kName,
    kPanelWidth,
    kDepthStep,
    kUnsignedWeights,
    [](const Call& call, int threads) {
      return std::visit([&](const auto& arguments) { return plan(arguments, threads); }, call);
    },
    [](const Call& call, int threads, std::byte* shared) {
      std::visit([&](const auto& arguments) { prepare(arguments, threads, shared); }, call);
    },
    [](const Call& call, Task task) {
      std::visit([&](const auto& arguments) { run(arguments, task); }, call);
    },
};

}  // namespace vbp::VBP_ISA
