// The coupled cascade's gradients. With u = f @ coupling and z = u / (|f| + eps):
//   du = dt (1 - tanh^2 z) / (|f| + eps)     dcoupling = f^T du     df = coupling du - (du . z) f / |f|
// A block recomputes its tile's forward pass, saves each stage's inputs and z, and backpropagates through the stages.

namespace grt {
namespace gpu {

// Between stages the second tile holds the gradient. Within a stage the gradient is in registers, and the tile's memory
// is reused for this buffer.
struct ExchangeBuffer {
  GRT_SHARED Float4* du;      // [pair][vector_index]
  GRT_SHARED Float4* radial;  // [thread]: du . z over its pairs
  GRT_SHARED Float4* sums;  // [angle, low gain, high gain][thread]: for each of its pairs, the gradient over its tokens
};
static_assert((4 + 1 + 3) * kBlockSize <= kCascadeTileVectors, "ExchangeBuffer must fit in the gradient tile");

struct FourPairs {
  Pair pairs[4];
};

// Backpropagate through the rotations. Write the stage's inputs to `state`, and fill `exchange`.
GRT_FN FourPairs backpropagate_rotations(ThreadContext context, CascadeSizes sizes, ThreadMapping mapping, Stage stage,
                                         GRT_GLOBAL const Float4* saved, Tile state, ExchangeBuffer exchange,
                                         FourPairs grad) {
  const Float4 inverse = compute_inverse_norm(saved[get_saved_offset(0, 12)], sizes.is_mixer);
  Float4 radial = splat(0.0f), angles = radial, low_gains = radial, high_gains = radial;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair x = {saved[get_saved_offset(0, 3 * i)], saved[get_saved_offset(0, 3 * i + 1)]};
    const Float4 z = saved[get_saved_offset(0, 3 * i + 2)];
    const Float4 offset = fast_tanh(z);
    const Float4 gain_derivative = stage.weights.gain_derivatives[mapping.pair + i];
    const RotationGradient g =
        rotate_pair_backward(grad.pairs[i], x, make_offset_rotation(stage.weights.rotations[mapping.pair + i], offset));
    const Float4 du = g.angle * (splat(1.0f) - offset * offset) * inverse;
    write_pair(state, stage.stride, mapping.pair + i, mapping.vector_index, x);
    exchange.du[(mapping.pair + i) * sizes.vector_count + mapping.vector_index] = du;
    radial = radial + du * z;
    grad.pairs[i] = g.x;
    angles[i] = sum_components(g.angle);
    low_gains[i] = sum_components(g.low_gain) * gain_derivative[0];
    high_gains[i] = sum_components(g.high_gain) * gain_derivative[1];
  }
  exchange.radial[context.index] = radial;
  exchange.sums[context.index] = angles;
  exchange.sums[kBlockSize + context.index] = low_gains;
  exchange.sums[2 * kBlockSize + context.index] = high_gains;
  return grad;
}

// `first_pair_index` is the span's offset in the stacked gradients, in pairs.
GRT_FN void add_rotation_gradients(ThreadContext context, CascadeSizes sizes, ExchangeBuffer exchange,
                                   Index first_pair_index, Output grad_angles, Output grad_scales) {
  const int mapping_count = sizes.span / 8;
  for (int item = context.index; item < 3 * mapping_count; item += kBlockSize) {
    const int gradient_kind = item / mapping_count;
    const int mapping = item % mapping_count;
    Float4 sum = splat(0.0f);
    for (int vector_index = 0; vector_index < sizes.vector_count; ++vector_index)
      sum = sum + exchange.sums[gradient_kind * kBlockSize + mapping * sizes.vector_count + vector_index];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Index pair = first_pair_index + 4 * mapping + i;
      accumulate_gradient(gradient_kind == 0 ? grad_angles : grad_scales,
                          gradient_kind == 0 ? pair : 2 * pair + gradient_kind - 1, sum[i]);
    }
  }
}

