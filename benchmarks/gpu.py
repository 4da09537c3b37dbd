"""Build, test and time the kernels on the GPU that torch finds.

    python benchmarks/gpu.py [--sanitize] [--dtype bfloat16] [--batch 128 --length 128]

It times the shipped model against all-MiniLM-L6-v2 in float16. It then times each op and the whole model at GRT-30M's
shape, forward and backward, against the PyTorch ops with and without `torch.compile`. The tests need the extra `dev`.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from timing import PEER, measure_best_seconds, with_kernels
from torch import Tensor, nn

import grt
from grt.ops_kernel import kernel_status

TEST_DIRECTORY = Path(__file__).parents[1] / "kernels-community" / "grt" / "tests"
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # relative L2 error, after twelve blocks
MIN_FLOAT16_COSINE = 0.999


def run_tests(device: torch.device, sanitize: bool) -> None:
    name = "rocm" if torch.version.hip else device.type
    command = [sys.executable, "-m", "pytest", "-q", str(TEST_DIRECTORY), "-k", f"gpu-{name}"]
    subprocess.run(command, check=True)
    for tool in ("memcheck", "racecheck", "synccheck") if sanitize else ():
        # The caching allocator would hide an access past the end of a tensor, and graph capture needs it.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1"]
        environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        subprocess.run([*sanitizer, *command[:-1], f"gpu-{name} and not graph"], check=True, env=environment)


def run_repeatedly(device: torch.device, repeat_count: int, step: Callable[[], object]) -> None:
    for _ in range(repeat_count):
        step()
    torch.get_device_module(device).synchronize()


@torch.no_grad()
def measure_encoder_throughput(args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    """Return tokens per second from ids to sentence vectors in float16, after verifying those against float32."""
    timed_calls = {}
    for name, model in (("GRT", grt.load(device=str(device))), (PEER, SentenceTransformer(PEER, device=str(device)))):
        ids = torch.randint(len(model.tokenizer), (args.batch, args.length), device=device)
        encode = partial(encode_ids, model.eval(), ids)
        expected = encode()
        model.half()
        if not (cosine := torch.cosine_similarity(encode().float(), expected).min()) >= MIN_FLOAT16_COSINE:
            raise SystemExit(f"{name} in float16 has a cosine of {cosine:.4f} with its float32 vectors.")
        timed_calls[name] = partial(run_repeatedly, device, args.repeats, encode)
    token_count = args.repeats * args.batch * args.length
    return {name: token_count / seconds for name, seconds in measure_best_seconds(timed_calls).items()}


def encode_ids(model: SentenceTransformer, ids: Tensor) -> Tensor:
    return model({"input_ids": ids, "attention_mask": torch.ones_like(ids)})["sentence_embedding"]


def make_step(call: Callable[[], Tensor], module: nn.Module, is_training: bool) -> Callable[[], Tensor]:
    """Return a function that computes the output or, if `is_training`, the gradients of all weights."""

    def step() -> Tensor:
        with torch.set_grad_enabled(is_training):
            out = call()
        if not is_training:
            return out
        grad_output = torch.linspace(-1, 2, out.shape[-1], device=out.device, dtype=out.dtype).expand_as(out)
        gradients = torch.autograd.grad(out, [*module.parameters()], grad_output / out.shape[-2], allow_unused=True)
        return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])

    return step


def measure_op_throughput(
    call: Callable[[], Tensor], module: nn.Module, is_training: bool, args: argparse.Namespace
) -> dict[str, float]:
    """Return each implementation's tokens per second, after verifying its result against the fused one."""
    torch.compiler.reset()
    fused = make_step(call, module, is_training)()
    repeat = partial(run_repeatedly, fused.device, args.repeats)

    timed_calls = {"fused": with_kernels("require", partial(repeat, make_step(call, module, is_training)))}
    baselines = {"pytorch": call} | ({"compiled": torch.compile(call)} if args.compile else {})
    for implementation, function in baselines.items():
        step = make_step(function, module, is_training)
        try:
            result = torch.as_tensor(with_kernels("off", step)()).float()
        except torch.OutOfMemoryError:
            print(f"The {implementation} implementation is out of memory: lower --batch to compare with it.")
            continue
        if not (error := (fused - result).norm() / result.norm()) <= TOLERANCES[args.dtype]:
            raise SystemExit(f"The fused result differs from the {implementation} result by {error:.1e}.")
        timed_calls[implementation] = with_kernels("off", partial(repeat, step))
    torch.get_device_module(fused.device).synchronize()
    return {
        implementation: args.repeats * args.batch * args.length / seconds
        for implementation, seconds in measure_best_seconds(timed_calls).items()
    }


def make_workloads(args: argparse.Namespace, device: torch.device) -> dict[str, tuple[Callable[[], Tensor], nn.Module]]:
    torch.manual_seed(0)
    dtype = getattr(torch, args.dtype)
    config = grt.GRTConfig(num_hidden_layers=args.layers, phase_init_scale=2.0)
    model = grt.GRTModel(config).to(device, dtype)
    ids = torch.randint(config.vocab_size, (args.batch, args.length), device=device)
    x = torch.randn(ids.numel(), config.hidden_size, device=device, dtype=dtype)
    block = model.blocks[0]
    return {
        "norm": (lambda: block.norm1(x), block.norm1),
        "q, k and v": (lambda: block.attention._project(x, "qkv"), block.attention),
        "mixer": (lambda: block.mixer(x), block.mixer),
        "feed-forward": (lambda: block.ffn(x), block.ffn),
        "model": (lambda: model(ids).last_hidden_state, model.blocks),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", help="default: the GPU that torch finds")
    parser.add_argument("--dtype", choices=TOLERANCES, default="float32")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--sanitize", action="store_true", help="also run the tests under compute-sanitizer (CUDA)")
    parser.add_argument("--no-tests", dest="tests", action="store_false")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="torch.compile takes minutes")
    parser.add_argument("--only-encoders", action="store_true", help="time only the shipped model and its peer")
    parser.add_argument("--output", type=Path, help="write the results to this JSON file")
    args = parser.parse_args()
    requested_device = args.device or torch.accelerator.current_accelerator(check_available=True)
    if requested_device is None:
        raise SystemExit(f"torch {torch.__version__} finds no GPU.")
    device = torch.device(requested_device)

    os.environ["GRT_KERNELS"] = "require"
    hardware = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    print(f"{hardware}, torch {torch.__version__}: {kernel_status(device.type)}")
    if args.tests:
        run_tests(device, args.sanitize)

    print(f"Tokens per second, {args.batch} x {args.length} tokens in float16")
    results = {"encoders, float16": measure_encoder_throughput(args, device)}
    for name, rate in results["encoders, float16"].items():
        print(f"{name:40}{rate:14,.0f}", flush=True)

    workloads = {} if args.only_encoders else make_workloads(args, device)
    for name, (call, module) in workloads.items():
        for label, is_training in (
            (f"{name}, forward, {args.dtype}", False),
            (f"{name}, training, {args.dtype}", True),
        ):
            rates = results[label] = measure_op_throughput(call, module, is_training, args)
            baselines = (
                f"{rates['fused'] / rate:6.1f}x {implementation}"
                for implementation, rate in rates.items()
                if implementation != "fused"
            )
            print(f"{label:40}{rates['fused']:14,.0f}", *baselines, flush=True)
    if args.output:
        settings = {key: getattr(args, key) for key in ("dtype", "batch", "length", "layers")}
        report = {"hardware": hardware, "torch": torch.__version__, **settings, "tokens_per_second": results}
        args.output.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
