// Loads and stores of any dtype, and the scalar functions. All arithmetic is float32.

namespace grt {
namespace gpu {

typedef GRT_GLOBAL const void* Input;
typedef GRT_GLOBAL void* Output;

// Every thread takes the same branch. Scalar accesses need no vector alignment, so any storage offset is valid.
GRT_FN float load_element(Input tensor, Index i, int dtype) {
  if (dtype == kFloat32) return ((GRT_GLOBAL const float*)tensor)[i];
  const unsigned short bits = ((GRT_GLOBAL const unsigned short*)tensor)[i];
  return dtype == kFloat16 ? from_half(bits) : from_bits((unsigned)bits << 16);
}

// Round to nearest, ties to even.
GRT_FN unsigned short to_bfloat(float value) {
  const unsigned bits = to_bits(value);
  if ((bits & 0x7fffffffu) > 0x7f800000u) return 0x7fc0;  // rounding could turn a NaN into an infinity or zero
  return (unsigned short)((bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16);
}

GRT_FN void store_element(Output tensor, Index i, int dtype, float value) {
  if (dtype == kFloat32)
    ((GRT_GLOBAL float*)tensor)[i] = value;
  else
    ((GRT_GLOBAL unsigned short*)tensor)[i] = dtype == kFloat16 ? to_half(value) : to_bfloat(value);
}

GRT_FN void accumulate_gradient(Output gradient, Index i, float value) {
  atomic_add((GRT_GLOBAL float*)gradient + i, value);
}

GRT_FN float sum_components(Float4 x) { return (x[0] + x[1]) + (x[2] + x[3]); }

GRT_FN float abs_value(float x) { return from_bits(to_bits(x) & 0x7fffffffu); }

// Return max(sqrt(square), min_value). NaN propagates.
GRT_FN float safe_sqrt(float square, float min_value) {
  return square < min_value * min_value ? min_value : precise_sqrt(square);
}

// log(1 + e^x) = max(x, 0) + 2 atanh(w), with w = e / (2 + e) <= 1/3 and e = exp(-|x|). Metal has no log1p.
GRT_FN float softplus(float x) {
  const float e = precise_exp(-abs_value(x));
  const float w = e / (2.0f + e);
  float series = 0.0f;
  for (int power = 15; power > 0; power -= 2) series = series * (w * w) + 1.0f / (float)power;
  return (x > 0.0f ? x : 0.0f) + 2.0f * w * series;
}

GRT_FN float sigmoid(float x) {
  const float e = precise_exp(-abs_value(x));
  return (x > 0.0f ? 1.0f : e) / (1.0f + e);
}

// The absolute error is about 1e-7. The result is an angle, so its relative error does not matter.
GRT_FN Float4 fast_tanh(Float4 x) {
  Float4 result = x;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float e = fast_exp(-2.0f * abs_value(x[i]));
    const float abs_tanh = fast_divide(1.0f - e, 1.0f + e);
    result[i] = x[i] < 0.0f ? -abs_tanh : abs_tanh;
  }
  return result;
}

// Taylor series, within 3e-8 for |x| <= 1.
GRT_FN Float4 taylor_sin(Float4 x) {
  const Float4 y = x * x;
  return x + x * y * (splat(-1.0f / 6) + y * (splat(1.0f / 120) + y * (splat(-1.0f / 5040) + y * (1.0f / 362880))));
}

GRT_FN Float4 taylor_cos(Float4 x) {
  const Float4 y = x * x;
  const Float4 tail = splat(-1.0f / 720) + y * (splat(1.0f / 40320) + y * (-1.0f / 3628800));
  return splat(1.0f) + y * (splat(-0.5f) + y * (splat(1.0f / 24) + y * tail));
}

struct Normal {
  float cdf, pdf;
};

// For r >= 0, within 1e-7 (Abramowitz and Stegun, 26.2.17). Metal has no erf.
GRT_FN Normal evaluate_normal(float r) {
  const float pdf = 0.398942280f * fast_exp(-0.5f * r * r);
  const float t = fast_divide(1.0f, 1.0f + 0.2316419f * r);
  const float tail =
      t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  return {1.0f - pdf * tail, pdf};
}

}  // namespace gpu
}  // namespace grt
