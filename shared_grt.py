"""Definitions that the remote code and the engine share: the architecture's config, and text preparation.

This module imports only the standard library, so it works without torch and inside a saved checkpoint.
"""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from typing import Any

# A bounded residual gate is center + half_range * tanh(raw_gate). The values are (center, half_range).
GATE_BOUNDS = {"bounded_depth": (0.55, 0.45), "bounded": (1.0, 0.5)}
# The largest vocab_size at which all bigram keys are distinct.
MAX_BIGRAM_VOCAB_SIZE = 2**20
# The sizes of the optional layers. A size of 0 disables its layer.
EXTENSION_SIZES = ("pair_rows", "repeat_rows", "place_rows", "head_width", "exact_word_size")
# The key names of the authors' earliest configs, and their current names.
LEGACY_CONFIG_KEYS = {
    "d_model": "hidden_size",
    "n_heads": "num_attention_heads",
    "n_blocks": "num_hidden_layers",
    "d_ff": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
}
# A tokenizer processes its whole input before it truncates, so it first gets this many characters for each token.
CHARACTERS_PER_TOKEN = 100
ADAPTER_ERROR_MESSAGE = (
    "GRT supports no PEFT adapter, because a checkpoint saved with one would not load. Its blocks are small, so "
    "fine-tune them directly, and freeze any parameter with `requires_grad_(False)`."
)

_TOKEN_MARGIN = 128  # more than the tokens of one word: WordPiece splits words of up to 100 characters
_MAX_SIZE = 2**31 - 1
_OPTIONAL_SIZES = ("num_hidden_layers", "n_mixer_rotations", *EXTENSION_SIZES)
_CHOICES = {
    "residual_gate_mode": ("bounded_depth", "bounded", "free", "none"),
    "residual_norm_mode": ("none", "pearlnorm"),
}


