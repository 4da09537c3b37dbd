// The attention branch of block.h in fixed point. Queries and keys are multiplied as the cascades leave them, and each
// token's scale is applied to the float scores.
#pragma once

// The rounding errors of more attention weights than this could overflow their sum.
constexpr int64_t kMaxInt16Length = 16384;

class Int16Heads {
 public:
  Int16Heads(const BlockJob& job, const Int16Cascade* projections, const TokenChunk& chunk)
      : job_(job), projections_(projections), chunk_(chunk) {
    // Attention reads up to one vector past the last token.
    for (int64_t row = 0; row < kPlaneCount * plane_rows_; ++row)
      store(memory_ + row * stride_ + round_to_lanes(token_count_), Vec{});
    for (int64_t c = 0; c < 2 * g_; ++c) memset(value_rows_ + c * stride_ + round_to_lanes(token_count_), 0, 4);
  }

  void run_head(int64_t head) const {
    const int64_t column = 2 * g_ * head, hidden_size = job_.attention.hidden_size;
    for (int64_t t = 0; t < token_count_; t += kLanes) {
      const Vec* x = get_tile(chunk_.x, t, hidden_size);
      get_plane(kAttended).from_token(t).quantize_normalized(0, x + column, job_.norms[0] + column,
                                                             x[round_to_lanes(hidden_size)], buffer_);
    }
    // Consecutive calls are independent, so the end of one overlaps the start of the next.
    for (int64_t k = 0; k < projections_->stage_count; ++k)
      for (int plane = kQueries; plane <= kValues; ++plane) run_stage(plane, head, k, k ? plane : kAttended);
    split_values();
    for (int64_t i = 0; i < chunk_.sequence_count; ++i) {
      const Sequence sequence{*this, chunk_.offsets[i] - chunk_.offsets[0], chunk_.offsets[i + 1] - chunk_.offsets[i]};
      for_each_tile<kInt16TileWidth>(sequence, 0, sequence.length);
    }
    for (int64_t k = 0; k < projections_->stage_count; ++k) run_stage(kAttended, head, k, kAttended);
    const bool is_deferred = job_.post_norms[0];
    for (int64_t t = 0; t < token_count_; t += kLanes) {
      Vec* x = get_tile(is_deferred ? chunk_.branch : chunk_.x, t, hidden_size) + column;
      if (is_deferred) clear(x, 2 * g_);
      get_plane(kAttended).from_token(t).add_to(0, is_deferred ? 1.0f : job_.gates[0], x);
    }
  }

 private:
  // A plane's index is also that of the projection that writes it. kAttended first holds the normalized input.
  enum Plane { kQueries, kKeys, kValues, kAttended, kPlaneCount };

  // Values are divided by this, so that a query's weights can sum to kMaxWeightSum without overflowing a DotSum.
  static constexpr int kValueDivisor = 4;
  static constexpr float kMaxWeightSum = 250000;

  GRT_INLINE Int16Tile get_plane(int plane) const { return {memory_ + plane * plane_rows_ * stride_, stride_, g_}; }

  struct Stage {
    const Int16Cascade& cascade;
    int64_t head, index;
    Int16Tile in, out;
    Vec* buffer;

    template <int Width>
    void run(int64_t first, int64_t) const {
      cascade.run_stage<Width>(head, index, in.from_token(first), out.from_token(first), buffer);
    }
  };

  void run_stage(int plane, int64_t head, int64_t index, int input_plane) const {
    const Stage stage{projections_[plane], head, index, get_plane(input_plane), get_plane(plane), buffer_};
    for_each_tile<kInt16TileWidth>(stage, 0, token_count_);
  }

  // Copies the values to one int16 row for each coordinate, in which a lane-sized load gives two adjacent tokens.
  void split_values() const {
    typedef int16_t HalfShorts __attribute__((vector_size(2 * kLanes)));
    const Int16Tile values = get_plane(kValues);
    const int64_t g = g_, stride = stride_, token_count = token_count_;
    int16_t* rows = value_rows_;
    for (int64_t r = 0; r < g; ++r)
      for (int64_t t = 0; t < token_count; t += kLanes) {
        const Bits both = (Bits)multiply_q15(load_shorts(values.get_row(r) + t), Shorts{} + 32768 / kValueDivisor);
        GRT_UNROLLED_FOR(half, 2) {
          const HalfShorts row = __builtin_convertvector(both >> 16 * half, HalfShorts);
          memcpy(rows + (r + half * g) * stride + t, &row, sizeof(row));
        }
      }
  }

  // Attention for one sequence. Its last tile overwrites outputs of the next sequence, so sequences run in order.
  struct Sequence {
    const Int16Heads& heads;
    const int64_t begin, length;

    // Writes the scores of keys from `key` on, without the query's scale. The key count is rounded up to 4.
    template <int Width, int Rows = DotSum::kSumCount / Width>
    GRT_INLINE void write_scores(const Int16Tile& queries, int64_t key_count, Vec* scores, int64_t key = 0) const {
      const Int16Tile keys = heads.get_plane(kKeys).from_token(begin);
      const Int16Matrix matrix{reinterpret_cast<const int16_t*>(keys.data), 2, 2 * keys.stride};
      for (; key + Rows <= key_count + 3; key += Rows) {
        Vec products[Rows][Width];
        multiply_int16<DotSum>(matrix, key, queries.data, queries.stride, keys.group_size, products);
        GRT_UNROLLED_FOR(m, Rows) {
          const float scale = keys.get_scales()[key + m];
          GRT_UNROLLED_FOR(j, Width) scores[(key + m) * Width + j] = products[m][j] * scale;
        }
      }
      if constexpr (Rows > 4) write_scores<Width, Rows / 2>(queries, key_count, scores, key);
    }

