"""The interface `TextEncoder`, and the choice between the engine, for a GRT on a CPU, and PyTorch."""

import os
import platform
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from .. import explain_missing_extra
from ..engine import Encoder, Unsupported
from ..files.outputs import StrPath
from .torch_encoder import BATCH_SIZE, TorchEncoder

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer


class TextEncoder(Protocol):
    """The members that `grt.Encoder`, which documents them, shares with `TorchEncoder`."""

    @property
    def dimension(self) -> int: ...

    @property
    def max_seq_length(self) -> int: ...

    @property
    def fingerprint(self) -> str: ...

    @property
    def prompts(self) -> dict[str, str]: ...

    @property
    def pooling_mode(self) -> str: ...

    def get_prompt(self, prompt_name: str | None = None) -> str: ...

    def encode(self, texts: Any, truncate_dim: int | None = None, *, prompt_name: str | None = None) -> np.ndarray: ...

    def encode_with_counts(
        self,
        texts: Any,
        truncate_dim: int | None = None,
        *,
        prompt_name: str | None = None,
        truncation_side: Literal["left", "right"] | None = None,
    ) -> tuple[np.ndarray, Any]: ...

    def encode_rows(self, texts: list[str], truncate_dim: int | None = None) -> tuple[np.ndarray, int]: ...

    def list_tokens(self, text: str, *, add_special_tokens: bool = True) -> list[tuple[int, str, bool]]: ...

    def decode_ids(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str: ...


def open_encoder(name: StrPath | None = None, device: str | None = None, batch_size: int = BATCH_SIZE) -> TextEncoder:
    """Open a directory or Hub id on `device`, by default the fastest available. Only PyTorch uses `batch_size`."""
    engine_error: Exception | None = None
    if device == "cpu" or (device is None and not has_accelerator()):
        try:
            return Encoder(name)
        except (Unsupported, ImportError) as error:
            engine_error = error
        except OSError:
            # sentence-transformers resolves a name without an organization, such as all-MiniLM-L6-v2.
            is_bare_name = isinstance(name, str) and name != "shipped" and "/" not in name and not Path(name).exists()
            if not (is_bare_name and find_spec("sentence_transformers")):
                raise
    try:
        with explain_missing_extra():
            from ..checkpoints.loading import load
    except ImportError as error:
        message = f"{engine_error}. With PyTorch it may run, but {error}" if engine_error else str(error)
        raise ImportError(message) from None
    return TorchEncoder(load(name, device=device), batch_size)


def as_encoder(model: TextEncoder | SentenceTransformer, batch_size: int = BATCH_SIZE) -> TextEncoder:
    """Wrap a `SentenceTransformer` in a `TorchEncoder`, and return a `TextEncoder` unchanged."""
    return model if hasattr(model, "encode_with_counts") else TorchEncoder(model, batch_size)


def encode_queries(encoder: TextEncoder, texts: list[str]) -> np.ndarray:
    """Return unit vectors, computed with the model's query prompt."""
    return encoder.encode(texts, prompt_name="query")


def encode_documents(encoder: TextEncoder, texts: list[str]) -> np.ndarray:
    """Return unit vectors, computed with the model's document prompt."""
    return encoder.encode(texts, prompt_name="document")


def has_accelerator() -> bool:
    """Return whether PyTorch has a GPU. Importing torch takes seconds, so its library files are inspected first."""
    spec = sys.modules.get("torch", True) and find_spec("torch")
    if not spec or not spec.origin:
        return False
    library_names = " ".join(file.name for file in Path(spec.origin).parent.glob("lib/*torch_*"))
    nvidia_drivers = ["/dev/nvidiactl", "/dev/dxg", "/dev/nvmap", os.path.expandvars("%WINDIR%/System32/nvcuda.dll")]
    may_have_accelerator = (
        not library_names  # a Linux distribution's build installs them elsewhere
        or ("torch_cuda" in library_names and any(map(os.path.exists, nvidia_drivers)))
        or "torch_hip" in library_names
        or "torch_xpu" in library_names
        or (sys.platform == "darwin" and platform.machine() == "arm64")
    )
    if may_have_accelerator:
        with suppress(ImportError):
            import torch

            return torch.accelerator.is_available()
    return False
