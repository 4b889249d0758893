// Defines the `_native` module, and holds the active instruction set.
#include "python/module.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

namespace vbp {
namespace {

const Isa* active = nullptr;

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa* isa : supported_isas()) {
    if (std::ranges::count(names, isa->name) == 0) names.push_back(isa->name);
  }
  return names;
}

void use_isa(std::string_view name) { active = &find_isa(name); }

}  // namespace

const Isa& active_isa() { return *active; }

std::vector<std::function<void(nb::module_&)>>& Kernel::all() {
  static std::vector<std::function<void(nb::module_&)>> kernels;
  return kernels;
}

}  // namespace vbp

NB_MODULE(_native, module) {
  using namespace vbp;
  active = supported_isas().front();
  module.def("supported_isas", isa_names);
  module.def("use_isa", use_isa);
  module.def("int8_layout", [] {
    return std::tuple(active->panel_width, active->depth_step, active->unsigned_weights);
  });
  bind_graph(module);
  for (const auto& define : Kernel::all()) define(module);
}
