"""Bind the native library with ctypes, which releases the GIL in each call. See grt_engine/interface.h."""

import ctypes
import sys
import weakref
from array import array
from collections.abc import Callable, Mapping
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int64, c_void_p
from functools import cache
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

LIBRARY = Path(__file__).with_name("_native.dll" if sys.platform == "win32" else "_native.so")


class TensorRequest(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("rank", c_int64),
        ("shape", c_int64 * 4),
        *((name, c_int64) for name in ("is_table", "allows_narrow", "item_size")),
    )


_GetSetting = CFUNCTYPE(c_double, c_void_p, c_char_p)
_GetTensor = CFUNCTYPE(c_void_p, c_void_p, POINTER(TensorRequest))


class _Checkpoint(Structure):
    _fields_ = (("context", c_void_p), ("get_setting", _GetSetting), ("get_tensor", _GetTensor))


class _Batch(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("ids", "offsets")),
        *((name, c_int64) for name in ("text_count", "prompt_length", "mean_pooling", "dimension")),
        *((name, c_void_p) for name in ("vectors", "states", "queue")),
    )


@cache
def load_library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
        for name, result_type, argument_types in (
            ("grt_get_variant_name", c_char_p, [c_int64]),
            ("grt_read_weights", c_void_p, [POINTER(_Checkpoint)]),
            ("grt_destroy_weights", None, [c_void_p]),
            ("grt_create_model", c_void_p, [c_void_p, c_int64, c_int64]),
            ("grt_get_model_variant", c_char_p, [c_void_p]),
            ("grt_destroy_model", None, [c_void_p]),
            ("grt_encode", c_int64, [c_void_p, c_int64, POINTER(_Batch)]),
            ("grt_run_worker", None, [c_void_p, c_int64]),
        ):
            function = getattr(library, name)
            function.restype = result_type
            function.argtypes = argument_types
    except (OSError, AttributeError) as error:  # AttributeError: the library was built from older sources
        raise ImportError(
            f"GRT's native library did not load ({error}). `pip install ziglang` and `python -m grt.building.engine` "
            "build it."
        ) from error
    return library


def list_usable_variants() -> tuple[str, ...]:
    """Return the names of the variants (instruction set and precision) that this CPU supports."""
    return tuple(name.decode() for name in takewhile(bool, map(load_library().grt_get_variant_name, count())))


def get_setting(config: Mapping[str, Any], query: str) -> float:
    """Return the config value that the library asks for: `query` is a key, or `key=text` to compare a string."""
    key, _, text = query.partition("=")
    return float(config[key] == text if text else config.get(key, 0))


def _destroy_with(owner: object, destroy: Callable[[int], None], handle: int) -> None:
    weakref.finalize(owner, destroy, handle).atexit = False  # at exit, a daemon thread may still use the handle


class Weights:
    """The tensors of a model with a validated `config`. The library decides which ones it needs, and their shapes."""

    def __init__(
        self, config: Mapping[str, Any], read_tensor: Callable[[TensorRequest], np.ndarray], mean_pooling: bool
    ) -> None:
        self.config = config
        self.mean_pooling = mean_pooling
        self.arrays: dict[str, np.ndarray] = {}  # the library holds pointers into these
        errors: list[BaseException] = []  # an exception cannot propagate through the library

        def get_tensor(_: None, pointer: Any) -> int | None:
            request = pointer.contents
            try:
                tensor = self.arrays[request.name.decode()] = read_tensor(request)
            except BaseException as error:
                errors.append(error)
                return None
            request.item_size = tensor.itemsize
            return tensor.ctypes.data

        callbacks = _GetSetting(lambda _, query: get_setting(config, query.decode())), _GetTensor(get_tensor)
        self.handle = load_library().grt_read_weights(_Checkpoint(None, *callbacks))
        if not self.handle:
            raise errors.pop()
        _destroy_with(self, load_library().grt_destroy_weights, self.handle)


class NativeModel:
    """Weights that are packed for one variant. It is immutable, so threads may share it.

    The default variant is the fastest. With `allow_int16`, that is an int16 one, unless probe inputs show that these
    weights amplify its rounding errors.
    """

    def __init__(self, weights: Weights, variant: str | None = None, *, allow_int16: bool = True) -> None:
        library = load_library()
        if variant is not None and variant not in list_usable_variants():
            raise ValueError(f"variant must be one of {list_usable_variants()} on this CPU, got {variant!r}")
        variant_index = -1 if variant is None else list_usable_variants().index(variant)
        self.weights = weights
        self._handle = library.grt_create_model(weights.handle, variant_index, allow_int16)
        _destroy_with(self, library.grt_destroy_model, self._handle)
        self.variant: str = library.grt_get_model_variant(self._handle).decode()

    def encode(
        self,
        rows: list[list[int]],
        vectors: np.ndarray,
        prompt_length: int = 0,
        states: np.ndarray | None = None,
        task_queue: int | None = None,
    ) -> None:
        """Encode each row of ids into float32 `vectors`, and write each token's last hidden state to `states`."""
        ids = array("i")
        offsets = array("q", [0])
        for row in rows:
            ids.fromlist(row)
            offsets.append(len(ids))
        batch = _Batch(
            ids.buffer_info()[0],
            offsets.buffer_info()[0],
            len(rows),
            prompt_length,
            self.weights.mean_pooling,
            vectors.shape[1],
            vectors.ctypes.data,
            None if states is None else states.ctypes.data,
            task_queue,
        )
        vocab_size = self.weights.config["vocab_size"]
        if (index := load_library().grt_encode(self._handle, vocab_size, batch)) >= 0:
            raise ValueError(f"Token id {ids[index]} is outside 0 to {vocab_size - 1} (vocab_size is {vocab_size})")
