// A whole block in float32, for inference, from the stages that the separate ops use. Intermediates stay in the cache:
//
//   x += gate * o(attention(q, k, v of norm(x)))      head by head, over a chunk of sequences
//   x += gate * mixer(norm(x))                        tile by tile
//   x += gate * feed_forward(norm(x))
//
// The tiles of a chunk are one vector wide. The last row of a tile holds the inverse norms of its tokens, so that a
// head reads only its own rows, and can update them in place.
#pragma once

GRT_INLINE int64_t count_chunk_floats(int64_t token_count, int64_t hidden_size) {
  return round_to_lanes(token_count) * (round_to_lanes(hidden_size) + 1);
}

// Returns the tile that starts at `token`.
GRT_INLINE Vec* get_tile(float* tiles, int64_t token, int64_t hidden_size) {
  return reinterpret_cast<Vec*>(tiles + token * (round_to_lanes(hidden_size) + 1));
}

Vec compute_inverse_norms(const Vec* x, int64_t hidden_size) {
  Vec squares[8] = {};
  int64_t c = 0;
  for (; c + 8 <= hidden_size; c += 8) GRT_UNROLL
  for (int i = 0; i < 8; ++i) squares[i] += x[c + i] * x[c + i];
  for (int i = 1; i < 8; ++i) squares[0] += squares[i];
  for (; c < hidden_size; ++c) squares[0] += x[c] * x[c];
  return 1.0f / sqrt_lanes(compute_mean_square(squares[0], hidden_size));
}

void update_inverse_norms(Vec* x, int64_t hidden_size) {
  x[round_to_lanes(hidden_size)] = compute_inverse_norms(x, hidden_size);
}

void normalize_tile(const Vec* x, const float* scale, Vec* out, int64_t hidden_size) {
  const Vec inverse = compute_inverse_norms(x, hidden_size);
  for (int64_t c = 0; c < hidden_size; ++c) out[c] = x[c] * inverse * scale[c];
}

void load_chunk(const TokenChunk& chunk, int64_t hidden_size, const float* rows, int64_t begin, int64_t end) {
  for (int64_t first = begin; first < end; first += kLanes, rows += kLanes * hidden_size) {
    Vec* x = get_tile(chunk.x, first, hidden_size);
    load_tile(x, 1, rows, hidden_size, end - first, hidden_size);
    update_inverse_norms(x, hidden_size);
  }
}

void store_chunk(const TokenChunk& chunk, int64_t hidden_size, float* rows, int64_t begin, int64_t end) {
  for (int64_t first = begin; first < end; first += kLanes, rows += kLanes * hidden_size)
    store_tile(get_tile(chunk.x, first, hidden_size), 1, rows, hidden_size, end - first, hidden_size);
}

GRT_INLINE int64_t count_tokens(const TokenChunk& chunk) {
  return chunk.offsets[chunk.sequence_count] - chunk.offsets[0];
}

// Returns the row stride of a plane, in lanes. It includes one spare tile, and is an odd number of vectors to avoid
// cache set conflicts.
GRT_INLINE int64_t get_plane_stride(int64_t token_count) { return ((count_vectors(token_count) + 1) | 1) * kLanes; }

// The scratch memory of a head. A plane is a [coordinate][token] array for the whole chunk, so that cascades can fill
// their tiles across sequences, and attention can start at any token.
struct HeadWorkspace {
  enum Plane { kQueries, kKeys, kValues, kAttended };

  const BlockJob& job;
  const TokenChunk& chunk;
  const int64_t hidden_size = job.attention.hidden_size, head_size = hidden_size / job.attention.head_count;
  const int64_t token_count = count_tokens(chunk), stride = get_plane_stride(token_count);
  Scratch<float> planes{4 * head_size * stride};
  Scratch<Vec> input{head_size * kMaxTileWidth}, state{head_size * kMaxTileWidth},
      offsets{head_size / 2 * kMaxTileWidth}, scores{stride * kMaxTileWidth};

