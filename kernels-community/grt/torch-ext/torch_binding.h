// The functions that each backend implements. The binding checks every argument, makes it contiguous and allocates the
// outputs, and never calls a backend with an empty input. Floating-point tensors have one dtype, except that
// `log_freqs` and weight gradients are float32. Weight gradients are zero-initialized.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "shapes.h"

namespace grt {

using torch::stable::Tensor;

// One entry for each cascade: angles [stages, hidden / 2], scales [stages, hidden], couplings [stages, groups, 4g, g].
struct CascadeWeights {
  std::vector<Tensor> angles, scales, couplings;
};

// The same, stacked over the cascades.
struct CascadeGradients {
  Tensor angles, scales, couplings;
};

// Angles [stages, intermediate / 2] and scales [stages, intermediate].
struct FeedForwardWeights {
  Tensor expand_angles, expand_scales, contract_angles, contract_scales;
};

// Three norms [D] and three gates [], in the order in which a block uses them. The projections are q, k, v and o.
struct BlockWeights {
  std::vector<Tensor> norms, gates;
  CascadeWeights projections, mixer;
  FeedForwardWeights feed_forward;
};

// Throws unless a cascade of stage_count stages can run over `width` coordinates.
void check_strides(int64_t width, int64_t stage_count);

namespace backend {

// phases [N, D / 2], log_magnitudes [N], log_freqs [D / 2], int64 positions [N], out [N, D]
void polar_embedding(const Tensor& phases, const Tensor& log_magnitudes, const Tensor& log_freqs,
                     const Tensor& positions, const Tensor& out);
void polar_embedding_backward(const Tensor& grad, const Tensor& phases, const Tensor& log_magnitudes,
                              const Tensor& log_freqs, const Tensor& positions, const Tensor& grad_phases,
                              const Tensor& grad_log_magnitudes, const Tensor& grad_log_freqs);

// x and out [N, D], scale [D]
void pearl_norm(const Tensor& x, const Tensor& scale, const Tensor& out);
void pearl_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& scale, const Tensor& grad_x,
                         const Tensor& grad_scale);

// x [N, D], out and grad [cascades, N, D]
void coupled_cascade(const CascadeShape& shape, const Tensor& x, const CascadeWeights& weights, const Tensor& out);
void coupled_cascade_backward(const CascadeShape& shape, const Tensor& grad, const Tensor& x,
                              const CascadeWeights& weights, const Tensor& grad_x, const CascadeGradients& gradients);

// x and out [N, D]
void feed_forward(const FeedForwardShape& shape, const Tensor& x, const FeedForwardWeights& weights, const Tensor& out);
void feed_forward_backward(const FeedForwardShape& shape, const Tensor& grad, const Tensor& x,
                           const FeedForwardWeights& weights, const Tensor& grad_x,
                           const FeedForwardWeights& gradients);

// hidden [B, L, D], bool mask [B, L], out [B, D]. Masked rows may hold anything; their gradient is zero.
void circular_pool(const Tensor& hidden, const Tensor& mask, const Tensor& out);
void circular_pool_backward(const Tensor& grad, const Tensor& hidden, const Tensor& mask, const Tensor& grad_hidden);

#ifdef CPU_KERNEL
// qkv [3, N, D], out [N, D]. Sequence i is rows offsets[i] to offsets[i + 1]. GPUs use torch's own fused attention.
void packed_attention(const AttentionShape& shape, const Tensor& qkv, const Tensor& offsets, const Tensor& out);
void packed_attention_backward(const AttentionShape& shape, const Tensor& grad, const Tensor& qkv,
                               const Tensor& offsets, const Tensor& grad_qkv);

// x and out [N, D], offsets as above. It has no backward pass.
void block(const BlockShape& shape, const Tensor& x, const Tensor& offsets, const BlockWeights& weights,
           const Tensor& out);

// Registers a model for `encode`, and returns its handle and the names of the tensors that it reads. `keys` and
// `values` are its settings: see Checkpoint in grt_engine/interface.h.
std::tuple<int64_t, std::vector<std::string>> create_encoder(std::vector<std::string> keys, std::vector<double> values,
                                                             std::vector<std::string> names,
                                                             std::vector<Tensor> tensors);
void destroy_encoder(int64_t handle);

struct EncodeOptions {
  int64_t prompt_length;
  bool mean_pooling, output_vectors, output_states, allow_int16;
};

// int64 ids [B, L] and a bool or int64 mask give vectors [B, D] and states [B, L, D]. An unrequested output has no
// rows.
std::tuple<Tensor, Tensor> encode(int64_t handle, const Tensor& ids, const std::optional<Tensor>& mask,
                                  const EncodeOptions& options);

// 0 is the baseline, 1 is AVX2 and 2 is AVX-512. Selects the best set up to `limit` (negative: no change), and
// returns the one in use.
int64_t instruction_set(int64_t limit);
#endif

}  // namespace backend
}  // namespace grt
