// The int16 encoder for AVX-512 VNNI.
// System headers precede the target pragma, so that no shared inline function is compiled for this target.
#include "interface.h"

#ifdef __x86_64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c,avx512vnni"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,f16c,avx512vnni")
#endif

#define GRT_VARIANT avx512_int16
#define GRT_LANES 16
#define GRT_REGISTERS 32
#define GRT_INT16
#include "variant.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
