"""Read the tensors that the native library requests from a checkpoint directory."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from .native import TensorRequest, Weights
from .tensors import Tensors


def read_weights(directory: Path, config: dict[str, Any], mean_pooling: bool = False) -> Weights:
    """Read the weights of a checkpoint whose `config` has been validated."""
    tensors = Tensors(directory)

    def read_tensor(request: TensorRequest) -> np.ndarray:
        shape = tuple(request.shape[: request.rank])
        return tensors.read_tensor(request.name.decode(), shape, request.dtype.decode(), bool(request.allows_narrow))

    weights = Weights(config, read_tensor, mean_pooling)
    weights.arrays["frequencies"] = _compute_frequencies(config, weights.arrays.get("pos_encoding.log_freqs"))
    return weights


def _compute_frequencies(config: dict[str, Any], log_freqs: np.ndarray | None) -> np.ndarray:
    """Compute the position frequencies, which stored fingerprints cover. The library computes its own."""
    if log_freqs is None:
        pair_count = config["hidden_size"] // 2
        log_freqs = -np.arange(pair_count) / pair_count * math.log(config["pos_freq_base"])
    return np.exp(log_freqs.astype(np.float64)).astype(np.float32)
