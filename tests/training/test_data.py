from dataclasses import replace

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from grt.training.batches import DistributedBatchSampler, split_validation
from grt.training.columns import Columns
from grt.training.examples import join_examples, read_examples
from grt.training.settings import FINETUNE
from grt.training.sources import Source, TextStream


@pytest.fixture
def read_csv(tmp_path):
    def write_and_read(text, *names, score=None, label=None):
        (tmp_path / "data.csv").write_text(text)
        columns = Columns(names, score, label)
        return read_examples(Source.parse(tmp_path / "data.csv").open("train", columns.expected), columns)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "sentence1,sentence2,score\nNA,b,0.5\nc,007,1\n",
        "My pairs;;;\n\nID;Score;Sentence 1;Sentence 2\n1;0,5;NA;b\n;;;\n2;1;c;007\n",
        "QUERY\tAnswer\tlabel\r\nNA \tb\t5e-1\r\nc\t007\tTRUE\r\n",
    ],
)
def test_file_variants_yield_same_examples(read_csv, text):
    examples = read_csv(text)
    assert (examples.get_texts(0), examples.get_texts(1), list(examples.scores)) == (
        ["NA", "c"],
        ["b", "007"],
        [0.5, 1],
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("anchor,positive\n", "has no rows"),
        ("anchor,positive\na,b\n", "only one row"),
        ("anchor,negative\na,b\nc,d\n", "has no column 'positive'"),
        ("anchor,positive\na,b\nc, \n", "line 3: 'positive' is empty"),
        ("sentence1,sentence2,rating\na,b,1\nc,d,0\n", "has no column 'score'"),
        ("query,answer,is_correct\na,b,1\nc,d,0\n", "'is_correct' contains only 0 and 1"),
        ("sentence1,sentence2,score\na,b,1\nc,d,high\n", "line 3: the score 'high' is not a number"),
        ("sentence1,sentence2,score\na,b,nan\nc,d,1\n", "line 2: the score 'nan'"),
        ("sentence1,sentence2,score\na,b,\nc,d,1\n", "line 2: the score ''"),
        ('sentence1,sentence2,score\na,b,"1,000"\nc,d,1\n', "line 2: the score '1,000'"),
        ("sentence1,sentence2,score\na,b,1\nc,d,1\n", "every 'score' is 1"),
        ("sentence1,sentence2,label\na,b,0\nc,d,1\ne,f,2\n", "may contain class indices"),
    ],
)
def test_invalid_data_error_names_file_and_row(read_csv, text, message):
    with pytest.raises(ValueError, match=rf"data\.csv.*{message}"):
        read_csv(text)


def test_accepts_explicit_column_names(read_csv):
    text = "n,left,right,wrong\n3,a,b,x\n5,c,d,y\n"
    assert read_csv(text, "right", "left", "wrong").get_texts(0) == ["b", "d"]
    assert read_csv(text, "left", "right", score="n").scores.tolist() == [3, 5]
    assert read_csv("anchor,positive,negative_1,negative_2\na,b,c,d\ne,f,g,h\n").kind == "pairs with 2 negatives"
    assert read_csv("id,query,answer\n0,a,b\n1,c,d\n2,e,f\n").kind == "pairs"


LABELLED = [("My card is lost", "007"), ("Where is it?", "late"), ("It was stolen", "007"), ("Still waiting", "late")]


