// The CPU backend: selects an instruction set, and runs each op in one parallel region on the threads of torch.
#include <memory>
#include <numeric>

#include "../grt_engine/interface.h"
#include "parallel.h"

void* grt::cpu::allocate(size_t bytes) { return ::operator new(bytes); }
void grt::cpu::release(void* block) { ::operator delete(block); }

namespace grt::backend {
namespace {

using namespace cpu;

struct InstructionSet {
  const Algorithms* algorithms;
  int64_t first_variant, end_variant;  // its range of the encoder's variants
};

#ifdef __x86_64__
const InstructionSet kInstructionSets[] = {{&cpu::baseline, 0, 1}, {&cpu::avx2, 1, 3}, {&cpu::avx512, 3, 5}};
#else
const InstructionSet kInstructionSets[] = {{&cpu::baseline, 0, 2}};
#endif

int64_t detect_instruction_set() {
  int64_t index = std::size(kInstructionSets) - 1;
  while (!engine::get_variant(kInstructionSets[index].first_variant)) --index;
  return index;
}

std::atomic<int64_t> selected_instruction_set{detect_instruction_set()};

// Splits row_count rows evenly into at most max_count slices, at multiples of `alignment`.
struct Slices {
  int64_t row_count, alignment, unit_count, count;

  Slices(int64_t row_count, int64_t alignment, int64_t max_count = get_thread_count())
      : row_count(row_count),
        alignment(alignment),
        unit_count((row_count + alignment - 1) / alignment),
        count(std::min(unit_count, max_count)) {}

  int64_t begin(int64_t slice) const { return std::min(row_count, unit_count * slice / count * alignment); }

  template <class Job>
  void run(void (*pass)(const Job&, int64_t, int64_t), const Job& job, int64_t slice) const {
    pass(job, begin(slice), begin(slice + 1));
  }
};

// A row-wise op needs about 8192 values in a slice to amortize the parallel region.
Slices slice_rows(int64_t row_count, int64_t width) { return Slices(row_count, 8192 / width + 1); }

// A weight gradient with one partial sum for each slice. The destructor adds them in order, for determinism.
class GradientAccumulator {
 public:
  GradientAccumulator(const Tensor& total, const Slices& slices)
      : total_(get_data(total)), size_(total.numel()), partials_((slices.count - 1) * size_) {}

  ~GradientAccumulator() {
    for (size_t offset = 0; offset < partials_.size(); offset += size_)
      std::transform(total_, total_ + size_, &partials_[offset], total_, std::plus<>());
  }

  float* operator[](int64_t slice) { return slice ? &partials_[(slice - 1) * size_] : total_; }

