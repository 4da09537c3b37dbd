"""A checkpoint's weights as NumPy arrays, each checked for its expected shape and for non-finite values."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from .checkpoint import Unsupported, read_json

_FLOAT_DTYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_INTEGER_DTYPES = {"I64": "<i8", "I32": "<i4", "U8": "u1"}


class Tensors:
    """Reads each weight directly into its array. safetensors' reader lacks bfloat16, and doubles peak memory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._entries: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for path in self._list_files():
            try:
                safe_open(path, "numpy")  # validates the header and the file's size
            except SafetensorError as error:
                raise OSError(f"{path} is truncated or damaged: {error}") from error
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                # A language model or classifier stores the encoder under this prefix.
                self._entries |= {name.removeprefix("model."): (path, file.tell(), header[name]) for name in header}

    def _list_files(self) -> list[Path]:
        if (path := self.directory / "model.safetensors").exists():
            return [path]
        index: dict[str, Any] = read_json(self.directory / "model.safetensors.index.json", {})
        if not index:
            raise Unsupported(f"{self.directory} has no model.safetensors, and the engine reads no other weight format")
        return [self.directory / name for name in sorted(set(index["weight_map"].values()))]

    def _read_array(self, name: str, shape: tuple[int, ...], dtypes: dict[str, str]) -> np.ndarray:
        if name not in self._entries:
            raise OSError(f"The checkpoint in {self.directory} lacks the weight {name}")
        path, data_offset, entry = self._entries[name]
        if tuple(entry["shape"]) != shape:
            raise OSError(f"In {path}, {name} has shape {entry['shape']}, but config.json requires {list(shape)}")
        if entry["dtype"] not in dtypes:
            raise Unsupported(f"In {path}, {name} has dtype {entry['dtype']}, not {' or '.join(dtypes)}")
        offset = data_offset + entry["data_offsets"][0]
        return np.fromfile(path, dtypes[entry["dtype"]], math.prod(shape), offset=offset).reshape(shape)

    def read_tensor(self, name: str, shape: tuple[int, ...], dtype: str, allow_narrow: bool = False) -> np.ndarray:
        """Return a weight converted to `dtype`. With `allow_narrow`, one stored as float16 or int8 stays so."""
        if dtype != "float32":
            return self._read_array(name, shape, _INTEGER_DTYPES).astype(dtype, copy=False)
        array = self._read_array(name, shape, _FLOAT_DTYPES | {"I8": "i1"} if allow_narrow else _FLOAT_DTYPES)
        if array.dtype == np.int8:
            return array
        if array.dtype == np.uint16:  # a bfloat16 is the upper half of a float32
            array = np.left_shift(array, 16, out=np.empty(shape, np.uint32), dtype=np.uint32).view(np.float32)
        if not (allow_narrow and array.dtype == np.float16):
            with np.errstate(over="ignore"):  # reported below
                array = array.astype(np.float32, copy=False)
        if not _is_finite(array):
            raise ValueError(f"In {self._entries[name][0]}, {name} contains NaN or infinity")
        return array


def _is_finite(array: np.ndarray) -> bool:
    if array.dtype != np.float16:
        return bool(np.isfinite(array).all())
    # np.isfinite takes ten times as long on float16. Infinities and NaNs are the largest bit patterns of each sign.
    return bool(array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00)
