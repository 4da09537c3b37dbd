// Selects a variant for the CPU and the weights. This file is compiled for the baseline instruction set.
#include "interface.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(_WIN32)
extern "C" __declspec(dllimport) int IsProcessorFeaturePresent(unsigned long);
#endif

namespace grt::engine {
namespace {

#ifdef __x86_64__
const Variant* const kVariants[] = {&baseline, &avx2, &avx2_int16, &avx512, &avx512_int16};

int64_t count_supported_variants() {
  const auto has_all = [](unsigned bits, unsigned mask) { return (bits & mask) == mask; };
  unsigned a, b, c, d, saved_state;  // saved_state: the registers that the OS preserves across a context switch
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has_all(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 1;
  __asm__("xgetbv" : "=a"(saved_state), "=d"(d) : "c"(0));
  if (!has_all(saved_state, 0x6) || !__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has_all(b, bit_AVX2)) return 1;
  if (!has_all(saved_state, 0xe0) || !has_all(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL)) return 3;
  return has_all(c, bit_AVX512VNNI) ? 5 : 4;
}
#elif defined(__aarch64__)
const Variant* const kVariants[] = {&baseline, &neon_int16};

// neon_int16 needs SQRDMLAH (Armv8.1), which every Mac has.
int64_t count_supported_variants() {
#ifdef __linux__
  // I8MM is not used. Requiring it excludes older cores, such as Neoverse N1, whose integer multipliers are narrow.
  constexpr unsigned long kRdm = 1 << 12, kI8mm = 1 << 13;
  return getauxval(AT_HWCAP) & kRdm && getauxval(AT_HWCAP2) & kI8mm ? 2 : 1;
#elif defined(_WIN32)
  constexpr unsigned long kDotProduct = 43;  // PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE, which implies Armv8.1
  return IsProcessorFeaturePresent(kDotProduct) ? 2 : 1;
#elif defined(__APPLE__)
  return 2;
#else
  return 1;
#endif
}
#else
const Variant* const kVariants[] = {&baseline};

int64_t count_supported_variants() { return 1; }
#endif

// The limit on 1 - cosine with float32. Texts must stay under 1e-4, so a few probes must be well under that.
constexpr float kMaxProbeDistance = 2.5e-5f;

// Checks that two models give nearly the same vectors for a few fixed id sequences.
bool agree_on_probes(const Weights& weights, const Model& exact, const Model& fast) {
  constexpr int64_t kProbeCount = 6, kOffsets[kProbeCount + 1] = {0, 1, 3, 7, 15, 31, 79};
  int32_t ids[kOffsets[kProbeCount]];
  for (int64_t i = 0; i < kProbeCount; ++i)
    for (int64_t n = 0, length = kOffsets[i + 1] - kOffsets[i]; n < length; ++n)
      ids[kOffsets[i] + n] = (length + n * 7919) % weights.vocab_size;
  const int64_t dimension = weights.hidden_size, size = kProbeCount * dimension;
  float* vectors = static_cast<float*>(cpu::allocate(2 * size * sizeof(float)));
  exact.variant->encode(exact.packed, {ids, kOffsets, kProbeCount, 0, false, dimension, vectors});
  fast.variant->encode(fast.packed, {ids, kOffsets, kProbeCount, 0, false, dimension, vectors + size});
  bool agree = true;
  for (int64_t row = 0; row < size; row += dimension) {
    float squares = 0;
    for (int64_t c = row; c < row + dimension; ++c)
      squares += (vectors[c] - vectors[size + c]) * (vectors[c] - vectors[size + c]);
    agree &= squares / 2 < kMaxProbeDistance;
  }
  cpu::release(vectors);
  return agree;
}

}  // namespace

const Variant* get_variant(int64_t index) { return index < count_supported_variants() ? kVariants[index] : nullptr; }

Model pack_fastest(const Weights& weights, int64_t variant_count, bool allow_int16) {
  // The list starts with a float32 variant, and each int16 variant follows the float32 one of its instruction set.
  const int64_t supported_count = count_supported_variants();
  const int64_t last = (variant_count < supported_count ? variant_count : supported_count) - 1;
  const Variant *fastest = kVariants[last], *fastest_float = kVariants[last - fastest->is_int16];
  const Model exact{fastest_float, fastest_float->pack(weights)};
  if (!allow_int16 || !fastest->is_int16) return exact;
  const Model fast{fastest, fastest->pack(weights)};
  const bool use_fast = agree_on_probes(weights, exact, fast);
  const Model& unused = use_fast ? exact : fast;
  unused.variant->destroy(unused.packed);
  return use_fast ? fast : exact;
}

}  // namespace grt::engine
