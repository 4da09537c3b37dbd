// Row-wise ops: one pass over each token, with coordinates in the SIMD lanes.
#pragma once

// Polar embedding: pair i is radius * (cos, sin) of phase[i] + position * frequency[i].

GRT_INLINE Pair compute_polar_pairs(const PolarJob& job, int64_t token, int64_t pair, float radius) {
  const int64_t remaining = job.pair_count - pair;
  const Vec phase = load(job.phases + token * job.pair_count + pair, remaining);
  const Pair unit = cos_sin(phase + float(job.positions[token]) * load(job.frequencies + pair, remaining));
  return {radius * unit.a, radius * unit.b};
}

float compute_token_radius(float log_magnitude) {
  return expf(log_magnitude < -5 ? -5 : log_magnitude > 5 ? 5 : log_magnitude);
}

void polar_forward(const PolarJob& job, int64_t begin, int64_t end) {
  for (int64_t token = begin; token < end; ++token) {
    const float radius = compute_token_radius(job.log_magnitudes[token]);
    for (int64_t p = 0; p < job.pair_count; p += kLanes)
      store_pairs(job.out + 2 * (token * job.pair_count + p), compute_polar_pairs(job, token, p, radius),
                  job.pair_count - p);
  }
}

void polar_backward(const PolarJob& job, int64_t begin, int64_t end) {
  for (int64_t token = begin; token < end; ++token) {
    const float log_magnitude = job.log_magnitudes[token], radius = compute_token_radius(log_magnitude);
    Vec radial_grad{};
    for (int64_t p = 0; p < job.pair_count; p += kLanes) {
      const int64_t remaining = job.pair_count - p, offset = token * job.pair_count + p;
      const Pair x = compute_polar_pairs(job, token, p, radius), grad = load_pairs(job.grad + 2 * offset, remaining);
      const Vec angle_grad = compute_angle_grad(x, grad);
      store(job.out + offset, angle_grad, remaining);
      accumulate(job.grad_log_freqs + p,
                 angle_grad * float(job.positions[token]) * load(job.frequencies + p, remaining), remaining);
      radial_grad += x.a * grad.a + x.b * grad.b;
    }
    job.out_log_magnitudes[token] = log_magnitude < -5 || log_magnitude > 5 ? 0 : sum_lanes(radial_grad);
  }
}

// PearlNorm: x / sqrt(sum(x^2) / (D / 2) + 1e-8) * scale.

template <class T>
GRT_INLINE T compute_mean_square(T squares, int64_t hidden_size) {
  return squares / float(hidden_size / 2) + 1e-8f;
}

GRT_INLINE float sum_squares(const float* x, int64_t count) {
  Vec squares{};
  for (int64_t c = 0; c < count; c += kLanes) {
    const Vec value = load(x + c, count - c);
    squares += value * value;
  }
  return sum_lanes(squares);
}

GRT_INLINE float compute_inverse_norm(const float* x, int64_t hidden_size) {
  return 1.0f / sqrtf(compute_mean_square(sum_squares(x, hidden_size), hidden_size));
}

GRT_INLINE void scale_row(const float* x, float factor, float* out, int64_t count) {
  for (int64_t c = 0; c < count; c += kLanes) store(out + c, load(x + c, count - c) * factor, count - c);
}

void norm_forward(const NormJob& job, int64_t begin, int64_t end) {
  const int64_t hidden_size = job.hidden_size;
  for (int64_t row = begin * hidden_size; row < end * hidden_size; row += hidden_size) {
    const float inverse = compute_inverse_norm(job.x + row, hidden_size);
    for (int64_t c = 0, remaining = hidden_size; remaining > 0; c += kLanes, remaining -= kLanes)
      store(job.out + row + c, load(job.x + row + c, remaining) * inverse * load(job.scale + c, remaining), remaining);
  }
}

void norm_backward(const NormJob& job, int64_t begin, int64_t end) {
  const int64_t hidden_size = job.hidden_size;
  for (int64_t row = begin * hidden_size; row < end * hidden_size; row += hidden_size) {
    const float *x = job.x + row, *grad = job.grad + row, inverse = compute_inverse_norm(x, hidden_size);
    Vec dots{};
    for (int64_t c = 0, remaining = hidden_size; remaining > 0; c += kLanes, remaining -= kLanes) {
      const Vec scale_grad = load(grad + c, remaining) * load(x + c, remaining) * inverse;
      accumulate(job.grad_scale + c, scale_grad, remaining);
      dots += scale_grad * load(job.scale + c, remaining);
    }
    const float projection = sum_lanes(dots) * inverse / float(hidden_size / 2);
    for (int64_t c = 0, remaining = hidden_size; remaining > 0; c += kLanes, remaining -= kLanes)
      store(
          job.out + row + c,
          (load(grad + c, remaining) * load(job.scale + c, remaining) - projection * load(x + c, remaining)) * inverse,
          remaining);
  }
}

