// The forward and backward passes of the coupled cascade. A tile stays in L1 through all stages. The backward pass
// recomputes the forward pass of a tile, and saves every stage.
#pragma once

// Calls run(math) with the arithmetic for a tile of this width: Float32Math or Bfloat16Math.
class MathSelector {
 public:
#if GRT_LANES == 16
  explicit MathSelector(const CascadeJob& job) : bfloat16_(job) {}
#else
  explicit MathSelector(const CascadeJob&) {}
#endif

  template <int Width, class Function>
  GRT_INLINE void dispatch(const Function& run) const {
#if GRT_LANES == 16
    if constexpr (Width == Bfloat16Math::kWidth)
      if (bfloat16_.is_enabled()) return run(bfloat16_);
#endif
    run(Float32Math{});
  }

#if GRT_LANES == 16
 private:
  const Bfloat16Math bfloat16_;
#endif
};

struct CascadeForward : CoupledStages {
  const MathSelector math_selector{job};
  Scratch<Vec> state{row_count * kMaxTileWidth}, offsets{pair_count * kMaxTileWidth};

  using CoupledStages::CoupledStages;

  template <int Width>
  void run(int64_t first, int64_t token_count) {
    const int64_t tile_offset = first * job.shape.hidden_size + job.column;
    load_tile(state, Width, job.x + tile_offset, job.shape.hidden_size, token_count, job.shape.span_size);
    for (int64_t k = 0; k < job.shape.stage_count; ++k) {
      prefetch_slice(job.x, first + token_count, k);
      prefetch_slice(job.out, first, k);
      math_selector.dispatch<Width>(
          [&](const auto& math) { run_stage<Width>(k, state, state, offsets, offsets, math); });
    }
    store_tile(state, Width, job.out + tile_offset, job.shape.hidden_size, token_count, job.shape.span_size);
  }
};

struct CascadeBackward : CoupledStages {
  const MathSelector math_selector{job};
  const int64_t stage_count = job.shape.stage_count, vector_count = count_vectors(group_size);
  Scratch<Vec> states{(stage_count + 1) * row_count * kMaxTileWidth}, grad{row_count * kMaxTileWidth};
  Scratch<Vec> preactivations{stage_count * pair_count * kMaxTileWidth},
      offsets{stage_count * pair_count * kMaxTileWidth};
  // The gradient of f @ coupling for one group (as a tile and as token rows), and the gradient of f.
  Scratch<Vec> products{round_to_lanes(group_size) * kMaxTileWidth}, token_rows{kMaxTileWidth * kLanes * vector_count},
      grad_features{4 * group_size * kMaxTileWidth};
  // The coupling gradient is accumulated in place, unless its rows need padding to whole vectors.
  const int64_t padded_grad_size = group_size % kLanes ? stage_count * pair_count * 4 * vector_count : 0;
  Scratch<Vec> grad_couplings{padded_grad_size};
  StageGradients gradients{job.grad_angles + job.column / 2, job.grad_scales + job.column, total_pair_count};

  explicit CascadeBackward(const CascadeJob& job) : CoupledStages(job) {
    clear(products, round_to_lanes(group_size) * kMaxTileWidth);
    clear(grad_couplings, padded_grad_size);
  }

  // Backpropagates `grad` through the rotations of a group, fills `products`, and adds their dot product with f @
  // coupling to `dot`.
  template <int Width, class Math>
  GRT_INLINE void rotations_backward(int64_t stage, int64_t first, int64_t stride, const Vec (&scale)[Width],
                                     Vec (&dot)[Width]) {
    const int64_t g = group_size;
    const Vec *out = states + (stage + 1) * row_count * Width, *offset = offsets + (stage * pair_count + first) * Width;
    const Vec *a = features + g * Width, *b = a + g * Width,
              *preactivation = preactivations + (stage * pair_count + first) * Width;
    const PairMatrix* stage_matrices = matrices[stage] + first;
    Vec *state_grad = grad, *product = products;
    for (int64_t p = 0; p < g; ++p) {
      const PairMatrix matrix = stage_matrices[p];
      Vec angle{};
      Pair gains{};
      GRT_UNROLL
      for (int j = 0; j < Width; ++j) {
        const int64_t i = p * Width + j;
        const Pair y = read_pair<Width>(out, first + p, stride, j),
                   dy = read_pair<Width>(state_grad, first + p, stride, j);
        const Pair dx = rotate_inverse(matrix.apply_transposed(dy), Math::compute_cos_sin(offset[i]));
        const Vec angle_grad = compute_angle_grad({a[i], b[i]}, dx);
        product[i] = angle_grad * scale[j] * (1.0f - offset[i] * offset[i]);
        dot[j] += product[i] * preactivation[i];
        write_pair<Width>(state_grad, first + p, stride, j, dx);
        angle += angle_grad, gains.a += y.a * dy.a, gains.b += y.b * dy.b;
      }
      gradients.record(stage, first + p, pair_count, angle, gains);
    }
  }

