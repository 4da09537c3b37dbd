// The Metal backend. Torch compiles each shader once, caches its pipeline, and encodes it on the current MPS stream.
// That requires only torch's C interface: no Objective-C, and no Metal toolchain at build time.
#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>
#include <torch/csrc/stable/tensor.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "../grt_gpu/layout.h"

extern "C" const char grt_metal_source[] asm("grt_metal_source") __attribute__((visibility("hidden")));

namespace grt::gpu {
namespace {

struct Launch {
  int block_count;
  std::vector<int> sizes;
  std::vector<AtenTensorHandle> tensors;
};

// Generate the shader's entry point. It takes one buffer per size, and then the tensors.
std::string generate_entry_point(const std::string& kernel, const Launch& launch) {
  std::string buffers, sizes, tensors;
  for (size_t i = 0; i < launch.sizes.size() + launch.tensors.size(); ++i) {
    const bool is_size = i < launch.sizes.size();
    const std::string slot = std::to_string(i);
    const std::string name = "argument" + slot;
    buffers += (is_size ? "constant long& " : "device void* ") + name + " [[buffer(" + slot + ")]],\n";
    if (is_size)
      sizes += "int(" + name + "), ";
    else
      tensors += ", " + name;
  }
  return "typedef grt::gpu::" + kernel + " Kernel;\n" + R"(
[[max_total_threads_per_threadgroup(grt::gpu::kBlockSize)]] kernel void entry()" +
         buffers + R"(
    uint index [[thread_index_in_threadgroup]], uint block [[threadgroup_position_in_grid]],
    uint block_count [[threadgroups_per_grid]], uint lane [[thread_index_in_simdgroup]],
    uint lane_count [[threads_per_simdgroup]], uint sub_group [[simdgroup_index_in_threadgroup]]) {
  static_assert(Kernel::shared_vector_count * sizeof(grt::gpu::Float4) <= 32768, "Apple GPUs have 32 KB of threadgroup memory");
  threadgroup grt::gpu::Float4 shared[Kernel::shared_vector_count];
  const grt::gpu::ThreadContext context = {int(index), int(block), int(block_count), int(lane), int(lane_count), int(sub_group)};
  Kernel::run(context, shared, {)" +
         sizes + "}" + tensors + ");\n}\n";
}

AOTIMetalKernelFunctionHandle get_function(const std::string& kernel, const Launch& launch) {
  static std::mutex mutex;
  static std::map<std::string, AOTIMetalKernelFunctionHandle> functions;
  const std::lock_guard<std::mutex> lock(mutex);
  AOTIMetalKernelFunctionHandle& function = functions[kernel];
  if (!function) {
    AOTIMetalShaderLibraryHandle library = nullptr;  // owns the function, so it is never freed
    const std::string source = grt_metal_source + generate_entry_point(kernel, launch);
    TORCH_ERROR_CODE_CHECK(aoti_torch_mps_create_shader_library(source.c_str(), &library));
    TORCH_ERROR_CODE_CHECK(aoti_torch_mps_get_kernel_function(library, "entry", &function));
  }
  return function;
}

// Torch calls this on the stream's queue, and turns an exception into an error code.
void encode_launch(AOTIMetalKernelFunctionHandle function, void* data) {
  const Launch& launch = *static_cast<const Launch*>(data);
  unsigned slot = 0;
  TORCH_ERROR_CODE_CHECK(aoti_torch_mps_start_encoding(function));
  for (const int size : launch.sizes) TORCH_ERROR_CODE_CHECK(aoti_torch_mps_set_arg_int(function, slot++, size));
  for (const auto tensor : launch.tensors)
    TORCH_ERROR_CODE_CHECK(aoti_torch_mps_set_arg_tensor(function, slot++, tensor));
  const uint64_t threads = uint64_t(launch.block_count) * kBlockSize;
  TORCH_ERROR_CODE_CHECK(aoti_torch_mps_dispatch_single_with_group_size(function, threads, kBlockSize));
}

template <class Sizes, class... Tensors>
void launch(const char* kernel, int block_count, Sizes sizes, const Tensors&... tensors) {
  static_assert(sizeof(Sizes) / sizeof(int) + sizeof...(Tensors) <= 31, "a Metal function has at most 31 buffers");
  Launch job{block_count, std::vector<int>(sizeof(Sizes) / sizeof(int)), {tensors.get()...}};
  std::memcpy(job.sizes.data(), &sizes, sizeof(Sizes));
  TORCH_ERROR_CODE_CHECK(aoti_torch_mps_run_command_block(get_function(kernel, job), encode_launch, &job));
}

}  // namespace
}  // namespace grt::gpu

#define GRT_LAUNCH(Kernel, ...) gpu::launch(#Kernel, __VA_ARGS__)
#include "../grt_gpu/backend.h"
