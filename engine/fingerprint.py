"""The engine's model fingerprint. Work directories and Parquet files store it, so the hashed bytes must not change."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..shared_grt import CONFIG_DEFAULTS
from .checkpoint import Pipeline

# These keys are always hashed. Any other key of `CONFIG_DEFAULTS` is hashed only if it differs from its default.
_BASE_CONFIG_KEYS = (
    *("vocab_size", "hidden_size", "num_attention_heads", "num_hidden_layers", "intermediate_size"),
    *("n_qkv_rotations", "n_mixer_rotations", "ffn_n_rotations", "max_position_embeddings", "pos_freq_base"),
    *("learnable_rope", "learnable_residual_gates", "residual_gate_mode", "peri_ln", "residual_norm_mode"),
    *("is_causal", "pair_rows", "repeat_rows", "place_rows", "head_width", "exact_word_size", "exact_word_share"),
)


def compute_fingerprint(
    config: dict[str, Any], pipeline: Pipeline, precision: str, tokenizer_source: bytes, weights: Iterable[np.ndarray]
) -> str:
    """Return the first 32 hex digits of a SHA-256 of the settings, the tokenizer and the weights."""
    config_values = [config[key] for key in _BASE_CONFIG_KEYS] + [
        (key, config[key])
        for key, default in CONFIG_DEFAULTS.items()
        if key not in _BASE_CONFIG_KEYS and config[key] != default
    ]
    settings = (
        f"({config_values!r}, "
        f"Pipeline(max_seq_length={pipeline.max_seq_length!r}, keep_end={pipeline.truncate_left!r}, "
        f"lower_case={pipeline.lower_case!r}, prompts={pipeline.prompts!r}, "
        f"default_prompt_name={pipeline.default_prompt_name!r}, mean_pooling={pipeline.mean_pooling!r}, "
        f"include_prompt={pipeline.include_prompt!r}, truncate_dim={pipeline.truncate_dim!r}), {precision!r})"
    )
    digest = hashlib.sha256(settings.encode() + tokenizer_source)
    for array in weights:
        digest.update(array.data)
    return digest.hexdigest()[:32]
