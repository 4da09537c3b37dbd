"""Create a student: its config, and initial values from its teachers and its corpus."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import snowballstemmer
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from ..configuration_grt import GRTConfig
from ..extensions_grt import ExactWords
from ..modeling_grt import GRTModel
from .student_init import init_weighted_mean
from .student_pairs import insert_keys, rank_bigrams
from .student_vocabulary import BYTE_TOKENS, SUBWORD_PREFIX
from .token_store import TokenStore

SHAPE = {
    "hidden_size": 384,
    "num_attention_heads": 12,
    "num_hidden_layers": 3,
    "intermediate_size": 1024,
    "n_qkv_rotations": 3,
    "n_mixer_rotations": 1,
    "ffn_n_rotations": 9,
    "max_position_embeddings": 512,
    "repeat_rows": 6,
    "place_rows": 8,
}
_DEFAULT_OPTIONS = {
    "is_causal": False,
    "use_cache": False,
    "residual_gate_mode": "free",
    "coupling_init_mode": "random",
    "angle_init_scale": 0.03,
    "token_radii": True,
    "exact_word_share": 0.2,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
_MAX_PAIR_ROWS = 164_000  # a small corpus has fewer frequent bigrams
# Tokens above these frequencies start with less weight, in the semantic vector and in the exact-word vector.
_COMMON_TOKEN_FREQUENCY = 1e-3
_COMMON_STEM_FREQUENCY = 1e-4
# A rarer letter outside ASCII belongs to a script that the student does not learn.
_MIN_LETTER_FREQUENCY = 2e-5


def create_student_config(overrides: Mapping[str, Any]) -> GRTConfig:
    """The head's sizes follow `hidden_size`. `create_student` sets the vocabulary size."""
    width = overrides.get("hidden_size", SHAPE["hidden_size"])
    sizes = {
        "head_width": 4 * width,
        "exact_word_size": width // 6 * 2,
        "pair_rows": 0 if width % 4 else _MAX_PAIR_ROWS,
    }
    return GRTConfig(**{**SHAPE, **_DEFAULT_OPTIONS, **sizes, **overrides})


def _compute_log_weights(frequencies: Tensor, threshold: float) -> Tensor:
    """Return about zero for rare tokens, and negative values for frequencies above `threshold`."""
    return (threshold / (threshold + frequencies)).log() / 2


@torch.no_grad()
def _init_exact_words(words: ExactWords, tokenizer: PreTrainedTokenizerFast, frequencies: Tensor) -> None:
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    texts = [token.removeprefix(SUBWORD_PREFIX) for token in tokens]
    stems = torch.from_numpy(np.unique(snowballstemmer.stemmer("english").stemWords(tokens), return_inverse=True)[1])
    is_non_ascii_letter = torch.tensor([len(text) == 1 and not text.isascii() for text in texts])
    is_byte = torch.from_numpy(np.isin(tokens, BYTE_TOKENS))
    is_unknown = is_byte | (is_non_ascii_letter & (frequencies < _MIN_LETTER_FREQUENCY))
    is_punctuation = torch.tensor([not any(map(str.isalnum, text)) for text in texts])
    log_weights = _compute_log_weights(stems.bincount(frequencies)[stems], _COMMON_STEM_FREQUENCY)
    words.stems.copy_(stems.masked_fill(is_unknown, -1))
    words.log_weights.copy_(log_weights.masked_fill(is_punctuation, -20).masked_fill(is_unknown, 0))
    words.softness.fill_(0.5)


def create_student(
    config: GRTConfig, tokenizer: PreTrainedTokenizerFast, token_targets: Tensor, store: TokenStore
) -> GRTModel:
    """`token_targets` [V, D] are the projected teacher vectors of the single tokens, and `store` holds the corpus."""
    counts = torch.from_numpy(store.count_tokens(len(tokenizer)))
    frequencies = (counts / counts.sum()).float()
    log_weights = _compute_log_weights(frequencies, _COMMON_TOKEN_FREQUENCY)
    bigram_keys = rank_bigrams(store, log_weights.exp())
    config.vocab_size = len(tokenizer)
    config.pad_token_id = tokenizer.pad_token_id
    config.pair_rows = min(config.pair_rows, 2 * len(bigram_keys) + 4)
    model = GRTModel(config)
    init_weighted_mean(model, token_targets, log_weights)
    if model.pair_turns is not None:
        insert_keys(model.pair_turns, bigram_keys)
    if model.head is not None and model.head.words is not None:
        _init_exact_words(model.head.words, tokenizer, frequencies)
    return model
