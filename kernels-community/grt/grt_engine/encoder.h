// The whole encoder, from ids to unit vectors. Each token has its own SIMD lane, and the order of every sum depends
// only on its text, so a vector does not depend on the rest of its batch.
#pragma once

// A chunk is large enough to fill its tiles and amortize reading the weights, and small enough for L2.
constexpr int64_t kMaxChunkTokens = 384, kMaxChunkTexts = 128;

// Claiming a task costs about as much as a very small one, so those are grouped: one group for each of four threads.
GRT_INLINE int64_t get_coarse_grain_size(int64_t count) { return (count + 3) / 4; }

// A zero vector stays zero.
void scale_to_norm(const float* vector, float target_norm, float* out, int64_t size) {
  const float norm = sqrtf(sum_squares(vector, size));
  scale_row(vector, target_norm / (norm < 1e-12f ? 1e-12f : norm), out, size);
}

// Encodes texts [first_text, end_text) of a batch.
struct ChunkEncoder {
  const PackedModel& model;
  const Batch& batch;
  const int64_t first_text, end_text;
  const Weights& w = model.weights;
  const int64_t hidden_size = w.hidden_size;
  const int64_t first_token = batch.offsets[first_text], token_count = batch.offsets[end_text] - first_token;
  Scratch<float> x{count_chunk_floats(token_count, hidden_size)};
  Scratch<float> branch{w.block_count && w.blocks[0].post_norms[0] ? count_chunk_floats(token_count, hidden_size) : 0};
  Scratch<TokenRows> token_rows{token_count};
  const TokenChunk chunk{batch.offsets + first_text, end_text - first_text, x, branch};

  template <class Task>
  static void call_task(const void* task, int64_t index) {
    (*static_cast<const Task*>(task))(index);
  }

  // Calls body(begin, end) on ranges that cover [0, count): all at once, or with a task queue grain_size at a time.
  template <class Body>
  void run_parallel(int64_t count, int64_t grain_size, const Body& body) const {
    if (!batch.queue || count <= grain_size) return body(0, count);
    const auto task = [&](int64_t i) { body(i * grain_size, min((i + 1) * grain_size, count)); };
    parallel_for(*batch.queue, (count + grain_size - 1) / grain_size, call_task<decltype(task)>, &task);
  }

  void embed_tokens(int64_t begin, int64_t end) const {
    constexpr int64_t kPrefetchDistance = 6;  // the tables exceed every cache
    const TokenEmbedder embedder(w, model.frequencies);
    const int32_t* ids = batch.ids + first_token;
    const auto prefetch_token = [&](int64_t t) { embedder.prefetch(ids[t], token_rows[t]); };
    Scratch<float> rows(kLanes * hidden_size);
    for (int64_t t = begin; t < min(begin + kPrefetchDistance, end); ++t) prefetch_token(t);
    for (int64_t first = begin; first < end; first += kLanes) {
      const int64_t tile_end = min(first + kLanes, end);
      for (int64_t t = first; t < tile_end; ++t) {
        if (t + kPrefetchDistance < end) prefetch_token(t + kPrefetchDistance);
        embedder.embed(ids[t], token_rows[t], rows + (t - first) * hidden_size);
      }
      load_chunk(chunk, hidden_size, rows, first, tile_end);
    }
  }

  // Applies the final norm, and converts `x` from tiles to rows in place. A tile's rows start no later than the tile.
  void write_final_states() const {
    Scratch<Vec> tile(round_to_lanes(hidden_size));
    clear(tile + hidden_size, round_to_lanes(hidden_size) - hidden_size);
    for (int64_t first = 0; first < token_count; first += kLanes) {
      normalize_tile(get_tile(x, first, hidden_size), w.final_norm, tile, hidden_size);
      store_tile(tile, 1, x + first * hidden_size, hidden_size, token_count - first, hidden_size);
    }
    if (batch.states && token_count)
      memcpy(batch.states + first_token * hidden_size, x, token_count * hidden_size * sizeof(float));
  }

  // Returns the index in the batch of the first token of `text` after its prompt.
  int64_t get_first_pooled(int64_t text) const {
    return chunk.offsets[text] + min(batch.prompt_length, chunk.offsets[text + 1] - chunk.offsets[text]);
  }

