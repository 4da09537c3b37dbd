// CUDA's portability layer for the shared device code (see grt_gpu/algorithms.h). It also serves ROCm.
#pragma once

#ifdef USE_ROCM
#include <hip/hip_fp16.h>
#include <hip/hip_runtime.h>
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif
#include <stdint.h>

#define GRT_FN __device__ __forceinline__
#define GRT_GLOBAL
#define GRT_SHARED

namespace grt::gpu {

using Index = int64_t;

struct alignas(16) Float4 {
  float x, y, z, w;

  // Every index is a constant once loops are unrolled.
  GRT_FN float& operator[](int i) { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
  GRT_FN float operator[](int i) const { return i == 0 ? x : i == 1 ? y : i == 2 ? z : w; }
};

GRT_FN Float4 splat(float value) { return {value, value, value, value}; }
GRT_FN Float4 operator+(Float4 a, Float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
GRT_FN Float4 operator-(Float4 a, Float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
GRT_FN Float4 operator*(Float4 a, Float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
GRT_FN Float4 operator*(Float4 a, float b) { return a * splat(b); }

struct ThreadContext {
  int index, block, block_count, lane, lane_count, sub_group;
};

GRT_FN void barrier(ThreadContext) { __syncthreads(); }

GRT_FN float sub_group_sum(ThreadContext context, float value) {
  for (int distance = context.lane_count / 2; distance > 0; distance /= 2) {
#ifdef USE_ROCM
    value += __shfl_xor(value, distance);
#else
    value += __shfl_xor_sync(0xffffffffu, value, distance);
#endif
  }
  return value;
}

GRT_FN void atomic_add(float* target, float value) { atomicAdd(target, value); }

GRT_FN float from_bits(unsigned bits) { return __uint_as_float(bits); }
GRT_FN unsigned to_bits(float value) { return __float_as_uint(value); }
GRT_FN float from_half(unsigned short bits) { return __half2float(__ushort_as_half(bits)); }
GRT_FN unsigned short to_half(float value) { return __half_as_ushort(__float2half(value)); }

GRT_FN float precise_exp(float x) { return expf(x); }
GRT_FN float precise_sin(float x) { return sinf(x); }
GRT_FN float precise_cos(float x) { return cosf(x); }
GRT_FN float precise_sqrt(float x) { return sqrtf(x); }
GRT_FN float fast_exp(float x) { return __expf(x); }
GRT_FN float fast_divide(float x, float y) { return __fdividef(x, y); }

}  // namespace grt::gpu
