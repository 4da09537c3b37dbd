// Code shared by coupled and uncoupled cascades: prepared weights, a tile of tokens in shared memory, and one stage's
// rotation.

namespace grt {
namespace gpu {

// One cascade's weights in float32, each array indexed by stage * (pairs in a stage) + pair.
struct Weights {
  GRT_GLOBAL Float4* rotations;         // the angle's cosine and sine, and the two gains
  GRT_GLOBAL Float4* gain_derivatives;  // d gain / d scale, for both gains
  GRT_GLOBAL Float4* couplings;         // [pair][group_size / 4][feature]: from one feature of that pair to four angles
};

GRT_FN Weights get_weight_set(Output prepared, int set, int pair_count, int group_size) {
  GRT_GLOBAL Float4* offset = (GRT_GLOBAL Float4*)prepared + (Index)set * pair_count * (2 + group_size);
  return {offset, offset + pair_count, offset + 2 * pair_count};
}

// Precompute the dtype conversions, sines, cosines and softplus once per cascade, instead of once per tile.
struct PrepareWeights {
  enum { shared_vector_count = 1 };

  static GRT_FN void run(ThreadContext context, GRT_SHARED Float4*, WeightSizes sizes, Input angles0, Input scales0,
                         Input couplings0, Input angles1, Input scales1, Input couplings1, Input angles2, Input scales2,
                         Input couplings2, Output prepared) {
    const int set = context.block / sizes.blocks_per_set;
    const int i = context.block % sizes.blocks_per_set * kBlockSize + context.index;
    const Weights out = get_weight_set(prepared, sizes.first_set + set, sizes.pair_count, sizes.group_size);
    if (i < sizes.pair_count) {
      const float angle = load_element(set == 0 ? angles0 : set == 1 ? angles1 : angles2, i, sizes.dtype);
      const Point scale = load_point(set == 0 ? scales0 : set == 1 ? scales1 : scales2, i, sizes.dtype);
      const Float4 coefficients = {precise_cos(angle), precise_sin(angle), softplus(scale.a), softplus(scale.b)};
      const Float4 gain_derivative = {sigmoid(scale.a), sigmoid(scale.b), 0.0f, 0.0f};
      out.rotations[i] = coefficients;
      out.gain_derivatives[i] = gain_derivative;
    }
    if (i < sizes.pair_count * sizes.group_size) {
      // A checkpoint has [group][feature][pair][angle], which is read in order.
      const int column_count = sizes.group_size / 4;
      const int row = i / column_count;
      const int pair = row / (4 * sizes.group_size) * sizes.group_size + row % sizes.group_size;
      const int feature = row / sizes.group_size % 4;
      Input couplings = set == 0 ? couplings0 : set == 1 ? couplings1 : couplings2;
      Float4 values = splat(0.0f);
#pragma unroll
      for (int k = 0; k < 4; ++k) values[k] = load_element(couplings, (Index)4 * i + k, sizes.dtype);
      out.couplings[(pair * column_count + i % column_count) * 4 + feature] = values;
    }
  }
};

// Rows are coordinates, and each vector holds four tokens, so a cascade's stride is a row offset.
struct Tile {
  GRT_SHARED Float4* data;
  int row_count, vector_count, row_stride, vector_stride;
};

// The part of a tensor [tokens, hidden] that a tile covers. The tile is zero-padded past both counts.
struct Window {
  Index offset;
  int dtype, hidden_size, token_count, column_count;
};

// Adjacent threads load adjacent coordinates, so global accesses coalesce.
GRT_FN void load_tile(ThreadContext context, Tile tile, Input tensor, Window window) {
  for (int i = context.index; i < tile.row_count * tile.vector_count; i += kBlockSize) {
    const int row = i % tile.row_count;
    const int vector_index = i / tile.row_count;
    Float4 values = splat(0.0f);
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (row < window.column_count && 4 * vector_index + k < window.token_count)
        values[k] =
            load_element(tensor, window.offset + (4 * vector_index + k) * window.hidden_size + row, window.dtype);
    tile.data[row * tile.row_stride + vector_index * tile.vector_stride] = values;
  }
  barrier(context);
}

GRT_FN void store_tile(ThreadContext context, Tile tile, Output tensor, Window window) {
  for (int i = context.index; i < window.column_count * tile.vector_count; i += kBlockSize) {
    const int row = i % window.column_count;
    const int vector_index = i / window.column_count;
    const Float4 values = tile.data[row * tile.row_stride + vector_index * tile.vector_stride];
#pragma unroll
    for (int k = 0; k < 4; ++k)
      if (4 * vector_index + k < window.token_count)
        store_element(tensor, window.offset + (4 * vector_index + k) * window.hidden_size + row, window.dtype,
                      values[k]);
  }
  barrier(context);  // the next load_tile may overwrite this tile
}

// One pair of four tokens.
struct Pair {
  Float4 a, b;
};

// The low coordinate is (pair div stride) * 2 * stride + (pair mod stride), and a stride is a power of two.
GRT_FN int get_low_index(Tile tile, int stride, int pair, int vector_index) {
  return (pair + (pair & -stride)) * tile.row_stride + vector_index * tile.vector_stride;
}

GRT_FN Pair read_pair(Tile tile, int stride, int pair, int vector_index) {
  const int low = get_low_index(tile, stride, pair, vector_index);
  return {tile.data[low], tile.data[low + stride * tile.row_stride]};
}

GRT_FN void write_pair(Tile tile, int stride, int pair, int vector_index, Pair x) {
  const int low = get_low_index(tile, stride, pair, vector_index);
  tile.data[low] = x.a;
  tile.data[low + stride * tile.row_stride] = x.b;
}

GRT_FN Float4 compute_squared_radius(Pair x) { return x.a * x.a + x.b * x.b; }

struct Rotation {
  Float4 cos, sin;
  float low_gain, high_gain;
};

GRT_FN Rotation make_rotation(Float4 coefficients) {
  return {splat(coefficients[0]), splat(coefficients[1]), coefficients[2], coefficients[3]};
}

// (low_gain * (a cos - b sin), high_gain * (a sin + b cos))
GRT_FN Pair rotate_pair(Pair x, Rotation rotation) {
  return {(x.a * rotation.cos - x.b * rotation.sin) * rotation.low_gain,
          (x.a * rotation.sin + x.b * rotation.cos) * rotation.high_gain};
}

struct RotationGradient {
  Pair x;
  Float4 angle, low_gain, high_gain;
};

GRT_FN RotationGradient rotate_pair_backward(Pair grad, Pair x, Rotation rotation) {
  const Float4 low = x.a * rotation.cos - x.b * rotation.sin, high = x.a * rotation.sin + x.b * rotation.cos;
  const Float4 grad_low = grad.a * rotation.low_gain, grad_high = grad.b * rotation.high_gain;
  return {{grad_low * rotation.cos + grad_high * rotation.sin, grad_high * rotation.cos - grad_low * rotation.sin},
          grad_high * low - grad_low * high,
          grad.a * low,
          grad.b * high};
}

}  // namespace gpu
}  // namespace grt
