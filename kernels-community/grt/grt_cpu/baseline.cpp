// The float32 code for 128-bit vectors: SSE2 on x86-64, NEON on Arm.
#include "../grt_engine/interface.h"

#define GRT_VARIANT baseline
#define GRT_LANES 4
#ifdef __aarch64__
#define GRT_REGISTERS 32
#else
#define GRT_REGISTERS 16
#endif
#include "../grt_engine/variant.h"
#include "algorithms.h"
