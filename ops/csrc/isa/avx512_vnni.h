// AVX-512 with the VNNI dot product. isa/portable.h explains the primitives.
#pragma once

#include "isa/avx512_base.h"
#include "isa/tiles.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "avx512-vnni";
using Tiles = PlainTiles;

}  // namespace vbp::VBP_ISA
