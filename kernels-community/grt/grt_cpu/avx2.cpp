// The float32 code for AVX2.
// System headers precede the target pragma, so that no shared inline function is compiled for this target.
#include "../grt_engine/interface.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

#define GRT_VARIANT avx2
#define GRT_LANES 8
#define GRT_REGISTERS 16
#include "../grt_engine/variant.h"
#include "algorithms.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
