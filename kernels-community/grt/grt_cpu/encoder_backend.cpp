// Runs the engine's whole encoder on torch tensors and torch's threads. The tensors may change between calls, even
// through `.data`, which torch does not track. Each call therefore compares their addresses and a checksum with those
// of the packed weights.
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "../grt_engine/interface.h"
#include "parallel.h"

namespace grt::backend {
namespace {

using namespace engine;
using torch::headeronly::ScalarType;

constexpr int64_t kChecksumPartCount = 16;
// A thread gets whole texts if it can have this many tokens. Otherwise the threads share each step.
constexpr int64_t kMinTokensPerThread = 48;
// Whole texts are scheduled in tasks of about this many tokens.
constexpr int64_t kTokensPerTask = 384;
// More threads than this do not speed up a step of one small batch.
constexpr int64_t kMaxQueueThreads = 4;

void check_sizes(const Weights& w) {
  const PhaseOffsets& offsets = w.phase_offsets;
  STD_TORCH_CHECK(std::min({w.vocab_size, w.hidden_size, w.head_count, w.intermediate_size}) > 0,
                  "vocab_size, hidden_size, num_attention_heads and intermediate_size must be positive");
  STD_TORCH_CHECK(std::min({w.block_count, w.mixer_stage_count, offsets.bigram_row_count, offsets.repeat_row_count,
                            offsets.position_row_count, w.head.width, w.head.word_size}) >= 0,
                  "the sizes in config must be from 0 to 2^31 - 1");
  STD_TORCH_CHECK(w.hidden_size % (2 * w.head_count) == 0 && w.hidden_size <= w.intermediate_size, "hidden_size (",
                  w.hidden_size, ") must be a multiple of 2 * num_attention_heads, and <= intermediate_size");
  check_strides(w.hidden_size / w.head_count, w.projection_stage_count);
  check_strides(w.intermediate_size, w.feed_forward_stage_count);
  if (w.mixer_stage_count) check_strides(w.hidden_size, w.mixer_stage_count);
  STD_TORCH_CHECK(!offsets.bigram_row_count || (offsets.bigram_row_count >= 4 && w.hidden_size % 4 == 0), "pair_rows (",
                  offsets.bigram_row_count, ") must be 0, or >= 4 with a hidden_size that is a multiple of 4");
  STD_TORCH_CHECK(w.head.word_size % 2 == 0 && w.head.word_size < w.hidden_size && (w.head.width || !w.head.word_size),
                  "exact_word_size (", w.head.word_size, ") must be even and < hidden_size, and needs a head_width");
}

// What must stay the same for a pointer into a tensor to remain valid.
struct TensorLayout {
  const void* data;
  int64_t element_count;
  ScalarType dtype;
  bool is_contiguous;

  explicit TensorLayout(const Tensor& tensor)
      : data(tensor.data_ptr()),
        element_count(tensor.numel()),
        dtype(tensor.scalar_type()),
        is_contiguous(tensor.is_contiguous()) {}

  bool operator==(const TensorLayout& other) const {
    return data == other.data && element_count == other.element_count && dtype == other.dtype &&
           is_contiguous == other.is_contiguous;
  }
};

struct Source {
  std::map<std::string, double> settings;
  std::map<std::string, Tensor> tensors;
};

// The weights as they were at one time, and the models that have been packed from them.
class Snapshot {
 public:
  explicit Snapshot(const Source& source) : source_(source) {
    const Checkpoint checkpoint{this, get_setting, get_tensor};
    read_config(checkpoint, weights);
    check_sizes(weights);
    if (!read_tensors(checkpoint, weights)) {
      release_weights(weights);
      STD_TORCH_CHECK(false, error_);
    }
    run_tasks(kChecksumPartCount, [&](int64_t part) { checksums_[part] = compute_checksum(part); });
  }

  Snapshot(const Snapshot&) = delete;

  ~Snapshot() {
    for (const Model& model : models_)
      if (model.variant) model.variant->destroy(model.packed);
    release_weights(weights);
  }

  // Checks that the pointers in `weights` are still valid, and that the instruction set has not changed.
  bool is_usable() const {
    for (const auto& [tensor, layout] : layouts_)
      if (!(TensorLayout(*tensor) == layout)) return false;
    return variant_count_ == count_allowed_variants();
  }

  bool has_part_changed(int64_t part) const { return checksums_[part] != compute_checksum(part); }

  Model get_model(bool allow_int16) {
    const std::lock_guard lock(mutex_);
    if (!models_[allow_int16].variant) models_[allow_int16] = pack_fastest(weights, variant_count_, allow_int16);
    return models_[allow_int16];
  }

  Weights weights;
  std::vector<std::string> tensor_names;

 private:
  static double get_setting(void* context, const char* key) {
    const auto& settings = static_cast<Snapshot*>(context)->source_.settings;
    const auto entry = settings.find(key);
    return entry == settings.end() ? 0 : entry->second;
  }

  static const void* get_tensor(void* context, TensorRequest* request) {
    return static_cast<Snapshot*>(context)->add_tensor(*request);
  }

