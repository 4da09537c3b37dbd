"""Image-text retrieval with a frozen vision-language model. See docs/sunstone.md."""

from importlib import import_module
from typing import Any

from .. import explain_missing_extra

# Imported lazily: `StateTap` needs no image library, and only `load` needs sentence-transformers.
_EXPORTS = {
    "backbone": ["Backbone", "create_default_config"],
    "embedder": ["load_head"],
    "extraction": ["ReadOptions", "extract"],
    "fitting": ["TrainOptions", "evaluate", "recalibrate", "train"],
    "index": ["PhotoIndex", "build_index"],
    "retriever": ["load"],
    "store": ["Store"],
    "tap": ["StateTap", "read_states"],
}
__all__ = [name for names in _EXPORTS.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            with explain_missing_extra("sunstone"):
                return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
