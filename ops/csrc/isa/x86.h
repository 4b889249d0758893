// The x86 intrinsics: the compiler's, or, to test them on a CPU that lacks them, SIMDe's.
#pragma once

#include <immintrin.h>

#include <cstdint>

#ifdef VBP_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#define __mmask64 __mmask64  // or SIMDe 0.8 declares it again, as another type than Clang has
#include <simde/x86/avx512.h>

// What SIMDe 0.7 lacks, in terms of what it has.
#undef _mm256_dpbusd_avx_epi32
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_cvtph_ps(x) vbp::by_halves<__m512>(x, [](__m128i h) { return _mm256_cvtph_ps(h); })
#define _mm512_cvtepu16_epi32(x) \
  vbp::by_halves<__m512i>(x, [](__m128i h) { return _mm256_cvtepu16_epi32(h); })
#define _mm512_cvtepi8_epi32(x)                    \
  vbp::by_halves<__m512i>(_mm256_cvtepi8_epi16(x), \
                          [](__m128i h) { return _mm256_cvtepi16_epi32(h); })

namespace vbp {
template <class Wide, class F>
Wide by_halves(__m256i x, F f) {
  const decltype(f(__m128i{})) halves[] = {f(_mm256_castsi256_si128(x)),
                                           f(_mm256_extracti128_si256(x, 1))};
  return __builtin_bit_cast(Wide, halves);
}
}  // namespace vbp
#endif

namespace vbp::VBP_ISA {

inline int32_t load_int32(const void* p) {
  int32_t value;
  __builtin_memcpy(&value, p, sizeof value);
  return value;
}

}  // namespace vbp::VBP_ISA
