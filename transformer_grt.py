"""The sentence-transformers module that maps texts to GRT's token states."""

import copy
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.dynamic_module_utils import custom_object_save

from .features_grt import DeferredStates, LazyFeatures
from .shared_grt import ADAPTER_ERROR_MESSAGE, replace_surrogates
from .tokenization_grt import copy_backend, pad_rows, tokenize_and_truncate

try:  # `AutoModel` copies this file without importing it, and requires every import that is outside a `try`
    from sentence_transformers.base.modules import Transformer
except ImportError as error:
    raise ImportError("GRTTransformer needs sentence-transformers 6.3 or later") from error


def _replace_nested_surrogates(item: Any) -> Any:
    if isinstance(item, str):
        return replace_surrogates(item)
    if isinstance(item, dict):
        return {key: _replace_nested_surrogates(value) for key, value in item.items()}
    return type(item)(map(_replace_nested_surrogates, item)) if type(item) in (list, tuple) else item


class GRTTransformer(Transformer):
    """The stock module, with fast paths for tokenizing plain text and for CPU inference.

    `precision` is that of `grt.Encoder`: "auto" lets the CPU kernel compute `encode`'s sentence vectors with integer
    products, and "float32" does not. The default is the environment variable GRT_KERNEL_PRECISION, or else "auto".
    Token states are always computed in the model's dtype.
    """

    precision: str | None = None

    def __init__(self, model_name_or_path: str, *, backend: str = "torch", **kwargs: Any) -> None:
        if backend != "torch":
            raise ValueError(f"backend must be 'torch' for GRT, got {backend!r}. `grt export onnx` writes an ONNX file")
        super().__init__(model_name_or_path, **kwargs)

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **kwargs: Any) -> dict[str, Any]:
        tokenizer = self.tokenizer
        has_options = self.processing_kwargs or self.query_length or self.document_length or self.query_expansion
        if has_options or kwargs.keys() - {"task"} or not inputs or not all(isinstance(text, str) for text in inputs):
            module = copy.copy(self)
            module.processor = copy.deepcopy(tokenizer, {id(tokenizer.backend_tokenizer): copy_backend(tokenizer)})
            return Transformer.preprocess(module, *_replace_nested_surrogates((list(inputs), prompt)), **kwargs)

        rows = tokenize_and_truncate(tokenizer, inputs, prompt or "")
        ids, mask = map(torch.from_numpy, pad_rows(tokenizer, rows))
        features: dict[str, Any] = {"input_ids": ids, "attention_mask": mask, "modality": "text"}
        if prompt:
            # As in the stock module, a final special token is not part of the prompt.
            (prompt_ids,) = tokenize_and_truncate(tokenizer, [prompt])
            features["prompt_length"] = len(prompt_ids) - sum(i in tokenizer.all_special_ids for i in prompt_ids[-1:])
        if torch.is_inference_mode_enabled():
            # `encode` does not rebatch features that hold an array. That would only reduce padding, which GRT skips.
            return LazyFeatures(features, token_counts=np.array([*map(len, rows)]))
        return features

    def _reject_adapters(self) -> None:
        """Raise if peft has wrapped a layer, which it does without calling `add_adapter`."""
        if any(type(module).__module__.startswith("peft.") for module in self.modules()):
            raise ValueError(ADAPTER_ERROR_MESSAGE)

    def _can_defer_states(self, features: dict[str, Any]) -> bool:
        """Return whether the features come unextended from `preprocess`, and the caller needs only the last states."""
        return (
            isinstance(features, LazyFeatures)
            and torch.is_inference_mode_enabled()
            and features.keys() - {"prompt_length"} == {"input_ids", "attention_mask", "modality", "token_counts"}
            and self.modality_config["text"]["method_output_name"] == "last_hidden_state"
            and self.module_output_name == "token_embeddings"
            and not self.model.config.output_hidden_states
        )

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        model = self.model
        is_eager = not torch.compiler.is_compiling()
        if is_eager and torch.is_grad_enabled():
            self._reject_adapters()
        can_defer = is_eager and not kwargs.keys() - {"task"} and self._can_defer_states(features)
        if (native_encoder := model.get_native_encoder() if can_defer else None) is None:
            features = super().forward(features, **kwargs, output_pooled=False)
        if model.head is not None:  # the pooling module applies the head, because it selects the pooled tokens
            features["sentence_head"] = model.head
        if native_encoder is not None:
            precision = self.precision or os.getenv("GRT_KERNEL_PRECISION") or "auto"
            features["token_embeddings"] = DeferredStates(native_encoder, features, precision)
        return features

    def save(self, output_path: str, *args: Any, **kwargs: Any) -> None:
        self._reject_adapters()
        self.model.save_pretrained(output_path, save_modules_config=False)
        self.processor.save_pretrained(output_path)
        self.save_config(output_path)
        custom_object_save(self, output_path)
