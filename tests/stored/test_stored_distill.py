"""Resumes a distillation that release 0.3.0 stopped in its second stage. Its teacher is that release's encoder."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import grt
from grt.cli import main

COMMAND = (
    "distill notes.txt --teacher encoder --cache teacher-cache -o student --heads 2 --blocks 1 --ffn-width 32"
    " --ffn-stages 2 --attention-stages 1 --max-length 32 --steps 2 --batch-size 8 --checkpoint-steps 3"
)


@pytest.mark.slow
def test_unfinished_distillation_resumes_only_with_same_shape(tmp_path, monkeypatch, capsys):
    for name in ("0.3.0.tar.xz", "distill/0.3.0.tar.xz"):
        with tarfile.open(Path(__file__).parent / name) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    assert main(f"{COMMAND} --width 16".split()) == 1
    assert "with other student" in capsys.readouterr().err
    assert main(f"{COMMAND} --width 32".split()) == 0
    assert "resuming after step 3" in capsys.readouterr().err
    np.testing.assert_allclose(np.linalg.norm(grt.Encoder("student").encode("red over blue")), 1, atol=1e-5)
