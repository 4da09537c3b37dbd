// The C functions that engine/native.py calls. The library does not link the C++ standard library.
#include <stdio.h>
#include <stdlib.h>

#include "interface.h"

#ifdef _WIN32
#define GRT_EXPORT extern "C" __declspec(dllexport)
#else
#define GRT_EXPORT extern "C" __attribute__((visibility("default")))
#endif

void* grt::cpu::allocate(size_t bytes) {
  if (void* block = malloc(bytes)) return block;
  fprintf(stderr, "GRT's engine is out of memory: it could not allocate %.0f bytes\n", double(bytes));
  abort();
}

void grt::cpu::release(void* block) { free(block); }

namespace grt::engine {

// Returns the name of a variant that this CPU supports, or null past the last.
GRT_EXPORT const char* grt_get_variant_name(int64_t index) {
  const Variant* variant = get_variant(index);
  return variant ? variant->name : nullptr;
}

GRT_EXPORT void grt_destroy_weights(Weights* weights) {
  release_weights(*weights);
  cpu::release(weights);
}

// Returns null if get_tensor did. The caller must have validated the config.
GRT_EXPORT Weights* grt_read_weights(const Checkpoint* checkpoint) {
  Weights* weights = static_cast<Weights*>(cpu::allocate(sizeof(Weights)));
  read_config(*checkpoint, *weights);
  if (read_tensors(*checkpoint, *weights)) return weights;
  grt_destroy_weights(weights);
  return nullptr;
}

// Packs `weights` for the variant at `variant_index`, or if that is negative for the fastest one.
GRT_EXPORT Model* grt_create_model(const Weights* weights, int64_t variant_index, int64_t allow_int16) {
  Model* model = static_cast<Model*>(cpu::allocate(sizeof(Model)));
  const Variant* variant = variant_index < 0 ? nullptr : get_variant(variant_index);
  *model = variant ? Model{variant, variant->pack(*weights)} : pack_fastest(*weights, INT64_MAX, allow_int16);
  return model;
}

GRT_EXPORT const char* grt_get_model_variant(const Model* model) { return model->variant->name; }

GRT_EXPORT void grt_destroy_model(Model* model) {
  model->variant->destroy(model->packed);
  cpu::release(model);
}

// Returns -1 on success. If an id is outside the vocabulary, it encodes nothing and returns the index of that id.
GRT_EXPORT int64_t grt_encode(const Model* model, int64_t vocab_size, const Batch* batch) {
  for (int64_t t = 0; t < batch->offsets[batch->text_count]; ++t)
    if (batch->ids[t] < 0 || batch->ids[t] >= vocab_size) return t;
  model->variant->encode(model->packed, *batch);
  return -1;
}

GRT_EXPORT void grt_run_worker(TaskQueue* queue, int64_t max_idle_polls) {
  const bool stop = false;
  run_worker(*queue, max_idle_polls, &stop);
}

}  // namespace grt::engine
