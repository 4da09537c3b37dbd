// The host side of every GPU backend: sizes, scratch memory and launches. It never synchronizes, and all
// memory comes from torch's allocator, so the ops can be captured in a graph.
//
// Include this once, after layout.h and after defining GRT_LAUNCH(Kernel, block_count, sizes, tensors...), which runs
// kBlockSize threads per block on the current stream of the tensors' device.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <limits>

#include "../torch-ext/torch_binding.h"

// The limit on a backward pass's scratch memory. The block count is reduced to stay within it.
#ifndef GRT_SCRATCH_BYTES
#define GRT_SCRATCH_BYTES (256 << 20)
#endif

namespace grt::gpu {
namespace {

using torch::headeronly::ScalarType;

int to_int32(int64_t size) {
  STD_TORCH_CHECK(size <= std::numeric_limits<int>::max() / 4, "size ", size, " exceeds the limit of the GPU kernels, ",
                  std::numeric_limits<int>::max() / 4);
  return static_cast<int>(size);
}

int64_t ceil_div(int64_t size, int64_t divisor) { return (size + divisor - 1) / divisor; }

// A thread's index in the whole grid must fit in an int.
int check_grid_size(int64_t block_count) { return to_int32(block_count * (kBlockSize / 4)) / (kBlockSize / 4); }

int get_dtype(const Tensor& tensor) {
  const ScalarType dtype = tensor.scalar_type();
  return dtype == ScalarType::Float ? kFloat32 : dtype == ScalarType::Half ? kFloat16 : kBFloat16;
}

Tensor allocate_floats(const Tensor& like, int64_t count) {
  return torch::stable::new_empty(like, {count}, ScalarType::Float);
}

RowSizes get_row_sizes(const Tensor& rows) { return {get_dtype(rows), to_int32(rows.size(0)), to_int32(rows.size(1))}; }

int count_row_blocks(const Tensor& rows) { return check_grid_size(ceil_div(rows.size(0), kRowsPerBlock)); }

PoolSizes get_pool_sizes(const Tensor& hidden) {
  return {get_dtype(hidden), to_int32(hidden.size(0)), to_int32(hidden.size(1)), to_int32(hidden.size(2))};
}

int count_pool_blocks(const Tensor& hidden) {
  return check_grid_size(ceil_div(hidden.size(0) * hidden.size(2) / 2, kBlockSize));
}

// The limits on shapes are those of `supports` in the Python package, which dispatches other shapes to PyTorch.
CascadeSizes get_cascade_sizes(const CascadeShape& shape, const Tensor& x, const CascadeWeights& weights) {
  STD_TORCH_CHECK(shape.group_size % 4 == 0, "the GPU kernels require a group size that is a multiple of 4 pairs, got ",
                  shape.group_size);
  STD_TORCH_CHECK(shape.span_size <= kCascadeTileVectors, "cascade span ", shape.span_size,
                  " exceeds the limit of the GPU kernels, ", int{kCascadeTileVectors});
  const int vector_count = to_int32(kCascadeTileVectors / shape.span_size);
  return {get_dtype(x),
          to_int32(shape.token_count),
          to_int32(shape.hidden_size),
          to_int32(shape.stage_count),
          to_int32(shape.level_count),
          to_int32(shape.group_size),
          to_int32(shape.span_size),
          shape.mixer,
          to_int32(weights.angles.size()),
          vector_count,
          to_int32(ceil_div(shape.token_count, 4 * vector_count))};
}

int count_cascade_jobs(const CascadeSizes& sizes) {
  return check_grid_size(int64_t{sizes.cascade_count} * (sizes.hidden_size / sizes.span) * sizes.tile_count);
}

FeedForwardSizes get_feed_forward_sizes(const FeedForwardShape& shape, const Tensor& x) {
  STD_TORCH_CHECK(shape.active_size <= kFeedForwardTileVectors, "feed-forward active width ", shape.active_size,
                  " exceeds the limit of the GPU kernels, ", int{kFeedForwardTileVectors});
  // Each thread loops over the tile's vectors, so a larger tile would only reduce the block count.
  const int vector_count = std::min(4, to_int32(kFeedForwardTileVectors / shape.active_size));
  return {get_dtype(x),
          to_int32(shape.token_count),
          to_int32(shape.hidden_size),
          to_int32(shape.stage_count),
          to_int32(shape.level_count),
          to_int32(shape.intermediate_size),
          to_int32(shape.active_size),
          vector_count,
          check_grid_size(ceil_div(shape.token_count, 4 * vector_count))};
}

// Build the buffer that `get_weight_set` reads.
Tensor prepare_weights(const CascadeWeights& weights, int group_size) {
  const int set_count = to_int32(weights.angles.size());
  const int pair_count = to_int32(weights.angles[0].numel());
  const Tensor prepared =
      allocate_floats(weights.angles[0], int64_t{4} * set_count * to_int32(int64_t{pair_count} * (2 + group_size)));
  const int blocks_per_set = to_int32(ceil_div(pair_count * std::max(group_size, 1), kBlockSize));
  for (int i = 0; i < set_count; i += kSetsPerLaunch) {
    const int j = std::min(i + 1, set_count - 1);
    const int k = std::min(i + 2, set_count - 1);
    const WeightSizes sizes{get_dtype(weights.angles[0]), pair_count, group_size, i, blocks_per_set};
    GRT_LAUNCH(PrepareWeights, check_grid_size(int64_t{k - i + 1} * blocks_per_set), sizes, weights.angles[i],
               weights.scales[i], weights.couplings[i], weights.angles[j], weights.scales[j], weights.couplings[j],
               weights.angles[k], weights.scales[k], weights.couplings[k], prepared);
  }
  return prepared;
}

// With group_size 0 the couplings are not read, but each argument must be a tensor.
Tensor prepare_weights(const FeedForwardWeights& weights) {
  const std::vector<Tensor> angles{weights.expand_angles, weights.contract_angles};
  return prepare_weights({angles, {weights.expand_scales, weights.contract_scales}, angles}, 0);
}

struct Scratch {
  int block_count;
  Tensor memory;

