import json
import shutil
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest

import grt
from grt.cli import main


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Enter an empty directory, with the default cache beside it."""
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture(scope="session")
def engine():
    return grt.Encoder()


class BagOfWordsEncoder:
    """A fast encoder that counts words, and records the passages that it embeds."""

    dimension = 64
    max_seq_length = 512
    fingerprint = "bag"

    def __init__(self):
        self.embedded_texts = []
        self.interrupt_after = None

    def encode(self, texts, truncate_dim=None, *, prompt_name=None):
        rows = np.zeros((len(texts), self.dimension), np.float32)
        for row, text in zip(rows, texts, strict=True):
            np.add.at(row, [zlib.crc32(word.encode()) % len(row) for word in text.split()[: self.max_seq_length]], 1)
        return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-9)

    def encode_with_counts(self, texts, truncate_dim=None, *, prompt_name=None):
        if self.interrupt_after is not None and len(self.embedded_texts) >= self.interrupt_after:
            raise KeyboardInterrupt
        self.embedded_texts += texts
        return self.encode(texts), np.array([len(text.split()) for text in texts])


@pytest.fixture
def bag_encoder():
    return BagOfWordsEncoder()


@pytest.fixture
def write_files():
    def write_all(files):
        for name, content in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write_all


@pytest.fixture
def run_search(capsys, monkeypatch, engine):
    """Return a function that runs `grt search`, and returns its exit status, stdout and stderr."""
    monkeypatch.setattr("grt.corpus.encoders.open_encoder", lambda *_: engine)
    return lambda *arguments: (main(["search", *arguments]), *capsys.readouterr())


@pytest.fixture
def get_hits(run_search):
    def search_as_json(*arguments, allow_warnings=False):
        status, output, errors = run_search(*arguments, "--json")
        assert status == 0 and (allow_warnings or not errors), errors
        return [json.loads(line) for line in output.splitlines()]

    return search_as_json


@pytest.fixture
def run_git(tmp_path, monkeypatch):
    """Return a function that runs git without the user's configuration."""
    if not shutil.which("git"):
        pytest.skip("needs git")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    return lambda *arguments: subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def read_cache_bytes(tmp_path):
    """Return a function that concatenates every file of the default cache."""
    return lambda: b"".join(file.read_bytes() for file in (tmp_path / "assets").rglob("*") if file.is_file())
