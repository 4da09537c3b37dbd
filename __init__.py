"""GRT, a sentence encoder made of plane rotations, and its tools."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Each name is imported on first use, so that the base install needs no torch and starts quickly.
_EXPORTS = {
    "CircularPooling": "pooling_circular",
    "Corpus": "corpus.source",
    "Encoder": "engine",
    "GRTConfig": "configuration_grt",
    "GRTForCausalLM": "modeling_grt",
    "GRTForSequenceClassification": "modeling_grt",
    "GRTModel": "modeling_grt",
    "PairAdam": "training.pair_adam",
    "Searcher": "corpus.search",
    "SunstoneHead": "sunstone_head",
    "embed_corpus": "corpus.embedding",
    "export_onnx": "checkpoints.onnx_export",
    "load": "checkpoints.loading",
    "parameter_groups": "training.pair_adam",
    "search_corpus": "corpus.search",
    "upload_head": "publishing.uploads",
    "upload_kernels": "publishing.uploads",
    "upload_model": "publishing.uploads",
}
_BASE_INSTALL_PACKAGES = ("corpus", "engine")

# The modules that each extra in pyproject.toml adds to the base install.
_EXTRAS = {
    "mcp": ("mcp", "watchfiles"),
    "parquet": ("pyarrow",),
    "serve": ("fastapi", "starlette", "uvicorn", "zttp"),
    "torch": (
        "accelerate",
        "datasets",
        "kernels",
        "scipy",
        "sentence_transformers",
        "sklearn",
        "torch",
        "transformers",
    ),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "sunstone": ("PIL", "pillow_heif", "torchvision"),
}


@contextmanager
def explain_missing_extra(feature_extra: str | None = None) -> Iterator[None]:
    """Add the install command to the error for a missing optional module.

    `feature_extra` names an extra that includes `torch`. It is suggested instead, so that one install is enough.
    """
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        extra = next((extra for extra, modules in _EXTRAS.items() if module in modules), None)
        if extra is None:
            raise
        if extra == "torch":
            extra = feature_extra or extra
        hint = f'Install it with: {sys.executable} -m pip install "grt-embedding[{extra}]"'
        if module == "onnxruntime" and sys.version_info >= (3, 15):
            hint = 'It has no build for Python 3.15: use Python 3.14, and there `pip install ".[onnx]"` in a clone'
        raise ModuleNotFoundError(f"this needs {module}, which is not installed. {hint}") from error


def _list_public_names() -> list[str]:
    """List the exports whose dependencies are installed, because `help(grt)` and `import *` load every listed name."""

    def is_available(name: str) -> bool:
        if _EXPORTS[name].startswith(_BASE_INSTALL_PACKAGES):
            return True
        return bool(find_spec("onnxruntime" if name == "export_onnx" else "sentence_transformers"))

    return list(filter(is_available, _EXPORTS))


def __dir__() -> list[str]:
    return [*_list_public_names(), *(name for name in globals() if name.startswith("__")), "__all__"]


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return _list_public_names()
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with explain_missing_extra("onnx" if name == "export_onnx" else None):
        return getattr(import_module(f".{_EXPORTS[name]}", __name__), name)
