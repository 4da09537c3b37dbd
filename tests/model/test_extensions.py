"""The optional phase offsets and head, on every backend, compared with formulas.py."""

import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import grt
from grt import GRTConfig, GRTForCausalLM, GRTModel
from grt.checkpoints.fingerprint import compute_fingerprint

from .small_model import (
    IDS,
    MASK,
    OPTIONS,
    SMALL_CONFIG,
    TEXTS,
    compute_expected,
    compute_expected_for_texts,
    randomize_weights,
    remove_padding,
)


def test_phase_offsets_match_explicit_values(tiny_model):
    model = tiny_model(**SMALL_CONFIG, **OPTIONS)
    bigrams = model.pair_turns
    key = 4 * 2**20 + 5
    row = 60 + key % 59
    bigrams.keys[row] = key
    bigrams.codes[row] = 0xF1
    bigrams.row_steps[row] = 2.0
    bigrams.keys[5] = 5  # the bigram (0, 5), which padding before a text must not form
    ids = torch.tensor([[0, 5, 4, 9, 5, 5, 5, 4, 5, 1]])
    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 1, 1, 1, 1]])
    rows = {name: indices[mask.bool()].tolist() for name, indices in model.compute_offset_indices(ids, mask).items()}
    assert rows == {
        "pair_turns": [-1, -1, row, -1, -1, -1, row, -1],
        "repeat_turns": [0, 0, 1, 2, 2, 1, 2, 0],
        "place_turns": [0, 1, 1, 2, 2, 2, 2, 2],
    }
    assert bigrams(torch.tensor([row, -1])).tolist() == [[-13.0] * 8 + [15.0] * 8, [0.0] * 16]


def test_head_matches_explicit_values(tiny_model):
    head = tiny_model(**SMALL_CONFIG, head_width=4, exact_word_size=2).head
    head.words.stems[3] = -1
    head.words.multipliers[0] = 1234567891
    codes = [7, (4 * 1000003 + 4 * 2999999) % (2**31 - 1), 7, 4 * 1000003]
    weights = [2 / (1 + count) * (1 + n / 4) ** -0.2 for n, count in enumerate([2, 1, 2, 1])]
    angles = [2 * math.pi * (code * 1234567891 % (2**31 - 1)) / (2**31 - 1) for code in codes]
    e = torch.tensor(weights) @ torch.tensor([[math.cos(angle), math.sin(angle)] for angle in angles])
    x = F.normalize(torch.randn(32), dim=0)
    parts = F.normalize(x[:30], dim=0) * 0.5 * 0.75**0.5, e / (e @ e + 1).sqrt() * 0.5
    assert_close(head(x[None], torch.tensor([[7, 3, 7, 3]]), torch.ones(1, 4))[0], F.normalize(torch.cat(parts), dim=0))


@given(
    id_rows=st.lists(st.lists(st.integers(-4, 11), min_size=12, max_size=12), min_size=1, max_size=3),
    disabled=st.sets(st.sampled_from(["pair_rows", "repeat_rows", "place_rows", "exact_word_size", "token_radii"])),
)
def test_all_options_and_paddings_match_formulas(tiny_model, kernel_mode, id_rows, disabled):
    model = randomize_weights(tiny_model(**SMALL_CONFIG, **OPTIONS | dict.fromkeys(disabled, 0)))
    ids = torch.tensor(id_rows)
    with torch.no_grad():
        actual = model(ids.where(ids >= 0, ids * 10**6), ids >= 0).pooler_output
        assert_close(actual.double(), compute_expected(model, remove_padding(ids, ids >= 0)), atol=1e-5, rtol=0)


def test_zero_length_batch_gives_zero_vectors(model, kernel_mode):
    assert torch.equal(model(torch.empty(2, 0)).pooler_output, torch.zeros(2, 32))


def test_gradients_match_formulas(model, kernel_mode):
    weights = list(model.parameters())
    target = torch.randn(2, 32)
    actual = torch.autograd.grad(model(IDS, MASK).pooler_output, weights, target)
    expected = torch.autograd.grad(compute_expected(model, remove_padding(IDS, MASK)), weights, target.double())
    assert all(gradient.any() for gradient in actual)
    assert_close(actual, expected, atol=2e-5, rtol=1e-3)


def test_empty_text_keeps_gradients_finite(model):
    model(IDS, MASK * torch.tensor([[1], [0]])).pooler_output.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.slow
