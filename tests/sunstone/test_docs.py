"""Runs the Python examples of docs/sunstone.md, with a tiny backbone instead of the default one."""

import shutil

import torch
from PIL import Image

from grt import SunstoneHead
from grt.sunstone import Backbone, ReadOptions, build_index


def test_examples(read_examples, head_directory, write_image, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    head = SunstoneHead.from_pretrained(shutil.copytree(head_directory, "head"))
    for index, name in enumerate(["1.jpg", "2.heic"]):
        write_image(tmp_path / "photos" / name, index)
    build_index("photos", head=head, options=ReadOptions(dtype="float32"))  # fixes the index's backbone
    backbone = Backbone(head.config, device="cpu")
    images = [Image.new("RGB", (32, 32), "red")]
    namespace = {"vlm": backbone.model, "head": head, "inputs": backbone.prepare_image_inputs(images)}

    for example in read_examples("docs/sunstone.md"):
        exec(example, namespace)

    assert len(capsys.readouterr().out.splitlines()) == 2
    assert namespace["scores"].shape == (1, 2)
    expected = head.encode_images(backbone.compute_image_states(images))
    torch.testing.assert_close(namespace["vectors"], expected, atol=1e-4, rtol=0)
