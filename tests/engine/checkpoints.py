"""Random checkpoints and the conformance cases, written and read without torch."""

import json
import math
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from grt.engine.checkpoint import read_config
from grt.engine.native import NativeModel
from grt.engine.weights import read_weights
from grt.shared_grt import CONFIG_DEFAULTS

CONFORMANCE = Path(__file__).parents[1] / "conformance"
BOUNDS = {"minimal": 1e-5, "every-option": 1e-5, "published-layout": 1e-5, "causal-lm": 1e-5, "bidirectional": 5e-5}
INT16_BOUND = math.sqrt(2e-4)  # the distance between unit vectors at a cosine of 0.9999
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrstuvwxyz:.", *(f"##{letter}" for letter in "abcdefgh")]
SMALL = {
    "model_type": "grt",
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
    "intermediate_size": 64,
    "n_qkv_rotations": 3,
    "ffn_n_rotations": 5,
    "max_position_embeddings": 512,
    "is_causal": False,
}
EXTENDED = {"pair_rows": 400, "repeat_rows": 3, "place_rows": 4, "head_width": 70, "exact_word_size": 10}


def load_conformance_case(name):
    """Return the weights, each text's ids, and the expected vectors and token states."""
    case = load_file(CONFORMANCE / name / "expected.safetensors")
    mask = case["attention_mask"].astype(bool)
    rows = [ids[text_mask].tolist() for ids, text_mask in zip(case["input_ids"], mask, strict=True)]
    return load_weights(CONFORMANCE / name), rows, case["sentence_embedding"], case["last_hidden_state"][mask]


def load_weights(directory):
    return read_weights(directory, read_config(directory))


def run_native_model(weights, variant, rows):
    vectors = np.empty((len(rows), weights.config["hidden_size"]), np.float32)
    states = np.empty((sum(map(len, rows)), weights.config["hidden_size"]), np.float32)
    NativeModel(weights, variant).encode(rows, vectors, states=states)
    return vectors, states


def assert_close(actual, expected, bound, variant=""):
    assert actual.shape == expected.shape
    bound = INT16_BOUND if variant.endswith("_int16") else bound
    assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected), variant


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | changes)


