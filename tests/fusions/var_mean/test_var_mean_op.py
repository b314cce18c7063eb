"""`fusepass.ops.var_mean` and its kernels."""

import math
from functools import partial

import pytest
import torch
from helpers import offline
from helpers.support import BF16, DEVICE, FP16, FP32, check_training, rewritten, through_inductor
from helpers.var_mean import compare, randn

import fusepass
from fusepass.kernels.runtime import launch_plan
from fusepass.kernels.var_mean import forward, reference
from fusepass.ops import var_mean

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, equal_nan=True)


@pytest.mark.parametrize("dim", [None, 0, 1, -1, (0, 2), (-1, 1), (0, 1, 3), [3, 2, 1, 0]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_any_axes(dim, keepdim):
    compare(randn(3, 5, 7, 8) + 2, dim, keepdim=keepdim, run=check_training)


VIEWS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "sliced": lambda x: x[1:, :5, 3:],
    "stepped": lambda x: x[:, ::2, ::3],
    "expanded": lambda x: x[:, :1].expand(-1, 6, -1),
    "overlapping": lambda x: x[0].unfold(1, 8, 2),
    "one element": lambda x: x[1:2, 1:2, 1:2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dim", [0, 2, (0, 1), (0, 2), None], ids=str)
def test_any_strides(view, dim):
    compare(randn(4, 6, 24), dim, VIEWS[view], correction=0, run=check_training)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "splits"),
    [
        ((9, 48), 1, FP32, False),
        ((3, 768), 1, BF16, False),
        ((2, 4096), 1, FP16, False),
        ((32, 2052), 1, FP32, False),
        ((1, 70001), 1, FP32, True),
        ((3, 5000), 1, FP32, False),
        ((20, 520), 0, BF16, False),
        ((66, 1024), 0, FP32, False),
        ((300, 136), 0, FP32, True),
        ((4501, 3), 0, FP16, True),
    ],
)
def test_every_kind_of_tile(shape, dim, dtype, splits, monkeypatch):
    schedules, schedule = [], forward.schedule
    monkeypatch.setattr(launch_plan, "processors", lambda device: 1)
    monkeypatch.setattr(forward, "schedule", lambda *args: schedules.append(schedule(*args)) or schedules[-1])
    compare(randn(shape, dtype=dtype) + 3, dim)
    assert (schedules[0].splits > 1) == splits


@pytest.mark.parametrize(
    ("shape", "dim", "warps"),
    [
        ((1031, 3, 11), (0, 1), [4, 1]),
        ((1, 70001), 1, [8, 1]),
        ((3, 11), 1, [1]),
        ((16, 11), 0, [1]),
        ((2**28,), 0, [8, 4]),
        ((8, 2**24), 1, [8, 4]),
        ((65536, 2048), 0, [4, 4]),
    ],
)
def test_a_small_tile_is_reduced_by_one_warp(shape, dim, warps):
    """With more, lanes race to store copies of a sum that differ in the last bit."""
    with offline.recording(90) as launches:
        var_mean(torch.empty(shape), dim)
    assert [launch.options["num_warps"] for launch in launches] == warps


def test_combining_a_few_splits_takes_no_shared_memory():
    with offline.recording(90) as launches:
        var_mean(torch.empty(1031, 3, 11), (0, 1))
    assert not offline.compiled(launches[1], 90).metadata.shared


@pytest.mark.parametrize(
    ("shape", "dim"), [((50000,), 0), ((5, 3000), 1), ((30, 48), 1), ((3000, 8), 0), ((9, 2048), 0)]
)
def test_far_from_zero(shape, dim):
    x = randn(shape) + 1e4
    (var, mean), (true_var, true_mean) = var_mean(x, dim), reference.var_mean(x.double(), dim)
    assert (var / true_var - 1).abs().max() < 1e-4 and (mean - true_mean).abs().max() < 1e-3


def test_an_outlier_in_the_first_place():
    x = randn(60, 512)
    x[:2] = 1e6
    compare(x, 0)


@pytest.mark.parametrize("value", [0.1, 1e4 + 0.1, 1e30])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_equal_elements_have_no_variance(value, dim):
    x = torch.full((75, 333), value, device=DEVICE)
    var, mean = var_mean(x, dim)
    assert not var.any() and (mean == x[0, 0]).all()


@pytest.mark.parametrize("correction", [0, 0.5, 2, 3, 7, -1])
def test_any_correction(correction):
    x = randn(4, 3)
    x[0] = 1
    for oracle in (torch.var_mean, reference.var_mean):
        assert_same(var_mean(x, 1, correction=correction), oracle(x, 1, correction=correction))


@pytest.mark.parametrize(
    ("shape", "dim"), [((0,), None), ((3, 0), 1), ((3, 0), 0), ((0, 0), 0), ((), None), ((0,), ())]
)
def test_empty_input_and_scalars(shape, dim):
    x = randn(shape)
    assert_same(var_mean(x, dim), torch.var_mean(x, dim))


@pytest.mark.parametrize("length", [5, 9000])
def test_nan_and_inf(length):
    x = randn(5, length)
    x[0, 2], x[1, 0], x[2, -1], x[3, 1], x[3, 2] = math.nan, math.inf, -math.inf, math.inf, -math.inf
    for var, mean in (var_mean(x, 1), var_mean(x.T.contiguous(), 0)):
        assert_same((var, mean), (x.var(1), x.mean(1)))


@pytest.mark.parametrize("which", [0, 1])
def test_the_gradient_of_one_result(which):
    def model(x, function=torch.var_mean):
        return function(x, 1)[which]

    check_training(model, randn(5, 9).requires_grad_(), compiler=lambda _: partial(model, function=var_mean))


@pytest.mark.slow
def test_inside_a_compiled_function():
    def model(x, function=torch.var_mean):
        return function(x, (0, -1), correction=0)

    fast = through_inductor(partial(model, function=var_mean), fullgraph=True)
    for length in (9, 12):
        check_training(model, randn(5, 3, length).requires_grad_(), compiler=lambda _: fast)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.ones(2, 2, dtype=torch.float64)}, TypeError, "x .*float64"),
        ({"dim": 2}, ValueError, "dim must be from -2 to 1"),
        ({"dim": (0, -2)}, ValueError, "names an axis twice"),
        ({"dim": True}, TypeError, "dim must be an integer"),
        ({"correction": None}, TypeError, "correction must be a number"),
        ({"correction": math.nan}, ValueError, "correction must be finite"),
        ({"keepdim": 1}, TypeError, "keepdim must be True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        var_mean(**{"x": randn(3, 4)} | change)


@pytest.mark.parametrize(
    ("function", "size"), [(torch.std_mean, 1e37), (torch.std_mean, 1e-30), (torch.var_mean, 1e19)]
)
@pytest.mark.parametrize(
    ("shape", "dim", "dtype"), [((9, 48), 1, FP32), ((3, 5000), 1, BF16), ((20, 40), 0, FP32), ((300, 136), 0, FP32)]
)
def test_squares_beyond_the_range_of_float32(function, size, shape, dim, dtype, monkeypatch):
    """Ordinary results stand beside the extreme ones, in the same tile."""
    monkeypatch.setattr(launch_plan, "processors", lambda device: 1)
    x = randn(shape).movedim(dim, -1)
    x[::2] *= size
    x = x.movedim(-1, dim).to(dtype)
    with fusepass.record() as report:
        results = rewritten(lambda x: function(x, dim))(x)
    for result, truth in zip(results, function(x.double(), dim), strict=True):
        torch.testing.assert_close(result.double(), truth, rtol=1e-2 if dtype == BF16 else 1e-3, atol=0)
    assert report.fused
