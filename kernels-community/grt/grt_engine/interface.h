// The whole encoder, as its two callers see it: the engine's C library (library.cpp) and the torch binding.
// engine/native.py declares TensorRequest, Checkpoint and Batch, field for field.
#pragma once

#include "../grt_cpu/jobs.h"
#include "task_queue.h"

namespace grt::engine {

struct TensorRequest {
  const char* name;
  const char* dtype;  // NumPy's and torch's name for the element type
  int64_t rank, shape[4];
  int64_t is_table;       // read in place by every call, and never packed
  int64_t allows_narrow;  // the caller may supply float16 or int8 in place of float32
  int64_t item_size;      // output: the bytes in an element of the supplied tensor
};

// The source of a model's config and tensors.
struct Checkpoint {
  void* context;
  // Returns the value of a numeric or boolean config key, or for "key=text" whether the key has that value. A key that
  // the config lacks is 0.
  double (*get_setting)(void* context, const char* key);
  // Returns contiguous data that outlives the Weights, or null to stop reading.
  const void* (*get_tensor)(void* context, TensorRequest* request);
};

// Tensors are shaped as in a checkpoint. Those that the model lacks are null.
struct BlockWeights {
  const float *norms[3], *post_norms[3], *gates[3];   // attention, mixer, feed-forward
  const float *angles[7], *scales[7], *couplings[5];  // q, k, v, o, mixer, expand, contract
  const float* output_norm;
};

// A table with no rows is absent.
struct PhaseOffsets {
  int64_t bigram_row_count, repeat_row_count, position_row_count;
  const int64_t* bigram_keys;
  const uint8_t* bigram_codes;
  const float *bigram_row_steps, *bigram_column_steps, *repeat_angles, *position_angles;
};

// The head is absent if `width` is 0.
struct Head {
  int64_t width, word_size;
  float word_fraction;
  const float *direct, *expand, *expand_bias, *contract, *contract_bias;
  const int32_t* stems;
  const int64_t* multipliers;
  const float *log_weights, *norm_epsilon;
};

struct Weights {
  int64_t vocab_size, hidden_size, head_count, intermediate_size, block_count;
  int64_t projection_stage_count, mixer_stage_count, mixer_group_size, feed_forward_stage_count;
  bool causal;
  double frequency_base;               // used if log_freqs is null
  float gate_center, gate_half_range;  // a gate is center + half_range * tanh(raw), or raw if half_range is 0
  const void* phases;
  int64_t phase_size;           // 4 for float32, 2 for float16, 1 for int8
  const float* phase_step;      // the unit of `phases`, or null for radians
  const uint8_t* radius_codes;  // the radius of each pair of each token, in units of 1/64
  const float *log_magnitudes, *log_freqs, *final_norm;
  BlockWeights* blocks;
  PhaseOffsets phase_offsets;
  Head head;
};

// Text i is ids[offsets[i]] to ids[offsets[i + 1] - 1].
struct Batch {
  const int32_t* ids;
  const int64_t* offsets;
  int64_t text_count;
  int64_t prompt_length;  // leading tokens of each text that pooling and the head exclude
  int64_t mean_pooling;
  int64_t dimension;
  float* vectors;    // [text_count, dimension]: the first values of each vector, normalized. May be null.
  float* states;     // [token_count, hidden_size]. May be null.
  TaskQueue* queue;  // null to run on the calling thread only
};

// The encoder, compiled for one instruction set and precision.
struct Variant {
  const char* name;
  bool is_int16;
  void* (*pack)(const Weights&);
  void (*destroy)(void* packed);
  void (*encode)(const void* packed, const Batch&);
};

extern const Variant baseline, avx2, avx2_int16, avx512, avx512_int16, neon_int16;

// Weights that are packed for one variant. It is immutable, so threads may share it.
struct Model {
  const Variant* variant;
  void* packed;
};

// Reads the config into `weights`. The sizes must be checked before read_tensors.
void read_config(const Checkpoint& checkpoint, Weights& weights);
// Reads the tensors into `weights`, and returns false if get_tensor stopped it. Call release_weights in both cases.
bool read_tensors(const Checkpoint& checkpoint, Weights& weights);
void release_weights(Weights& weights);

// Returns the variants that this CPU supports, in order of instruction set, and null past the last.
const Variant* get_variant(int64_t index);

// Packs `weights` for the fastest of the first variant_count variants. With allow_int16, that is an int16 variant
// unless these weights amplify its rounding errors.
Model pack_fastest(const Weights& weights, int64_t variant_count, bool allow_int16);

}  // namespace grt::engine
