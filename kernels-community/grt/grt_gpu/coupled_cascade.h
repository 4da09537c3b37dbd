// The coupled cascade. At each stage, for each group of pairs (a, b) with next pairs (a', b'):
//   f = [a^2 + b^2 | a | b | c]     t = angles + tanh((f / (|f| + eps)) @ coupling)     then rotate by t and scale
// A block keeps one span of one cascade, for a tile of tokens, in shared memory through all the stages.
// A thread processes four pairs of four tokens. It computes its group's features inside the product, so they are never
// stored and their norm needs no reduction. Couplings are read from global memory through the cache: those of a
// mixer's span would not fit in shared memory with the tile.

namespace grt {
namespace gpu {

struct ThreadMapping {
  bool is_active;  // false for surplus threads, if the span does not divide the tile size
  int vector_index, pair, group_start;
};

GRT_FN ThreadMapping map_thread(ThreadContext context, CascadeSizes sizes) {
  const int pair = context.index / sizes.vector_count * 4;
  return {pair < sizes.span / 2, context.index % sizes.vector_count, pair, pair / sizes.group_size * sizes.group_size};
}

struct CascadeJob {
  int cascade, first_pair;
  Window window;  // of x
  Weights weights;
};

// Consecutive jobs use the same weights.
GRT_FN CascadeJob get_job(CascadeSizes sizes, Output prepared, int job) {
  const int span_count = sizes.hidden_size / sizes.span;
  const int cascade = job / sizes.tile_count / span_count;
  const int column = job / sizes.tile_count % span_count * sizes.span;
  const int token = job % sizes.tile_count * 4 * sizes.vector_count;
  return {cascade,
          column / 2,
          {(Index)token * sizes.hidden_size + column, sizes.dtype, sizes.hidden_size, sizes.token_count - token,
           sizes.span},
          get_weight_set(prepared, cascade, sizes.stage_count * (sizes.hidden_size / 2), sizes.group_size)};
}

// Return the job's window of a tensor [cascades, N, D].
GRT_FN Window get_stacked_window(CascadeSizes sizes, CascadeJob job, int dtype) {
  return {job.window.offset + (Index)job.cascade * sizes.token_count * sizes.hidden_size, dtype, sizes.hidden_size,
          job.window.token_count, sizes.span};
}

GRT_FN Tile make_cascade_tile(CascadeSizes sizes, GRT_SHARED Float4* shared) {
  return {shared, sizes.span, sizes.vector_count, sizes.vector_count, 1};
}

// One stage of a job. The weights start at the span's first pair.
struct Stage {
  int stride, first_weight;
  Weights weights;
};

GRT_FN Stage get_stage(CascadeSizes sizes, CascadeJob job, int stage) {
  const int first = stage * (sizes.hidden_size / 2) + job.first_pair;
  const Weights all = job.weights;
  return {1 << (stage % sizes.level_count),
          first,
          {all.rotations + first, all.gain_derivatives + first, all.couplings + first * sizes.group_size}};
}

GRT_FN int get_next_in_group(int pair, int start, int group_size) {
  return pair + 1 == start + group_size ? start : pair + 1;
}

// c is a a' - b b' in the mixer and a b' - b a' in a projection: one formula, if the projection swaps the next pair.
GRT_FN Pair get_cross_operand(Pair next, bool is_mixer) {
  return {is_mixer ? next.a : next.b, is_mixer ? next.b : next.a};
}

GRT_FN Float4 compute_cross_feature(Pair x, Pair other) { return x.a * other.a - x.b * other.b; }

GRT_FN Float4 compute_inverse_norm(Float4 feature_norm, bool is_mixer) {
  Float4 result = feature_norm;
#pragma unroll
  for (int i = 0; i < 4; ++i) result[i] = fast_divide(1.0f, feature_norm[i] + (is_mixer ? 1e-2f : 1e-6f));
  return result;
}

struct Products {
  Float4 values[4];     // the arguments of tanh
  Float4 feature_norm;  // |f|
};

// This loop dominates the arithmetic: 64 multiply-adds per two shared-memory vectors and four weight vectors.
template <bool kMixer>
GRT_FN Products compute_coupling_products(CascadeSizes sizes, ThreadMapping mapping, Tile tile, Stage stage) {
  Products out = {{splat(0.0f), splat(0.0f), splat(0.0f), splat(0.0f)}, splat(0.0f)};
  GRT_GLOBAL const Float4* weights =
      stage.weights.couplings + mapping.group_start * sizes.group_size + (mapping.pair - mapping.group_start);
  Pair x = read_pair(tile, stage.stride, mapping.group_start, mapping.vector_index);
#pragma unroll 2
  for (int pair = mapping.group_start; pair < mapping.group_start + sizes.group_size;
       ++pair, weights += sizes.group_size) {
    const Float4 square_weights = weights[0], a_weights = weights[1], b_weights = weights[2],
                 cross_weights = weights[3];
    const Pair next = read_pair(tile, stage.stride, get_next_in_group(pair, mapping.group_start, sizes.group_size),
                                mapping.vector_index);
    const Float4 square = compute_squared_radius(x);
    const Float4 cross = compute_cross_feature(x, get_cross_operand(next, kMixer));
    out.feature_norm = out.feature_norm + square + square * square + cross * cross;  // the first term is a^2 + b^2
#pragma unroll
    for (int i = 0; i < 4; ++i)
      out.values[i] = out.values[i] + square * square_weights[i] + x.a * a_weights[i] + x.b * b_weights[i] +
                      cross * cross_weights[i];
    x = next;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) out.feature_norm[i] = safe_sqrt(out.feature_norm[i], 1e-15f);
  const Float4 inverse = compute_inverse_norm(out.feature_norm, kMixer);
#pragma unroll
  for (int i = 0; i < 4; ++i) out.values[i] = out.values[i] * inverse;
  return out;
}

// Return the rotation by the base angle plus an offset in [-1, 1].
GRT_FN Rotation make_offset_rotation(Float4 coefficients, Float4 offset) {
  const Float4 cos = taylor_cos(offset), sin = taylor_sin(offset);
  return {cos * coefficients[0] - sin * coefficients[1], sin * coefficients[0] + cos * coefficients[1], coefficients[2],
          coefficients[3]};
}

// A thread's saved vectors are kBlockSize apart, so accesses coalesce. Pair i uses slots 3i to 3i + 2, and |f| slot 12.
GRT_FN int get_saved_offset(int stage, int slot) { return (stage * kCascadeSavedVectors + slot) * kBlockSize; }

template <bool kSave>
GRT_FN void run_stages(ThreadContext context, CascadeSizes sizes, CascadeJob job, Tile tile, GRT_GLOBAL Float4* saved) {
  const ThreadMapping mapping = map_thread(context, sizes);
  for (int index = 0; index < sizes.stage_count; ++index) {
    const Stage stage = get_stage(sizes, job, index);
    Products products = {};
    if (mapping.is_active)
      products = sizes.is_mixer ? compute_coupling_products<true>(sizes, mapping, tile, stage)
                                : compute_coupling_products<false>(sizes, mapping, tile, stage);
    barrier(context);  // the whole group has read the pairs that are about to change
    if (mapping.is_active) {
      if (kSave) saved[get_saved_offset(index, 12)] = products.feature_norm;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pair x = read_pair(tile, stage.stride, mapping.pair + i, mapping.vector_index);
        if (kSave) {
          saved[get_saved_offset(index, 3 * i)] = x.a;
          saved[get_saved_offset(index, 3 * i + 1)] = x.b;
          saved[get_saved_offset(index, 3 * i + 2)] = products.values[i];
        }
        const Rotation rotation =
            make_offset_rotation(stage.weights.rotations[mapping.pair + i], fast_tanh(products.values[i]));
        write_pair(tile, stage.stride, mapping.pair + i, mapping.vector_index, rotate_pair(x, rotation));
      }
    }
    barrier(context);
  }
}

struct CoupledCascade {
  enum { shared_vector_count = kCascadeTileVectors };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4* shared, CascadeSizes sizes, Input x, Output prepared,
                         Output out) {
    const CascadeJob job = get_job(sizes, prepared, context.block);
    const Tile tile = make_cascade_tile(sizes, shared);
    load_tile(context, tile, x, job.window);
    run_stages<false>(context, sizes, job, tile, nullptr);
    store_tile(context, tile, out, get_stacked_window(sizes, job, sizes.dtype));
  }
};

}  // namespace gpu
}  // namespace grt
