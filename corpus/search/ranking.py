"""Scoring every passage that a search covers, and selecting the best."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..encoders import TextEncoder, encode_documents
from .index import LENGTH, OFFSET_BITS, STARTS_CONTEXT, STARTS_HIT, VECTOR, Index, VectorChunk
from .keywords import compute_bm25, normalize_keywords, normalize_query

# One relevant sentence barely moves the vector of a passage on other topics. So the passages that contain most of the
# query's terms are also scored by their best sentence, which can only raise their cosine and their keyword score.
RESCORED_PASSAGES = 32
SENTENCE_WEIGHT = 0.5  # of a sentence's cosine, unless it has every term of the query
_TIE_BREAK_SCALE = 1 / 16  # of BM25, among passages with the same terms
_SENTENCE_BOUNDARY = re.compile(r"\n|(?<=[.!?])\s+(?=[^a-z])|(?<=[\u0964\u3002])")


class Query(NamedTuple):
    text: str
    vector: np.ndarray


class RankedHit(NamedTuple):
    score: float
    best_passage_id: int
    first_passage_id: int  # differs from `best_passage_id` only in a long row


class Ranker:
    """Scores the passages of a set of blocks. Passages are indexed here in the order of their ids.

    The first `compute_cosines` streams the vectors, so that a single search needs little memory. The second keeps them.
    """

    def __init__(self, block_ids: np.ndarray) -> None:
        """Prepare to score `block_ids`, whose order breaks ties."""
        self._block_ids, self._tie_order = np.unique(block_ids, return_index=True)
        self._has_layout = False
        self._cached_chunks: list[VectorChunk] = []

    def compute_cosines(self, index: Index, query_vectors: np.ndarray) -> np.ndarray:
        """Return a row for each query, with a value for each passage."""
        if self._has_layout and not self._cached_chunks:
            self._cached_chunks = list(index.iter_vector_chunks(self._block_ids.tolist()))
        block_sizes = []
        attributes = []
        products = []
        for chunk in self._cached_chunks or index.iter_vector_chunks(self._block_ids.tolist()):
            products.append(query_vectors @ chunk.rows[:, VECTOR:].T)
            if not self._has_layout:
                block_sizes += chunk.block_sizes
                attributes.append(chunk.rows[:, :VECTOR].copy())
        if not self._has_layout:
            self._set_layout(np.array(block_sizes), np.concatenate(attributes))
        return np.concatenate(products, axis=1)

    def _set_layout(self, block_sizes: np.ndarray, attributes: np.ndarray) -> None:
        self._block_sizes = block_sizes
        self._block_starts = np.cumsum(block_sizes) - block_sizes
        self._lengths = attributes[:, LENGTH]
        self._hit_bounds = np.append(np.flatnonzero(attributes[:, STARTS_HIT]), len(attributes))
        self._contexts = np.cumsum(attributes[:, STARTS_CONTEXT], dtype=np.int64) - 1
        self._context_lengths = np.bincount(self._contexts, self._lengths)
        self._has_layout = True

    def create_mask(self, block_ids: np.ndarray) -> np.ndarray:
        """Return whether each passage is in one of `block_ids`."""
        return np.repeat(np.isin(self._block_ids, block_ids), self._block_sizes)

    def compute_scores(
        self, index: Index, encoder: TextEncoder, query: Query, cosines: np.ndarray, keyword_weight: float
    ) -> np.ndarray:
        """Combine `cosines`, which are -inf for excluded passages, with the keyword scores of `query`."""
        term_counts = Counter(term for _, term in index.tokenize_texts([normalize_query(query.text)]))
        in_passages = [(count, self._to_indices(index.find_occurrences(term))) for term, count in term_counts.items()]
        in_contexts = [(count, self._contexts[indices]) for count, indices in in_passages]
        own_scores, term_weights = compute_bm25(in_passages, self._lengths)
        context_scores = compute_bm25(in_contexts, self._context_lengths)[0][self._contexts]
        # A context can only raise a score. Otherwise a long document would bury its one relevant passage.
        keyword_scores = (own_scores + np.maximum(own_scores, context_scores)) / 2
        is_included = np.isfinite(cosines)
        cosines = np.where(is_included, cosines, 0)
        term_fractions = {
            term: weight / sum(term_weights) for term, weight in zip(term_counts, term_weights, strict=True)
        }
        coverage = np.zeros(len(cosines), np.float32)
        for (_, indices), fraction in zip(in_passages, term_fractions.values(), strict=True):
            coverage[indices] += fraction
        candidates = _select_candidates((coverage + _TIE_BREAK_SCALE * own_scores) * is_included)
        if sentences := self._select_sentences(index, candidates, term_fractions):
            rescored = list(sentences)
            texts, sentence_coverage = zip(*sentences.values(), strict=True)
            sentence_cosines = encode_documents(encoder, list(texts)) @ query.vector
            sentence_weights = np.where(np.isclose(sentence_coverage, 1), 1, SENTENCE_WEIGHT)
            cosines[rescored] += sentence_weights * (sentence_cosines - cosines[rescored]).clip(min=0)
            keyword_scores[rescored] = np.maximum(keyword_scores[rescored], sentence_coverage)
        return np.where(is_included, (1 - keyword_weight) * cosines + keyword_weight * keyword_scores, -np.inf)

    def _select_sentences(
        self, index: Index, candidates: np.ndarray, term_weights: dict[str, float]
    ) -> dict[int, tuple[str, float]]:
        """Return the sentence with the greatest total term weight, and that total, for each candidate with several."""
        sentences: list[str] = []
        owners: list[int] = []
        for candidate, passage_id in zip(candidates.tolist(), self._to_ids(candidates).tolist(), strict=True):
            parts = [part for part in _SENTENCE_BOUNDARY.split(index.load_passage(passage_id).text) if part.strip()]
            if len(parts) > 1:
                sentences += parts
                owners += [candidate] * len(parts)
        occurrences = index.tokenize_texts(list(map(normalize_keywords, sentences)), list(term_weights))
        totals: dict[int, float] = defaultdict(float)
        for sentence_index, term in sorted(set(occurrences)):
            totals[sentence_index] += term_weights[term]
        best_sentences: dict[int, tuple[str, float]] = {}
        for sentence_index in sorted(totals, key=totals.__getitem__, reverse=True):
            best_sentences.setdefault(owners[sentence_index], (sentences[sentence_index], totals[sentence_index]))
        return best_sentences

    def _to_indices(self, passage_ids: np.ndarray) -> np.ndarray:
        """Convert passage ids to indices, omitting the passages that this search does not cover."""
        block_ids, offsets = np.divmod(passage_ids, 1 << OFFSET_BITS)
        block_indices = np.searchsorted(self._block_ids, block_ids).clip(max=len(self._block_ids) - 1)
        return (self._block_starts[block_indices] + offsets)[self._block_ids[block_indices] == block_ids]

    def _to_block_indices(self, indices: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._block_starts, indices, side="right") - 1

    def _to_ids(self, indices: np.ndarray) -> np.ndarray:
        block_indices = self._to_block_indices(indices)
        return (self._block_ids[block_indices] << OFFSET_BITS) + indices - self._block_starts[block_indices]

    def iter_best_hits(self, scores: np.ndarray, count: int) -> Iterator[RankedHit]:
        """Yield at most `count` hits, best first. Passages that score -inf are omitted."""
        bounds = self._hit_bounds
        hit_scores = scores if len(bounds) > len(scores) else np.maximum.reduceat(scores, bounds[:-1])
        count = min(count, len(hit_scores))
        hits = np.flatnonzero((hit_scores >= np.partition(hit_scores, -count)[-count]) & (hit_scores > -np.inf))
        tie_order = self._tie_order[self._to_block_indices(bounds[hits])]
        hits = hits[np.lexsort((tie_order, -hit_scores[hits]))[:count]]
        for hit, first_id in zip(hits, self._to_ids(bounds[hits]).tolist(), strict=True):
            best_offset = int(scores[bounds[hit] : bounds[hit + 1]].argmax())
            yield RankedHit(float(hit_scores[hit]), first_id + best_offset, first_id)


def _select_candidates(scores: np.ndarray) -> np.ndarray:
    """Return the indices of the highest positive `scores`. A tie at the cutoff is left out, so order has no effect."""
    count = RESCORED_PASSAGES + 1
    return np.flatnonzero(scores > (np.partition(scores, -count)[-count] if len(scores) >= count else 0))
