// The kernel table of one instruction set. This file is compiled once for each set, into the
// namespace VBP_ISA. The build first includes all of formats/.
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

// A set that extends another lists its `OwnCalls`, and leaves the rest to that one's kernels.
#ifdef VBP_BASE_ISA
namespace vbp::VBP_BASE_ISA {
extern const Isa kIsa;
}
#else
#define VBP_BASE_ISA VBP_ISA
namespace vbp::VBP_ISA {
using OwnCalls = Call;
}
#endif

namespace vbp::VBP_ISA {

// The default, for kernels whose tasks share no memory.
void prepare(const auto&, int, std::byte*) {}

template <class Arguments>
constexpr bool kOwn = requires(Arguments call) { OwnCalls(std::in_place_type<Arguments>, call); };

extern const Isa kIsa = {
    kName,
    kPanelWidth,
    kDepthStep,
    kUnsignedWeights,
    [](const Call& call, int threads) {
      const auto visitor = [&]<class Arguments>(const Arguments& arguments) {
        if constexpr (kOwn<Arguments>) return plan(arguments, threads);
        return VBP_BASE_ISA::kIsa.plan(call, threads);
      };
      return std::visit(visitor, call);
    },
    [](const Call& call, int threads, std::byte* shared) {
      const auto visitor = [&]<class Arguments>(const Arguments& arguments) {
        if constexpr (kOwn<Arguments>) return prepare(arguments, threads, shared);
        VBP_BASE_ISA::kIsa.prepare(call, threads, shared);
      };
      std::visit(visitor, call);
    },
    [](const Call& call, Task task) {
      const auto visitor = [&]<class Arguments>(const Arguments& arguments) {
        if constexpr (kOwn<Arguments>) return run(arguments, task);
        VBP_BASE_ISA::kIsa.run(call, task);
      };
      std::visit(visitor, call);
    },
};

}  // namespace vbp::VBP_ISA