    // Replaces the scores with int16 weights, two keys to a row, which include the values' scales. Writes the factor
    // that turns their product with the value rows into the attention output to `units`.
    template <int Width>
    GRT_INLINE void write_weights(const Int16Tile& queries, int64_t key_count, Vec* scores, Vec (&units)[Width]) const {
      const float* value_scales = heads.get_plane(kValues).get_scales() + begin;
      Vec max_score[Width], scale[Width], min_difference[Width], factor[Width];
      Vec total[Width] = {}, weight_sum[Width] = {}, max_weight[Width] = {};
      GRT_UNROLLED_FOR(j, Width) {
        scale[j] = load(queries.get_scales(j)) * heads.exponent_scale_;
        min_difference[j] = fast_divide(splat(-40.0f), clamp_min(scale[j], 1e-30f));  // avoids subnormal weights
        max_score[j] = scores[j];
      }
      for (int64_t key = 1; key < key_count; ++key)
        GRT_UNROLLED_FOR(j, Width) max_score[j] = clamp_min(max_score[j], scores[key * Width + j]);
      for (int64_t key = 0; key < key_count; ++key) {
        const float value_scale = value_scales[key];
        GRT_UNROLLED_FOR(j, Width) {
          const Vec numerator =
              exp2_scaled(clamp_min(scores[key * Width + j] - max_score[j], min_difference[j]), scale[j]);
          const Vec weight = scores[key * Width + j] = numerator * value_scale;
          total[j] += numerator;
          weight_sum[j] += weight;
          max_weight[j] = clamp_min(max_weight[j], weight);
        }
      }
      GRT_UNROLLED_FOR(j, Width) {
        const Vec step = clamp_min(weight_sum[j] * (1 / kMaxWeightSum), max_weight[j] * (1 / kMaxQuantizedNorm));
        factor[j] = fast_reciprocal(step);
        units[j] = fast_divide(step * float(kValueDivisor), total[j]);
        scores[key_count * Width + j] = Vec{};
      }
      for (int64_t i = 0; 2 * i < key_count; ++i) GRT_UNROLLED_FOR(j, Width) {
          const Vec* two = scores + 2 * i * Width + j;
          store_shorts(scores + i * Width + j, pack_halves(two[0] * factor[j], two[Width] * factor[j]));
        }
    }

    // Writes the weighted sums of the values, for coordinates from `c` on.
    template <int Width, int Rows = DotSum::kSumCount / Width>
    GRT_INLINE void sum_weighted_values(const Vec* weights, int64_t key_count, Vec* out, int64_t c = 0) const {
      const Int16Matrix matrix{heads.value_rows_ + begin, heads.stride_, 2};
      if constexpr (Rows <= 8)  // each row takes an address register
        for (; c + Rows <= 2 * heads.g_; c += Rows) {
          Vec sums[Rows][Width];
          multiply_int16<DotSum>(matrix, c, as_floats(weights), Width * kLanes, (key_count + 1) / 2, sums);
          GRT_UNROLLED_FOR(m, Rows) GRT_UNROLLED_FOR(j, Width) out[(c + m) * Width + j] = sums[m][j];
        }
      if constexpr (Rows > 4) sum_weighted_values<Width, Rows / 2>(weights, key_count, out, c);
    }

    template <int Width>
    __attribute__((noinline)) void run(int64_t first, int64_t query_count) const {
      const bool causal = heads.job_.attention.causal;
      const int64_t key_count = causal ? first + query_count : length;
      const Int16Tile queries = heads.get_plane(kQueries).from_token(begin + first);
      Vec units[Width], *scores = heads.scores_, *attended = heads.buffer_;
      write_scores<Width>(queries, key_count, scores);
      if (causal) apply_causal_mask<Width>(scores, first, key_count);
      write_weights<Width>(queries, key_count, scores, units);
      sum_weighted_values<Width>(scores, key_count, attended);
      const Int16Tile out = heads.get_plane(kAttended).from_token(begin + first);
      GRT_UNROLLED_FOR(j, Width) out.quantize(j, attended + j, Width, units[j]);
    }
  };

  const BlockJob& job_;
  const Int16Cascade* const projections_;
  const TokenChunk& chunk_;
  const int64_t g_ = projections_->group_size, plane_rows_ = g_ + Int16Tile::kExtraRows;
  const int64_t token_count_ = count_tokens(chunk_), stride_ = get_plane_stride(token_count_);
  const float exponent_scale_ = get_score_scale(job_.attention) * kLog2E;
  Scratch<float> memory_{kPlaneCount * plane_rows_ * stride_};
  Scratch<int16_t> value_rows_{2 * g_ * stride_};
  Scratch<Vec> buffer_{projections_->get_buffer_size()}, scores_{stride_ * kInt16TileWidth};
};
