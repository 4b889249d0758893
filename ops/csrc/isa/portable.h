// The primitives that an instruction set supplies, here in the compiler's generic vectors.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "isa/float16.h"

namespace vbp::VBP_ISA {

constexpr const char* kName = "portable";
constexpr int kLanes = 4, kRegisters = 16;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

template <class Narrow>
Floats widen(const Narrow* p) {
  return Floats{float(p[0]), float(p[1]), float(p[2]), float(p[3])};
}

// An int8 tile is kInt8TileRows tokens by kInt8TilePanels panels, each of kPanelVectors vectors of
// outputs. Each `dot` adds kDepthStep products to every lane.
constexpr int kInt8TileRows = 4, kInt8TilePanels = 1, kPanelVectors = 2, kDepthStep = 1;
// Whether `dot` takes the weights with 128 added to each.
constexpr bool kUnsignedWeights = false;
// The type to which activations are widened before a tile reads them.
using DotInput = int32_t;

inline Ints load_weights(const int8_t* p) { return Ints{p[0], p[1], p[2], p[3]}; }
inline Ints broadcast_inputs(const DotInput* p) { return Ints{} + *p; }
inline Ints dot(Ints sums, Ints inputs, Ints weights) { return sums + inputs * weights; }

// Each lane holds four bytes of inputs, from -127 to 127, and four levels with kLevelBias added.
// Their products are added to it exactly.
constexpr int kLevelBias = 0;
inline Ints dot_levels(Ints sums, Ints inputs, Ints levels) {
  for (int up = 0; up < 32; up += 8) sums += (inputs << up >> 24) * (levels << up >> 24);
  return sums;
}

// For each 16 bytes of a vector, `load_tables` loads another table, and `look_up` replaces each
// code by its table's level. Where kDepthStep is 4, the 4-bit linear also needs
// `broadcast_16_inputs`, which loads the same inputs for each 16 bytes.
using Table = std::array<int8_t, 16>;
inline Table load_tables(const int8_t* const* tables) {
  Table table;
  __builtin_memcpy(&table, tables[0], sizeof table);
  return table;
}
inline Ints look_up(const Table& table, Ints codes) {
  auto bytes = std::bit_cast<Table>(codes);
  for (int8_t& each : bytes) each = table[each];
  return std::bit_cast<Ints>(bytes);
}

}  // namespace vbp::VBP_ISA

#include "isa/tiles.h"

namespace vbp::VBP_ISA {

using Tiles = PlainTiles;

}  // namespace vbp::VBP_ISA
