"""Time a GRT beside its peers in one run, tokenizing included, with every text truncated to 256 tokens.

python benchmarks/speed.py DATA [--model PATH_OR_ID] [--json FILE]     # DATA is laid out as docs/results.md says
"""

import argparse
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download
from model2vec import StaticModel
from onnx_speed import MAX_TOKENS, Encoder, encode_one_at_a_time, make_onnx_encoder
from onnx_speed import PEER as ONNX_PEER
from timing import PEER, measure_seconds, sample_column, with_kernels

import grt
from grt.engine import SHIPPED
from grt.files.atomic import write_json

BASELINE = "all-MiniLM-L6-v2, ONNX int8"
GRANITE = "ibm-granite/granite-embedding-small-english-r2"
STATIC_MODELS = ("minishlab/potion-retrieval-32M", "minishlab/potion-base-8M")
BATCH_SIZE = 32
# A row gets no further round once a workload has taken it this long in total.
MAX_SECONDS = 4.0


def load_engine(model: str | None, precision: str) -> Encoder:
    """Load a new engine each time, so that its word cache never holds the texts of an earlier round."""
    encoder = grt.Encoder(model, precision=precision, max_seq_length=MAX_TOKENS)
    return lambda texts, batch_size: encoder.encode(texts)


@cache
def load_torch_model(model: str | None, kernel_mode: str) -> Encoder:
    encoder = grt.load(model, device="cpu")
    encoder.max_seq_length = MAX_TOKENS
    return with_kernels(kernel_mode, encoder.encode)


@cache
def load_remote_code(model: str | None) -> Encoder:
    """Load the checkpoint as a user without `import grt` does, with the code that is saved in it."""
    from sentence_transformers import SentenceTransformer

    encoder = SentenceTransformer(model or str(SHIPPED), device="cpu", trust_remote_code=True)
    encoder.max_seq_length = MAX_TOKENS
    return with_kernels("require", encoder.encode)


@cache
def load_torch_peer(model_id: str) -> Encoder:
    import torch
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(model_id, device="cpu", model_kwargs={"dtype": torch.float32})
    peer.max_seq_length = MAX_TOKENS
    return peer.encode


@cache
def load_baseline() -> Encoder:
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(ONNX_PEER, "tokenizer.json"))
    return make_onnx_encoder(hf_hub_download(ONNX_PEER, "onnx/model_quantized.onnx"), tokenizer)


@cache
def load_static_model(model_id: str) -> Encoder:
    model = StaticModel.from_pretrained(model_id, force_download=False)
    return lambda texts, batch_size: model.encode(texts, max_length=MAX_TOKENS)


def list_loaders(model: str | None) -> dict[str, Callable[[], Encoder]]:
    """Return a function that loads each row's encoder, by the name of the row."""
    return {
        "GRT, engine": partial(load_engine, model, "auto"),
        "GRT, engine in float32": partial(load_engine, model, "float32"),
        "GRT, PyTorch with the kernel": partial(load_torch_model, model, "require"),
        "GRT, SentenceTransformer with the kernel": partial(load_remote_code, model),
        "GRT, PyTorch alone": partial(load_torch_model, model, "off"),
        BASELINE: load_baseline,
        "all-MiniLM-L6-v2, PyTorch": partial(load_torch_peer, PEER),
        f"{GRANITE.partition('/')[2]}, PyTorch": partial(load_torch_peer, GRANITE),
        **{f"{name.partition('/')[2]}, Model2Vec": partial(load_static_model, name) for name in STATIC_MODELS},
    }


def measure_rates(
    loaders: dict[str, Callable[[], Encoder]], texts: list[str], one_at_a_time: bool, round_count: int
) -> dict[str, float]:
    """Return each row's best rate in texts a second. Rounds are interleaved, so that noise affects all rows alike."""
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(round_count):
        for name, load_encoder in loaders.items():
            if sum(times[name]) >= MAX_SECONDS:
                continue
            encode = load_encoder()
            encode(["This starts the threads."] * 64, batch_size=BATCH_SIZE)
            work = (
                partial(encode_one_at_a_time, encode, texts)
                if one_at_a_time
                else partial(encode, texts, batch_size=BATCH_SIZE)
            )
            times[name].append(measure_seconds(work))
    return {name: round(len(texts) / min(seconds), 1) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="a checkpoint's directory or Hub id (default: the shipped checkpoint)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", default="", help="time only the rows that match this regex, and the int8 baseline")
    parser.add_argument("--json", type=Path, help="also write the figures here, for plot.py")
    args = parser.parse_args()
    sentences = sorted(sample_column(args.data / "stsb" / "test.jsonl.gz", "sentence1", 1379), key=len)
    paragraphs = sorted(sample_column(args.data / "eval" / "xquad_en" / "corpus.jsonl.gz", "text", 96), key=len)
    workloads = {"sentences": sentences, "paragraphs": paragraphs, "one at a time": sentences[::7]}
    loaders = {name: each for name, each in list_loaders(args.model).items() if re.search(args.rows, name)}
    loaders[BASELINE] = load_baseline

    print(f"{grt.Encoder(args.model).status()}; tokenizers {tokenizers.__version__}")
    rates: dict[str, dict[str, float]] = {name: {} for name in loaders}
    for workload, texts in workloads.items():
        for name, rate in measure_rates(loaders, texts, workload == "one at a time", args.rounds).items():
            rates[name][workload] = rate
    print(f"\n| texts a second (and over ONNX int8) | {' | '.join(workloads)} |\n|---|---|---|---|")
    for name, row in rates.items():
        cells = (f"{rate:,.0f} ({rate / rates[BASELINE][workload]:.2f}x)" for workload, rate in row.items())
        print(f"| {name} | {' | '.join(cells)} |")
    if args.json:
        write_json(args.json, rates, overwrite=True)


if __name__ == "__main__":
    main()
