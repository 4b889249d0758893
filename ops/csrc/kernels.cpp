// Compiled once for each instruction set, into the namespace VBP_ISA.
#include "isa.h"
#include "kernels/attention.h"
#include "kernels/experts.h"
#include "kernels/int8_linear.h"
#include "kernels/linear.h"
#include "kernels/rotary.h"
#include "kernels/rows.h"
#include "kernels/sampling.h"

namespace vbp::VBP_ISA {

extern const Isa kIsa = {
    kName,
    kPanelWidth,
    kDepthStep,
    [](const Call& call, int threads) {
      return std::visit([&](const auto& arguments) { return plan(arguments, threads); }, call);
    },
    [](const Call& call, Task task) {
      std::visit([&](const auto& arguments) { run(arguments, task); }, call);
    },
};

}  // namespace vbp::VBP_ISA