// A work item is the outer product of one pair's four features and four angles, summed over the tile, so each weight
// costs one atomic addition per tile.
GRT_FN void add_coupling_gradients(ThreadContext context, CascadeSizes sizes, int stride, Tile state,
                                   ExchangeBuffer exchange, Index first_pair_index, Output grad_couplings) {
  const int column_count = sizes.group_size / 4;
  for (int item = context.index; item < sizes.span / 2 * column_count; item += kBlockSize) {
    const int pair = item / column_count;
    const int column = item % column_count;
    const int start = pair / sizes.group_size * sizes.group_size;
    const int next = get_next_in_group(pair, start, sizes.group_size);
    Float4 sums[4] = {splat(0.0f), splat(0.0f), splat(0.0f), splat(0.0f)};  // [angle][feature]
    // Threads start at different vectors, to avoid bank conflicts.
    for (int iteration = 0, vector_index = context.index % sizes.vector_count; iteration < sizes.vector_count;
         ++iteration, vector_index = get_next_in_group(vector_index, 0, sizes.vector_count)) {
      const Pair x = read_pair(state, stride, pair, vector_index);
      const Float4 square = compute_squared_radius(x);
      const Float4 cross =
          compute_cross_feature(x, get_cross_operand(read_pair(state, stride, next, vector_index), sizes.is_mixer));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Float4 du = exchange.du[(start + column + i * column_count) * sizes.vector_count + vector_index];
#pragma unroll
        for (int token = 0; token < 4; ++token) {
          const Float4 features = {square[token], x.a[token], x.b[token], cross[token]};
          sums[i] = sums[i] + features * du[token];
        }
      }
    }
    const Index row = 4 * (first_pair_index + start) + (pair - start);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int feature = 0; feature < 4; ++feature)
        accumulate_gradient(grad_couplings,
                            (row + feature * sizes.group_size) * sizes.group_size + column + i * column_count,
                            sums[i][feature]);
    }
  }
}

struct FourVectors {
  Float4 vectors[4];
};

GRT_FN Float4 add_product(Float4 sum, FourVectors du, Float4 weights) {
  return sum + du.vectors[0] * weights[0] + du.vectors[1] * weights[1] + du.vectors[2] * weights[2] +
         du.vectors[3] * weights[3];
}

