"""conv1d at sizes, and in modes, that only a GPU has."""

from functools import partial

import pytest
import torch
from helpers.conv1d import compare, operands, randn
from helpers.conv1d_spellings import causal, mamba
from helpers.support import BF16, FP16, FP32, check, check_training, kernels, through_inductor
from workloads.conv1d import IntoOutput

import fusepass
from fusepass.kernels.conv1d import reference
from fusepass.ops import conv1d
from fusepass.tools.measure import relative_error

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("dtype", "length", "taps", "inputs", "dilation"),
    [
        (BF16, 2048, 4, 1, 1),
        (FP16, 1500, 15, 1, 1),
        (FP32, 2047, 7, 1, 5),
        (BF16, 2048, 3, 1, 2),
        (BF16, 1000, 31, 1, 1),
        (BF16, 520, 3, 4, 1),
        (FP16, 333, 19, 8, 1),
    ],
)
@pytest.mark.parametrize(("x_last", "y_last"), [(False, False), (True, True), (True, False), (False, True)])
def test_large_and_ragged(dtype, length, taps, inputs, dilation, x_last, y_last):
    args = operands(3, 520, length, taps, inputs, dtype=dtype, channels_last=x_last)
    activation = "silu" if taps < 8 else None
    compare(*args, padding=((taps - 1) * dilation, 0), dilation=dilation, activation=activation, channels_last=y_last)


def test_silu_after_the_longest_filter():
    compare(*operands(2, 64, 512, 32, dtype=BF16), padding=(31, 0), activation="silu")


@pytest.mark.parametrize("channels_last", [False, True])
def test_gradients_have_the_same_bits_on_every_run(channels_last):
    args = [t.requires_grad_() for t in operands(8, 256, 8192, 4, channels_last=channels_last)]
    with torch.enable_grad():
        result = conv1d(*args, padding="causal", activation="silu")
        seed = torch.randn_like(result)
        first, *others = (torch.autograd.grad(result, args, seed, retain_graph=True) for _ in range(10))
    assert all(torch.equal(*pair) for other in others for pair in zip(first, other, strict=True))


@pytest.mark.parametrize(
    ("shape", "channels_last"), [((1, 4096, 2**19 + 8), True), ((70000, 16, 2048), False), ((1, 1, 2**31 + 64), False)]
)
@pytest.mark.gigabytes(20)
def test_offsets_past_2_to_the_31(shape, channels_last):
    x = torch.empty(shape[:1] + shape[:0:-1] if channels_last else shape, device="cuda", dtype=BF16).normal_()
    x, weight = (x.mT if channels_last else x).requires_grad_(), randn(shape[1], 1, 4, dtype=BF16).requires_grad_()
    tail = x[-1:, :, -100:].detach().double().requires_grad_(), weight.detach().double().requires_grad_()
    with torch.enable_grad():
        result, truth = conv1d(x, weight, padding="causal"), reference.conv1d(*tail, padding=(0, 0))
        assert relative_error(result[-1:, :, -97:], truth) < 4e-3
        seed = result.detach().zero_()
        seed[-1, :, -97:] = 1
        d_x, d_weight = torch.autograd.grad(result, (x, weight), seed)
        for ours, theirs in zip((d_x[-1:, :, -100:], d_weight), torch.autograd.grad(truth.sum(), tail), strict=True):
            assert relative_error(ours, theirs) < 4e-3


def test_no_other_kernel_runs():
    x, w, b = randn(2, 300, 256), randn(256, 1, 4), randn(256)
    compiled = partial(torch.compile, backend="fusepass")
    assert kernels(partial(compiled(IntoOutput()), x, w[:, 0], b, torch.empty_like(x))) == ["fusepass_conv1d_fwd"]
    fast, seed, leaves = compiled(mamba), torch.randn_like(x), [t.requires_grad_() for t in (x, w, b)]
    with torch.enable_grad():
        launched = kernels(lambda: torch.autograd.grad(fast(*leaves), leaves, seed))
    assert "Memcpy" in launched[0]  # the snapshot of the bias
    assert launched[1:] == [
        "fusepass_conv1d_fwd",
        "fusepass_conv1d_bwd",
        "fusepass_conv1d_bwd_nonfinite",
        "fusepass_conv1d_wgrad_reduce",
    ]


def test_no_copy_between_two_projections():
    def block(x, w, b, first, second):
        return causal((x @ first)[..., 64:320], w, b).mT @ second

    tensors = randn(2, 300, 64), randn(256, 1, 4), randn(256), randn(64, 384), randn(256, 64)
    launched = kernels(partial(torch.compile(block, backend="fusepass"), *tensors))
    assert "fusepass_conv1d_fwd" in launched and not any(name.startswith("triton_") for name in launched), launched


def test_a_misaligned_target():
    x, w, b = randn(2, 40, 64), randn(64, 4), randn(64)
    out = randn(x.numel() + 1)[1:].view_as(x)
    torch.compile(IntoOutput(), backend="fusepass")(x, w, b, out)
    torch.testing.assert_close(out, IntoOutput()(x, w, b, torch.empty_like(x)))


def test_cuda_graphs_replay_new_values():
    fast = torch.compile(mamba, backend=fusepass.make_backend(), mode="reduce-overhead")
    for run in (check_training, check):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            tensors = randn(2, 100, 64), randn(64, 1, 4), randn(64)
            run(mamba, *(t.requires_grad_(run is check_training) for t in tensors), compiler=lambda _: fast)


def test_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert check(mamba, randn(2, 100, 64), randn(64, 1, 4), randn(64), compiler=through_inductor).fused
