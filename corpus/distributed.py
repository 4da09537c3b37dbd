"""The group of processes that `torchrun` or `accelerate launch` started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple

from .encoders import has_accelerator

# Processes only wait at barriers, and after a resume one can have far more work than the others.
_PROCESS_GROUP_TIMEOUT = timedelta(days=7)


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1

    def wait_for_all(self) -> None:
        if self.size > 1:
            from torch import distributed

            distributed.barrier()


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def init_process_group() -> Iterator[ProcessGroup]:
    if get_world_size() == 1:
        yield ProcessGroup()
        return
    from torch import distributed

    owns_process_group = not distributed.is_initialized()
    if owns_process_group:
        distributed.init_process_group("gloo", timeout=_PROCESS_GROUP_TIMEOUT)
    yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    if owns_process_group:
        distributed.destroy_process_group()


def get_local_device() -> str | None:
    """Return this process's accelerator under a launcher, or None to select the default device."""
    if "LOCAL_RANK" not in os.environ or not has_accelerator():
        return None
    import torch

    index = int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count()
    return f"{torch.accelerator.current_accelerator()}:{index}"
