// What the bindings share. Each binding takes its outputs first; the caller allocates them.
#pragma once

#include <nanobind/nanobind.h>

#include "isa.h"
#include "python/tensor.h"

namespace vbp {

namespace nb = nanobind;

const Isa& active_isa();

// Runs a checked call, with the GIL released.
void submit(const Call& call);

// Like module.def, but any argument may be None.
template <class... Arguments>
void define(nb::module_& module, const char* name, void (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

void bind_rows(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace vbp
