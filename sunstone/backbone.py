"""The frozen vision-language model that computes the hidden states of images and texts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..shared_grt import replace_surrogates
from ..sunstone_head import MAX_PIXELS, POOLINGS, SunstoneConfig, View
from .tap import StateTap, check_layers, read_states

DEFAULT_BACKBONE = "HuggingFaceTB/SmolVLM-256M-Instruct"
# With its defaults, this processor upscales each image to 2048 pixels and splits it into 17 tiles.
_DEFAULT_BACKBONE_PROCESSOR = {"do_image_splitting": False, "size": {"longest_edge": 768}}
_CANDIDATE_LAYER_COUNT = 8
_TEXTS_PER_BATCH = 64
_MAX_CHARACTERS_PER_TOKEN = 64  # bounds the tokenization time of a text that is truncated to `max_tokens`
CAPTION_PROMPT = "Write a short caption for this photo."
_MAX_CAPTION_TOKENS = 28


def create_default_config(
    backbone: str = DEFAULT_BACKBONE,
    layers: Sequence[str] | None = None,
    processor: dict[str, Any] | None = None,
    max_pixels: int | None = None,
) -> SunstoneConfig:
    """Create the config with the views that training selects from: by default, eight evenly spaced layers."""
    from transformers import AutoConfig, AutoTokenizer

    backbone = resolve_backbone_name(backbone)
    model_config = AutoConfig.from_pretrained(backbone)
    if getattr(model_config, "image_token_id", None) is None:
        raise ValueError(f"{backbone} is not an image-text-to-text model: its config has no image_token_id")
    if layers is None:
        depth = model_config.get_text_config().num_hidden_layers
        layers = [str(round(layer)) for layer in torch.linspace(1, max(depth - 1, 1), _CANDIDATE_LAYER_COUNT).tolist()]
    if processor is None:
        processor = dict(_DEFAULT_BACKBONE_PROCESSOR) if backbone == DEFAULT_BACKBONE else {}
    if max_pixels is None and backbone != DEFAULT_BACKBONE:
        max_pixels = MAX_PIXELS
    has_bos = AutoTokenizer.from_pretrained(backbone).bos_token_id is not None
    config = SunstoneConfig(backbone, *parse_views(layers), processor=processor, bos=has_bos, max_pixels=max_pixels)
    check_layers(model_config, config.text_views)
    return config


def parse_views(layers: Sequence[str]) -> tuple[tuple[View, ...], tuple[View, ...]]:
    """Parse `layers` into image views and text views.

    "9" gives the image mean and both text poolings of layer 9. "9:last" gives that pooling for both modalities.
    """
    image_views = set[View]()
    text_views = set[View]()
    for name in layers:
        layer, _, pooling = str(name).partition(":")
        if not layer.isdecimal() or pooling not in ("", *POOLINGS):
            raise ValueError(
                f"layer {name!r} is out of range or malformed: expected an integer >= 0, as in 9 or 9:last"
            )
        image_views.add(View(int(layer), pooling or "mean"))
        text_views.update(View(int(layer), text_pooling) for text_pooling in ([pooling] if pooling else POOLINGS))
    return tuple(sorted(image_views)), tuple(sorted(text_views))


def resolve_backbone_name(backbone: str) -> str:
    """Return a Hub id unchanged, or a directory's absolute path, so that a stored name is valid everywhere."""
    return str(Path(backbone).resolve()) if Path(backbone).is_dir() else backbone


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def select_fastest_dtype(device: str | torch.device | None = None) -> str:
    """Return bfloat16 if `device` supports it natively, else float32. Large hidden states overflow float16."""
    device_type = torch.device(device or get_default_device()).type
    if device_type == "cpu":
        is_native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    else:
        is_native = device_type in ("cuda", "xpu") and getattr(torch, device_type).is_bf16_supported(
            including_emulation=False
        )
    return "bfloat16" if is_native else "float32"


def _limit_pixels(image: Any, max_pixels: int | None) -> Any:
    if max_pixels is None or image.width * image.height <= max_pixels:
        return image
    scale = (max_pixels / (image.width * image.height)) ** 0.5
    return image.resize([max(int(side * scale), 1) for side in image.size])


def _disable_thinking(processor: Any) -> str:
    """Return the chat template, modified so that a reasoning model answers without a reasoning block.

    Templates that ignore `enable_thinking` get an empty `<think>` block at the end of the prompt.
    """
    template = processor.chat_template
    if template is None:
        raise ValueError(f"{processor.tokenizer.name_or_path} has no chat template: use its instruction-tuned version")
    template = template["default"] if isinstance(template, dict) else template
    template = "{% set enable_thinking = false %}" + template.removesuffix("\n")
    if "<think>" not in template:
        return template
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": CAPTION_PROMPT}]}]
    prompt = processor.apply_chat_template(messages, chat_template=template, add_generation_prompt=True, tokenize=False)
    if "</think>" in prompt.rpartition(CAPTION_PROMPT)[2]:
        return template
    suffix = "\n</think>\n\n" if prompt.rstrip().endswith("<think>") else "<think>\n\n</think>\n\n"
    return template + "{{ " + repr(suffix) + " }}"


