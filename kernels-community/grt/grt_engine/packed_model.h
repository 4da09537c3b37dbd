// The weights of a model, in the layouts that this variant computes with. Tables are not copied.
#pragma once

struct PackedModel {
  Weights weights;
  float* frequencies;
  PackedBlock* blocks;
  Linear direct, expand, contract;
  Arena arena;
};

void* pack_model(const Weights& w) {
  Arena arena;
  PackedModel& model = *arena.allocate_array<PackedModel>(1);
  model.weights = w;
  const int64_t pair_count = w.hidden_size / 2;
  model.frequencies = arena.allocate_array<float>(pair_count);
  for (int64_t p = 0; p < pair_count; ++p)
    model.frequencies[p] = exp(w.log_freqs ? double(w.log_freqs[p]) : -double(p) / pair_count * log(w.frequency_base));
  model.blocks = arena.allocate_array<PackedBlock>(w.block_count);
  for (int64_t i = 0; i < w.block_count; ++i) model.blocks[i].pack(w, w.blocks[i], arena);
  if (const Head& head = w.head; head.width) {
    const int64_t semantic_size = w.hidden_size - head.word_size;
    model.direct.pack(head.direct, nullptr, semantic_size, w.hidden_size, arena);
    model.expand.pack(head.expand, head.expand_bias, head.width, w.hidden_size, arena);
    model.contract.pack(head.contract, head.contract_bias, semantic_size, head.width, arena);
  }
  model.arena = arena;
  return &model;
}

void destroy_model(void* model) {
  Arena arena = static_cast<PackedModel*>(model)->arena;  // a copy, because the arena owns the model itself
  arena.release_all();
}
