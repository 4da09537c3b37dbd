// Common to all cascade stages: pair indexing, and the static rotation and gains of a pair as one 2 x 2 matrix.
#pragma once

GRT_INLINE int64_t get_stride(int64_t stage, int64_t level_count) { return int64_t{1} << (stage % level_count); }

// Returns the first row of `pair`: (pair / stride) * 2 * stride + pair % stride, for a power-of-two stride. The second
// row is `stride` rows later.
GRT_INLINE int64_t get_low_row(int64_t pair, int64_t stride) { return pair + (pair & -stride); }

template <int Width>
GRT_INLINE Pair read_pair(const Vec* tile, int64_t pair, int64_t stride, int j) {
  const Vec* low = tile + get_low_row(pair, stride) * Width + j;
  return {low[0], low[stride * Width]};
}

template <int Width>
GRT_INLINE void write_pair(Vec* tile, int64_t pair, int64_t stride, int j, Pair value) {
  Vec* low = tile + get_low_row(pair, stride) * Width + j;
  low[0] = value.a;
  low[stride * Width] = value.b;
}

struct PairMatrix {
  float aa, ab, ba, bb;
  GRT_INLINE Pair apply(Pair x) const { return {aa * x.a + ab * x.b, ba * x.a + bb * x.b}; }
  GRT_INLINE Pair apply_transposed(Pair x) const { return {aa * x.a + ba * x.b, ab * x.a + bb * x.b}; }
};

// Reads stage k at angles[k * pitch] and scales[2 * k * pitch].
// Writes it at matrices[k * round_to_lanes(pair_count)].
void compute_matrices(const float* angles, const float* scales, int64_t pitch, int64_t stage_count, int64_t pair_count,
                      PairMatrix* matrices) {
  for (int64_t k = 0; k < stage_count; ++k)
    for (int64_t p = 0; p < pair_count; p += kLanes) {
      const Pair unit = cos_sin(load(angles + k * pitch + p, pair_count - p));
      const Pair raw = load_pairs(scales + 2 * (k * pitch + p), pair_count - p);
      const Vec low = softplus(raw.a), high = softplus(raw.b);
      const Vec aa = low * unit.a, ab = -low * unit.b, ba = high * unit.b, bb = high * unit.a;
      float* target = &matrices[k * round_to_lanes(pair_count) + p].aa;
      store_pairs(target, {zip_low(aa, ba), zip_low(ab, bb)}, kLanes);
      store_pairs(target + 2 * kLanes, {zip_high(aa, ba), zip_high(ab, bb)}, kLanes);
    }
}

// The matrices of pairs [first, first + pair_count) of a cascade with `pitch` pairs a stage. Unless `precomputed` holds
// those of the whole cascade, they are computed on each call, so they are never stale.
class StageMatrices {
 public:
  StageMatrices(const float* precomputed, const float* angles, const float* scales, int64_t pitch, int64_t stage_count,
                int64_t first, int64_t pair_count)
      : pitch_(round_to_lanes(precomputed ? pitch : pair_count)),
        storage_(precomputed ? 0 : stage_count * pitch_),
        matrices_(precomputed ? reinterpret_cast<const PairMatrix*>(precomputed) + first : storage_) {
    if (!precomputed) compute_matrices(angles + first, scales + 2 * first, pitch, stage_count, pair_count, storage_);
  }

  const PairMatrix* operator[](int64_t stage) const { return matrices_ + stage * pitch_; }

 private:
  int64_t pitch_;
  Scratch<PairMatrix> storage_;
  const PairMatrix* matrices_;
};

// Accumulates the gradients of the angles and scales, in the layout of the weights.
class StageGradients {
 public:
  StageGradients(float* angles, float* scales, int64_t pitch) : angles_(angles), scales_(scales), pitch_(pitch) {}

  // Records a pair's per-lane gradients of its angle and log gains. Pairs must arrive in order. Every kLanes pairs they
  // are reduced across lanes, while still in L1.
  GRT_INLINE void record(int64_t stage, int64_t pair, int64_t pair_count, Vec angle, Pair gains) {
    const int64_t slot = pair & (kLanes - 1);
    angle_sums_[slot] = angle;
    gain_sums_[2 * slot] = gains.a;
    gain_sums_[2 * slot + 1] = gains.b;
    if (slot == kLanes - 1 || pair == pair_count - 1) add_recorded(stage * pitch_ + pair - slot, slot + 1);
  }

  // Converts the accumulated gradients of the log gains to gradients of the scales.
  void finish(const float* scales, int64_t stage_count, int64_t pair_count) {
    for (int64_t k = 0; k < stage_count; ++k)
      for (int64_t i = 2 * k * pitch_, end = i + 2 * pair_count; i < end; i += kLanes)
        store(scales_ + i, load(scales_ + i, end - i) * differentiate_log_softplus(load(scales + i, end - i)), end - i);
  }

 private:
  __attribute__((noinline)) void add_recorded(int64_t offset, int64_t pair_count) {
    add_row_sums(angles_ + offset, angle_sums_, pair_count);
    add_row_sums(scales_ + 2 * offset, gain_sums_, 2 * pair_count);
  }

  float *angles_, *scales_;
  int64_t pitch_;
  Vec angle_sums_[kLanes] = {}, gain_sums_[2 * kLanes] = {};
};
