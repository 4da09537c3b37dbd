// The int16 encoder for NEON with Armv8.1's SQRDMLAH.
// System headers precede the target pragma, so that no shared inline function is compiled for this target.
#include "interface.h"

#ifdef __aarch64__
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("rdm"))), apply_to = function)
#else
#pragma GCC target("+rdma")
#endif

#define GRT_VARIANT neon_int16
#define GRT_LANES 4
#define GRT_REGISTERS 32
#define GRT_INT16
#include "variant.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
