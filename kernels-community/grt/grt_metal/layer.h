// Metal's portability layer for the shared device code (see grt_gpu/algorithms.h).
#include <metal_stdlib>

#define GRT_FN inline __attribute__((always_inline))
#define GRT_GLOBAL device
#define GRT_SHARED threadgroup

namespace grt {
namespace gpu {

typedef long Index;
typedef metal::float4 Float4;

GRT_FN Float4 splat(float value) {
  const Float4 result = {value, value, value, value};
  return result;
}

struct ThreadContext {
  int index, block, block_count, lane, lane_count, sub_group;
};

GRT_FN void barrier(ThreadContext) { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }

GRT_FN float sub_group_sum(ThreadContext, float value) { return metal::simd_sum(value); }

GRT_FN void atomic_add(device float* target, float value) {
  metal::atomic_fetch_add_explicit((device metal::atomic<float>*)target, value, metal::memory_order_relaxed);
}

GRT_FN float from_bits(unsigned bits) { return as_type<float>(bits); }
GRT_FN unsigned to_bits(float value) { return as_type<unsigned>(value); }
GRT_FN float from_half(unsigned short bits) { return (float)as_type<half>(bits); }
GRT_FN unsigned short to_half(float value) { return as_type<unsigned short>((half)value); }

GRT_FN float precise_exp(float x) { return metal::precise::exp(x); }
GRT_FN float precise_sin(float x) { return metal::precise::sin(x); }
GRT_FN float precise_cos(float x) { return metal::precise::cos(x); }
GRT_FN float precise_sqrt(float x) { return metal::precise::sqrt(x); }
GRT_FN float fast_exp(float x) { return metal::fast::exp(x); }
GRT_FN float fast_divide(float x, float y) { return metal::fast::divide(x, y); }

}  // namespace gpu
}  // namespace grt
