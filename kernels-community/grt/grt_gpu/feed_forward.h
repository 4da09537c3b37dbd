// Pad with zeros, expand, RadialGELU, contract, and keep the first D. The tile stays in shared memory throughout.
// Steps 0 to K - 1 are the stages of `expand`, step K is RadialGELU, and the rest are the stages of `contract`.
// A thread processes one pair for all the tile's tokens, so it reads each weight once and holds the block's sum of its
// gradient.

namespace grt {
namespace gpu {

struct Step {
  bool is_activation, is_contraction;
  int stride, pair_count, first_weight;
  Weights weights;
};

GRT_FN Step get_step(FeedForwardSizes sizes, Output prepared, int step) {
  const bool is_contraction = step > sizes.stage_count;
  const int stage = step < sizes.stage_count ? step : is_contraction ? step - sizes.stage_count - 1 : 0;
  const int stride = 1 << (stage % sizes.level_count);
  // In its first pass through the strides, `expand` can skip the active rows that are still zero.
  const bool is_sparse = step < sizes.stage_count && step < sizes.level_count;
  const int pair_count =
      is_sparse ? (sizes.hidden_size + 2 * stride - 1) / (2 * stride) * stride : sizes.active_size / 2;
  const Weights weights =
      get_weight_set(prepared, is_contraction ? 1 : 0, sizes.stage_count * (sizes.intermediate_size / 2), 0);
  return {
      step == sizes.stage_count, is_contraction, stride, pair_count, stage * (sizes.intermediate_size / 2), weights};
}

GRT_FN Tile make_feed_forward_tile(FeedForwardSizes sizes, GRT_SHARED Float4* shared) {
  return {shared, sizes.active_size, sizes.vector_count, 1, sizes.active_size};
}

GRT_FN Window get_feed_forward_window(FeedForwardSizes sizes, int tile) {
  const int token = tile * 4 * sizes.vector_count;
  return {(Index)token * sizes.hidden_size, sizes.dtype, sizes.hidden_size, sizes.token_count - token,
          sizes.hidden_size};
}

// factor = gelu(r) / (r + 1e-8), and derivative = (d factor / d r) / r.
struct RadialGelu {
  Float4 factor, derivative;
};

GRT_FN RadialGelu compute_radial_gelu(Pair x) {
  const Float4 square = compute_squared_radius(x);
  RadialGelu result = {square, square};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float r = safe_sqrt(square[i], 1e-15f);
    const float inverse = fast_divide(1.0f, r + 1e-8f);
    const Normal n = evaluate_normal(r);
    result.factor[i] = n.cdf * r * inverse;
    result.derivative[i] = inverse * (n.pdf + fast_divide(n.cdf * 1e-8f * inverse, r));
  }
  return result;
}

// Return the scratch index of a step's saved low coordinate. The high coordinate is active_size / 2 later.
GRT_FN int get_saved_index(FeedForwardSizes sizes, int step, int pair, int vector_index) {
  return (step * sizes.vector_count + vector_index) * sizes.active_size + pair;
}

template <bool kSave>
GRT_FN void run_steps(ThreadContext context, FeedForwardSizes sizes, Tile tile, Output prepared,
                      GRT_GLOBAL Float4* saved) {
  for (int index = 0; index <= 2 * sizes.stage_count; ++index) {
    const Step step = get_step(sizes, prepared, index);
    for (int pair = context.index; pair < step.pair_count; pair += kBlockSize) {
      const Rotation rotation = make_rotation(step.weights.rotations[step.first_weight + pair]);
      for (int vector_index = 0; vector_index < sizes.vector_count; ++vector_index) {
        const Pair x = read_pair(tile, step.stride, pair, vector_index);
        if (kSave) {
          saved[get_saved_index(sizes, index, pair, vector_index)] = x.a;
          saved[get_saved_index(sizes, index, pair, vector_index) + sizes.active_size / 2] = x.b;
        }
        if (step.is_activation) {
          const Float4 factor = compute_radial_gelu(x).factor;
          write_pair(tile, 1, pair, vector_index, {x.a * factor, x.b * factor});
        } else {
          write_pair(tile, step.stride, pair, vector_index, rotate_pair(x, rotation));
        }
      }
    }
    barrier(context);  // the next step pairs rows that other threads wrote
  }
}

struct FeedForward {
  enum { shared_vector_count = kFeedForwardTileVectors };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4* shared, FeedForwardSizes sizes, Input x,
                         Output prepared, Output out) {
    const Tile tile = make_feed_forward_tile(sizes, shared);
    load_tile(context, tile, x, get_feed_forward_window(sizes, context.block));
    run_steps<false>(context, sizes, tile, prepared, nullptr);
    store_tile(context, tile, out, get_feed_forward_window(sizes, context.block));
  }
};

