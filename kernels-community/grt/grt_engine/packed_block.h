// A block with constant weights. Each branch runs in its fastest form if its shape and weights allow, and otherwise as
// in block.h.
#pragma once

struct PackedBlock {
  BlockJob job;
  ScaledFeedForward feed_forward;
#ifdef GRT_INT16
  Int16Cascade projections[4], mixer;
#endif

  void pack(const Weights& w, const BlockWeights& block, Arena& arena) {
    const auto pack_matrices = [&](int index, int64_t stage_count, int64_t pair_count) {
      PairMatrix* matrices = arena.allocate_array<PairMatrix>(stage_count * round_to_lanes(pair_count));
      compute_matrices(block.angles[index], block.scales[index], pair_count, stage_count, pair_count, matrices);
      return reinterpret_cast<const float*>(matrices);
    };
    const auto make_cascade_job = [&](int index, int64_t stage_count, int64_t group_size, bool is_mixer) {
      CascadeJob cascade{make_cascade_shape(0, w.hidden_size, stage_count, group_size, is_mixer)};
      if (is_mixer) cascade.shape.span_size = w.hidden_size;
      cascade.couplings = block.couplings[index];
      cascade.matrices = pack_matrices(index, stage_count, w.hidden_size / 2);
      return cascade;
    };
    job = {{0, w.hidden_size, w.head_count, 0, w.causal}};
    for (int i = 0; i < 4; ++i)
      job.projections[i] = make_cascade_job(i, w.projection_stage_count, w.hidden_size / w.head_count / 2, false);
    job.mixer = make_cascade_job(4, w.mixer_stage_count, w.mixer_group_size, true);
    job.feed_forward.shape = make_feed_forward_shape(0, w.hidden_size, w.feed_forward_stage_count, w.intermediate_size);
    for (int i = 0; i < 2; ++i)
      job.feed_forward.matrices[i] = pack_matrices(5 + i, w.feed_forward_stage_count, w.intermediate_size / 2);
    for (int i = 0; i < 3; ++i) {
      job.norms[i] = block.norms[i];
      job.post_norms[i] = block.post_norms[i];
      job.gates[i] = compute_gate(w, block.gates[i]);
    }
    job.output_norm = block.output_norm;
    feed_forward.pack(job.feed_forward, arena);
#ifdef GRT_INT16
    RotationTable* rotations = arena.allocate_array<RotationTable>(1);
    rotations->initialize();
    for (int i = 0; i < 4; ++i) projections[i] = pack_int16_cascade(job.projections[i], rotations, arena);
    mixer = pack_int16_cascade(job.mixer, rotations, arena);
#endif
  }

  // Runs attention for heads [first_head, end_head).
  void run_heads(const TokenChunk& chunk, int64_t first_head, int64_t end_head) const {
#ifdef GRT_INT16
    if (projections[0].stages && count_tokens(chunk) <= kMaxInt16Length) {
      const Int16Heads heads(job, projections, chunk);
      for (int64_t head = first_head; head < end_head; ++head) heads.run_head(head);
      return;
    }
#endif
    run_block_heads(job, chunk, first_head, end_head);
  }

  // Runs the rest of the block for tokens [begin, end).
  void run_tokens(const TokenChunk& chunk, int64_t begin, int64_t end) const {
    const TileBranches branches(job);
    const int64_t hidden_size = branches.hidden_size;
    for (int64_t first = begin; first < end; first += kLanes) {
      Vec* x = get_tile(chunk.x, first, hidden_size);
      if (job.post_norms[0]) add_branch(job, 0, x, get_tile(chunk.branch, first, hidden_size));
      add_mixer(branches, x);
      feed_forward.is_valid ? feed_forward.add_to(job, x, branches.state) : branches.add_feed_forward(x);
      if (job.output_norm) normalize_tile(x, job.output_norm, x, hidden_size);
      update_inverse_norms(x, hidden_size);
    }
  }

 private:
  static float compute_gate(const Weights& w, const float* raw) {
    if (!raw) return 1;
    return w.gate_half_range ? w.gate_center + w.gate_half_range * tanhf(*raw) : *raw;
  }

  void add_mixer(const TileBranches& branches, Vec* x) const {
#ifdef GRT_INT16
    if (mixer.stages) {
      const int64_t g = mixer.group_size, group_count = branches.hidden_size / (2 * g);
      const Vec inverse_norm = compute_inverse_norms(x, branches.hidden_size);
      Vec buffer[2 * 16 * kInt16TileWidth];  // a mixer group has at most 16 pairs
      // A group's g + 2 rows fit in the 2g rows of `state` that correspond to it.
      const auto get_group = [&](int64_t i) { return Int16Tile{as_floats(branches.state + 2 * g * i), kLanes, g}; };
      for (int64_t i = 0; i < group_count; ++i)
        get_group(i).quantize_normalized(0, x + 2 * g * i, job.norms[1] + 2 * g * i, inverse_norm, buffer);
      for (int64_t k = 0; k < mixer.stage_count; ++k)
        for (int64_t i = 0; i < group_count; ++i) mixer.run_stage<1>(i, k, get_group(i), get_group(i), buffer);
      for (int64_t i = 0; i < group_count; ++i) get_group(i).add_to(0, job.gates[1], x + 2 * g * i);
      return;
    }
#endif
    branches.add_mixer(x);
  }
};
