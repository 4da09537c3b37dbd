// An emulation of torch's MPS interface on the CPU. Each thread of a block is a fiber that runs until it has to wait,
// so a missing barrier gives a wrong result every time. Blocks alternate the fibers' order, to expose races in both
// directions.
#include <torch/csrc/inductor/aoti_torch/c/shim_mps.h>
#include <ucontext.h>

#include <cstring>
#include <mutex>

namespace {

constexpr unsigned kLaneCount = 32, kMaxThreads = 256, kMaxBuffers = 31, kStackBytes = 64 << 10;

// Compiled by metal.py. `builtins` is in the order of its _BUILTINS.
using Shader = void (*)(void (*barrier)(), float (*simd_sum)(float), void** buffers, const unsigned* builtins);

struct Function {
  Shader shader;
  void* buffers[kMaxBuffers];
  int64_t integers[kMaxBuffers];
};

enum class State { kReady, kAtBarrier, kAtSum, kDone };

struct Fiber {
  ucontext_t context;
  State state;
  float value;
  unsigned builtins[6];
  char stack[kStackBytes];
};

std::mutex queue_mutex;
ucontext_t scheduler;
Fiber fibers[kMaxThreads];
Fiber* current_fiber;
Function* encoding_function;

void yield_with_state(State state) {
  current_fiber->state = state;
  swapcontext(&current_fiber->context, &scheduler);
}

void barrier() { yield_with_state(State::kAtBarrier); }

float simd_sum(float value) {
  current_fiber->value = value;
  yield_with_state(State::kAtSum);
  return current_fiber->value;
}

void run_thread() {
  encoding_function->shader(barrier, simd_sum, encoding_function->buffers, current_fiber->builtins);
  yield_with_state(State::kDone);
}

bool all_have_state(State state, Fiber* first, unsigned count) {
  for (unsigned i = 0; i < count; ++i)
    if (first[i].state != state) return false;
  return true;
}

bool resume_if_all_arrived(State state, Fiber* first, unsigned count) {
  if (!all_have_state(state, first, count)) return false;
  float sum = 0;
  for (unsigned i = 0; i < count; ++i) sum += first[i].value;
  for (unsigned i = 0; i < count; ++i) first[i].value = sum, first[i].state = State::kReady;
  return true;
}

// Return false if the threads wait at different barriers, which would deadlock a GPU.
bool run_block(unsigned block, unsigned block_count, unsigned thread_count, bool is_reversed) {
  for (unsigned i = 0; i < thread_count; ++i) {
    Fiber& fiber = fibers[i];
    const unsigned builtins[] = {i, block, block_count, i % kLaneCount, kLaneCount, i / kLaneCount};
    std::memcpy(fiber.builtins, builtins, sizeof builtins);
    fiber.state = State::kReady;
    getcontext(&fiber.context);
    fiber.context.uc_stack = {fiber.stack, 0, kStackBytes};
    makecontext(&fiber.context, run_thread, 0);
  }
  for (bool any_resumed = true; any_resumed;) {
    for (unsigned i = 0; i < thread_count; ++i) {
      current_fiber = &fibers[is_reversed ? thread_count - 1 - i : i];
      if (current_fiber->state == State::kReady) swapcontext(&scheduler, &current_fiber->context);
    }
    any_resumed = resume_if_all_arrived(State::kAtBarrier, fibers, thread_count);
    for (unsigned i = 0; i < thread_count; i += kLaneCount)
      any_resumed |= resume_if_all_arrived(State::kAtSum, fibers + i, kLaneCount);
  }
  return all_have_state(State::kDone, fibers, thread_count);
}

Function& get_function(AOTIMetalKernelFunctionHandle handle) { return *reinterpret_cast<Function*>(handle); }

}  // namespace

extern "C" {

// Set by metal.py. The result is an output parameter, because the return value of a ctypes callback that raises an
// exception is undefined.
__attribute__((visibility("default"))) void (*compile_shader)(const char* source, Shader* shader);

AOTITorchError aoti_torch_mps_create_shader_library(const char* source, AOTIMetalShaderLibraryHandle* library) {
  Shader shader = nullptr;
  compile_shader(source, &shader);
  if (!shader) return 1;
  *library = reinterpret_cast<AOTIMetalShaderLibraryHandle>(new Function{shader});
  return 0;
}

AOTITorchError aoti_torch_mps_get_kernel_function(AOTIMetalShaderLibraryHandle library, const char* name,
                                                  AOTIMetalKernelFunctionHandle* function) {
  *function = reinterpret_cast<AOTIMetalKernelFunctionHandle>(library);
  return std::strcmp(name, "entry") != 0;
}

AOTITorchError aoti_torch_mps_run_command_block(AOTIMetalKernelFunctionHandle function,
                                                aoti_torch_mps_command_block_callback_t callback, void* data) {
  const std::lock_guard<std::mutex> lock(queue_mutex);
  callback(function, data);
  encoding_function = nullptr;
  return 0;
}

AOTITorchError aoti_torch_mps_start_encoding(AOTIMetalKernelFunctionHandle function) {
  encoding_function = &get_function(function);
  std::memset(encoding_function->buffers, 0, sizeof encoding_function->buffers);
  return 0;
}

AOTITorchError aoti_torch_mps_set_arg_int(AOTIMetalKernelFunctionHandle function, unsigned slot, int64_t value) {
  if (encoding_function != &get_function(function) || slot >= kMaxBuffers) return 1;
  encoding_function->buffers[slot] = &(encoding_function->integers[slot] = value);
  return 0;
}

AOTITorchError aoti_torch_mps_set_arg_tensor(AOTIMetalKernelFunctionHandle function, unsigned slot,
                                             AtenTensorHandle tensor) {
  return encoding_function != &get_function(function) || slot >= kMaxBuffers ||
         aoti_torch_get_data_ptr(tensor, &encoding_function->buffers[slot]);
}

AOTITorchError aoti_torch_mps_dispatch_single_with_group_size(AOTIMetalKernelFunctionHandle function, uint64_t length,
                                                              uint64_t thread_count) {
  static bool is_reversed = false;
  if (encoding_function != &get_function(function) || thread_count > kMaxThreads || thread_count % kLaneCount ||
      length % thread_count)
    return 1;
  for (unsigned block = 0; block < length / thread_count; ++block)
    if (!run_block(block, length / thread_count, thread_count, is_reversed = !is_reversed)) return 1;
  return 0;
}
}
