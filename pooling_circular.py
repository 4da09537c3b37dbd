"""Circular pooling, as a sentence-transformers module."""

from pathlib import Path
from typing import Any, ClassVar

from transformers.dynamic_module_utils import custom_object_save

from .extensions_grt import pool_states
from .validation_grt import check_finite_output

try:  # `AutoModel` copies this file without importing it, and requires every import that is outside a `try`
    from sentence_transformers.base.modules import Module
except ImportError as error:
    raise ImportError("CircularPooling needs sentence-transformers 6.3 or later") from error


class CircularPooling(Module):
    """Computes a text's unit vector: for each pair, the tokens' mean direction times their mean radius.

    `pooling_mode="mean"` is the arithmetic mean, for comparison. A text with no tokens gives zeros. With
    `include_prompt=False`, a prompt's tokens are excluded. If the features hold a "sentence_head", which
    `GRTTransformer` adds, it is applied to the pooled vector.
    """

    config_keys: ClassVar = ["embedding_dimension", "pooling_mode", "include_prompt"]

    def __init__(self, embedding_dimension: int, pooling_mode: str = "circular", include_prompt: bool = True) -> None:
        super().__init__()
        if pooling_mode not in ("circular", "mean"):
            raise ValueError(f"pooling_mode must be 'circular' or 'mean', got {pooling_mode!r}")
        self.embedding_dimension = embedding_dimension
        self.pooling_mode = pooling_mode
        self.include_prompt = include_prompt

    def forward(self, features: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        prompt_length = None if self.include_prompt else features.get("prompt_length")
        # Not `isinstance(features, LazyFeatures)`: remote code imports a separate copy of that class for each module.
        try_pool = getattr(features, "try_pool", None)
        vectors = try_pool(self.pooling_mode, prompt_length or 0) if try_pool else None
        if vectors is None:
            mask = features["attention_mask"].bool()
            if prompt_length is not None:
                mask = mask & (mask.cumsum(1) > prompt_length)
            head = features.get("sentence_head")
            vectors = pool_states(
                features["token_embeddings"], mask, features.get("input_ids"), head, self.pooling_mode
            )
            check_finite_output(vectors, self if head is None else head)
        features["sentence_embedding"] = vectors
        return features

    def get_embedding_dimension(self) -> int:
        return self.embedding_dimension

    def save(self, output_path: str, *args: Any, **kwargs: Any) -> None:
        self.save_config(output_path)
        # sentence-transformers imports a module's code from the checkpoint's root, not from the module's directory.
        custom_object_save(self, Path(output_path).parent)
