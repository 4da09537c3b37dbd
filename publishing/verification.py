"""Verifies, before an upload, that a staged directory loads without this package."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from . import probe

TOLERANCE = 1e-4


def check_in_clean_process(staged: dict[str, Path], expected: dict[str, list[list[float]]]) -> None:
    """Raise unless each staged "encoder" or "head" returns the expected vectors with no package, cache or network."""
    with TemporaryDirectory() as temporary_directory:
        result_path = Path(temporary_directory, "vectors.json")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "GRT_"))}
        environment |= {"HF_HOME": temporary_directory, "HF_HUB_OFFLINE": "1", "GRT_KERNELS": "off"}
        directories = json.dumps({kind: str(directory) for kind, directory in staged.items()})
        command = [sys.executable, "-P", probe.__file__, str(result_path), directories]
        process = subprocess.run(
            command, cwd=temporary_directory, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
        if process.returncode:
            stderr_tail = "\n".join(process.stderr.decode(errors="replace").splitlines()[-6:])
            raise ValueError(
                f"the directory does not load without the grt package, so nothing was uploaded:\n{stderr_tail}"
            )
        actual = json.loads(result_path.read_bytes())
    for kind in staged:
        check_vectors_match(kind, np.array(actual[kind]), np.array(expected[kind]))


def check_vectors_match(kind: str, actual: np.ndarray, expected: np.ndarray) -> None:
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        problem = "returns NaN or infinity"
    elif actual.shape != expected.shape or np.abs(actual - expected).max() > TOLERANCE:
        problem = (
            "returns different vectors with its saved code than with this package (`grt convert` updates the code)"
        )
    elif np.allclose(actual[0], actual[1]):
        problem = "returns the same vector for different inputs"
    else:
        return
    raise ValueError(f"the {kind} {problem}, so nothing was uploaded")