  // `out` must be zero-initialized.
  void pool_text(int64_t text, float* out) const {
    const int64_t begin = get_first_pooled(text) - first_token, end = chunk.offsets[text + 1] - first_token;
    if (!batch.mean_pooling)
      return pool_forward({end - begin, hidden_size, x + begin * hidden_size, nullptr, nullptr, out}, 0, 1);
    // The result is normalized later, so the sum is equivalent to the mean.
    for (int64_t t = begin; t < end; ++t)
      for (int64_t c = 0; c < hidden_size; c += kLanes)
        accumulate(out + c, load(x + t * hidden_size + c, hidden_size - c), hidden_size - c);
  }

  // Applies the head in place to pooled vectors of norm sqrt(hidden_size), which are `stride` floats apart.
  void apply_head(float* vectors, int64_t stride) const {
    const Head& head = w.head;
    const int64_t text_count = chunk.sequence_count, semantic_size = hidden_size - head.word_size;
    const int64_t output_stride = round_to_panels(semantic_size), expand_panel_count = model.expand.count_panels();
    Scratch<float> direct(text_count * output_stride), contracted(text_count * output_stride);
    Scratch<float> expanded(text_count * round_to_panels(head.width));
    const LinearInput pooled(vectors, text_count, hidden_size);
    const int64_t panel_count = expand_panel_count + model.direct.count_panels();
    run_parallel(panel_count, get_coarse_grain_size(panel_count), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        i < expand_panel_count ? model.expand.apply(pooled, i, expanded, 0.0f)
                               : model.direct.apply(pooled, i - expand_panel_count, direct);
    });
    const LinearInput activations(expanded, text_count, head.width);
    run_parallel(model.contract.count_panels(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) model.contract.apply(activations, i, contracted);
    });
    for (int64_t text = 0; text < text_count; ++text, vectors += stride) {
      const int64_t length = chunk.offsets[text + 1] - get_first_pooled(text);
      if (!length) continue;  // its vector stays zero
      float *semantic = direct + text * output_stride, semantic_norm = 1;
      for (int64_t c = 0; c < semantic_size; c += kLanes)
        accumulate(semantic + c, load(contracted + text * output_stride + c), kLanes);
      if (head.word_size) {
        float* words = vectors + semantic_size;
        const float known_fraction = embed_exact_words(head, batch.ids + get_first_pooled(text), length, words);
        scale_row(words, sqrtf(head.word_fraction), words, head.word_size);
        semantic_norm = fmaxf(known_fraction, 0.05f) * sqrtf(1 - head.word_fraction);
      }
      scale_to_norm(semantic, semantic_norm, vectors, semantic_size);
    }
  }

  void write_vectors() const {
    const int64_t stride = round_to_panels(hidden_size), text_count = chunk.sequence_count;
    Scratch<float> vectors(text_count * stride);
    memset(vectors, 0, text_count * stride * sizeof(float));
    for (int64_t text = 0; text < text_count; ++text) {
      float* vector = vectors + text * stride;
      pool_text(text, vector);
      if (w.head.width) scale_to_norm(vector, sqrtf(hidden_size), vector, hidden_size);
    }
    if (w.head.width) apply_head(vectors, stride);
    for (int64_t text = 0; text < text_count; ++text)
      scale_to_norm(vectors + text * stride, 1, batch.vectors + (first_text + text) * batch.dimension, batch.dimension);
  }

  void encode() const {
    if (token_count) {
      for (const int64_t* text = chunk.offsets; text < chunk.offsets + chunk.sequence_count; ++text)
        find_rows(w.phase_offsets, batch.ids + *text, text[1] - *text, token_rows + (*text - first_token));
      run_parallel(token_count, kLanes, [&](int64_t begin, int64_t end) { embed_tokens(begin, end); });
      const int64_t head_grain_size = token_count > 2 * kLanes ? 1 : get_coarse_grain_size(w.head_count);
      for (const PackedBlock* block = model.blocks; block < model.blocks + w.block_count; ++block) {
        run_parallel(w.head_count, head_grain_size,
                     [&](int64_t begin, int64_t end) { block->run_heads(chunk, begin, end); });
        run_parallel(token_count, kLanes, [&](int64_t begin, int64_t end) { block->run_tokens(chunk, begin, end); });
      }
      write_final_states();
    }
    if (batch.vectors) write_vectors();
  }
};

void encode_batch(const void* model, const Batch& batch) {
  for (int64_t first = 0, end; first < batch.text_count; first = end) {
    end = first + 1;
    while (end < min(batch.text_count, first + kMaxChunkTexts) &&
           batch.offsets[end + 1] - batch.offsets[first] <= kMaxChunkTokens)
      ++end;
    ChunkEncoder{*static_cast<const PackedModel*>(model), batch, first, end}.encode();
  }
}
