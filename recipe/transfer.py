"""Initialize a new student from a trained checkpoint of the same shape, with any vocabulary."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grt.modeling_grt import GRTModel
from grt.shared_grt import MAX_BIGRAM_VOCAB_SIZE
from grt.training.student_init import get_content_pair_mask
from grt.training.student_model import StudentModel
from grt.training.token_store import TokenStore

_COPIED_MODULES = (
    "repeat_turns",
    "place_turns",
    "pos_encoding",
    "blocks",
    "final_norm",
    "head.direct",
    "head.expand",
    "head.contract",
)
_SAMPLE_SIZE = 8000  # texts, to fit the head to the new targets
_RIDGE = 1e-3  # relative to the inputs' mean variance


def _fit_linear_map(inputs: Tensor, outputs: Tensor) -> Tensor:
    gram = inputs.T.double() @ inputs.double()
    return torch.linalg.solve(
        gram + _RIDGE * gram.diag().mean() * torch.eye(len(gram)), inputs.T.double() @ outputs.double()
    ).float()


def _transfer_tokens(model: Any, source: Any, source_ids: Tensor) -> None:
    """Copy the shared tokens. Map the other tokens' initial vectors into the source's basis by ridge regression."""
    is_shared = source_ids >= 0
    is_content = get_content_pair_mask(model.config).repeat_interleave(2)
    vectors = model.embedding.vectors
    source_vectors = F.normalize(source.embedding(source_ids[is_shared])) * vectors[0].norm()
    mapping = _fit_linear_map(vectors[is_shared][:, is_content], source_vectors[:, is_content])
    vectors[:, is_content] = F.normalize(vectors[:, is_content] @ mapping) * (is_content.sum() / 2).sqrt()
    vectors[is_shared] = source_vectors
    for name in ("embedding.log_magnitude", "head.words.log_weights"):
        model.get_parameter(name)[is_shared] = source.get_parameter(name)[source_ids[is_shared]]


def _transfer_bigrams(model: Any, source: Any, source_ids: Tensor) -> None:
    keys = model.pair_turns.packed.keys
    pairs = source_ids[
        torch.stack((keys // MAX_BIGRAM_VOCAB_SIZE, keys % MAX_BIGRAM_VOCAB_SIZE), 1) * (keys[:, None] >= 0)
    ]
    rows = source.pair_turns.compute_indices(pairs.clamp_min(0), (pairs >= 0) & (keys[:, None] >= 0))[:, 1]
    model.pair_turns.angles.copy_(source.pair_turns(rows))


def _align_head(student: StudentModel, store: TokenStore) -> None:
    """Fold into the head the linear map from its vectors to the store's targets."""
    # The second half of the store has no supervised texts, whose targets are zero.
    rows = np.linspace(len(store) // 2, len(store) - 1, _SAMPLE_SIZE).astype(np.int64)
    rows = rows[store.lengths[rows].argsort()]
    batches = (store.get_batch(chunk).values() for chunk in np.array_split(rows, 32))
    vectors = F.normalize(
        torch.cat([student(*batch, use_blocks=False) for batch in batches])[:, : student.semantic_dim]
    )
    mapping = _fit_linear_map(vectors, torch.tensor(store.vectors[rows, : student.semantic_dim]))
    head = student.model.head
    for weight in (head.direct.weight, head.contract.weight, head.contract.bias):
        weight.copy_(mapping.T @ weight)


@torch.no_grad()
def transfer_weights(student: StudentModel, source: GRTModel, source_ids: Tensor, store: TokenStore) -> None:
    """`source_ids` has each token's id in `source`, or -1."""
    model = student.model
    _transfer_tokens(model, source, source_ids)
    _transfer_bigrams(model, source, source_ids)
    for name in _COPIED_MODULES:
        model.get_submodule(name).load_state_dict(source.get_submodule(name).state_dict())
    _align_head(student, store)
