// The coupled cascade of coupled_stage.h in fixed point, for one group of g pairs.
//
// A token's 2g coordinates are scale * u, where u is an int16 vector with a norm from half of kMaxQuantizedNorm to all
// of it. Row r holds u[r] and u[r + g] in each lane. No stride crosses that boundary, so an instruction processes pairs
// p and p + g / 2 together, and its result is already in the operand layout of the dot product instruction.
#pragma once

// g rows of int16 values, then a row of scales and a row of the squared norms of u. Rows are `stride` lanes apart.
struct Int16Tile {
  float* data;
  int64_t stride, group_size;

  static constexpr int64_t kExtraRows = 2;

  GRT_INLINE Int16Tile from_token(int64_t token) const { return {data + token, stride, group_size}; }
  GRT_INLINE float* get_row(int64_t row, int j = 0) const { return data + row * stride + j * kLanes; }
  GRT_INLINE float* get_scales(int j = 0) const { return get_row(group_size, j); }
  GRT_INLINE float* get_squared_norms(int j = 0) const { return get_row(group_size + 1, j); }

  // Fills vector j with multiplier * values[c * value_stride] for each c < 2g.
  GRT_INLINE void quantize(int j, const Vec* values, int64_t value_stride, Vec multiplier) const {
    const int64_t g = group_size;
    const Vec *low = values, *high = values + g * value_stride;
    Vec squares[4] = {};
    for (int64_t r = 0; r < g; r += 2) GRT_UNROLLED_FOR(i, 2) {
        const int64_t index = (r + i) * value_stride;
        squares[i] += low[index] * low[index];
        squares[2 + i] += high[index] * high[index];
      }
    const Vec norm = safe_sqrt((squares[0] + squares[1]) + (squares[2] + squares[3]));
    const Vec factor = fast_divide(splat(kMaxQuantizedNorm), norm);
    for (int64_t r = 0; r < g; ++r)
      store_shorts(get_row(r, j), pack_halves(low[r * value_stride] * factor, high[r * value_stride] * factor));
    store(get_scales(j), multiplier * norm * (1 / kMaxQuantizedNorm));
    store(get_squared_norms(j), splat(kMaxQuantizedNorm * kMaxQuantizedNorm));
  }

  // Fills vector j with the PearlNorm of 2g rows of a float tile. `buffer` has 2g vectors.
  GRT_INLINE void quantize_normalized(int j, const Vec* x, const float* norm_scale, Vec inverse_norm,
                                      Vec* buffer) const {
    for (int64_t c = 0; c < 2 * group_size; ++c) buffer[c] = x[c] * norm_scale[c];
    quantize(j, buffer, 1, inverse_norm);
  }

  // Adds gate * vector j to 2g rows of a float tile.
  GRT_INLINE void add_to(int j, float gate, Vec* x) const {
    const Vec scale = gate * load(get_scales(j));
    for (int64_t r = 0, g = group_size; r < g; ++r) {
      const Pair values = unpack_halves(load_shorts(get_row(r, j)));
      x[r] += scale * values.a;
      x[r + g] += scale * values.b;
    }
  }
};

// The weights of one stage of one group.
struct Int16Stage {
  // Two [g][g][2] matrices: the couplings of the quadratic features, and of the linear ones. Output 2p + half is the
  // angle of pair p + half * g / 2.
  const int16_t* couplings;
  const int16_t* matrices;  // [g / 2][aa, ab, ba, bb][2], in Q15 and divided by `gain`
  float quadratic_step, linear_step, gain;
  int32_t stride;
};

struct Int16Cascade {
  const Int16Stage* stages;  // [group][stage], or null if the cascade runs in float32
  const RotationTable* rotations;
  int64_t stage_count, group_size;
  bool mixer;

  // Checks that no stride crosses the middle of a group.
  static bool supports(const CascadeShape& shape) {
    return shape.stage_count && shape.group_size % (int64_t{1} << min(shape.level_count, shape.stage_count)) == 0;
  }

