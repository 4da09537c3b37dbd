// The shaders are compiled when first used, from the text in source.cpp. This file makes kernel-builder run the same
// code through the Metal compiler, so that an error in it fails the build.
#include "layer.h"
// algorithms.h depends on the portability layer.
#include "../grt_gpu/algorithms.h"

kernel void check_compilation(device float* out [[buffer(0)]]) { out[0] = grt::gpu::softplus(out[0]); }
