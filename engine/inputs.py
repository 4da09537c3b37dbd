"""Validation of the arguments that every encoder takes."""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral
from typing import Any

import numpy as np


def _reject_containers(name: str, value: object) -> None:
    """Raise for containers whose iterator yields something other than their content."""
    if hasattr(type(value), "columns"):  # pandas, Polars and Arrow tables
        hint = 'Pass one column of texts, such as df["text"], or vectors as df.to_numpy()'
    elif isinstance(value, Mapping):
        hint = 'Pass its texts, such as record["text"] or list(mapping.values())'
    elif isinstance(value, bytes | bytearray):
        hint = "Decode it first"
    elif not isinstance(value, Iterable) and not hasattr(value, "__getitem__"):
        hint = "Convert it first"
    else:
        return
    raise TypeError(f"{name} must be a str or a sequence of str, got {type(value).__name__}. {hint}")


def convert_to_texts(texts: str | Iterable[str], name: str = "texts") -> list[str]:
    """Return `texts` as a list of str. Raise a `TypeError` that names the parameter `name` for any other input."""
    if isinstance(texts, str):
        return [texts]
    if type(texts) is not list:
        _reject_containers(name, texts)
    batch = list(texts)
    for index, text in enumerate(batch):
        if not isinstance(text, str):
            raise TypeError(f"{name}[{index}] must be a str, got {type(text).__name__}")
    return batch


def convert_to_vectors(items: Any, name: str, encode: Callable[[list[str]], np.ndarray]) -> np.ndarray:
    """Return a float32 matrix with a row for each of `items`, which are vectors, or texts to pass to `encode`."""
    if isinstance(items, str):
        return encode([items])
    if not (isinstance(items, np.ndarray) and items.dtype.kind in "fiub" and items.size):
        _reject_containers(name, items)
        items = list(items)
        if not items or any(isinstance(item, str) for item in items):
            return encode(convert_to_texts(items, name))
    vectors = np.asarray(items)
    if vectors.dtype.kind not in "fiub" or vectors.ndim not in (1, 2):
        raise TypeError(
            f"{name} must be texts, one vector or a matrix of vectors, got shape {vectors.shape} and dtype "
            f"{vectors.dtype}. Pass texts as a flat list"
        )
    return np.atleast_2d(vectors).astype(np.float32, copy=False)


def check_truncate_dim(truncate_dim: int | None, dimension: int) -> None:
    if truncate_dim is not None and not (isinstance(truncate_dim, Integral) and 1 <= truncate_dim <= dimension):
        raise ValueError(f"truncate_dim must be from 1 to {dimension}, got {truncate_dim!r}")


def is_left_truncation(truncation_side: str) -> bool:
    if truncation_side not in ("left", "right"):
        raise ValueError(f"truncation_side must be 'left' or 'right', got {truncation_side!r}")
    return truncation_side == "left"


def select_prompt(prompts: Mapping[str, str | None], prompt_name: str | None, default_name: str | None) -> str:
    """Return the prompt `prompt_name`, or for None the default prompt. "query" and "document" are always valid."""
    if prompt_name is not None and prompt_name not in (*prompts, "query", "document"):
        raise ValueError(f"The checkpoint has no prompt named {prompt_name!r}, only {list(prompts)}")
    return prompts.get(prompt_name or default_name or "") or ""
