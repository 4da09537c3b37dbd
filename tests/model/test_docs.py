"""Runs the Python examples of the README and docs/, each in a new namespace and without network access.

`PAGE_FIXTURES` creates the files and servers that a page's examples refer to.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants

import grt
from grt.files.cache import get_cache_directory
from grt.sunstone_head import SideMap

ROOT = Path(__file__).parents[2]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in path.read_text(encoding="utf-8") and path.name != "sunstone.md"  # see tests/sunstone/test_docs.py
]
PAGE_FIXTURES = {
    "docs/onnx.md": "onnx_export",
    "docs/publishing.md": "published_directories",
    "docs/training.md": "training_files",
}
# An example that contains one of these strings runs only if the value is true.
REQUIREMENTS = {
    '"cuda"': torch.cuda.is_available(),
    "intel_extension_for_pytorch": find_spec("intel_extension_for_pytorch") is not None,
}
SERVER_ADDRESS = re.compile(r"(?:127\.0\.0\.1|localhost):\d+")


@pytest.fixture
def allowed_ports(monkeypatch):
    """Block all connections, except to the loopback ports that are added to the returned set."""
    ports = set()
    connect = socket.socket.connect

    def connect_if_allowed(self, address):
        assert address[0] == "127.0.0.1" and address[1] in ports, f"the example connects to {address}"
        connect(self, address)

    monkeypatch.setattr(socket.socket, "connect", connect_if_allowed)
    return ports


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GRT_KERNEL_PRECISION")  # use the default, as readers do
    # Isolate the search cache, but reuse the compiled kernel.
    kernel_cache = get_cache_directory("kernels")
    kernel_cache.mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / ".cache"))
    get_cache_directory("kernels").parent.mkdir(parents=True)
    get_cache_directory("kernels").symlink_to(kernel_cache)
    Path("docs").mkdir()
    for name in ("notes.txt", "README.md", "docs/keys.md"):
        Path(name).write_text("Lunch is at noon.\nRotate the API key every month.\n")
    return tmp_path


@pytest.fixture
def save_tiny_model(tiny_model, encoder, example_directory):
    def save(name, model_class, is_causal):
        tokenizer = encoder.tokenizer
        tiny_model(model_class, vocab_size=len(tokenizer), is_causal=is_causal).save_pretrained(name)
        tokenizer.save_pretrained(name)
        return name

    return save


@pytest.fixture
def onnx_export(save_tiny_model):
    pytest.importorskip("onnxruntime")
    grt.export_onnx(grt.load(save_tiny_model("encoder", grt.GRTModel, False), device="cpu"), "grt.onnx")


@pytest.fixture
def published_directories(encoder, example_directory):
    """Create local directories with the names of the example repos. tests/publishing covers the download."""
    encoder.save("me/my-model", create_model_card=False)
    grt.SunstoneHead(*(SideMap(torch.eye(2), torch.zeros(2)) for _ in range(2))).save_pretrained("me/my-head")
    shutil.copy(ROOT / "sunstone_head.py", "me/my-head")


@pytest.fixture
def training_files(save_tiny_model):
    save_tiny_model("my-causal-model", grt.GRTForCausalLM, True)
    Path("data/stsb").mkdir(parents=True)
    rows = ["sentence1,sentence2,score", "It rains.,Rain falls.,5", "It rains.,Stocks fell.,0", "A dog.,A pet.,3"]
    Path("data/stsb/validation.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def server_port():
    command = [sys.executable, "-m", "grt", "serve", "--device", "cpu", "--port", "0"]
    environment = {name: value for name, value in os.environ.items() if name != "GRT_API_KEY"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(SERVER_ADDRESS.search(process.stdout.readline())[0].partition(":")[2])
        finally:
            process.terminate()


@pytest.mark.parametrize("page", PAGES)
def test_examples(page, read_examples, example_directory, allowed_ports, monkeypatch, request):
    examples = [
        example
        for example in read_examples(page)
        if all(is_available for text, is_available in REQUIREMENTS.items() if text in example)
    ]
    if not examples:
        pytest.skip("every example on this page needs a GPU or intel-extension-for-pytorch")
    if page in PAGE_FIXTURES:
        request.getfixturevalue(PAGE_FIXTURES[page])
    for example in examples:
        uses_server = SERVER_ADDRESS.search(example) is not None
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not uses_server)  # offline mode also blocks InferenceClient
        if uses_server:
            allowed_ports.add(port := request.getfixturevalue("server_port"))
            example = SERVER_ADDRESS.sub(f"127.0.0.1:{port}", example)
        monkeypatch.chdir(ROOT if '"."' in example else example_directory)  # "." is the model repo
        namespace = {}
        exec(compile(example, page, "exec"), namespace)
        for name in namespace.keys() & {"vector", "vectors"}:
            norms = torch.as_tensor(namespace[name]).detach().norm(dim=-1)
            np.testing.assert_allclose(norms, 1, atol=1e-5)