  // The number of vectors in run_stage's `buffer`.
  int64_t get_buffer_size() const { return 2 * group_size * kInt16TileWidth; }

  // Runs one stage on Width vectors of tokens. `out` may alias `in`.
  template <int Width>
  GRT_INLINE void run_stage(int64_t group, int64_t stage_index, const Int16Tile& in, const Int16Tile& out,
                            Vec* buffer) const {
    const Int16Stage& stage = stages[group * stage_count + stage_index];
    group_size == 16 ? run_sized_stage<Width, 16>(stage, in, out, buffer)
                     : run_sized_stage<Width, 0>(stage, in, out, buffer);
  }

 private:
  // GroupSize is group_size as a constant, which unrolls the loops for the most common size, or else 0.
  template <int Width, int GroupSize>
  __attribute__((noinline)) void run_sized_stage(const Int16Stage stage, Int16Tile in, Int16Tile out,
                                                 Vec* buffer) const {
    if (GroupSize) in.group_size = out.group_size = GroupSize;
    float *features = as_floats(buffer), *preactivations = as_floats(buffer + in.group_size * Width);
    Vec quadratic_scale[Width], linear_scale[Width], squares[Width];
    mixer ? write_quadratic_features<Width, true>(in, stage.stride, features, squares)
          : write_quadratic_features<Width, false>(in, stage.stride, features, squares);
    GRT_UNROLLED_FOR(j, Width) {
      // The linear features are scale * u, and the quadratic ones are scale * ratio * features.
      const Vec scale = load(in.get_scales(j)), ratio = scale * kQ15One;
      const Vec norm = scale * safe_sqrt(ratio * ratio * squares[j] + load(in.get_squared_norms(j)));
      const Vec factor = fast_divide(scale * kQ13One, norm + (mixer ? 1e-2f : 1e-6f));
      quadratic_scale[j] = factor * ratio * stage.quadratic_step;
      linear_scale[j] = factor * stage.linear_step;
    }
    multiply_couplings<Width>(stage, in, features, quadratic_scale, linear_scale, preactivations);
    rotate_pairs<Width>(stage, in, out, preactivations);
  }

  template <int Width>
  static GRT_INLINE Int16Pair read_pairs(const Int16Tile& tile, int64_t pair, int64_t stride, int j) {
    const float* low = tile.get_row(get_low_row(pair, stride), j);
    return {load_shorts(low), load_shorts(low + stride * tile.stride)};
  }

  // Writes the squared radius of pair p to row 2p of `features`, and its cross term to row 2p + 1, both in Q15.
  template <int Width, bool Mixer>
  GRT_INLINE void write_quadratic_features(const Int16Tile& in, int64_t stride, float* features,
                                           Vec (&squares)[Width]) const {
    DotSum sums[Width][2] = {};
    Int16Pair x[Width];
    const auto write = [&](int j, Int16Pair next) __attribute__((always_inline)) {
      const Shorts square = multiply_q15(x[j].a, x[j].a) + multiply_q15(x[j].b, x[j].b);
      const Shorts cross =
          multiply_q15(x[j].a, Mixer ? next.a : next.b) - multiply_q15(x[j].b, Mixer ? next.b : next.a);
      store_shorts(features + j * kLanes, square);
      store_shorts(features + (Width + j) * kLanes, cross);
      sums[j][0].add(square, square);
      sums[j][1].add(cross, cross);
      x[j] = next;
    };
    GRT_UNROLLED_FOR(j, Width) x[j] = read_pairs<Width>(in, 0, stride, j);
    for (int64_t p = 1; p < in.group_size / 2; ++p, features += 2 * Width * kLanes)
      GRT_UNROLLED_FOR(j, Width) write(j, read_pairs<Width>(in, p, stride, j));
    GRT_UNROLLED_FOR(j, Width) {
      const Int16Pair first = read_pairs<Width>(in, 0, stride, j);
      write(j, {swap_halves(first.a), swap_halves(first.b)});
      squares[j] = sums[j][0].get() + sums[j][1].get();
    }
  }