 private:
  float* total_;
  int64_t size_;
  std::vector<float> partials_;
};

// Uses libm's exp, because the position multiplies the rounding error of a frequency.
std::vector<float> compute_frequencies(const Tensor& log_freqs) {
  std::vector<float> frequencies(get_data(log_freqs), get_data(log_freqs) + log_freqs.numel());
  for (float& frequency : frequencies) frequency = expf(frequency);
  return frequencies;
}

// Spans are independent and have separate weights, so work is split by span first, and then by tokens.
Slices slice_cascade(const CascadeShape& shape, int64_t lanes) {
  return Slices(shape.token_count, lanes,
                get_thread_count() / std::gcd(get_thread_count(), shape.hidden_size / shape.span_size));
}

bool has_bfloat16_products() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

CascadeJob make_cascade_job(CascadeShape shape, int64_t span, const Tensor& x, const CascadeWeights& weights,
                            size_t i) {
  shape.allow_bfloat16 &= has_bfloat16_products();
  return {shape,
          span * shape.span_size,
          get_data(x),
          get_data(weights.angles[i]),
          get_data(weights.scales[i]),
          get_data(weights.couplings[i])};
}

FeedForwardJob make_feed_forward_job(const FeedForwardShape& shape, const Tensor& x,
                                     const FeedForwardWeights& weights) {
  return {shape,
          get_data(x),
          {get_data(weights.expand_angles), get_data(weights.contract_angles)},
          {get_data(weights.expand_scales), get_data(weights.contract_scales)}};
}

void run_pool(void (*pass)(const PoolJob&, int64_t, int64_t), const float* grad, const Tensor& hidden,
              const Tensor& mask, const Tensor& out) {
  const PoolJob job{hidden.size(1), hidden.size(2), get_data(hidden), grad, get_data<uint8_t>(mask), get_data(out)};
  const Slices slices = slice_rows(hidden.size(0), job.length * job.hidden_size);
  run_tasks(slices.count, [&](int64_t slice) { slices.run(pass, job, slice); });
}

void run_attention(void (*pass)(const AttentionJob&, int64_t, int64_t), const AttentionShape& shape, const float* grad,
                   const Tensor& qkv, const Tensor& offsets, const Tensor& out) {
  const AttentionJob first_head{shape, 0, get_data(qkv), grad, get_data(out)};
  const int64_t* starts = get_data<int64_t>(offsets);
  // With enough sequences, a task is a whole sequence, so that threads write disjoint rows.
  const Slices head_slices(shape.head_count, 1, shape.sequence_count < 4 * get_thread_count() ? get_thread_count() : 1);
  run_tasks(shape.sequence_count * head_slices.count, [&](int64_t task) {
    const int64_t sequence = task / head_slices.count, slice = task % head_slices.count;
    if (starts[sequence] == starts[sequence + 1]) return;
    AttentionJob job = first_head;
    for (int64_t head = head_slices.begin(slice); head < head_slices.begin(slice + 1); ++head) {
      job.column = head * (shape.hidden_size / shape.head_count);
      pass(job, starts[sequence], starts[sequence + 1]);
    }
  });
}

// Splits a batch into chunks of whole sequences, and owns their memory. A chunk is large enough to fill its tiles and
// amortize compute_matrices, and small enough for L2.
struct TokenChunks {
  std::vector<TokenChunk> items;
  std::unique_ptr<float[]> memory;

  TokenChunks(const Algorithms& algorithms, const AttentionShape& shape, const int64_t* starts) {
    const int64_t chunk_count = shape.token_count / 384 + 1;
    for (int64_t i = 0; i < shape.sequence_count; ++i) {
      if (!i || starts[i] * chunk_count / shape.token_count > starts[i - 1] * chunk_count / shape.token_count)
        items.push_back({starts + i});
      ++items.back().sequence_count;
    }
    int64_t float_count = 16;
    for (const TokenChunk& chunk : items)
      float_count += algorithms.count_chunk_floats(count_tokens(chunk), shape.hidden_size);
    memory.reset(new float[float_count]);
    float* next = memory.get() + -reinterpret_cast<uintptr_t>(memory.get()) % 64 / sizeof(float);
    for (TokenChunk& chunk : items)
      chunk.x = next, next += algorithms.count_chunk_floats(count_tokens(chunk), shape.hidden_size);
  }

  static int64_t count_tokens(const TokenChunk& chunk) {
    return chunk.offsets[chunk.sequence_count] - chunk.offsets[0];
  }