def test_compiles_as_one_graph(model):
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compiled(IDS, MASK).pooler_output, model(IDS, MASK).pooler_output)


def test_inputs_embeds_require_input_ids(model, kernel_mode):
    embeds = model.get_input_embeddings()(IDS)
    expected = model(IDS, MASK).pooler_output
    assert_close(model(IDS, MASK, inputs_embeds=embeds).pooler_output, expected)
    assert not model(IDS, MASK, inputs_embeds=embeds.flip(1)).pooler_output.allclose(expected, atol=1e-2)
    with pytest.raises(ValueError, match="pass input_ids"):
        model(inputs_embeds=embeds)
    with pytest.raises(ValueError, match="batch, length"):
        model(IDS, inputs_embeds=embeds[:, 1:])
    with pytest.raises(ValueError, match="Token id 12"):
        model(IDS + 1, inputs_embeds=embeds)


def test_causal_model_with_head_and_cache(tiny_model):
    language_model = tiny_model(GRTForCausalLM, vocab_size=12, head_width=16, exact_word_size=8)
    model = randomize_weights(language_model.model)
    start = model(IDS[:, :6], use_cache=True)
    assert_close(start.pooler_output.double(), compute_expected(model, IDS[:, :6]), atol=1e-5, rtol=0)
    rest = model(IDS[:, 6:], cache=start.cache)
    assert rest.pooler_output is None  # it would describe only the new tokens
    assert_close(rest.last_hidden_state, model(IDS).last_hidden_state[:, 6:], atol=2e-5, rtol=0)
    language_model.resize_token_embeddings(13)
    assert language_model(IDS + 1).logits.shape == (2, 10, 13)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("conversion", ["loading", "casting", "autocast"])
def test_half_precision(model, checkpoint_directory, kernel_mode, dtype, conversion):
    half = grt.load(
        checkpoint_directory, device="cpu", model_kwargs={"dtype": dtype} if conversion == "loading" else None
    )
    with torch.autocast("cpu", dtype, enabled=conversion == "autocast"):
        vectors = (half.to(dtype) if conversion == "casting" else half).encode(TEXTS, convert_to_tensor=True)
    assert vectors.dtype == (torch.float32 if conversion == "autocast" else dtype) and not vectors[1].any()
    assert (
        F.cosine_similarity(vectors.double(), torch.tensor(compute_expected_for_texts(model, TEXTS)))[[0, 2, 3]].min()
        > 0.999
    )
    for name, table in half.transformers_model.named_buffers():
        if not (original := model.get_buffer(name)).is_floating_point():
            assert_close(table, original)


def test_float16_weights_load_as_float32(checkpoint_directory):
    stored = {
        k: w.half() if w.is_floating_point() else w.clone()
        for k, w in load_file(checkpoint_directory / "model.safetensors").items()
    }
    save_file(stored, checkpoint_directory / "model.safetensors")
    loaded = grt.load(checkpoint_directory, device="cpu").transformers_model.state_dict()
    assert_close(loaded, {k: w.float() if w.is_floating_point() else w for k, w in stored.items()}, atol=0, rtol=0)


def test_rejects_missing_table(checkpoint_directory):
    stored = {
        k: w.clone()
        for k, w in load_file(checkpoint_directory / "model.safetensors").items()
        if k != "pair_turns.codes"
    }
    save_file(stored, checkpoint_directory / "model.safetensors")
    with pytest.raises(OSError, match=r"lacks 1 weights: pair_turns\.codes"):
        grt.load(checkpoint_directory)


def test_encode_applies_head_once(model, checkpoint_directory, kernel_mode):
    encoder = grt.load(checkpoint_directory, device="cpu")
    calls = []
    expected = compute_expected_for_texts(model, TEXTS)
    encoder.transformers_model.head.register_forward_hook(lambda *_: calls.append(1))
    assert_allclose(encoder.encode(TEXTS), expected, atol=1e-5)
    assert len(calls) == 1
    assert_allclose(encoder.encode(TEXTS, truncate_dim=8), expected[:, :8], atol=1e-5)
    encoder.tokenizer.padding_side = "left"
    assert_allclose(encoder.encode(TEXTS), expected, atol=1e-5)


def test_excluded_prompt_does_not_affect_exact_words(checkpoint_directory):
    encoder = grt.load(checkpoint_directory, device="cpu")
    encoder[1].include_prompt = False
    prompted, plain = (encoder.encode(TEXTS, prompt=prompt) for prompt in ("h i ", None))
    assert_allclose(prompted[:, 24:], plain[:, 24:], atol=1e-6)
    assert not np.allclose(prompted[:, :24], plain[:, :24], atol=1e-3)


