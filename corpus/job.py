"""The work directory `OUT.partial`, from which an interrupted embedding job resumes.

job.json      the job's identity: the format version, the model's fingerprint, a digest of the texts, and the shape
vectors.npy   preallocated at its final size; each chunk is written at its own offset
done/START    for each finished chunk: the CRC-32 of its vectors, and the number of its truncated texts
"""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..files.outputs import Inputs
from ..files.parameters import format_parameter
from ..files.work_directory import WorkDirectory

FORMAT_VERSION = 2


class Job(WorkDirectory):
    record_name = "job.json"

    def __init__(
        self, output: Path, fingerprint: str, texts_digest: str, shape: tuple[int, int], overwrite: bool, inputs: Inputs
    ) -> None:
        super().__init__(output, overwrite, inputs)
        self.vectors_path = self.directory / "vectors.npy"
        self.marker_directory = self.directory / "done"
        self.shape = shape
        self.identity = {
            "format_version": FORMAT_VERSION,
            "model": fingerprint,
            "texts": texts_digest,
            "shape": list(shape),
        }

    def is_part(self, entry: Path) -> bool:
        return entry.name in ("vectors.npy", "vectors.parquet", "done")

    def has_progress(self) -> bool:
        return any(self.marker_directory.glob("*"))

    def get_conflict_error(self, recorded: dict[str, Any], changed: list[str]) -> Exception | None:
        if recorded.get("format_version", 1) == 1:  # format 1 has no checksums, so its chunks cannot be verified
            return None
        cause = "other texts" if "texts" in changed else "another model, runtime or dimension"
        if "format_version" in changed:
            cause = "another release of grt"
        return ValueError(
            f"the job in {self.directory} was started with {cause}. Resume it with the original, "
            f"or pass {format_parameter('overwrite', True)} to restart"
        )

    def allocate_vectors(self) -> None:
        """Write the header of vectors.npy and set its final size, from any state. Finished chunks are kept."""
        self.marker_directory.mkdir(exist_ok=True)
        self.vectors_path.touch()
        with self.vectors_path.open("rb+") as stream:
            np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": self.shape})
            stream.truncate(stream.tell() - self._get_offset_from_end(0))

    def check_identity(self) -> None:
        """Raise unless this process has the same job as the process of rank 0, which wrote the record."""
        if not self.record_path.exists():
            raise FileNotFoundError(f"{self.directory} does not exist on this machine: write to a shared file system")
        if json.loads(self.record_path.read_bytes()) != self.identity:
            raise ValueError(f"{self.directory} was created by a process with another model, device or input file")

    def is_chunk_done(self, start: int, row_count: int) -> bool:
        with suppress(FileNotFoundError, ValueError):
            checksum, _ = map(int, (self.marker_directory / str(start)).read_text().split())
            return checksum == zlib.crc32(self.read(start, row_count))
        return False

    def count_truncated_rows(self) -> int:
        return sum(int(marker.read_text().split()[1]) for marker in self.marker_directory.glob("[0-9]*"))

    def write(self, start: int, vectors: np.ndarray, truncated_count: int) -> None:
        """Store the chunk that begins at row `start`, and mark it as done."""
        vectors = np.ascontiguousarray(vectors, "<f4")
        with self.vectors_path.open("rb+") as stream:
            stream.seek(self._get_offset_from_end(start), os.SEEK_END)
            stream.write(vectors.data)
            stream.flush()
            os.fsync(stream.fileno())  # overlaps with encoding, so that the final fsync has little to wait for
        (self.marker_directory / str(start)).write_text(f"{zlib.crc32(vectors.data)} {truncated_count}\n")

    def read(self, start: int, row_count: int) -> np.ndarray:
        with self.vectors_path.open("rb") as stream:  # a memory map would add to the resident set size
            stream.seek(self._get_offset_from_end(start), os.SEEK_END)
            return np.fromfile(stream, "<f4", row_count * self.shape[1]).reshape(row_count, -1)

    def _get_offset_from_end(self, row_index: int) -> int:
        return (row_index - self.shape[0]) * self.shape[1] * 4
