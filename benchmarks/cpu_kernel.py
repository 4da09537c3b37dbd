"""Time the CPU kernel: a training step of the shipped blocks, and GRT-30M with random weights beside all-MiniLM-L6-v2.

python benchmarks/cpu_kernel.py DATA [--model PATH_OR_ID] [--compile]     # DATA is laid out as docs/results.md says
"""

import argparse
import os
import resource
import sys
import tempfile
from copy import deepcopy
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from timing import PEER, measure_best_seconds, sample_column, with_kernels

import grt


def count_coupling_flops(config: grt.GRTConfig) -> int:
    """Count one token's operations in the products with the couplings: a lower bound for any exact method."""
    projection_flops = 4 * config.n_qkv_rotations * 2 * config.head_size
    mixer_flops = config.n_mixer_rotations * 4 * config.mixer_group_size
    return config.num_hidden_layers * config.hidden_size * (projection_flops + mixer_flops)


def report_block_training(path_or_id: str | None) -> None:
    """Print the rate of a forward and backward pass in which only the blocks' weights have gradients."""
    model = grt.load(path_or_id, device="cpu").transformers_model.train().requires_grad_(False)
    model.blocks.requires_grad_(True)
    ids = torch.randint(model.config.vocab_size, (64, 32))

    def run_step(precision: str) -> None:
        torch.set_float32_matmul_precision(precision)
        model(ids, output_pooled=False).last_hidden_state.square().mean().backward()

    times = measure_best_seconds({name: partial(run_step, name) for name in ("medium", "highest")}, rounds=8)
    for precision, seconds in times.items():
        print(f"Training the blocks, matmul precision {precision}: {ids.numel() / seconds:,.0f} tokens/s")


def report_training_step(model: grt.GRTModel) -> None:
    ids = torch.randint(model.config.vocab_size, (64, 14))

    def run_step() -> None:
        model(ids).last_hidden_state.square().mean().backward()

    works = {"forward": torch.no_grad()(partial(model, ids)), "both": run_step, "zero_grad": model.zero_grad}
    times = measure_best_seconds(works, rounds=12)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        f"64 x 14 tokens: forward {1000 * times['forward']:.0f} ms, with backward {1000 * times['both']:.0f} ms "
        f"({times['both'] / times['forward']:.2f}x); the process peaked at {peak / 1e9:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", help="the checkpoint whose blocks are trained (default: the shipped one)")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which takes minutes to start")
    args = parser.parse_args()
    os.environ["GRT_KERNELS"] = "require"
    torch.manual_seed(0)
    model = grt.GRTModel(grt.GRTConfig(phase_init_scale=2.0))
    print(model.kernel_status())
    report_block_training(args.model)
    report_training_step(model)

    sentences = sample_column(args.data / "stsb" / "test.jsonl.gz", "sentence1", 512)
    peer = SentenceTransformer(PEER, device="cpu")
    with tempfile.TemporaryDirectory() as directory:  # the peer's tokenizer, so that both process the same tokens
        model.save_pretrained(directory)
        peer.tokenizer.save_pretrained(directory)
        grt_model = grt.load(directory, device="cpu")
    default_model = deepcopy(grt_model)
    grt_model[0].precision = "float32"
    encoders = {"GRT-30M, fused, float32": grt_model.encode, "GRT-30M, PyTorch": with_kernels("off", grt_model.encode)}
    if args.compile:
        compiled = deepcopy(grt_model)
        for block in compiled.transformers_model.blocks:  # one graph then serves all blocks
            block.compile(dynamic=True)
        encoders["GRT-30M, PyTorch under torch.compile"] = with_kernels("off", compiled.encode)
    vectors = torch.stack([encode(sentences[:64], convert_to_tensor=True) for encode in encoders.values()])
    torch.testing.assert_close(vectors, vectors[:1].expand_as(vectors), atol=1e-4, rtol=0)
    assert (default_model.encode(sentences[:64], convert_to_tensor=True) * vectors[0]).sum(1).min() > 0.9999

    encoders["GRT-30M, fused, default precision"] = default_model.encode
    encoders["all-MiniLM-L6-v2, PyTorch"] = peer.encode
    square = torch.randn(2048, 2048)
    works = {name: partial(encode, sentences) for name, encode in encoders.items()}
    times = measure_best_seconds(works | {"sgemm": partial(torch.mm, square, square)})
    sgemm = 2 * len(square) ** 3 / times.pop("sgemm")
    tokens = sum(map(len, peer.tokenizer(sentences)["input_ids"]))
    print("\n| | sentences/s | tokens/s | against all-MiniLM-L6-v2 |\n|---|---|---|---|")
    for name, best in times.items():
        ratio = times["all-MiniLM-L6-v2, PyTorch"] / best
        print(f"| {name} | {len(sentences) / best:,.0f} | {tokens / best:,.0f} | {ratio:.2f}x |")
    ceiling = sgemm / count_coupling_flops(model.config)
    fraction = tokens / times["GRT-30M, fused, float32"] / ceiling
    print(
        f"\nsgemm: {sgemm / 1e9:.0f} GFLOP/s, a ceiling of {ceiling:,.0f} tokens/s. The kernel reaches {fraction:.0%}."
    )


if __name__ == "__main__":
    main()