GRT_FN void backpropagate_step(ThreadContext context, FeedForwardSizes sizes, Tile tile, Step step,
                               GRT_GLOBAL const Float4* inputs, Output grad_angles, Output grad_scales) {
  for (int pair = context.index; pair < step.pair_count; pair += kBlockSize) {
    const int weight_index = step.first_weight + pair;
    const Rotation rotation = make_rotation(step.weights.rotations[weight_index]);
    float angle = 0.0f, low_gain = 0.0f, high_gain = 0.0f;
    for (int vector_index = 0; vector_index < sizes.vector_count; ++vector_index) {
      const int offset = get_saved_index(sizes, 0, pair, vector_index);
      const Pair x = {inputs[offset], inputs[offset + sizes.active_size / 2]};
      const Pair grad = read_pair(tile, step.stride, pair, vector_index);
      if (step.is_activation) {
        const RadialGelu gelu = compute_radial_gelu(x);
        const Float4 radial_grad = (grad.a * x.a + grad.b * x.b) * gelu.derivative;
        write_pair(tile, 1, pair, vector_index,
                   {grad.a * gelu.factor + x.a * radial_grad, grad.b * gelu.factor + x.b * radial_grad});
      } else {
        const RotationGradient g = rotate_pair_backward(grad, x, rotation);
        write_pair(tile, step.stride, pair, vector_index, g.x);
        angle += sum_components(g.angle);
        low_gain += sum_components(g.low_gain);
        high_gain += sum_components(g.high_gain);
      }
    }
    if (step.is_activation) continue;
    const Float4 derivative = step.weights.gain_derivatives[weight_index];
    accumulate_gradient(grad_angles, weight_index, angle);
    accumulate_gradient(grad_scales, 2 * weight_index, low_gain * derivative[0]);
    accumulate_gradient(grad_scales, 2 * weight_index + 1, high_gain * derivative[1]);
  }
  barrier(context);
}

// Recompute the forward pass and save each step's input: inverting a step would divide by gains near zero.
// A thread reads only its own saved values. A grid-stride loop over the tiles bounds the size of `scratch`.
struct FeedForwardBackward {
  enum { shared_vector_count = kFeedForwardTileVectors };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4* shared, FeedForwardSizes sizes, Input grad, Input x,
                         Output prepared, Output scratch, Output grad_x, Output expand_angles, Output expand_scales,
                         Output contract_angles, Output contract_scales) {
    const Tile tile = make_feed_forward_tile(sizes, shared);
    GRT_GLOBAL Float4* saved =
        (GRT_GLOBAL Float4*)scratch + (Index)context.block * get_saved_index(sizes, 2 * sizes.stage_count + 1, 0, 0);
    for (int job = context.block; job < sizes.tile_count; job += context.block_count) {
      const Window window = get_feed_forward_window(sizes, job);
      load_tile(context, tile, x, window);
      run_steps<true>(context, sizes, tile, prepared, saved);
      load_tile(context, tile, grad, window);
      for (int index = 2 * sizes.stage_count; index >= 0; --index) {
        const Step step = get_step(sizes, prepared, index);
        backpropagate_step(context, sizes, tile, step, saved + get_saved_index(sizes, index, 0, 0),
                           step.is_contraction ? contract_angles : expand_angles,
                           step.is_contraction ? contract_scales : expand_scales);
      }
      store_tile(context, tile, grad_x, window);
    }
  }
};

}  // namespace gpu
}  // namespace grt
