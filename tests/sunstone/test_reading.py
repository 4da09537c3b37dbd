"""Compares extracted states with `output_hidden_states` of each prompt run separately."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from grt.sunstone import Backbone, StateTap, create_default_config, read_states
from grt.sunstone.cpu_attention import compute_attention_per_head
from grt.sunstone_head import SunstoneConfig, View

IMAGE_TOKEN_ID = 5
VIEWS = tuple(View(layer, pooling) for layer in (0, 2, 3, 4) for pooling in ("mean", "last"))
CONFIG = SunstoneConfig("any", VIEWS, VIEWS)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
TEXT_CONFIG = SIZES | {
    "vocab_size": 40,
    "num_hidden_layers": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEXT_CONFIG |= {"initializer_range": 0.2}


def make_gemma():
    text = TEXT_CONFIG | {
        "head_dim": 16,
        "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 6,
        "num_kv_shared_layers": 2,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 40,
        "use_bidirectional_attention": "vision",
    }
    vision = SIZES | {"num_hidden_layers": 1, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
    vision |= {"position_embedding_size": 8}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN_ID)

    def make_image_inputs(rows):
        position_ids = torch.full((1, 24, 2), -1)
        position_ids[0, : rows * 8] = torch.cartesian_prod(torch.arange(4), torch.arange(rows * 2))
        return {"pixel_values": torch.rand(1, 24, 12), "image_position_ids": position_ids}

    return transformers.Gemma4ForConditionalGeneration(config), make_image_inputs


def make_qwen():
    text = TEXT_CONFIG | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN_ID)

    def make_image_inputs(rows):
        return {"pixel_values": torch.rand(rows * 8, 24), "image_grid_thw": torch.tensor([[1, rows * 2, 4]])}

    return transformers.Qwen2_5_VLForConditionalGeneration(config), make_image_inputs


@pytest.fixture(scope="module", params=[make_gemma, make_qwen])
def model_and_prompts(request):
    """Return a model, and unbatched image and text prompts of different lengths."""
    torch.manual_seed(0)
    model, make_image_inputs = request.param()
    images = []
    for rows in (1, 3, 2):
        ids = torch.tensor([[1, 7, *[IMAGE_TOKEN_ID] * (2 * rows), 8, 9, 10 + rows]])
        images.append(
            {"input_ids": ids, "mm_token_type_ids": (ids == IMAGE_TOKEN_ID).long(), **make_image_inputs(rows)}
        )
    texts = [{"input_ids": torch.tensor([[1, *range(10, 10 + length)]])} for length in (4, 1, 9)]
    return model.eval(), {"image": images, "text": texts}


def collate_prompts(prompts, side):
    batch = {}
    for name in prompts[0]:
        parts = [prompt[name] for prompt in prompts]
        per_token = name in ("input_ids", "mm_token_type_ids")
        batch[name] = pad_sequence([p[0] for p in parts], True, padding_side=side) if per_token else torch.cat(parts)
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


@torch.no_grad()
def compute_expected_states(model, prompts, views=VIEWS):
    rows = []
    for prompt in prompts:
        hidden = model(**prompt, output_hidden_states=True).hidden_states
        is_image = prompt["input_ids"][0] == model.config.image_token_id
        content = is_image if is_image.any() else slice(1, None)
        pooled = (
            hidden[n][0, content].float().mean(0) if pooling == "mean" else hidden[n][0, -1] for n, pooling in views
        )
        rows.append(torch.cat(list(pooled)))
    return torch.stack(rows)


def assert_states_close(states, expected):
    torch.testing.assert_close(states, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("modality", ["image", "text"])
def test_batches_match_single_prompts(model_and_prompts, modality, side):
    model, prompts = model_and_prompts
    assert_states_close(
        read_states(model, collate_prompts(prompts[modality], side), CONFIG),
        compute_expected_states(model, prompts[modality]),
    )


def test_reading_stops_at_the_layer_and_computes_no_logits(model_and_prompts):
    model, prompts = model_and_prompts
    called = []
    modules = {"lm_head": model.lm_head} | dict(enumerate(model.get_decoder().layers))
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called.append(name)) for name, module in modules.items()
    ]
    for layer in (2, 4):
        called.clear()
        read_states(model, collate_prompts(prompts["image"], "right"), replace(CONFIG, image_views=[(layer, "mean")]))
        assert called == list(range(layer))
    for hook in hooks:
        hook.remove()
    with pytest.raises(ValueError, match="layer 5 is out of range: this backbone has layers 0 to 4"):
        read_states(model, prompts["text"][0], replace(CONFIG, text_views=[(5, "last")]))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"cache_implementation": "static"}])
def test_tap_on_generate(model_and_prompts, options):
    model, prompts = model_and_prompts
    inputs = collate_prompts(prompts["image"], "left") | options | {"max_new_tokens": 3, "do_sample": False}
    expected_output = model.generate(**inputs)
    with StateTap(model, CONFIG) as tap:
        assert torch.equal(model.generate(**inputs), expected_output)
    assert_states_close(tap.image_states, compute_expected_states(model, prompts["image"]))
    assert "generate" not in vars(model)


def test_tap_on_forward_passes_in_any_thread(model_and_prompts):
    model, prompts = model_and_prompts
    images = collate_prompts(prompts["image"], "right")
    texts = collate_prompts(prompts["text"], "left")
    expected_output = model(**images).logits
    with StateTap(model, CONFIG) as tap, ThreadPoolExecutor(1) as pool:
        output = model(**images, use_cache=True)
        model(input_ids=torch.full((3, 1), 9), cache=output.cache)  # a decoding step is not a new prompt
        pool.submit(model, **texts).result()
    model(**texts)
    assert torch.equal(output.logits, expected_output)
    assert_states_close(tap.image_states, compute_expected_states(model, prompts["image"]))
    assert_states_close(tap.text_states, compute_expected_states(model, prompts["text"]))


def test_text_tokenization(tiny_backbone):
    backbone = Backbone(create_default_config(tiny_backbone), device="cpu")
    ids = backbone.prepare_text_inputs([" a wall\n", "<bos>a wall", "a <image> <bos>", "wall " * 100_000])["input_ids"]
    assert ids.shape == (4, 64)
    assert torch.equal(ids[0], ids[1])
    assert (ids == 1).nonzero()[:, 1].tolist() == [0] * 4
    assert backbone.model.config.image_token_id not in ids
    assert (
        1
        not in Backbone(replace(backbone.config, bos=False), device="cpu").prepare_text_inputs(["a wall"])["input_ids"]
    )
    with pytest.raises(ValueError, match="empty text"):
        backbone.compute_text_states(["a", " "])


@pytest.mark.parametrize("layer", ["3", "3:last"])
def test_captioning_gives_the_states_of_the_configured_prompt(tiny_backbone, layer):
    backbone = Backbone(create_default_config(tiny_backbone, [layer]), device="cpu")
    images = [Image.new("RGB", size, color) for size, color in (((3, 3), "red"), ((1, 60), "blue"))]
    states, captions = backbone.caption_images(images)
    assert_states_close(states, backbone.compute_image_states(images))
    assert len(captions) == 2 and all(captions)


def test_gemma_3n_is_read_from_its_active_stream():
    sizes = {"head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 40, "laurel_rank": 4}
    config = transformers.Gemma3nTextConfig(
        **TEXT_CONFIG, **sizes, num_kv_shared_layers=0, image_token_id=IMAGE_TOKEN_ID
    )
    torch.manual_seed(0)
    model = transformers.Gemma3nForCausalLM(config).eval()
    views = [(0, "mean"), (2, "mean")]
    prompts = [{"input_ids": torch.tensor([[1, *[IMAGE_TOKEN_ID] * count, 8 + count]])} for count in (2, 5)]
    hidden = [model(**prompt, output_hidden_states=True).hidden_states for prompt in prompts]
    expected = torch.stack([torch.cat([h[layer][0, 0, 1:-1].mean(0) for layer, _ in views]) for h in hidden])
    assert_states_close(
        read_states(model, collate_prompts(prompts, "right"), replace(CONFIG, image_views=views)), expected.detach()
    )


def test_qwen_uses_at_most_640_tokens_per_photo(tiny_backbone, tmp_path):
    model, _ = make_qwen()
    model.config.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_backbone)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|image_pad|>", "<|video_pad|>"]})
    images = transformers.Qwen2VLImageProcessor(min_pixels=3136, max_pixels=12845056)  # as Qwen2.5-VL ships it
    videos = transformers.Qwen2VLVideoProcessor()
    transformers.Qwen2_5_VLProcessor(images, tokenizer, videos, chat_template="<|image_pad|>").save_pretrained(tmp_path)

    def count_tokens(config, size):
        return Backbone(config, model=model).prepare_image_inputs([Image.new("RGB", size)])["input_ids"].shape[1]

    config = create_default_config(str(tmp_path))
    assert count_tokens(replace(config, max_pixels=None), (2048, 1536)) == 4015
    assert (count_tokens(config, (2048, 1536)), count_tokens(config, (640, 480))) == (638, 391)


@pytest.mark.parametrize(
    ("generation_prompt", "ending"),
    [
        ("", "Answer:"),
        ("{{ '<think>\\n' }}", "Answer:<think>\n\n</think>\n\n"),
        ("{# the model opens <think> by itself #}", "Answer:<think>\n\n</think>\n\n"),
        ("<think>{% if enable_thinking is false %}</think>{% endif %}", "Answer:<think></think>"),
        ("{% if enable_thinking is not false %}<|channel>thought{% endif %}", "Answer:"),
    ],
)
def test_disables_reasoning_when_captioning(tiny_backbone, generation_prompt, ending):
    backbone = Backbone(create_default_config(tiny_backbone), device="cpu")
    processor = backbone.processor
    prompts = []
    processor.chat_template += f"Answer:{generation_prompt}\n"
    call = type(processor).__call__
    with patch.object(type(processor), "__call__", lambda *a, **k: prompts.extend(k["text"]) or call(*a, **k)):
        backbone.caption_images([Image.new("RGB", (3, 3))])
    assert prompts[0].endswith(ending)


@pytest.mark.parametrize("is_causal", [False, True])
def test_cpu_attention_matches_sdpa(is_causal):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 37, 3, 16).bfloat16().transpose(1, 2) for _ in range(3))
    output, _ = compute_attention_per_head(torch.nn.Identity().eval(), q, k, v, None, scaling=0.3, is_causal=is_causal)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), scale=0.3, is_causal=is_causal
    )
    assert (output.transpose(1, 2) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.slow
def test_smolvlm():
    config = create_default_config(layers=["1", "20", "30"])
    # Small images keep this quick. The first is split into tiles, so that the batch is padded.
    small = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    backbone = Backbone(replace(config, processor=small), device="cpu")
    images = [Image.effect_mandelbrot(size, (-2, -1, 1, 1), 50).convert("RGB") for size in ((90, 90), (200, 50))]
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this image."}]}]
    prompt = backbone.processor.apply_chat_template(messages, add_generation_prompt=True)
    single_inputs = [backbone.processor(text=prompt, images=[image], return_tensors="pt") for image in images]
    assert single_inputs[0].input_ids.shape != single_inputs[1].input_ids.shape
    expected = compute_expected_states(backbone.model, single_inputs, config.image_views)
    for side in ("left", "right"):
        states = read_states(backbone.model, backbone.prepare_image_inputs(images, side), config)
        assert (states - expected).norm() < 1e-4 * expected.norm()
    texts = ["Two dogs run along the beach.", "snow"]
    single_inputs = [backbone.processor.tokenizer("<|im_start|>" + text, return_tensors="pt") for text in texts]
    expected = compute_expected_states(backbone.model, single_inputs, config.text_views)
    assert (backbone.compute_text_states(texts) - expected).norm() < 1e-4 * expected.norm()
