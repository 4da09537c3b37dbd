// The encoder for the instruction set and precision that the including file defines. See algorithms.h for its linkage.
#pragma once

namespace grt::cpu {
namespace {

using namespace engine;

// clang-format off
#include "../grt_cpu/vector.h"
#include "../grt_cpu/elementary.h"
#include "../grt_cpu/tile.h"
#include "../grt_cpu/stage.h"
#include "../grt_cpu/rows.h"
#include "../grt_cpu/coupled_stage.h"
#include "../grt_cpu/feed_forward.h"
#include "../grt_cpu/attention.h"
#include "../grt_cpu/block.h"
#include "arena.h"
#ifdef GRT_INT16
#include "int16.h"
#include "int16_rotation.h"
#include "int16_cascade.h"
#include "int16_attention.h"
#endif
#include "scaled_feed_forward.h"
#include "packed_block.h"
#include "phase_offsets.h"
#include "embedding.h"
#include "linear.h"
#include "exact_words.h"
#include "packed_model.h"
#include "encoder.h"
// clang-format on

}  // namespace
}  // namespace grt::cpu

#define GRT_STRINGIFY(name) #name
#define GRT_EXPAND_AND_STRINGIFY(name) GRT_STRINGIFY(name)

const grt::engine::Variant grt::engine::GRT_VARIANT = {GRT_EXPAND_AND_STRINGIFY(GRT_VARIANT), cpu::kInt16,
                                                       cpu::pack_model, cpu::destroy_model, cpu::encode_batch};