  // Writes the argument of each tanh in Q13, for outputs from `first` on.
  template <int Width, int Rows = FastDotSum::kSumCount / Width>
  GRT_INLINE void multiply_couplings(const Int16Stage& stage, const Int16Tile& in, const float* features,
                                     const Vec (&quadratic_scale)[Width], const Vec (&linear_scale)[Width],
                                     float* preactivations, int64_t first = 0) const {
    const int64_t g = in.group_size;
    for (; first + Rows <= g; first += Rows) {
      Vec quadratic[Rows][Width], linear[Rows][Width];
      multiply_int16<FastDotSum>({stage.couplings + 2 * g * g, 2, 2 * g}, first, in.data, in.stride, g, linear);
      multiply_int16<FastDotSum>({stage.couplings, 2, 2 * g}, first, features, Width * kLanes, g, quadratic);
      GRT_UNROLLED_FOR(p, Rows / 2) GRT_UNROLLED_FOR(j, Width) {
        Vec z[2];
        GRT_UNROLLED_FOR(half, 2)
        z[half] = quadratic[2 * p + half][j] * quadratic_scale[j] + linear[2 * p + half][j] * linear_scale[j];
        store_shorts(preactivations + ((first / 2 + p) * Width + j) * kLanes, pack_halves(z[0], z[1]));
      }
    }
    if constexpr (Rows > 2)
      multiply_couplings<Width, Rows / 2>(stage, in, features, quadratic_scale, linear_scale, preactivations, first);
  }

  template <int Width>
  GRT_INLINE void rotate_pairs(const Int16Stage& stage, const Int16Tile& in, const Int16Tile& out,
                               const float* preactivations) const {
    const RotationTable table = *rotations;
    const int64_t g = in.group_size, stride = stage.stride;
    DotSum sums[Width][2] = {};
    for (int64_t p = 0; p < g / 2; ++p) {
      // The next stage's weights follow. A model's weights exceed L2, and a single text reads each only once.
      const int16_t* next_weights = stage.matrices + 4 * g + p * 8 * (g + 1);
      for (int64_t i = 0; i < 8 * (g + 1); i += 32) __builtin_prefetch(next_weights + i, 0, 2);
      Shorts matrix[4];
      GRT_UNROLLED_FOR(i, 4) matrix[i] = broadcast_two(stage.matrices + 8 * p + 2 * i);
      GRT_UNROLLED_FOR(j, Width) {
        const Int16Pair x = read_pairs<Width>(in, p, stride, j);
        const Int16Pair by = table.evaluate(load_shorts(preactivations + (p * Width + j) * kLanes));
        const Shorts a = multiply_q15(x.a, by.a) - multiply_q15(x.b, by.b);
        const Shorts b = multiply_q15(x.a, by.b) + multiply_q15(x.b, by.a);
        GRT_UNROLLED_FOR(i, 2) {
          const Shorts y = multiply_q15(a, matrix[2 * i]) + multiply_q15(b, matrix[2 * i + 1]);
          store_shorts(out.get_row(get_low_row(p, stride) + i * stride, j), y);
          sums[j][i].add(y, y);
        }
      }
    }
    // The matrices never increase the norm. An integer factor restores its range, with no rounding.
    Shorts factors[Width];
    GRT_UNROLLED_FOR(j, Width) {
      const Vec square = sums[j][0].get() + sums[j][1].get();
      const Integers factor = __builtin_convertvector(
          clamp_min(fast_divide(splat(kMaxQuantizedNorm), safe_sqrt(square, 1.0f)), 1.0f), Integers);
      factors[j] = (Shorts)((Bits)factor << 16 | (Bits)factor);
      // The minimum keeps the scale of an all-zero token from becoming subnormal, which is slow.
      store(out.get_scales(j), clamp_min(load(in.get_scales(j)) * stage.gain / to_float(factor), 1e-15f));
      store(out.get_squared_norms(j), square * to_float(factor) * to_float(factor));
    }
    for (int64_t r = 0; r < g; ++r)
      GRT_UNROLLED_FOR(j, Width) store_shorts(out.get_row(r, j), load_shorts(out.get_row(r, j)) * factors[j]);
  }
};

