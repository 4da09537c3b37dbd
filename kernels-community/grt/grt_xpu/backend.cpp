// The XPU backend: the shared kernels in SYCL, submitted to torch's current queue.
#include <torch/csrc/stable/tensor.h>

#include <memory>

#include "layer.h"
// algorithms.h depends on the portability layer.
#include "../grt_gpu/algorithms.h"

// Torch's shim_xpu.h declares these, but includes a header that the stable ABI forbids.
struct XPUGuardOpaque;
extern "C" {
AOTITorchError aoti_torch_create_xpu_guard(int32_t device_index, XPUGuardOpaque** guard);
AOTITorchError aoti_torch_delete_xpu_guard(XPUGuardOpaque* guard);
AOTITorchError aoti_torch_get_current_sycl_queue(void** queue);
}

// Every Intel GPU has sub-groups of 16, where a thread gets twice the registers that it does at 32.
#ifndef GRT_SUB_GROUP_SIZE
#define GRT_SUB_GROUP_SIZE 16
#endif

namespace grt::gpu {
namespace {

// The sub-group size is a template parameter so that builds of both sizes can share a process: SYCL identifies kernels
// by name.
template <class Kernel, int kLaneCount, class Sizes, class... Pointers>
void submit_kernel(sycl::queue& queue, int block_count, Sizes sizes, Pointers... pointers) {
  static_assert(Kernel::shared_vector_count * sizeof(Float4) <= 32 << 10,
                "SYCL guarantees only 32 KB of local memory per work-group");
  queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<Float4> shared(sycl::range<1>(Kernel::shared_vector_count), handler);
    const sycl::nd_range<1> range(size_t(block_count) * kBlockSize, kBlockSize);
    handler.parallel_for(range, [=](sycl::nd_item<1> item) [[sycl::reqd_sub_group_size(kLaneCount)]] {
      const sycl::sub_group sub_group = item.get_sub_group();
      const ThreadContext context{int(item.get_local_id(0)),
                                  int(item.get_group(0)),
                                  int(item.get_group_range(0)),
                                  int(sub_group.get_local_linear_id()),
                                  kLaneCount,
                                  int(sub_group.get_group_linear_id()),
                                  item};
      Kernel::run(context, &shared[0], sizes, pointers...);
    });
  });
}

template <class Kernel, class Sizes, class... Tensors>
void launch(int block_count, Sizes sizes, const torch::stable::Tensor& first, const Tensors&... others) {
  XPUGuardOpaque* handle = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_create_xpu_guard(first.get_device_index(), &handle));
  const std::unique_ptr<XPUGuardOpaque, AOTITorchError (*)(XPUGuardOpaque*)> guard(handle, aoti_torch_delete_xpu_guard);
  void* queue = nullptr;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_sycl_queue(&queue));
  submit_kernel<Kernel, GRT_SUB_GROUP_SIZE>(*static_cast<sycl::queue*>(queue), block_count, sizes, first.data_ptr(),
                                            others.data_ptr()...);
}

}  // namespace
}  // namespace grt::gpu

#define GRT_LAUNCH(Kernel, ...) gpu::launch<gpu::Kernel>(__VA_ARGS__)
#include "../grt_gpu/backend.h"
