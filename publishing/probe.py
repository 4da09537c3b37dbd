"""Computes probe vectors for a staged directory. Also runs as a script, without access to this package."""

import json
import sys
from pathlib import Path
from typing import Any

import torch

TEXTS = [
    "A man is playing a guitar on stage.",
    "The stock market closed higher today.",
    "How do I reset my password? " * 12,
    "naïve café, 007",
    "",
]


def get_encoder_options() -> dict[str, Any]:
    return {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


def compute_encoder_vectors(model: Any) -> list[list[float]]:
    return model.encode(TEXTS, normalize_embeddings=True, show_progress_bar=False).tolist()


def compute_head_vectors(head: Any) -> list[list[float]]:
    generator = torch.Generator().manual_seed(0)
    images, texts = (torch.randn(2, side.in_features, generator=generator) for side in (head.image, head.text))
    return [*head.encode_images(images).tolist(), *head.encode_texts(texts).tolist()]


def _compute_vectors_with_remote_code(kind: str, directory: str) -> list[list[float]]:
    if kind == "head":
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        return compute_head_vectors(
            get_class_from_dynamic_module("sunstone_head.SunstoneHead", directory).from_pretrained(directory)
        )
    from sentence_transformers import SentenceTransformer

    return compute_encoder_vectors(SentenceTransformer(directory, trust_remote_code=True, **get_encoder_options()))


if __name__ == "__main__":
    sys.modules["grt"] = None  # type: ignore[assignment]  # makes every import of the package fail
    result_path = Path(sys.argv[1])
    directories = json.loads(sys.argv[2])
    result_path.write_text(
        json.dumps({kind: _compute_vectors_with_remote_code(kind, path) for kind, path in directories.items()})
    )
