// The exact-word part of a sentence vector: a weighted sum of hash embeddings, one for each word stem.
#pragma once

constexpr int64_t kPrime = (int64_t{1} << 31) - 1;

// Returns the stem of a known token. For an unknown one, returns a hash of the unknown tokens among the next eight.
int32_t compute_word_code(const int32_t* stems, const int32_t* ids, int64_t remaining) {
  if (stems[ids[0]] >= 0) return stems[ids[0]];
  constexpr int64_t kFactors[] = {1000003, 1999993, 2999999, 3999971, 4999999, 5999993, 6999997, 7999993};
  int64_t sum = 0;
  for (int64_t k = 0; k < min(8, remaining); ++k) sum += stems[ids[k]] < 0 ? (ids[k] + int64_t{1}) * kFactors[k] : 0;
  return sum % kPrime;
}

// Returns 2 pi * (code * multiplier mod p) / p. Since 2^31 = 1 mod p, the high bits of the product add to its low bits.
GRT_INLINE Vec compute_word_angles(int32_t code, const int64_t* multipliers, int64_t count) {
  typedef uint64_t Longs __attribute__((vector_size(8 * kLanes)));
  Longs products{};
  count >= kLanes ? memcpy(&products, multipliers, sizeof(products)) : memcpy(&products, multipliers, 8 * count);
  products *= uint64_t(code);
  const Bits angles = __builtin_convertvector(products + (products >> 31), Bits) << 1;  // 2^32 is 2 pi
  return to_float((Integers)angles) * (3.14159265f * 0x1p-31f);
}

// Writes head.word_size values, with a norm under 1, and returns the fraction of the tokens that are known.
float embed_exact_words(const Head& head, const int32_t* ids, int64_t length, float* out) {
  const int64_t pair_count = head.word_size / 2;
  Scratch<int32_t> codes(length);
  Scratch<Pair> sums(count_vectors(pair_count));
  Counter counts(length);
  for (int64_t n = 0; n < length; ++n) ++counts[codes[n] = compute_word_code(head.stems, ids + n, length - n)];
  for (int64_t i = 0; i < count_vectors(pair_count); ++i) sums[i] = Pair{};
  float known_count = 0;
  for (int64_t n = 0; n < length; ++n) {
    known_count += head.stems[ids[n]] >= 0;
    const float weight = expf(head.log_weights[ids[n]] - 0.2f * logf(1 + n / 4.0f)) * 2 / (1 + counts[codes[n]]);
    for (int64_t p = 0; p < pair_count; p += kLanes) {
      const Pair unit = cos_sin(compute_word_angles(codes[n], head.multipliers + p, pair_count - p));
      sums[p / kLanes].a += weight * unit.a, sums[p / kLanes].b += weight * unit.b;
    }
  }
  for (int64_t p = 0; p < pair_count; p += kLanes) store_pairs(out + 2 * p, sums[p / kLanes], pair_count - p);
  const float epsilon = *head.norm_epsilon;
  const float squares = sum_squares(out, 2 * pair_count) + pair_count * (epsilon * epsilon + 1e-12f);
  scale_row(out, 1 / sqrtf(squares), out, 2 * pair_count);
  return known_count / length;
}
