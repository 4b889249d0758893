// What the bindings share. Each binding takes its outputs first; the caller allocates them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "isa.h"
#include "python/graph.h"
#include "python/tensor.h"

namespace vbp {

namespace nb = nanobind;

const Isa& active_isa();

// Floats if `scales` is None, else int8.
RowOutput row_output(nb::handle values, nb::handle scales, Matrix smooth, int64_t rotation,
                     int64_t rows, int64_t width);
Activation parse_activation(std::string_view name, bool gated);
void require_query_starts(std::span<const int32_t> starts, int64_t tokens);
// The panels of `packed`, which must be what pack_int8_weight makes of this shape.
const int8_t* int8_panels(const Matrix& packed, int64_t outputs, int64_t inputs);

// Like module.def, but any argument may be None.
template <class... Arguments>
void define(nb::module_& module, const char* name, void (*function)(Arguments...)) {
  module.def(name, function, (static_cast<void>(sizeof(Arguments)), nb::arg().none())...);
}

void bind_graph(nb::module_& module);
void bind_rows(nb::module_& module);
void bind_linear(nb::module_& module);
void bind_experts(nb::module_& module);
void bind_attention(nb::module_& module);
void bind_recurrent(nb::module_& module);
void bind_sampling(nb::module_& module);

}  // namespace vbp
