"""GRTModel as a transformers model, and its input validation."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.nn.utils.parametrize import register_parametrization
from torch.testing import assert_close

from grt import CircularPooling, GRTConfig, GRTForCausalLM, GRTModel

IDS = torch.tensor([[3, 9, 27, 4, 11], [8, 8, 41, 0, 0]])
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])


def compute_gradients(model, forward=None):
    model.zero_grad()
    (model if forward is None else forward)(IDS, MASK).last_hidden_state.sin().sum().backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("causal", [False, True])
@given(
    masks=st.lists(st.lists(st.booleans(), min_size=9, max_size=9), min_size=1, max_size=4),
    padding_id=st.integers(-200, 200),
)
def test_states_are_independent_of_padding_and_batch(tiny_model, kernel_mode, causal, masks, padding_id):
    model = tiny_model(is_causal=causal)
    mask = torch.tensor(masks)
    ids = torch.randint(50, mask.shape).masked_fill(~mask, padding_id)
    batch_states = model(ids, mask).last_hidden_state
    assert not batch_states[~mask].any()
    for row, row_mask, states in zip(ids, mask, batch_states, strict=True):
        assert_close(states[row_mask], model(row[row_mask][None]).last_hidden_state[0], atol=2e-5, rtol=0)


def test_inputs_embeds(tiny_model, kernel_mode):
    model = tiny_model()
    embeds = model.get_input_embeddings()(IDS).masked_fill(MASK[..., None] == 0, torch.nan)
    assert_close(model(inputs_embeds=embeds, attention_mask=MASK)[0], model(IDS, MASK)[0])


@pytest.mark.parametrize("causal", [False, True])
def test_hidden_states_and_attentions(tiny_model, kernel_mode, causal):
    model = tiny_model(is_causal=causal)
    last, states, attentions = model(IDS, MASK, output_hidden_states=True, output_attentions=True, return_dict=False)
    assert_close(last, model(IDS, MASK).last_hidden_state)
    assert len(states) == 3 and states[-1] is last
    assert_close(states[0][0, 0], model.get_input_embeddings()(IDS)[0, 0])
    weights = torch.stack(attentions)
    assert_close(weights.sum(-1), MASK[:, None].float().expand(2, 2, 2, 5))
    assert not weights[:, 1, ..., 3:].any()
    assert weights.triu(1).any() != causal


def test_attention_dropout_applies_only_in_training(tiny_model, kernel_mode):
    model = tiny_model(attention_dropout=0.5)
    assert torch.equal(model(IDS)[0], model(IDS)[0])
    assert not torch.equal(model.train()(IDS)[0], model(IDS)[0])


def test_all_parameters_get_gradients_with_and_without_checkpointing(tiny_model, kernel_mode):
    model = tiny_model().train()
    expected = compute_gradients(model)
    assert all(gradient.any() for gradient in expected.values())
    model.activation_checkpointing_enable()
    assert_close(compute_gradients(model), expected)


@pytest.mark.slow
def test_compiles_as_one_graph(tiny_model, kernel_mode):
    model = tiny_model(num_hidden_layers=1, is_causal=False)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(compute_gradients(model, compiled), compute_gradients(model), atol=1e-4, rtol=1e-4)


def test_data_edits_take_effect(tiny_model, kernel_mode):
    model = tiny_model()
    unused_model = tiny_model()
    with torch.inference_mode():
        model(IDS)
    for weight in (*model.parameters(), *unused_model.parameters()):
        weight.data += 0.1
    with torch.inference_mode():
        assert torch.equal(model(IDS)[0], unused_model(IDS)[0])


@pytest.mark.parametrize("gate_mode", ["bounded_depth", "free", "none"])
@pytest.mark.parametrize("causal", [False, True])
def test_inference_matches_training(tiny_model, kernel_mode, gate_mode, causal):
    model = tiny_model(residual_gate_mode=gate_mode, is_causal=causal)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    assert_close(torch.no_grad()(model)(IDS, MASK)[0], model(IDS, MASK)[0], atol=2e-5, rtol=0)


def list_executed_operators(model, **options):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(IDS, MASK, **options)
    return {event.name.rpartition("::")[2] for event in profile.events()}


@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.ffn.register_forward_hook(lambda *_: None),
        lambda block: block.norm1.register_forward_pre_hook(lambda *_: None),
        lambda block: setattr(block.mixer, "forward", block.mixer.forward),
        lambda block: setattr(block, "ffn", torch.nn.Sequential(block.ffn)),
        lambda block: register_parametrization(block.mixer, "angles", torch.nn.Identity()),
        lambda block: setattr(block.attention.train(), "dropout", 0.5),
    ],
    ids=["hook", "pre-hook", "wrapped", "replaced", "parametrized", "dropout"],
)
def test_block_is_fused_unless_a_layer_is_modified(tiny_model, monkeypatch, change):
    monkeypatch.setenv("GRT_KERNELS", "require")
    model = tiny_model(num_hidden_layers=1)
    assert "encode" in list_executed_operators(model)
    assert "block" in list_executed_operators(model, output_hidden_states=True)
    change(model.blocks[0])
    assert not {"block", "encode"} & list_executed_operators(model)


def test_eval_resets_a_submodule_in_training_mode(tiny_model):
    model = tiny_model()
    model.blocks[1].attention.train()
    assert not any(module.training for module in model.eval().modules())


def test_initial_values(tiny_model):
    model = tiny_model(GRTForCausalLM, num_hidden_layers=4, coupling_init_scale=0.01)
    block = model.model.blocks[0]
    assert 0.55 + 0.45 * block.res_gate_ffn.tanh().item() == pytest.approx(0.5)
    assert F.softplus(block.ffn.expand_scales).mean().item() == pytest.approx(1, abs=0.005)
    assert F.softplus(model.lm_head.output_scale).item() == pytest.approx(30)
    assert block.attention.q_coupling.diagonal(dim1=-2, dim2=-1).mean().item() == pytest.approx(0.1, abs=0.01)
    assert model.model.pos_encoding.log_freqs[8].exp().item() == pytest.approx(0.01)


def test_resize_token_embeddings(tiny_model, tmp_path):
    model = tiny_model(GRTForCausalLM)
    before = model(IDS).logits
    model.resize_token_embeddings(53)
    model.save_pretrained(tmp_path)
    after = GRTForCausalLM.from_pretrained(tmp_path)(IDS).logits
    assert after.shape[-1] == 53
    assert_close(after[..., :50], before)


@pytest.mark.parametrize(
    ("new_num_tokens", "multiple", "vocab_size"), [(53, 64, 64), (None, 8, 56), (64, 8, 64), (3, 4, 4)]
)
def test_resize_pads_to_multiple(tiny_model, new_num_tokens, multiple, vocab_size):
    model = tiny_model()
    embedding = model.resize_token_embeddings(new_num_tokens, pad_to_multiple_of=multiple)
    assert len(embedding.phase_angles) == len(embedding.log_magnitude) == model.config.vocab_size == vocab_size


def test_mean_resizing_uses_mean_direction(tiny_model):
    model = tiny_model()
    model.embedding.phase_angles.data[0::2] = 3.0
    model.embedding.phase_angles.data[1::2] = 3.2 - 2 * torch.pi
    assert_close(model.resize_token_embeddings(51, mean_resizing=True).phase_angles[50], torch.full((16,), 3.1))


def test_pooling(kernel_mode):
    hidden = torch.tensor([[[3.0, 0, 0, 1], [0, 1, 0, 1], [9, 9, 9, 9]]]).expand(2, 3, 4)
    features = {"token_embeddings": hidden, "attention_mask": torch.tensor([[1, 1, 0], [0, 0, 0]])}
    for mode, vector in (("circular", [1.0, 1, 0, 1]), ("mean", [3.0, 1, 0, 2])):
        pooled = CircularPooling(4, mode)(features)["sentence_embedding"]
        assert_close(pooled, F.normalize(torch.tensor([vector, [0.0] * 4])))
    without_prompt = CircularPooling(4, include_prompt=False)(features | {"prompt_length": 1})["sentence_embedding"]
    assert_close(without_prompt[0], F.normalize(hidden[0])[1])
    with pytest.raises(ValueError, match="pooling_mode"):
        CircularPooling(4, "max")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.tensor([[1, 50]])}, "Token id 50 is outside 0 to 49"),
        ({"input_ids": torch.tensor([[-1, 5]])}, "Token id -1"),
        ({"input_ids": torch.ones(1, 65, dtype=torch.long)}, "max_position_embeddings is 64"),
        ({"input_ids": IDS, "attention_mask": MASK[:, 1:]}, "attention_mask has shape"),
        ({"input_ids": IDS[0]}, "batch, length"),
        ({"inputs_embeds": torch.ones(1, 2, 30)}, "batch, length"),
        ({}, "exactly one"),
    ],
)
def test_rejects_invalid_inputs(tiny_model, kernel_mode, inputs, message):
    with pytest.raises(ValueError, match=message):
        tiny_model()(**inputs)


@pytest.mark.parametrize(
    "setting",
    [
        {"hidden_size": 250},
        {"hidden_size": 0},
        {"hidden_size": 144},
        {"intermediate_size": 128},
        {"intermediate_size": 1000},
        {"num_hidden_layers": 1.5},
        {"residual_gate_mode": "open"},
        {"pos_freq_base": 0},
        {"ffn_n_experts": 2},
        {"ouroboros_passes": 2},
        {"d_model": 64, "hidden_size": 128},
    ],
    ids=str,
)
def test_rejects_invalid_config(setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))}|head size"):
        GRTConfig(**setting)


def test_legacy_and_unknown_config_keys(tmp_path):
    legacy = {"d_model": 64, "n_heads": 2, "n_blocks": 3, "d_ff": 128, "max_seq_len": 99, "initializer_range": 0.02}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "grt", **legacy}))
    config = GRTConfig.from_pretrained(tmp_path)
    sizes = config.num_attention_heads, config.num_hidden_layers, config.intermediate_size
    assert (config.hidden_size, *sizes, config.max_position_embeddings, config.initializer_range) == (*legacy.values(),)


def test_rejects_corrupt_checkpoints(tiny_model, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(OSError, match="truncated or damaged"):
        GRTModel.from_pretrained(tmp_path)
    save_file(weights | {"final_norm.scale": torch.ones(4)}, path)
    with pytest.raises(RuntimeError, match="mismatched"):
        GRTModel.from_pretrained(tmp_path)
    del weights["blocks.1.mixer.angles"]
    save_file(weights, path)
    with pytest.raises(OSError, match=r"lacks 1 weights: blocks\.1\.mixer\.angles"):
        GRTModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["output_scale", "model.output_scale"])
def test_ignores_top_level_output_scale(tiny_model, tmp_path, name):
    model = tiny_model(GRTForCausalLM, output_scale_init=7.0)
    model.save_pretrained(tmp_path)
    weights = {key: weight.clone() for key, weight in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights | {name: torch.tensor(1.0)}, tmp_path / "model.safetensors")
    assert_close(GRTForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    assert not any(GRTModel.from_pretrained(tmp_path, output_loading_info=True)[1].values())


def test_published_architecture_has_no_buffers(tiny_model):
    assert not list(tiny_model(GRTForCausalLM, learnable_rope=False).buffers())


def test_large_table_gradient_matches_indexing(tiny_model):
    embedding = tiny_model(vocab_size=70_000).embedding
    weights = torch.randn(2, 5, 16)
    actual = embedding.look_up(IDS)[0]
    expected = embedding.phase_angles[IDS]
    assert "HugePageEmbedding" in actual.grad_fn.name()
    assert_close(*(torch.autograd.grad(rows, embedding.phase_angles, weights) for rows in (actual, expected)))