  // Calls task(chunk, begin, end) on up to part_count slices of the size(chunk) rows of each chunk.
  template <class Size, class Task>
  void parallel_for(Size size, int64_t alignment, int64_t part_count, const Task& task) const {
    run_tasks(items.size() * part_count, [&](int64_t i) {
      const TokenChunk& chunk = items[i % items.size()];
      const Slices slices(size(chunk), alignment, part_count);
      if (const int64_t slice = i / items.size(); slice < slices.count && count_tokens(chunk))
        task(chunk, slices.begin(slice), slices.begin(slice + 1));
    });
  }
};

}  // namespace

const Algorithms& get_algorithms() { return *kInstructionSets[selected_instruction_set].algorithms; }

int64_t count_allowed_variants() { return kInstructionSets[selected_instruction_set].end_variant; }

int64_t instruction_set(int64_t limit) {
  if (limit >= 0) selected_instruction_set = std::min(limit, detect_instruction_set());
  return selected_instruction_set;
}

void polar_embedding(const Tensor& phases, const Tensor& log_magnitudes, const Tensor& log_freqs,
                     const Tensor& positions, const Tensor& out) {
  const std::vector<float> frequencies = compute_frequencies(log_freqs);
  const PolarJob job{phases.size(1),     get_data(phases), get_data(log_magnitudes),
                     frequencies.data(), nullptr,          get_data<int64_t>(positions),
                     get_data(out)};
  const Slices slices = slice_rows(phases.size(0), 2 * job.pair_count);
  run_tasks(slices.count, [&](int64_t slice) { slices.run(get_algorithms().polar.forward, job, slice); });
}

void polar_embedding_backward(const Tensor& grad, const Tensor& phases, const Tensor& log_magnitudes,
                              const Tensor& log_freqs, const Tensor& positions, const Tensor& grad_phases,
                              const Tensor& grad_log_magnitudes, const Tensor& grad_log_freqs) {
  const std::vector<float> frequencies = compute_frequencies(log_freqs);
  const Slices slices = slice_rows(phases.size(0), grad.size(1));
  GradientAccumulator frequency_grad(grad_log_freqs, slices);
  run_tasks(slices.count, [&](int64_t slice) {
    const PolarJob job{phases.size(1),           get_data(phases),
                       get_data(log_magnitudes), frequencies.data(),
                       get_data(grad),           get_data<int64_t>(positions),
                       get_data(grad_phases),    get_data(grad_log_magnitudes),
                       frequency_grad[slice]};
    slices.run(get_algorithms().polar.backward, job, slice);
  });
}

void pearl_norm(const Tensor& x, const Tensor& scale, const Tensor& out) {
  const NormJob job{x.size(1), get_data(x), get_data(scale), nullptr, get_data(out)};
  const Slices slices = slice_rows(x.size(0), job.hidden_size);
  run_tasks(slices.count, [&](int64_t slice) { slices.run(get_algorithms().norm.forward, job, slice); });
}

void pearl_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& scale, const Tensor& grad_x,
                         const Tensor& grad_scale) {
  const Slices slices = slice_rows(x.size(0), x.size(1));
  GradientAccumulator scale_grad(grad_scale, slices);
  run_tasks(slices.count, [&](int64_t slice) {
    const NormJob job{x.size(1), get_data(x), get_data(scale), get_data(grad), get_data(grad_x), scale_grad[slice]};
    slices.run(get_algorithms().norm.backward, job, slice);
  });
}

void coupled_cascade(const CascadeShape& shape, const Tensor& x, const CascadeWeights& weights, const Tensor& out) {
  const Algorithms& algorithms = get_algorithms();
  const Slices slices = slice_cascade(shape, algorithms.lanes);
  const int64_t count = weights.angles.size();
  run_tasks(shape.hidden_size / shape.span_size * count * slices.count, [&](int64_t task) {
    const int64_t slice = task % slices.count, i = task / slices.count % count;
    CascadeJob job = make_cascade_job(shape, task / slices.count / count, x, weights, i);
    job.out = get_data(out) + i * shape.token_count * shape.hidden_size;
    slices.run(algorithms.cascade.forward, job, slice);
  });
}

void coupled_cascade_backward(const CascadeShape& shape, const Tensor& grad, const Tensor& x,
                              const CascadeWeights& weights, const Tensor& grad_x, const CascadeGradients& gradients) {
  const Algorithms& algorithms = get_algorithms();
  const Slices slices = slice_cascade(shape, algorithms.lanes);
  GradientAccumulator angles(gradients.angles, slices), scales(gradients.scales, slices),
      couplings(gradients.couplings, slices);
  const int64_t pair_count = shape.stage_count * shape.hidden_size / 2;
  run_tasks(shape.hidden_size / shape.span_size * slices.count, [&](int64_t task) {
    const int64_t slice = task % slices.count;
    for (size_t i = 0; i < weights.angles.size(); ++i) {  // sequential: all add to the same part of grad_x
      CascadeJob job = make_cascade_job(shape, task / slices.count, x, weights, i);
      job.grad = get_data(grad) + i * shape.token_count * shape.hidden_size;
      job.out = get_data(grad_x);
      job.add_to_out = i > 0;
      job.grad_angles = angles[slice] + i * pair_count;
      job.grad_scales = scales[slice] + i * pair_count * 2;
      job.grad_couplings = couplings[slice] + i * pair_count * 4 * shape.group_size;
      slices.run(algorithms.cascade.backward, job, slice);
    }
  });
}

void feed_forward(const FeedForwardShape& shape, const Tensor& x, const FeedForwardWeights& weights,
                  const Tensor& out) {
  const Algorithms& algorithms = get_algorithms();
  const Slices slices(shape.token_count, algorithms.lanes);
  FeedForwardJob job = make_feed_forward_job(shape, x, weights);
  job.out = get_data(out);
  run_tasks(slices.count, [&](int64_t slice) { slices.run(algorithms.feed_forward.forward, job, slice); });
}

