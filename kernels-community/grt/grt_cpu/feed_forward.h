// The feed-forward: pad with zeros, the plain cascade `expand`, RadialGELU, the plain cascade `contract`, and keep the
// first D. RadialGELU multiplies a pair of radius r by gelu(r) / (r + 1e-8).
//
// Tiles are one vector wide, so that they fit in L1. No matrix product here would gain from wider ones.
#pragma once

enum Cascade { kExpand, kContract };

// Counts the pairs of a stage that affect the result: in `expand` those with a nonzero input, and in `contract` those
// that the output depends on.
GRT_INLINE int64_t count_live_pairs(const FeedForwardShape& shape, Cascade cascade, int64_t stage) {
  const int64_t level_count = shape.level_count, round_start = stage - stage % level_count;
  const int64_t max_level =
      cascade == kExpand ? min(stage, level_count - 1) : min(shape.stage_count - round_start, level_count) - 1;
  return -(-shape.hidden_size / 2 >> max_level) << max_level;  // rounded up to a multiple of the stride
}

// Counts the stages from `stage` on that run_fused_stages can run together.
GRT_INLINE int64_t count_fused_stages(const FeedForwardShape& shape, int64_t stage) {
  return min(3, min(shape.stage_count - stage, shape.level_count - stage % shape.level_count));
}

// Consecutive stages with doubling strides mix rows only within sets of 2^stage_count rows, `stride` apart. Returns the
// first row of a set.
GRT_INLINE int64_t get_first_row(int64_t set, int64_t stride, int64_t stage_count) {
  return ((set & -stride) << stage_count) + (set & (stride - 1));
}

// Returns the index, in each of those stages, of pair p of a set.
GRT_INLINE int64_t get_pair_index(int64_t set, int64_t p, int64_t stride, int64_t stage_count) {
  return get_first_row(set, stride, stage_count - 1) + p * stride;
}

// Runs such stages with each set in registers. transforms.get<Stages>(stage, stride, set, k, p) is the 2 x 2 transform
// of pair p of the set in stage `stage + k`.
template <int Stages, class Transforms>
void run_fused_stages(const FeedForwardShape& shape, Cascade cascade, int64_t stage, const Transforms& transforms,
                      Vec* state) {
  constexpr int kRows = 1 << Stages;
  const int64_t stride = get_stride(stage, shape.level_count);
  const int64_t set_count = 2 * count_live_pairs(shape, cascade, stage + Stages - 1) / kRows;
  for (int64_t set = 0; set < set_count; ++set) {
    Vec x[kRows], *rows = state + get_first_row(set, stride, Stages);
    GRT_UNROLLED_FOR(i, kRows) x[i] = rows[i * stride];
    GRT_UNROLLED_FOR(k, Stages) GRT_UNROLLED_FOR(p, kRows / 2) {
      Vec &a = x[get_low_row(p, 1 << k)], &b = x[get_low_row(p, 1 << k) + (1 << k)];
      const Pair y = transforms.template get<Stages>(stage, stride, set, k, p).apply({a, b});
      a = y.a, b = y.b;
    }
    GRT_UNROLLED_FOR(i, kRows) rows[i * stride] = x[i];
  }
}

template <class Transforms>
void run_plain_cascade(const FeedForwardShape& shape, Cascade cascade, const Transforms& transforms, Vec* state) {
  for (int64_t k = 0, count; k < shape.stage_count; k += count) {
    count = count_fused_stages(shape, k);
    const auto run = count == 3   ? run_fused_stages<3, Transforms>
                     : count == 2 ? run_fused_stages<2, Transforms>
                                  : run_fused_stages<1, Transforms>;
    run(shape, cascade, k, transforms, state);
  }
}

struct PairMatrixTransforms {
  const StageMatrices& matrices;

  template <int Stages>
  GRT_INLINE PairMatrix get(int64_t stage, int64_t stride, int64_t set, int k, int p) const {
    return matrices[stage + k][get_pair_index(set, p, stride, Stages)];
  }
};

// Applies RadialGELU to pairs [first, end), Count pairs at a time. With Scaled, row r is first multiplied by scales[r].
template <bool Scaled = false, int Count = GRT_REGISTERS / 4>
void apply_radial_gelu(const Vec* in, Vec* out, int64_t first, int64_t end, const float* scales = nullptr) {
  for (; first + Count <= end; first += Count) {
    Vec x[2 * Count], factor[Count];
    GRT_UNROLLED_FOR(i, 2 * Count) x[i] = Scaled ? in[2 * first + i] * scales[2 * first + i] : in[2 * first + i];
    GRT_UNROLLED_FOR(i, Count) factor[i] = safe_sqrt(x[2 * i] * x[2 * i] + x[2 * i + 1] * x[2 * i + 1]);
    compute_gelu_ratios(factor);
    GRT_UNROLLED_FOR(i, 2 * Count) out[2 * first + i] = x[i] * factor[i / 2];
  }
  if constexpr (Count > 1) apply_radial_gelu<Scaled, 1>(in, out, first, end, scales);
}

struct FeedForwardStages {
  const FeedForwardJob& job;
  const int64_t stage_count, pair_count, row_count, pitch;
  const StageMatrices matrices[2];

  explicit FeedForwardStages(const FeedForwardJob& job)
      : job(job),
        stage_count(job.shape.stage_count),
        pair_count(job.shape.active_size / 2),
        row_count(round_to_lanes(job.shape.active_size)),
        pitch(job.shape.intermediate_size / 2),
        matrices{{job.matrices[kExpand], job.angles[kExpand], job.scales[kExpand], pitch, stage_count, 0, pair_count},
                 {job.matrices[kContract], job.angles[kContract], job.scales[kContract], pitch, stage_count, 0,
                  pair_count}} {}

