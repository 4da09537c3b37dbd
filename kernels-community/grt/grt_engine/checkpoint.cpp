// The mapping from a checkpoint's config keys and tensor names to Weights, for both the engine and the torch binding.
#include <stdio.h>

#include "interface.h"

namespace grt::engine {
namespace {

struct Shape {
  int64_t sizes[4] = {-1, -1, -1, -1};

  template <class... Sizes>
  Shape(Sizes... dimensions) {
    int rank = 0;
    ((sizes[rank++] = dimensions), ...);
  }
};

class TensorReader {
 public:
  explicit TensorReader(const Checkpoint& checkpoint) : checkpoint_(checkpoint) {}

  bool has_failed() const { return has_failed_; }
  bool is_set(const char* key) const { return checkpoint_.get_setting(checkpoint_.context, key) != 0; }

  // Names are then relative to "blocks.INDEX.", or absolute if `index` is negative.
  void select_block(int64_t index) {
    prefix_[0] = 0;
    if (index >= 0) snprintf(prefix_, sizeof(prefix_), "blocks.%d.", int(index));
  }

  const float* read_floats(const char* name, const Shape& shape, const char* suffix = "") {
    TensorRequest request{nullptr, "float32"};
    return static_cast<const float*>(read(request, name, suffix, shape));
  }

  template <class T>
  const T* read_table(const char* name, const char* dtype, const Shape& shape, int64_t* item_size = nullptr) {
    TensorRequest request{nullptr, dtype};
    request.is_table = true;
    request.allows_narrow = item_size != nullptr;
    const void* data = read(request, name, "", shape);
    if (item_size) *item_size = request.item_size;
    return static_cast<const T*>(data);
  }

 private:
  const void* read(TensorRequest& request, const char* name, const char* suffix, const Shape& shape) {
    if (has_failed_) return nullptr;
    char full_name[96];
    snprintf(full_name, sizeof(full_name), "%s%s%s", prefix_, name, suffix);
    request.name = full_name;
    for (const int64_t size : shape.sizes)
      if (size >= 0) request.shape[request.rank++] = size;
    const void* data = checkpoint_.get_tensor(checkpoint_.context, &request);
    has_failed_ = !data;
    return data;
  }

