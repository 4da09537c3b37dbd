// The SIMD vector type and its basic operations, on the GCC and Clang vector extensions.
#pragma once

#define GRT_INLINE inline __attribute__((always_inline))
#define GRT_UNROLL _Pragma("GCC unroll 16")
// An unrolled loop. Applying one step at a time to several values interleaves their dependency chains.
#define GRT_UNROLLED_FOR(i, count) \
  GRT_UNROLL                       \
  for (int i = 0; i < (count); ++i)

// The encoder's int16 variants trade precision for speed: see grt_engine/int16.h.
#ifdef GRT_INT16
constexpr bool kInt16 = true;
#else
constexpr bool kInt16 = false;
#endif

constexpr int kLanes = GRT_LANES;
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Expands to f(0), ..., f(kLanes - 1).
#if GRT_LANES == 4
#define GRT_EACH_LANE(f) f(0), f(1), f(2), f(3)
#elif GRT_LANES == 8
#define GRT_EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define GRT_EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#endif

#ifdef __clang__
#define GRT_SHUFFLE(a, b, source) __builtin_shufflevector(a, b, GRT_EACH_LANE(source))
#else
#define GRT_SHUFFLE(a, b, source) __builtin_shuffle(a, b, Bits{GRT_EACH_LANE(source)})
#endif

#define GRT_ZIP_LOW(i) ((i) / 2 + (i) % 2 * kLanes)
#define GRT_ZIP_HIGH(i) (GRT_ZIP_LOW(i) + kLanes / 2)
#define GRT_EVEN(i) (2 * (i))
#define GRT_ODD(i) (2 * (i) + 1)

// zip_low and zip_high interleave a and b. unzip_even and unzip_odd are their inverse.
GRT_INLINE Vec zip_low(Vec a, Vec b) { return GRT_SHUFFLE(a, b, GRT_ZIP_LOW); }
GRT_INLINE Vec zip_high(Vec a, Vec b) { return GRT_SHUFFLE(a, b, GRT_ZIP_HIGH); }
GRT_INLINE Vec unzip_even(Vec a, Vec b) { return GRT_SHUFFLE(a, b, GRT_EVEN); }
GRT_INLINE Vec unzip_odd(Vec a, Vec b) { return GRT_SHUFFLE(a, b, GRT_ODD); }

GRT_INLINE Vec splat(float value) { return value - Vec{}; }
GRT_INLINE Vec to_float(Integers x) { return __builtin_convertvector(x, Vec); }
GRT_INLINE Vec get_lane_indices() { return Vec{GRT_EACH_LANE(float)}; }

// These propagate a NaN in x, so that divergence is visible. GCC compiles the portable form to two instructions.
#if GRT_LANES == 16
GRT_INLINE Vec clamp_min(Vec x, Vec minimum) { return _mm512_max_ps(minimum, x); }
GRT_INLINE Vec clamp_max(Vec x, Vec maximum) { return _mm512_min_ps(maximum, x); }
#elif GRT_LANES == 8
GRT_INLINE Vec clamp_min(Vec x, Vec minimum) { return _mm256_max_ps(minimum, x); }
GRT_INLINE Vec clamp_max(Vec x, Vec maximum) { return _mm256_min_ps(maximum, x); }
#else
GRT_INLINE Vec clamp_min(Vec x, Vec minimum) { return minimum > x ? minimum : x; }
GRT_INLINE Vec clamp_max(Vec x, Vec maximum) { return maximum < x ? maximum : x; }
#endif
GRT_INLINE Vec clamp_min(Vec x, float minimum) { return clamp_min(x, splat(minimum)); }
GRT_INLINE Vec clamp(Vec x, float limit) { return clamp_max(clamp_min(x, -limit), splat(limit)); }

GRT_INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
GRT_INLINE int64_t count_vectors(int64_t count) { return (count + kLanes - 1) / kLanes; }
GRT_INLINE int64_t round_to_lanes(int64_t count) { return count_vectors(count) * kLanes; }

GRT_INLINE Vec load(const float* source) { return *reinterpret_cast<const UnalignedVec*>(source); }
GRT_INLINE void store(float* target, Vec value) { *reinterpret_cast<UnalignedVec*>(target) = value; }

// Partial vectors are rare, so these two are not inlined.
__attribute__((noinline)) Vec load_partial(const float* source, int64_t count) {
  Vec value{};
  if (count > 0) memcpy(&value, source, count * sizeof(float));
  return value;
}

__attribute__((noinline)) void store_partial(float* target, Vec value, int64_t count) {
  if (count > 0) memcpy(target, &value, count * sizeof(float));
}

// These access only the first `count` floats. The other lanes load as zero.
GRT_INLINE Vec load(const float* source, int64_t count) {
  return __builtin_expect(count >= kLanes, 1) ? load(source) : load_partial(source, count);
}

GRT_INLINE void store(float* target, Vec value, int64_t count) {
  __builtin_expect(count >= kLanes, 1) ? store(target, value) : store_partial(target, value, count);
}

GRT_INLINE void accumulate(float* target, Vec value, int64_t count) {
  store(target, load(target, count) + value, count);
}

// The two coordinates of kLanes pairs. In memory they are interleaved.
struct Pair {
  Vec a, b;
};

GRT_INLINE Pair load_pairs(const float* source, int64_t pair_count) {
  const Vec first = load(source, 2 * pair_count), second = load(source + kLanes, 2 * pair_count - kLanes);
  return {unzip_even(first, second), unzip_odd(first, second)};
}

GRT_INLINE void store_pairs(float* target, Pair pair, int64_t pair_count) {
  store(target, zip_low(pair.a, pair.b), 2 * pair_count);
  store(target + kLanes, zip_high(pair.a, pair.b), 2 * pair_count - kLanes);
}

GRT_INLINE float sum_lanes(Vec x) {
  GRT_UNROLL
  for (int remaining = kLanes; remaining > 1; remaining /= 2) x = unzip_even(x, x) + unzip_odd(x, x);
  return x[0];
}

// Uninitialized scratch memory, aligned to 64 bytes manually: aligned `new` is several times slower.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : block_(count ? allocate(count * sizeof(T) + 63) : nullptr),
        data_(reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(block_) + 63) / 64 * 64)) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(block_); }
  operator T*() const { return data_; }

 private:
  void* block_;
  T* data_;
};

GRT_INLINE float* as_floats(Vec* vector_count) { return reinterpret_cast<float*>(vector_count); }
GRT_INLINE const float* as_floats(const Vec* vector_count) { return reinterpret_cast<const float*>(vector_count); }
