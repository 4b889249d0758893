// The interface to the AMX int8 product, which is compiled apart from the other kernels.
#pragma once

#include <cstdint>

namespace vbp {

constexpr int64_t kTileRows = 16, kTileBytes = 64, kTilePanels = 2;

// Multiplies signed inputs by one or two adjacent panels of unsigned weights. A panel has 16
// outputs, in the AVX-512 layout.
struct TileProduct {
  const void* inputs;  // with zeros up to a multiple of kTileBytes, and readable to whole tiles
  int64_t stride, rows;
  const int8_t* weights;
  int64_t panels, depth;
  void* sums;  // int32 [rows, up to whole tiles][kTilePanels][16]
};

using TileKernel = void(const TileProduct&);

}  // namespace vbp
