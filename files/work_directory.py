"""The work directory `OUTPUT.partial`, from which an interrupted computation resumes."""

import json
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from .atomic import write_json
from .errors import TEMPORARY_PREFIX, translate_write_errors
from .lock import lock_directory
from .outputs import Inputs, protect_inputs


class WorkDirectory(ABC):
    """Contains a JSON record that identifies the computation, a lock file, and the parts that a subclass writes.

    Work resumes only if the record matches. No other file is ever deleted from the directory.
    """

    record_name: str

    def __init__(self, output: Path, overwrite: bool, inputs: Inputs = ()) -> None:
        self.output = output
        self.overwrite = overwrite
        self.directory = output.with_name(f"{output.name}.partial")
        self.record_path = self.directory / self.record_name
        protect_inputs(self.directory, inputs)

    @abstractmethod
    def is_part(self, entry: Path) -> bool:
        """Return whether the computation writes the directory entry `entry`."""

    @abstractmethod
    def has_progress(self) -> bool:
        """Return whether the directory contains results from which to resume."""

    @abstractmethod
    def get_conflict_error(self, recorded: dict[str, Any], changed: list[str]) -> Exception | None:
        """Return the error for a stored record that differs in the keys `changed`, or None to restart the work."""

    @contextmanager
    def acquire(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Lock the directory, and start or resume the work. Delete it on exit, unless a failure left progress."""
        self._check_entries()
        with translate_write_errors(self.directory), ExitStack() as lock:
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)  # the output can be private
            lock.enter_context(lock_directory(self.directory))
            self._start_or_resume(json.loads(json.dumps(identity)))
            is_finished = False
            try:
                with translate_write_errors(self.directory):  # measures the free space before the cleanup changes it
                    yield
                is_finished = True
            finally:
                if is_finished or not self.has_progress():
                    self._remove_parts()
                    self.record_path.unlink(missing_ok=True)
                    lock.close()  # Windows cannot delete an open file
                    (self.directory / "lock").unlink(missing_ok=True)
                    with suppress(OSError):
                        self.directory.rmdir()

    def _check_entries(self) -> None:
        hint = "Move it, or use a different output path"
        if self.directory.is_file():
            raise FileExistsError(f"the work directory {self.directory} exists as a file. {hint}")
        for entry in self.directory.glob("[!.]*"):
            if entry.name not in (self.record_name, "lock") and not self.is_part(entry):
                raise FileExistsError(f"unexpected file {entry} in work directory {self.directory}. {hint}")

    def _start_or_resume(self, identity: dict[str, Any]) -> None:
        recorded = self._read_record()
        if recorded == identity:
            return
        if recorded and self.has_progress() and not self.overwrite:
            changed = sorted(key for key in identity | recorded if identity.get(key) != recorded.get(key))
            if error := self.get_conflict_error(recorded, changed):
                raise error
        self._remove_parts()  # first, so that a killed process never leaves old parts with the new record
        write_json(self.record_path, identity, overwrite=True)

    def _read_record(self) -> dict[str, Any]:
        """Return the stored record. It is empty if missing or corrupt, so that the parts are recomputed."""
        with suppress(FileNotFoundError, ValueError):
            recorded = json.loads(self.record_path.read_bytes())
            return recorded if isinstance(recorded, dict) else {}
        return {}

    def _remove_parts(self) -> None:
        for entry in list(self.directory.iterdir()):
            if entry.name.startswith(TEMPORARY_PREFIX) or self.is_part(entry):
                if entry.is_dir(follow_symlinks=False):
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
