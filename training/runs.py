"""A training run's directories. It works in `OUTPUT.partial`, and creates `OUTPUT` only when it is complete."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from tqdm import tqdm
from transformers.utils import logging

from ..checkpoints.model_output import check_model_output
from ..files.atomic import atomic_directory
from ..files.outputs import Inputs, StrPath
from ..files.parameters import format_parameter
from ..files.work_directory import WorkDirectory

_FORMAT_VERSION = 1
# Any other entry of a work directory belongs to the user, and is never deleted.
_SUBDIRECTORIES = ("corpus", "start", "distill", "finetune", "nli", "sts", "pretrain")
_PROCESS_GROUP_TIMEOUT = timedelta(days=7)  # other processes wait while the main one prepares a corpus


@contextmanager
def _disable_library_progress_bars() -> Iterator[None]:
    """Disable transformers' progress bars, one of which would appear for each saved checkpoint."""
    was_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            logging.enable_progress_bar()


class TrainingRun(WorkDirectory):
    """Create it before loading anything: it rejects an output that exists or would overwrite one of `inputs`.

    Then train inside `with run.open_run(identity)`, and write only to the `_SUBDIRECTORIES` of `run.directory`.
    """

    record_name = "run.json"

    def __init__(self, output: StrPath, overwrite: bool = False, inputs: Inputs = ()) -> None:
        inputs = list(inputs)
        check_model_output(output, overwrite, inputs)
        super().__init__(Path(output).resolve(), overwrite, inputs)
        self.processes = PartialState(cpu=not torch.accelerator.is_available(), timeout=_PROCESS_GROUP_TIMEOUT)
        self.is_main = self.processes.is_main_process
        self.device = self.processes.device
        self.hide_bars = not (self.is_main and sys.stderr.isatty())

    def log(self, message: str) -> None:
        if self.is_main:
            tqdm.write(message, file=sys.stderr)

    @contextmanager
    def open_run(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Lock the work directory. Its contents are resumed only if they were created with the same `identity`.

        The directory is removed on exit, unless the run is interrupted after saving a checkpoint.
        """
        with (
            _disable_library_progress_bars(),
            self.acquire({"format": _FORMAT_VERSION, **identity}) if self.is_main else nullcontext(),
        ):
            self.processes.wait_for_everyone()
            yield
            self.processes.wait_for_everyone()

    def is_part(self, entry: Path) -> bool:
        return entry.name in _SUBDIRECTORIES and self.record_path.exists()

    def has_progress(self) -> bool:
        return any(self.directory.glob("*/checkpoint-*"))

    def get_unfinished_identity(self) -> dict[str, Any]:
        """Return the identity of an interrupted run that is to be resumed, or an empty dict if there is none."""
        return self._read_record() if self.has_progress() and not self.overwrite else {}

    def get_conflict_error(self, recorded: dict[str, Any], changed: list[str]) -> Exception:
        cause = "from another release of grt" if "format" in changed else f"with other {', '.join(changed)}"
        return FileExistsError(
            f"{self.directory} contains an unfinished run {cause}: resume it with its original data, models and "
            f"settings, or pass {format_parameter('overwrite', True)} to discard it"
        )

    def publish(self, model: Any, card: str, tokenizer: Any = None) -> None:
        """Write the output: a `SentenceTransformer`, or a transformers model and its tokenizer."""
        if self.is_main:
            # A causal model has no modules.json, so remove the one left by an encoder that it replaces.
            with atomic_directory(self.output, self.overwrite, discard=["modules.json"]) as temporary_path:
                if tokenizer is None:
                    model.save(temporary_path, create_model_card=False)
                else:
                    model.save_pretrained(temporary_path)
                    tokenizer.save_pretrained(temporary_path)
                (temporary_path / "README.md").write_text(card, encoding="utf-8")
            self.log(f"Saved {self.output}")
