// A tile has one token in each SIMD lane: row r holds coordinate r of Width * kLanes tokens, as Width vectors. Cascade
// strides are then row offsets, and no shuffle is needed between load_tile and store_tile.
#pragma once

// The tile width at which multiply_rows uses all vector registers.
constexpr int kMaxTileWidth = GRT_REGISTERS == 32 ? 2 : 3;

// Calls algorithm.run<Width>(first_token, token_count) on tiles that cover [begin, end), widest first.
template <int MaxWidth = kMaxTileWidth, class Algorithm>
void for_each_tile(Algorithm& algorithm, int64_t begin, int64_t end) {
  for (; end - begin > (MaxWidth - 1) * kLanes; begin += MaxWidth * kLanes)
    algorithm.template run<MaxWidth>(begin, min(MaxWidth * kLanes, end - begin));
  for (; begin < end; begin += kLanes) algorithm.template run<1>(begin, min(kLanes, end - begin));
}

GRT_INLINE void transpose(Vec (&block)[kLanes]) {
  GRT_UNROLL
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
    GRT_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip_low(block[i], block[i + kLanes / 2]);
      zipped[2 * i + 1] = zip_high(block[i], block[i + kLanes / 2]);
    }
    GRT_UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] = zipped[i];
  }
}

// Sets target[c][r] = source[r][c] for a kLanes x kLanes block, or adds to the target if `add` is set.
__attribute__((noinline)) void transpose_block(const float* source, int64_t source_stride, float* target,
                                               int64_t target_stride, bool add) {
  Vec block[kLanes];
  GRT_UNROLL
  for (int i = 0; i < kLanes; ++i) block[i] = load(source + i * source_stride);
  transpose(block);
  if (add) {
    GRT_UNROLL
    for (int i = 0; i < kLanes; ++i) block[i] += load(target + i * target_stride);
  }
  GRT_UNROLL
  for (int i = 0; i < kLanes; ++i) store(target + i * target_stride, block[i]);
}

// Transposes token rows, `stride` floats apart, into round_to_lanes(coordinate_count) tile rows, padded with zeros.
void load_tile(Vec* tile, int width, const float* source, int64_t stride, int64_t token_count,
               int64_t coordinate_count) {
  for (int j = 0; j < width; ++j, source += kLanes * stride, token_count -= kLanes)
    for (int64_t c = 0; c < coordinate_count; c += kLanes) {
      Vec edge[kLanes];
      const bool is_full = token_count >= kLanes && coordinate_count - c >= kLanes;
      if (!is_full)
        for (int t = 0; t < kLanes; ++t)
          edge[t] = t < token_count ? load(source + t * stride + c, coordinate_count - c) : Vec{};
      transpose_block(is_full ? source + c : as_floats(edge), is_full ? stride : kLanes,
                      as_floats(tile + c * width + j), width * kLanes, false);
    }
}

// Prefetches a strided block of token rows, whose stride is too large for the hardware prefetcher.
GRT_INLINE void prefetch(const float* rows, int64_t stride, int64_t token_count, int64_t coordinate_count) {
  for (int64_t t = 0; t < token_count; ++t)
    for (int64_t c = 0; c < coordinate_count; c += 16) __builtin_prefetch(rows + t * stride + c, 0, 2);
}

// Inverts load_tile. Reads round_to_lanes(coordinate_count) tile rows.
void store_tile(const Vec* tile, int width, float* target, int64_t stride, int64_t token_count,
                int64_t coordinate_count, bool add = false) {
  for (int j = 0; j < width; ++j, target += kLanes * stride, token_count -= kLanes)
    for (int64_t c = 0; c < coordinate_count; c += kLanes) {
      const float* source = as_floats(tile + c * width + j);
      if (token_count >= kLanes && coordinate_count - c >= kLanes) {
        transpose_block(source, width * kLanes, target + c, stride, add);
        continue;
      }
      Vec edge[kLanes];
      transpose_block(source, width * kLanes, as_floats(edge), kLanes, false);
      for (int t = 0; t < min(token_count, kLanes); ++t)
        (add ? accumulate(target + t * stride + c, edge[t], coordinate_count - c)
             : store(target + t * stride + c, edge[t], coordinate_count - c));
    }
}

// Returns a vector whose lane i is the sum of the lanes of rows[i].
template <int Rows = kLanes>
GRT_INLINE Vec sum_rows(const Vec* rows) {
  if constexpr (Rows == 1) {
    return rows[0];
  } else {
    const Vec first = sum_rows<Rows / 2>(rows), second = sum_rows<Rows / 2>(rows + Rows / 2);
    return unzip_even(first, second) + unzip_odd(first, second);
  }
}

// Adds the sum of the lanes of rows[i] to target[i]. Reads round_to_lanes(count) rows.
void add_row_sums(float* target, const Vec* rows, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) accumulate(target + i, sum_rows(rows + i), count - i);
}

