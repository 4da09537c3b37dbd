// Checks the arguments, allocates the outputs and registers the ops, for every backend.
#include "torch_binding.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <tuple>

#include "registration.h"

namespace grt {

void check_strides(int64_t width, int64_t stage_count) {
  STD_TORCH_CHECK(stage_count > 0, "a cascade needs at least one stage");
  STD_TORCH_CHECK(width % Strides(width, stage_count).block == 0, "a cascade's width (", width,
                  ") must be a multiple of twice its largest stride");
}

namespace {

using torch::headeronly::ScalarType;
using torch::stable::new_empty;
using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

Sizes get_sizes(const Tensor& tensor) { return tensor.sizes().vec(); }

Tensor make_contiguous(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

// Checks the main input of an op, which determines the device and dtype of the other arguments.
Tensor check_input(const Tensor& tensor, const char* name, int64_t dimensions) {
  STD_TORCH_CHECK(tensor.dim() == dimensions, name, " must have ", dimensions, " dimensions, not ", tensor.dim());
  const ScalarType type = tensor.scalar_type();
#ifdef CPU_KERNEL
  STD_TORCH_CHECK(tensor.is_cpu() && type == ScalarType::Float, name, " must be a float32 tensor on the CPU");
#else
  STD_TORCH_CHECK(type == ScalarType::Float || type == ScalarType::Half || type == ScalarType::BFloat16, name,
                  " must be float32, float16 or bfloat16");
#endif
  STD_TORCH_CHECK(tensor.size(dimensions - 1) > 0, name, " must have a positive width");
  return make_contiguous(tensor);
}

Tensor check_states(const Tensor& tensor, const char* name, int64_t dimensions = 2) {
  const Tensor result = check_input(tensor, name, dimensions);
  STD_TORCH_CHECK(result.size(dimensions - 1) % 2 == 0, name, " must have an even width");
  return result;
}

Tensor check_like(const Tensor& tensor, const char* name, const Tensor& reference, const Sizes& sizes,
                  ScalarType type) {
  STD_TORCH_CHECK(tensor.device() == reference.device(), name, " is on another device than the input");
  STD_TORCH_CHECK(tensor.scalar_type() == type, name, " has the wrong dtype");
  STD_TORCH_CHECK(tensor.sizes().equals(sizes), name, " has a shape that does not fit the other arguments");
  return make_contiguous(tensor);
}

Tensor check_like(const Tensor& tensor, const char* name, const Tensor& reference, const Sizes& sizes) {
  return check_like(tensor, name, reference, sizes, reference.scalar_type());
}

Tensor make_empty_like(const Tensor& tensor) { return new_empty(tensor, tensor.sizes()); }

Tensor make_zero_grad(const Tensor& weight) {
  return torch::stable::new_zeros(weight, weight.sizes(), ScalarType::Float);
}

Tensor make_zero_grad(const Tensors& weights) {
  Sizes sizes = get_sizes(weights[0]);
  sizes.insert(sizes.begin(), weights.size());
  return torch::stable::new_zeros(weights[0], sizes, ScalarType::Float);
}

// Each struct below holds one op's checked arguments, and runs it forward or backward.

struct PolarEmbedding {
  Tensor phases, log_magnitudes, log_freqs, positions;
  int64_t token_count, pair_count;

  PolarEmbedding(const Tensor& phases_, const Tensor& magnitudes, const Tensor& freqs, const Tensor& positions_)
      : phases(check_input(phases_, "phases", 2)), token_count(phases.size(0)), pair_count(phases.size(1)) {
    log_magnitudes = check_like(magnitudes, "log_magnitudes", phases, {token_count});
    log_freqs = check_like(freqs, "log_freqs", phases, {pair_count}, ScalarType::Float);
    positions = check_like(positions_, "positions", phases, {token_count}, ScalarType::Long);
  }

  Tensor forward() const {
    const Tensor out = new_empty(phases, {token_count, 2 * pair_count});
    if (token_count) backend::polar_embedding(phases, log_magnitudes, log_freqs, positions, out);
    return out;
  }

  std::tuple<Tensor, Tensor, Tensor> backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", phases, {token_count, 2 * pair_count}),
                 grad_freqs = make_zero_grad(log_freqs);
    const Tensor grad_phases = make_empty_like(phases), grad_magnitudes = make_empty_like(log_magnitudes);
    if (token_count)
      backend::polar_embedding_backward(grad, phases, log_magnitudes, log_freqs, positions, grad_phases,
                                        grad_magnitudes, grad_freqs);
    return {grad_phases, grad_magnitudes, grad_freqs};
  }
};

struct PearlNorm {
  Tensor x, scale;