  const Checkpoint& checkpoint_;
  char prefix_[24] = "";
  bool has_failed_ = false;
};

void read_cascades(TensorReader& reader, const Weights& w, BlockWeights& block) {
  const char* const names[] = {"attention.q_", "attention.k_", "attention.v_", "attention.o_",
                               "mixer.",       "ffn.expand_",  "ffn.contract_"};
  for (int i = 0; i < 7; ++i) {
    const bool is_projection = i < 4, is_mixer = i == 4;
    const int64_t stage_count = is_projection ? w.projection_stage_count
                                : is_mixer    ? w.mixer_stage_count
                                              : w.feed_forward_stage_count;
    if (!stage_count) continue;
    const int64_t width = is_projection ? w.hidden_size / w.head_count : is_mixer ? w.hidden_size : w.intermediate_size;
    const auto make_shape = [&](int64_t size) {
      return is_projection ? Shape(stage_count, w.head_count, size) : Shape(stage_count, size);
    };
    block.angles[i] = reader.read_floats(names[i], make_shape(width / 2), "angles");
    block.scales[i] = reader.read_floats(names[i], make_shape(width), "scales");
    if (const int64_t g = is_mixer ? w.mixer_group_size : width / 2; is_projection || is_mixer)
      block.couplings[i] = reader.read_floats(names[i], {stage_count, w.hidden_size / 2 / g, 4 * g, g}, "coupling");
  }
}

BlockWeights read_block(TensorReader& reader, const Weights& w) {
  const char* const norms[] = {"norm1", "norm_mixer", "norm_ffn"};
  const char* const post_norms[] = {"post_norm_attn", nullptr, "post_norm_ffn"};
  const char* const gates[] = {"res_gate_attn", "res_gate_mixer", "res_gate_ffn"};
  const bool has_gates = reader.is_set("learnable_residual_gates") && !reader.is_set("residual_gate_mode=none");
  BlockWeights block{};
  read_cascades(reader, w, block);
  for (int i = 0; i < 3; ++i) {
    if (i == 1 && !w.mixer_stage_count) continue;
    block.norms[i] = reader.read_floats(norms[i], {w.hidden_size}, ".scale");
    if (post_norms[i] && reader.is_set("peri_ln"))
      block.post_norms[i] = reader.read_floats(post_norms[i], {w.hidden_size}, ".scale");
    if (has_gates) block.gates[i] = reader.read_floats(gates[i], {});
  }
  if (reader.is_set("residual_norm_mode=pearlnorm"))
    block.output_norm = reader.read_floats("res_norm_block.scale", {w.hidden_size});
  return block;
}

// The array grows as blocks are read, so that a corrupt block count fails at a missing tensor and not in `allocate`.
void read_blocks(TensorReader& reader, Weights& w) {
  for (int64_t i = 0, capacity = 0; i < w.block_count && !reader.has_failed(); ++i) {
    if (i == capacity) {
      capacity = 2 * capacity + 16;
      void* larger = cpu::allocate(capacity * sizeof(BlockWeights));
      if (i) memcpy(larger, w.blocks, i * sizeof(BlockWeights));
      cpu::release(w.blocks);
      w.blocks = static_cast<BlockWeights*>(larger);
    }
    reader.select_block(i);
    w.blocks[i] = read_block(reader, w);
  }
  reader.select_block(-1);
}

void read_phase_offsets(TensorReader& reader, int64_t pair_count, PhaseOffsets& offsets) {
  if (const int64_t row_count = offsets.bigram_row_count) {
    offsets.bigram_keys = reader.read_table<int64_t>("pair_turns.keys", "int64", {row_count});
    offsets.bigram_codes = reader.read_table<uint8_t>("pair_turns.codes", "uint8", {row_count, pair_count / 2});
    offsets.bigram_row_steps = reader.read_table<float>("pair_turns.row_steps", "float32", {row_count});
    offsets.bigram_column_steps = reader.read_floats("pair_turns.column_steps", {pair_count});
  }
  if (offsets.repeat_row_count)
    offsets.repeat_angles = reader.read_floats("repeat_turns.angles", {offsets.repeat_row_count, pair_count});
  if (offsets.position_row_count)
    offsets.position_angles = reader.read_floats("place_turns.angles", {offsets.position_row_count, pair_count});
}

void read_head(TensorReader& reader, int64_t vocab_size, int64_t hidden_size, Head& head) {
  if (!head.width) return;
  const int64_t semantic_size = hidden_size - head.word_size;
  head.direct = reader.read_floats("head.direct.weight", {semantic_size, hidden_size});
  head.expand = reader.read_floats("head.expand.weight", {head.width, hidden_size});
  head.expand_bias = reader.read_floats("head.expand.bias", {head.width});
  head.contract = reader.read_floats("head.contract.weight", {semantic_size, head.width});
  head.contract_bias = reader.read_floats("head.contract.bias", {semantic_size});
  if (!head.word_size) return;
  head.stems = reader.read_table<int32_t>("head.words.stems", "int32", {vocab_size});
  head.log_weights = reader.read_table<float>("head.words.log_weights", "float32", {vocab_size});
  head.multipliers = reader.read_table<int64_t>("head.words.multipliers", "int64", {head.word_size / 2});
  head.norm_epsilon = reader.read_floats("head.words.softness", {});
}

}  // namespace

void read_config(const Checkpoint& checkpoint, Weights& w) {
  const auto get_setting = [&](const char* key) { return checkpoint.get_setting(checkpoint.context, key); };
  // A value that is no 32-bit size becomes -1.
  const auto get_size = [&](const char* key) {
    const double value = get_setting(key);
    return value >= 0 && value <= INT32_MAX ? int64_t(value) : -1;
  };
  w = {};
  w.vocab_size = get_size("vocab_size");
  w.hidden_size = get_size("hidden_size");
  w.head_count = get_size("num_attention_heads");
  w.intermediate_size = get_size("intermediate_size");
  w.block_count = get_size("num_hidden_layers");
  w.projection_stage_count = get_size("n_qkv_rotations");
  w.mixer_stage_count = get_size("n_mixer_rotations");
  w.mixer_group_size = int64_t{1} << __builtin_ctzll(w.hidden_size / 2 | 16);  // gcd(hidden_size / 2, 16)
  w.feed_forward_stage_count = get_size("ffn_n_rotations");
  w.causal = get_setting("is_causal");
  w.frequency_base = get_setting("pos_freq_base");
  if (get_setting("residual_gate_mode=bounded_depth")) {
    w.gate_center = 0.55f;
    w.gate_half_range = 0.45f;
  } else if (get_setting("residual_gate_mode=bounded")) {
    w.gate_center = 1.0f;
    w.gate_half_range = 0.5f;
  }
  w.phase_offsets = {get_size("pair_rows"), get_size("repeat_rows"), get_size("place_rows")};
  w.head = {get_size("head_width"), get_size("exact_word_size"), float(get_setting("exact_word_share"))};
}

// Encoder.fingerprint hashes the tensors in the order of these requests, so that order must not change.
bool read_tensors(const Checkpoint& checkpoint, Weights& w) {
  TensorReader reader(checkpoint);
  const int64_t pair_count = w.hidden_size / 2;
  w.phases = reader.read_table<void>("embedding.phase_angles", "float32", {w.vocab_size, pair_count}, &w.phase_size);
  if (reader.is_set("token_radii")) {
    w.phase_step = reader.read_floats("embedding.phase_step", {});
    w.radius_codes = reader.read_table<uint8_t>("embedding.radius_codes", "uint8", {w.vocab_size, pair_count});
  }
  w.log_magnitudes = reader.read_table<float>("embedding.log_magnitude", "float32", {w.vocab_size});
  w.final_norm = reader.read_floats("final_norm.scale", {w.hidden_size});
  if (reader.is_set("learnable_rope")) w.log_freqs = reader.read_floats("pos_encoding.log_freqs", {pair_count});
  read_blocks(reader, w);
  read_phase_offsets(reader, pair_count, w.phase_offsets);
  read_head(reader, w.vocab_size, w.hidden_size, w.head);
  return !reader.has_failed();
}

void release_weights(Weights& weights) { cpu::release(weights.blocks); }

}  // namespace grt::engine
