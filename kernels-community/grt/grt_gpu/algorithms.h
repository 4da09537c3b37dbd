// The device code of every GPU backend. It is C++14 with explicit address spaces and no lambdas, as Metal requires.
// The files below include nothing, so that Metal's host can concatenate them into one source (grt_metal/source.cpp).
//
// Include a vendor's portability layer first. It defines in grt::gpu:
//   GRT_FN, GRT_GLOBAL, GRT_SHARED   a device function, and the two address spaces
//   Index                            a 64-bit integer
//   Float4, splat                    four floats with arithmetic and []
//   ThreadContext                    index, block, block_count; lane, lane_count and sub_group within the block
//   barrier, sub_group_sum, atomic_add
//   from_bits, to_bits, from_half, to_half
//   precise_exp, precise_sin, precise_cos, precise_sqrt, fast_exp, fast_divide
//
// A kernel is a struct: `shared_vector_count` is the size of its shared memory in Float4s, and `run` takes its sizes
// and then its tensors.
#pragma once

// clang-format off: each file depends on those above it
#include "layout.h"
#include "elementary.h"
#include "rows.h"
#include "stage.h"
#include "feed_forward.h"
#include "coupled_cascade.h"
#include "coupled_cascade_backward.h"
// clang-format on
