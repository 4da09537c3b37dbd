"""The whole encoder, from token ids to sentence vectors, for CPU inference."""

import weakref
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from torch import Tensor

from ._ops import ops


class Encoder:
    """Run a GRT with the engine's code, on torch's threads. It has no gradient, and cannot be traced.

    `config` has the keys of config.json, with the defaults filled in. `tensors` maps checkpoint names to contiguous CPU
    tensors, in float32 unless they hold integers; `ValueError` names one that does not fit. The encoder keeps these
    tensor objects and follows every change to their contents. Threads may share it.
    """

    def __init__(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        settings = {key: float(value) for key, value in config.items() if isinstance(value, int | float)}
        settings |= {f"{key}={value}": 1.0 for key, value in config.items() if isinstance(value, str)}
        try:
            self._handle, names = ops.create_encoder([*settings], [*settings.values()], [*tensors], [*tensors.values()])
        except RuntimeError as error:
            raise ValueError(str(error)) from error
        weakref.finalize(self, ops.destroy_encoder, self._handle).atexit = False
        self.tensor_names: tuple[str, ...] = tuple(names)

    def __reduce__(self) -> NoReturn:
        raise TypeError("An Encoder cannot be copied or pickled: create another from the config and tensors")

    def encode(
        self,
        ids: Tensor,
        mask: Tensor | None = None,
        *,
        pooling: Literal["circular", "mean"] | None = "circular",
        prompt_length: int = 0,
        output_states: bool = False,
        precision: Literal["auto", "float32"] = "auto",
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return unit vectors [B, D] unless `pooling` is None, and the last hidden state [B, L, D] if `output_states`.

        `ids` is int64 [B, L], and `mask` is bool or int64. Pooling and the head exclude each text's first
        `prompt_length` tokens. `precision="auto"` uses int16 arithmetic if the CPU and the weights allow it.
        """
        if pooling not in ("circular", "mean", None):
            raise ValueError(f"pooling must be 'circular', 'mean' or None, got {pooling!r}")
        if precision not in ("auto", "float32"):
            raise ValueError(f"precision must be 'auto' or 'float32', got {precision!r}")
        options = prompt_length, pooling == "mean", pooling is not None, output_states, precision == "auto"
        vectors, states = ops.encode.default(self._handle, ids, mask, *options)
        return vectors if pooling else None, states if output_states else None