  const void* add_tensor(TensorRequest& request) {
    static const std::map<std::string, ScalarType> kDtypes = {{"float32", ScalarType::Float},
                                                              {"int64", ScalarType::Long},
                                                              {"int32", ScalarType::Int},
                                                              {"uint8", ScalarType::Byte}};
    const auto entry = source_.tensors.find(request.name);
    if (entry == source_.tensors.end()) return reject(request, "is missing");
    const Tensor& tensor = entry->second;
    if (!tensor.is_cpu() || !tensor.is_contiguous()) return reject(request, "must be contiguous and on the CPU");
    const TensorLayout layout(tensor);
    const bool is_narrow = layout.dtype == ScalarType::Half || layout.dtype == ScalarType::Char;
    if (layout.dtype != kDtypes.at(request.dtype) && !(request.allows_narrow && is_narrow))
      return reject(request, std::string("must have dtype ") + request.dtype);
    if (!tensor.sizes().equals(std::vector<int64_t>(request.shape, request.shape + request.rank)))
      return reject(request, "has a shape that does not fit config");
    if (!layout.data) return reject(request, "has no storage");
    request.item_size = tensor.element_size();
    tensor_names.push_back(request.name);
    layouts_.emplace_back(&tensor, layout);
    if (!request.is_table) {
      constexpr int64_t kMaxSpanSize = 16384;
      for (int64_t first = 0; first < layout.element_count; first += kMaxSpanSize)
        spans_.push_back({get_data(tensor) + first, std::min(kMaxSpanSize, layout.element_count - first)});
    }
    return layout.data;
  }

  const void* reject(const TensorRequest& request, const std::string& reason) {
    error_ = std::string("tensor ") + request.name + " " + reason;
    return nullptr;
  }

  uint64_t compute_checksum(int64_t part) const {
    const int64_t begin = spans_.size() * part / kChecksumPartCount;
    const int64_t end = spans_.size() * (part + 1) / kChecksumPartCount;
    return get_algorithms().compute_checksum(spans_.data() + begin, end - begin);
  }

  const Source& source_;
  const int64_t variant_count_ = count_allowed_variants();
  std::vector<std::pair<const Tensor*, TensorLayout>> layouts_;
  std::vector<cpu::FloatSpan> spans_;  // all tensors but the tables, which are never packed
  uint64_t checksums_[kChecksumPartCount];
  std::string error_;
  std::mutex mutex_;
  Model models_[2] = {};  // indexed by allow_int16
};

struct Encoder {
  Source source;
  std::shared_ptr<Snapshot> snapshot;  // guarded by the registry's mutex
};

struct Registry {
  std::mutex mutex;
  std::map<int64_t, std::shared_ptr<Encoder>> encoders;
  int64_t next_handle = 0;
};

// It is never destroyed, because its tensors must not be released after the interpreter has shut down.
Registry& registry = *new Registry;

// The unmasked ids of a padded batch.
struct PackedIds {
  std::vector<int32_t> ids;
  std::vector<int64_t> slots;  // each token's index in the padded batch
  std::vector<int64_t> offsets{0};

