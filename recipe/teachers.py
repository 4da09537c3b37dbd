"""The shipped checkpoint's three teachers, and the training of the one that is tuned on scored pairs."""

from pathlib import Path

import torch
import torch.nn.functional as F
from labelling import Teacher, pool_states
from transformers import AutoModel, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_INT8 = "Xenova/all-MiniLM-L6-v2"
PARAPHRASE_MINILM = "sentence-transformers/paraphrase-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-embedding-small-english-r2"
_EPOCH_COUNT = 2
_BATCH_SIZE = 32
_LEARNING_RATE = 1e-4


def create_teachers(directory: Path) -> dict[str, Teacher]:
    """`directory / "tuned"` must hold the result of `write_tuned_teacher` before that teacher labels."""
    return {
        "minilm": Teacher(MINILM, directory / "minilm-labels", int8_repo_id=MINILM_INT8),
        "granite": Teacher(GRANITE, directory / "granite-labels", uses_cls=True),
        "tuned": Teacher(str(directory / "tuned"), directory / "tuned-labels"),
    }


def write_tuned_teacher(pairs: list[dict], output_directory: Path) -> None:
    """Average two fine-tunes of one MiniLM, then fit each pair's cosine to its score."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, other = (AutoModel.from_pretrained(name).to(device) for name in (MINILM, PARAPHRASE_MINILM))
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    with torch.no_grad():
        for weight, other_weight in zip(model.parameters(), other.parameters(), strict=True):
            weight.lerp_(other_weight, 0.5)
    model.embeddings.requires_grad_(False)
    # A batch holds pairs of similar length, which halves the padding.
    lengths = torch.tensor([max(len(pair["sentence1"]), len(pair["sentence2"])) for pair in pairs])
    batches = []
    for _ in range(_EPOCH_COUNT):
        sorted_batches = (lengths * (1 + 0.4 * torch.rand(len(pairs)))).argsort().split(_BATCH_SIZE)
        batches += [sorted_batches[index] for index in torch.randperm(len(sorted_batches))]
    optimizer = torch.optim.AdamW(model.parameters(), _LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 30, 1 - step / len(batches)))
    for rows in batches:
        batch = [pairs[row] for row in rows]
        texts = [pair[key] for key in ("sentence1", "sentence2") for pair in batch]
        features = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        with torch.autocast(device, torch.bfloat16):
            first, second = pool_states(model(**features).last_hidden_state, features["attention_mask"]).chunk(2)
        scores = torch.tensor([pair["score"] for pair in batch], device=device)
        F.mse_loss(F.cosine_similarity(first, second), scores).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
