"""GPU-specific behaviour: shape limits, the self-check, and whole models."""

import logging
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import grt
from grt import formulas, ops_kernel
from grt.ops_kernel import check_kernel

from .cases import (
    assert_matches_float64,
    convert_arguments,
    make_cascade_case,
    make_feed_forward_case,
    make_mixer_case,
    make_norm_case,
    run_forward_backward,
)
from .emulators import builds

CONFORMANCE_DIRECTORY = Path(__file__).parents[3] / "tests" / "conformance"
OP_NAMES = ["polar_embedding", "pearl_norm", "coupled_cascade", "feed_forward", "circular_pool"]


@pytest.mark.parametrize(
    "case",
    [
        lambda: make_cascade_case(70, group_size=16, group_count=12, stage_count=4),
        lambda: make_cascade_case(131, group_size=16, group_count=12, stage_count=2),
        lambda: make_cascade_case(70, group_size=32, group_count=8, stage_count=6, cascade_count=1),
        lambda: make_cascade_case(9, group_size=12, group_count=2, stage_count=3, cascade_count=5),
        lambda: make_mixer_case(37, group_count=12, stage_count=8),
        lambda: make_mixer_case(37, group_count=16, stage_count=8),
        lambda: make_mixer_case(5, group_count=32, stage_count=9),
        lambda: make_feed_forward_case(21, hidden_size=384, intermediate_size=1536, stage_count=10),
        lambda: make_feed_forward_case(21, hidden_size=512, intermediate_size=2048, stage_count=12),
        lambda: make_feed_forward_case(5, hidden_size=1100, intermediate_size=2048, stage_count=10),
    ],
)
def test_wide_shapes_run_fused(gpu, case):
    assert_matches_float64(gpu, case())


def test_rejects_unsupported_shapes(gpu):
    x = torch.ones(3, 8)
    assert not gpu.kernel.supports("pearl_norm", x.double(), x[0].double())
    assert not gpu.kernel.supports("packed_attention", x, x, 1, False)
    for case in (
        make_cascade_case(3, group_size=2),
        make_mixer_case(3, group_count=128, stage_count=11),
        make_feed_forward_case(3, hidden_size=2050, intermediate_size=8192, stage_count=1),
    ):
        name, *arguments = convert_arguments(case, gpu.device, torch.float32)
        assert not gpu.kernel.supports(name, *arguments)
        with pytest.raises(RuntimeError, match="GPU kernels"):
            getattr(gpu.kernel, name)(*arguments)


def test_deterministic_training_is_unsupported(gpu):
    torch.use_deterministic_algorithms(True)
    try:
        assert not gpu.kernel.supports(*make_norm_case(3))
        with torch.no_grad():
            assert gpu.kernel.supports(*make_norm_case(3))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("case", [make_norm_case, make_cascade_case, make_mixer_case, make_feed_forward_case])
def test_outputs_and_input_gradients_are_deterministic(gpu, case):
    name, *arguments = convert_arguments(case(300), gpu.device, torch.float32)
    first, weights = run_forward_backward(getattr(gpu.kernel, name), arguments)
    for _ in range(2 if gpu.device == "cpu" else 50):
        repeated, _ = run_forward_backward(getattr(gpu.kernel, name), arguments, weights)
        assert torch.equal(first[0], repeated[0]) and torch.equal(first[1], repeated[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_is_float32_rounded_once(gpu, dtype):
    _, x, scale = convert_arguments(make_norm_case(200), gpu.device, dtype)
    in_float32 = gpu.kernel.pearl_norm(x.float(), scale.float())
    assert torch.equal(gpu.kernel.pearl_norm(x, scale), in_float32.to(dtype))


def test_matches_float64_at_extreme_gains(gpu):
    for scale in (-12.0, 30.0):
        name, x, *weights = make_feed_forward_case(9, stage_count=1)
        weights[1] += scale
        assert_matches_float64(gpu, (name, x, *weights))


def test_graph_capture_on_side_stream_replays(cuda_gpu):
    cases = [
        convert_arguments(case(300), "cuda", torch.float32)
        for case in (make_norm_case, make_cascade_case, make_feed_forward_case)
    ]

    def run():
        outputs = [getattr(cuda_gpu.kernel, name)(*arguments) for name, *arguments in cases]
        return [*outputs, *torch.autograd.grad(outputs, [case[1] for case in cases], outputs)]

    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    for case in cases:
        case[1].data.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(), strict=True))


@pytest.fixture
def fused_calls(gpu, monkeypatch):
    """Dispatch model ops to this backend, and return the list of op names that are called."""
    calls = []

    def wrap_with_recording(name):
        return lambda *arguments: calls.append(name) or getattr(gpu.kernel, name)(*arguments)

    kernel = types.SimpleNamespace(
        supports=gpu.kernel.supports, **{name: wrap_with_recording(name) for name in OP_NAMES}
    )
    monkeypatch.setitem(ops_kernel.loaded_kernels, gpu.device, kernel)
    monkeypatch.setitem(ops_kernel._explanations, gpu.device, "the backend under test")
    monkeypatch.setenv("GRT_KERNELS", "require")
    return calls


