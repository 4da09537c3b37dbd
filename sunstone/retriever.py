"""A head and its backbone as a `SentenceTransformer` that encodes images and texts."""

import os
from collections.abc import Sequence
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import InputModule

from ..sunstone_head import SunstoneHead
from .embedder import Embedder, load_head
from .photos import Image, convert_to_srgb, is_photo, open_photo

_IMAGES_PER_BATCH = 8


class Retriever(InputModule):
    """Encodes any mix of texts, Pillow images and photo paths. For inference only: it computes no gradients."""

    def __init__(self, head: SunstoneHead, dtype: str = "float32") -> None:
        super().__init__()
        self.head = head
        self.dtype_name = dtype
        self._embedder: Embedder | None = None

    @property
    def embedder(self) -> Embedder:
        """The embedder for the head's device. It is recreated when the device changes."""
        device = str(self.head.image.weight.device)
        if self._embedder is None or self._embedder.device != device:
            self._embedder = Embedder(self.head, self.dtype_name, device)
        return self._embedder

    @property
    def modalities(self) -> list[str]:
        return ["text", "image", "message"]  # in sentence-transformers, a mixed batch is a "message"

    @property
    def max_seq_length(self) -> int:
        return self.head.config.max_tokens

    def get_embedding_dimension(self) -> int:
        return self.head.image.out_features

    def preprocess(self, inputs: Sequence[Any], prompt: str | None = None, **_: Any) -> dict[str, Any]:
        items = [_load_item(item) for item in inputs]
        return {"items": [(prompt or "") + item if isinstance(item, str) else item for item in items]}

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        items = features["items"]
        vectors = torch.empty(len(items), self.head.image.out_features, device=self.head.image.weight.device)
        if text_rows := [row for row, item in enumerate(items) if isinstance(item, str)]:
            vectors[text_rows] = self.embedder.encode_texts([items[row] for row in text_rows])
        image_rows = (row for row, item in enumerate(items) if not isinstance(item, str))
        for rows in batched(image_rows, _IMAGES_PER_BATCH, strict=False):
            vectors[list(rows)] = self.embedder.encode_images([items[row] for row in rows])
        return features | {"sentence_embedding": vectors}

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
        self.head.save_pretrained(output_path)

    @classmethod
    def load(cls, model_name_or_path: str, subfolder: str = "", **options: Any) -> Self:
        hub_options = {name: options.get(name) for name in ("token", "revision", "local_files_only")}
        name = Path(model_name_or_path, subfolder) if subfolder else model_name_or_path
        head = SunstoneHead.from_pretrained(name, cache_dir=options.get("cache_folder"), **hub_options)
        return cls(head, str((options.get("model_kwargs") or {}).get("dtype", "float32")).removeprefix("torch."))


def _load_item(item: Any) -> Any:
    if isinstance(item, Image.Image):
        return convert_to_srgb(item)
    if isinstance(item, str) and item.startswith(("http://", "https://")) and is_photo(Path(item)):
        raise ValueError(f"{item} is a URL: download the photo, and pass its path")
    if isinstance(item, str) and not (is_photo(Path(item)) and os.path.isfile(item)):  # noqa: PTH113
        return item
    if isinstance(item, str | Path):
        return open_photo(item)
    raise ValueError(f"a Sunstone model encodes texts, Pillow images and paths of photos, not {type(item).__name__}")


def load(head: SunstoneHead | str | Path, dtype: str = "float32", **options: Any) -> SentenceTransformer:
    """Wrap `head` in a `SentenceTransformer`. `options` are passed to its constructor."""
    retriever = Retriever(head if isinstance(head, SunstoneHead) else load_head(head), dtype)
    return SentenceTransformer(modules=[retriever], **options)