@pytest.mark.parametrize(
    ("header", "row", "names", "label"),
    [
        ("text,label", "{0},{1}", [], None),
        ("text,label", "{0},{1}", ["text", "label"], None),
        ("ID;Intent;Utterance", "1; {1} ;{0}", [], None),
        ("question,category,url", "{0},{1},x", [], None),
        ("title,text,label", "x,{0},{1}", [], None),
        ("text,label,response", "{0},{1},x", [], None),
        ("queue,ticket", "{1},{0}", [], None),
        ("ticket,Class", "{0},{1}", [], None),
        ("query,answer,queue", "{0},x,{1}", [], "queue"),
        ("a,b,c", "{0},x,{1}", ["a"], "c"),
    ],
)
def test_infers_text_and_label_columns(read_csv, header, row, names, label):
    examples = read_csv("\n".join([header, *(row.format(*cells) for cells in LABELLED)]), *names, label=label)
    assert examples.kind == "labelled texts"
    assert list(zip(examples.texts, examples.labels, strict=True)) == LABELLED


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("ticket,queue\na,x\nb,x\nc,y\nd,y\n", ["ticket", "queue"], "label_column='queue'"),
        ("question,sentence,label\na,b,1\nc,d,0\n", [], "may score pairs or label single texts"),
        ("text,text_pair,label\na,b,1\nc,d,0\n", [], "may score pairs or label single texts"),
        ("text,score\na,1\nb,1\nc,0\nd,0\n", [], "label_column"),
        ("a,b,c\nx,y,z\nx,y,z\n", ["a"], "name the labels with `label_column`"),
        ("text,label\na,x\nb,\n", [], "line 3: 'label' is empty"),
    ],
)
def test_rejects_ambiguous_label_columns(read_csv, text, names, message):
    with pytest.raises(ValueError, match=message):
        read_csv(text, *names)


@given(st.floats(0.01, 100), st.floats(-5, 5))
def test_join_rescales_scores_per_file(read_csv, scale, offset):
    def read_scored_pairs(scores):
        return read_csv("sentence1,sentence2,score\n" + "".join(f"a,b,{score}\n" for score in scores))

    joined = join_examples([read_scored_pairs([0, 5, 4]), read_scored_pairs(np.array([1, 0, 0.5]) * scale + offset)])
    assert joined.scores == pytest.approx([0, 1, 0.8, 1, 0, 0.5])


def test_join_deduplicates_texts(read_csv):
    joined = join_examples([read_csv("query,answer\na,b\nc,d\n"), read_csv("query,answer\ne,d\na,f\n")])
    assert joined.rows.tolist() == [[0, 1], [2, 3], [4, 3], [0, 5]] and joined.get_texts(1) == ["b", "d", "d", "f"]


def test_reads_hub_data_sets_like_files(monkeypatch):
    requests = []

    def load_dataset(name, config, split):
        requests.append((name, config, split))
        return datasets.Dataset.from_dict({"text1": ["a", "c"], "text2": ["b", "d"], "score": [0.5, None]})

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(TextStream(["me/data"], "text2").iter_shards()) == [["b", "d"]]
    with pytest.raises(ValueError, match=r"me/data:pair@train\[:9\], row 2"):
        read_examples(Source.parse("me/data:pair@train[:9]").open("test", []), Columns())
    assert requests == [("me/data", None, "train"), ("me/data", "pair", "train[:9]")]
    for mistyped in ("data/pairs.csv", "pairs", "a/b/c"):
        with pytest.raises(FileNotFoundError):
            Source.parse(mistyped)


@given(st.integers(8, 200), st.sampled_from([2, 4, 8]), st.integers(0, 9))
def test_batches_are_independent_of_process_count(example_count, batch_size, seed):
    settings = replace(FINETUNE, batch_size=batch_size, epochs=1, seed=seed)
    lengths = np.random.default_rng(seed).choice([5, 40, 300], example_count)
    single_process_batches = list(DistributedBatchSampler(example_count, settings, lengths=lengths))
    per_process_batches = zip(
        *(DistributedBatchSampler(example_count, settings, process, 2, lengths) for process in (0, 1)), strict=True
    )
    assert [[*first, *second] for first, second in per_process_batches] == single_process_batches
    assert (
        len({index for batch in single_process_batches for index in batch}) == example_count // batch_size * batch_size
    )
    assert sum(lengths[batch].min() < 300 == lengths[batch].max() for batch in single_process_batches) <= 1


@given(st.integers(2, 3000))
def test_validation_split_is_disjoint(example_count):
    rows, held_out_indices = split_validation(example_count, 100, 0)
    assert sorted([*rows, *held_out_indices]) == list(range(example_count)) and len(held_out_indices) <= 100
    assert (len(held_out_indices) >= 10) == (example_count >= 200)
