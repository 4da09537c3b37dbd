// The dimensions of each op, and their derivation from those of a model. It does not depend on torch, so that every
// backend and the engine can include it.
#pragma once

#include <stdint.h>

namespace grt {

// Stage k of a cascade pairs coordinates that are 2^(k mod levels) apart.
struct CascadeShape {
  int64_t token_count, hidden_size, stage_count, level_count;
  int64_t group_size;  // pairs that use one feature vector
  int64_t span_size;   // coordinates in an independent span: a head, or the mixer groups that strides connect
  bool mixer;
  bool allow_bfloat16;  // whether the CPU backend may round the operands of matrix products to bfloat16
};

struct FeedForwardShape {
  int64_t token_count, hidden_size, stage_count, level_count, intermediate_size;
  int64_t active_size;  // coordinates from here on stay zero, as do their gradients
};

struct AttentionShape {
  int64_t token_count, hidden_size, head_count, sequence_count;
  bool causal;
};

struct BlockShape {
  AttentionShape attention;
  CascadeShape projections, mixer;
  FeedForwardShape feed_forward;
};

// The strides of a cascade of at least one stage over `width` coordinates.
struct Strides {
  int64_t level_count = 1, block;  // block: twice the largest stride, of which the width must be a multiple

  Strides(int64_t width, int64_t stage_count) {
    while (int64_t{4} << level_count <= width) ++level_count;
    block = int64_t{1} << (level_count < stage_count ? level_count : stage_count);
  }
};

// The strides of a projection stay within a head, which is one group. Those of the mixer cover all coordinates.
static inline CascadeShape make_cascade_shape(int64_t token_count, int64_t hidden_size, int64_t stage_count,
                                              int64_t group_size, bool mixer) {
  const Strides strides(mixer ? hidden_size : 2 * group_size, stage_count);
  int64_t span_size = 2 * group_size;
  while (span_size % strides.block) span_size += 2 * group_size;
  return {token_count, hidden_size, stage_count, strides.level_count, group_size, span_size, mixer};
}

static inline FeedForwardShape make_feed_forward_shape(int64_t token_count, int64_t hidden_size, int64_t stage_count,
                                                       int64_t intermediate_size) {
  const Strides strides(intermediate_size, stage_count);
  const int64_t active_size = (hidden_size + strides.block - 1) / strides.block * strides.block;
  return {token_count, hidden_size, stage_count, strides.level_count, intermediate_size, active_size};
}

}  // namespace grt
