// Helpers shared by the bindings. A binding is named after its op, and takes the op's outputs
// followed by its arguments.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include <functional>

#include "python/tensor.h"
#include "runtime/isa.h"

namespace vbp {

namespace nb = nanobind;

using Object = nb::handle;

const Isa& active_isa();

int64_t checked_rotation(int64_t rotation, int64_t width);
Activation parse_activation(std::string_view name, bool gated);
void require_query_starts(std::span<const int32_t> starts, int64_t tokens);
LinearOutput linear_output(Object values, Object bias, Object residual, int64_t rows, int64_t cols);

// Registers a binding with the module when constructed. Any of the binding's arguments may be None.
struct Kernel {
  static std::vector<std::function<void(nb::module_&)>>& all();

  template <class... Arguments>
  Kernel(const char* name, void (*function)(Arguments...)) {
    all().push_back([=](nb::module_& module) {
      module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
    });
  }
};

// Validates the indices that a call will dereference. They change from step to step, so a graph
// runs the check again before each replay.
using Check = std::function<void()>;

// Runs the calls in turn, with the GIL released, and adds them to any graph being recorded.
void submit(std::span<const Call> calls, const Check& check = {});
inline void submit(const Call& call, const Check& check = {}) {
  submit(std::span(&call, 1), check);
}

void bind_graph(nb::module_& module);

}  // namespace vbp
