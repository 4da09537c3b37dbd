// The primitives of the int16 variants. Each 32-bit lane holds two int16 values of one token, so an instruction does
// twice the work of its float32 equivalent. Q15 is fixed point with 15 fractional bits.
#pragma once

typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));
typedef int16_t UnalignedShorts __attribute__((vector_size(4 * kLanes), aligned(2), may_alias));

constexpr float kQ15One = 32768.0f;
// The largest L2 norm of a quantized vector. The margin covers rounding errors.
constexpr float kMaxQuantizedNorm = 0.99f * kQ15One;
constexpr int kInt16TileWidth = 2;

GRT_INLINE Shorts load_shorts(const void* source) { return *static_cast<const UnalignedShorts*>(source); }
GRT_INLINE void store_shorts(void* target, Shorts value) { *static_cast<UnalignedShorts*>(target) = value; }

// Copies two int16 values to every lane.
GRT_INLINE Shorts broadcast_two(const int16_t* source) {
  uint32_t both;
  memcpy(&both, source, sizeof(both));
  return (Shorts)(Bits{} + both);
}

GRT_INLINE Shorts swap_halves(Shorts x) { return (Shorts)((Bits)x << 16 | (Bits)x >> 16); }

// Converts the two values of each lane to float.
GRT_INLINE Pair unpack_halves(Shorts x) {
  return {to_float((Integers)((Bits)x << 16) >> 16), to_float((Integers)x >> 16)};
}

// multiply_q15 returns round(x * y / 2^15). pack_halves rounds two floats to int16, with saturation.
//
// A DotSum accumulates x.low * y.low + x.high * y.high exactly, up to 2^31. A FastDotSum may round each product, and
// holds up to kMaxSum. kSumCount of either fit in the registers beside their operands.
#ifdef __aarch64__
GRT_INLINE Shorts multiply_q15(Shorts x, Shorts y) { return vqrdmulhq_s16(x, y); }

GRT_INLINE Shorts pack_halves(Vec low, Vec high) {
  const int16x4_t a = vqmovn_s32(vcvtnq_s32_f32(low)), b = vqmovn_s32(vcvtnq_s32_f32(high));
  return vzip1q_s16(vcombine_s16(a, a), vcombine_s16(b, b));
}

struct DotSum {
  static constexpr int kSumCount = 8;
  static constexpr float kMaxSum = 0x1p31f;
  int32x4_t low, high;

  GRT_INLINE void add(Shorts x, Shorts y) {
    low = vmlal_s16(low, vget_low_s16(x), vget_low_s16(y));
    high = vmlal_high_s16(high, x, y);
  }
  GRT_INLINE Vec get() const { return vcvtq_f32_s32(vpaddq_s32(low, high)); }
};

// Widening multiplications are no faster than float32 on NEON. SQRDMLAH does eight in one instruction.
struct FastDotSum {
  static constexpr int kSumCount = 16;
  static constexpr float kMaxSum = 0x1p30f;
  int16x8_t sum;

  GRT_INLINE void add(Shorts x, Shorts y) { __asm__("sqrdmlah %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(x), "w"(y)); }
  GRT_INLINE Vec get() const { return vcvtq_f32_s32(vpaddlq_s16(sum)) * kQ15One; }
};
#else
#if GRT_LANES == 16
typedef __m512i Register;
#define GRT_INTRINSIC(name) _mm512_##name
#else
typedef __m256i Register;
#define GRT_INTRINSIC(name) _mm256_##name
#endif

GRT_INLINE Shorts multiply_q15(Shorts x, Shorts y) {
  return (Shorts)GRT_INTRINSIC(mulhrs_epi16)((Register)x, (Register)y);
}

// The pack instruction puts four values of `low` and then four of `high` in each 128 bits.
#define GRT_INTERLEAVE_BYTES(i) (0x09080100u + (i) % 4 * 0x02020202u)

GRT_INLINE Shorts pack_halves(Vec low, Vec high) {
  const Register packed = GRT_INTRINSIC(packs_epi32)(GRT_INTRINSIC(cvtps_epi32)(low), GRT_INTRINSIC(cvtps_epi32)(high));
  return (Shorts)GRT_INTRINSIC(shuffle_epi8)(packed, (Register)Bits{GRT_EACH_LANE(GRT_INTERLEAVE_BYTES)});
}

struct DotSum {
  static constexpr int kSumCount = GRT_REGISTERS / 2;
  static constexpr float kMaxSum = 0x1p31f;
  Bits sum;

  GRT_INLINE void add(Shorts x, Shorts y) {
#if GRT_LANES == 16
    // With the intrinsic, Clang splits this into two instructions, and GCC copies the sum between registers.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#else
    sum += (Bits)_mm256_madd_epi16((Register)x, (Register)y);
#endif
  }
  GRT_INLINE Vec get() const { return to_float((Integers)sum); }
};

typedef DotSum FastDotSum;
#endif

// An int16 matrix whose entry (m, k) is the two values at data + m * row_stride + k * depth_stride.
struct Int16Matrix {
  const int16_t* data;
  int64_t row_stride, depth_stride;
};

// Sets out[m] = sum over k < depth of matrix(first_row + m, k) . in[k], where in[k] is Width vectors at
// in + k * in_stride lanes.
template <class Sum, int Rows, int Width>
GRT_INLINE void multiply_int16(const Int16Matrix& matrix, int64_t first_row, const float* in, int64_t in_stride,
                               int64_t depth, Vec (&out)[Rows][Width]) {
  Sum sums[Rows][Width];
  GRT_UNROLLED_FOR(m, Rows) GRT_UNROLLED_FOR(j, Width) sums[m][j] = Sum{};
  const int16_t* entries = matrix.data + first_row * matrix.row_stride;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < depth; ++k, in += in_stride, entries += matrix.depth_stride) {
    Shorts row[Width];
    GRT_UNROLLED_FOR(j, Width) row[j] = load_shorts(in + j * kLanes);
    GRT_UNROLLED_FOR(m, Rows) {
      const Shorts entry = broadcast_two(entries + m * matrix.row_stride);
      GRT_UNROLLED_FOR(j, Width) sums[m][j].add(row[j], entry);
    }
  }
  GRT_UNROLLED_FOR(m, Rows) GRT_UNROLLED_FOR(j, Width) out[m][j] = sums[m][j].get();
}

// Quantizes a matrix to packed[k][m][half] = get_value(m, k, half) / step, and returns the step. It is chosen so that
// the product of any row and a vector of norm kMaxQuantizedNorm fits in a Sum. A NaN value gives a NaN step.
template <class Sum, class Getter>
float quantize_matrix(int64_t row_count, int64_t depth, const Getter& get_value, int16_t* packed) {
  constexpr float kMaxValue = 32000, kMaxRowNorm = kMaxValue * (Sum::kMaxSum / 0x1p30f);
  float step = 1e-30f;
  for (int64_t m = 0; m < row_count; ++m) {
    double squares = 0;
    for (int64_t i = 0; i < 2 * depth; ++i) {
      const float value = get_value(m, i / 2, i % 2);
      squares += double(value) * value;
      if (fabsf(value) > step * kMaxValue) step = fabsf(value) / kMaxValue;
    }
    if (const float min_step = sqrt(squares) / kMaxRowNorm; min_step > step || min_step != min_step) step = min_step;
  }
  const float inverse_step = 1 / step;
  for (int64_t m = 0; m < row_count; ++m)
    for (int64_t i = 0; i < 2 * depth; ++i)
      packed[2 * (i / 2 * row_count + m) + i % 2] = lrintf(get_value(m, i / 2, i % 2) * inverse_step);
  return step;
}