  PearlNorm(const Tensor& x_, const Tensor& scale_)
      : x(check_states(x_, "x")), scale(check_like(scale_, "scale", x, {x.size(1)})) {}

  Tensor forward() const {
    const Tensor out = make_empty_like(x);
    if (x.numel()) backend::pearl_norm(x, scale, out);
    return out;
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", x, get_sizes(x)), grad_x = make_empty_like(x),
                 grad_scale = make_zero_grad(scale);
    if (x.numel()) backend::pearl_norm_backward(grad, x, scale, grad_x, grad_scale);
    return {grad_x, grad_scale};
  }
};

struct CoupledCascade {
  Tensor x;
  CascadeWeights weights;
  CascadeShape shape;
  Sizes out_sizes;

  CoupledCascade(const Tensor& x_, const Tensors& angles, const Tensors& scales, const Tensors& couplings, bool mixer)
      : x(check_states(x_, "x")) {
    const int64_t count = couplings.size(), hidden_size = x.size(1);
    STD_TORCH_CHECK(count > 0 && angles.size() == couplings.size() && scales.size() == couplings.size(),
                    "angles, scales and couplings must each have one tensor for each cascade");
    STD_TORCH_CHECK(couplings[0].dim() == 4, "couplings must be [stages, groups, 4g, g]");
    const int64_t stage_count = couplings[0].size(0), group_count = couplings[0].size(1),
                  group_size = couplings[0].size(3);
    STD_TORCH_CHECK(2 * group_count * group_size == hidden_size, "the couplings' groups must cover the pairs of x");
    for (int64_t i = 0; i < count; ++i) {
      // A checkpoint splits the projections' angles and scales by head, and not the mixer's.
      const auto per_stage = [&](int64_t n) {
        return mixer ? Sizes{stage_count, group_count * n} : Sizes{stage_count, group_count, n};
      };
      weights.angles.push_back(check_like(angles[i], "angles", x, per_stage(group_size)));
      weights.scales.push_back(check_like(scales[i], "scales", x, per_stage(2 * group_size)));
      weights.couplings.push_back(
          check_like(couplings[i], "couplings", x, {stage_count, group_count, 4 * group_size, group_size}));
    }
    check_strides(mixer ? hidden_size : 2 * group_size, stage_count);
    shape = make_cascade_shape(x.size(0), hidden_size, stage_count, group_size, mixer);
    out_sizes = {count, shape.token_count, hidden_size};
  }

  Tensor forward() const {
    const Tensor out = new_empty(x, out_sizes);
    if (shape.token_count) backend::coupled_cascade(shape, x, weights, out);
    return out;
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", x, out_sizes), grad_x = make_empty_like(x);
    const CascadeGradients gradients{make_zero_grad(weights.angles), make_zero_grad(weights.scales),
                                     make_zero_grad(weights.couplings)};
    if (shape.token_count) backend::coupled_cascade_backward(shape, grad, x, weights, grad_x, gradients);
    return {grad_x, gradients.angles, gradients.scales, gradients.couplings};
  }
};

struct FeedForward {
  Tensor x;
  FeedForwardWeights weights;
  FeedForwardShape shape;

