// cos(tanh(z)) and sin(tanh(z)) in fixed point, to about 3e-4, by piecewise polynomials whose coefficients are looked
// up with shuffles. z is in Q13, so it saturates at +-4, where tanh is within 7e-4 of +-1.
#pragma once

constexpr float kQ13One = 8192.0f;
// The results are multiplied by this, because Q15 cannot hold 1.
constexpr float kRotationGain = 0.999f;

struct Int16Pair {
  Shorts a, b;
};

class RotationTable {
 public:
  // Interpolates each segment at its Chebyshev nodes, as a polynomial of t in [-1, 1).
  void initialize() {
    for (int slot = 0; slot < 2 * kLanes; ++slot) {
      const int segment = kIsSigned ? (slot + 16) % 32 - 16 : slot % 8;
      double nodes[kTermCount], sums[2][kTermCount] = {};
      for (int i = 0; i < kTermCount; ++i) nodes[i] = cos(3.141592653589793 * (i + 0.5) / kTermCount);
      for (int i = 0; i < kTermCount; ++i) {
        double basis[kTermCount] = {1};  // the Lagrange polynomial of node i
        for (int other = 0; other < kTermCount; ++other)
          for (int d = kTermCount - 1; other != i && d >= 0; --d)
            basis[d] = ((d ? basis[d - 1] : 0) - nodes[other] * basis[d]) / (nodes[i] - nodes[other]);
        const double angle = tanh((segment + 0.5 + nodes[i] / 2) * (1 << kFractionBits) / kQ13One);
        for (int d = 0; d < kTermCount; ++d) sums[0][d] += cos(angle) * basis[d], sums[1][d] += sin(angle) * basis[d];
      }
      for (int function = 0; function < 2; ++function)
        for (int d = 0; d < kTermCount; ++d)
          coefficients_[function][d][slot] = lrint(sums[function][d] * kRotationGain * kQ15One);
    }
  }

  // Returns kRotationGain * (cos, sin) of tanh(z), in Q15.
  GRT_INLINE Int16Pair evaluate(Shorts z) const {
    const UnsignedShorts position = (UnsignedShorts)(kIsSigned ? z : saturating_abs(z));
    const UnsignedShorts segment = position >> kFractionBits;
    const Shorts t = (Shorts)(position << (16 - kFractionBits) ^ 0x8000);
    Shorts values[2];
    GRT_UNROLLED_FOR(function, 2) {
      values[function] = look_up(coefficients_[function][kTermCount - 1], segment);
      GRT_UNROLLED_FOR(i, kTermCount - 1)
      values[function] =
          multiply_q15(values[function], t) + look_up(coefficients_[function][kTermCount - 2 - i], segment);
    }
    return {values[0], kIsSigned ? values[1] : apply_sign(values[1], z)};
  }

 private:
  // AVX-512 indexes 32 quadratic segments of z. A 16-byte shuffle indexes 8 cubic segments of |z|.
  static constexpr bool kIsSigned = kLanes == 16;
  static constexpr int kTermCount = kIsSigned ? 3 : 4, kFractionBits = kIsSigned ? 11 : 12;

  static GRT_INLINE Shorts look_up(Shorts table, UnsignedShorts index) {
#if GRT_LANES == 16
    return (Shorts)_mm512_permutexvar_epi16((Register)index, (Register)table);
#elif GRT_LANES == 8
    return (Shorts)_mm256_shuffle_epi8((Register)table, (Register)(index * 0x0202 + 0x0100));
#else
    return (Shorts)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)(index * 0x0202 + 0x0100));
#endif
  }

#ifdef __aarch64__
  static GRT_INLINE Shorts saturating_abs(Shorts x) { return vqabsq_s16(x); }
#else
  static GRT_INLINE Shorts saturating_abs(Shorts x) {
    return (Shorts)GRT_INTRINSIC(min_epu16)(GRT_INTRINSIC(abs_epi16)((Register)x), GRT_INTRINSIC(set1_epi16)(32767));
  }
#endif

  static GRT_INLINE Shorts apply_sign(Shorts x, Shorts sign) {
#if GRT_LANES == 8
    return (Shorts)_mm256_sign_epi16((Register)x, (Register)sign);
#else
    return sign < 0 ? -x : x;
#endif
  }

  Shorts coefficients_[2][kTermCount];  // [cos or sin][power of t][segment]
};