// Add the gradient that reaches the inputs through the features.
GRT_FN FourPairs backpropagate_features(CascadeSizes sizes, ThreadMapping mapping, Stage stage, Float4 feature_norm,
                                        Tile state, ExchangeBuffer exchange, FourPairs grad) {
  // The previous pair's cross feature depends on this thread's first pair, so its gradient is needed too.
  const int previous_pair = (mapping.pair == mapping.group_start ? mapping.pair + sizes.group_size : mapping.pair) - 1;
  Float4 radial = splat(0.0f), grad_previous_cross = radial;
  Float4 grad_square[4] = {radial, radial, radial, radial}, grad_cross[4] = {radial, radial, radial, radial};
#pragma unroll 1
  for (int column = 0; column < sizes.group_size; column += 4) {
    FourVectors du;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      du.vectors[i] = exchange.du[(mapping.group_start + column + i) * sizes.vector_count + mapping.vector_index];
    radial = radial + exchange.radial[(mapping.group_start + column) / 4 * sizes.vector_count + mapping.vector_index];
    grad_previous_cross =
        add_product(grad_previous_cross, du, stage.weights.couplings[previous_pair * sizes.group_size + column + 3]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      GRT_GLOBAL const Float4* weights = stage.weights.couplings + (mapping.pair + i) * sizes.group_size + column;
      grad_square[i] = add_product(grad_square[i], du, weights[0]);
      grad.pairs[i].a = add_product(grad.pairs[i].a, du, weights[1]);
      grad.pairs[i].b = add_product(grad.pairs[i].b, du, weights[2]);
      grad_cross[i] = add_product(grad_cross[i], du, weights[3]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) radial[i] = fast_divide(radial[i], feature_norm[i]);

  Pair previous = read_pair(state, stage.stride, previous_pair, mapping.vector_index);
  Pair x = read_pair(state, stage.stride, mapping.pair, mapping.vector_index);
  grad_previous_cross =
      grad_previous_cross - radial * compute_cross_feature(previous, get_cross_operand(x, sizes.is_mixer));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Pair next =
        read_pair(state, stage.stride, get_next_in_group(mapping.pair + i, mapping.group_start, sizes.group_size),
                  mapping.vector_index);
    const Pair other = get_cross_operand(next, sizes.is_mixer);
    const Pair grad_from_previous =
        get_cross_operand({previous.a * grad_previous_cross, previous.b * grad_previous_cross * -1.0f}, sizes.is_mixer);
    const Float4 cross = grad_cross[i] - radial * compute_cross_feature(x, other);
    const Float4 radial_grad = (grad_square[i] - radial * compute_squared_radius(x)) * 2.0f - radial;
    grad.pairs[i].a = grad.pairs[i].a + x.a * radial_grad + other.a * cross + grad_from_previous.a;
    grad.pairs[i].b = grad.pairs[i].b + x.b * radial_grad - other.b * cross + grad_from_previous.b;
    grad_previous_cross = cross;
    previous = x;
    x = next;
  }
  return grad;
}

// `grad_x` is [cascades, N, D], and float32 if cascade_count > 1, for SumParts.
// A thread reads only its own saved values. A grid-stride loop over the jobs bounds the size of `scratch`.
struct CoupledCascadeBackward {
  enum { shared_vector_count = 2 * kCascadeTileVectors };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4* shared, CascadeSizes sizes, Input grad_out, Input x,
                         Output prepared, Output scratch, Output grad_x, Output grad_angles, Output grad_scales,
                         Output grad_couplings) {
    const ThreadMapping mapping = map_thread(context, sizes);
    const Tile state = make_cascade_tile(sizes, shared);
    const Tile gradient = make_cascade_tile(sizes, shared + kCascadeTileVectors);
    const ExchangeBuffer exchange = {gradient.data, gradient.data + 4 * kBlockSize, gradient.data + 5 * kBlockSize};
    GRT_GLOBAL Float4* saved =
        (GRT_GLOBAL Float4*)scratch + (Index)context.block * get_saved_offset(sizes.stage_count, 0) + context.index;

    for (int job_index = context.block;
         job_index < sizes.cascade_count * (sizes.hidden_size / sizes.span) * sizes.tile_count;
         job_index += context.block_count) {
      const CascadeJob job = get_job(sizes, prepared, job_index);
      load_tile(context, state, x, job.window);
      run_stages<true>(context, sizes, job, state, saved);
      load_tile(context, gradient, grad_out, get_stacked_window(sizes, job, sizes.dtype));

      for (int index = sizes.stage_count - 1; index >= 0; --index) {
        const Stage stage = get_stage(sizes, job, index);
        FourPairs grad = {};
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (mapping.is_active)
            grad.pairs[i] = read_pair(gradient, stage.stride, mapping.pair + i, mapping.vector_index);
        barrier(context);  // all reads of the gradient tile precede its reuse as `exchange`
        if (mapping.is_active)
          grad = backpropagate_rotations(context, sizes, mapping, stage, saved + get_saved_offset(index, 0), state,
                                         exchange, grad);
        barrier(context);  // each thread now reads what its whole group wrote
        const Index first_pair_index =
            (Index)job.cascade * sizes.stage_count * (sizes.hidden_size / 2) + stage.first_weight;
        add_rotation_gradients(context, sizes, exchange, first_pair_index, grad_angles, grad_scales);
        add_coupling_gradients(context, sizes, stage.stride, state, exchange, first_pair_index, grad_couplings);
        if (mapping.is_active)
          grad =
              backpropagate_features(sizes, mapping, stage, saved[get_saved_offset(index, 12)], state, exchange, grad);
        barrier(context);  // all reads of `exchange` precede its reuse as the gradient tile
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (mapping.is_active)
            write_pair(gradient, stage.stride, mapping.pair + i, mapping.vector_index, grad.pairs[i]);
        barrier(context);
      }
      store_tile(context, gradient, grad_x,
                 get_stacked_window(sizes, job, sizes.cascade_count > 1 ? (int)kFloat32 : sizes.dtype));
    }
  }
};

}  // namespace gpu
}  // namespace grt
