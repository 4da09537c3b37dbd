// A dense layer for a few rows. Outputs are in the SIMD lanes, so that a single text fills them. A panel is the group
// of outputs that is computed together.
#pragma once

constexpr int kPanelVectors = GRT_REGISTERS / 8;
constexpr int64_t kPanelSize = kPanelVectors * kLanes;

// Input and output rows are padded with zeros to whole panels.
GRT_INLINE int64_t round_to_panels(int64_t count) { return (count + kPanelSize - 1) / kPanelSize * kPanelSize; }

// Returns the number of lane-sized steps in a dot product of input_size values.
GRT_INLINE int64_t get_linear_depth(int64_t input_size) { return round_to_panels(input_size) / (kInt16 ? 2 : 1); }

// The input rows of a layer. The int16 variants quantize each row, and pair value k with value k + depth.
struct LinearInput {
  const int64_t row_count, depth;
  Scratch<float> packed{kInt16 ? row_count * depth : 0}, steps{kInt16 ? row_count : 0};
  const float* data;

  LinearInput(const float* x, int64_t row_count, int64_t input_size)
      : row_count(row_count), depth(get_linear_depth(input_size)), data(kInt16 ? packed : x) {
#ifdef GRT_INT16
    for (int64_t r = 0; r < row_count; ++r, x += 2 * depth) {
      steps[r] = sqrtf(sum_squares(x, 2 * depth) + 1e-30f) / kMaxQuantizedNorm;
      const float factor = 1 / steps[r];
      for (int64_t k = 0; k < depth; k += kLanes)
        store_shorts(packed + r * depth + k, pack_halves(load(x + k) * factor, load(x + depth + k) * factor));
    }
#endif
  }
};

class Linear {
 public:
  // Packs a [output_size, input_size] matrix. `bias` may be null.
  void pack(const float* matrix, const float* bias, int64_t output_size, int64_t input_size, Arena& arena) {
    output_size_ = output_size;
    depth_ = get_linear_depth(input_size);
    bias_ = bias;
    weights_ = arena.allocate_array<float>(round_to_panels(output_size) * depth_);
    steps_ = arena.allocate_array<float>(count_panels());
    for (int64_t panel = 0; panel < count_panels(); ++panel) {
      const float* source = matrix + panel * kPanelSize * input_size;
      const int64_t row_count = min(kPanelSize, output_size - panel * kPanelSize);
      float* target = weights_ + panel * depth_ * kPanelSize;
#ifdef GRT_INT16
      const auto get_value = [=, depth = depth_](int64_t m, int64_t k, int64_t half) {
        return m < row_count && k + half * depth < input_size ? source[m * input_size + k + half * depth] : 0.0f;
      };
      steps_[panel] = quantize_matrix<DotSum>(kPanelSize, depth_, get_value, reinterpret_cast<int16_t*>(target));
#else
      memset(target, 0, depth_ * kPanelSize * sizeof(float));
      load_tile(reinterpret_cast<Vec*>(target), kPanelVectors, source, input_size, row_count, input_size);
#endif
    }
  }

  int64_t count_panels() const { return round_to_panels(output_size_) / kPanelSize; }

  // Writes one panel's columns of max(in @ matrix^T + bias, minimum) to `out`.
  void apply(const LinearInput& in, int64_t panel, float* out, float minimum = -INFINITY) const {
    const int64_t stride = round_to_panels(output_size_), first = panel * kPanelSize;
    multiply(in, panel, out + first, stride);
    for (int64_t r = 0; r < in.row_count; ++r)
      for (int64_t c = first; c < first + kPanelSize; c += kLanes) {
        const Vec bias = bias_ && c < output_size_ ? load(bias_ + c, output_size_ - c) : Vec{};
        store(out + r * stride + c, clamp_min(load(out + r * stride + c) + bias, minimum));
      }
  }

 private:
#ifdef GRT_INT16
  template <int Rows = DotSum::kSumCount / kPanelVectors>
  GRT_INLINE void multiply(const LinearInput& in, int64_t panel, float* out, int64_t stride, int64_t row = 0) const {
    const Int16Matrix inputs{reinterpret_cast<const int16_t*>(in.data), 2 * depth_, 2};
    for (; row + Rows <= in.row_count; row += Rows) {
      Vec sums[Rows][kPanelVectors];
      multiply_int16<DotSum>(inputs, row, weights_ + panel * depth_ * kPanelSize, kPanelSize, depth_, sums);
      GRT_UNROLLED_FOR(m, Rows)
      GRT_UNROLLED_FOR(j, kPanelVectors)
      store(out + (row + m) * stride + j * kLanes, sums[m][j] * (in.steps[row + m] * steps_[panel]));
    }
    if constexpr (Rows > 1) multiply<Rows / 2>(in, panel, out, stride, row);
  }
#else
  void multiply(const LinearInput& in, int64_t panel, float* out, int64_t stride) const {
    multiply_rows<kPanelVectors, false, Matrix<false>, 4>({in.data, depth_}, weights_ + panel * depth_ * kPanelSize,
                                                          kPanelSize, out, stride, in.row_count, depth_);
  }
#endif

  int64_t output_size_, depth_;
  float* weights_;  // [panel][depth][kPanelSize] lanes
  float* steps_;    // the quantization step of each panel
  const float* bias_;
};
