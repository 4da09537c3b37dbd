"""Extraction in a child process, so that a document that crashes or hangs a library costs only that document."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

from .model import Document, DocumentFormat, ExtractionError, Limits, Section

LIMITS = Limits()


class Extractor:
    """Starts the worker process for the first document, and again after a crash or a timeout."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def extract(self, path: str, document_format: DocumentFormat, encoding: str) -> Document:
        """Return the text of `path`, or raise `ExtractionError`."""
        process = self._process or self._start_worker()
        assert process.stdin and process.stdout
        start_time = time.monotonic()
        print(json.dumps([path, document_format, encoding]), file=process.stdin, flush=True)
        line = process.stdout.readline()
        if not line.endswith("\n"):
            self.close()
            if time.monotonic() - start_time >= LIMITS.seconds:
                raise ExtractionError("timed out", f"extraction exceeded the limit of {LIMITS.seconds:g} s")
            raise ExtractionError("damaged", "the extraction process crashed or ran out of memory")
        response = json.loads(line)
        if "import_error" in response:
            raise ImportError(f"cannot read {path}: {response['import_error']}")
        if "failure" in response:
            raise ExtractionError(*response["failure"])
        unit, sections, warning = response["document"]
        return Document(unit, [Section(*section) for section in sections], warning)

    def _start_worker(self) -> subprocess.Popen[str]:
        # `multiprocessing` would import the caller's main script again. -P keeps the current directory, which may be
        # the searched one, off the worker's module path.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", json.dumps(LIMITS)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
        process = self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
        )
        assert process.stdout
        while (line := process.stdout.readline()) != "ready\n":
            if not line:
                self.close()
                raise ImportError(f"cannot start the extraction process: {subprocess.list2cmdline(command)}")
        return process

    def close(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process as process:
                process.kill()
            self._process = None
