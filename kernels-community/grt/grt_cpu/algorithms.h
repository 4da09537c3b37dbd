// All algorithms, for the vector width that the including file defines. They have internal linkage and use no library
// template, so the linker cannot merge functions that were compiled for different instruction sets.
#pragma once

#ifndef GRT_ENGINE_LIBRARY  // which needs only the encoder
namespace grt::cpu {
namespace {
// clang-format off
#include "vector.h"
#include "elementary.h"
#include "tile.h"
#include "stage.h"
#include "rows.h"
#include "coupled_stage.h"
#include "bfloat16.h"
#include "coupled_cascade.h"
#include "feed_forward.h"
#include "attention.h"
#include "block.h"
#include "checksum.h"
// clang-format on
}  // namespace

const Algorithms GRT_VARIANT = {
    kLanes,
    {polar_forward, polar_backward},
    {norm_forward, norm_backward},
    {pool_forward, pool_backward},
    {cascade_forward, cascade_backward},
    {feed_forward_forward, feed_forward_backward},
    {attention_forward, attention_backward},
    count_chunk_floats,
    load_chunk,
    store_chunk,
    run_block_heads,
    run_block_tokens,
    compute_checksum,
};

}  // namespace grt::cpu
#endif