class Backbone:
    """Computes the states that `config` specifies. Weights load lazily, unless `model` and `processor` are passed."""

    def __init__(
        self,
        config: SunstoneConfig,
        dtype: str = "float32",
        device: str | None = None,
        *,
        model: Any = None,
        processor: Any = None,
    ) -> None:
        if config.backbone is None and (model is None or processor is None):
            raise ValueError("the head's config has no backbone: pass `backbone` and `layer` to from_published")
        self.config = config
        self.dtype = dtype
        self.device = device
        self._states_depend_on_prompt: bool | None = None
        if model is not None:
            self.model = model
        if processor is not None:
            self.processor = processor

    @cached_property
    def model(self) -> Any:
        from transformers import AutoModelForImageTextToText

        from .cpu_attention import use_cpu_attention

        device = self.device if self.device == "auto" else torch.device(self.device or get_default_device())
        model = AutoModelForImageTextToText.from_pretrained(self.config.backbone, dtype=self.dtype, device_map=device)
        use_cpu_attention(model)
        return model.requires_grad_(False)

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoProcessor

        return AutoProcessor.from_pretrained(self.config.backbone, **self.config.processor)

    def prepare_image_inputs(
        self, images: Sequence[Any], padding_side: str = "right", prompt: str | None = None, template: str | None = None
    ) -> Any:
        """Build the model inputs for RGB Pillow images: one user message each, with the image and then the prompt."""
        text = {"type": "text", "text": prompt or self.config.prompt}
        images = [_limit_pixels(image, self.config.max_pixels) for image in images]
        inputs = self.processor.apply_chat_template(
            [[{"role": "user", "content": [{"type": "image", "image": image}, text]}] for image in images],
            chat_template=template,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, "padding_side": padding_side},
        )
        return inputs.to(self.model.device, dtype=self.model.dtype)

    def prepare_text_inputs(self, texts: Sequence[str]) -> dict[str, Tensor]:
        return self._pad(self._tokenize(texts))

    def compute_image_states(self, images: Sequence[Any]) -> Tensor:
        """Return the states [images, image views x width], computed in one batch."""
        return self._check_finite(read_states(self.model, self.prepare_image_inputs(images), self.config))

    def compute_text_states(self, texts: Sequence[str]) -> Tensor:
        """Return the states [texts, text views x width]. Texts are batched by length."""
        ids = self._tokenize(texts)
        order = torch.tensor([len(row) for row in ids]).argsort(stable=True)
        batches = (self._pad([ids[row] for row in rows.tolist()]) for rows in order.split(_TEXTS_PER_BATCH))
        return self._check_finite(torch.cat([read_states(self.model, batch, self.config) for batch in batches]))[
            order.argsort()
        ]

    def caption_images(self, images: Sequence[Any]) -> tuple[Tensor, list[str]]:
        """Return each image's state and a generated caption, from one pass over the image where possible."""
        inputs = self.prepare_image_inputs(images, "left", CAPTION_PROMPT, _disable_thinking(self.processor))
        with StateTap(self.model, replace(self.config, text_views=())) as tap:
            captions = self.generate_captions(inputs)
        states = self._check_finite(tap.image_states)
        if self._states_depend_on_prompt is None:  # False if the image comes first and attention is causal
            differences = (states[0] - self.compute_image_states(images[:1])[0]).view(len(self.config.image_views), -1)
            self._states_depend_on_prompt = bool(
                (differences.norm(dim=1) > 0.02 * states[0].view_as(differences).norm(dim=1)).any()
            )
        return self.compute_image_states(images) if self._states_depend_on_prompt else states, captions

    def generate_captions(self, inputs: Any) -> list[str]:
        """Decode greedily up to `_MAX_CAPTION_TOKENS` tokens for each left-padded prompt."""
        tokens = self.model.generate(**inputs, max_new_tokens=_MAX_CAPTION_TOKENS, do_sample=False, num_beams=1)
        captions = self.processor.tokenizer.batch_decode(
            tokens[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        return [" ".join(caption.split()) for caption in captions]

    def _tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self.processor.tokenizer
        max_tokens = self.config.max_tokens
        prefix_ids = [tokenizer.bos_token_id] if self.config.bos and tokenizer.bos_token_id is not None else []
        texts = [replace_surrogates(text.strip()[: max_tokens * _MAX_CHARACTERS_PER_TOKEN]) for text in texts]
        if prefix_ids:
            texts = [text.removeprefix(tokenizer.bos_token) for text in texts]
        # Tokenize special-token strings in a caption, such as <image>, as plain text.
        rows = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"] if texts else []
        rows = [[token for token in row if token != self.model.config.image_token_id] for row in rows]
        if not rows or not all(rows):
            raise ValueError("cannot encode an empty text")
        return [(prefix_ids + row)[:max_tokens] for row in rows]

    def _pad(self, ids: list[list[int]]) -> dict[str, Tensor]:
        padded = pad_sequence([torch.tensor(row) for row in ids], batch_first=True, padding_value=-1)
        padded = padded.to(self.model.device)
        return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}

    def _check_finite(self, states: Tensor) -> Tensor:
        if not states.isfinite().all():
            raise FloatingPointError(f"the backbone's states overflowed in {self.model.dtype}: use a wider dtype")
        return states