  FeedForward(const Tensor& x_, const Tensor& expand_angles, const Tensor& expand_scales, const Tensor& contract_angles,
              const Tensor& contract_scales)
      : x(check_states(x_, "x")) {
    STD_TORCH_CHECK(expand_angles.dim() == 2, "expand_angles must be [stages, intermediate / 2]");
    const int64_t hidden_size = x.size(1), stage_count = expand_angles.size(0), pair_count = expand_angles.size(1);
    STD_TORCH_CHECK(2 * pair_count >= hidden_size, "the intermediate width must be at least that of x");
    weights = {check_like(expand_angles, "expand_angles", x, {stage_count, pair_count}),
               check_like(expand_scales, "expand_scales", x, {stage_count, 2 * pair_count}),
               check_like(contract_angles, "contract_angles", x, {stage_count, pair_count}),
               check_like(contract_scales, "contract_scales", x, {stage_count, 2 * pair_count})};
    check_strides(2 * pair_count, stage_count);
    shape = make_feed_forward_shape(x.size(0), hidden_size, stage_count, 2 * pair_count);
  }

  Tensor forward() const {
    const Tensor out = make_empty_like(x);
    if (shape.token_count) backend::feed_forward(shape, x, weights, out);
    return out;
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", x, get_sizes(x)), grad_x = make_empty_like(x);
    const FeedForwardWeights g{make_zero_grad(weights.expand_angles), make_zero_grad(weights.expand_scales),
                               make_zero_grad(weights.contract_angles), make_zero_grad(weights.contract_scales)};
    if (shape.token_count) backend::feed_forward_backward(shape, grad, x, weights, grad_x, g);
    return {grad_x, g.expand_angles, g.expand_scales, g.contract_angles, g.contract_scales};
  }
};

struct CircularPool {
  Tensor hidden, mask;

  CircularPool(const Tensor& hidden_, const Tensor& mask_) : hidden(check_states(hidden_, "hidden", 3)) {
    mask = check_like(mask_, "mask", hidden, {hidden.size(0), hidden.size(1)}, ScalarType::Bool);
  }

  Tensor forward() const {
    if (!hidden.numel()) return torch::stable::new_zeros(hidden, {hidden.size(0), hidden.size(2)});
    const Tensor out = new_empty(hidden, {hidden.size(0), hidden.size(2)});
    backend::circular_pool(hidden, mask, out);
    return out;
  }

  Tensor backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", hidden, {hidden.size(0), hidden.size(2)}),
                 grad_hidden = make_empty_like(hidden);
    if (hidden.numel()) backend::circular_pool_backward(grad, hidden, mask, grad_hidden);
    return grad_hidden;
  }
};

#ifdef CPU_KERNEL
Tensor check_offsets(const Tensor& offsets_, const Tensor& reference, int64_t token_count) {
  const Tensor offsets = check_like(offsets_, "offsets", reference, {offsets_.numel()}, ScalarType::Long);
  const int64_t *first = static_cast<const int64_t*>(offsets.data_ptr()), *end = first + offsets.numel();
  STD_TORCH_CHECK(first != end && *first == 0 && end[-1] == token_count && std::is_sorted(first, end),
                  "offsets must rise from 0 to the token count, ", token_count);
  return offsets;
}

struct Bfloat16Cascade : CoupledCascade {
  Bfloat16Cascade(const Tensor& x, const Tensors& angles, const Tensors& scales, const Tensors& couplings, bool mixer)
      : CoupledCascade(x, angles, scales, couplings, mixer) {
    shape.allow_bfloat16 = true;
  }
};

struct PackedAttention {
  Tensor qkv, offsets;
  AttentionShape shape;

  PackedAttention(const Tensor& qkv_, const Tensor& offsets_, int64_t head_count, bool causal)
      : qkv(check_states(qkv_, "qkv", 3)) {
    STD_TORCH_CHECK(qkv.size(0) == 3, "qkv must be [3, tokens, hidden]");
    STD_TORCH_CHECK(head_count > 0 && qkv.size(2) % head_count == 0, "heads must divide the width of qkv");
    offsets = check_offsets(offsets_, qkv, qkv.size(1));
    shape = {qkv.size(1), qkv.size(2), head_count, offsets.numel() - 1, causal};
  }

