// Parallelizes the steps of one small batch. A step takes microseconds, less than waking a thread, so workers spin. The
// caller owns the threads.
#pragma once

#include <stdint.h>

namespace grt::engine {

// It is zero-initialized, and has one submitting thread at a time.
struct TaskQueue {
  uint64_t unclaimed;  // the range of unclaimed task indices: its begin in the low half, and its end in the high half
  void (*task)(const void* context, int64_t index);
  const void* context;
  int64_t finished_count;
};

// Runs task(context, 0) to task(context, count - 1) on this thread and any workers, and waits for all of them.
void parallel_for(TaskQueue& queue, int64_t count, void (*task)(const void*, int64_t), const void* context);

// Runs tasks as a worker. Returns when `*stop` is set, or when the queue has been empty for max_idle_polls polls.
void run_worker(TaskQueue& queue, int64_t max_idle_polls, const bool* stop);

}  // namespace grt::engine
