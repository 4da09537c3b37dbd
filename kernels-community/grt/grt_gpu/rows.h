// Row-wise ops: the embedding, the norm and the pooling.
// A block processes kRowsPerBlock tokens. A sub-group reduces along a row, and a thread reduces over the block's
// tokens.

namespace grt {
namespace gpu {

GRT_FN int get_first_row(ThreadContext context) { return context.block * kRowsPerBlock; }

GRT_FN int get_end_row(ThreadContext context, int token_count) {
  return token_count - get_first_row(context) < kRowsPerBlock ? token_count : get_first_row(context) + kRowsPerBlock;
}

GRT_FN int count_sub_groups(ThreadContext context) { return kBlockSize / context.lane_count; }

struct Point {
  float a, b;
};

GRT_FN Point load_point(Input tensor, Index pair, int dtype) {
  return {load_element(tensor, 2 * pair, dtype), load_element(tensor, 2 * pair + 1, dtype)};
}

GRT_FN void store_point(Output tensor, Index pair, int dtype, Point point) {
  store_element(tensor, 2 * pair, dtype, point.a);
  store_element(tensor, 2 * pair + 1, dtype, point.b);
}

struct Embedding {
  Input phases, log_magnitudes, log_freqs, positions;
};

GRT_FN float compute_position_angle(Embedding tables, int token, int pair) {
  return (float)((GRT_GLOBAL const Index*)tables.positions)[token] *
         precise_exp(load_element(tables.log_freqs, pair, kFloat32));
}

// exp(clamp(log_magnitude, -5, 5)) * (cos, sin)(phase + position * exp(log_freq))
GRT_FN Point embed_pair(RowSizes sizes, Embedding tables, int token, int pair) {
  const float log_radius = load_element(tables.log_magnitudes, token, sizes.dtype);
  const float radius = precise_exp(log_radius < -5.0f ? -5.0f : log_radius > 5.0f ? 5.0f : log_radius);
  const float phase = load_element(tables.phases, (Index)token * (sizes.hidden_size / 2) + pair, sizes.dtype);
  const float angle = phase + compute_position_angle(tables, token, pair);
  return {radius * precise_cos(angle), radius * precise_sin(angle)};
}

struct PolarEmbedding {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, RowSizes sizes, Input phases, Input log_magnitudes,
                         Input log_freqs, Input positions, Output out) {
    const Embedding tables = {phases, log_magnitudes, log_freqs, positions};
    const int pair_count = sizes.hidden_size / 2;
    for (int token = get_first_row(context) + context.sub_group; token < get_end_row(context, sizes.token_count);
         token += count_sub_groups(context))
      for (int pair = context.lane; pair < pair_count; pair += context.lane_count)
        store_point(out, (Index)token * pair_count + pair, sizes.dtype, embed_pair(sizes, tables, token, pair));
  }
};

struct PolarEmbeddingBackward {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, RowSizes sizes, Input grad, Input phases,
                         Input log_magnitudes, Input log_freqs, Input positions, Output grad_phases,
                         Output grad_log_magnitudes, Output grad_log_freqs) {
    const Embedding tables = {phases, log_magnitudes, log_freqs, positions};
    const int pair_count = sizes.hidden_size / 2;
    for (int token = get_first_row(context) + context.sub_group; token < get_end_row(context, sizes.token_count);
         token += count_sub_groups(context)) {
      float radial_grad = 0.0f;
      for (int pair = context.lane; pair < pair_count; pair += context.lane_count) {
        const Point x = embed_pair(sizes, tables, token, pair);
        const Point g = load_point(grad, (Index)token * pair_count + pair, sizes.dtype);
        radial_grad += g.a * x.a + g.b * x.b;
      }
      radial_grad = sub_group_sum(context, radial_grad);
      const bool is_clamped = abs_value(load_element(log_magnitudes, token, sizes.dtype)) > 5.0f;
      if (context.lane == 0) store_element(grad_log_magnitudes, token, sizes.dtype, is_clamped ? 0.0f : radial_grad);
    }
    for (int pair = context.index; pair < pair_count; pair += kBlockSize) {
      float grad_freq = 0.0f;
      for (int token = get_first_row(context); token < get_end_row(context, sizes.token_count); ++token) {
        const Point x = embed_pair(sizes, tables, token, pair);
        const Point g = load_point(grad, (Index)token * pair_count + pair, sizes.dtype);
        const float grad_angle = g.b * x.a - g.a * x.b;
        store_element(grad_phases, (Index)token * pair_count + pair, sizes.dtype, grad_angle);
        grad_freq += grad_angle * compute_position_angle(tables, token, pair);
      }
      accumulate_gradient(grad_log_freqs, pair, grad_freq);
    }
  }
};

