"""A digest of everything that determines a model's vectors."""

import hashlib
import json
from typing import TYPE_CHECKING, Any

import torch

from ..shared_grt import EXTENSION_SIZES

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

# These config keys describe a model's origin or runtime, and do not affect its output.
_METADATA_KEYS = {"_name_or_path", "architectures", "auto_map", "dtype", "transformers_version", "use_cache"}


def compute_fingerprint(model: SentenceTransformer) -> str:
    """Hash the weights, settings and tokenizer to 32 hex digits. Saving, loading and the device do not affect it."""
    settings = {
        "modules": [_get_module_settings(module) for module in model],
        "max_seq_length": model.max_seq_length,
        "truncate_dim": model.truncate_dim,
        "prompts": {name: text for name, text in model.prompts.items() if text},
        "default_prompt_name": model.default_prompt_name,
        "tokenizer": _get_tokenizer_settings(model.tokenizer),
    }
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def _get_module_settings(module: Any) -> tuple[str, dict[str, Any]]:
    if hasattr(module, "auto_model"):
        config = module.auto_model.config.to_diff_dict()
        # A disabled option hashes as an absent key.
        ignored_keys = {key for key in (*EXTENSION_SIZES, "token_radii") if not config.get(key)}
        ignored_keys |= _METADATA_KEYS if config.get("exact_word_size") else {"exact_word_share", *_METADATA_KEYS}
        return "Transformer", {key: value for key, value in config.items() if key not in ignored_keys}
    return type(module).__name__, module.get_config_dict()


def _get_tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "to_str"):
        return dict(tokenizer.get_vocab())
    # The backend stores the padding and truncation of its last call.
    settings = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
    return settings | {"truncation_side": getattr(tokenizer, "truncation_side", "right")}
