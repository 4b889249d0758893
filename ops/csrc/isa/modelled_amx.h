// A software model of isa/amx.h, to test the kernel on a CPU that has no tiles. It aborts where the
// instructions would fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace vbp {
namespace {

struct ModelledTile {
  int rows = 0, bytes = 0;
  uint8_t data[16][64] = {};
};

thread_local ModelledTile modelled_tiles[8];

inline void fault_unless(bool condition) {
  if (!condition) std::abort();
}

inline ModelledTile& configured(int index) {
  fault_unless(modelled_tiles[index].rows > 0);
  return modelled_tiles[index];
}

inline void tiles_release() {
  for (ModelledTile& tile : modelled_tiles) tile = {};
}

inline void tiles_configure(const void* shapes) {
  const auto* bytes = static_cast<const uint8_t*>(shapes);
  tiles_release();
  for (int i = 0; i < 64; ++i) {
    const bool is_shape = (i >= 16 && i < 32) || (i >= 48 && i < 56);
    fault_unless(is_shape || bytes[i] == (i == 0));
  }
  for (int i = 0; i < 8; ++i) {
    modelled_tiles[i] = {bytes[48 + i], bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8};
    fault_unless(modelled_tiles[i].rows <= 16 && modelled_tiles[i].bytes <= 64);
  }
}

template <int Tile>
void tile_zero() {
  std::memset(configured(Tile).data, 0, sizeof(ModelledTile::data));
}

template <int Tile>
void tile_load(const void* from, int64_t stride) {
  ModelledTile& tile = configured(Tile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(tile.data[row], static_cast<const char*>(from) + row * stride, tile.bytes);
  }
}

template <int Tile>
void tile_store(void* to, int64_t stride) {
  const ModelledTile& tile = configured(Tile);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<char*>(to) + row * stride, tile.data[row], tile.bytes);
  }
}

template <int Sums, int Signed, int Unsigned>
void tile_dot() {
  static_assert(Sums != Signed && Sums != Unsigned && Signed != Unsigned);
  ModelledTile &c = configured(Sums), &a = configured(Signed), &b = configured(Unsigned);
  fault_unless(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int m = 0; m < c.rows; ++m) {
    for (int n = 0; n < c.bytes; n += 4) {
      uint32_t sum;  // It wraps round.
      std::memcpy(&sum, &c.data[m][n], 4);
      for (int k = 0; k < a.bytes; ++k) sum += int8_t(a.data[m][k]) * b.data[k / 4][n + k % 4];
      std::memcpy(&c.data[m][n], &sum, 4);
    }
  }
}

}  // namespace
}  // namespace vbp