// Circular pooling: for each pair, (mean of pair / max(radius, 1e-9)) * (mean of radius) over unmasked tokens.

constexpr float kMinRadius = 1e-9f;

struct PoolSums {
  Pair direction;
  Vec radius;
};

// Fills `sums` for one sequence. Returns 1 / token_count^2, which scales a product of sums to a product of means.
float sum_sequence(const PoolJob& job, int64_t sequence, PoolSums* sums) {
  const int64_t pair_count = job.hidden_size / 2;
  float token_count = 0;
  memset(static_cast<void*>(sums), 0, count_vectors(pair_count) * sizeof(PoolSums));
  for (int64_t token = sequence * job.length; token < (sequence + 1) * job.length; ++token) {
    if (job.mask && !job.mask[token]) continue;
    ++token_count;
    PoolSums* sum = sums;
    for (int64_t p = 0; p < pair_count; p += kLanes, ++sum) {
      const Pair x = load_pairs(job.x + token * job.hidden_size + 2 * p, pair_count - p);
      const Vec radius = safe_sqrt(x.a * x.a + x.b * x.b, kMinRadius), inverse = 1.0f / radius;
      *sum = {{sum->direction.a + x.a * inverse, sum->direction.b + x.b * inverse}, sum->radius + radius};
    }
  }
  return token_count ? 1.0f / (token_count * token_count) : 0.0f;
}

void pool_forward(const PoolJob& job, int64_t begin, int64_t end) {
  const int64_t pair_count = job.hidden_size / 2;
  Scratch<PoolSums> sums(count_vectors(pair_count));
  for (int64_t sequence = begin; sequence < end; ++sequence) {
    const float weight = sum_sequence(job, sequence, sums);
    const PoolSums* sum = sums;
    for (int64_t p = 0; p < pair_count; p += kLanes, ++sum) {
      const Vec radius = sum->radius * weight;
      store_pairs(job.out + sequence * job.hidden_size + 2 * p, {sum->direction.a * radius, sum->direction.b * radius},
                  pair_count - p);
    }
  }
}

void pool_backward(const PoolJob& job, int64_t begin, int64_t end) {
  const int64_t pair_count = job.hidden_size / 2;
  Scratch<PoolSums> sums(count_vectors(pair_count));
  for (int64_t sequence = begin; sequence < end; ++sequence) {
    const float weight = sum_sequence(job, sequence, sums);
    PoolSums* sum = sums;
    for (int64_t p = 0; p < pair_count; p += kLanes, ++sum) {  // replace each sum with its gradient
      const Pair grad = load_pairs(job.grad + sequence * job.hidden_size + 2 * p, pair_count - p);
      const Vec radius = sum->radius * weight;
      *sum = {{grad.a * radius, grad.b * radius}, (grad.a * sum->direction.a + grad.b * sum->direction.b) * weight};
    }
    for (int64_t token = sequence * job.length; token < (sequence + 1) * job.length; ++token) {
      float* out = job.out + token * job.hidden_size;
      if (!job.mask[token]) {
        memset(out, 0, job.hidden_size * sizeof(float));
        continue;
      }
      sum = sums;
      for (int64_t p = 0; p < pair_count; p += kLanes, ++sum) {
        const Pair x = load_pairs(job.x + token * job.hidden_size + 2 * p, pair_count - p);
        const Vec square = x.a * x.a + x.b * x.b, inverse = 1.0f / safe_sqrt(square, kMinRadius);
        const Pair unit{x.a * inverse, x.b * inverse}, grad{sum->direction.a * inverse, sum->direction.b * inverse};
        const Vec radial_grad =
            square < kMinRadius * kMinRadius ? Vec{} : sum->radius - (grad.a * unit.a + grad.b * unit.b);
        store_pairs(out + 2 * p, {grad.a + radial_grad * unit.a, grad.b + radial_grad * unit.b}, pair_count - p);
      }
    }
  }
}
