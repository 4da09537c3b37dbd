"""`python upload.py model | head | kernels ...` is `grt upload ...`, on this checkout, installed or not."""

import sys
from importlib import import_module, util
from pathlib import Path

if __name__ == "__main__":
    spec = util.spec_from_file_location("grt", Path(__file__).resolve().with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules["grt"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["grt"])
    raise SystemExit(import_module("grt.cli").main(["upload", *sys.argv[1:]]))
