// The interface between a caller (the torch backend or the engine) and the algorithms, which are compiled once for each
// instruction set.
#pragma once

#include <math.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../torch-ext/shapes.h"

namespace grt::cpu {

// The caller defines these two. `allocate` never returns null.
void* allocate(size_t bytes);
void release(void* block);

// In a forward pass, `out` is the result, and `grad` and grad_* are null. In a backward pass, `grad` is the gradient of
// the result, `out` receives the gradient of the input, and grad_* are accumulated into. A caller with constant weights
// sets `matrices` to the output of compute_matrices.

struct PolarJob {
  int64_t pair_count;
  const float *phases, *log_magnitudes, *frequencies, *grad;
  const int64_t* positions;
  float *out, *out_log_magnitudes, *grad_log_freqs;
};

struct NormJob {
  int64_t hidden_size;
  const float *x, *scale, *grad;
  float *out, *grad_scale;
};

struct PoolJob {
  int64_t length, hidden_size;
  const float *x, *grad;
  const uint8_t* mask;  // may be null in the forward pass: all tokens count
  float* out;
};

// One cascade over one span of coordinates.
struct CascadeJob {
  CascadeShape shape;
  int64_t column;  // the span's first coordinate
  const float *x, *angles, *scales, *couplings, *grad;
  float *out, *grad_angles, *grad_scales, *grad_couplings;
  bool add_to_out;
  const float* matrices;
};

// Index 0 is `expand`, and 1 is `contract`.
struct FeedForwardJob {
  FeedForwardShape shape;
  const float *x, *angles[2], *scales[2], *grad;
  float *out, *grad_angles[2], *grad_scales[2];
  const float* matrices[2];
};

// One head.
struct AttentionJob {
  AttentionShape shape;
  int64_t column;
  const float *qkv, *grad;
  float* out;
};

// Only the shapes and weights of the nested jobs are used. Norms and gates are in branch order: attention, mixer,
// feed-forward. The mixer (stage_count = 0), post_norms and output_norm are optional.
struct BlockJob {
  AttentionShape attention;
  CascadeJob projections[4], mixer;
  FeedForwardJob feed_forward;
  const float *norms[3], *post_norms[3], *output_norm;
  float gates[3];
};

// Whole sequences that are processed together. Sequence i is tokens [offsets[i], offsets[i + 1]) of the batch. `x`
// holds their states as tiles, in count_chunk_floats aligned floats. `branch` has the same size if attention has a
// post-norm.
struct TokenChunk {
  const int64_t* offsets;
  int64_t sequence_count;
  float *x, *branch;
};

struct FloatSpan {
  const float* data;
  int64_t size;
};

// Each function processes rows [begin, end) of a job on the calling thread. For attention they are one sequence.
template <class Job>
struct Passes {
  void (*forward)(const Job&, int64_t begin, int64_t end);
  void (*backward)(const Job&, int64_t begin, int64_t end);
};

struct Algorithms {
  int64_t lanes;
  Passes<PolarJob> polar;
  Passes<NormJob> norm;
  Passes<PoolJob> pool;
  Passes<CascadeJob> cascade;
  Passes<FeedForwardJob> feed_forward;
  Passes<AttentionJob> attention;
  int64_t (*count_chunk_floats)(int64_t token_count, int64_t hidden_size);
  // These copy tokens [begin, end) between a chunk and row-major memory. `begin` must be a multiple of `lanes`.
  void (*load_chunk)(const TokenChunk&, int64_t hidden_size, const float* rows, int64_t begin, int64_t end);
  void (*store_chunk)(const TokenChunk&, int64_t hidden_size, float* rows, int64_t begin, int64_t end);
  // The two steps of a block. Threads may split the first by heads, and the second by tiles.
  void (*run_block_heads)(const BlockJob&, const TokenChunk&, int64_t first_head, int64_t end_head);
  void (*run_block_tokens)(const BlockJob&, const TokenChunk&, int64_t begin, int64_t end);
  uint64_t (*compute_checksum)(const FloatSpan* spans, int64_t span_count);
};

extern const Algorithms baseline, avx2, avx512;

}  // namespace grt::cpu
