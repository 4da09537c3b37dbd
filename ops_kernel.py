"""Selects, for each device type, whether a fused kernel or PyTorch runs the ops.

The order is: a kernel repo, if one is set; a build by the installed `grt-embedding` package; PyTorch. A checkpoint's
config cannot name a kernel, so loading weights alone never downloads or runs native code. A GPU kernel must pass a
self-check against PyTorch before use.
"""

import logging
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import entry_points
from types import ModuleType
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers.utils.logging import warning_once

from .formulas import circular_pool, coupled_cascade, feed_forward, pearl_norm, polar_embedding

# `upload.py model --kernel-repo` rewrites these two lines in the code that it publishes.
KERNEL_REPO: str | None = None
KERNEL_REVISION: str | None = None

_HUB_TIMEOUT_SECONDS = 20.0
_CHECK_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}  # relative L2 error
_CHECK_TOKEN_COUNT = 21  # more than one block of rows, and not a multiple of 4

logger = logging.getLogger("grt")  # remote code imports several copies of this module, which share this logger
_lock = threading.Lock()
loaded_kernels: dict[str, ModuleType] = {}  # by device type
_explanations: dict[str, str] = {}  # by device type: the kernel's origin, or why none loaded


def _get_mode() -> str:
    mode = os.getenv("GRT_KERNELS", "").lower() or "auto"
    if mode not in ("auto", "require", "off"):
        raise ValueError(f"GRT_KERNELS must be auto, require or off, got {mode!r}")
    return mode


def _get_backend(device_type: str) -> str:
    return "rocm" if device_type == "cuda" and torch.version.hip else {"mps": "metal"}.get(device_type, device_type)


def _import_kernels() -> ModuleType:
    if torch.__version__ < "2.10":
        raise ImportError(
            f"the kernels need torch 2.10 or later, and this is {torch.__version__}"
            " (intel-extension-for-pytorch needs 2.8, but Intel GPUs work without it)"
        )
    try:
        import kernels
    except ImportError as error:
        raise ImportError("the `kernels` package is not installed") from error
    return kernels


def _download_with_timeout(download: Callable[[], ModuleType]) -> ModuleType:
    """Call `download` in a daemon thread. The Hub client can block for minutes, and an executor would block exit."""
    future: Future[ModuleType] = Future()

    def run_download() -> None:
        try:
            future.set_result(download())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=run_download, daemon=True)
    thread.start()
    thread.join(_HUB_TIMEOUT_SECONDS)
    if not future.done():
        raise TimeoutError(f"the download from the Hub timed out after {_HUB_TIMEOUT_SECONDS:g} s")
    return future.result()


def _from_repo(backend: str) -> tuple[ModuleType, str]:
    repo = os.getenv("GRT_KERNEL_REPO") or KERNEL_REPO
    if not repo:
        raise LookupError("none is set")
    revision = os.getenv("GRT_KERNEL_REVISION") or (KERNEL_REVISION if repo == KERNEL_REPO else None)
    kernels = _import_kernels()
    version_options = {"revision": revision} if revision else {"version": 1}
    options = {**version_options, "backend": backend, "trust_remote_code": True}
    origin = f"{repo} at {revision or 'v1'}"
    if f"{repo}=" in os.getenv("LOCAL_KERNELS", ""):
        return kernels.get_kernel(repo, **options), f"{repo}, redirected by LOCAL_KERNELS"
    try:  # try the cache first: `get_kernel` fails without a connection, even for a cached kernel
        cached_directory = kernels.install_kernel(repo, local_files_only=True, **options)
        return kernels.get_local_kernel(cached_directory, backend=backend), f"{origin}, from the cache"
    except Exception as error:  # `kernels` has no exception class for a digest mismatch or unparsable metadata
        is_corrupt = re.search("digest|metadata", str(error)) is not None

    def download_kernel() -> ModuleType:
        if is_corrupt:  # the Hub client does not verify cached files
            variant = kernels.get_kernel_variants(repo, **version_options, backend=backend)[0].variant.variant_str
            snapshot_download(
                repo,
                repo_type="kernel",
                revision=revision or "v1",
                cache_dir=os.getenv("KERNELS_CACHE"),
                allow_patterns=f"build/{variant}/*",
                force_download=True,
            )
        return kernels.get_kernel(repo, **options)

    return _download_with_timeout(download_kernel), f"{origin}, from the Hub"


def _from_local_build(backend: str) -> tuple[ModuleType, str]:
    # Use an entry point, not `import grt`: on PyPI that name belongs to another project.
    builders = list(entry_points(group="grt_embedding", name="build_kernel"))
    if not builders:
        raise LookupError("the grt-embedding package is not installed")
    kernels = _import_kernels()
    build_directory = builders[0].load()(backend)
    return kernels.get_local_kernel(build_directory, backend=backend), f"built on this machine, in {build_directory}"


def _build_check_cases(generator: torch.Generator) -> list[tuple[Callable[..., Tensor], list[Any]]]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") * 0.5

    def randn_qkv(*shape: int) -> list[Tensor]:
        return [randn(*shape) for _ in "qkv"]

    x = randn(_CHECK_TOKEN_COUNT, 64)
    positions = torch.arange(_CHECK_TOKEN_COUNT, device="cpu")
    return [
        (polar_embedding, [x, randn(_CHECK_TOKEN_COUNT), randn(64) - 2, positions]),
        (pearl_norm, [x, randn(64)]),
        (coupled_cascade, [x, randn_qkv(3, 2, 16), randn_qkv(3, 2, 32), randn_qkv(3, 2, 64, 16), False]),
        (coupled_cascade, [x, [randn(6, 32)], [randn(6, 64)], [randn(6, 2, 64, 16)], True]),
        (feed_forward, [x, randn(8, 128), randn(8, 256), randn(8, 128), randn(8, 256)]),
        (circular_pool, [x.view(3, 7, 64), positions.view(3, 7) % 4 > 0]),
    ]


