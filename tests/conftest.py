"""Shared fixtures. Part of the suite runs on the base install, so torch is imported only inside fixtures."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import grt

ROOT = Path(__file__).parents[1]

# Many tests compare `encode` to 1e-5. tests/model/test_native_encoder.py covers the default precision.
os.environ["GRT_KERNEL_PRECISION"] = "float32"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Prepended to the code of a subprocess, to simulate that the package is not installed.
HIDE_PACKAGE = """
import importlib.metadata as metadata, sys
sys.modules["grt"] = None
all_entry_points = metadata.entry_points
metadata.entry_points = lambda **query: [] if query.get("group") == "grt_embedding" else all_entry_points(**query)
"""


@pytest.fixture(autouse=True)
def default_hub_timeout():
    """Ignore the environment's timeout, since a very large value overflows in the HTTP client."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)
        patch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
        yield


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def encoder():
    """Load the shipped checkpoint once. Tests must not modify it."""
    pytest.importorskip("torch")
    return grt.load(device="cpu")


@pytest.fixture(params=["require", "off"], ids=["kernel", "pytorch"])
def kernel_mode(request, monkeypatch):
    """Run the test with the fused kernel, and again with the PyTorch ops."""
    monkeypatch.setenv("GRT_KERNELS", request.param)


@pytest.fixture
def tiny_model():
    """Return a factory for small random models. Keyword arguments override the config."""
    torch = pytest.importorskip("torch")

    def make_model(model_class=None, **overrides):
        torch.manual_seed(0)
        sizes = {
            "vocab_size": 50,
            "hidden_size": 32,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "intermediate_size": 64,
            "n_qkv_rotations": 3,
            "ffn_n_rotations": 5,
            "max_position_embeddings": 64,
            "phase_init_scale": 2.0,
            "angle_init_scale": 0.5,
            "coupling_init_scale": 0.1,
        }
        return (model_class or grt.GRTModel)(grt.GRTConfig(**sizes | overrides)).eval()

    return make_model


@pytest.fixture
def run_without_package(tmp_path):
    """Return a function that runs Python code in an offline subprocess, with empty caches and no `grt`."""

    def run(code, *arguments, **environment):
        variables = {key: value for key, value in os.environ.items() if not key.startswith("GRT_")}
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf-home"), **environment}
        command = [sys.executable, "-c", HIDE_PACKAGE + code, *map(str, arguments)]
        result = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture
def limit_file_size():
    """Return a context manager that limits files to `size` bytes, to simulate a full disk."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def set_limit(size):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return set_limit


@pytest.fixture(scope="session")
def read_examples():
    """Return a function that lists the Python code blocks of a Markdown page."""
    return lambda page: re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
