// The three matrix products of a coupled stage in mixed precision, for training with AVX-512 BF16. Operands are
// rounded to bfloat16, two to a lane, and sums are float32. That doubles the rate of the products.
#pragma once

// The instructions are inline assembly, so that nothing else is compiled for AVX-512 BF16.
#if GRT_LANES == 16
// Returns the 16 values of `first`, followed by the 16 of `second`.
GRT_INLINE Vec concatenate_bfloat16(Vec first, Vec second) {
  Vec packed;
  __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(packed) : "v"(first), "v"(second));
  return packed;
}

// Returns low[i] and high[i] in lane i.
#define GRT_INTERLEAVE_WORDS(i) (0x00100000u + (i) * 0x00010001u)
GRT_INLINE Vec interleave_bfloat16(Vec low, Vec high) {
  const Bits indices{GRT_EACH_LANE(GRT_INTERLEAVE_WORDS)};
  return (Vec)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)concatenate_bfloat16(low, high));
}

// A matrix whose entries each hold two bfloat16 values, for two steps of a product's depth.
template <bool Transposed>
struct Bfloat16Matrix : Matrix<Transposed> {
  static GRT_INLINE Vec add_product(Vec sum, const float* entry, Vec row) {
    uint32_t both;
    memcpy(&both, entry, sizeof(both));
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(row), "v"(Bits{} + both));
    return sum;
  }
};

class Bfloat16Math {
 public:
  static constexpr bool kIsFloat32 = false;
  static constexpr int kWidth = 2;  // the only tile width that it supports

  // These approximations have errors of about 1e-4, which is small beside those of bfloat16.
  static GRT_INLINE Vec compute_tanh(Vec x) {
    return 1.0f - 2.0f * (Vec)_mm512_rcp14_ps(exp2_scaled<true>(clamp(x, 10.0f), 2 * kLog2E) + 1.0f);
  }

  static GRT_INLINE Pair compute_cos_sin(Vec angle) {
    const Vec s = angle * angle;
    return {(3.9708e-2f * s - 0.499356f) * s + 1.0f, ((7.984e-3f * s - 0.166511f) * s + 1.0f) * angle};
  }

  // Packs the couplings of the job's span, if the job allows bfloat16 and its groups are whole vectors.
  explicit Bfloat16Math(const CascadeJob& job)
      : g_(job.shape.group_size),
        stage_size_(2 * g_ * job.shape.span_size / 2),
        is_enabled_(job.shape.allow_bfloat16 && g_ % kLanes == 0),
        forward_(is_enabled_ ? job.shape.stage_count * stage_size_ : 0),
        backward_(is_enabled_ && job.grad ? job.shape.stage_count * stage_size_ : 0),
        operands_(is_enabled_ ? 6 * g_ : 0) {
    for (int64_t k = 0; is_enabled_ && k < job.shape.stage_count; ++k)
      for (int64_t first = 0; first < job.shape.span_size / 2; first += g_)
        pack(job.couplings + (k * job.shape.hidden_size / 2 + job.column / 2 + first) * 4 * g_, get_offset(k, first));
  }

  bool is_enabled() const { return is_enabled_; }

  // Writes features @ coupling, for the group that starts at pair `first` of the span.
  void multiply(int64_t stage, int64_t first, const Vec* features, Vec* out) const {
    interleave_rows(features, 4 * g_);
    multiply_tile<kWidth>(Bfloat16Matrix<true>{forward_ + get_offset(stage, first), g_}, operands_, out, g_, 2 * g_);
  }

  // Given the gradient of that product, writes the gradient of the features and adds to that of the coupling.
  __attribute__((noinline)) void multiply_backward(int64_t stage, int64_t first, const Vec* features, const Vec* grad,
                                                   Vec* grad_features, float* grad_coupling) const {
    const int64_t g = g_;
    // The sum over tokens takes two adjacent tokens from each lane.
    Vec *feature_rows = operands_, *grad_rows = feature_rows + 4 * g, *token_rows = grad_rows + g;
    for (int64_t r = 0; r < g; ++r) grad_rows[r] = concatenate_bfloat16(grad[2 * r], grad[2 * r + 1]);
    for (int64_t c = 0; c < g; c += kLanes)
      transpose_block(as_floats(grad_rows + c), kLanes, as_floats(token_rows) + c, g, false);
    for (int64_t r = 0; r < 4 * g; ++r) feature_rows[r] = concatenate_bfloat16(features[2 * r], features[2 * r + 1]);
    for (int64_t c = 0; c < g; c += kLanes)
      multiply_rows<1, true, Bfloat16Matrix<false>, 16>({as_floats(feature_rows), kLanes}, as_floats(token_rows) + c, g,
                                                        grad_coupling + c, g, 4 * g, kLanes);
    interleave_rows(grad, g);
    multiply_tile<kWidth>(Bfloat16Matrix<true>{backward_ + get_offset(stage, first), 4 * g}, operands_, grad_features,
                          4 * g, g / 2);
  }

 private:
  int64_t get_offset(int64_t stage, int64_t first) const { return stage * stage_size_ + 2 * g_ * first; }

  // Packs a [4g, g] matrix as [2g][g] pairs of rows, and for the backward pass as [g / 2][4g] pairs of columns.
  void pack(const float* coupling, int64_t offset) const {
    const int64_t g = g_;
    for (int64_t row = 0; row < 4 * g; row += 2)
      for (int64_t c = 0; c < g; c += kLanes) {
        const Vec even = load(coupling + row * g + c), odd = load(coupling + (row + 1) * g + c);
        store(forward_ + offset + row / 2 * g + c, interleave_bfloat16(even, odd));
        const Bits columns = (Bits)concatenate_bfloat16(even, odd);
        for (int i = 0; backward_ && i < kLanes; ++i) {
          const uint32_t both = columns[i];
          memcpy(backward_ + offset + (c / 2 + i % 8) * 4 * g + row + i / 8, &both, sizeof(both));
        }
      }
  }

  // Packs rows 2i and 2i + 1 of a tile into row i of operands_.
  GRT_INLINE void interleave_rows(const Vec* tile, int64_t row_count) const {
    Vec* out = operands_;
    for (const Vec* end = tile + row_count * kWidth; tile < end; tile += 2 * kWidth, out += kWidth)
      GRT_UNROLLED_FOR(j, kWidth) out[j] = interleave_bfloat16(tile[j], tile[kWidth + j]);
  }

  const int64_t g_, stage_size_;
  const bool is_enabled_;
  Scratch<float> forward_, backward_;
  Scratch<Vec> operands_;
};
#endif