// Compute 1 / sqrt(sum(x^2) / (D / 2) + 1e-8). All lanes of the sub-group must call it.
GRT_FN float compute_inverse_rms(ThreadContext context, RowSizes sizes, Input x, Index row) {
  float sum = 0.0f;
  for (int i = context.lane; i < sizes.hidden_size; i += context.lane_count) {
    const float value = load_element(x, row + i, sizes.dtype);
    sum += value * value;
  }
  return 1.0f / precise_sqrt(sub_group_sum(context, sum) / (float)(sizes.hidden_size / 2) + 1e-8f);
}

struct PearlNorm {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, RowSizes sizes, Input x, Input scale, Output out) {
    for (int token = get_first_row(context) + context.sub_group; token < get_end_row(context, sizes.token_count);
         token += count_sub_groups(context)) {
      const Index row = (Index)token * sizes.hidden_size;
      const float inverse = compute_inverse_rms(context, sizes, x, row);
      for (int i = context.lane; i < sizes.hidden_size; i += context.lane_count)
        store_element(out, row + i, sizes.dtype,
                      load_element(x, row + i, sizes.dtype) * inverse * load_element(scale, i, sizes.dtype));
    }
  }
};

struct PearlNormBackward {
  enum { shared_vector_count = kRowsPerBlock };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4* shared, RowSizes sizes, Input grad, Input x,
                         Input scale, Output grad_x, Output grad_scale) {
    // Sub-groups write each token's two row sums to shared memory, for the column loop below.
    for (int token = get_first_row(context) + context.sub_group; token < get_end_row(context, sizes.token_count);
         token += count_sub_groups(context)) {
      const Index row = (Index)token * sizes.hidden_size;
      float radial_grad = 0.0f;
      for (int i = context.lane; i < sizes.hidden_size; i += context.lane_count)
        radial_grad += load_element(grad, row + i, sizes.dtype) * load_element(scale, i, sizes.dtype) *
                       load_element(x, row + i, sizes.dtype);
      Float4 sums = splat(compute_inverse_rms(context, sizes, x, row));
      sums[1] = sub_group_sum(context, radial_grad) * sums[0] / (float)(sizes.hidden_size / 2);
      if (context.lane == 0) shared[token - get_first_row(context)] = sums;
    }
    barrier(context);
    for (int i = context.index; i < sizes.hidden_size; i += kBlockSize) {
      const float gain = load_element(scale, i, sizes.dtype);
      float grad_gain = 0.0f;
      for (int token = get_first_row(context); token < get_end_row(context, sizes.token_count); ++token) {
        const Index offset = (Index)token * sizes.hidden_size + i;
        const Float4 sums = shared[token - get_first_row(context)];
        const float unit = load_element(x, offset, sizes.dtype) * sums[0];
        const float g = load_element(grad, offset, sizes.dtype);
        store_element(grad_x, offset, sizes.dtype, (g * gain - unit * sums[1]) * sums[0]);
        grad_gain += g * unit;
      }
      accumulate_gradient(grad_scale, i, grad_gain);
    }
  }
};