def _run_forward_backward(
    op: Callable[..., Tensor], arguments: list[Any], input_dtype: torch.dtype, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the output and every gradient in `dtype`, for inputs that are first rounded to `input_dtype`."""
    leaves = []

    def to_device(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return [*map(to_device, value)] if isinstance(value, list) else value
        if not value.is_floating_point():
            return value.to(device)
        leaves.append(value.to(input_dtype).to(device, dtype, copy=True).requires_grad_())
        return leaves[-1]

    out = op(*map(to_device, arguments))
    grad = torch.arange(out.numel(), dtype=torch.float32, device="cpu").sin().view(out.shape).to(input_dtype).to(out)
    return [result.detach().cpu().double() for result in (out, *torch.autograd.grad(out, leaves, grad))]


def _compare_with_formulas(kernel: ModuleType, device: torch.device) -> None:
    cpu = torch.device("cpu")
    for formula, arguments in _build_check_cases(torch.Generator(cpu).manual_seed(0)):
        for dtype, tolerance in _CHECK_TOLERANCES.items():
            with torch.autograd.set_multithreading_enabled(False):
                actual_results = _run_forward_backward(
                    getattr(kernel, formula.__name__), arguments, dtype, device, dtype
                )
                expected_results = _run_forward_backward(formula, arguments, dtype, cpu, torch.float64)
            for index, (actual, expected) in enumerate(zip(actual_results, expected_results, strict=True)):
                error = float((actual - expected).norm() / expected.norm())
                if not error <= tolerance:  # NaN fails too
                    subject = f"the {'gradient' if index else 'output'} of {formula.__name__} in {dtype}"
                    raise FloatingPointError(f"it failed its self-check: {subject} is off by {error:.1e}")


def check_kernel(kernel: ModuleType, device: torch.device) -> None:
    """Raise unless every op, forward and backward and in each dtype, matches its formula on a small input."""
    # A new thread inherits none of the caller's modes: inference, autocast, checkpointing hooks or tracing.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(_compare_with_formulas, kernel, device).result()


def _load_kernel(device_type: str, device_index: int | None) -> None:
    failures = []
    for source_name, load in (("kernel repo", _from_repo), ("local build", _from_local_build)):
        try:
            kernel, origin = load(_get_backend(device_type))
            if device_type != "cpu":
                check_kernel(
                    kernel, torch.device(device_type if device_index is None else f"{device_type}:{device_index}")
                )
        except Exception as error:  # PyTorch is the fallback for any failure
            failures.append(f"{source_name}: {error}")
        else:
            loaded_kernels[device_type] = kernel
            _explanations[device_type] = "; ".join([origin, *failures])
            return
    _explanations[device_type] = "; ".join(failures)
    if _get_mode() == "auto":
        warning_once(logger, f"GRT runs on plain PyTorch on {device_type}, which is slower ({'; '.join(failures)}).")


def _is_capturing(device_type: str) -> bool:
    """Return whether a CUDA graph is being captured. The self-check synchronizes, which would abort the capture."""
    return device_type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _get_explanation(device_type: str) -> str:
    return _explanations.get(device_type, "none has been loaded; before a graph capture, run the model once")


@torch.compiler.assume_constant_result
def has_kernel(device_type: str, index: int | None = None) -> bool:
    """Return whether `loaded_kernels[device_type]` runs the ops. The first call loads it, and checks it on `index`."""
    mode = _get_mode()
    if mode == "off" or device_type == "meta":
        return False
    if device_type not in _explanations and not _is_capturing(device_type):
        with _lock:
            if device_type not in _explanations:
                _load_kernel(device_type, index)
    if mode == "require" and device_type not in loaded_kernels:
        explanation = _get_explanation(device_type)
        raise ImportError(f"GRT_KERNELS is require, but no {device_type} kernel loads ({explanation})")
    return device_type in loaded_kernels


def kernel_status(device_type: str) -> str:
    """Describe what runs the ops on this device type, and why."""
    if not has_kernel(device_type):
        return f"PyTorch ({'GRT_KERNELS is off' if _get_mode() == 'off' else _get_explanation(device_type)})"
    variant = f", {loaded_kernels[device_type].instruction_set()}" if device_type == "cpu" else ""
    return f"fused {_get_backend(device_type)} kernel{variant} ({_explanations[device_type]})"


def try_kernel_op(name: str, x: Tensor, *arguments: Any) -> Tensor | None:
    """Return the kernel's result, or None if no kernel supports the call. An exported graph uses standard ops only."""
    if torch.compiler.is_exporting() or not has_kernel(x.device.type, x.device.index):
        return None
    kernel = loaded_kernels[x.device.type]
    op = getattr(kernel, name, None)  # a checkpoint's code may be newer than the installed kernel
    return op(x, *arguments) if op is not None and kernel.supports(name, x, *arguments) else None


def dispatch_op(op: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run the kernel's op of the same name, and fall back to `op`."""
    result = try_kernel_op(op.__name__, *arguments)
    return op(*arguments) if result is None else result
