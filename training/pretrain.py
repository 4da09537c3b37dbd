"""Pretraining a causal language model, the first step of the published recipe for an encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer, set_seed

from ..checkpoints.fingerprint import compute_fingerprint
from ..configuration_grt import GRTConfig
from ..engine import resolve_checkpoint_name
from ..files.atomic import StrPath
from ..files.parameters import format_parameter
from ..modeling_grt import GRTForCausalLM
from .batches import split_validation
from .cards import create_model_card, format_model_label, format_stage_section
from .reporting import Report
from .runs import TrainingRun
from .settings import BLOCK_SIZE, PRETRAIN, PUBLISHED_TOKENIZER, Settings
from .sources import TextStream
from .token_store import TokenStore, compute_digest
from .trainers import Stage, load_for_training, train_stage

_MAX_VALIDATION_TOKENS = 8192


def _create_model(config: GRTConfig, tokenizer: Any, seed: int) -> GRTForCausalLM:
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or "<|endoftext|>"})
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.model_max_length = config.max_position_embeddings
    config.vocab_size = len(tokenizer)
    for key in ("pad_token_id", "bos_token_id", "eos_token_id"):
        setattr(config, key, getattr(tokenizer, key))
    set_seed(seed)
    return GRTForCausalLM(config)


def _tokenize_blocks(texts: TextStream, tokenizer: Any, block_size: int, run: TrainingRun) -> np.ndarray:
    """Concatenate the texts, each followed by the EOS token, into a memory-mapped [blocks, block_size] array."""
    directory = run.directory / "corpus"
    eos_id = tokenizer.eos_token_id
    if run.is_main:
        run.log("Tokenizing")
        store = TokenStore(directory)
        for shard in islice(texts.iter_shards(), store.shard_count, None):
            rows = tokenizer(shard, return_attention_mask=False, verbose=False)["input_ids"]
            store.append([row if row[-1:] == [eos_id] else [*row, eos_id] for row in rows])
    run.processes.wait_for_everyone()
    ids = TokenStore(directory).ids
    if len(ids) < 2 * block_size:
        raise ValueError(f"{', '.join(texts.labels)}: {len(ids)} tokens do not fill two blocks of {block_size}")
    return ids[: len(ids) // block_size * block_size].reshape(-1, block_size)


@torch.no_grad()
def compute_perplexity(model: GRTForCausalLM, blocks: np.ndarray) -> float:
    model.eval()
    ids = torch.from_numpy(blocks).long().to(model.device)
    batches = ids.split(max(1024 // ids.shape[1], 1))  # the logits are large
    total_loss = sum(model(batch, labels=batch).loss.item() * len(batch) for batch in batches)
    return float(np.exp(total_loss / len(ids)))


def pretrain(
    data: Sequence[str],
    output: StrPath,
    *,
    settings: Settings = PRETRAIN,
    shape: Mapping[str, Any] | None = None,
    tokenizer_name: str | None = None,
    model_name: str | None = None,
    block_size: int | None = None,
    column: str | None = None,
    overwrite: bool = False,
) -> None:
    """Run `grt pretrain` on a new model with `shape` (keys of `GRTConfig`), or on the causal model `model_name`."""
    if model_name and (shape or tokenizer_name):
        raise ValueError(
            f"An existing model keeps its shape and tokenizer: omit those options, or {format_parameter('model_name')}"
        )
    config = GRTConfig(**shape or {})
    texts = TextStream(data, column)
    run = TrainingRun(output, overwrite, [*texts.paths_or_ids, *filter(None, [model_name, tokenizer_name])])
    identity: dict[str, Any] = {
        "command": "pretrain",
        "data": compute_digest([compute_digest(shard) for shard in texts.iter_shards()]),
    }
    if model_name:
        encoder = load_for_training(model_name, run)
        identity["model"] = compute_fingerprint(encoder)
        tokenizer = encoder.tokenizer
        model = GRTForCausalLM.from_pretrained(resolve_checkpoint_name(model_name), dtype=torch.float32)
        tokenizer.model_max_length = model.config.max_position_embeddings
        del encoder
    else:
        tokenizer_name = tokenizer_name or PUBLISHED_TOKENIZER
        tokenizer = AutoTokenizer.from_pretrained(resolve_checkpoint_name(tokenizer_name), trust_remote_code=False)
        model = _create_model(config, tokenizer, settings.seed)
        identity |= {"shape": dict(shape or {}), "tokenizer": compute_digest(sorted(tokenizer.get_vocab().items()))}
    position_count = model.config.max_position_embeddings
    block_size = min(BLOCK_SIZE, position_count) if block_size is None else block_size
    if not 2 <= block_size <= position_count:
        raise ValueError(f"block_size must be from 2 to the model's {position_count} positions, got {block_size}")

    with run.open_run(identity | {"block_size": block_size} | asdict(settings)):
        blocks = _tokenize_blocks(texts, tokenizer, block_size, run)
        train_indices, held_out_indices = split_validation(
            len(blocks), max(_MAX_VALIDATION_TOKENS // block_size, 1), settings.seed, min_example_count=2
        )
        run.log(f"Training {model.num_parameters():,} parameters on {len(train_indices) * block_size:,} tokens")

        def collate_batch(indices: np.ndarray, epoch: int) -> dict[str, Any]:
            ids = torch.from_numpy(blocks[train_indices[indices]]).long()
            return {"input_ids": ids, "labels": ids}

        def validate_model() -> Report:
            return {"held-out perplexity": compute_perplexity(model, blocks[held_out_indices])}

        stage = Stage(
            name="pretrain",
            settings=settings,
            example_count=len(train_indices),
            collate=collate_batch,
            validate=validate_model,
        )
        sections = [format_stage_section("Training", settings, train_stage(model, stage, run, tokenizer))]
        metadata = {
            "Started from" if model_name else "Tokenizer": [format_model_label(model_name or tokenizer_name)],
            f"Data ({blocks.size:,} tokens, in blocks of {block_size})": texts.labels,
        }
        run.publish(model, create_model_card(run.output.name, "pretrain", metadata, sections, causal=True), tokenizer)
