"""Publishes kernels, a model and a head, then loads them by name in new processes without the package."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import grt
from grt.cli import main
from grt.sunstone_head import SideMap, SunstoneConfig, SunstoneHead

TEXTS = ["A man is playing a guitar.", "Rain is expected tomorrow in the north of the country."]


@pytest.mark.slow
def test_published_model_gives_same_vectors_and_kernel_without_package(hub, tmp_path):
    model = grt.load(device="cpu")
    torch.manual_seed(0)
    image, text = (SideMap(torch.randn(4, n), torch.randn(n) / 99) for n in (6, model.get_embedding_dimension()))
    head = SunstoneHead(image, text, SunstoneConfig("owner/backbone", [(1, "mean")]), model)
    head.save_pretrained(tmp_path / "head")
    expected = {"model": model.encode(TEXTS)}
    expected["head"] = head.encode_texts(expected["model"]) @ head.encode_images(torch.eye(6)).T

    assert main(["upload", "kernels", "me/kernels", "--local-build", "cpu", "--public"]) == 0
    assert main(["upload", "model", "me/model", "--kernel-repo", "me/kernels", "--public"]) == 0
    assert main(["upload", "head", str(tmp_path / "head"), "me/head", "--kernel-repo", "me/kernels", "--public"]) == 0
    kernels = hub.repos["kernel", "me/kernels"]
    pinned = kernels.branches["v1"]
    kernels.commit("v1", {})  # later changes to the branch must not reach the published model

    def load_and_check(**variables):
        excluded_prefixes = ("HF_", "GRT_", "KERNELS_", "LOCAL_KERNELS", "SENTENCE_TRANSFORMERS_")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache"), "GRT_KERNELS": "require"}
        environment["GRT_KERNEL_PRECISION"] = "float32"
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("load_without_package.py"),
            "outputs.json",
            "tuned",
            *TEXTS,
        ]
        subprocess.run(command, cwd=tmp_path, env=environment | variables, stdin=subprocess.DEVNULL, check=True)
        actual = json.loads((tmp_path / "outputs.json").read_text())
        expected.setdefault("tuned", actual["tuned"])
        for name, vectors in expected.items():
            np.testing.assert_allclose(actual[name], vectors, atol=1e-5, err_msg=name)
        assert actual["kernels"] and all(f"me--kernels/snapshots/{pinned}" in file for file in actual["kernels"])

    load_and_check()
    assert np.abs(expected["tuned"] - expected["model"]).max() > 1e-4
    hub.requests.clear()
    load_and_check(HF_HUB_OFFLINE="1")
    assert not hub.requests
    hub.stop()
    load_and_check()
