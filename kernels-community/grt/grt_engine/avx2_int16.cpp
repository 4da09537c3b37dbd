// The int16 encoder for AVX2.
// System headers precede the target pragma, so that no shared inline function is compiled for this target.
#include "interface.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define GRT_VARIANT avx2_int16
#define GRT_LANES 8
#define GRT_REGISTERS 16
#define GRT_INT16
#include "variant.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
