#include "task_queue.h"

#ifdef _WIN32
extern "C" __declspec(dllimport) int SwitchToThread();
#else
#include <sched.h>
#endif

namespace grt::engine {
namespace {

// Waits between two polls. Yielding lets another thread have an oversubscribed core, but it is a system call, so only
// every yield_interval-th poll does it.
void back_off(int64_t poll_count, int64_t yield_interval) {
  if ((poll_count + 1) % yield_interval) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    return;
  }
#ifdef _WIN32
  SwitchToThread();
#else
  sched_yield();
#endif
}

// The submitter takes tasks from the front and workers from the back, so that each finds the same weights in its cache
// on the next call.
bool run_next_task(TaskQueue& queue, bool from_front) {
  uint64_t expected = __atomic_load_n(&queue.unclaimed, __ATOMIC_RELAXED), desired;
  do {
    if (uint32_t(expected) == expected >> 32) return false;
    desired = from_front ? expected + 1 : expected - (uint64_t{1} << 32);
  } while (
      !__atomic_compare_exchange_n(&queue.unclaimed, &expected, desired, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED));
  queue.task(queue.context, from_front ? uint32_t(expected) : desired >> 32);
  __atomic_add_fetch(&queue.finished_count, 1, __ATOMIC_RELEASE);
  return true;
}

}  // namespace

void parallel_for(TaskQueue& queue, int64_t count, void (*task)(const void*, int64_t), const void* context) {
  queue.task = task;
  queue.context = context;
  queue.finished_count = 0;
  __atomic_store_n(&queue.unclaimed, uint64_t(count) << 32, __ATOMIC_RELEASE);
  while (run_next_task(queue, true)) continue;
  // On a busy machine a yield costs a time slice, so the submitter first spins for longer than a task takes.
  for (int64_t poll_count = 0; __atomic_load_n(&queue.finished_count, __ATOMIC_ACQUIRE) < count; ++poll_count)
    back_off(poll_count, 4096);
}

void run_worker(TaskQueue& queue, int64_t max_idle_polls, const bool* stop) {
  for (int64_t idle_polls = 0; idle_polls < max_idle_polls && !__atomic_load_n(stop, __ATOMIC_RELAXED); ++idle_polls) {
    if (run_next_task(queue, false)) {
      idle_polls = 0;
    } else {
      back_off(idle_polls, 256);
    }
  }
}

}  // namespace grt::engine
