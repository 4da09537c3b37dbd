"""The torch-free encoder: NumPy, a tokenizer, and a native library built from the kernel tree."""

from .checkpoint import SHIPPED, Unsupported, resolve_checkpoint_name
from .encoder import Encoder

__all__ = ["SHIPPED", "Encoder", "Unsupported", "resolve_checkpoint_name"]