// Sum float32 parts [parts, N, D] into one [N, D].
struct SumParts {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, SumSizes sizes, Input parts, Output out) {
    const Index end = (Index)get_end_row(context, sizes.token_count) * sizes.hidden_size;
    for (Index i = (Index)get_first_row(context) * sizes.hidden_size + context.index; i < end; i += kBlockSize) {
      float sum = 0.0f;
      for (int part = 0; part < sizes.part_count; ++part)
        sum += load_element(parts, (Index)part * sizes.token_count * sizes.hidden_size + i, kFloat32);
      store_element(out, i, sizes.dtype, sum);
    }
  }
};

// Each pooling thread processes one pair of one sequence.
struct PooledPair {
  int pair_count, pair, sequence;
  Point direction;
  float radius, inverse_count;
};

GRT_FN bool is_token(Input mask, Index token) { return ((GRT_GLOBAL const unsigned char*)mask)[token] != 0; }

// Compute the means of pair / max(radius, 1e-9) and of the radius, over unmasked tokens.
GRT_FN PooledPair pool_pair(ThreadContext context, PoolSizes sizes, Input hidden, Input mask) {
  const int pair_count = sizes.hidden_size / 2;
  const int job = context.block * kBlockSize + context.index;
  const int pair = job % pair_count;
  const int sequence = job / pair_count;
  float a = 0.0f, b = 0.0f, radius_sum = 0.0f, count = 0.0f;
  for (int i = 0; i < sizes.sequence_length && sequence < sizes.sequence_count; ++i) {
    const Index token = (Index)sequence * sizes.sequence_length + i;
    if (!is_token(mask, token)) continue;
    const Point x = load_point(hidden, token * pair_count + pair, sizes.dtype);
    const float radius = safe_sqrt(x.a * x.a + x.b * x.b, 1e-9f);
    a += x.a / radius;
    b += x.b / radius;
    radius_sum += radius;
    count += 1.0f;
  }
  const float inverse_count = count > 0.0f ? 1.0f / count : 0.0f;
  return {pair_count,   pair, sequence, {a * inverse_count, b * inverse_count}, radius_sum * inverse_count,
          inverse_count};
}

struct CircularPool {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, PoolSizes sizes, Input hidden, Input mask,
                         Output out) {
    const PooledPair mean = pool_pair(context, sizes, hidden, mask);
    if (mean.sequence >= sizes.sequence_count) return;
    const Point result = {mean.direction.a * mean.radius, mean.direction.b * mean.radius};
    store_point(out, (Index)mean.sequence * mean.pair_count + mean.pair, sizes.dtype, result);
  }
};

struct CircularPoolBackward {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, PoolSizes sizes, Input grad, Input hidden,
                         Input mask, Output grad_hidden) {
    const PooledPair mean = pool_pair(context, sizes, hidden, mask);
    if (mean.sequence >= sizes.sequence_count) return;
    const Point g = load_point(grad, (Index)mean.sequence * mean.pair_count + mean.pair, sizes.dtype);
    const float grad_radius = (g.a * mean.direction.a + g.b * mean.direction.b) * mean.inverse_count;
    for (int i = 0; i < sizes.sequence_length; ++i) {
      const Index token = (Index)mean.sequence * sizes.sequence_length + i;
      Point result = {0.0f, 0.0f};
      if (is_token(mask, token)) {
        const Point x = load_point(hidden, token * mean.pair_count + mean.pair, sizes.dtype);
        const float radius = safe_sqrt(x.a * x.a + x.b * x.b, 1e-9f);
        const float weight = mean.radius * mean.inverse_count / radius;
        const Point unit = {x.a / radius, x.b / radius};
        const float radial_grad = radius > 1e-9f ? grad_radius - weight * (g.a * unit.a + g.b * unit.b) : 0.0f;
        result.a = weight * g.a + radial_grad * unit.a;
        result.b = weight * g.b + radial_grad * unit.b;
      }
      store_point(grad_hidden, token * mean.pair_count + mean.pair, sizes.dtype, result);
    }
  }
};

}  // namespace gpu
}  // namespace grt