  void load_rows(Vec* tile, const float* source, int64_t first, int64_t token_count) const {
    const int64_t hidden_size = job.shape.hidden_size;
    load_tile(tile, 1, source + first * hidden_size, hidden_size, token_count, hidden_size);
    clear(tile + round_to_lanes(hidden_size), row_count - round_to_lanes(hidden_size));
  }

  void store_rows(const Vec* tile, int64_t first, int64_t token_count) const {
    store_tile(tile, 1, job.out + first * job.shape.hidden_size, job.shape.hidden_size, token_count,
               job.shape.hidden_size);
  }

  // `out` may alias `in`.
  void run_stage(Cascade cascade, int64_t stage, const Vec* in, Vec* out) const {
    const int64_t stride = get_stride(stage, job.shape.level_count),
                  live_count = count_live_pairs(job.shape, cascade, stage);
    const PairMatrix* stage_matrices = matrices[cascade][stage];
    for (int64_t p = 0; p < live_count; ++p)
      write_pair<1>(out, p, stride, 0, stage_matrices[p].apply(read_pair<1>(in, p, stride, 0)));
  }

  void run_in_place(Vec* state) const {
    run_plain_cascade(job.shape, kExpand, PairMatrixTransforms{matrices[kExpand]}, state);
    apply_radial_gelu(state, state, 0, pair_count);
    run_plain_cascade(job.shape, kContract, PairMatrixTransforms{matrices[kContract]}, state);
  }
};

void feed_forward_forward(const FeedForwardJob& job, int64_t begin, int64_t end) {
  const FeedForwardStages pass(job);
  Scratch<Vec> state(pass.row_count);
  for (int64_t first = begin; first < end; first += kLanes) {
    pass.load_rows(state, job.x, first, end - first);
    pass.run_in_place(state);
    pass.store_rows(state, first, end - first);
  }
}

struct FeedForwardBackward : FeedForwardStages {
  Scratch<Vec> states{2 * (stage_count + 1) * row_count}, grad{row_count};
  StageGradients gradients[2]{{job.grad_angles[kExpand], job.grad_scales[kExpand], pitch},
                              {job.grad_angles[kContract], job.grad_scales[kContract], pitch}};

  // Rows beyond the live pairs of `expand` are never written, and must read as zero.
  explicit FeedForwardBackward(const FeedForwardJob& job) : FeedForwardStages(job) {
    clear(states, (stage_count + 1) * row_count);
  }

  Vec* get_stage_input(Cascade cascade, int64_t stage) const {
    return states + (cascade * (stage_count + 1) + stage) * row_count;
  }

  void cascade_backward(Cascade cascade) {
    Vec* state_grad = grad;
    for (int64_t k = stage_count - 1; k >= 0; --k) {
      const int64_t stride = get_stride(k, job.shape.level_count), live_count = count_live_pairs(job.shape, cascade, k);
      const PairMatrix* stage_matrices = matrices[cascade][k];
      const Vec* in = get_stage_input(cascade, k);
      for (int64_t p = 0; p < live_count; ++p) {
        const PairMatrix matrix = stage_matrices[p];
        const Pair x = read_pair<1>(in, p, stride, 0), dy = read_pair<1>(state_grad, p, stride, 0);
        const Pair y = matrix.apply(x), dx = matrix.apply_transposed(dy);
        write_pair<1>(state_grad, p, stride, 0, dx);
        gradients[cascade].record(k, p, live_count, compute_angle_grad(x, dx), {y.a * dy.a, y.b * dy.b});
      }
    }
  }

  void radial_gelu_backward(const Vec* in) {
    Vec* state_grad = grad;
    for (int64_t i = 0, end = 2 * pair_count; i < end; i += 2) {
      const Vec a = in[i], b = in[i + 1], r = safe_sqrt(a * a + b * b), inverse = 1.0f / (r + 1e-8f);
      const Normal normal = evaluate_normal(r);
      const Vec factor = normal.cdf * r * inverse;
      const Vec slope_over_r = (normal.density + normal.cdf * 1e-8f * inverse / r) * inverse;
      const Vec radial = (a * state_grad[i] + b * state_grad[i + 1]) * slope_over_r;
      state_grad[i] = state_grad[i] * factor + a * radial, state_grad[i + 1] = state_grad[i + 1] * factor + b * radial;
    }
  }

  void run(int64_t first, int64_t token_count) {
    load_rows(states, job.x, first, token_count);
    for (int64_t k = 0; k < stage_count; ++k)
      run_stage(kExpand, k, get_stage_input(kExpand, k), get_stage_input(kExpand, k + 1));
    apply_radial_gelu(get_stage_input(kExpand, stage_count), get_stage_input(kContract, 0), 0, pair_count);
    for (int64_t k = 0; k + 1 < stage_count; ++k)
      run_stage(kContract, k, get_stage_input(kContract, k), get_stage_input(kContract, k + 1));
    load_rows(grad, job.grad, first, token_count);
    cascade_backward(kContract);
    radial_gelu_backward(get_stage_input(kExpand, stage_count));
    cascade_backward(kExpand);
    store_rows(grad, first, token_count);
  }
};

void feed_forward_backward(const FeedForwardJob& job, int64_t begin, int64_t end) {
  FeedForwardBackward pass(job);
  for (int64_t first = begin; first < end; first += kLanes) pass.run(first, end - first);
  for (int cascade = 0; cascade < 2; ++cascade)
    pass.gradients[cascade].finish(job.scales[cascade], pass.stage_count, pass.pair_count);
}
