"""Distills a head's text side into a sentence encoder, so that text queries need no backbone."""

from collections.abc import Sequence
from copy import deepcopy
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity
from tqdm.auto import tqdm

from ..sunstone_head import SideMap
from ..training.pair_adam import parameter_groups
from ..training.settings import HEAD_LR_SCALE
from .closed_form import ModalityStatistics, fit_ridge_regression
from .embedder import compute_encoder_states
from .pairs import compute_info_nce

_RIDGE = 0.1
_EPOCHS = 4
_MAX_STEPS = 2000
_BATCH_SIZE = 100
_TABLE_LR = 4e-2
_BLOCK_LR = 2e-3
_PROJECTION_RELATIVE_LR = 0.02
_CONTRASTIVE_WEIGHT = 0.1
_TEMPERATURE = 0.1
_VALIDATION_DIVISOR = 25


def distill_text_encoder(encoder: Any, texts: Sequence[str], targets: Tensor, images: Tensor) -> tuple[Any, SideMap]:
    """Return an encoder and a projection that map `texts` to `targets`. `images` has each text's photo vector.

    The projection is initialized by ridge regression. A copy of a GRT encoder is then fine-tuned, and returned if it
    scores higher on held-out captions.
    """
    states = compute_encoder_states(encoder, texts)
    order = torch.randperm(len(texts))
    validation_indices, training_indices = order.tensor_split([len(texts) // _VALIDATION_DIVISOR + 1])
    statistics = ModalityStatistics(states[training_indices, None])
    initial_projection = SideMap(fit_ridge_regression(statistics, targets[training_indices], _RIDGE).T, statistics.mean)
    if getattr(encoder.config, "model_type", None) != "grt":  # the learning rates are specific to GRT
        return encoder, initial_projection
    tuned = deepcopy(encoder).float().eval()
    projection = deepcopy(initial_projection)
    _finetune_encoder(tuned, projection, texts, targets, images, training_indices)
    tuned_states = compute_encoder_states(tuned, [texts[row] for row in validation_indices.tolist()])
    initial_score, tuned_score = (
        cosine_similarity(vectors, targets[validation_indices]).mean()
        for vectors in (initial_projection(states[validation_indices]), projection(tuned_states))
    )
    return (tuned, projection) if tuned_score > initial_score else (encoder, initial_projection)


@torch.enable_grad()
def _finetune_encoder(
    encoder: Any, projection: SideMap, texts: Sequence[str], targets: Tensor, images: Tensor, training_indices: Tensor
) -> None:
    groups = parameter_groups(encoder.requires_grad_(), _TABLE_LR, HEAD_LR_SCALE * _BLOCK_LR)
    groups.append({"params": [projection.weight], "lr": _PROJECTION_RELATIVE_LR * projection.weight.std().item()})
    epochs = (training_indices[torch.randperm(len(training_indices))].split(_BATCH_SIZE) for _ in range(_EPOCHS))
    batches = list(islice(chain.from_iterable(epochs), _MAX_STEPS))
    optimizer = torch.optim.Adam(groups, _BLOCK_LR, fused=encoder.device.type == "cpu")
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.01, len(batches))
    for batch in tqdm(batches, desc="Tuning the text encoder", disable=None, leave=False):
        inputs = encoder.preprocess([texts[row] for row in batch.tolist()])
        inputs = {
            name: value.to(encoder.device) if isinstance(value, Tensor) else value for name, value in inputs.items()
        }
        vectors = projection(encoder(inputs)["sentence_embedding"].float().cpu())
        contrastive_loss = compute_info_nce(images[batch], vectors, _TEMPERATURE)
        (_CONTRASTIVE_WEIGHT * contrastive_loss - cosine_similarity(vectors, targets[batch]).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
