// The one product that AMX's tiles compute. It is built apart from the instruction sets' kernels.
#pragma once

#include <cstdint>

namespace vbp {

constexpr int64_t kTileRows = 16, kTileBytes = 64, kTilePanels = 2;

// Signed inputs, by one or two adjacent panels of 16 outputs in AVX-512's order, which are
// unsigned.
struct TileProduct {
  const void* inputs;  // with zeros up to a multiple of kTileBytes, and readable to whole tiles
  int64_t stride, rows;
  const int8_t* weights;
  int64_t panels, depth;
  void* sums;  // int32 [rows, up to whole tiles][kTilePanels][16]
};

using TileKernel = void(const TileProduct&);

}  // namespace vbp
