// AMX's instructions. GCC's intrinsics do not tell the compiler which memory they read.
#pragma once

#include <cstdint>

namespace vbp {
namespace {

inline void tiles_configure(const void* shapes) {
  asm volatile("ldtilecfg (%0)" ::"r"(shapes) : "memory");
}
inline void tiles_release() { asm volatile("tilerelease"); }

template <int Tile>
void tile_zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}
template <int Tile>
void tile_load(const void* from, int64_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Tile) : "memory");
}
template <int Tile>
void tile_store(void* to, int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Tile) : "memory");
}
template <int Sums, int Signed, int Unsigned>
void tile_dot() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Signed), "i"(Unsigned));
}

}  // namespace
}  // namespace vbp