  Tensor forward() const {
    const Tensor out = new_empty(qkv, {shape.token_count, shape.hidden_size});
    if (shape.token_count) backend::packed_attention(shape, qkv, offsets, out);
    return out;
  }

  Tensor backward(const Tensor& grad_) const {
    const Tensor grad = check_like(grad_, "grad", qkv, {shape.token_count, shape.hidden_size}),
                 grad_qkv = make_empty_like(qkv);
    if (shape.token_count) backend::packed_attention_backward(shape, grad, qkv, offsets, grad_qkv);
    return grad_qkv;
  }
};

Tensor block(Tensor x_, Tensor offsets_, Tensors norms, Tensors gates, Tensors angles, Tensors scales,
             Tensors couplings, bool causal) {
  STD_TORCH_CHECK(
      norms.size() == 3 && gates.size() == 3 && angles.size() == 7 && scales.size() == 7 && couplings.size() == 5,
      "a block must have 3 norms, 3 gates, 7 angles, 7 scales and 5 couplings");
  const auto get_projections = [](const Tensors& all) { return Tensors(all.begin(), all.begin() + 4); };
  const CoupledCascade projections(x_, get_projections(angles), get_projections(scales), get_projections(couplings),
                                   false);
  const Tensor &x = projections.x, offsets = check_offsets(offsets_, x, x.size(0)), out = make_empty_like(x);
  const CoupledCascade mixer(x, {angles[4]}, {scales[4]}, {couplings[4]}, true);
  const FeedForward feed_forward(x, angles[5], scales[5], angles[6], scales[6]);
  for (Tensor& norm : norms) norm = check_like(norm, "norms", x, {x.size(1)});
  for (Tensor& gate : gates) gate = check_like(gate, "gates", x, {});
  const AttentionShape attention{x.size(0), x.size(1), couplings[0].size(1), offsets.numel() - 1, causal};
  if (attention.token_count)
    backend::block({attention, projections.shape, mixer.shape, feed_forward.shape}, x, offsets,
                   {norms, gates, projections.weights, mixer.weights, feed_forward.weights}, out);
  return out;
}

std::tuple<Tensor, Tensor> encode(int64_t handle, Tensor ids, std::optional<Tensor> mask, int64_t prompt_length,
                                  bool mean_pooling, bool output_vectors, bool output_states, bool allow_int16) {
  STD_TORCH_CHECK(ids.dim() == 2 && ids.is_cpu() && ids.scalar_type() == ScalarType::Long,
                  "ids must be an int64 tensor [batch, length] on the CPU");
  STD_TORCH_CHECK(prompt_length >= 0, "prompt_length must be >= 0, got ", prompt_length);
  if (mask) {
    const bool is_bool = mask->scalar_type() == ScalarType::Bool;
    mask = check_like(*mask, "mask", ids, get_sizes(ids), is_bool ? ScalarType::Bool : ScalarType::Long);
  }
  return backend::encode(handle, make_contiguous(ids), mask,
                         {prompt_length, mean_pooling, output_vectors, output_states, allow_int16});
}
#endif

template <class Op, class... Arguments>
struct OpRegistration {
  static Tensor forward(Arguments... arguments) { return Op(arguments...).forward(); }
  static auto backward(Tensor grad, Arguments... arguments) { return Op(arguments...).backward(grad); }

  template <class Library>
  static void register_impl(Library& ops, const std::string& name) {
    ops.impl(name.c_str(), TORCH_BOX(&forward));
    ops.impl((name + "_backward").c_str(), TORCH_BOX(&backward));
  }
};

// Defines `name` and its backward op, which takes the output gradient followed by the forward arguments.
template <class Library>
void define_op(Library& ops, const std::string& name, const std::string& arguments, const std::string& gradients) {
  ops.def((name + "(" + arguments + ") -> Tensor").c_str());
  ops.def((name + "_backward(Tensor grad, " + arguments + ") -> " + gradients).c_str());
}

}  // namespace