void feed_forward_backward(const FeedForwardShape& shape, const Tensor& grad, const Tensor& x,
                           const FeedForwardWeights& weights, const Tensor& grad_x,
                           const FeedForwardWeights& gradients) {
  const Algorithms& algorithms = get_algorithms();
  const Slices slices(shape.token_count, algorithms.lanes);
  GradientAccumulator angles[] = {{gradients.expand_angles, slices}, {gradients.contract_angles, slices}};
  GradientAccumulator scales[] = {{gradients.expand_scales, slices}, {gradients.contract_scales, slices}};
  run_tasks(slices.count, [&](int64_t slice) {
    FeedForwardJob job = make_feed_forward_job(shape, x, weights);
    job.grad = get_data(grad);
    job.out = get_data(grad_x);
    for (int i = 0; i < 2; ++i) job.grad_angles[i] = angles[i][slice], job.grad_scales[i] = scales[i][slice];
    slices.run(algorithms.feed_forward.backward, job, slice);
  });
}

void circular_pool(const Tensor& hidden, const Tensor& mask, const Tensor& out) {
  run_pool(get_algorithms().pool.forward, nullptr, hidden, mask, out);
}

void circular_pool_backward(const Tensor& grad, const Tensor& hidden, const Tensor& mask, const Tensor& grad_hidden) {
  run_pool(get_algorithms().pool.backward, get_data(grad), hidden, mask, grad_hidden);
}

void packed_attention(const AttentionShape& shape, const Tensor& qkv, const Tensor& offsets, const Tensor& out) {
  run_attention(get_algorithms().attention.forward, shape, nullptr, qkv, offsets, out);
}

void packed_attention_backward(const AttentionShape& shape, const Tensor& grad, const Tensor& qkv,
                               const Tensor& offsets, const Tensor& grad_qkv) {
  run_attention(get_algorithms().attention.backward, shape, get_data(grad), qkv, offsets, grad_qkv);
}

void block(const BlockShape& shape, const Tensor& x, const Tensor& offsets, const BlockWeights& weights,
           const Tensor& out) {
  const Algorithms& algorithms = get_algorithms();
  BlockJob job{shape.attention};
  for (int i = 0; i < 4; ++i) job.projections[i] = make_cascade_job(shape.projections, 0, x, weights.projections, i);
  job.mixer = make_cascade_job(shape.mixer, 0, x, weights.mixer, 0);
  job.mixer.shape.span_size = shape.mixer.hidden_size;
  job.feed_forward = make_feed_forward_job(shape.feed_forward, x, weights.feed_forward);
  for (int i = 0; i < 3; ++i) job.norms[i] = get_data(weights.norms[i]), job.gates[i] = *get_data(weights.gates[i]);

  // Split the chunks until each thread has several tasks.
  const TokenChunks chunks(algorithms, shape.attention, get_data<int64_t>(offsets));
  const int64_t hidden_size = shape.attention.hidden_size, count = chunks.items.size();
  const int64_t head_part_count = 12 * (get_thread_count() - 1) / count + 1,
                token_part_count = 2 * (get_thread_count() - 1) / count + 1;
  chunks.parallel_for(
      TokenChunks::count_tokens, algorithms.lanes, 1, [&](const TokenChunk& chunk, int64_t begin, int64_t end) {
        algorithms.load_chunk(chunk, hidden_size, get_data(x) + chunk.offsets[0] * hidden_size, begin, end);
      });
  chunks.parallel_for(
      [&](const TokenChunk&) { return shape.attention.head_count; }, 1, head_part_count,
      [&](const TokenChunk& chunk, int64_t begin, int64_t end) { algorithms.run_block_heads(job, chunk, begin, end); });
  chunks.parallel_for(TokenChunks::count_tokens, algorithms.lanes, token_part_count,
                      [&](const TokenChunk& chunk, int64_t begin, int64_t end) {
                        algorithms.run_block_tokens(job, chunk, begin, end);
                        algorithms.store_chunk(chunk, hidden_size,
                                               get_data(out) + (chunk.offsets[0] + begin) * hidden_size, begin, end);
                      });
}

}  // namespace grt::backend