@pytest.mark.parametrize("name", ["every-option", "published-layout"])
def test_model_outputs_and_gradients_match_pytorch(gpu, fused_calls, monkeypatch, name):
    model = grt.GRTModel.from_pretrained(CONFORMANCE_DIRECTORY / name).to(gpu.device)
    expected = load_file(CONFORMANCE_DIRECTORY / name / "expected.safetensors")
    inputs = [expected[key].to(gpu.device) for key in ("input_ids", "attention_mask")]
    expected_states = expected["last_hidden_state"]
    grad_output = torch.randn(expected_states.shape).to(gpu.device)

    def run():
        hidden = model(*inputs).last_hidden_state
        return hidden.cpu(), torch.autograd.grad(hidden, [*model.parameters()], grad_output, materialize_grads=True)

    hidden, gradients = run()
    assert (hidden - expected_states).norm() <= 1e-5 * expected_states.norm()
    assert set(fused_calls) == set(OP_NAMES[:-1])
    monkeypatch.setenv("GRT_KERNELS", "off")
    for gradient, expected_gradient in zip(gradients, run()[1], strict=True):
        assert (gradient - expected_gradient).norm() <= 2e-4 * expected_gradient.norm()


def test_ops_compile_without_graph_breaks(gpu):
    def call_op(name, *arguments):
        assert gpu.kernel.supports(name, *arguments)
        return getattr(gpu.kernel, name)(*arguments)

    cases = [
        convert_arguments(case(9), gpu.device, torch.float16) for case in (make_cascade_case, make_feed_forward_case)
    ]
    compiled = torch.compile(lambda: [call_op(*case) for case in cases], fullgraph=True, backend="aot_eager")
    assert all(torch.equal(out, call_op(*case)) for out, case in zip(compiled(), cases, strict=True))


def test_self_check_ignores_caller_modes_and_preserves_rng_state(gpu):
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(gpu.device):
        check_kernel(gpu.kernel, torch.device(gpu.device))
    assert torch.equal(before, torch.get_rng_state())


@pytest.fixture
def install_fake_kernel(monkeypatch):
    """Return a function that installs the Metal emulator, with some ops replaced, as the build for `mps`."""

    def install(**replacements):
        kernel = types.SimpleNamespace(
            **{name: getattr(builds.load_metal_kernel(), name) for name in OP_NAMES} | replacements
        )
        checked_devices = []

        def check_on_cpu(kernel, device):
            checked_devices.append(device.type)
            check_kernel(kernel, torch.device("cpu"))

        monkeypatch.setattr(ops_kernel, "_from_local_build", lambda backend: (kernel, "an emulator"))
        monkeypatch.setattr(ops_kernel, "check_kernel", check_on_cpu)
        return checked_devices

    monkeypatch.setattr(ops_kernel, "loaded_kernels", {})
    monkeypatch.setattr(ops_kernel, "_explanations", {})
    monkeypatch.delenv("GRT_KERNELS", raising=False)
    monkeypatch.delenv("GRT_KERNEL_REPO", raising=False)
    return install


def test_self_check_runs_once(install_fake_kernel):
    checked_devices = install_fake_kernel()
    assert ops_kernel.has_kernel("mps") and ops_kernel.has_kernel("mps")
    assert checked_devices == ["mps"]
    assert ops_kernel.kernel_status("mps").startswith("fused metal kernel")


def norm_with_wrong_gradient(x, scale):
    out = formulas.pearl_norm(x, scale)
    return out + 0.01 * (out - out.detach())


def norm_with_nan_in_bfloat16(x, scale):
    return formulas.pearl_norm(x, scale) * (torch.nan if x.dtype == torch.bfloat16 else 1)


def norm_with_launch_error(x, scale):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("op", "reason"),
    [
        (norm_with_wrong_gradient, "the gradient of pearl_norm in torch.float32 is off by 1.0e-02"),
        (norm_with_nan_in_bfloat16, "the output of pearl_norm in torch.bfloat16 is off by nan"),
        (norm_with_launch_error, "no kernel image"),
    ],
)
def test_falls_back_to_pytorch_on_failed_self_check(install_fake_kernel, monkeypatch, caplog, op, reason):
    install_fake_kernel(pearl_norm=op)
    with caplog.at_level(logging.WARNING):
        assert not ops_kernel.has_kernel("mps")
    assert reason in caplog.text and reason in ops_kernel.kernel_status("mps")
    monkeypatch.setenv("GRT_KERNELS", "require")
    with pytest.raises(ImportError, match=reason):
        ops_kernel.has_kernel("mps")


def test_self_check_is_deferred_during_graph_capture(install_fake_kernel, monkeypatch):
    checked_devices = install_fake_kernel()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert not ops_kernel.has_kernel("cuda") and not checked_devices
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    assert ops_kernel.has_kernel("cuda")


def test_torch_2_8_falls_back_with_reason(monkeypatch):
    monkeypatch.setattr(ops_kernel, "loaded_kernels", {})
    monkeypatch.setattr(ops_kernel, "_explanations", {})
    monkeypatch.setenv("GRT_KERNELS", "auto")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.8.0+xpu"))
    status = ops_kernel.kernel_status("xpu")
    assert status.startswith("PyTorch") and "need torch 2.10" in status and "intel-extension-for-pytorch" in status


def test_kernel_loads_inside_torch_compile(install_fake_kernel):
    checked_devices = install_fake_kernel()
    compiled = torch.compile(lambda x: x + ops_kernel.has_kernel("mps"), fullgraph=True, backend="eager")
    assert compiled(torch.zeros(())) == 1 and checked_devices == ["mps"]
