// SYCL's portability layer for the shared device code (see grt_gpu/algorithms.h).
#pragma once

#include <stdint.h>

#include <sycl/sycl.hpp>

#define GRT_FN inline __attribute__((always_inline))
#define GRT_GLOBAL
#define GRT_SHARED

namespace grt::gpu {

using Index = int64_t;
using Float4 = float __attribute__((ext_vector_type(4)));

GRT_FN Float4 splat(float value) { return value; }

struct ThreadContext {
  int index, block, block_count, lane, lane_count, sub_group;
  sycl::nd_item<1> item;
};

GRT_FN void barrier(ThreadContext context) { sycl::group_barrier(context.item.get_group()); }

GRT_FN float sub_group_sum(ThreadContext context, float value) {
  return sycl::reduce_over_group(context.item.get_sub_group(), value, sycl::plus<float>());
}

GRT_FN void atomic_add(float* target, float value) {
  using Atomic = sycl::atomic_ref<float, sycl::memory_order::relaxed, sycl::memory_scope::device,
                                  sycl::access::address_space::global_space>;
  Atomic(*target).fetch_add(value);
}

GRT_FN float from_bits(unsigned bits) { return sycl::bit_cast<float>(bits); }
GRT_FN unsigned to_bits(float value) { return sycl::bit_cast<unsigned>(value); }
GRT_FN float from_half(unsigned short bits) { return sycl::bit_cast<sycl::half>(bits); }
GRT_FN unsigned short to_half(float value) { return sycl::bit_cast<unsigned short>(sycl::half(value)); }

GRT_FN float precise_exp(float x) { return sycl::exp(x); }
GRT_FN float precise_sin(float x) { return sycl::sin(x); }
GRT_FN float precise_cos(float x) { return sycl::cos(x); }
GRT_FN float precise_sqrt(float x) { return sycl::sqrt(x); }
// SYCL does not specify the accuracy of its `native` functions.
GRT_FN float fast_exp(float x) { return sycl::exp(x); }
GRT_FN float fast_divide(float x, float y) { return x / y; }

}  // namespace grt::gpu