  PackedIds(const Tensor& padded, const std::optional<Tensor>& mask, int64_t vocab_size) {
    const int64_t text_count = padded.size(0), length = padded.size(1), *values = get_data<int64_t>(padded);
    const bool is_bool = mask && mask->scalar_type() == ScalarType::Bool;
    const uint8_t* bool_mask = is_bool ? get_data<uint8_t>(*mask) : nullptr;
    const int64_t* long_mask = mask && !is_bool ? get_data<int64_t>(*mask) : nullptr;
    for (int64_t text = 0; text < text_count; ++text) {
      for (int64_t slot = text * length; slot < (text + 1) * length; ++slot) {
        if (bool_mask ? !bool_mask[slot] : long_mask && !long_mask[slot]) continue;
        STD_TORCH_CHECK(values[slot] >= 0 && values[slot] < vocab_size, "Token id ", values[slot], " is outside 0 to ",
                        vocab_size - 1, " (vocab_size is ", vocab_size, ")");
        ids.push_back(values[slot]);
        slots.push_back(slot);
      }
      offsets.push_back(ids.size());
    }
  }
};

// Splits a batch into parts with about equal token counts. A single part means that the threads should share each step.
std::vector<Batch> split_batch(const Batch& batch, int64_t thread_count) {
  const int64_t token_count = batch.offsets[batch.text_count];
  const int64_t used_count = std::min({thread_count, batch.text_count / 2, token_count / kMinTokensPerThread});
  if (thread_count == 1 || used_count < std::min(thread_count, kMaxQueueThreads)) return {batch};
  const int64_t part_count = used_count * ((token_count - 1) / (used_count * kTokensPerTask) + 1);
  std::vector<Batch> parts;
  for (int64_t text = 0, previous_index = -1; text < batch.text_count; ++text) {
    // A text belongs to the part whose token range contains its midpoint.
    const int64_t index = (batch.offsets[text] + batch.offsets[text + 1]) * part_count / (2 * token_count + 1);
    if (std::exchange(previous_index, index) != index) {
      Batch& part = parts.emplace_back(batch);
      part.offsets += text;
      part.text_count = 0;
      if (part.vectors) part.vectors += text * part.dimension;
    }
    ++parts.back().text_count;
  }
  return parts;
}

// Encodes the batch, and returns false if the weights have changed since the snapshot. They rarely have, so the
// checksums are computed in the same parallel region, by threads that would otherwise be idle.
bool try_encode(Snapshot& snapshot, const Batch& batch, bool allow_int16) {
  const Model model = snapshot.get_model(allow_int16);
  const int64_t thread_count = get_thread_count();
  std::vector<Batch> parts = split_batch(batch, thread_count);
  const int64_t part_count = parts.size();
  const int64_t worker_count = part_count == 1 ? std::min(thread_count, kMaxQueueThreads) - 1 : 0;
  TaskQueue queue{};
  if (worker_count) parts[0].queue = &queue;
  bool is_done = false;
  std::atomic<bool> has_changed{false};
  run_tasks(part_count + kChecksumPartCount + worker_count, [&](int64_t task) {
    if (task < part_count) {
      // The workers must stop even if an allocation throws.
      const std::shared_ptr<void> guard(nullptr, [&](void*) { __atomic_store_n(&is_done, true, __ATOMIC_RELAXED); });
      model.variant->encode(model.packed, parts[task]);
    } else if (task < part_count + kChecksumPartCount) {
      if (snapshot.has_part_changed(task - part_count)) has_changed = true;
    } else {
      run_worker(queue, INT64_MAX, &is_done);
    }
  });
  return !has_changed;
}

}  // namespace

std::tuple<int64_t, std::vector<std::string>> create_encoder(std::vector<std::string> keys, std::vector<double> values,
                                                             std::vector<std::string> names,
                                                             std::vector<Tensor> tensors) {
  STD_TORCH_CHECK(keys.size() == values.size() && names.size() == tensors.size(),
                  "keys and values must have the same length, and so must names and tensors");
  const auto encoder = std::make_shared<Encoder>();
  for (size_t i = 0; i < keys.size(); ++i) encoder->source.settings.emplace(keys[i], values[i]);
  for (size_t i = 0; i < names.size(); ++i) encoder->source.tensors.emplace(names[i], tensors[i]);
  encoder->snapshot = std::make_shared<Snapshot>(encoder->source);
  const std::lock_guard lock(registry.mutex);
  registry.encoders[registry.next_handle] = encoder;
  return {registry.next_handle++, encoder->snapshot->tensor_names};
}

void destroy_encoder(int64_t handle) {
  std::shared_ptr<Encoder> encoder;  // released after the mutex, because releasing a tensor can take the GIL
  const std::lock_guard lock(registry.mutex);
  if (auto node = registry.encoders.extract(handle)) encoder = std::move(node.mapped());
}

std::tuple<Tensor, Tensor> encode(int64_t handle, const Tensor& ids, const std::optional<Tensor>& mask,
                                  const EncodeOptions& options) {
  std::unique_lock lock(registry.mutex);
  const auto entry = registry.encoders.find(handle);
  STD_TORCH_CHECK(entry != registry.encoders.end(), "handle ", handle, " names no encoder");
  const std::shared_ptr<Encoder> encoder = entry->second;
  std::shared_ptr<Snapshot> snapshot = encoder->snapshot;
  lock.unlock();

  const PackedIds packed(ids, mask, snapshot->weights.vocab_size);
  const int64_t text_count = ids.size(0), hidden_size = snapshot->weights.hidden_size;
  const Tensor vectors =
      torch::stable::new_empty(ids, {options.output_vectors ? text_count : 0, hidden_size}, ScalarType::Float);
  const Tensor states = torch::stable::new_empty(
      ids, {options.output_states ? text_count : 0, ids.size(1), hidden_size}, ScalarType::Float);
  float* state_data = options.output_states ? get_data(states) : nullptr;
  const Batch batch{packed.ids.data(),
                    packed.offsets.data(),
                    text_count,
                    options.prompt_length,
                    options.mean_pooling,
                    hidden_size,
                    options.output_vectors ? get_data(vectors) : nullptr,
                    state_data};
  if (!snapshot->is_usable() || !try_encode(*snapshot, batch, options.allow_int16)) {
    snapshot = std::make_shared<Snapshot>(encoder->source);
    lock.lock();
    encoder->snapshot = snapshot;
    lock.unlock();
    try_encode(*snapshot, batch, options.allow_int16);  // not repeated, even if another thread is changing the weights
  }
  // Move the packed rows to their padded slots in place, last first.
  for (int64_t slot = ids.numel() - 1, token = packed.ids.size() - 1; state_data && slot > token; --slot) {
    float* row = state_data + slot * hidden_size;
    const bool is_token = token >= 0 && packed.slots[token] == slot;
    is_token ? std::copy_n(state_data + token-- * hidden_size, hidden_size, row) : std::fill_n(row, hidden_size, 0.0f);
  }
  return {vectors, states};
}

}  // namespace grt::backend
