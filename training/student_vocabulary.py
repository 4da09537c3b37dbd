"""A student's tokenizer: its teacher's, with the corpus's whole words added and with no unknown token."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

SUBWORD_PREFIX = "##"  # of a piece that does not start its word
BYTE_TOKENS = [f"<0x{value:02X}>" for value in range(256)]
_VOCAB_SIZE = 64_000
_MAX_WORD_LENGTH = 23
_LOWER_CASE_BONUS = 3  # a common noun is worth more than a name that is as frequent
_MIN_WORD_SCORE = 5  # a word must occur more than once


def create_student_tokenizer(teacher_tokenizer: Any, texts: Iterable[str], max_length: int) -> PreTrainedTokenizerFast:
    """Copy the tokenizer without its special tokens, which would dilute the pooling. Extend it if it is WordPiece."""
    backend = getattr(teacher_tokenizer, "backend_tokenizer", teacher_tokenizer)
    if not isinstance(backend, Tokenizer):
        raise ValueError("The first teacher needs a fast tokenizer (tokenizer.json), since the student copies it")
    description = json.loads(backend.to_str()) | {"post_processor": None, "padding": None, "truncation": None}
    backend = Tokenizer.from_str(json.dumps(description))
    if isinstance(backend.model, models.WordPiece) and backend.model.continuing_subword_prefix == SUBWORD_PREFIX:
        backend = _extend_wordpiece(backend, texts)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=getattr(teacher_tokenizer, "pad_token", None) or "[PAD]",
        unk_token=getattr(teacher_tokenizer, "unk_token", None),
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
    )


def _extend_wordpiece(teacher: Tokenizer, texts: Iterable[str]) -> Tokenizer:
    """Add tokens for frequent words, since small blocks cannot compose a word's pieces, and convert to BPE.

    WordPiece maps all unknown text to one id. BPE can fall back to bytes, and with these merges it splits most words
    as WordPiece does.
    """
    ids = teacher.get_vocab()
    pieces = [piece for piece in sorted(ids, key=ids.__getitem__) if not piece.startswith("[unused")]
    # Merging word prefixes first imitates WordPiece, which takes the longest prefix in its vocabulary.
    merges = [
        (piece[:split], SUBWORD_PREFIX + piece[split:])
        for piece in sorted(pieces, key=lambda piece: piece.startswith(SUBWORD_PREFIX))
        for split in range(1 + len(SUBWORD_PREFIX) * piece.startswith(SUBWORD_PREFIX), len(piece))
        if piece[:split] in ids and SUBWORD_PREFIX + piece[split:] in ids
    ]
    words = [word for word in _rank_words(teacher, texts) if word not in ids]
    tokens = [*pieces, *BYTE_TOKENS, *words[: max(0, _VOCAB_SIZE - len(pieces) - len(BYTE_TOKENS))]]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    options = {"continuing_subword_prefix": SUBWORD_PREFIX, "byte_fallback": True, "ignore_merges": True}
    student = Tokenizer(models.BPE(vocabulary, merges, **options))
    student.normalizer, student.pre_tokenizer = teacher.normalizer, teacher.pre_tokenizer
    student.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.WordPiece(SUBWORD_PREFIX)])
    return student


def _rank_words(teacher: Tokenizer, texts: Iterable[str]) -> list[str]:
    """Return the frequent words, normalized as the teacher does, by descending score."""
    surface_counts: Counter[str] = Counter()
    for text in texts:
        surface_counts.update(dict.fromkeys(re.findall(r"[^\W_]+", text), 1))
    scores: Counter[str] = Counter()
    for surface, count in surface_counts.items():
        word = teacher.normalizer.normalize_str(surface) if teacher.normalizer else surface
        if word.isalnum() and not word.isdigit() and len(word) <= _MAX_WORD_LENGTH:
            scores[word] += count * (1 + _LOWER_CASE_BONUS * surface.islower())
    return [word for word, score in scores.most_common() if score >= _MIN_WORD_SCORE]


def list_single_token_texts(tokenizer: PreTrainedTokenizerFast) -> list[str]:
    """Decode each token separately, in the order of the ids."""
    texts = tokenizer.backend_tokenizer.decode_batch([[index] for index in range(len(tokenizer))], False)
    return [text.strip().removeprefix(SUBWORD_PREFIX) or text for text in texts]


def tokenize_texts(tokenizer: PreTrainedTokenizerFast, texts: Sequence[str]) -> list[list[int]]:
    """Return the token ids that `encode` would pass to the model."""
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    return [encoding.ids for encoding in backend.encode_batch_fast(texts)]
