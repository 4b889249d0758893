// Tiles keep their vectors in registers only if every loop is unrolled and every helper inlined.
#pragma once

#define VBP_INLINE [[gnu::always_inline]] inline
#define VBP_INLINE_LAMBDA __attribute__((always_inline))
#ifdef VBP_EMULATED
#define VBP_UNROLL  // A model of the instructions is for tests, and would take minutes to compile.
#else
#define VBP_UNROLL _Pragma("GCC unroll 32")
#endif
