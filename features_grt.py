"""Deferred token states, which let two sentence-transformers modules share one call to the kernel's whole encoder.

sentence-transformers does not tell a module which outputs the caller needs. So `GRTTransformer` stores a placeholder as
"token_embeddings". If only `CircularPooling` sees it, the states are never stored. Any other reader gets a tensor.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import torch
from torch import Tensor


class DeferredStates:
    """The token states of a batch, not yet computed."""

    def __init__(self, encoder: Any, features: dict[str, Any], precision: str) -> None:
        self._encoder = encoder
        self._head = features.get("sentence_head")
        self._ids = features["input_ids"].clone()
        self._mask = features["attention_mask"].clone()
        self._precision = precision
        self._pooled: tuple[Tensor, dict[str, Any]] | None = None

    def try_pool(self, features: dict[str, Any], pooling_mode: str, prompt_length: int) -> Tensor | None:
        """Return the sentence vectors, or None if a module changed the features or the kernel cannot run the model."""
        if features.get("sentence_head") is not self._head:
            return None
        if not (torch.equal(features["input_ids"], self._ids) and torch.equal(features["attention_mask"], self._mask)):
            return None
        options = {"pooling": pooling_mode, "prompt_length": prompt_length, "precision": self._precision}
        if (result := self._encoder.try_encode(self._ids, self._mask, **options)) is None:
            return None
        self._pooled = result[0][:1].clone(), options
        return result[0]

    @torch.inference_mode()
    def compute_states(self) -> Tensor:
        """Return the float32 states. Raise if the weights have changed since the forward pass returned."""
        model = self._encoder.model
        if self._pooled is not None:
            first_vector, options = self._pooled
            encoder = model.get_native_encoder()
            result = encoder and encoder.try_encode(self._ids[:1], self._mask[:1], **options)
            if result is None or not torch.allclose(result[0], first_vector, rtol=0, atol=1e-6):
                raise RuntimeError(
                    "The model changed between its forward pass and the first read of 'token_embeddings', which "
                    "torch.inference_mode() computes on demand. Read them earlier, or use torch.no_grad()"
                )
        return model.forward(self._ids, self._mask, output_pooled=False, return_dict=True).last_hidden_state


class LazyFeatures(dict[str, Any]):
    """A feature dict that replaces a `DeferredStates` value with its tensor when the value is read."""

    get = Mapping.get  # type: ignore[assignment]  # unlike dict's, these methods read through `__getitem__`
    items = Mapping.items  # type: ignore[assignment]
    values = Mapping.values  # type: ignore[assignment]

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        if isinstance(value, DeferredStates):
            value = self[key] = value.compute_states()
        return value

    def __iter__(self) -> Iterator[str]:
        # With this override, `dict(self)`, `**self` and `self | other` also read through `__getitem__`.
        return super().__iter__()

    def pop(self, key: str, *default: Any) -> Any:  # type: ignore[override]
        self.get(key)
        return super().pop(key, *default)

    def copy(self) -> Self:
        return type(self)(self)

    def try_pool(self, pooling_mode: str, prompt_length: int) -> Tensor | None:
        """Return the sentence vectors from one kernel call, or None if the token states must be pooled."""
        states = super().get("token_embeddings")
        return states.try_pool(self, pooling_mode, prompt_length) if isinstance(states, DeferredStates) else None
