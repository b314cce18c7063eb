"""var_mean at sizes, and in modes, that only a GPU has."""

from functools import partial

import pytest
import torch
from helpers.support import BF16, FP16, FP32, check, check_training, kernels
from helpers.var_mean import compare, randn

import fusepass
from fusepass.ops import var_mean

pytestmark = pytest.mark.gpu
LARGE = [
    ((2**24 + 3,), None, FP32),
    ((5000, 5376), 1, BF16),
    ((5000, 4095), 1, FP16),
    ((7, 2**21), 1, FP32),
    ((16385, 1032), 0, FP32),
    ((8, 2**21), 0, BF16),
    ((2**22, 3), 0, FP32),
    ((16, 200, 56, 56), (0, 2, 3), BF16),
    ((100, 70, 56, 56), 1, BF16),
]


@pytest.mark.parametrize(("shape", "dim", "dtype"), LARGE)
def test_large_and_ragged(shape, dim, dtype):
    compare(randn(shape, dtype=dtype) + 1, dim, run=check_training)


@pytest.mark.parametrize(("shape", "dim"), [((2**28,), None), *(case[:2] for case in LARGE[1:])])
def test_far_from_zero_and_the_same_bits_on_every_run(shape, dim):
    x = randn(shape) + 1e4
    first, *others = (torch.stack(var_mean(x, dim)) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
    assert (first[0] - x.double().var(dim)).abs().max() < 1e-3


@pytest.mark.parametrize("graph", [False, True])
def test_a_merge_that_starts_early_waits_for_the_moments(launches, graph):
    """The workspace is reused, so one that did not wait would merge the moments of the call before."""
    x = randn((3, 2**23))
    var_mean(x, 1)

    def rounds():
        return torch.stack([var_mean(x.add_(1), 1)[1] for _ in range(20)])

    expected = x.mean(1) + torch.arange(1, 21, device="cuda")[:, None]
    if graph:
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            means = rounds()
        captured.replay()
    torch.testing.assert_close(means if graph else rounds(), expected, rtol=0, atol=1e-4)
    assert "fusepass_var_mean_combine" in launches


@pytest.mark.parametrize("dim", [0, 1, None])
@pytest.mark.gigabytes(10)
def test_offsets_past_2_to_the_31(dim):
    x = torch.zeros(2**17 + 8, 2**14, dtype=BF16, device="cuda")
    x[-1, -8:] = 1000
    with torch.enable_grad():
        var, mean = var_mean(x.requires_grad_(), dim, correction=0)
        (gradient,) = torch.autograd.grad(var.sum(), x)
    count = x.numel() // var.numel()
    share = (1 if dim == 0 else 8) / count
    found = torch.stack([t.flatten()[-1] for t in (var, mean, gradient)]).float().cpu()
    expected = torch.tensor([1e6 * share * (1 - share), 1e3 * share, 2e3 * (1 - share) / count])
    torch.testing.assert_close(found, expected, rtol=8e-3, atol=0)


def test_no_copy_is_made():
    def model(x):
        return torch.var_mean(x[:, 1:].transpose(0, 1).reshape(39, -1).float(), 1)

    fast = torch.compile(model, backend=fusepass.make_backend(force=True))
    assert kernels(partial(fast, randn(8, 40, 64, dtype=BF16))) == ["fusepass_var_mean_fwd"]


def test_cuda_graphs_replay_new_values():
    def model(x):
        return x.std(0), x.mean(0)

    fast = torch.compile(model, backend=fusepass.make_backend(force=True), mode="reduce-overhead")
    for run in (check_training, check):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            run(model, randn(3000, 64).requires_grad_(run is check_training), compiler=lambda _: fast)
