"""Faster attention for a vision tower in bfloat16 on a CPU, where PyTorch's fused kernel runs at float32 speed."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_IMPLEMENTATION_NAME = "grt_per_head"
_MAX_SCORES_PER_HEAD = 4096**2


def compute_attention_per_head(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Compute softmax(q k^T) v one head at a time, so that the scores stay in cache. Other cases fall back to SDPA."""
    is_causal = options.get("is_causal")
    is_supported = (
        attention_mask is None
        and options.get("position_bias") is None
        and not (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        and not (module.training or query.requires_grad)
        and query.shape == key.shape == value.shape
        and query.shape[2] ** 2 <= _MAX_SCORES_PER_HEAD
    )
    if not (is_supported and query.is_cpu and query.dtype == torch.bfloat16):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scaled = (query * (options.get("scaling") or query.shape[-1] ** -0.5)).contiguous()
    output = torch.empty_like(scaled)
    for q, k, v, out in zip(*(t.contiguous().flatten(0, 1) for t in (scaled, key.mT, value, output)), strict=True):
        torch.mm((q @ k).softmax(-1), v, out=out)
    return output.transpose(1, 2).contiguous(), None


def use_cpu_attention(model: Any) -> None:
    vision_config = getattr(model.config, "vision_config", None)
    if (
        vision_config
        and vision_config._attn_implementation == "sdpa"  # transformers has no public getter
        and model.device.type == "cpu"
        and model.dtype == torch.bfloat16
    ):
        AttentionInterface.register(_IMPLEMENTATION_NAME, compute_attention_per_head)
        AttentionMaskInterface.register(_IMPLEMENTATION_NAME, sdpa_mask)
        model.set_attn_implementation({"vision_config": _IMPLEMENTATION_NAME})
