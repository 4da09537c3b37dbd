"""Archives one of each artifact that users store, as test data for later releases. Run it once for each release.

python tests/stored/make.py tests/stored/VERSION.tar.xz
"""

import json
import os
import random
import sys
import tarfile
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import grt
from grt.cli import main
from grt.corpus.job import Job
from grt.formulas import compute_pair_keys, compute_pair_slots
from grt.sunstone import Backbone, PhotoIndex, Store, evaluate
from grt.sunstone_head import SunstoneConfig
from grt.training.runs import TrainingRun

COLORS = {"red": (220, 20, 20), "green": (20, 200, 20), "blue": (20, 20, 220), "yellow": (230, 230, 20)}
COLORS |= {"purple": (150, 20, 170), "black": (15, 15, 15)}
PAIRS = [(top, bottom) for top in COLORS for bottom in COLORS]
TEXTS = [f"{top} over {bottom}" for top, bottom in PAIRS]
FINETUNE = (
    "finetune pairs.jsonl --model encoder -o tuned --steps 2 --checkpoint-steps 1 --batch-size 8 --seed 42"
    " --learning-rate 0.01 --table-learning-rate 0.01 --optimizer adamw"
)


def run_command(line, status=0):
    assert main(line.split()) == status


@torch.no_grad()
def fill_extensions(model, separator_id):
    """Randomize the extension weights. Their initial values have no effect, which would hide a loading error."""
    for name, weight in model.named_parameters():
        if "turns." in name or name.startswith("head."):
            weight.add_(torch.randn_like(weight), alpha=0.1)
    pairs = model.pair_turns
    colors = torch.arange(separator_id + 1, model.config.vocab_size)
    keys = compute_pair_keys(torch.tensor(separator_id), colors)
    for half, slots in enumerate(compute_pair_slots(keys, len(pairs.keys))):
        pairs.keys[slots[half::2]] = keys[half::2]
    model.embedding.radius_codes.random_(16, 128)
    pairs.codes.random_(256)
    pairs.row_steps.uniform_(0.02, 0.1)
    model.head.words.stems[-1] = -1  # unknown text


def make_encoder():
    words = ["[PAD]", "[UNK]", "over", *COLORS]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_max_length=32)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"n_qkv_rotations": 2, "ffn_n_rotations": 2, "max_position_embeddings": 32, "vocab_size": len(words)}
    sizes |= {"pair_rows": 16, "repeat_rows": 2, "place_rows": 2, "head_width": 8, "exact_word_size": 4}
    model = grt.GRTModel(
        grt.GRTConfig(is_causal=False, token_radii=True, phase_init_scale=2.0, angle_init_scale=0.5, **sizes)
    )
    fill_extensions(model, separator_id=words.index("over"))
    with TemporaryDirectory() as base_directory:
        model.save_pretrained(base_directory)
        tokenizer.save_pretrained(base_directory)
        grt.load(base_directory).save("encoder", create_model_card=False)
    return grt.load("encoder", precision="float32").encode(TEXTS).tolist()


def make_index():
    """Create heads and an index with a fake backbone: a state is a photo's two pixels, or a caption's two colors."""
    Path("photos").mkdir()
    with Path("photos/metadata.csv").open("w") as captions:
        print("file_name,text,split", file=captions)
        for index, (pair, text) in enumerate(zip(PAIRS, TEXTS, strict=True)):
            Image.fromarray(np.uint8([[COLORS[name] for name in pair]])).save(f"photos/{index}.png")
            print(f"{index}.png,{text},{'train' if index % 5 else 'test'}", file=captions)

    def compute_fake_image_states(_, images):
        return torch.tensor(np.float32([np.ravel(image) for image in images]))

    def compute_fake_text_states(_, texts):
        colors = [[COLORS.get(word, (99, 99, 99)) for word in (text.split() * 3)[:3:2]] for text in texts]
        return torch.tensor(colors).flatten(1).float()

    config = SunstoneConfig("example/backbone", [(1, "mean")], [(1, "mean")])
    with (
        patch("grt.sunstone.extraction.create_default_config", return_value=config),
        patch.multiple(
            Backbone, compute_image_states=compute_fake_image_states, compute_text_states=compute_fake_text_states
        ),
    ):
        run_command("sunstone extract photos states --dtype float32")
        run_command("sunstone train states head")
        run_command("sunstone train states grt-head --text-encoder encoder")
        run_command("sunstone index photos --head grt-head --dtype float32")
    hits = PhotoIndex("photos").search(TEXTS[1], top=len(TEXTS))
    heads = {name: grt.SunstoneHead.from_pretrained(name) for name in ("head", "grt-head")}
    Store("states").set_setting("photos", "../photos")  # not this machine's path
    Store("states")._db.execute("VACUUM")
    return {
        "scores": {hit.path.name: hit.score for hit in hits},
        "recalls": {name: evaluate(head, Store("states")) for name, head in heads.items()},
    }


def make_unfinished_work():
    Path("notes.txt").write_text("\n".join(TEXTS * 115))
    Path("few.txt").write_text("\n".join(TEXTS))
    run_command("search few.txt red --model encoder --cache cache")
    write = Job.write

    def write_first_chunk_only(job, start, *rest):
        if start:
            raise KeyboardInterrupt
        write(job, start, *rest)

    with patch.object(Job, "write", write_first_chunk_only):
        run_command("embed notes.txt -o vectors.npy --model encoder", 130)

    pairs = [{"query": text, "answer": random.choice(TEXTS)} for text in TEXTS]
    Path("pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    with patch.object(TrainingRun, "publish", side_effect=KeyboardInterrupt):
        run_command(FINETUNE, 130)
    Path("tuned.partial/finetune/checkpoint-2/trainer_state.json").unlink()  # as a kill would leave it


def strip_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


if __name__ == "__main__":
    os.environ["GRT_KERNEL_PRECISION"] = "float32"  # the tests compare at this precision
    random.seed(0)
    torch.manual_seed(0)
    with tarfile.open(sys.argv[1], "x:xz") as archive, TemporaryDirectory() as directory, chdir(directory):
        expected = {"texts": TEXTS, "vectors": make_encoder(), "finetune": FINETUNE, **make_index()}
        make_unfinished_work()
        Path("expected.json").write_text(json.dumps(expected))
        archive.add(".", filter=strip_owner)
