"""Time the ONNX export against all-MiniLM-L6-v2's ONNX exports, including tokenization.

python benchmarks/onnx_speed.py FILE [--column NAME]     # any file of texts that `grt embed` reads
"""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from timing import measure_best_seconds, sample_column
from tokenizers import Tokenizer

import grt
from grt.checkpoints.onnx_export import export_onnx, get_tokenizer_path

PEER = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
Encoder = Callable[..., np.ndarray]

# This runs in a separate process. On Linux `ru_maxrss` would start from this process's peak, and VmHWM does not.
PEAK_MEMORY_SCRIPT = """import re, sys, numpy as np, onnxruntime
ids = np.ones((32, 512), np.int64)
onnxruntime.InferenceSession(sys.argv[1]).run(None, {"input_ids": ids, "attention_mask": ids})
print(int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024 // 10**6)
"""


def make_onnx_encoder(path: str | Path, tokenizer: Tokenizer) -> Encoder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads would slow the next session
    session = onnxruntime.InferenceSession(path, options)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    fields = {value.name: fields[value.name] for value in session.get_inputs()}
    tokenizer.enable_padding()
    tokenizer.enable_truncation(MAX_TOKENS)

    def encode_batch(texts: list[str]) -> np.ndarray:
        rows = tokenizer.encode_batch_fast(texts)
        inputs = {name: np.array([getattr(row, field) for row in rows], np.int64) for name, field in fields.items()}
        output = session.run(None, inputs)[0]
        if output.ndim == 3:  # the peer leaves its mean pooling to the caller
            output = (output * inputs["attention_mask"][..., None].astype(np.float32)).sum(1)
            output /= np.linalg.norm(output, axis=1, keepdims=True)
        return output

    def encode(texts: list[str], batch_size: int) -> np.ndarray:
        return np.concatenate([encode_batch(texts[i : i + batch_size]) for i in range(0, len(texts), batch_size)])

    return encode


def encode_one_at_a_time(encode: Encoder, texts: list[str]) -> None:
    for text in texts:
        encode([text], batch_size=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--column", default="text")
    parser.add_argument("--texts", type=int, default=1000)
    parser.add_argument("--onnx", type=Path, help="an export of the shipped model (default: make one)")
    parser.add_argument("--baseline", type=Path, help="another export to time, with its tokenizer file")
    args = parser.parse_args()
    texts = sample_column(args.file, args.column, args.texts)
    single_texts = texts[:100]
    texts = sorted(texts, key=len)  # as `encode` does, to minimize padding

    model = grt.load(device="cpu", precision="float32")
    model.max_seq_length = MAX_TOKENS
    with TemporaryDirectory() as directory:
        if not (path := args.onnx):
            export_onnx(model, path := Path(directory, "grt.onnx"))
        exported_encoder = make_onnx_encoder(path, Tokenizer.from_str(model.tokenizer.backend_tokenizer.to_str()))
        print(f"file size: {path.stat().st_size / 1e6:.1f} MB")
        if sys.platform == "linux":
            peak = subprocess.check_output([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path], text=True)
            print(f"peak memory on 32 x 512 tokens: {peak.strip()} MB")
    encoders = {"GRT, ONNX": exported_encoder}
    if args.baseline:
        tokenizer = Tokenizer.from_file(str(get_tokenizer_path(args.baseline)))
        encoders[args.baseline.name] = make_onnx_encoder(args.baseline, tokenizer)
    for name, file in (("float32", "onnx/model.onnx"), ("int8", "onnx/model_quantized.onnx")):
        tokenizer = Tokenizer.from_file(hf_hub_download(PEER, "tokenizer.json"))
        encoders[f"all-MiniLM-L6-v2, ONNX {name}"] = make_onnx_encoder(hf_hub_download(PEER, file), tokenizer)

    print(f"largest difference from encode: {np.abs(exported_encoder(texts, 32) - model.encode(texts)).max():.1e}")
    print("| model | texts/s, batch 32 | one text, ms |\n|---|---|---|")
    batch_seconds = measure_best_seconds(
        {name: partial(encode, texts, batch_size=32) for name, encode in encoders.items()}
    )
    single_seconds = measure_best_seconds(
        {name: partial(encode_one_at_a_time, encode, single_texts) for name, encode in encoders.items()}
    )
    for name in encoders:
        latency_ms = 1000 * single_seconds[name] / len(single_texts)
        print(f"| {name} | {len(texts) / batch_seconds[name]:,.0f} | {latency_ms:.2f} |")


if __name__ == "__main__":
    main()