def compute_strides(width: int, stage_count: int) -> list[int]:
    """Return, for each stage of a cascade, the distance between the two coordinates of a rotation."""
    level_count = max(1, int(width // 2).bit_length() - 1)
    return [2 ** (stage % level_count) for stage in range(stage_count)]


@dataclass(kw_only=True, repr=False, eq=False)
class Architecture:
    """The config keys that determine a model's output. The defaults are those of GRT-30M.

    `Encoder.fingerprint` depends on the order of the fields.
    """

    vocab_size: int = 151669
    hidden_size: int = 256
    num_attention_heads: int = 4
    num_hidden_layers: int = 12
    intermediate_size: int = 1024
    n_qkv_rotations: int = 11
    n_mixer_rotations: int = 1
    ffn_n_rotations: int = 21
    max_position_embeddings: int = 2048
    pos_freq_base: float = 10000.0
    learnable_rope: bool = True
    learnable_residual_gates: bool = True
    residual_gate_mode: str = "bounded_depth"
    peri_ln: bool = False
    residual_norm_mode: str = "none"
    is_causal: bool = True
    pair_rows: int = 0
    repeat_rows: int = 0
    place_rows: int = 0
    head_width: int = 0
    exact_word_size: int = 0
    exact_word_share: float = 0.25
    token_radii: bool = False

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def mixer_group_size(self) -> int:
        return math.gcd(self.hidden_size // 2, 16)

    @property
    def gate_mode(self) -> str:
        return self.residual_gate_mode if self.learnable_residual_gates else "none"

    @property
    def has_phase_offsets(self) -> bool:
        return bool(self.pair_rows or self.repeat_rows or self.place_rows)


CONFIG_DEFAULTS: dict[str, Any] = asdict(Architecture())


def resolve_config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return `stored` with the defaults filled in and the legacy keys renamed. Unknown keys are kept.

    Raises `ValueError` if the result describes no valid GRT.
    """
    config = CONFIG_DEFAULTS | dict(stored)
    for legacy_key, key in LEGACY_CONFIG_KEYS.items():
        if legacy_key in config:
            value = config.pop(legacy_key)
            if config[key] not in (value, CONFIG_DEFAULTS[key]):
                raise ValueError(f"{legacy_key} is {value} but {key} is {config[key]}: they name the same size")
            config[key] = value
    if (config.get("ffn_n_experts") or 0) >= 2 or (config.get("ouroboros_passes") or 0) > 1:
        raise ValueError("ffn_n_experts >= 2 and ouroboros_passes > 1 describe other models, which are not supported")
    for key in CONFIG_DEFAULTS:
        _validate_value(key, config[key])
    architecture = Architecture(**{key: config[key] for key in CONFIG_DEFAULTS})
    _validate_widths(architecture)
    _validate_extensions(architecture)
    return config


def _validate_value(key: str, value: Any) -> None:
    is_number = type(value) in (int, float)
    if type(CONFIG_DEFAULTS[key]) is int:
        minimum = 0 if key in _OPTIONAL_SIZES else 1
        is_valid = type(value) is int and minimum <= value <= _MAX_SIZE
        requirement = f"an integer from {minimum} to {_MAX_SIZE}"
    elif key == "exact_word_share":
        is_valid = is_number and 0 <= value < 1
        requirement = "a number in [0, 1)"
    elif type(CONFIG_DEFAULTS[key]) is float:
        is_valid = is_number and 0 < value < math.inf
        requirement = "a positive finite number"
    else:
        choices = _CHOICES.get(key, (True, False))
        is_valid = value in choices
        requirement = f"one of {choices}"
    if not is_valid:
        raise ValueError(f"{key} must be {requirement}, got {value!r}")


def _validate_widths(config: Architecture) -> None:
    if config.hidden_size % (2 * config.num_attention_heads):
        raise ValueError(
            f"hidden_size ({config.hidden_size}) must be a multiple of 2 * num_attention_heads "
            f"({config.num_attention_heads})"
        )
    if config.intermediate_size < config.hidden_size:
        raise ValueError(
            f"intermediate_size ({config.intermediate_size}) must be >= hidden_size ({config.hidden_size})"
        )
    for name, width, stage_count in (
        ("the head size (hidden_size / num_attention_heads)", config.head_size, config.n_qkv_rotations),
        ("hidden_size", config.hidden_size, config.n_mixer_rotations),
        ("intermediate_size", config.intermediate_size, config.ffn_n_rotations),
    ):
        multiple = 2 * max(compute_strides(width, min(stage_count, 64)), default=1)
        if width % multiple:
            raise ValueError(f"{name} is {width}, but a cascade of {stage_count} stages needs a multiple of {multiple}")


def _validate_extensions(config: Architecture) -> None:
    if config.pair_rows and (config.pair_rows % 2 or config.pair_rows < 4):
        raise ValueError(f"pair_rows must be even and >= 4, or 0, got {config.pair_rows}")
    if config.pair_rows and (config.hidden_size % 4 or config.vocab_size > MAX_BIGRAM_VOCAB_SIZE):
        raise ValueError(
            f"pair_rows needs hidden_size ({config.hidden_size}) to be a multiple of 4, "
            f"and vocab_size ({config.vocab_size}) <= {MAX_BIGRAM_VOCAB_SIZE}"
        )
    if config.has_phase_offsets and config.is_causal:
        raise ValueError(
            "pair_rows, repeat_rows and place_rows need is_causal=False, because a key-value cache stores no token ids"
        )
    if config.token_radii and config.is_causal:
        raise ValueError("token_radii needs is_causal=False, because the language-model head reads only the phases")
    if config.exact_word_size % 2 or config.exact_word_size >= config.hidden_size:
        raise ValueError(
            f"exact_word_size must be even and < hidden_size ({config.hidden_size}), got {config.exact_word_size}"
        )
    if config.exact_word_size and not config.head_width:
        raise ValueError(f"exact_word_size ({config.exact_word_size}) needs a head_width > 0")


def replace_surrogates(text: str) -> str:
    """Join surrogate pairs, and replace each lone surrogate with U+FFFD. Tokenizers reject surrogates."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def tokenize_texts[Row: Sized](
    tokenize_batch: Callable[[list[str]], list[Row]],
    texts: Sequence[str],
    max_tokens: int,
    *,
    prompt: str = "",
    truncate_left: bool = False,
    characters_per_token: int = CHARACTERS_PER_TOKEN,
) -> list[Row]:
    """Return the ids of `prompt + text` for each text, tokenizing no more of a long text than `max_tokens` requires.

    `tokenize_batch` must neither pad nor truncate, and the caller truncates the result. A row holds either all ids of
    its text, or more than `max_tokens` ids from its start (from its end with `truncate_left`).
    `characters_per_token` sizes the first window. It affects the time and the row length, but not the retained ids.
    """

    def tokenize_windows(batch: Sequence[str], length: int) -> list[Row]:
        window = slice(-length, None) if truncate_left else slice(length)
        return tokenize_batch([replace_surrogates(prompt + text[window]) for text in batch])

    initial_length = max_tokens * characters_per_token
    rows = tokenize_windows(texts, initial_length)
    for index, text in enumerate(texts):
        length = initial_length
        # Whitespace and control characters yield no tokens, so a window can hold too few. The margin keeps the word
        # that the window splits, and a prompt before a left-truncated text, out of the retained ids.
        while length < len(text) and len(rows[index]) <= max_tokens + _TOKEN_MARGIN + len(prompt):
            length *= 4
            (rows[index],) = tokenize_windows([text], length)
    return rows
