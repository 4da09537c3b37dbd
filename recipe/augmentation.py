"""Derive training texts from records: crops, keyword queries, copies with replaced words, and misspelt copies."""

import random
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from texts import Record


class Example(NamedTuple):
    student_text: str
    teacher_text: str  # differs only where `student_text` is misspelt
    is_everyday: bool


class Augmenter:
    """Epoch 0 has every record unchanged. Each later epoch has new variants, which the student cannot memorize."""

    def __init__(self, seed: str, epoch: int, vocabulary: Sequence[str]) -> None:
        self.rng = random.Random(f"{seed}/{epoch}")
        self.epoch = epoch
        self.vocabulary = vocabulary

    def crop_words(self, text: str, min_count: int, max_count: int) -> str:
        words = text.split()
        count = self.rng.randint(min_count, max_count)
        start = self.rng.randint(0, max(0, len(words) - count))
        return " ".join(words[start : start + count])

    def make_query(self, text: str) -> str:
        words = [word.strip(".,;:()\"'") for word in self.crop_words(text, 2, 14).split()]
        keywords = [word for word in words if len(word) > 3 and self.rng.random() < 0.6]
        return " ".join(keywords[:6] or words)

    def replace_words(self, text: str) -> str:
        """Drop some words, and replace others uniformly from the vocabulary, so that rare tokens get gradients."""
        words = [word for word in text.split() if self.rng.random() > 0.1]
        return " ".join(self.rng.choice(self.vocabulary) if self.rng.random() < 0.15 else word for word in words)

    def misspell_word(self, text: str) -> str:
        """Swap, drop, double or replace one letter of a long word."""
        words = text.split()
        if candidates := [index for index, word in enumerate(words) if len(word) > 4 and word.isalpha()]:
            word = words[index := self.rng.choice(candidates)]
            start = self.rng.randint(1, len(word) - 2)
            first = word[start]
            second = word[start + 1]
            typo = self.rng.choice((second + first, second, 2 * first + second, self.rng.choice("aeiou") + second))
            words[index] = word[:start] + typo + word[start + 2 :]
        return " ".join(words)

    def _iter_passage_variants(self, title: str, text: str) -> Iterator[str]:
        body = text
        if self.epoch and self.rng.random() < 0.75:
            body = self.crop_words(text, 25, 200) if self.rng.random() < 0.7 else self.replace_words(text)
        yield f"{title} {body}" if self.rng.random() < 0.4 else body
        yield title if self.epoch == 0 else f"{self.crop_words(title, 2, 12)} {self.make_query(text)}"
        yield self.make_query(text if self.rng.random() < 0.7 else title)
        yield self.crop_words(text, 6, 40)

    def _make_line_variant(self, text: str, previous_text: str) -> str:
        if self.epoch == 0:
            return text
        draw = self.rng.random()
        if draw < 0.3:
            return self.replace_words(text)
        if draw < 0.6:
            return self.crop_words(text, 2, 16)
        if draw < 0.73:
            return self.make_query(text)
        if draw < 0.85:
            return self.replace_words(self.crop_words(text, 2, 8))
        if draw < 0.9:
            return " ".join(self.rng.choices(self.vocabulary, k=self.rng.randint(1, 3)))
        return f"{self.crop_words(text, 4, 30)} {previous_text}"

    def iter_examples(self, records: Sequence[Record]) -> Iterator[Example]:
        for previous, (title, text, is_everyday) in pairwise([*records[-1:], *records]):
            variants = (
                self._iter_passage_variants(title, text) if title else [self._make_line_variant(text, previous.text)]
            )
            for variant in filter(str.strip, variants):
                is_misspelt = len(variant) < 100 and self.rng.random() < 0.04
                yield Example(self.misspell_word(variant) if is_misspelt else variant, variant, is_everyday)
