// The int8 product on AMX. The build first includes isa/amx.h, or the model of it.
#include "runtime/tiles.h"

#include <algorithm>

namespace vbp {
namespace {

constexpr int64_t kWholeTile = kTileRows * kTileBytes, kSumsStride = kTilePanels * kTileBytes;

// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights. All are of the largest shape.
struct alignas(64) Configuration {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// Zero-padded copies of each panel's last, partial tile, so that no load reads past the weights.
struct Tails {
  explicit Tails(const TileProduct& product) : start(product.depth / kTileBytes * kTileBytes) {
    for (int64_t p = 0; start < product.depth && p < product.panels; ++p) {
      const int8_t* end = product.weights + (p + 1) * product.depth * kTileRows;
      int8_t* rest = std::copy(end - (product.depth - start) * kTileRows, end, weights[p]);
      std::fill(rest, weights[p] + kWholeTile, 0);
    }
  }

  int64_t start;
  alignas(64) int8_t weights[kTilePanels][kWholeTile];
};

template <bool TwoRows, bool TwoPanels>
void multiply(const TileProduct& product, const Tails& tails, int64_t row) {
  const int64_t stride = product.stride, panel_bytes = product.depth * kTileRows;
  const auto* inputs = static_cast<const int8_t*>(product.inputs) + row * stride;
  tile_zero<0>(), tile_zero<1>(), tile_zero<2>(), tile_zero<3>();
  for (int64_t k = 0; k < product.depth; k += kTileBytes) {
    const bool whole = k < tails.start;
    const int8_t* weights = whole ? product.weights + k * kTileRows : tails.weights[0];
    tile_load<4>(inputs + k, stride);
    tile_load<6>(weights, kTileBytes);
    tile_dot<0, 4, 6>();
    if (TwoPanels) {
      tile_load<7>(weights + (whole ? panel_bytes : kWholeTile), kTileBytes);
      tile_dot<1, 4, 7>();
    }
    if (TwoRows) {
      tile_load<5>(inputs + kTileRows * stride + k, stride);
      tile_dot<2, 5, 6>();
      if (TwoPanels) tile_dot<3, 5, 7>();
    }
  }
  auto* sums = static_cast<int8_t*>(product.sums) + row * kSumsStride;
  tile_store<0>(sums, kSumsStride), tile_store<1>(sums + kTileBytes, kSumsStride);
  sums += kTileRows * kSumsStride;
  if (TwoRows) tile_store<2>(sums, kSumsStride), tile_store<3>(sums + kTileBytes, kSumsStride);
}

template <bool TwoPanels>
void multiply_rows(const TileProduct& product) {
  const Tails tails(product);
  int64_t row = 0;
  for (; row + kTileRows < product.rows; row += 2 * kTileRows) {
    multiply<true, TwoPanels>(product, tails, row);
  }
  if (row < product.rows) multiply<false, TwoPanels>(product, tails, row);
}

}  // namespace

// Tiles are configured on every call, since another library may have reconfigured this thread's.
void VBP_TILE_KERNEL(const TileProduct& product) {
  static constexpr Configuration kConfiguration;
  tiles_configure(&kConfiguration);
  product.panels == 2 ? multiply_rows<true>(product) : multiply_rows<false>(product);
  tiles_release();
}

}  // namespace vbp
