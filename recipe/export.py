"""Write a trained student as the repository's `model.safetensors`, `config.json` and `tokenizer.json`."""

import json
import math
from pathlib import Path

import torch
from safetensors.torch import save_file

from grt.files.atomic import atomic_directory
from grt.modeling_grt import GRTModel
from grt.shared_grt import MAX_BIGRAM_VOCAB_SIZE

_STRAIGHT_QUOTES = {"\u2018": "'", "\u2019": "'", "\u201c": '"', "\u201d": '"'}
_FLOAT16_WEIGHTS = ("phase_angles", "direct.weight", "expand.weight", "contract.weight")
_PHASE_STEP = math.tau / 256


@torch.no_grad()
def copy_quote_weights(model: GRTModel, vocabulary: dict[str, int]) -> None:
    """Give curly quotes the weights of straight ones. A normalizer would do the same, but slow every text."""
    source_ids = torch.arange(len(vocabulary), device=model.device)
    for curly, straight in _STRAIGHT_QUOTES.items():
        if curly in vocabulary and straight in vocabulary:
            source_ids[vocabulary[curly]] = vocabulary[straight]
    assert model.head is not None and model.head.words is not None and model.pair_turns is not None
    for table in (*model.embedding.state_dict().values(), model.head.words.stems, model.head.words.log_weights):
        if table.dim():
            table.copy_(table[source_ids])
    bigrams = model.pair_turns
    keys = bigrams.keys.clamp_min(0)
    pairs = source_ids[torch.stack((keys // MAX_BIGRAM_VOCAB_SIZE, keys % MAX_BIGRAM_VOCAB_SIZE), 1)]
    rows = bigrams.compute_indices(pairs, pairs >= 0)[:, 1]
    bigrams.codes.copy_(bigrams.codes[rows])
    bigrams.row_steps.copy_(bigrams.row_steps[rows] * (rows >= 0))


def write_checkpoint(model: GRTModel, tokenizer_path: Path, output_directory: Path) -> None:
    """Store the large tensors in 16 or 8 bits. They load as float32."""
    tokenizer = json.loads(tokenizer_path.read_bytes())
    copy_quote_weights(model, tokenizer["model"]["vocab"])
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    stored = {name: tensor.half() if name.endswith(_FLOAT16_WEIGHTS) else tensor for name, tensor in tensors.items()}
    if model.config.token_radii:
        # The cast wraps 128 to -128, which is the same angle.
        stored["embedding.phase_angles"] = (
            (tensors["embedding.phase_angles"] / _PHASE_STEP).round().long().to(torch.int8)
        )
        stored["embedding.phase_step"] = torch.tensor(_PHASE_STEP)
    model.config.architectures = [type(model).__name__]
    model.config.dtype = torch.float32
    with atomic_directory(output_directory, overwrite=True) as temporary_directory:
        save_file(stored, temporary_directory / "model.safetensors", {"format": "pt"})
        model.config.to_json_file(temporary_directory / "config.json")
        compact = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
        (temporary_directory / "tokenizer.json").write_text(compact, encoding="utf-8")