// Quantizes one stage of one group into 4g^2 + 4g values at `packed`.
Int16Stage pack_int16_stage(const float* coupling, const PairMatrix* matrices, int64_t g, int64_t stride,
                            int16_t* packed) {
  const auto get_coupling = [&](int64_t block, int64_t pair, int64_t half, int64_t output) {
    return coupling[(block * g + pair + half * g / 2) * g + output / 2 + output % 2 * g / 2];
  };
  Int16Stage stage{packed, packed + 4 * g * g};
  stage.stride = stride;
  stage.quadratic_step = quantize_matrix<FastDotSum>(
      g, g, [&](int64_t m, int64_t k, int64_t half) { return get_coupling(k % 2 ? 3 : 0, k / 2, half, m); }, packed);
  stage.linear_step = quantize_matrix<FastDotSum>(
      g, g,
      [&](int64_t m, int64_t row, int64_t half) {
        return get_coupling(row & stride ? 2 : 1, row / (2 * stride) * stride + row % stride, half, m);
      },
      packed + 2 * g * g);
  float max_gain = 1e-30f, nan_check = 0 * (stage.quadratic_step + stage.linear_step);
  for (const PairMatrix* m = matrices; m < matrices + g; ++m) {
    const float low = hypotf(m->aa, m->ab), high = hypotf(m->ba, m->bb);
    max_gain = fmaxf(max_gain, fmaxf(low, high));
    nan_check += 0 * (low + high);
  }
  for (int64_t p = 0; p < g; ++p) {
    const float entries[] = {matrices[p].aa, matrices[p].ab, matrices[p].ba, matrices[p].bb};
    for (int i = 0; i < 4; ++i)
      packed[4 * g * g + 8 * (p % (g / 2)) + 2 * i + p / (g / 2)] = lrintf(entries[i] / max_gain * (kQ15One - 1));
  }
  stage.gain = max_gain * kQ15One / (kQ15One - 1) / kRotationGain + nan_check;  // integers cannot carry a NaN
  return stage;
}

// Returns a cascade with null `stages` if its shape is not supported. `job.matrices` must be set.
Int16Cascade pack_int16_cascade(const CascadeJob& job, const RotationTable* rotations, Arena& arena) {
  const CascadeShape& shape = job.shape;
  if (!Int16Cascade::supports(shape)) return {};
  const int64_t g = shape.group_size, pair_count = shape.hidden_size / 2, stage_size = 4 * g * g + 4 * g;
  const int64_t total_count = pair_count / g * shape.stage_count;
  Int16Stage* stages = arena.allocate_array<Int16Stage>(total_count);
  int16_t* packed = arena.allocate_array<int16_t>((total_count + 1) * stage_size);  // one more, for prefetch addresses
  const StageMatrices matrices(job.matrices, nullptr, nullptr, pair_count, shape.stage_count, 0, pair_count);
  for (int64_t i = 0; i < total_count; ++i) {
    const int64_t first = i / shape.stage_count * g, k = i % shape.stage_count;
    stages[i] = pack_int16_stage(job.couplings + (k * pair_count + first) * 4 * g, matrices[k] + first, g,
                                 get_stride(k, shape.level_count), packed + i * stage_size);
  }
  return {stages, rotations, shape.stage_count, g, shape.mixer};
}
