// The feed-forward for constant weights, with fast Givens rotations: row r of the state stands for its value times a
// precomputed scale, so a stage takes two multiplications for each pair instead of four.
#pragma once

// A 2 x 2 matrix with a unit diagonal.
struct UnitDiagonalMatrix {
  float ab, ba;
  GRT_INLINE Pair apply(Pair x) const { return {x.a + ab * x.b, x.b + ba * x.a}; }
};

// One cascade.
struct ScaledCascade {
  UnitDiagonalMatrix* matrices;  // in the order in which run_fused_stages reads them
  float* scales;                 // the scale of each row after the last stage
  int64_t pair_count;

  template <int Stages>
  GRT_INLINE UnitDiagonalMatrix get(int64_t stage, int64_t, int64_t set, int k, int p) const {
    return matrices[stage * pair_count + ((set * Stages + k) << (Stages - 1)) + p];
  }

  // Returns false if a scale is out of range, as it is when a gain is zero.
  bool pack(const FeedForwardShape& shape, const StageMatrices& source, Arena& arena) {
    pair_count = shape.active_size / 2;
    matrices = arena.allocate_array<UnitDiagonalMatrix>(shape.stage_count * pair_count);
    scales = arena.allocate_array<float>(shape.active_size);
    for (int64_t r = 0; r < shape.active_size; ++r) scales[r] = 1;
    UnitDiagonalMatrix* target = matrices;
    for (int64_t stage = 0, count; stage < shape.stage_count; stage += count) {
      count = count_fused_stages(shape, stage);
      const int64_t stride = get_stride(stage, shape.level_count);
      for (int64_t set = 0; set < shape.active_size >> count; ++set)
        for (int64_t k = 0; k < count; ++k)
          for (int64_t p = 0; p < 1 << (count - 1); ++p) {
            const int64_t pair = get_pair_index(set, p, stride, count), row = get_low_row(pair, stride << k);
            const PairMatrix m = source[stage + k][pair];
            float &a = scales[row], &b = scales[row + (stride << k)];
            const float next_a = m.aa * a, next_b = m.bb * b;
            if (!is_in_range(next_a) || !is_in_range(next_b)) return false;
            *target++ = {m.ab * b / next_a, m.ba * a / next_b};
            a = next_a, b = next_b;
          }
    }
    return true;
  }

  static bool is_in_range(float scale) { return fabsf(scale) > 1e-15f && fabsf(scale) < 1e15f; }
};

struct ScaledFeedForward {
  FeedForwardShape shape;
  ScaledCascade expand, contract;
  bool is_valid;

  // `job.matrices` must be set.
  void pack(const FeedForwardJob& job, Arena& arena) {
    const FeedForwardStages source(job);
    shape = job.shape;
    is_valid =
        expand.pack(shape, source.matrices[kExpand], arena) && contract.pack(shape, source.matrices[kContract], arena);
  }

  // Adds the feed-forward branch to the tile `x`. `state` has active_size vectors.
  void add_to(const BlockJob& job, Vec* x, Vec* state) const {
    const int64_t hidden_size = shape.hidden_size, pair_count = shape.active_size / 2;
    normalize_tile(x, job.norms[2], state, hidden_size);
    clear(state + hidden_size, shape.active_size - hidden_size);
    run_plain_cascade(shape, kExpand, expand, state);
    apply_radial_gelu<true>(state, state, 0, pair_count, expand.scales);
    run_plain_cascade(shape, kContract, contract, state);
    const float *scale = contract.scales, gate = job.gates[2];
    if (job.post_norms[2]) {
      for (int64_t c = 0; c < hidden_size; ++c) state[c] *= scale[c];
      add_branch(job, 2, x, state);
    } else {
      for (int64_t c = 0; c < hidden_size; ++c) x[c] += state[c] * scale[c] * gate;
    }
  }
};
