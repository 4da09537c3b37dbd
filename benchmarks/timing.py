"""Helpers for the speed benchmarks."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from unittest.mock import patch

from grt.files.tables import open_table

PEER = "sentence-transformers/all-MiniLM-L6-v2"
Work = Callable[[], object]


def measure_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_best_seconds(works: Mapping[str, Work], rounds: int = 3) -> dict[str, float]:
    """Return each function's best time. Rounds are interleaved, so that noise affects all functions alike."""
    times = [{name: measure_seconds(work) for name, work in works.items()} for _ in range(rounds)]
    return {name: min(round_[name] for round_ in times) for name in works}


def with_kernels[T: Callable[..., object]](mode: str, work: T) -> T:
    """Wrap `work` so that it runs with GRT_KERNELS set to `mode`."""
    return patch.dict(os.environ, GRT_KERNELS=mode)(work)


def sample_column(path: Path, name: str, count: int) -> list[str]:
    """Return up to `count` evenly spaced cells of the column `name`."""
    cells = [cell for _, (cell,) in open_table(path, [name]).iter_rows(name)]
    return cells[:: max(1, len(cells) // count)][:count]
