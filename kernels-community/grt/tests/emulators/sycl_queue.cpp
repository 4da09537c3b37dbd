// The three torch functions that the XPU backend calls, implemented for SYCL's CPU device.
#include <stdint.h>

#include <sycl/sycl.hpp>

namespace {

sycl::queue& get_cpu_queue() {
  static auto* queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
  return *queue;
}

}  // namespace

extern "C" {

int32_t aoti_torch_create_xpu_guard(int32_t, void** guard) {
  *guard = &get_cpu_queue();
  return 0;
}

// CPU tensors are not ordered with the queue, so synchronize after each launch.
int32_t aoti_torch_delete_xpu_guard(void*) {
  get_cpu_queue().wait_and_throw();
  return 0;
}

int32_t aoti_torch_get_current_sycl_queue(void** queue) {
  *queue = &get_cpu_queue();
  return 0;
}
}