  // Backpropagates through the features of a group, and adds the result to `grad`. With e = coupling @ products, the
  // gradient of f is e - f * (e . f) / (|f| (|f| + eps)), where e . f is `dot`.
  template <int Width, bool Mixer>
  GRT_INLINE void features_backward(int64_t first, int64_t stride, const Vec (&length)[Width],
                                    const Vec (&dot)[Width]) {
    const int64_t g = group_size, block = g * Width;
    const Vec *f = features, *e = grad_features;
    Vec* state_grad = grad;
    GRT_UNROLL
    for (int j = 0; j < Width; ++j) {
      const Vec projection = dot[j] * invert_length(length[j]) / length[j];
      const int64_t last = block - Width + j;
      Pair previous{f[block + last], f[2 * block + last]}, x{f[block + j], f[2 * block + j]};
      Vec previous_cross = e[3 * block + last] - projection * f[3 * block + last];
      for (int64_t p = 0, i = j; p < g; ++p, i += Width) {
        const int64_t n = i < last ? i + Width : j;
        const Pair next{f[block + n], f[2 * block + n]};
        const Vec self_factor = 2.0f * (e[i] - projection * f[i]) - projection,
                  cross = e[3 * block + i] - projection * f[3 * block + i];
        Pair dx = read_pair<Width>(state_grad, first + p, stride, j);
        dx.a += e[block + i] + self_factor * x.a, dx.b += e[2 * block + i] + self_factor * x.b;
        if (Mixer) {
          dx = {dx.a + cross * next.a + previous_cross * previous.a,
                dx.b - cross * next.b - previous_cross * previous.b};
        } else {
          dx = {dx.a + cross * next.b - previous_cross * previous.b,
                dx.b - cross * next.a + previous_cross * previous.a};
        }
        write_pair<Width>(state_grad, first + p, stride, j, dx);
        previous = x, x = next, previous_cross = cross;
      }
    }
  }

  template <int Width, class Math>
  __attribute__((noinline)) void stage_backward(int64_t stage, int64_t token_count, const Math& math) {
    const int64_t g = group_size, stride = get_stride(stage, job.shape.level_count);
    for (int64_t first = 0; first < pair_count; first += g) {
      Vec length[Width], scale[Width], dot[Width] = {};
      write_features<Width>(states + stage * row_count * Width, first, stride, length);
      GRT_UNROLL
      for (int j = 0; j < Width; ++j) scale[j] = invert_length(length[j]);
      rotations_backward<Width, Math>(stage, first, stride, scale, dot);
      if constexpr (Math::kIsFloat32) {
        store_tile(products, Width, as_floats(token_rows), round_to_lanes(g), Width * kLanes, round_to_lanes(g));
        add_outer_products<Width>(features, token_rows, get_coupling_grad(stage, first), 4 * g, token_count,
                                  vector_count);
        multiply_tile<Width>(Matrix<false>{job.couplings + get_coupling_offset(stage, first), g}, products,
                             grad_features, 4 * g, g);
      } else {
        math.multiply_backward(stage, first, features, products, grad_features, get_coupling_grad(stage, first));
      }
      job.shape.mixer ? features_backward<Width, true>(first, stride, length, dot)
                      : features_backward<Width, false>(first, stride, length, dot);
    }
  }

  float* get_coupling_grad(int64_t stage, int64_t pair) const {
    return padded_grad_size ? as_floats(grad_couplings + (stage * pair_count + pair) * 4 * vector_count)
                            : job.grad_couplings + get_coupling_offset(stage, pair);
  }

  template <int Width>
  void run(int64_t first, int64_t token_count) {
    const int64_t tile_offset = first * job.shape.hidden_size + job.column, size = row_count * Width;
    load_tile(states, Width, job.x + tile_offset, job.shape.hidden_size, token_count, job.shape.span_size);
    for (int64_t k = 0; k < stage_count; ++k) {
      prefetch_slice(job.grad, first, k);
      math_selector.dispatch<Width>([&](const auto& math) {
        run_stage<Width>(k, states + k * size, states + (k + 1) * size, preactivations + k * pair_count * Width,
                         offsets + k * pair_count * Width, math);
      });
    }
    load_tile(grad, Width, job.grad + tile_offset, job.shape.hidden_size, token_count, job.shape.span_size);
    for (int64_t k = stage_count - 1; k >= 0; --k) {
      prefetch_slice(job.x, first + token_count, k);
      prefetch_slice(job.out, first, k);
      math_selector.dispatch<Width>([&](const auto& math) { stage_backward<Width>(k, token_count, math); });
    }
    store_tile(grad, Width, job.out + tile_offset, job.shape.hidden_size, token_count, job.shape.span_size,
               job.add_to_out);
  }

  void finish() {
    gradients.finish(job.scales + job.column, stage_count, pair_count);
    for (int64_t k = 0; padded_grad_size && k < stage_count; ++k)
      scatter_rows(grad_couplings + k * pair_count * 4 * vector_count, job.grad_couplings + get_coupling_offset(k, 0),
                   group_size, 4 * pair_count, group_size);
  }
};

void cascade_forward(const CascadeJob& job, int64_t begin, int64_t end) {
  CascadeForward pass(job);
  for_each_tile(pass, begin, end);
}

void cascade_backward(const CascadeJob& job, int64_t begin, int64_t end) {
  CascadeBackward pass(job);
  for_each_tile(pass, begin, end);
  pass.finish();
}
