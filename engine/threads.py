"""The thread pool that all encoders of a process share. Threads start on demand, and again after a fork."""

import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from ctypes import addressof, c_int64
from pathlib import Path
from queue import SimpleQueue

from .native import load_library

# More workers than this do not speed up one small batch.
_MAX_QUEUE_WORKERS = 3
# A worker polls an empty task queue this many times, about 0.2 ms, before it sleeps.
_MAX_IDLE_POLLS = 8000


def count_usable_cores() -> int:
    """Count the cores that this process may use, within its container's CPU quota and OMP_NUM_THREADS."""
    limits = [os.process_cpu_count() or 1]
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    with contextlib.suppress(KeyError, ValueError):
        limits.append(int(os.environ["OMP_NUM_THREADS"]))
    return max(1, min(limits))


class _ThreadPool:
    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._thread_count = 0
        self._thread_lock = threading.Lock()
        self._task_queue = (c_int64 * 4)()  # a TaskQueue of grt_engine/task_queue.h
        self._task_queue_lock = threading.Lock()
        self._active_workers: list[None] = []  # used as a counter, because list methods are atomic

    def _run_jobs(self) -> None:
        while True:
            self._jobs.get()()

    def submit_job(self, job: Callable[[], object], copy_count: int, min_thread_count: int) -> None:
        """Enqueue `copy_count` calls of `job`, which must not raise, and grow the pool to `min_thread_count`."""
        with self._thread_lock:
            while self._thread_count < min_thread_count:
                threading.Thread(target=self._run_jobs, name="grt-engine", daemon=True).start()
                self._thread_count += 1
        for _ in range(copy_count):
            self._jobs.put(job)

    def _run_worker(self) -> None:
        load_library().grt_run_worker(self._task_queue, _MAX_IDLE_POLLS)
        self._active_workers.pop()

    def run_with_task_queue(self, function: Callable[[int | None], None], thread_count: int) -> None:
        """Call `function` with the address of the task queue, or with None if it is in use or `thread_count` is 1."""
        if thread_count == 1 or not self._task_queue_lock.acquire(blocking=False):
            return function(None)
        try:
            if (missing_count := min(thread_count - 1, _MAX_QUEUE_WORKERS) - len(self._active_workers)) > 0:
                self._active_workers += [None] * missing_count
                self.submit_job(self._run_worker, missing_count, len(self._active_workers))
            function(addressof(self._task_queue))
        finally:
            self._task_queue_lock.release()


_pool = _ThreadPool()
run_with_task_queue = _pool.run_with_task_queue
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset_state)


def parallel_for[T](function: Callable[[T], None], items: Iterable[T], thread_count: int) -> None:
    """Call `function` on each item, on this thread and pool threads. It never waits for a thread that took no item."""
    pending = deque(items)
    item_count = len(pending)
    errors: SimpleQueue[BaseException | None] = SimpleQueue()

    def process_items() -> None:
        while True:
            try:
                item = pending.popleft()
            except IndexError:
                return
            try:
                function(item)
                errors.put(None)
            except BaseException as error:
                pending.clear()
                errors.put(error)

    try:
        worker_count = min(thread_count, item_count) - 1
        _pool.submit_job(process_items, worker_count, worker_count)
        process_items()
        for _ in range(item_count):
            if error := errors.get():
                raise error
    finally:
        pending.clear()
