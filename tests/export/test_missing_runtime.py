import sys

import pytest

from grt.cli import main

pytest.importorskip("onnx")


def test_missing_onnxruntime_error_names_the_extra(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.delitem(sys.modules, "grt.checkpoints.onnx_export", raising=False)
    assert main(["export", "onnx", "-o", str(tmp_path / "grt.onnx")]) == 1
    message = capsys.readouterr().err
    assert "needs onnxruntime" in message and "[onnx]" in message
    assert ("use Python 3.14" in message) == (sys.version_info >= (3, 15))
    assert not any(tmp_path.iterdir())
