import json

import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoImageProcessor,
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

from grt.cli import main
from grt.sunstone import Backbone

COLORS = {
    "red": (220, 20, 20),
    "green": (20, 200, 20),
    "blue": (20, 20, 220),
    "yellow": (230, 230, 20),
    "purple": (150, 20, 170),
    "black": (15, 15, 15),
}
SPECIAL_TOKENS = ["<pad>", "<bos>", "<eos>", "<unk>", "<image>", "<fake_token_around_image>", "<global-img>"]
WORDS = [*COLORS, "a", "A", "the", "wall", "photo", "of", "over", "Describe", "Write", "this", "image", "."]
TEMPLATE = (
    "<bos>{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{% if add_generation_prompt %} the{% endif %}"
)


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """Save a random vision-language model with 4 layers of width 32 and its processor, and return the directory."""
    directory = tmp_path_factory.mktemp("backbone")
    vocabulary = {word: index for index, word in enumerate(SPECIAL_TOKENS + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL_TOKENS)
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "bos", "eos", "unk")}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, padding_side="left", **names)
    edge = {"longest_edge": 32}
    settings = {"image_processor_type": "Idefics3ImageProcessor", "size": edge, "max_image_size": edge}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings | {"do_image_splitting": False}))
    images = AutoImageProcessor.from_pretrained(directory)
    Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE).save_pretrained(directory)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = {"model_type": "llama", "vocab_size": len(vocabulary), "num_hidden_layers": 4, "pad_token_id": 0}
    config = Idefics3Config(
        text_config=sizes | text | {"initializer_range": 0.2},
        vision_config=sizes | {"num_hidden_layers": 1, "image_size": 32, "patch_size": 8},
        image_token_id=vocabulary["<image>"],
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = Idefics3ForConditionalGeneration(config)
    model.generation_config.suppress_tokens = list(range(len(SPECIAL_TOKENS)))
    model.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def write_image():
    """Return a function that saves a noisy image of one color above another, and returns its captions."""

    def write(path, index):
        top = list(COLORS)[index % 6]
        bottom = list(COLORS)[index // 6 % 6]
        pixels = np.repeat([COLORS[top], COLORS[bottom]], 16, 0)[:, None] + np.zeros((1, 32, 1))
        pixels += np.random.default_rng(index).normal(0, 6, pixels.shape)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
        return [f"{top} over {bottom}", f"A photo of {top} over {bottom}."]

    return write


@pytest.fixture(scope="session")
def captioned_directory(tmp_path_factory, write_image):
    """Create 72 training photos, and 12 test photos with distinct captions."""
    directory = tmp_path_factory.mktemp("captioned")
    rows = [
        {
            "file_name": f"{n}.png",
            "captions": write_image(directory / f"{n}.png", n),
            "split": "train" if n < 72 else "test",
        }
        for n in [*range(72), *range(73, 108, 3)]
    ]
    (directory / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory


@pytest.fixture(scope="session")
def states(tmp_path_factory, captioned_directory, tiny_backbone):
    directory = tmp_path_factory.mktemp("states")
    options = ["--backbone", tiny_backbone, "--dtype", "float32", "--device", "cpu"]
    assert main(["sunstone", "extract", str(captioned_directory), str(directory), *options]) == 0
    return directory


@pytest.fixture(scope="session")
def head_directory(tmp_path_factory, states):
    directory = tmp_path_factory.mktemp("head")
    assert main(["sunstone", "train", str(states), str(directory)]) == 0
    return directory


@pytest.fixture
def run_sunstone(capsys):
    """Return a function that runs a command and returns its output. With `expected_error`, the command must fail."""

    def run(*arguments, expected_error=None):
        capsys.readouterr()
        status = main(["sunstone", *map(str, arguments)])
        output = capsys.readouterr()
        assert status == (1 if expected_error else 0), output.err
        assert (expected_error or "") in output.err
        return output

    return run


@pytest.fixture
def image_batch_sizes(monkeypatch):
    """Record the size of each image batch that is passed to the backbone."""
    sizes = []
    prepare_image_inputs = Backbone.prepare_image_inputs

    def record_batch_size(self, images, *args):
        sizes.append(len(images))
        return prepare_image_inputs(self, images, *args)

    monkeypatch.setattr(Backbone, "prepare_image_inputs", record_batch_size)
    return sizes
