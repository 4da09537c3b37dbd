// One stage of the coupled cascade: for each group of g pairs (a, b) whose next pair is (a', b'):
//
//   f = [ a^2 + b^2 | a | b | c ]      c = a b' - b a' in a projection, a a' - b b' in the mixer
//   offset = tanh(f @ coupling / (|f| + eps))
//   (a, b) <- gains * rotate((a, b), angle + offset)
#pragma once

// The arithmetic of a stage. Bfloat16Math in bfloat16.h is the alternative.
struct Float32Math {
  static constexpr bool kIsFloat32 = true;
  static GRT_INLINE Vec compute_tanh(Vec x) { return tanh_lanes(x); }
  static GRT_INLINE Pair compute_cos_sin(Vec angle) { return cos_sin_small(angle); }
};

struct CoupledStages {
  const CascadeJob& job;
  const int64_t group_size, pair_count, row_count, total_pair_count;  // row_count: span_size, padded
  const StageMatrices matrices;
  Scratch<Vec> features;

  explicit CoupledStages(const CascadeJob& job)
      : job(job),
        group_size(job.shape.group_size),
        pair_count(job.shape.span_size / 2),
        row_count(round_to_lanes(job.shape.span_size)),
        total_pair_count(job.shape.hidden_size / 2),
        matrices(job.matrices, job.angles, job.scales, total_pair_count, job.shape.stage_count, job.column / 2,
                 pair_count),
        features(4 * group_size * kMaxTileWidth) {}

  // Returns the offset of the [4g, g] coupling matrix of the group that starts at `pair`.
  int64_t get_coupling_offset(int64_t stage, int64_t pair) const {
    return (stage * total_pair_count + job.column / 2 + pair) * 4 * group_size;
  }

  // Returns the offset of the next coupling matrix, for the engine to prefetch: a single text reads each only once.
  int64_t get_next_coupling_offset(int64_t stage, int64_t pair) const {
    return pair + group_size < pair_count ? get_coupling_offset(stage, pair + group_size)
                                          : get_coupling_offset((stage + 1) % job.shape.stage_count, 0);
  }

  // Prefetches 1 / stage_count of the tile of `tensor` that starts at token `first`.
  GRT_INLINE void prefetch_slice(const float* tensor, int64_t first, int64_t stage) const {
    const int64_t slice_size = kMaxTileWidth * kLanes / job.shape.stage_count + 1,
                  slice_begin = min(first + stage * slice_size, job.shape.token_count - 1);
    prefetch(tensor + slice_begin * job.shape.hidden_size + job.column, job.shape.hidden_size,
             min(slice_size, job.shape.token_count - slice_begin), 2 * pair_count);
  }

  Vec invert_length(Vec length) const { return 1.0f / (length + (job.shape.mixer ? 1e-2f : 1e-6f)); }

  template <int Width, bool Mixer>
  GRT_INLINE void write_features_for(const Vec* state, int64_t first, int64_t stride, Vec (&length)[Width]) const {
    const int64_t g = group_size, block = g * Width;
    Vec* f = features;
    Pair x[Width];
    Vec squares[Width] = {}, crosses[Width] = {};
    GRT_UNROLL
    for (int j = 0; j < Width; ++j) x[j] = read_pair<Width>(state, first, stride, j);
    for (int64_t p = 1; p <= g; ++p) GRT_UNROLL
    for (int j = 0; j < Width; ++j, ++f) {
      const Pair next = read_pair<Width>(state, p < g ? first + p : first, stride, j);
      const Vec square = x[j].a * x[j].a + x[j].b * x[j].b;
      const Vec cross = Mixer ? x[j].a * next.a - x[j].b * next.b : x[j].a * next.b - x[j].b * next.a;
      f[0] = square, f[3 * block] = cross;
      f[block] = x[j].a, f[2 * block] = x[j].b;
      squares[j] += square * square + square;
      crosses[j] += cross * cross;
      x[j] = next;
    }
    GRT_UNROLL
    for (int j = 0; j < Width; ++j) length[j] = safe_sqrt(squares[j] + crosses[j]);
  }

  template <int Width>
  GRT_INLINE void write_features(const Vec* state, int64_t first, int64_t stride, Vec (&length)[Width]) const {
    job.shape.mixer ? write_features_for<Width, true>(state, first, stride, length)
                    : write_features_for<Width, false>(state, first, stride, length);
  }

  // Runs one stage, and writes f @ coupling to `preactivation` and its tanh to `offsets`, one row for each pair. `out`
  // may alias `in`, and `offsets` may alias `preactivation`.
  template <int Width, class Math = Float32Math>
  __attribute__((noinline)) void run_stage(int64_t stage, const Vec* in, Vec* out, Vec* preactivation, Vec* offsets,
                                           const Math& math = {}) const {
    const int64_t g = group_size, stride = get_stride(stage, job.shape.level_count);
    const Vec *a = features + g * Width, *b = a + g * Width;
    for (int64_t first = 0; first < pair_count; first += g, preactivation += g * Width, offsets += g * Width) {
      Vec scale[Width];
      write_features<Width>(in, first, stride, scale);
      GRT_UNROLL
      for (int j = 0; j < Width; ++j) scale[j] = invert_length(scale[j]);
      if constexpr (Math::kIsFloat32) {
        multiply_tile<Width>(Matrix<true>{job.couplings + get_coupling_offset(stage, first), g}, features,
                             preactivation, g, 4 * g);
      } else {
        math.multiply(stage, first, features, preactivation);
      }
      // Two short loops have more instruction-level parallelism than one long dependency chain.
      for (int64_t i = 0; i < g * Width; i += Width) GRT_UNROLL
      for (int j = 0; j < Width; ++j) offsets[i + j] = math.compute_tanh(preactivation[i + j] * scale[j]);
      const PairMatrix* stage_matrices = matrices[stage] + first;
      const float* next_coupling = job.couplings + get_next_coupling_offset(stage, first);
      for (int64_t p = 0; p < g; ++p) {
        if (job.matrices) prefetch(next_coupling + p * 4 * g, 0, 1, 4 * g);
        const PairMatrix matrix = stage_matrices[p];
        GRT_UNROLL
        for (int j = 0; j < Width; ++j) {
          const int64_t i = p * Width + j;
          write_pair<Width>(out, first + p, stride, j,
                            matrix.apply(rotate({a[i], b[i]}, math.compute_cos_sin(offsets[i]))));
        }
      }
    }
  }
};
