"""The fused loss against the `focal-frequency-loss` package, on every back end."""

import functools
import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from focal_frequency_loss import FocalFrequencyLoss as Reference
from networks import needs_cuda

from camotta.losses import FocalFrequencyLoss, frequency, spectral

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def kernels_on(device):
    kernels = pytest.importorskip("camotta.losses.kernels")
    assert frequency._checked_kernels(torch.device(device)) is kernels
    return kernels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request, monkeypatch):
    if INTERPRETING:
        monkeypatch.setattr(frequency, "_arithmetic_for", lambda _: kernels_on("cpu"))
    elif request.param == "cuda":
        kernels_on("cuda")
    return request.param


def pair(shape, device):
    generator = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=generator).to(device) for _ in range(2)]


def value_and_gradients(loss, prediction, target):
    leaves = [x.detach().requires_grad_() for x in (prediction, target)]
    value = loss(*leaves)
    # A factor shows whether the incoming gradient is honoured.
    return value, *torch.autograd.grad(3 * value, leaves)


def assert_agree(ours, reference, prediction, target):
    results = (value_and_gradients(loss, prediction, target) for loss in (ours, reference))
    for got, expected in zip(*results, strict=True):
        assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    "shape", [(1, 1, 352, 352), (1, 2, 384, 384), (2, 3, 9, 7), (2, 3, 45, 64), (3, 1, 1, 2)]
)
def test_matches_the_package_at_any_size(shape, device):
    assert_agree(FocalFrequencyLoss(), Reference(), *pair(shape, device))


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.0},
        {"alpha": 0.5},
        {"alpha": 2, "loss_weight": 0.3},
        {"patch_factor": 3},
        {"ave_spectrum": True},
        {"log_matrix": True},
        {"batch_matrix": True},
        {"alpha": 1.5, "patch_factor": 2, "log_matrix": True, "batch_matrix": True},
    ],
)
def test_matches_the_package_with_each_option(options, device):
    assert_agree(FocalFrequencyLoss(**options), Reference(**options), *pair((2, 3, 18, 24), device))


def test_pixel_term_is_the_mean_squared_error(device):
    def reference(prediction, target):
        return Reference()(prediction, target) + 0.7 * F.mse_loss(prediction, target)

    assert_agree(FocalFrequencyLoss(pixel_weight=0.7), reference, *pair((2, 3, 21, 30), device))


def test_strided_inputs(device):
    prediction, target = pair((2, 3, 20, 20), device)
    prediction = prediction.contiguous(memory_format=torch.channels_last)
    assert_agree(FocalFrequencyLoss(), Reference(), prediction, target.mT)


def test_a_retained_graph_gives_its_gradient_again(device):
    prediction, target = pair((1, 3, 12, 15), device)
    value = FocalFrequencyLoss()(prediction.requires_grad_(), target)
    (first,) = torch.autograd.grad(value, prediction, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(2 * value, prediction)[0], 2 * first)


def test_zero_residual_gives_zero_not_nan(device):
    image, _ = pair((2, 3, 12, 15), device)
    for result in value_and_gradients(FocalFrequencyLoss(pixel_weight=1), image, image):
        assert torch.equal(result, torch.zeros_like(result))


def test_half_precision_inputs_are_computed_in_float32(device):
    prediction, target = (x.half() for x in pair((1, 3, 22, 22), device))
    with torch.autocast(device):
        value, gradient, _ = value_and_gradients(FocalFrequencyLoss(), prediction, target)
    assert gradient.dtype == torch.float16
    torch.testing.assert_close(value, Reference()(prediction.float(), target.float()))


def test_wrong_kernels_are_set_aside_aloud(monkeypatch):
    kernels = pytest.importorskip("camotta.losses.kernels")
    monkeypatch.setattr(kernels, "forward", spectral.forward)
    monkeypatch.setattr(kernels, "scale", lambda *args: 2 * spectral.scale(*args))
    with pytest.warns(UserWarning, match="runs in torch"):
        assert frequency._checked_kernels(torch.device("cpu")) is spectral


def test_bad_arguments_are_named():
    image = torch.rand(1, 3, 8, 8)
    with pytest.raises(ValueError, match="share one shape"):
        FocalFrequencyLoss()(image, image[..., :4])
    with pytest.raises(ValueError, match="divisible by patch_factor=3"):
        FocalFrequencyLoss(patch_factor=3)(image, image)
    with pytest.raises(TypeError, match="floating-point"):
        FocalFrequencyLoss()(image, image.byte())


@pytest.mark.skipif(INTERPRETING, reason="this is the inner run")
def test_kernels_pass_these_tests_in_the_interpreter():
    pytest.importorskip("triton")
    # The switch must be set before Triton is imported, hence a new process.
    command = [sys.executable, "-m", "pytest", "-q", "-n0", __file__, "-k", "cpu"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("alpha", "flags"), [(1.0, False), (0.0, False), (1.5, True)])
def test_kernels_compile(capability, alpha, flags):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from camotta.losses import kernels

    constants = {"ALPHA": alpha, "LOG": flags, "SHARED": flags, "BLOCK": kernels._BLOCK}
    types = {"size": "i32", "width": "i32", "unit": "fp32", "pixel": "fp32", "prediction": "*bf16"}
    types |= dict.fromkeys(constants, "constexpr")
    for name in ("subtract", "peak", "weigh", "scale"):
        kernel = getattr(kernels, f"{name}_kernel")
        signature = {arg: types.get(arg, "*fp32") for arg in kernel.arg_names}
        source = ASTSource(
            kernel, signature, {k: constants[k] for k in constants.keys() & signature}
        )
        target = GPUTarget("cuda", capability, 32)
        assert triton.compile(source, target, kernels.COMPILER_OPTIONS).asm["cubin"]


def test_every_kernel_launch_sets_fp_fusion(monkeypatch):
    """Triton 3.9 warns about a launch that relies on the default."""
    kernels = pytest.importorskip("camotta.losses.kernels")
    mocks = [MagicMock() for _ in range(4)]
    for name, mock in zip(("subtract", "peak", "weigh", "scale"), mocks, strict=True):
        monkeypatch.setattr(kernels, f"{name}_kernel", mock)
    planes = torch.zeros(2, 8, 8)
    kernels.forward(planes, planes, MagicMock())
    kernels.scale(planes, torch.ones(2))
    assert all(mock[0].call_args.kwargs["enable_fp_fusion"] is True for mock in mocks)


@needs_cuda
def test_gpu_loss_replays_in_a_graph():
    """Capture fails on any synchronisation with the host."""
    loss = FocalFrequencyLoss(pixel_weight=1)
    prediction, target = pair((3, 3, 96, 80), "cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        value_and_gradients(loss, prediction, target)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        replayed = value_and_gradients(loss, prediction, target)
    prediction.mul_(0.5)
    graph.replay()
    torch.testing.assert_close(replayed, value_and_gradients(loss, prediction, target))