def test_sentence_transformer_backward_reaches_all_parameters(checkpoint_directory):
    encoder = grt.load(checkpoint_directory, device="cpu")
    encoder(encoder.preprocess(TEXTS))["sentence_embedding"].sin().sum().backward()
    assert all(weight.grad.any() for weight in encoder.parameters())


def test_resize_token_embeddings(model, tmp_path):
    before = model(IDS, MASK).pooler_output
    model.resize_token_embeddings(14)
    model.save_pretrained(tmp_path)
    resized = GRTModel.from_pretrained(tmp_path)
    assert_close(resized(IDS, MASK).pooler_output, before)
    assert resized.head.words.stems[12:].tolist() == [12, 13]
    assert_close(resized(IDS + 2).pooler_output.double(), compute_expected(resized, IDS + 2), atol=1e-5, rtol=0)
    resized.resize_token_embeddings(10)
    assert len(resized.head.words.stems) == len(resized.head.words.log_weights) == 10


def test_fingerprint_covers_tables_and_exact_word_share(checkpoint_directory):
    encoder = grt.load(checkpoint_directory)
    fingerprints = {compute_fingerprint(encoder)}
    encoder.transformers_model.pair_turns.codes[0, 0] += 1
    fingerprints.add(compute_fingerprint(encoder))
    encoder.config.exact_word_share = 0.5
    assert len(fingerprints | {compute_fingerprint(encoder)}) == 3


ROUND_TRIP_SCRIPT = """
import json, torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel, AutoTokenizer

checkpoint_directory, *texts = sys.argv[1:]
SentenceTransformer(checkpoint_directory, trust_remote_code=True).save("copy", create_model_card=False)
inputs = AutoTokenizer.from_pretrained("copy", trust_remote_code=True)(texts, padding=True, return_tensors="pt")
pooled = AutoModel.from_pretrained("copy", trust_remote_code=True)(**inputs).pooler_output
print(json.dumps([pooled.tolist(), SentenceTransformer("copy", trust_remote_code=True).encode(texts).tolist()]))
initialized = AutoModel.from_config(AutoConfig.from_pretrained("copy", trust_remote_code=True), trust_remote_code=True)
assert torch.equal(initialized.head.direct.weight, torch.eye(24, 32)) and (initialized.pair_turns.keys == -1).all()
"""


@pytest.mark.slow
def test_save_and_load_without_package(model, checkpoint_directory, run_without_package):
    for vectors in json.loads(run_without_package(ROUND_TRIP_SCRIPT, checkpoint_directory, *TEXTS).stdout):
        assert_allclose(vectors, compute_expected_for_texts(model, TEXTS), atol=1e-5)


@pytest.mark.slow
def test_onnx_export_matches_formulas(model, checkpoint_directory):
    onnxruntime = pytest.importorskip("onnxruntime")
    grt.export_onnx(grt.load(checkpoint_directory, device="cpu"), checkpoint_directory / "grt.onnx")
    session = onnxruntime.InferenceSession(checkpoint_directory / "grt.onnx")
    for ids, mask in ((IDS, MASK), (IDS, MASK * 0), (IDS[:1, :1], MASK[:1, :1])):
        (actual,) = session.run(None, {"input_ids": np.where(mask, ids, -7), "attention_mask": mask.numpy()})
        assert_allclose(actual, compute_expected(model, remove_padding(ids, mask)).detach(), atol=1e-5)


@pytest.mark.parametrize(
    "setting",
    [
        {"pair_rows": 2},
        {"pair_rows": 7},
        {"pair_rows": 4, "vocab_size": 2**20 + 1},
        {"pair_rows": 4, "hidden_size": 2, "num_attention_heads": 1},
        {"pair_rows": 4, "is_causal": True},
        {"repeat_rows": 2, "is_causal": True},
        {"token_radii": True, "is_causal": True},
        {"token_radii": "yes"},
        {"place_rows": -1},
        {"exact_word_size": 8},
        {"exact_word_size": 7, "head_width": 4},
        {"exact_word_size": 256, "head_width": 4},
        {"exact_word_share": 1.0},
    ],
    ids=str,
)
def test_rejects_invalid_config(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        GRTConfig(**{"is_causal": False} | setting)
