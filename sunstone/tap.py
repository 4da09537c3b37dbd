"""Captures pooled hidden states from a running model with forward hooks."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..files.parameters import format_parameter
from ..sunstone_head import SunstoneConfig, View


def check_layers(model_config: Any, views: Iterable[View]) -> None:
    depth = model_config.get_text_config().num_hidden_layers
    for view in views:
        if view.layer > depth:
            raise ValueError(f"layer {view.layer} is out of range: this backbone has layers 0 to {depth}")


class _PromptBatch:
    """A batch of prompts and the states pooled from each layer so far. Padding may be on either side."""

    def __init__(self, model: Any, config: SunstoneConfig, input_ids: Tensor, attention_mask: Tensor | None) -> None:
        is_real_token = (
            torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        )
        image_tokens = is_real_token & (input_ids == model.config.image_token_id)
        self.has_image = image_tokens.any(1)
        token_numbers = is_real_token.cumsum(1)
        length = token_numbers[:, -1:]
        # Exclude BOS: its state has such a large norm that it would dominate the mean.
        text_tokens = is_real_token & ((token_numbers > 1) | (length == 1)) if config.bos else is_real_token
        self.content_mask = torch.where(self.has_image[:, None], image_tokens, text_tokens)
        self.last_indices = (is_real_token & (token_numbers == length)).int().argmax(1)
        self.views = set(config.image_views if self.has_image.any() else ())
        self.views |= set(() if self.has_image.all() else config.text_views)
        self.pooled: dict[View, Tensor] = {}

    @property
    def is_complete(self) -> bool:
        return len(self.pooled) == len(self.views)

    def capture(self, layer: int, hidden: Tensor) -> None:
        batch_size, length = self.content_mask.shape
        pending_views = [view for view in self.views if view.layer == layer and view not in self.pooled]
        if not pending_views or hidden.ndim != 3 or hidden.shape[1] < length:
            return
        hidden = hidden.detach()[:: len(hidden) // batch_size, :length]  # `generate` repeats each prompt for its beams
        for view in pending_views:
            if view.pooling == "last":
                state = hidden[
                    torch.arange(batch_size, device=hidden.device), self.last_indices.to(hidden.device)
                ].float()
            else:
                content_mask = self.content_mask.to(hidden.device)[..., None]
                state = hidden.where(content_mask, 0).sum(1, dtype=torch.float32) / content_mask.sum(1)
            self.pooled[view] = state

    def get_states(self, views: Sequence[View], for_images: bool) -> Tensor:
        if not views:
            raise ValueError(f"the config has no view for {'images' if for_images else 'texts'}")
        if not self.is_complete:
            raise ValueError("no forward pass covered the whole prompt: disable chunked prefill and prefix caches")
        return torch.cat([self.pooled[view].cpu() for view in views], 1)[self.has_image.cpu() == for_images]


@contextmanager
def _hook_layers(model: Any, config: SunstoneConfig, on_layer: Callable[[int, Tensor], None]) -> Iterator[None]:
    """Call `on_layer(n, hidden_states[n])` for each layer in `config`. As in transformers, only the last is normed."""
    views = (*config.image_views, *config.text_views)
    check_layers(model.config, views)
    decoder = model.get_decoder()
    depth = model.config.get_text_config().num_hidden_layers
    blocks = next((m for m in decoder.modules() if isinstance(m, nn.ModuleList) and len(m) == depth), None)
    if blocks is None or getattr(model.config, "image_token_id", None) is None:
        raise ValueError(f"{type(model).__name__} is not a decoder that takes images as tokens")

    def select_active_stream(hidden: Tensor) -> Tensor:
        if hidden.ndim <= 3:
            return hidden
        # Gemma 3n carries several copies of the residual stream, and its blocks compute on one of them.
        if (active_index := getattr(model.config.get_text_config(), "altup_active_idx", None)) is None:
            raise ValueError(
                f"{type(model).__name__} keeps several states for each token between its blocks: "
                f"read only its last layer, with {format_parameter('layers', [str(depth)])}"
            )
        return hidden[active_index]

    def pre_hook(_: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        on_layer(0, select_active_stream(args[0] if args else kwargs["hidden_states"]))

    def post_hook(layer: int, _: nn.Module, __: tuple, output: Any) -> None:
        on_layer(layer, select_active_stream(output if isinstance(output, Tensor) else output[0]))

    with ExitStack() as hooks:
        for layer in {view.layer for view in views}:
            if layer == 0:
                hooks.enter_context(blocks[0].register_forward_pre_hook(pre_hook, with_kwargs=True))
            else:
                source = decoder if layer == depth else blocks[layer - 1]
                hooks.enter_context(source.register_forward_hook(partial(post_hook, layer)))
        yield


class _EarlyExit(Exception):
    pass


@torch.no_grad()
def read_states(model: Any, inputs: Mapping[str, Any], config: SunstoneConfig) -> Tensor:
    """Compute the states of a batch of only images or only texts. The pass stops at the deepest required layer."""
    prompts = _PromptBatch(model, config, inputs["input_ids"], inputs.get("attention_mask"))
    for_images = bool(prompts.has_image.any())
    if for_images and not prompts.has_image.all():
        raise ValueError("a batch must have an image in every prompt or in none")
    thread_id = threading.get_ident()

    def on_layer(layer: int, hidden: Tensor) -> None:
        if threading.get_ident() == thread_id:  # other threads may be running the same model
            prompts.capture(layer, hidden)
            if prompts.is_complete:
                raise _EarlyExit

    with _hook_layers(model, config, on_layer), suppress(_EarlyExit):
        model.base_model(**inputs, use_cache=False)
    return prompts.get_states(config.image_views if for_images else config.text_views, for_images)


class StateTap:
    """Collects states from the forward passes and `generate` calls inside its block, without changing their output.

    with StateTap(model, head.config) as tap:
        answer = model.generate(**inputs)
    vectors = head.encode_images(tap.image_states)
    """

    def __init__(self, model: Any, config: SunstoneConfig) -> None:
        self.model = model
        self.config = config
        self._batches: list[_PromptBatch] = []
        self._thread_state = threading.local()

    @property
    def image_states(self) -> Tensor:
        """The states of the prompts with an image, one row each, in order."""
        return self._collect_states(self.config.image_views, for_images=True)

    @property
    def text_states(self) -> Tensor:
        """The states of the prompts without an image, one row each, in order."""
        return self._collect_states(self.config.text_views, for_images=False)

    def _collect_states(self, views: Sequence[View], for_images: bool) -> Tensor:
        states = [
            batch.get_states(views, for_images) for batch in self._batches if (batch.has_image == for_images).any()
        ]
        if not states:
            raise ValueError(f"the tap received no input_ids {'with' if for_images else 'without'} an image")
        return torch.cat(states)

    def __enter__(self) -> Self:
        model = self.model
        with ExitStack() as stack:
            stack.enter_context(_hook_layers(model, self.config, self._on_layer))
            stack.enter_context(model.base_model.register_forward_pre_hook(self._on_forward, with_kwargs=True))
            stack.enter_context(model.get_decoder().register_forward_pre_hook(self._keep_positions, with_kwargs=True))
            if hasattr(model, "generate"):
                stack.enter_context(self._wrap_generate())
            self._hooks = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.close()

    @contextmanager
    def _wrap_generate(self) -> Iterator[None]:
        """Wrap `generate`, whose arguments are the original prompts, before beam expansion, caching and 4-D masks."""
        generate = self.model.generate
        is_instance_attribute = "generate" in vars(self.model)

        @wraps(generate)
        def wrapped_generate(*args: Any, **kwargs: Any) -> Any:
            self._start_batch(args[0] if args else kwargs.get("inputs", kwargs.get("input_ids")), kwargs)
            self._thread_state.is_generating = True
            try:
                return generate(*args, **kwargs)
            finally:
                self._thread_state.is_generating = False

        self.model.generate = wrapped_generate
        try:
            yield
        finally:
            del self.model.generate
            if is_instance_attribute:
                self.model.generate = generate

    def _start_batch(self, input_ids: Tensor | None, kwargs: dict[str, Any]) -> None:
        self._thread_state.prompts = None
        if input_ids is not None:
            mask = kwargs.get("attention_mask")
            if mask is not None and getattr(mask, "shape", None) != input_ids.shape:
                raise ValueError("the tap needs an attention_mask of the same shape as input_ids")
            self._thread_state.prompts = _PromptBatch(self.model, self.config, input_ids, mask)
            self._batches.append(self._thread_state.prompts)

    def _on_forward(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if not getattr(self._thread_state, "is_generating", False):
            cache = kwargs.get("cache", kwargs.get("past_key_values"))
            is_continuation = cache is not None and cache.get_seq_length() > 0
            self._start_batch(None if is_continuation else args[0] if args else kwargs.get("input_ids"), kwargs)

    def _keep_positions(self, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict] | None:
        """Reset `logits_to_keep`, with which a decoder may drop the other positions from its later layers."""
        prompts = getattr(self._thread_state, "prompts", None)
        if prompts and not prompts.is_complete and "logits_to_keep" in kwargs:
            return args, kwargs | {"logits_to_keep": 0}
        return None

    def _on_layer(self, layer: int, hidden: Tensor) -> None:
        if prompts := getattr(self._thread_state, "prompts", None):
            prompts.capture(layer, hidden)
