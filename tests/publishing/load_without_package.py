"""Loads the published model and head without the grt package, and writes their outputs to a JSON file."""

import json
import sys
from pathlib import Path

sys.modules["grt"] = None

import kernels  # noqa: E402
import torch  # noqa: E402
from sentence_transformers import SentenceTransformer  # noqa: E402
from transformers.dynamic_module_utils import get_class_from_dynamic_module  # noqa: E402

output_path, tuned_directory, *texts = sys.argv[1:]
outputs = {}
if Path(tuned_directory).exists():  # load it first, so that it must resolve the kernel itself
    outputs["tuned"] = SentenceTransformer(tuned_directory, trust_remote_code=True, device="cpu").encode(texts).tolist()
model = SentenceTransformer("me/model", trust_remote_code=True, device="cpu")
outputs["model"] = model.encode(texts).tolist()
outputs["kernels"] = [kernel.module.__file__ for kernel in kernels.get_loaded_kernels()]

if not Path(tuned_directory).exists():
    model(model.preprocess(texts))["sentence_embedding"].sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save(tuned_directory)
    outputs["tuned"] = model.encode(texts).tolist()

head = get_class_from_dynamic_module("sunstone_head.SunstoneHead", "me/head").from_pretrained("me/head")
encoder = SentenceTransformer(str(head.text_encoder), trust_remote_code=True, device="cpu")
outputs["head"] = (head.encode_texts(encoder.encode(texts)) @ head.encode_images(torch.eye(6)).T).tolist()
Path(output_path).write_text(json.dumps(outputs))
