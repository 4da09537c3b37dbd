"""`AutoModelForSequenceClassification` and the text-classification pipeline."""

import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, pipeline

import grt
from grt.modeling_grt import GRTForSequenceClassification

from .small_model import IDS, MASK, SMALL_CONFIG, TEXTS, compute_expected, compute_expected_for_texts, remove_padding


def load_classifier(directory, **options):
    return AutoModelForSequenceClassification.from_pretrained(directory, trust_remote_code=True, **options)


@pytest.mark.parametrize("head_width", [0, 16])
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
def test_logits_are_linear_in_the_sentence_vector(tiny_model, kernel_mode, head_width, grad_mode):
    model = tiny_model(GRTForSequenceClassification, **SMALL_CONFIG, head_width=head_width, num_labels=3)
    vectors = compute_expected(model.model, remove_padding(IDS, MASK)).float()
    expected = F.linear(vectors * 32**0.5, model.classifier.weight, model.classifier.bias)
    with grad_mode():
        assert_close(model(IDS, MASK).logits, expected, atol=1e-4, rtol=0)
        assert_close(model(IDS[:1], return_dict=False)[0], expected[:1], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("label_count", "labels", "loss_function"),
    [
        (3, torch.tensor([2, 0]), F.cross_entropy),
        (1, torch.tensor([[0.5], [-1.0]]), F.mse_loss),
        (2, torch.tensor([[1.0, 1.0], [0.0, 1.0]]), F.binary_cross_entropy_with_logits),
    ],
    ids=["single-label", "regression", "multi-label"],
)
def test_loss_follows_problem_type_and_reaches_all_parameters(checkpoint_directory, label_count, labels, loss_function):
    model = load_classifier(checkpoint_directory, num_labels=label_count).train()
    output = model(IDS, MASK, labels=labels)
    assert_close(output.loss, loss_function(output.logits, labels))
    output.loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_train_save_and_reload_in_pipeline(checkpoint_directory, tmp_path):
    label_names = {0: "early", 1: "late"}
    model = load_classifier(checkpoint_directory, id2label=label_names)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint_directory, trust_remote_code=True)
    texts = ["e f", "k l k", "f e e", "l k"]
    examples = [{**tokenizer(text), "label": index % 2} for index, text in enumerate(texts)]
    arguments = TrainingArguments(tmp_path / "run", learning_rate=1e-2, max_steps=10, use_cpu=True, save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    trainer.train()
    trainer.save_model(tmp_path / "classifier")

    predictions = pipeline("text-classification", str(tmp_path / "classifier"), trust_remote_code=True)(texts)
    assert [prediction["label"] for prediction in predictions] == ["early", "late"] * 2
    expected_scores = torch.from_numpy(trainer.predict(examples).predictions).softmax(1).amax(1)
    assert_allclose([prediction["score"] for prediction in predictions], expected_scores, atol=1e-5)
    vectors = grt.load(tmp_path / "classifier", precision="float32").encode(TEXTS)
    assert_allclose(vectors, compute_expected_for_texts(model.model, TEXTS), atol=1e-5)


def test_rejects_classifier_checkpoint_without_its_classifier(tiny_model, tmp_path):
    tiny_model(GRTForSequenceClassification).save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != "classifier.weight"}, path)
    with pytest.raises(OSError, match=r"lacks 1 weights: classifier\.weight"):
        GRTForSequenceClassification.from_pretrained(tmp_path)


def test_shipped_checkpoint_loads_as_classifier(root, encoder):
    model = load_classifier(root, num_labels=5)
    features = encoder.preprocess(["Where is my card?"])
    expected = model.classifier(encoder(dict(features))["sentence_embedding"] * model.config.hidden_size**0.5)
    assert_close(model(features["input_ids"], features["attention_mask"]).logits, expected)
