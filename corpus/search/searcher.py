"""The search API."""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, overload

import numpy as np

from ...files.decoding import DEFAULT_ENCODING
from ...files.outputs import StrPath
from ..encoders import BATCH_SIZE, TextEncoder, as_encoder, encode_queries
from ..source import Corpus
from .collection import FileCollection, TextCollection
from .globs import Globs, PathFilter
from .index import OFFSET_BITS, DamagedIndexError, Index
from .indexing import ProgressCallback
from .pruning import prune_deleted_roots
from .ranking import Query
from .skipped import SkippedFile
from .sources import Request, Split
from .storage import get_index_root

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

KEYWORD_WEIGHT = 0.4
_QUERY_BATCH_SIZE = 32  # each query takes 8 bytes for each passage


@dataclass(frozen=True)
class Match:
    """A passage of a document, or a row."""

    score: float
    path: Path | None  # None for a text in memory
    line: int  # counted in `unit`, from 1
    end_line: int
    text: str
    columns: dict[str, str] = field(default_factory=dict)  # a table's other cells
    unit: str = "line"  # or row, page, paragraph, slide or cell
    sheet: str | None = None
    cell_range: str | None = None  # a workbook row's non-empty cells, as in B4:D4

    @property
    def location(self) -> str:
        """The position in the file, as in `line 3-7`, `page 2` or `sheet Costs, B4:D4`."""
        if self.sheet is not None:
            return f"sheet {self.sheet}, {self.cell_range}"
        return f"{self.unit} {self.line}" + (f"-{self.end_line}" if self.end_line > self.line else "")


class Hit(NamedTuple):
    """The short form of a `Match`, for a search of one file."""

    score: float
    number: int
    text: str


class EmptyQueryError(ValueError):
    """A query with no tokens."""


class Searcher:
    """Searches files and directories, or `texts`. The first `search` updates the index, and later ones reuse it.

    A score is `(1 - keyword_weight) * cosine + keyword_weight * BM25`, with BM25 scaled to be about 1 for a full match.
    """

    def __init__(
        self,
        model: TextEncoder | SentenceTransformer,
        *paths: StrPath | Corpus,
        texts: Iterable[str] | None = None,
        include: Globs = (),
        exclude: Globs = (),
        column: str | None = None,
        encoding: str = DEFAULT_ENCODING,
        split: Split | None = None,
        cache: StrPath | None = None,
        progress: bool | ProgressCallback = True,
    ) -> None:
        if bool(paths) == (texts is not None):
            raise ValueError("Searcher needs either paths of files or directories, or `texts`")
        if any(isinstance(path, list | tuple) for path in paths):
            raise TypeError("pass each path as a separate argument, or a list of texts as `texts`")
        self._encoder = as_encoder(model)
        path_filter = PathFilter(include, exclude)
        self.collection: FileCollection | TextCollection
        if texts is None:
            request = Request(paths, column, encoding, split)
            self.collection = FileCollection(self._encoder, request, path_filter, get_index_root(cache), progress)
        elif path_filter or column or split:
            raise ValueError("include, exclude, column and split apply to files, and cannot be used with `texts`")
        else:
            prune_deleted_roots(get_index_root(cache))
            self.collection = TextCollection(self._encoder, [texts] if isinstance(texts, str) else texts)

    @property
    def skipped(self) -> list[SkippedFile]:
        """The files that the last search did not cover, sorted by path."""
        return self.collection.skipped

    def refresh(self) -> None:
        """Make the next `search` look for files that changed."""
        self.collection.refresh()

    @overload
    def search(  # type: ignore[overload-overlap]
        self, queries: str, top_k: int = ..., keyword_weight: float = ..., *, include: Globs = ..., exclude: Globs = ...
    ) -> list[Match]: ...

    @overload
    def search(
        self,
        queries: Sequence[str],
        top_k: int = ...,
        keyword_weight: float = ...,
        *,
        include: Globs = ...,
        exclude: Globs = ...,
    ) -> list[list[Match]]: ...

    def search(
        self,
        queries: str | Sequence[str],
        top_k: int = 10,
        keyword_weight: float = KEYWORD_WEIGHT,
        *,
        include: Globs = (),
        exclude: Globs = (),
    ) -> list[Match] | list[list[Match]]:
        """Return the best matches of one query, best first, or such a list for each of several queries.

        `include` and `exclude` filter the matches of this call. The constructor's also decide what is indexed.
        """
        query_list = [queries] if isinstance(queries, str) else list(queries)
        if not query_list:
            raise ValueError(f"queries must be a str or a non-empty sequence of str, got {queries!r:.60}")
        if top_k < 1:
            raise ValueError(f"top_k must be >= 1, got {top_k}")
        if not 0 <= keyword_weight <= 1:
            raise ValueError(f"keyword_weight must be from 0 to 1, got {keyword_weight}")
        vectors = encode_queries(self._encoder, query_list)
        for query, vector in zip(query_list, vectors, strict=True):
            if not query.strip() or not vector.any():
                raise EmptyQueryError(f"the query {query!r} has nothing to search for")
        arguments = (query_list, vectors, top_k, keyword_weight, PathFilter(include, exclude))
        try:
            results = self._search_index(*arguments)
        except DamagedIndexError as error:
            logging.getLogger("grt").warning("%s, and is rebuilt", error)
            results = self._search_index(*arguments)
        return results[0] if isinstance(queries, str) else results

    def _search_index(
        self, queries: list[str], vectors: np.ndarray, top_k: int, keyword_weight: float, path_filter: PathFilter
    ) -> list[list[Match]]:
        results = []
        with self.collection.open_index() as index:
            ranker = self.collection.ranker
            for rows in batched(range(len(queries)), _QUERY_BATCH_SIZE, strict=False):
                cosines = ranker.compute_cosines(index, vectors[list(rows)])
                if path_filter:
                    cosines[:, ~ranker.create_mask(self.collection.select_blocks(path_filter))] = -np.inf
                for row, scores in zip(rows, cosines, strict=True):
                    if keyword_weight:
                        query = Query(queries[row], vectors[row])
                        scores = ranker.compute_scores(index, self._encoder, query, scores, keyword_weight)
                    results.append(list(islice(self._iter_matches(index, scores, top_k, path_filter), top_k)))
        return results

    def _iter_matches(self, index: Index, scores: np.ndarray, count: int, path_filter: PathFilter) -> Iterator[Match]:
        for score, best_id, first_id in self.collection.ranker.iter_best_hits(scores, count):
            passage = index.load_passage(best_id)
            metadata = (passage if best_id == first_id else index.load_passage(first_id)).metadata or "{}"
            for path in self.collection.find_paths(best_id >> OFFSET_BITS, path_filter):
                yield Match(
                    score, path, passage.line, passage.end_line, passage.text, unit=passage.unit, **json.loads(metadata)
                )


def search_corpus(
    model: TextEncoder | SentenceTransformer,
    corpus: Corpus,
    queries: Sequence[str],
    *,
    top_k: int = 10,
    keyword_weight: float = KEYWORD_WEIGHT,
    batch_size: int = BATCH_SIZE,
    cache: StrPath | None = None,
    progress: bool = True,
) -> list[list[Hit]]:
    """Return each query's best rows of one file, best first. `keyword_weight=0` gives the cosine alone."""
    if isinstance(queries, str):
        raise ValueError(f"queries must be a sequence of str, got {queries!r:.60}")
    searcher = Searcher(as_encoder(model, batch_size), corpus, cache=cache, progress=progress)
    results = searcher.search(queries, top_k, keyword_weight)
    return [[Hit(match.score, match.line, match.text) for match in matches] for matches in results]
