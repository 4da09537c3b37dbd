// Helpers for the two files that implement the CPU backend with torch: backend.cpp and encoder_backend.cpp.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <atomic>

#include "jobs.h"
#include "torch_binding.h"

namespace grt::backend {

// Returns the algorithms of the selected instruction set.
const cpu::Algorithms& get_algorithms();

// Returns how many of the encoder's variants the selected instruction set allows.
int64_t count_allowed_variants();

template <class T = float>
T* get_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.data_ptr());
}

inline int64_t get_thread_count() { return torch::stable::get_num_threads(); }

// Runs task(0) to task(count - 1) with dynamic scheduling, which balances unequal tasks and cores. Tasks start in
// order. Results do not depend on the schedule.
template <class Task>
void run_tasks(int64_t count, const Task& task) {
  if (count == 1) return task(0);
  std::atomic<int64_t> next{0};
  torch::stable::parallel_for(0, std::min(count, get_thread_count()), 1, [&](int64_t, int64_t) {
    for (int64_t i = next++; i < count; i = next++) task(i);
  });
}

}  // namespace grt::backend
