# ruff: noqa: RUF001
import math
import sqlite3
from itertools import batched
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import grt
from grt.corpus.search import Searcher, passages
from grt.corpus.search.indexing import embed_passages

TEXTS = ["rain in the hills", "", "a dog barks", "stocks fell today", "the cat sleeps", "fresh bread", "a long walk"]


@pytest.fixture(params=["engine", "encoder"])
def model(request):
    """Return a `grt.Encoder`, or the `SentenceTransformer` of `grt.load`."""
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("top_k", [1, 3, 100])
def test_zero_keyword_weight_gives_exact_cosine(model, write_files, monkeypatch, top_k):
    monkeypatch.setattr(passages, "BLOCK_PASSAGES", 4)
    write_files({"notes.txt": "\n".join(TEXTS)})
    (results,) = grt.search_corpus(model, grt.Corpus("notes.txt"), ["a cat"], top_k=top_k, keyword_weight=0)
    cosines = model.encode(TEXTS) @ model.encode("a cat")
    best = [row for row in np.argsort(-cosines) if TEXTS[row]][:top_k]
    assert [(line, text) for _, line, text in results] == [(row + 1, TEXTS[row]) for row in best]
    np.testing.assert_allclose([hit.score for hit in results], cosines[best], atol=1e-5)


WORDS = st.lists(st.sampled_from(["red", "green", "blue", "cyan", "pink"]), min_size=1, max_size=6)


@given(st.lists(WORDS, min_size=1, max_size=12), WORDS, st.floats(0, 1))
def test_score_matches_documented_formula(bag_encoder, write_files, monkeypatch, rows, query, weight):
    monkeypatch.setattr(passages, "BLOCK_PASSAGES", 3)
    texts = [" ".join(row) for row in rows]
    write_files({"rows.txt": "\n".join(texts)})
    (results,) = Searcher(bag_encoder, "rows.txt").search([" ".join(query)], 99, weight)
    idf = {word: math.log((len(rows) + 1) / (sum(word in row for row in rows) + 0.5)) for word in query}
    for match in results:
        row = rows[match.line - 1]
        length_norm = 1.2 * (0.25 + 0.75 * len(match.text) / np.mean([len(t) for t in texts]))
        bm25 = sum(idf[word] * 2.2 * row.count(word) / (row.count(word) + length_norm) for word in query)
        cosine = np.dot(*bag_encoder.encode([match.text, " ".join(query)]))
        assert match.score == pytest.approx((1 - weight) * cosine + weight * bm25 / sum(map(idf.get, query)), abs=1e-5)
    assert sorted(match.line for match in results) == list(range(1, len(rows) + 1))
    assert [match.score for match in results] == sorted((match.score for match in results), reverse=True)


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("parseHeader", "def parse_header(line)"),
        ("header parsing", "self.parseHeader(line)"),
        ("server", "class HTTPServer"),
        ("kxtg6700", "the KX-TG6700 phone"),
        ("KX-TG6700", "the kxtg6700 phone"),
        ("cafe", "le Café"),
        ("東京", "私は東京に住む"),
        ("οδος", "η ΟΔΌΣ μου"),
        ("καλημερα", "Καλημέρα κόσμε"),
        ("елка", "новогодняя Ёлка"),
        ("замок", "ста\u0301рый за\u0301мок"),
        ("strasse", "die Straße"),
        ("lodz", "miasto Łódź"),
        ("كتب", "كَتَبَ الولد"),
        ("שלום", "שָׁלוֹם לך"),
        ("ภาษา", "ฉันพูดภาษาไทย"),
        ("cooperate", "we co\u00adoperate"),
        ("to be", "to be or not"),
        ("what is the zebra", "zebras"),
    ],
)
def test_keywords_match_other_spellings(bag_encoder, write_files, query, text):
    write_files({"rows.txt": f"what is the time\n{text}\nsomething else"})
    first, second = Searcher(bag_encoder, "rows.txt").search([query], 2, keyword_weight=1)[0]
    assert (first.text, second.score) == (text, 0)


@pytest.mark.parametrize(
    "words", [("किला", "केला", "काला", "कल"), ("दिन", "दीन", "दान"), ("படி", "பாடு", "பிடி"), ("мой", "мои")]
)
def test_keywords_distinguish_words_by_their_vowel_signs(bag_encoder, write_files, words):
    write_files({"rows.txt": "\n".join(words)})
    for word, (first, second) in zip(words, Searcher(bag_encoder, "rows.txt").search(words, 2, 1), strict=True):
        assert (first.text, second.score) == (word, 0)


@given(st.lists(st.sampled_from([*"\"*^():-+{}\0'", "NEAR", "NOT", "AND", "OR", "words:"]), max_size=6))
def test_query_is_not_parsed_as_fts_syntax(bag_encoder, write_files, operators):
    write_files({"rows.txt": "lion\nzebra\ntiger"})
    first, second = Searcher(bag_encoder, "rows.txt").search(
        [" ".join([*operators, "zebra", *operators])], 2, keyword_weight=1
    )[0]
    assert (first.text, second.score) == ("zebra", 0) and first.score > 0


@given(
    st.lists(st.sampled_from(["word ", "é😀", "\n", "\n\n", "# Title\n", "```\n", "- x\n", ". ", " " * 70, "y" * 50]))
)
@pytest.mark.parametrize("markdown", [False, True])
def test_passages_cover_text_with_correct_line_numbers(monkeypatch, markdown, parts):
    monkeypatch.setattr(passages, "PASSAGE_CHARACTERS", 20)
    monkeypatch.setattr(passages, "CHUNK_CHARACTERS", 64)
    text = "".join(parts * 3)
    results = list(passages.split_stream(map("".join, batched(text, 64, strict=False)), markdown))
    assert "".join("".join(passage.text for passage in results).split()) == "".join(text.split())
    for line, end_line, piece, *_ in results:
        assert len(piece) <= 20 and piece in "\n".join(text.split("\n")[line - 1 : end_line])


