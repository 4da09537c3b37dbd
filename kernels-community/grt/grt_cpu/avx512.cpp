// The float32 code for AVX-512.
// System headers precede the target pragma, so that no shared inline function is compiled for this target.
#include "../grt_engine/interface.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c")
#endif

#define GRT_VARIANT avx512
#define GRT_LANES 16
#define GRT_REGISTERS 32
#include "../grt_engine/variant.h"
#include "algorithms.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
