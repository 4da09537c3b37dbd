// The phase offsets that depend on a token's context: its bigram, its repeat count and its position bucket.
#pragma once

// A hash table that counts the values of one text, in linear time and memory.
class Counter {
 public:
  explicit Counter(int64_t length) : bit_count_(65 - __builtin_clzll(length | 1)), slots_(int64_t{1} << bit_count_) {
    memset(slots_, 0, sizeof(Slot) << bit_count_);
  }

  // Returns the count of `value`, for the caller to increment.
  int32_t& operator[](int32_t value) {
    uint64_t i = uint64_t(value) * 0x9e3779b97f4a7c15 >> (64 - bit_count_);
    while (slots_[i].count && slots_[i].value != value) i = (i + 1) & ((uint64_t{1} << bit_count_) - 1);
    slots_[i].value = value;
    return slots_[i].count;
  }

 private:
  struct Slot {
    int32_t value, count;
  };

  const int bit_count_;
  Scratch<Slot> slots_;
};

// A token's position, and its row in each table. bigram_row is -1 if the table has no such bigram.
struct TokenRows {
  int64_t position, bigram_row, repeat_row, position_row;
};

GRT_INLINE int64_t find_bigram_row(const PhaseOffsets& offsets, int64_t previous_id, int64_t id) {
  const int64_t key = previous_id << 20 | id, half = offsets.bigram_row_count / 2;
  const int64_t first = key % half, second = half + key % (half - 1);
  // Both keys are loaded unconditionally, so that their cache misses overlap.
  const int64_t fallback = offsets.bigram_keys[second] == key ? second : -1;
  return offsets.bigram_keys[first] == key ? first : fallback;
}

void find_rows(const PhaseOffsets& offsets, const int32_t* ids, int64_t length, TokenRows* rows) {
  Counter counts(offsets.repeat_row_count ? length : 0);
  for (int64_t n = 0; n < length; ++n)
    rows[n] = {n, offsets.bigram_row_count && n ? find_bigram_row(offsets, ids[n - 1], ids[n]) : -1,
               offsets.repeat_row_count ? min(offsets.repeat_row_count - 1, counts[ids[n]]++) : 0,
               min(offsets.position_row_count - 1, 63 - __builtin_clzll(n + 1))};
}

// Loads up to `count` narrow integers into 32-bit lanes. The other lanes are zero.
template <class T>
GRT_INLINE Integers load_integers(const T* source, int64_t count) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  Narrow values{};
  if (__builtin_expect(count >= kLanes, 1)) {
    memcpy(&values, source, sizeof(values));
  } else {
    for (int64_t i = 0; i < count; ++i) values[i] = source[i];
  }
  return __builtin_convertvector(values, Integers);
}

// Loads up to `count` float16 values. Not every supported compiler has _Float16.
GRT_INLINE Vec load_halves(const uint16_t* source, int64_t count) {
#if GRT_LANES == 16
  if (count >= kLanes) return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
#elif GRT_LANES == 8
  if (count >= kLanes) return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#endif
  const Bits bits = (Bits)load_integers(source, count), magnitude = (bits & 0x7fff) << 13;
  const Bits finite = (Bits)((Vec)magnitude * 0x1p112f);  // rebiases the exponent, also of a subnormal value
  return (Vec)(((bits & 0x7c00) == 0x7c00 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

void add_phase_offsets(const PhaseOffsets& offsets, const TokenRows& rows, int64_t pair_count, float* phases) {
  if (rows.bigram_row >= 0) {
    // The low 4 bits of each byte are for the first half of the pairs, and the high 4 bits for the second.
    const int64_t half_size = pair_count / 2;
    const uint8_t* row = offsets.bigram_codes + rows.bigram_row * half_size;
    const float step = offsets.bigram_row_steps[rows.bigram_row], *column_steps = offsets.bigram_column_steps;
    for (int64_t p = 0, remaining = half_size; remaining > 0; p += kLanes, remaining -= kLanes) {
      const Integers codes = load_integers(row + p, remaining);
      GRT_UNROLLED_FOR(half, 2) {
        const Vec level = to_float(codes >> 4 * half & 15) - 7.5f;
        const int64_t pair = half * half_size + p;
        accumulate(phases + pair, level * step * load(column_steps + pair, remaining), remaining);
      }
    }
  }
  const auto add_row = [&](const float* row) {
    for (int64_t p = 0; p < pair_count; p += kLanes)
      accumulate(phases + p, load(row + p, pair_count - p), pair_count - p);
  };
  if (offsets.repeat_row_count) add_row(offsets.repeat_angles + rows.repeat_row * pair_count);
  if (offsets.position_row_count) add_row(offsets.position_angles + rows.position_row * pair_count);
}