def test_vector_includes_tokens_beyond_max_seq_length(bag_encoder):
    bag_encoder.max_seq_length = 8
    (vector,) = embed_passages(bag_encoder, ["a " * 30 + "zebra"])
    assert vector @ bag_encoder.encode(["zebra"])[0] > 0 and np.linalg.norm(vector) == pytest.approx(1)


def test_decomposed_accents_score_the_same(bag_encoder, write_files):
    write_files({"rows.txt": "caf\u00e9_2 noir\ncafe\u0301_2 noir\ntea"})
    first, second = Searcher(bag_encoder, "rows.txt").search(["cafe_2"], 2, keyword_weight=1)[0]
    assert first.score == second.score > 0.5


def test_long_row_is_one_hit(bag_encoder, write_files):
    write_files({"rows.txt": "zebra " * 2000 + "\nzebra crossing\nlion"})
    assert [match.line for match in Searcher(bag_encoder, "rows.txt").search(["zebra"], 2)[0]] == [1, 2]


def test_copies_are_returned_in_path_order(bag_encoder, write_files):
    write_files({"b/z.txt": "zebra", "b/a.txt": "zebra", "b/m.txt": "lion"})
    assert [match.path.name for match in Searcher(bag_encoder, "b").search(["zebra"], 2)[0]] == ["a.txt", "z.txt"]
    assert sorted(bag_encoder.embedded_texts) == ["lion", "zebra"]


def test_many_queries_and_repeated_calls_agree(bag_encoder, write_files):
    write_files({"rows.txt": "\n".join(f"item {number}" for number in range(70))})
    searcher = Searcher(bag_encoder, "rows.txt")
    queries = [f"item {number}" for number in range(70)]
    for _ in range(2):
        assert [results[0].text for results in searcher.search(queries, 1)] == queries


def test_files_outside_scope_do_not_affect_scores(bag_encoder, write_files):
    write_files({"d/a.txt": "zebra crossing", "d/b.txt": "lion", "d/c.txt": "zebra zebra"})
    alone = Searcher(bag_encoder, "d/a.txt", "d/b.txt", cache="one").search(["zebra lion"])
    Searcher(bag_encoder, "d", cache="two").search(["zebra"])
    bag_encoder.embedded_texts.clear()
    assert (
        Searcher(bag_encoder, "d/a.txt", "d/b.txt", cache="two").search(["zebra lion"]) == alone
        and not bag_encoder.embedded_texts
    )
    with sqlite3.connect(*Path("two").rglob("*.sqlite")) as index:
        assert index.execute("SELECT count(*) FROM passages").fetchone() == (3,)
    index.close()


@pytest.mark.parametrize("name", ["Passport renewal.md", "passport_renewal.txt", "2024-PassportRenewal.html"])
def test_file_name_is_searched(engine, write_files, name):
    write_files({f"d/{name}": "Bring two photos and the fee.", "d/trip.md": "Pack the passport and the tickets."})
    write_files({"d/gym.md": "The membership renewal is due in May."})
    assert Searcher(engine, "d").search(["passport renewal"])[0][0].path.name == name
    Path("d", name).rename("d/errand" + Path(name).suffix)
    scores = {match.path.stem: match.score for match in Searcher(engine, "d").search(["passport renewal"], 3, 1)[0]}
    assert scores["errand"] == 0


def test_sentence_in_long_document_outranks_partial_matches(engine, write_files):
    topics = ["hash table", "cipher", "database index", "sorting method", "keyboard driver", "cache"]
    files = {f"d/{number}.txt": f"Report {number} describes a {topics[number % 6]}. " * 3 for number in range(200)}
    files |= {f"d/k{number}.txt": f"Each key of the {topic} is a unique key." for number, topic in enumerate(topics)}
    files |= {f"d/s{number}.txt": f"The {topic} has spare capacity." for number, topic in enumerate(topics)}
    lines = [f"Day {number}: watered the tomatoes and walked to the river." for number in range(910)]
    lines[900] = "The spare key is under the flower pot."
    write_files(files | {"d/diary.txt": "\n".join(lines)})
    best = Searcher(engine, "d").search(["where is the spare key"])[0][0]
    assert lines[900] in best.text and best.line <= 901 <= best.end_line


def test_texts_in_memory_score_as_rows_and_are_not_stored(model, write_files, read_cache_bytes):
    matches = Searcher(model, texts=iter(TEXTS)).search("a cat", 3)
    assert not read_cache_bytes() and {match.path for match in matches} == {None}
    write_files({"notes.txt": "\n".join(TEXTS)})
    (expected,) = Searcher(model, "notes.txt").search(["a cat"], 3)
    assert [match.text for match in matches] == [TEXTS[match.line - 1] for match in expected]
    assert [match.line for match in matches] == [match.line for match in expected]
    assert [match.score for match in matches] == pytest.approx([match.score for match in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ((), {}, "either paths"),
        ((".",), {"texts": ["a"]}, "either paths"),
        ((["a", "b"],), {}, "as `texts`"),
        ((), {"texts": ["a", None]}, r"texts\[1\] must be a str"),
        ((), {"texts": [" "]}, "no text"),
        ((), {"texts": ["a"], "include": "*.md"}, "apply to files"),
    ],
)
def test_searcher_rejects_invalid_arguments(bag_encoder, paths, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Searcher(bag_encoder, *paths, **options)
