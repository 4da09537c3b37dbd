"""The torch-free examples, run with the real libraries."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import grt

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
RUN_WITHOUT_TORCH = """
import json, runpy, sys
class TorchBlocker:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers", "sentence_transformers"):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, TorchBlocker())
example = runpy.run_path(sys.argv[1], run_name="__main__")
print(json.dumps(eval(sys.argv[2], example)))
"""


@pytest.fixture(scope="module")
def engine():
    return grt.Encoder()


def run_example(file_name, module_name, expression="None"):
    """Run the example in a process without torch. Return its output lines, and `expression` in its namespace."""
    if not find_spec(module_name):
        pytest.skip(f"{module_name} is not installed")
    command = [sys.executable, "-c", RUN_WITHOUT_TORCH, EXAMPLES / file_name, expression]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    *lines, value = result.stdout.splitlines()
    return lines, json.loads(value)


def assert_finds_password_note(engine, lines):
    score, note = lines[0].split(maxsplit=1)
    assert note == "Reset your password from the account page."
    assert float(score) == pytest.approx(engine.similarity("I forgot my password", note)[0, 0], abs=6e-4)


@pytest.mark.parametrize(
    ("file_name", "module_name"), [("langchain_store.py", "langchain_core"), ("llamaindex_retriever.py", "llama_index")]
)
def test_retriever_returns_matching_note_with_engine_cosine(engine, file_name, module_name):
    lines, _ = run_example(file_name, module_name)
    assert_finds_password_note(engine, lines)


def test_chroma_stores_and_searches_engine_vectors(engine):
    expression = "NOTES, build_collection(NOTES).get(include=['embeddings'])['embeddings'].tolist()"
    lines, (texts, vectors) = run_example("chroma_store.py", "chromadb", expression)
    assert_finds_password_note(engine, lines)
    np.testing.assert_allclose(vectors, engine.encode(texts), atol=1e-6)


def test_semhash_indexes_engine_vectors_and_removes_paraphrases(engine):
    expression = "TEXTS, build_index(TEXTS).index.vectors.tolist()"
    lines, (texts, vectors) = run_example("semhash_deduplicate.py", "semhash", expression)
    assert lines == texts[::2]
    np.testing.assert_array_equal(vectors, engine.encode(texts))


def test_sklearn_clusters_by_topic_and_classifies_new_texts():
    lines, _ = run_example("sklearn_cluster_classify.py", "sklearn")
    labels = [line.partition(":")[0] for line in lines]
    assert labels[0] != labels[3]
    assert labels == [labels[0]] * 3 + [labels[3]] * 3 + ["account", "delivery"]
