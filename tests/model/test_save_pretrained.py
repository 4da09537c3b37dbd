"""A directory from `save_pretrained` gives sentence-transformers the vectors of the original."""

import json

import pytest
from numpy.testing import assert_allclose
from sentence_transformers import SentenceTransformer

import grt
from grt.modeling_grt import GRTForCausalLM, GRTForSequenceClassification, GRTModel

from .small_model import TEXTS, compute_expected_for_texts, save_checkpoint


def encode_with_remote_code(directory):
    return SentenceTransformer(str(directory), trust_remote_code=True, device="cpu").encode(TEXTS)


@pytest.fixture(autouse=True)
def disable_kernels(monkeypatch):
    monkeypatch.setenv("GRT_KERNELS", "off")


@pytest.mark.parametrize("model_class", [GRTModel, GRTForCausalLM, GRTForSequenceClassification])
def test_each_model_class_saves_circular_pooling_and_head(tiny_model, tmp_path, model_class):
    model = tiny_model(model_class, vocab_size=12, head_width=16, exact_word_size=8)
    actual = encode_with_remote_code(save_checkpoint(model, tmp_path))
    assert_allclose(actual, compute_expected_for_texts(model.base_model, TEXTS), atol=1e-5)


@pytest.mark.parametrize("output_name", ["source", "new"])
def test_keeps_pooling_settings_and_prompts_of_the_source(checkpoint_directory, tmp_path, output_name):
    encoder = grt.load(checkpoint_directory, device="cpu", prompts={"query": "h i "}, default_prompt_name="query")
    encoder[1].pooling_mode = "mean"
    encoder[1].include_prompt = False
    encoder.save(tmp_path / "source", create_model_card=False)
    assert not (tmp_path / "source" / "1_Pooling").exists()
    save_checkpoint(GRTModel.from_pretrained(tmp_path / "source"), tmp_path / output_name)
    assert_allclose(encode_with_remote_code(tmp_path / output_name), encoder.encode(TEXTS), atol=1e-6)


def test_replaces_modules_of_another_model(model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    (tmp_path / "modules.json").write_text("[]")
    actual = encode_with_remote_code(save_checkpoint(model, tmp_path))
    assert_allclose(actual, compute_expected_for_texts(model, TEXTS), atol=1e-5)


def test_rejects_a_file_as_save_directory(model, tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    with pytest.raises(NotADirectoryError, match=r"notes\.txt is a file"):
        model.save_pretrained(tmp_path / "notes.txt")


AUTO_MODEL_SCRIPT = """
import json
sys.modules["sentence_transformers"] = None  # saving must not need it
from transformers import AutoModel, AutoTokenizer
from transformers.dynamic_module_utils import check_imports
from pathlib import Path

source, *texts = sys.argv[1:]
for path in Path(source).glob("*.py"):  # a load from the Hub checks every file
    check_imports(path)
AutoModel.from_pretrained(source, trust_remote_code=True).save_pretrained("copy")
AutoTokenizer.from_pretrained(source, trust_remote_code=True).save_pretrained("copy")
del sys.modules["sentence_transformers"]
from sentence_transformers import SentenceTransformer
print(json.dumps(SentenceTransformer("copy", trust_remote_code=True).encode(texts).tolist()))
"""


@pytest.mark.slow
def test_auto_model_round_trip_without_package(model, checkpoint_directory, run_without_package):
    actual = json.loads(run_without_package(AUTO_MODEL_SCRIPT, checkpoint_directory, *TEXTS).stdout)
    assert_allclose(actual, compute_expected_for_texts(model, TEXTS), atol=1e-5)
