// softmax(q k^T / sqrt(d)) v for one head of one sequence. Queries are in the SIMD lanes and keys in the rows, so the
// softmax needs no horizontal sum.
#pragma once

GRT_INLINE float get_score_scale(const AttentionShape& shape) {
  return 1.0f / sqrtf(shape.hidden_size / shape.head_count);
}

// Sets to -infinity the scores of keys that follow their query, in a tile of queries that starts at token `first`.
template <int Width>
GRT_INLINE void apply_causal_mask(Vec* scores, int64_t first, int64_t key_count) {
  for (int64_t key = first + 1; key < key_count; ++key)
    for (int j = 0; j < Width; ++j) {
      Vec& score = scores[key * Width + j];
      score = get_lane_indices() < float(key - first - j * kLanes) ? splat(-INFINITY) : score;
    }
}

// Replaces the dot products of key_count keys and a tile of queries, which starts at token `first`, with softmax
// numerators. Writes the reciprocals of their sums to `inverse`.
template <int Width>
GRT_INLINE void compute_softmax_numerators(const AttentionShape& shape, Vec* scores, int64_t first, int64_t key_count,
                                           Vec (&inverse)[Width]) {
  if (shape.causal) apply_causal_mask<Width>(scores, first, key_count);
  Vec max_score[Width], total[Width] = {};
  GRT_UNROLL
  for (int j = 0; j < Width; ++j) max_score[j] = scores[j];
  for (int64_t i = 0; i < key_count * Width; i += Width) GRT_UNROLL
  for (int j = 0; j < Width; ++j) max_score[j] = clamp_min(max_score[j], scores[i + j]);
  const float scale = get_score_scale(shape);
  for (int64_t i = 0; i < key_count * Width; i += Width) GRT_UNROLL
  for (int j = 0; j < Width; ++j) total[j] += scores[i + j] = exp_nonpositive((scores[i + j] - max_score[j]) * scale);
  GRT_UNROLL
  for (int j = 0; j < Width; ++j) inverse[j] = 1.0f / total[j];
}

struct HeadAttention {
  const AttentionJob& job;
  const int64_t begin, length, hidden_size, head_size, vector_count;
  const int64_t plane_size;  // the floats in each of q, k and v
  Scratch<Vec> keys, values, weights, tile;

  HeadAttention(const AttentionJob& job, int64_t begin, int64_t end)
      : job(job),
        begin(begin),
        length(end - begin),
        hidden_size(job.shape.hidden_size),
        head_size(hidden_size / job.shape.head_count),
        vector_count(count_vectors(head_size)),
        plane_size(job.shape.token_count * hidden_size),
        keys(length * vector_count),
        values(length * vector_count),
        weights(length * kMaxTileWidth),
        tile(round_to_lanes(head_size) * kMaxTileWidth) {
    gather_rows(keys, job.qkv + plane_size + get_offset(0), hidden_size, length, head_size);
    gather_rows(values, job.qkv + 2 * plane_size + get_offset(0), hidden_size, length, head_size);
  }

  int64_t get_offset(int64_t token) const { return (begin + token) * hidden_size + job.column; }

  // Fills `weights` with the softmax numerators of a tile of queries. Returns the number of visible keys.
  template <int Width>
  int64_t compute_weights(int64_t first, int64_t token_count, Vec (&inverse)[Width]) const {
    const int64_t key_count = job.shape.causal ? first + token_count : length;
    load_tile(tile, Width, job.qkv + get_offset(first), hidden_size, token_count, head_size);
    multiply_tile<Width>(Matrix<false>{as_floats(keys), round_to_lanes(head_size)}, tile, weights, key_count,
                         head_size);
    compute_softmax_numerators<Width>(job.shape, weights, first, key_count, inverse);
    return key_count;
  }

  template <int Width>
  static void scale_rows(Vec* rows, int64_t count, const Vec (&factor)[Width]) {
    for (int64_t i = 0; i < count * Width; i += Width) GRT_UNROLL
    for (int j = 0; j < Width; ++j) rows[i + j] *= factor[j];
  }
};

struct AttentionForward : HeadAttention {
  using HeadAttention::HeadAttention;

  template <int Width>
  void run(int64_t first, int64_t token_count) {
    Vec inverse[Width];
    const int64_t key_count = compute_weights<Width>(first, token_count, inverse);
    multiply_tile<Width>(Matrix<true>{as_floats(values), round_to_lanes(head_size)}, weights, tile, head_size,
                         key_count);
    scale_rows<Width>(tile, head_size, inverse);
    store_tile(tile, Width, job.out + get_offset(first), hidden_size, token_count, head_size);
  }
};

struct AttentionBackward : HeadAttention {
  Scratch<Vec> grad_keys{length * vector_count}, grad_values{length * vector_count},
      grad_scores{length * kMaxTileWidth};
  Scratch<Vec> token_rows{kMaxTileWidth * kLanes * vector_count};

  AttentionBackward(const AttentionJob& job, int64_t begin, int64_t end) : HeadAttention(job, begin, end) {
    clear(grad_keys, length * vector_count);
    clear(grad_values, length * vector_count);
  }

  template <int Width>
  void run(int64_t first, int64_t token_count) {
    Vec inverse[Width], mean[Width] = {}, *p = weights, *ds = grad_scores;
    const int64_t key_count = compute_weights<Width>(first, token_count, inverse);
    scale_rows<Width>(p, key_count, inverse);

    gather_rows(token_rows, job.grad + get_offset(first), hidden_size, token_count, head_size);
    add_outer_products<Width>(p, token_rows, as_floats(grad_values), key_count, token_count, vector_count);
    load_tile(tile, Width, job.grad + get_offset(first), hidden_size, token_count, head_size);
    multiply_tile<Width>(Matrix<false>{as_floats(values), round_to_lanes(head_size)}, tile, ds, key_count, head_size);
    const float factor = get_score_scale(job.shape);
    for (int64_t i = 0; i < key_count * Width; i += Width) GRT_UNROLL
    for (int j = 0; j < Width; ++j) mean[j] += p[i + j] * ds[i + j];
    for (int64_t i = 0; i < key_count * Width; i += Width) GRT_UNROLL
    for (int j = 0; j < Width; ++j) ds[i + j] = p[i + j] * (ds[i + j] - mean[j]) * factor;

    gather_rows(token_rows, job.qkv + get_offset(first), hidden_size, token_count, head_size);
    add_outer_products<Width>(ds, token_rows, as_floats(grad_keys), key_count, token_count, vector_count);
    multiply_tile<Width>(Matrix<true>{as_floats(keys), round_to_lanes(head_size)}, ds, tile, head_size, key_count);
    store_tile(tile, Width, job.out + get_offset(first), hidden_size, token_count, head_size);
  }
};

void attention_forward(const AttentionJob& job, int64_t begin, int64_t end) {
  AttentionForward pass(job, begin, end);
  for_each_tile(pass, 0, pass.length);
}

void attention_backward(const AttentionJob& job, int64_t begin, int64_t end) {
  AttentionBackward pass(job, begin, end);
  for_each_tile(pass, 0, pass.length);
  scatter_rows(pass.grad_keys, job.out + pass.plane_size + pass.get_offset(0), pass.hidden_size, pass.length,
               pass.head_size);
  scatter_rows(pass.grad_values, job.out + 2 * pass.plane_size + pass.get_offset(0), pass.hidden_size, pass.length,
               pass.head_size);
}
