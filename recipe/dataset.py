"""Build the training set: augment each shard, label it with the teachers, and store token ids with their targets."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from augmentation import Augmenter
from labelling import PackedTokens, Teacher
from texts import SHARD_COUNT, read_shard
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoTokenizer

from grt.training.targets import Projection

MAX_TOKENS = 256
TRAINING_SHARD_COUNT = SHARD_COUNT - 1  # the last shard is held out
_TUNED_WEIGHT = 0.65  # in the target of an everyday sentence


class TokenizedTexts(NamedTuple):
    student_ids: list[list[int]]
    teacher_texts: list[str]
    teacher_tokens: dict[str, PackedTokens]  # for each general teacher
    everyday_rows: np.ndarray


class ShardTokenizer(torch.utils.data.Dataset):
    """Item i is training shard `i % TRAINING_SHARD_COUNT` in epoch `i // TRAINING_SHARD_COUNT`."""

    def __init__(self, shard_directory: Path, tokenizer_path: Path, teachers: dict[str, Teacher]) -> None:
        self.shard_directory = shard_directory
        self.student_tokenizer = Tokenizer.from_file(str(tokenizer_path))
        self.teacher_tokenizers = {
            name: AutoTokenizer.from_pretrained(teacher.path_or_id).backend_tokenizer
            for name, teacher in teachers.items()
        }
        for tokenizer in (self.student_tokenizer, *self.teacher_tokenizers.values()):
            tokenizer.no_padding()
            tokenizer.enable_truncation(MAX_TOKENS)
        tokens = json.loads(tokenizer_path.read_bytes())["model"]["vocab"]
        self.vocabulary = [token for token in tokens if token.isascii() and token.isalnum()]

    def tokenize_for_student(self, texts: list[str]) -> list[list[int]]:
        """Give a text with no token the padding token, so that the store keeps its row."""
        return [encoding.ids or [0] for encoding in self.student_tokenizer.encode_batch_fast(texts)]

    def tokenize_texts(
        self, student_texts: list[str], teacher_texts: list[str], is_everyday: list[bool]
    ) -> TokenizedTexts:
        tokens = {
            name: PackedTokens.from_texts(tokenizer, teacher_texts)
            for name, tokenizer in self.teacher_tokenizers.items()
        }
        student_ids = self.tokenize_for_student(student_texts)
        return TokenizedTexts(student_ids, teacher_texts, tokens, np.flatnonzero(is_everyday))

    def tokenize_shard(self, shard_index: int, epoch: int, stride: int = 1) -> TokenizedTexts:
        records = read_shard(self.shard_directory, shard_index)[::stride]
        examples = Augmenter(str(shard_index), epoch, self.vocabulary).iter_examples(records)
        return self.tokenize_texts(*map(list, zip(*examples, strict=True)))

    def __getitem__(self, index: int) -> TokenizedTexts:
        return self.tokenize_shard(index % TRAINING_SHARD_COUNT, index // TRAINING_SHARD_COUNT)


class TargetBuilder:
    """Combine the teachers' labels into one target for each text. `sample` determines the projections.

    The general teachers, scaled to the same variance, are concatenated and reduced by PCA. For everyday sentences that
    is blended with the tuned teacher's vector, rotated into the same space.
    """

    def __init__(self, teachers: dict[str, Teacher], sample: TokenizedTexts, width: int) -> None:
        self.teachers = teachers
        labels = self._label_general(sample)
        self.scales = labels.var(0).sum(1, keepdim=True).rsqrt()
        vectors = (labels * self.scales).flatten(1).cpu()
        general = Projection.from_pca(vectors, width)
        tuned = Projection.from_alignment(self._label_everyday(sample).cpu(), general(vectors[sample.everyday_rows]))
        self.general = general.to(labels.device)
        self.tuned = tuned.to(labels.device)

    def _label_general(self, texts: TokenizedTexts) -> Tensor:
        tokens = texts.teacher_tokens
        return torch.stack([self.teachers[name].label_texts(texts.teacher_texts, tokens[name]) for name in tokens], 1)

    def _label_everyday(self, texts: TokenizedTexts) -> Tensor:
        ids, lengths = texts.teacher_tokens["minilm"]  # the tuned teacher has the same tokenizer
        is_everyday = np.isin(np.arange(len(lengths)), texts.everyday_rows)
        tokens = PackedTokens(ids[is_everyday.repeat(lengths)], lengths[is_everyday])
        return self.teachers["tuned"].label_texts([texts.teacher_texts[row] for row in texts.everyday_rows], tokens)

    def compute_targets(self, texts: TokenizedTexts) -> np.ndarray:
        targets = self.general((self._label_general(texts) * self.scales).flatten(1))
        if len(rows := texts.everyday_rows):
            targets[rows] = F.normalize(targets[rows].lerp(self.tuned(self._label_everyday(texts)), _TUNED_WEIGHT))
        return targets.half().cpu().numpy()

    def compute_token_targets(self, texts: TokenizedTexts) -> np.ndarray:
        return self.general.project_tokens((self._label_general(texts) * self.scales).flatten(1)).half().cpu().numpy()
