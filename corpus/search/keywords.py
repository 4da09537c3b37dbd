"""The keyword side of a search: word normalization and BM25."""

import re
import unicodedata
from functools import lru_cache

import numpy as np

_K1 = 1.2
_B = 0.75

_STOP_WORDS = """a about after all also am an and any are as at be been being but by can could did do does for from had
has have he her his how i if in into is it its me my of on or our shall she should so such than that the their them then
there these they this those to us was we were what when where which while who whom why will with would you your"""
_STOP_WORD = re.compile(rf"\b(?:{'|'.join(_STOP_WORDS.split())})\b", re.IGNORECASE)
_IDENTIFIER = re.compile(r"(?<![\w./-])(?=[\w./-]*?(?:[\d_]|[A-Za-z][A-Z][a-z]|[a-z][A-Z]))[\w./-]+")
_PART_BOUNDARY = re.compile(r"[_./-]|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?<=\d)(?=\D)|(?<=\D)(?=\d)")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED_CHARACTER = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
# Marks that writers may omit. Other marks, such as Indic vowel signs, distinguish words.
_OPTIONAL_MARK = re.compile(
    r"(?<![\u0418\u0438\u0423\u0443])\u0306|(?<![\u0406\u0456])\u0308"  # short I, short U and Yi are Cyrillic letters
    r"|[\u0300-\u0305\u0307\u0309-\u036f\u1ab0-\u1aff\u1dc0-\u1dff\u20d0-\u20ff]"  # Latin, Greek and Cyrillic accents
    r"|[\u0591-\u05bd\u05bf\u05c1\u05c2\u05c4\u05c5\u05c7]"  # Hebrew points
    r"|[\u0610-\u061a\u0640\u064b-\u065f\u0670]"  # Arabic vowel marks and tatweel
    r"|[\u00ad\u200c\u200d\u2060\ufe00-\ufe0f]"  # soft hyphen, joiners and variation selectors
)
_STROKED_LETTERS = str.maketrans("øłđħ\N{LATIN SMALL LETTER DOTLESS I}", "oldhi")  # these have no decomposition


def normalize_keywords(text: str) -> str:
    """Prepare `text` for SQLite's tokenizer: fold case and accents, and add each identifier both split and joined.

    `parseHeader` then matches `parse_header` and "parse the header", and `KX-TG6700` matches `kxtg6700`.
    """
    # Most words are plain ASCII, and these checks are faster than a cache lookup.
    return " ".join(
        [
            word if word.isalpha() and word.isascii() and word[1:].islower() else _normalize_word(word)
            for word in text.split()
        ]
    )


def normalize_query(query: str) -> str:
    """Apply `normalize_keywords`, and remove the stop words unless the query has no other words."""
    words = normalize_keywords(query)
    content_words = _STOP_WORD.sub(" ", words)
    return content_words if re.search(r"[^\W_]", content_words) else words


@lru_cache(32_768)
def _normalize_word(word: str) -> str:
    if word.isascii():
        return _IDENTIFIER.sub(_expand_identifier, word)
    word = unicodedata.normalize("NFC", _OPTIONAL_MARK.sub("", unicodedata.normalize("NFKD", word)))
    word = _IDENTIFIER.sub(_expand_identifier, _UNSPACED_CHARACTER.sub(r" \g<0> ", word))
    return word.casefold().translate(_STROKED_LETTERS)


def _expand_identifier(match: re.Match[str]) -> str:
    identifier = match[0]
    joined_parts = re.split(r"[./-]", identifier.replace("_", ""))
    if re.search(r"\d", identifier):
        joined_parts = ["".join(joined_parts)]
    return " ".join(dict.fromkeys(_PART_BOUNDARY.split(identifier) + joined_parts))


def compute_idf(matching_count: int, text_count: int) -> float:
    return float(np.log1p((text_count - matching_count + 0.5) / (matching_count + 0.5)))


def compute_bm25(occurrences: list[tuple[int, np.ndarray]], lengths: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Return each text's BM25 and each term's weight. A text of average length with each term once scores 1.

    For each term, `occurrences` has its count in the query, and the index of the text for each of its occurrences.
    FTS5's own `bm25()` would count files that this search does not cover, and ignore a term in half of the texts.
    """
    scores = np.zeros(len(lengths), np.float32)
    mean_length = lengths.mean()
    weights = []
    for query_count, text_indices in occurrences:
        matching_texts, counts = np.unique(text_indices, return_counts=True)
        weights.append(query_count * compute_idf(len(matching_texts), len(lengths)))
        length_norm = _K1 * (1 - _B + _B * lengths[matching_texts] / mean_length)
        scores[matching_texts] += weights[-1] * counts * (_K1 + 1) / (counts + length_norm)
    return scores / (sum(weights) or 1), weights
