// Elementary functions of vectors, accurate to about 1e-7, or as stated in the int16 variants. The polynomials are
// minimax fits on the stated ranges.
#pragma once

constexpr float kLog2E = 1.44269504f;
// Adding this to a float rounds it to an integer, which the low mantissa bits of the sum then hold.
constexpr float kRoundingBias = 12582912.0f;

GRT_INLINE Vec sqrt_lanes(Vec x) {
#if GRT_LANES == 16
  return _mm512_sqrt_ps(x);
#elif GRT_LANES == 8
  return _mm256_sqrt_ps(x);
#elif defined(__x86_64__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// Compute 1 / x, x / y and sqrt(x) for x > 0. The relative error is 6e-5 in the AVX-512 int16 variant.
#if defined(GRT_INT16) && GRT_LANES == 16
GRT_INLINE Vec fast_reciprocal(Vec x) { return _mm512_rcp14_ps(x); }
GRT_INLINE Vec fast_divide(Vec x, Vec y) { return x * fast_reciprocal(y); }
GRT_INLINE Vec fast_sqrt(Vec x) { return x * _mm512_rsqrt14_ps(x); }
#else
GRT_INLINE Vec fast_reciprocal(Vec x) { return 1.0f / x; }
GRT_INLINE Vec fast_divide(Vec x, Vec y) { return x / y; }
GRT_INLINE Vec fast_sqrt(Vec x) { return sqrt_lanes(x); }
#endif

// Returns max(sqrt(square), min_root). The result is never zero, so gradients may divide by it.
GRT_INLINE Vec safe_sqrt(Vec square, float min_root = 1e-15f) {
  return fast_sqrt(clamp_min(square, min_root * min_root));
}

// Returns 2^(x * factor), for an exponent in [-126, 126]. With Approximate, the relative error is 1e-4.
template <bool Approximate = kInt16, class Factor>
GRT_INLINE Vec exp2_scaled(Vec x, Factor factor) {
  const Vec rounded = x * factor + kRoundingBias, r = x * factor - (rounded - kRoundingBias);  // r in [-0.5, 0.5]
  if constexpr (Approximate)
    return (((5.5006951e-2f * r + 0.24221476f) * r + 0.69328356f) * r + 1.0f) * (Vec)(((Bits)rounded + 127) << 23);
  const Vec high = (1.326472690e-3f * r + 9.671512661e-3f) * r + 5.550733744e-2f;
  const Vec power = ((high * r + 2.402224208e-1f) * r + 6.931469776e-1f) * r + 1.0f;
  return power * (Vec)(((Bits)rounded + 127) << 23);
}

// Returns e^x for x <= 0. It flushes to zero below e^-60, to avoid slow subnormal products later.
GRT_INLINE Vec exp_nonpositive(Vec x) { return x < -60.0f ? Vec{} : exp2_scaled(x, kLog2E); }

GRT_INLINE Vec tanh_lanes(Vec x) { return 1.0f - 2.0f / (exp2_scaled(clamp(x, 10.0f), 2 * kLog2E) + 1.0f); }

// `by` is the (cos, sin) of the rotation angle.
GRT_INLINE Pair rotate(Pair x, Pair by) { return {x.a * by.a - x.b * by.b, x.a * by.b + x.b * by.a}; }
GRT_INLINE Pair rotate_inverse(Pair x, Pair by) { return {x.a * by.a + x.b * by.b, x.b * by.a - x.a * by.b}; }

// Returns the gradient of the angle of a rotation, given its input x and the gradient of x.
GRT_INLINE Vec compute_angle_grad(Pair x, Pair grad) { return x.a * grad.b - x.b * grad.a; }

// Returns (cos, sin) of an angle in [-1, 1].
GRT_INLINE Pair cos_sin_small(Vec angle) {
  const Vec s = angle * angle;
  return {(((2.413824691e-5f * s - 1.388333976e-3f) * s + 4.166648336e-2f) * s - 4.999999812e-1f) * s + 1.0f,
          ((-1.928379006e-4f * s + 8.329797530e-3f) * s - 1.666659904e-1f) * (s * angle) + angle};
}

// Returns (cos, sin) of any angle.
GRT_INLINE Pair cos_sin(Vec angle) {
  const Vec rounded = angle * 0.636619772f + kRoundingBias, quadrant_count = rounded - kRoundingBias;
  // Cody-Waite reduction: pi / 2 is split in three, so that the first two products are exact without FMA.
  const Vec remainder =
      angle - quadrant_count * 1.5703125f - quadrant_count * 4.837512969970703125e-4f - quadrant_count * 7.54978995e-8f;
  const Pair unit = cos_sin_small(clamp(remainder, 1.0f));
  const Bits quadrant = (Bits)rounded;
  const auto odd = (quadrant & 1) == 1;
  const Bits sign = (quadrant & 2) << 30;
  return {(Vec)((Bits)(odd ? -unit.b : unit.a) ^ sign), (Vec)((Bits)(odd ? unit.a : unit.b) ^ sign)};
}

GRT_INLINE Vec softplus(Vec x) {
  // log(1 + e) is 2 atanh(e / (2 + e)), whose argument is at most 1/3.
  const Vec e = exp_nonpositive(x < 0.0f ? x : -x), u = e / (2.0f + e), s = u * u;
  return clamp_min(x, 0.0f) +
         u * ((((2.802445632e-1f * s + 2.799914164e-1f) * s + 4.002169902e-1f) * s + 6.666641313e-1f) * s + 2.0f);
}

// Returns the derivative of log(softplus(x)).
GRT_INLINE Vec differentiate_log_softplus(Vec x) {
  const Vec clamped = clamp_min(x, -30.0f), e = exp_nonpositive(x < 0.0f ? clamped : -x);
  return (x < 0.0f ? e : splat(1.0f)) / ((1.0f + e) * softplus(clamped));
}

struct Normal {
  Vec cdf, density;
};

// Evaluates the standard normal distribution at r >= 0 (Abramowitz and Stegun, 26.2.17).
GRT_INLINE Normal evaluate_normal(Vec r) {
  const Vec density = 0.398942280f * exp_nonpositive(-0.5f * r * r), t = 1.0f / (1.0f + 0.2316419f * r);
  const Vec tail = ((((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t + 0.319381530f) * t;
  return {1.0f - density * tail, density};
}

// Replaces each r >= 0 with gelu(r) / (r + 1e-8). The int16 variants use the normal CDF, accurate to 1e-4.
template <int Count>
GRT_INLINE void compute_gelu_ratios(Vec (&r)[Count]) {
  if constexpr (kInt16) {
    Vec p[Count];
    GRT_UNROLLED_FOR(i, Count) r[i] = clamp_max(r[i], splat(8.0f)), p[i] = 3.0162973e-3f * r[i] + 5.5265731e-3f;
    GRT_UNROLLED_FOR(i, Count) p[i] = p[i] * r[i] + 5.1428058e-2f;
    GRT_UNROLLED_FOR(i, Count) p[i] = p[i] * r[i] + 0.10821718f;
    GRT_UNROLLED_FOR(i, Count) p[i] = p[i] * r[i] + 1.0905239f;
    GRT_UNROLLED_FOR(squaring, 3) GRT_UNROLLED_FOR(i, Count) p[i] *= p[i];
    GRT_UNROLLED_FOR(i, Count) r[i] = 1.0f - fast_reciprocal(p[i]);
  } else {
    GRT_UNROLLED_FOR(i, Count) r[i] = evaluate_normal(r[i]).cdf * (r[i] / (r[i] + 1e-8f));
  }
}