  HeadWorkspace(const BlockJob& job, const TokenChunk& chunk) : job(job), chunk(chunk) {
    for (int64_t row = 0; row < 4 * head_size; ++row)
      for (int64_t t = token_count / kLanes * kLanes; t < stride; t += kLanes) store(planes + row * stride + t, Vec{});
  }

  float* get_plane(int index, int64_t token) const { return planes + index * head_size * stride + token; }

  template <int Width>
  GRT_INLINE void store_attended(int64_t token, const Vec (&factor)[Width]) const {
    const int64_t row_count = head_size, row_stride = stride;
    const Vec* sums = state;
    float* attended = get_plane(kAttended, token);
    for (int64_t c = 0; c < row_count; ++c)
      GRT_UNROLLED_FOR(j, Width) store(attended + c * row_stride + j * kLanes, sums[c * Width + j] * factor[j]);
  }

  template <int Width>
  void run_projection(const CoupledStages& cascade, const Vec* in) const {
    for (int64_t k = 0; k < cascade.job.shape.stage_count; ++k)
      cascade.run_stage<Width>(k, k ? state : in, state, offsets, offsets);
  }
};

GRT_INLINE CascadeJob select_column(CascadeJob job, int64_t column) {
  job.column = column;
  return job;
}

// Fills the planes of a head's queries, keys and values.
struct InputProjections {
  const HeadWorkspace& head;
  const int64_t column;
  const CascadeJob jobs[3]{select_column(head.job.projections[0], column),
                           select_column(head.job.projections[1], column),
                           select_column(head.job.projections[2], column)};
  const CoupledStages cascades[3]{CoupledStages(jobs[0]), CoupledStages(jobs[1]), CoupledStages(jobs[2])};

  template <int Width>
  void run(int64_t first, int64_t) const {
    const int64_t head_size = head.head_size, stride = head.stride;
    const float* scale = head.job.norms[0] + column;
    Vec *input = head.input, *state = head.state;
    for (int j = 0; j < Width; ++j) {
      const Vec *x = get_tile(head.chunk.x, first + j * kLanes, head.hidden_size),
                inverse = x[round_to_lanes(head.hidden_size)];
      for (int64_t c = 0; c < head_size; ++c) input[c * Width + j] = x[column + c] * inverse * scale[c];
    }
    for (int index = 0; index < 3; ++index) {
      head.run_projection<Width>(cascades[index], input);
      float* plane = head.get_plane(index, first);
      for (int64_t c = 0; c < head_size; ++c) GRT_UNROLL
      for (int j = 0; j < Width; ++j) store(plane + c * stride + j * kLanes, state[c * Width + j]);
    }
  }
};

// Attention for one sequence. Its last tile overwrites outputs of the next sequence, so sequences run in order.
struct SequenceAttention {
  const HeadWorkspace& head;
  const int64_t begin, length;

  template <int Width>
  void run(int64_t first, int64_t token_count) const {
    const int64_t head_size = head.head_size, stride = head.stride,
                  key_count = head.job.attention.causal ? first + token_count : length;
    Vec inverse[Width], *state = head.state;
    // Rounding the key count up costs less than a remainder loop. The extra scores are ignored.
    multiply_rows<Width, false>(Matrix<true>{head.get_plane(head.kKeys, begin), stride},
                                head.get_plane(head.kQueries, begin + first), stride, as_floats(head.scores),
                                Width * kLanes, (key_count + 3) / 4 * 4, head_size);
    compute_softmax_numerators<Width>(head.job.attention, head.scores, first, key_count, inverse);
    multiply_tile<Width>(Matrix<false>{head.get_plane(head.kValues, begin), stride}, head.scores, state, head_size,
                         key_count);
    head.store_attended<Width>(begin + first, inverse);
  }
};

