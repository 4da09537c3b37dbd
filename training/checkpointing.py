"""Checkpoint discovery for every training loop. A checkpoint is named `checkpoint-STEP`, with an optional suffix."""

import re
from collections.abc import Callable
from pathlib import Path

MAX_CHECKPOINTS = 2  # the older one is the fallback if the newer one is incomplete


def list_checkpoints(directory: Path, suffix: str = "") -> list[Path]:
    """Return the checkpoints in `directory`, newest first."""
    pattern = re.compile(rf"checkpoint-(\d+){re.escape(suffix)}")
    steps = {path: int(match[1]) for path in directory.glob("checkpoint-*") if (match := pattern.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def load_latest_checkpoint[State](
    directory: Path, load_state: Callable[[Path], State], suffix: str = ""
) -> tuple[Path, State] | None:
    """Return the path and state of the newest checkpoint that `load_state` can read, or None if there is none."""
    for path in list_checkpoints(directory, suffix):
        try:
            return path, load_state(path)
        except MemoryError:
            raise
        except Exception:  # torch.load reports a truncated file with many exception types
            continue
    return None