  Scratch(const Tensor& like, int job_count, int64_t vectors_per_block)
      : block_count(to_int32(
            std::clamp<int64_t>(GRT_SCRATCH_BYTES / (16 * int64_t{to_int32(vectors_per_block)}), 1, job_count))),
        memory(allocate_floats(like, 4 * vectors_per_block * block_count)) {}
};

}  // namespace
}  // namespace grt::gpu

namespace grt::backend {

using namespace gpu;

void polar_embedding(const Tensor& phases, const Tensor& log_magnitudes, const Tensor& log_freqs,
                     const Tensor& positions, const Tensor& out) {
  GRT_LAUNCH(PolarEmbedding, count_row_blocks(out), get_row_sizes(out), phases, log_magnitudes, log_freqs, positions,
             out);
}

void polar_embedding_backward(const Tensor& grad, const Tensor& phases, const Tensor& log_magnitudes,
                              const Tensor& log_freqs, const Tensor& positions, const Tensor& grad_phases,
                              const Tensor& grad_log_magnitudes, const Tensor& grad_log_freqs) {
  GRT_LAUNCH(PolarEmbeddingBackward, count_row_blocks(grad), get_row_sizes(grad), grad, phases, log_magnitudes,
             log_freqs, positions, grad_phases, grad_log_magnitudes, grad_log_freqs);
}

void pearl_norm(const Tensor& x, const Tensor& scale, const Tensor& out) {
  GRT_LAUNCH(PearlNorm, count_row_blocks(x), get_row_sizes(x), x, scale, out);
}

void pearl_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& scale, const Tensor& grad_x,
                         const Tensor& grad_scale) {
  GRT_LAUNCH(PearlNormBackward, count_row_blocks(x), get_row_sizes(x), grad, x, scale, grad_x, grad_scale);
}

void coupled_cascade(const CascadeShape& shape, const Tensor& x, const CascadeWeights& weights, const Tensor& out) {
  const CascadeSizes sizes = get_cascade_sizes(shape, x, weights);
  GRT_LAUNCH(CoupledCascade, count_cascade_jobs(sizes), sizes, x, prepare_weights(weights, sizes.group_size), out);
}

void coupled_cascade_backward(const CascadeShape& shape, const Tensor& grad, const Tensor& x,
                              const CascadeWeights& weights, const Tensor& grad_x, const CascadeGradients& gradients) {
  const CascadeSizes sizes = get_cascade_sizes(shape, x, weights);
  const Scratch scratch(x, count_cascade_jobs(sizes), shape.stage_count * kCascadeSavedVectors * kBlockSize);
  const Tensor parts = sizes.cascade_count > 1 ? allocate_floats(x, grad.numel()) : grad_x;
  GRT_LAUNCH(CoupledCascadeBackward, scratch.block_count, sizes, grad, x, prepare_weights(weights, sizes.group_size),
             scratch.memory, parts, gradients.angles, gradients.scales, gradients.couplings);
  const SumSizes sum{sizes.dtype, sizes.token_count, sizes.hidden_size, sizes.cascade_count};
  if (sizes.cascade_count > 1) GRT_LAUNCH(SumParts, count_row_blocks(x), sum, parts, grad_x);
}

void feed_forward(const FeedForwardShape& shape, const Tensor& x, const FeedForwardWeights& weights,
                  const Tensor& out) {
  const FeedForwardSizes sizes = get_feed_forward_sizes(shape, x);
  GRT_LAUNCH(FeedForward, sizes.tile_count, sizes, x, prepare_weights(weights), out);
}

void feed_forward_backward(const FeedForwardShape& shape, const Tensor& grad, const Tensor& x,
                           const FeedForwardWeights& weights, const Tensor& grad_x,
                           const FeedForwardWeights& gradients) {
  const FeedForwardSizes sizes = get_feed_forward_sizes(shape, x);
  const Scratch scratch(x, sizes.tile_count, (2 * shape.stage_count + 1) * sizes.vector_count * sizes.active_size);
  GRT_LAUNCH(FeedForwardBackward, scratch.block_count, sizes, grad, x, prepare_weights(weights), scratch.memory, grad_x,
             gradients.expand_angles, gradients.expand_scales, gradients.contract_angles, gradients.contract_scales);
}

void circular_pool(const Tensor& hidden, const Tensor& mask, const Tensor& out) {
  GRT_LAUNCH(CircularPool, count_pool_blocks(hidden), get_pool_sizes(hidden), hidden, mask, out);
}

void circular_pool_backward(const Tensor& grad, const Tensor& hidden, const Tensor& mask, const Tensor& grad_hidden) {
  GRT_LAUNCH(CircularPoolBackward, count_pool_blocks(hidden), get_pool_sizes(hidden), grad, hidden, mask, grad_hidden);
}

}  // namespace grt::backend
