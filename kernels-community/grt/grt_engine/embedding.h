// Computes a token's input vector from its rows of the tables.
#pragma once

class TokenEmbedder {
 public:
  TokenEmbedder(const Weights& weights, const float* frequencies) : w_(weights), frequencies_(frequencies) {}

  void prefetch(int64_t id, const TokenRows& rows) const {
    prefetch_bytes(static_cast<const char*>(w_.phases) + id * pair_count_ * w_.phase_size, pair_count_ * w_.phase_size);
    __builtin_prefetch(w_.log_magnitudes + id);
    if (w_.radius_codes) prefetch_bytes(w_.radius_codes + id * pair_count_, pair_count_);
    if (w_.head.word_size) {
      __builtin_prefetch(w_.head.stems + id);
      __builtin_prefetch(w_.head.log_weights + id);
    }
    if (rows.bigram_row < 0) return;
    prefetch_bytes(w_.phase_offsets.bigram_codes + rows.bigram_row * pair_count_ / 2, pair_count_ / 2);
    __builtin_prefetch(w_.phase_offsets.bigram_row_steps + rows.bigram_row);
  }

  // Writes hidden_size floats to `out`.
  void embed(int64_t id, const TokenRows& rows, float* out) const {
    const int64_t pair_count = pair_count_, row_start = id * pair_count;
    const float phase_step = w_.phase_step ? *w_.phase_step : 1.0f;
    float* phases = phases_;
    for (int64_t p = 0; p < pair_count; p += kLanes)
      store(phases + p, load_phases(row_start + p, pair_count - p) * phase_step);
    add_phase_offsets(w_.phase_offsets, rows, pair_count, phases);
    const PolarJob job{pair_count, phases, nullptr, frequencies_, nullptr, &rows.position};
    const float radius = compute_token_radius(w_.log_magnitudes[id]);
    const uint8_t* radius_codes = w_.radius_codes;
    for (int64_t p = 0; p < pair_count; p += kLanes) {
      Pair x = compute_polar_pairs(job, 0, p, radius);
      if (radius_codes) {
        const Vec pair_radius = to_float(load_integers(radius_codes + row_start + p, pair_count - p)) * (1.0f / 64);
        x = {x.a * pair_radius, x.b * pair_radius};
      }
      store_pairs(out + 2 * p, x, pair_count - p);
    }
  }

 private:
  static void prefetch_bytes(const void* data, int64_t byte_count) {
    for (int64_t offset = 0; offset < byte_count + 63; offset += 64)
      __builtin_prefetch(static_cast<const char*>(data) + min(offset, byte_count - 1));
  }

  GRT_INLINE Vec load_phases(int64_t index, int64_t count) const {
    if (w_.phase_size == 1) return to_float(load_integers(static_cast<const int8_t*>(w_.phases) + index, count));
    if (w_.phase_size == 2) return load_halves(static_cast<const uint16_t*>(w_.phases) + index, count);
    return load(static_cast<const float*>(w_.phases) + index, count);
  }

  const Weights& w_;
  const float* frequencies_;
  const int64_t pair_count_ = w_.hidden_size / 2;
  Scratch<float> phases_{round_to_lanes(pair_count_)};
};
