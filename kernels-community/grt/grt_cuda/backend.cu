// The CUDA and ROCm backend: the shared kernels, launched on torch's current stream.
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include "layer.cuh"
// algorithms.h depends on the portability layer.
#include "../grt_gpu/algorithms.h"

// Torch declares this only under USE_CUDA.
extern "C" AOTITorchError aoti_torch_get_current_cuda_stream(int32_t device_index, void** stream);

namespace grt::gpu {
namespace {

#ifdef USE_ROCM
using Stream = hipStream_t;
const char* get_launch_error() {
  const hipError_t error = hipGetLastError();
  return error == hipSuccess ? nullptr : hipGetErrorString(error);
}
#else
using Stream = cudaStream_t;
const char* get_launch_error() {
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
#endif

// The minimum resident blocks per multiprocessor. Without it, nvcc spills registers to raise occupancy.
template <class Kernel>
constexpr int kResidentBlocks = int{Kernel::shared_vector_count} > kCascadeTileVectors ? 2 : 4;

template <class Kernel, class Sizes, class... Pointers>
__global__ void __launch_bounds__(kBlockSize, kResidentBlocks<Kernel>) entry(Sizes sizes, Pointers... pointers) {
  static_assert(Kernel::shared_vector_count * sizeof(Float4) <= 48 << 10,
                "CUDA limits static shared memory to 48 KB per block");
  __shared__ Float4 shared[Kernel::shared_vector_count];
  const int index = threadIdx.x;
  const int lane_count = warpSize;
  const ThreadContext context{index,      int(blockIdx.x),   int(gridDim.x), index % lane_count,
                              lane_count, index / lane_count};
  Kernel::run(context, shared, sizes, pointers...);
}

template <class Kernel, class Sizes, class... Tensors>
void launch(int block_count, Sizes sizes, const torch::stable::Tensor& first, const Tensors&... others) {
  const torch::stable::accelerator::DeviceGuard guard(first.get_device_index());
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(first.get_device_index(), &stream));
  entry<Kernel>
      <<<block_count, kBlockSize, 0, static_cast<Stream>(stream)>>>(sizes, first.data_ptr(), others.data_ptr()...);
  const char* error = get_launch_error();
  STD_TORCH_CHECK(!error, "GRT kernel launch failed: ", error);
}

}  // namespace
}  // namespace grt::gpu

#define GRT_LAUNCH(Kernel, ...) gpu::launch<gpu::Kernel>(__VA_ARGS__)
#include "../grt_gpu/backend.h"
