// Arm NEON with the dot product extension. isa/portable.h explains the primitives.
#pragma once

#include "isa/neon_base.h"
#include "isa/tiles.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "neon";
using Tiles = PlainTiles;

}  // namespace vbp::VBP_ISA
