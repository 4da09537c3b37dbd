"""Loads the artifacts of earlier releases, independently of the shipped weights. make.py creates each archive."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import grt
from grt.cli import main
from grt.corpus.job import Job
from grt.sunstone import PhotoIndex, Store, evaluate


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda archive: archive.name)
def expected(request, tmp_path, monkeypatch):
    """Unpack an archive into the working directory, and return the results that its release computed."""
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def assert_same_directions(vectors, expected):
    """Check the cosine bound that the engine's default precision guarantees."""
    assert (vectors * np.array(expected)).sum(1).min() > 0.9999


def test_checkpoint_loads_in_torch(expected, kernel_mode):
    """The checkpoint's saved code is tested too, because it loads its kernel from the installed package."""
    for model in (grt.load("encoder"), SentenceTransformer("encoder", trust_remote_code=True)):
        np.testing.assert_allclose(model.encode(expected["texts"]), expected["vectors"], atol=1e-5)
        model(model.preprocess(expected["texts"]))["sentence_embedding"].sin().sum().backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_checkpoint_loads_in_engine(expected):
    vectors = grt.Encoder("encoder", precision="float32").encode(expected["texts"])
    np.testing.assert_allclose(vectors, expected["vectors"], atol=1e-5)


@pytest.mark.parametrize("name", ["head", "grt-head"])
def test_heads_and_states(expected, name):
    recalls = evaluate(grt.SunstoneHead.from_pretrained(name), Store("states"))
    assert json.loads(json.dumps(recalls)) == expected["recalls"][name]


def test_index_searches_and_updates_without_backbone(expected):
    def compute_scores():
        return {hit.path.name: hit.score for hit in PhotoIndex("photos").search(expected["texts"][1], top=99)}

    assert compute_scores() == pytest.approx(expected["scores"], abs=1e-4)
    Path("photos/7.png").unlink()
    del expected["scores"]["7.png"]
    assert main(["sunstone", "index", "photos"]) == 0
    assert compute_scores() == pytest.approx(expected["scores"], abs=1e-4)


def test_search_cache_is_not_reused_across_models(expected, encoder):
    for model in (encoder, grt.load("encoder")):
        (hits,) = grt.search_corpus(model, grt.Corpus("few.txt"), ["red"], top_k=99, cache="cache", keyword_weight=0)
        cosines = model.encode(expected["texts"]) @ model.encode("red")
        np.testing.assert_allclose([hit.score for hit in sorted(hits, key=lambda hit: hit.number)], cosines, atol=1e-5)


def test_unfinished_embedding_completes(expected, capsys, monkeypatch):
    """Format 1 has no checksums, so its work is redone. Later formats resume, but only with the same model."""
    command = ["embed", "notes.txt", "-o", "vectors.npy"]
    resumes = json.loads(Path("vectors.npy.partial/job.json").read_text())["format_version"] > 1
    if resumes:
        assert main(command) == 1
        assert "another model" in capsys.readouterr().err
    starts = []
    write = Job.write
    monkeypatch.setattr(Job, "write", lambda job, start, *rest: (starts.append(start), write(job, start, *rest)))
    assert main([*command, "--model", "encoder"]) == 0
    assert starts and (0 not in starts) == resumes
    assert_same_directions(np.load("vectors.npy"), np.tile(expected["vectors"], (115, 1)))
    assert not Path("vectors.npy.partial").exists()


@pytest.mark.slow
def test_unfinished_run_resumes_only_with_same_model(expected, capsys):
    assert main(expected["finetune"].replace("--model encoder", "").split()) == 1
    assert "with other model" in capsys.readouterr().err
    assert main(expected["finetune"].split()) == 0
    assert "resuming after step 1" in capsys.readouterr().err
    assert np.isfinite(grt.load("tuned").encode(expected["texts"])).all()