// A view of a float matrix: row-major, or column-major if Transposed.
template <bool Transposed>
struct Matrix {
  const float* data;
  int64_t stride;
  static constexpr bool kTransposed = Transposed;
  GRT_INLINE const float* get_address(int64_t m, int64_t k) const {
    return data + (Transposed ? k * stride + m : m * stride + k);
  }
  static GRT_INLINE Vec add_product(Vec sum, const float* entry, Vec row) { return sum + *entry * row; }
};

// Returns how many output rows fit in registers. Non-adjacent rows also need one address register each.
constexpr int choose_row_block(int width, bool adjacent) {
  return GRT_REGISTERS == 32 ? (width == 1 && adjacent ? 16 : 8) : width == 1 ? 8 : 4;
}

// Computes out[m] (+)= sum over k of matrix(m, k) * in[k], where in[k] and out[m] are rows of Width vectors. A block of
// Rows output rows stays in registers while the matrix entries are broadcast.
template <int Width, bool Add, class MatrixType, int Rows = choose_row_block(Width, MatrixType::kTransposed)>
GRT_INLINE void multiply_rows(MatrixType matrix, const float* in, int64_t in_stride, float* out, int64_t out_stride,
                              int64_t row_count, int64_t depth) {
  for (; row_count >= Rows; row_count -= Rows, out += Rows * out_stride, matrix.data = matrix.get_address(Rows, 0)) {
    Vec sums[Rows][Width];
    GRT_UNROLL
    for (int m = 0; m < Rows; ++m) GRT_UNROLL
    for (int j = 0; j < Width; ++j) sums[m][j] = Add ? load(out + m * out_stride + j * kLanes) : Vec{};
    for (int64_t k = 0; k < depth; ++k) {
      Vec row[Width];
      GRT_UNROLL
      for (int j = 0; j < Width; ++j) row[j] = load(in + k * in_stride + j * kLanes);
      GRT_UNROLL
      for (int m = 0; m < Rows; ++m) GRT_UNROLL
      for (int j = 0; j < Width; ++j) sums[m][j] = matrix.add_product(sums[m][j], matrix.get_address(m, k), row[j]);
    }
    GRT_UNROLL
    for (int m = 0; m < Rows; ++m) GRT_UNROLL
    for (int j = 0; j < Width; ++j) store(out + m * out_stride + j * kLanes, sums[m][j]);
  }
  if constexpr (Rows > 1)
    multiply_rows<Width, Add, MatrixType, Rows / 2>(matrix, in, in_stride, out, out_stride, row_count, depth);
}

// Multiplies a [row_count, depth] matrix by a tile of `depth` rows.
template <int Width, class MatrixType>
__attribute__((noinline)) void multiply_tile(MatrixType matrix, const Vec* tile, Vec* out, int64_t row_count,
                                             int64_t depth) {
  multiply_rows<Width, false>(matrix, as_floats(tile), Width * kLanes, as_floats(out), Width * kLanes, row_count,
                              depth);
}

// Computes sums[m] += sum over tokens t of tile[m][t] * token_rows[t], where sums[m] and token_rows[t] have
// vector_count vectors. This gives a weight gradient without a horizontal sum.
template <int Width>
__attribute__((noinline)) void add_outer_products(const Vec* tile, const Vec* token_rows, float* sums,
                                                  int64_t row_count, int64_t token_count, int64_t vector_count) {
  const Matrix<false> matrix{as_floats(tile), Width * kLanes};
  const int64_t stride = vector_count * kLanes;
  int64_t v = 0;
  for (; v + 2 <= vector_count; v += 2)
    multiply_rows<2, true>(matrix, as_floats(token_rows + v), stride, sums + v * kLanes, stride, row_count,
                           token_count);
  if (v < vector_count)
    multiply_rows<1, true>(matrix, as_floats(token_rows + v), stride, sums + v * kLanes, stride, row_count,
                           token_count);
}

// These copy between tensor rows, `stride` floats apart, and contiguous rows padded to whole vectors.
void gather_rows(Vec* dense, const float* source, int64_t stride, int64_t row_count, int64_t column_count) {
  for (int64_t r = 0; r < row_count; ++r)
    for (int64_t c = 0; c < column_count; c += kLanes) *dense++ = load(source + r * stride + c, column_count - c);
}

void scatter_rows(const Vec* dense, float* target, int64_t stride, int64_t row_count, int64_t column_count) {
  for (int64_t r = 0; r < row_count; ++r)
    for (int64_t c = 0; c < column_count; c += kLanes) store(target + r * stride + c, *dense++, column_count - c);
}

// `vectors` may be null if `count` is 0.
void clear(Vec* vectors, int64_t count) {
  if (count) memset(vectors, 0, count * sizeof(Vec));
}
