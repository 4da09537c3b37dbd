"""Encodes images and texts to unit vectors, with a head and its backbone or text encoder."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from ..sunstone_head import PUBLISHED_FILES, PUBLISHED_REPO, SunstoneHead
from .backbone import Backbone


def load_head(name: str | Path, **hub_options: Any) -> SunstoneHead:
    """Load a head from a directory, a Hub id, a published `.pt` file, or "v1" to "v3"."""
    if not Path(name).is_dir() and (str(name).endswith(".pt") or name in (*PUBLISHED_FILES, PUBLISHED_REPO)):
        return SunstoneHead.from_published(name, **hub_options)
    return SunstoneHead.from_pretrained(name, **hub_options)


def load_text_encoder(head: SunstoneHead, device: str | None = None) -> Any:
    if not isinstance(head.text_encoder, str | Path):
        return head.text_encoder
    from ..checkpoints.loading import load

    return load(head.text_encoder, device=None if device == "auto" else device)


def compute_encoder_states(encoder: Any, texts: Sequence[str]) -> Tensor:
    texts = [text.strip() for text in texts]
    if not all(texts):
        raise ValueError("cannot encode an empty text")
    return encoder.encode(texts, convert_to_tensor=True, show_progress_bar=False).float().cpu()


class Embedder:
    """Loads each model lazily. If the head has a text encoder, encoding texts never loads the backbone."""

    def __init__(self, head: SunstoneHead, dtype: str = "float32", device: str | None = None) -> None:
        self.head = head
        self.device = device
        self.backbone = Backbone(head.config, dtype, device)

    @cached_property
    def text_encoder(self) -> Any:
        return load_text_encoder(self.head, self.device)

    def encode_images(self, images: Sequence[Any]) -> Tensor:
        """Encode RGB Pillow images."""
        return self.head.encode_images(self.backbone.compute_image_states(images))

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        if self.head.text_encoder is None:
            return self.head.encode_texts(self.backbone.compute_text_states(texts))
        return self.head.encode_texts(compute_encoder_states(self.text_encoder, texts))
