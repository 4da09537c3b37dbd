// A checksum at memory bandwidth, to detect changed weights. It is not cryptographic, and depends on the vector width.
#pragma once

// This is a bijection of `state`, so a difference persists. The shift keeps sign flips from cancelling each other.
GRT_INLINE Bits mix_bits(Bits state, Vec value) {
  const Bits product = (state ^ (Bits)value) * 0x9e3779b1u;
  return product ^ product >> 15;
}

uint64_t compute_checksum(const FloatSpan* spans, int64_t span_count) {
  constexpr int kChainCount = 8;
  Bits states[kChainCount] = {};
  for (const FloatSpan* span = spans; span < spans + span_count; ++span) {
    int64_t i = 0;
    for (; i + kChainCount * kLanes <= span->size; i += kChainCount * kLanes) GRT_UNROLLED_FOR(j, kChainCount) {
        // The hardware prefetcher stops at each page boundary.
        __builtin_prefetch(span->data + min(i + 1024, span->size - kChainCount * kLanes) + j * kLanes);
        states[j] = mix_bits(states[j], load(span->data + i + j * kLanes));
      }
    for (; i < span->size; i += kLanes) states[0] = mix_bits(states[0], load(span->data + i, span->size - i));
  }
  uint64_t checksum = 0;
  GRT_UNROLLED_FOR(j, kChainCount)
  for (int lane = 0; lane < kLanes; ++lane)
    checksum = (checksum ^ checksum >> 32 ^ states[j][lane]) * 0x9e3779b97f4a7c15;
  return checksum;
}
