"""Terminal output: escaping of control characters, and suppression of libraries' warnings and progress bars."""

import argparse
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, NoReturn, TextIO

from ..files.errors import translate_write_errors

# Control characters, lone surrogates, Unicode line separators and bidirectional overrides.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_CURSOR_MOVEMENT = re.compile(r"(?:\x1b\[A)+\Z|\r?")  # tqdm starts a write with this to redraw its bar

# Libraries read these variables at import time. Values that the user has set take precedence.
_QUIET_ENVIRONMENT = {
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TORCH_LOGS": "-all",
    "TQDM_DELAY": "1",  # no progress bar for the first second
    "TRANSFORMERS_VERBOSITY": "error",
}


def escape_unprintable(text: object, keep: str = "") -> str:
    """Return `text` on one line, with control characters that are not in `keep` escaped, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(text))


class Parser(argparse.ArgumentParser):
    """Escapes error messages, in which argparse repeats unknown arguments."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_unprintable(message))


class _EscapingStream:
    """Applies `escape_unprintable` to everything that a command or library writes."""

    def __init__(self, stream: TextIO, allow_cursor_movement: bool) -> None:
        self._stream = stream
        self._allow_cursor_movement = allow_cursor_movement
        if isinstance(stream, io.TextIOWrapper):  # texts and file names can contain unencodable characters
            stream.reconfigure(errors="backslashreplace")

    def write(self, text: str) -> int:
        start = movement.end() if self._allow_cursor_movement and (movement := _CURSOR_MOVEMENT.match(text)) else 0
        with translate_write_errors("the output"):
            self._stream.write(text[:start] + escape_unprintable(text[start:], keep="\n\t"))
        return len(text)

    def flush(self) -> None:
        with translate_write_errors("the output"):
            self._stream.flush()

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def escape_standard_streams() -> Iterator[None]:
    stdout: Any = sys.stdout and _EscapingStream(sys.stdout, allow_cursor_movement=False)
    stderr: Any = sys.stderr and _EscapingStream(sys.stderr, allow_cursor_movement=True)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Show warnings from the logger `grt`, and hide those of libraries unless Python runs with `-W`."""
    variables = dict(_QUIET_ENVIRONMENT)
    if not (sys.stderr and sys.stderr.isatty()):  # on a terminal, a long download keeps its progress bar
        variables["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    added = {} if sys.warnoptions else {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("grt: %(message)s"))
    handler.addFilter(lambda record: record.name.partition(".")[0] == "grt" or record.levelno >= logging.ERROR)
    logging.root.addHandler(handler)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:  # a filter is not enough, because libraries insert their own before it
                warnings.showwarning = lambda *_, **__: None
            yield
    finally:
        logging.root.removeHandler(handler)
        for name in added:
            os.environ.pop(name, None)