def _get_block_shapes(resolved):
    hidden = resolved["hidden_size"]
    heads = resolved["num_attention_heads"]
    intermediate_size = resolved["intermediate_size"]
    size = hidden // heads
    group = math.gcd(hidden // 2, 16)
    stages = resolved["n_qkv_rotations"]
    norms = ["norm1", "norm_ffn", *["post_norm_attn", "post_norm_ffn"] * resolved["peri_ln"]]
    norms += ["res_norm_block"] * (resolved["residual_norm_mode"] == "pearlnorm")
    shapes = {}
    for name in "qkvo":
        shapes[f"attention.{name}_angles"] = stages, heads, size // 2
        shapes[f"attention.{name}_scales"] = stages, heads, size
        shapes[f"attention.{name}_coupling"] = stages, heads, 2 * size, size // 2
    if stages := resolved["n_mixer_rotations"]:
        norms.append("norm_mixer")
        shapes |= {"mixer.angles": (stages, hidden // 2), "mixer.scales": (stages, hidden)}
        shapes["mixer.coupling"] = stages, hidden // 2 // group, 4 * group, group
    for name in ("expand", "contract"):
        shapes[f"ffn.{name}_angles"] = resolved["ffn_n_rotations"], intermediate_size // 2
        shapes[f"ffn.{name}_scales"] = resolved["ffn_n_rotations"], intermediate_size
    if resolved["residual_gate_mode"] != "none":
        shapes |= {f"res_gate_{name}": () for name in ("attn", "mixer", "ffn")}
    return shapes | {f"{name}.scale": (hidden,) for name in norms}


def make_random_weights(config, coupling_std=0.3):
    resolved = CONFIG_DEFAULTS | config
    random = np.random.default_rng(0)
    vocabulary = resolved["vocab_size"]
    hidden = resolved["hidden_size"]
    width = resolved["head_width"]
    words = resolved["exact_word_size"]
    pairs = hidden // 2
    integers = {}
    shapes = {"embedding.phase_angles": (vocabulary, pairs), "embedding.log_magnitude": (vocabulary,)}
    shapes |= {"final_norm.scale": (hidden,)} | (
        {"pos_encoding.log_freqs": (pairs,)} if resolved["learnable_rope"] else {}
    )
    for index in range(resolved["num_hidden_layers"]):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in _get_block_shapes(resolved).items()}
    shapes |= {
        f"{name}_turns.angles": (resolved[f"{name}_rows"], pairs)
        for name in ("repeat", "place")
        if resolved[f"{name}_rows"]
    }
    if rows := resolved["pair_rows"]:
        shapes |= {"pair_turns.row_steps": (rows,), "pair_turns.column_steps": (pairs,)}
        keys = np.full(rows, -1)
        half_row_count = rows // 2
        for index, key in enumerate(random.integers(vocabulary, size=(3 * rows, 2)) @ [2**20, 1]):
            keys[key % half_row_count if index % 2 else half_row_count + key % (half_row_count - 1)] = key
        integers |= {
            "pair_turns.keys": keys,
            "pair_turns.codes": random.integers(256, size=(rows, pairs // 2), dtype="u1"),
        }
    if width:
        shapes |= {"head.direct.weight": (hidden - words, hidden), "head.expand.weight": (width, hidden)}
        shapes |= {"head.expand.bias": (width,), "head.contract.weight": (hidden - words, width)}
        shapes["head.contract.bias"] = (hidden - words,)
    if words:
        shapes |= {"head.words.log_weights": (vocabulary,), "head.words.softness": ()}
        integers["head.words.stems"] = random.integers(-8, 12, vocabulary, np.int32).clip(-1)
        integers["head.words.multipliers"] = random.integers(1, 2**31 - 1, words // 2)

    def draw_weight(name, shape):
        distributions = {"phase_angles": (0, 2), "log_freqs": (-3, 1), "scales": (0.54, 0.1), "scale": (1, 0.1)}
        mean, std = (distributions | {"coupling": (0, coupling_std)}).get(
            next((suffix for suffix in (*distributions, "coupling") if name.endswith(suffix)), ""), (0, 0.4)
        )
        return np.asarray(random.normal(mean, std, shape), np.float32)

    weights = {name: draw_weight(name, shape) for name, shape in shapes.items()} | integers
    if resolved["token_radii"]:
        table_shape = shapes["embedding.phase_angles"]
        weights["embedding.phase_angles"] = random.integers(-128, 128, table_shape, np.int8)
        weights["embedding.phase_step"] = np.asarray(np.pi / 128, np.float32)
        weights["embedding.radius_codes"] = random.integers(1, 256, table_shape, np.uint8)
    return weights


def write_checkpoint(directory, coupling_std=0.3, half_phases=False, **config):
    """Write a checkpoint without modules.json, whose tokenizer has single letters and adds [CLS] and [SEP]."""
    write_json(directory / "config.json", SMALL | config)
    weights = make_random_weights(SMALL | config, coupling_std)
    if half_phases:
        weights["embedding.phase_angles"] = weights["embedding.phase_angles"].astype(np.float16)
    save_file(weights, directory / "model.safetensors")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": index, "content": word, **flags} for index, word in enumerate(WORDS[:4])],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": False,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: index for index, word in enumerate(WORDS)},
        },
    }
    write_json(directory / "tokenizer.json", tokenizer)
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    write_json(directory / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", **special})
    return directory


@st.composite
def generate_configs(draw):
    """Generate options for write_checkpoint: every model option, at sizes that no SIMD width divides."""
    heads = draw(st.integers(1, 3))
    size = draw(st.sampled_from([2, 4, 6, 8, 24, 32, 40]))
    hidden = heads * size
    causal = draw(st.booleans())
    intermediate_size = draw(st.sampled_from([hidden, hidden + 2, 3 * hidden, 1 << hidden.bit_length(), 256]))

    def draw_stage_count(width, min_count=1):
        """Draw a stage count. Unless `width` is a power of two, the largest stride must divide it."""
        return draw(st.integers(min_count, 9 if width.bit_count() == 1 else (width & -width).bit_length() - 1))

    config = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "intermediate_size": intermediate_size,
        "num_hidden_layers": draw(st.sampled_from([1, 2, 0])),
        "n_qkv_rotations": draw_stage_count(size),
        "n_mixer_rotations": draw_stage_count(hidden, 0),
        "ffn_n_rotations": draw_stage_count(intermediate_size),
        "is_causal": causal,
        "learnable_rope": draw(st.booleans()),
        "peri_ln": draw(st.booleans()),
        "residual_gate_mode": draw(st.sampled_from(["bounded_depth", "bounded", "free", "none"])),
        "residual_norm_mode": draw(st.sampled_from(["none", "pearlnorm"])),
        "half_phases": draw(st.booleans()),
        "head_width": draw(st.sampled_from([0, 5, 64, 130])),
    }
    if config["head_width"]:
        config["exact_word_size"] = 2 * draw(st.integers(0, hidden // 2 - 1))
    if not causal:
        config["pair_rows"] = 0 if hidden % 4 else draw(st.sampled_from([400, 4, 0]))
        config |= {"repeat_rows": draw(st.integers(0, 3)), "place_rows": draw(st.integers(0, 9))}
        config["token_radii"] = draw(st.booleans())
    return config


@st.composite
def generate_batches(draw):
    """Generate rows of ids, with lengths on both sides of each tile size and chunk size."""
    lengths = st.integers(0, 70) | st.sampled_from([0, 1, 15, 16, 17, 32, 33, 129, 385])
    random = np.random.default_rng(draw(st.integers(0, 99)))
    return [random.integers(len(WORDS), size=n).tolist() for n in draw(st.lists(lengths, min_size=1, max_size=7))]