STABLE_TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {
  const char* cascade_arguments = "Tensor x, Tensor[] angles, Tensor[] scales, Tensor[] couplings, bool mixer";
  define_op(ops, "polar_embedding", "Tensor phases, Tensor log_magnitudes, Tensor log_freqs, Tensor positions",
            "(Tensor, Tensor, Tensor)");
  define_op(ops, "pearl_norm", "Tensor x, Tensor scale", "(Tensor, Tensor)");
  define_op(ops, "coupled_cascade", cascade_arguments, "(Tensor, Tensor, Tensor, Tensor)");
  define_op(ops, "feed_forward",
            "Tensor x, Tensor expand_angles, Tensor expand_scales, Tensor contract_angles, Tensor contract_scales",
            "(Tensor, Tensor, Tensor, Tensor, Tensor)");
  define_op(ops, "circular_pool", "Tensor hidden, Tensor mask", "Tensor");
#ifdef CPU_KERNEL
  define_op(ops, "coupled_cascade_bfloat16", cascade_arguments, "(Tensor, Tensor, Tensor, Tensor)");
  define_op(ops, "packed_attention", "Tensor qkv, Tensor offsets, int heads, bool causal", "Tensor");
  ops.def(
      "block(Tensor x, Tensor offsets, Tensor[] norms, Tensor[] gates, Tensor[] angles, Tensor[] scales, "
      "Tensor[] couplings, bool causal) -> Tensor");
  ops.def("create_encoder(str[] keys, float[] values, str[] names, Tensor[] tensors) -> (int, str[])");
  ops.def("destroy_encoder(int handle) -> ()");
  ops.def(
      "encode(int handle, Tensor ids, Tensor? mask, int prompt_length, bool mean_pooling, bool output_vectors, "
      "bool output_states, bool allow_int16) -> (Tensor, Tensor)");
  ops.def("instruction_set(int limit) -> int");
#endif
}

// The tests run GPU builds on the CPU, through device emulators.
#if defined(CPU_KERNEL) || defined(GRT_EMULATED)
#define GRT_DISPATCH_KEY CPU
#elif defined(CUDA_KERNEL) || defined(ROCM_KERNEL)
#define GRT_DISPATCH_KEY CUDA
#elif defined(XPU_KERNEL)
#define GRT_DISPATCH_KEY XPU
#elif defined(METAL_KERNEL)
#define GRT_DISPATCH_KEY MPS
#endif

STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, GRT_DISPATCH_KEY, ops) {
  OpRegistration<PolarEmbedding, Tensor, Tensor, Tensor, Tensor>::register_impl(ops, "polar_embedding");
  OpRegistration<PearlNorm, Tensor, Tensor>::register_impl(ops, "pearl_norm");
  OpRegistration<CoupledCascade, Tensor, Tensors, Tensors, Tensors, bool>::register_impl(ops, "coupled_cascade");
  OpRegistration<FeedForward, Tensor, Tensor, Tensor, Tensor, Tensor>::register_impl(ops, "feed_forward");
  OpRegistration<CircularPool, Tensor, Tensor>::register_impl(ops, "circular_pool");
#ifdef CPU_KERNEL
  OpRegistration<Bfloat16Cascade, Tensor, Tensors, Tensors, Tensors, bool>::register_impl(ops,
                                                                                          "coupled_cascade_bfloat16");
  OpRegistration<PackedAttention, Tensor, Tensor, int64_t, bool>::register_impl(ops, "packed_attention");
  ops.impl("block", TORCH_BOX(&block));
#endif
}

#ifdef CPU_KERNEL
STABLE_TORCH_LIBRARY_IMPL_EXPAND(TORCH_EXTENSION_NAME, CompositeExplicitAutograd, ops) {
  ops.impl("create_encoder", TORCH_BOX(&backend::create_encoder));
  ops.impl("destroy_encoder", TORCH_BOX(&backend::destroy_encoder));
  ops.impl("encode", TORCH_BOX(&encode));
  ops.impl("instruction_set", TORCH_BOX(&backend::instruction_set));
}
#endif

}  // namespace grt

REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