// Runs the output projection of a head and adds it to x, or writes it to `branch` if a post-norm needs all heads.
struct OutputProjection {
  const HeadWorkspace& head;
  const int64_t column;
  const CascadeJob job = select_column(head.job.projections[3], column);
  const CoupledStages cascade{job};

  template <int Width>
  void run(int64_t first, int64_t) const {
    const int64_t head_size = head.head_size, stride = head.stride;
    const float *attended = head.get_plane(head.kAttended, first), gate = head.job.gates[0];
    const bool is_deferred = head.job.post_norms[0];
    Vec* state = head.state;
    for (int64_t c = 0; c < head_size; ++c) GRT_UNROLL
    for (int j = 0; j < Width; ++j) state[c * Width + j] = load(attended + c * stride + j * kLanes);
    head.run_projection<Width>(cascade, state);
    for (int j = 0; j < Width; ++j) {
      Vec* x = get_tile(is_deferred ? head.chunk.branch : head.chunk.x, first + j * kLanes, head.hidden_size) + column;
      for (int64_t c = 0; c < head_size; ++c)
        x[c] = is_deferred ? state[c * Width + j] : x[c] + gate * state[c * Width + j];
    }
  }
};

void run_block_heads(const BlockJob& job, const TokenChunk& chunk, int64_t first_head, int64_t end_head) {
  const HeadWorkspace head(job, chunk);
  for (int64_t column = first_head * head.head_size; column < end_head * head.head_size; column += head.head_size) {
    const InputProjections inputs{head, column};
    for_each_tile(inputs, 0, head.token_count);
    for (int64_t i = 0; i < chunk.sequence_count; ++i) {
      const int64_t begin = chunk.offsets[i] - chunk.offsets[0], length = chunk.offsets[i + 1] - chunk.offsets[i];
      const SequenceAttention attention{head, begin, length};
      for_each_tile(attention, 0, length);
    }
    const OutputProjection outputs{head, column};
    for_each_tile(outputs, 0, head.token_count);
  }
}

void add_branch(const BlockJob& job, int index, Vec* x, Vec* branch) {
  const int64_t hidden_size = job.attention.hidden_size;
  const float gate = job.gates[index];
  if (job.post_norms[index]) normalize_tile(branch, job.post_norms[index], branch, hidden_size);
  for (int64_t c = 0; c < hidden_size; ++c) x[c] += gate * branch[c];
}

// The steps of a block after attention, each on one tile `x`.
struct TileBranches {
  const BlockJob& job;
  const int64_t hidden_size = job.attention.hidden_size;
  const CoupledStages mixer{job.mixer};
  const FeedForwardStages feed_forward{job.feed_forward};
  Scratch<Vec> state{feed_forward.row_count}, offsets{hidden_size / 2};

  explicit TileBranches(const BlockJob& job) : job(job) {}

  void add_mixer(Vec* x) const {
    if (!job.mixer.shape.stage_count) return;
    normalize_tile(x, job.norms[1], state, hidden_size);
    for (int64_t k = 0; k < job.mixer.shape.stage_count; ++k) mixer.run_stage<1>(k, state, state, offsets, offsets);
    add_branch(job, 1, x, state);
  }

  void add_feed_forward(Vec* x) const {
    normalize_tile(x, job.norms[2], state, hidden_size);
    clear(state + hidden_size, feed_forward.row_count - hidden_size);
    feed_forward.run_in_place(state);
    add_branch(job, 2, x, state);
  }
};

void run_block_tokens(const BlockJob& job, const TokenChunk& chunk, int64_t begin, int64_t end) {
  const TileBranches branches(job);
  for (int64_t first = begin; first < end; first += kLanes) {
    Vec* x = get_tile(chunk.x, first, branches.hidden_size);
    branches.add_mixer(x);
    branches.add_feed_forward(x);
    update_inverse_norms(x, branches.hidden_size);
  }
}
