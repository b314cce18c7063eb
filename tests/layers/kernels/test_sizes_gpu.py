"""Grids past 65,535 programs for every pattern, and sizes past 32 bits that no pattern's own file has."""

import pytest
import torch
from helpers.attention import compare, qkv, randn, written_out
from helpers.cases import Scenario
from helpers.cases.conv1d import conv1d
from helpers.cases.segments import indexed_segments
from helpers.cases.trimul import trimul
from helpers.cases.var_mean import var_mean
from helpers.support import BF16, FP32, assert_same_bits, rewritten

from fusepass.kernels.runtime import launch_plan
from fusepass.ops import attention
from fusepass.tools.measure import relative_error

pytestmark = pytest.mark.gpu
MANY = 70001


@pytest.mark.gigabytes(30)
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("attention", written_out, attention, lambda: qkv(9, 11, 16, MANY, BF16)),
        trimul("", FP32, 3, 16, 8, batch=MANY),
        trimul("through cuBLAS", BF16, 3, 16, 8, batch=MANY, trains=False),
        conv1d("", BF16, 37, 4, batch=MANY, padding=(3, 0), channels_last=False),
        var_mean("", BF16, (MANY, 4099), 1),
        indexed_segments("", BF16, MANY, 5, 24),
    ],
    ids=lambda scenario: scenario.name,
)
def test_grids_past_65535(scenario, monkeypatch):
    launch, grids = launch_plan.launch_through_triton, []

    def noting(kernel, grid, *args, **options):
        grids.append(grid)
        return launch(kernel, grid, *args, **options)

    monkeypatch.setattr(launch_plan, "launch_through_triton", noting)
    with scenario.running() as function:
        scenario.check(function, scenario.tensors())
    assert max(grids)[0] > 65535


@pytest.mark.gigabytes(40)
def test_attention_trains_on_queries_past_2_to_the_31_elements():
    q = torch.empty(2**13 + 1, 4097, 64, device="cuda", dtype=BF16).normal_().requires_grad_()
    k, v = (randn(len(q), 19, 64, dtype=BF16).requires_grad_() for _ in "kv")
    last = [x[-1].detach().double().requires_grad_() for x in (q, k, v)]
    with torch.enable_grad():
        result, truth = attention(q, k, v), written_out(*last)
        gradients = torch.autograd.grad(result, (q, k, v), q.detach())
        expected = torch.autograd.grad(truth, last, last[0].detach())
    for ours, theirs in zip((result, *gradients), (truth, *expected), strict=True):
        assert relative_error(ours[-1], theirs) < 6e-3


@pytest.mark.gigabytes(30)
def test_a_bias_past_2_to_the_31_elements_and_its_gradient():
    q, k, v = qkv(46401, 46403, 16, 1, BF16)
    bias = torch.empty(46401, 46403, device="cuda", dtype=BF16).normal_().requires_grad_()
    last = bias[-70:].detach().double().requires_grad_()
    with torch.enable_grad():
        result = attention(q, k, v, bias=bias)
        truth = written_out(q[:, :, -70:].double(), k.double(), v.double(), bias=[last])
        (gradient,), (expected,) = torch.autograd.grad(result.sum(), bias), torch.autograd.grad(truth.sum(), last)
    assert relative_error(result[:, :, -70:], truth) < 6e-3 and relative_error(gradient[-70:], expected) < 6e-3


@pytest.mark.gigabytes(10)
def test_a_mask_over_millions_of_keys():
    keys = 2**22 + 5
    compare(*qkv(5, keys, 16, 1, BF16), mask=torch.arange(keys, device="cuda") % 100_000 < 333)


@pytest.mark.gigabytes(40)
@pytest.mark.parametrize("rows", [2**30 + 9, 2**31 + 9])
def test_segments_of_a_billion_rows(rows, launches):
    def model(x, scale, shift):
        return torch.cat([x[:-5] * scale[0] + shift[0], x[-5:] * scale[1] + shift[1]])

    x = torch.empty(rows, 2, device="cuda", dtype=BF16).normal_().requires_grad_()
    scale, shift = randn(2, 2, dtype=BF16), randn(2, 2, dtype=BF16)
    with torch.enable_grad():
        result = rewritten(model)(x, scale, shift)
        (gradient,) = torch.autograd.grad(result, x, x.detach())
    assert launches == ["fusepass_segments_fwd", "fusepass_segments_bwd"]
    assert_same_bits(result[-9:], model(x[-9:], scale, shift))
    assert_same_bits(gradient[-9:], torch.cat([x[-9:-5] * scale[0], x[-5:] * scale[1]]))
