"""`fusepass.ops.conv1d`, and through it the kernels."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.conv1d import compare, operands, randn
from helpers.support import BF16, FP16, FP32, check_training, rewritten

import fusepass
from fusepass.kernels.conv1d import reference
from fusepass.kernels.conv1d.spec import MOST_DILATION
from fusepass.ops import _conv1d, conv1d


@pytest.mark.parametrize("x_last", [False, True], ids=["from time", "from channels"])
@pytest.mark.parametrize("y_last", [False, True], ids=["to time", "to channels"])
@pytest.mark.parametrize(("dtype", "length"), [(FP32, 37), (BF16, 72), (FP16, 20)])
def test_every_pair_of_layouts(x_last, y_last, dtype, length):
    args = operands(2, 6, length, 4, dtype=dtype, channels_last=x_last)
    compare(*args, padding=(3, 0), activation="silu", channels_last=y_last)


@pytest.mark.parametrize("x_last", [False, True], ids=["from time", "from channels"])
@pytest.mark.parametrize("y_last", [False, True], ids=["to time", "to channels"])
def test_only_a_change_of_order_costs_a_dilated_filter_another_pass(x_last, y_last, launches):
    x, weight, bias = operands(2, 66, 70, 2, dtype=BF16, channels_last=x_last)
    settings = {"padding": (3, 0), "dilation": 3, "channels_last": y_last}
    compare(x, weight, bias, train=False, **settings)
    assert ("fusepass_conv1d_reorder" in launches) == (x_last != y_last)
    compare(x[:, :3, :9], weight[:3], bias[:3], **settings)


def test_a_single_step_has_no_order_to_change(launches):
    compare(*operands(2, 4, 5, 3), padding=(0, 0), dilation=2)
    assert "fusepass_conv1d_bwd" in launches and "fusepass_conv1d_reorder" not in launches


@pytest.mark.slow
@pytest.mark.parametrize("x_last", [False, True], ids=["from time", "from channels"])
def test_long_grouped_filters_change_the_order_apart_only_from_time(x_last, launches):
    compare(*operands(1, 8, 20, 17, 8, dtype=BF16, channels_last=x_last), padding=(8, 8), channels_last=not x_last)
    assert ("fusepass_conv1d_reorder" in launches) == (not x_last)


@pytest.mark.parametrize(
    ("taps", "padding", "dilation"),
    [
        (1, (0, 0), 1),
        (2, (0, 5), 1),
        (3, (13, 11), 1),
        (5, (2, 2), 1),
        (9, (0, 0), 2),
        (4, (4, 5), 3),
        (3, (50, 0), 25),
        (31, (15, 15), 1),
        (32, (15, 16), 1),
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.slow
def test_taps_padding_and_dilation(taps, padding, dilation, channels_last):
    args = operands(1, 3, 24, taps, channels_last=channels_last)
    compare(*args, padding=padding, dilation=dilation, channels_last=channels_last)


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 2), (1, 3), (4, 1), (3, 5), (8, 8)])
@pytest.mark.parametrize("channels_last", [False, True])
def test_groups(inputs, outputs, channels_last):
    args = operands(1, 2 * inputs, 20, 3, inputs, outputs, channels_last=channels_last)
    compare(*args, padding=(2, 0), activation="silu", channels_last=channels_last)


@pytest.mark.parametrize(("batch", "channels", "length", "taps"), [(1, 1, 1, 1), (3, 5, 2, 7), (1, 2, 1100, 2)])
def test_extreme_shapes(batch, channels, length, taps):
    compare(*operands(batch, channels, length, taps)[:2], padding=(taps - 1, 0))


VIEWS = {
    "columns of a projection": ((2, 24, 21), lambda x: x[..., 5:13].mT),
    "aligned columns": ((2, 24, 32), lambda x: x[..., 16:24].mT),
    "misaligned": ((2 * 8 * 24 + 1,), lambda x: x[1:].view(2, 8, 24)),
    "time first": ((24, 2, 8), lambda x: x.permute(1, 2, 0)),
    "every other step": ((2, 8, 48), lambda x: x[..., ::2]),
    "one sequence for the batch": ((1, 8, 24), lambda x: x.expand(2, -1, -1)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_views_are_read_in_place(name):
    shape, view = VIEWS[name]
    compare(randn(*shape, dtype=BF16), *operands(2, 8, 24, 4, dtype=BF16)[1:], view=view, padding=(3, 0))


def test_strided_weights_and_a_gradient_of_stride_zero():
    leaves = [t.requires_grad_() for t in (randn(2, 6, 9), randn(3, 2, 6), randn(12))]
    with torch.enable_grad():
        args = leaves[0], leaves[1].permute(2, 1, 0), leaves[2][::2]
        ours, theirs = (torch.autograd.grad(f(*args, padding=(1, 1)).sum(), leaves) for f in (conv1d, reference.conv1d))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("needed", range(3))
@pytest.mark.parametrize("activation", [None, "silu"])
def test_one_gradient_alone(needed, activation):
    args = operands(2, 3, 9, 3)
    args[needed].requires_grad_()
    with torch.enable_grad():
        results = [f(*args, padding=(2, 0), activation=activation).square().sum() for f in (conv1d, reference.conv1d)]
        torch.testing.assert_close(*(torch.autograd.grad(result, args[needed]) for result in results))


@pytest.mark.parametrize("channels_last", [False, True])
def test_nan_and_inf_stay_in_their_windows(channels_last):
    x, weight, bias = operands(2, 4, 20, 3, channels_last=channels_last)
    x[0, 0, 0], x[0, 1, 19], x[1, 2, 8] = torch.nan, torch.inf, -torch.inf
    compare(x, weight, bias, padding=(2, 0), activation="silu", train=False, channels_last=channels_last)
    compare(x, weight, bias, padding=(2, 0), channels_last=channels_last)


@pytest.mark.parametrize("taps", [3, 12])
@pytest.mark.parametrize("spoiled", ["x", "weight", "gradient"])
@pytest.mark.parametrize("own", [False, True], ids=["zeros from F.pad", "its own padding"])
def test_nothing_that_is_not_finite_spreads_further_than_in_eager(own, spoiled, taps):
    """The reference sums only the products that exist, since what eager does with its own padding varies by library."""

    def model(x, weight):
        return F.conv1d(x, weight, padding=1, groups=4) if own else F.conv1d(F.pad(x, (1, 1)), weight, groups=4)

    def reference(x, weight):
        x, left, result = x if own else F.pad(x, (1, 1)), int(own), torch.zeros_like(tensors["gradient"])
        for k in range(taps):
            first, end = max(left - k, 0), min(result.shape[2], x.shape[2] + left - k)
            result[..., first:end] += x[..., first + k - left : end + k - left] * weight[..., k]
        return result

    tensors = {"x": randn(1, 4, 30), "weight": randn(4, 1, taps), "gradient": randn(1, 4, 33 - taps)}
    tensors[spoiled].view(4, -1)[0, 0] = tensors[spoiled].view(4, -1)[1, -1] = torch.inf
    leaves, runs = [tensors[name].requires_grad_() for name in ("x", "weight")], []
    with torch.enable_grad(), fusepass.record() as report:
        for function in (rewritten(model), reference):
            runs.append([result := function(*leaves), *torch.autograd.grad(result, leaves, tensors["gradient"])])
    torch.testing.assert_close(*runs, equal_nan=True, rtol=1e-4, atol=1e-4)
    assert report.fused


@pytest.mark.parametrize(
    ("inputs", "dilation", "channels_last"), [(1, 1, False), (1, 1, True), (3, 2, True)], ids=["time", "last", "groups"]
)
def test_the_stepwise_paths_are_right_for_the_finite_channels(inputs, dilation, channels_last):
    """One infinite tap sends all the channels of its program there."""
    x, weight, bias = operands(2, 6, 19, 3, inputs, channels_last=channels_last)
    settings, runs = {"padding": (4, 1), "dilation": dilation, "activation": "silu"}, []
    seed = torch.randn_like(reference.conv1d(x, weight, bias, **settings))
    for function, tap in ((conv1d, torch.inf), (reference.conv1d, 0.0)):
        weight[0, 0, 0] = tap
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
            dx, dweight, dbias = torch.autograd.grad(y := function(*leaves, **settings), leaves, seed)
        runs.append([y[:, inputs:], dx[:, inputs:], dweight[inputs:], dbias[inputs:]])
    torch.testing.assert_close(*runs, rtol=1e-4, atol=1e-4)


def test_silu_far_from_zero():
    x, weight, bias = operands(1, 4, 16, 2)
    compare(x * 200, weight, bias, padding=(1, 0), activation="silu")


@pytest.mark.parametrize(("batch", "length", "padding"), [(0, 5, "causal"), (2, 0, "causal"), (2, 0, 2)])
def test_empty_input(batch, length, padding):
    x, weight, bias = (t.requires_grad_() for t in operands(batch, 3, length, 3))
    with torch.enable_grad():
        result = conv1d(x, weight, bias, padding=padding)
        result.sum().backward()
    assert torch.equal(result, bias[:, None].expand(batch, 3, 2 if padding == 2 else length))
    assert x.grad.shape == x.shape and not weight.grad.any() and (bias.grad == result[:, 0].numel()).all()


@pytest.mark.parametrize(("padding", "sides"), [("causal", (6, 0)), ("same", (3, 3)), ("valid", (0, 0)), (2, (2, 2))])
def test_named_padding_and_a_plain_depthwise_weight(padding, sides):
    x, weight, _ = operands(1, 3, 10, 4)
    expected = reference.conv1d(x, weight, padding=sides, dilation=2)
    torch.testing.assert_close(conv1d(x, weight[:, 0], padding=padding, dilation=2), expected)


def test_same_puts_the_odd_zero_where_torch_does():
    x, weight, _ = operands(1, 3, 10, 4)
    torch.testing.assert_close(conv1d(x, weight, padding="same"), reference.conv1d(x, weight, padding=(1, 2)))


def test_the_result_follows_the_order_and_dtype_of_x():
    x, weight, bias = operands(2, 4, 6, 2, channels_last=True)
    result = conv1d(x.bfloat16(), weight, bias, padding="causal")
    assert result.dtype == BF16 and result.mT.is_contiguous() and conv1d(x.contiguous(), weight).is_contiguous()


def test_it_compiles_whole_with_dynamic_shapes():
    fast = torch.compile(partial(conv1d, padding="causal"), backend="aot_eager", fullgraph=True, dynamic=True)
    args = [t.requires_grad_() for t in operands(2, 5, 9, 3)]
    check_training(partial(reference.conv1d, padding=(2, 0)), *args, compiler=lambda _: fast)


def test_the_same_shapes_with_and_without_a_bias():
    for count in (2, 3, 2):
        compare(*operands(1, 2, 5, 2)[:count], padding=(1, 0))


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_largest_dilation(channels_last):
    """Only the last tap meets x."""
    x, weight, _ = operands(1, 2, 5, 32, channels_last=channels_last)
    result = conv1d(x, weight, padding="causal", dilation=MOST_DILATION)
    assert torch.equal(result, x * weight[:, :, -1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a tensor"),
        ({"x": torch.zeros(1, 4, 5).double()}, TypeError, "x must be float32"),
        ({"x": torch.zeros(4, 5)}, ValueError, r"x must be \[batch, channels, length\]"),
        ({"x": torch.zeros(1, 4, 1)}, ValueError, "x has 1 steps with its padding, and the filter spans 3"),
        ({"weight": torch.zeros(4, 3, device="meta")}, ValueError, "weight is on meta"),
        ({"weight": torch.zeros(4)}, ValueError, "weight must be"),
        ({"weight": torch.zeros(4, 33)}, ValueError, "weight has 33 taps"),
        ({"weight": torch.zeros(4, 3, 3)}, ValueError, "does not split x's 4 channels"),
        ({"weight": torch.zeros(6, 3)}, ValueError, "does not split x's 4 channels"),
        ({"weight": torch.zeros(36, 1, 3)}, ValueError, "groups of over 8 channels"),
        ({"bias": torch.zeros(4, 1)}, ValueError, r"bias must have shape \[4\]"),
        ({"padding": -1}, ValueError, "padding must be"),
        ({"padding": (1, 2, 3)}, ValueError, "padding must be"),
        ({"padding": "left"}, ValueError, "padding must be"),
        ({"dilation": 0}, ValueError, "dilation must be"),
        ({"activation": "relu"}, ValueError, "activation must be"),
        ({"channels_last": "yes"}, TypeError, "channels_last must be"),
    ],
)
def test_bad_arguments(change, error, message):
    with mock.patch.object(_conv1d, "call") as launch, pytest.raises(error, match=message):
        conv1d(**{"x": torch.zeros(1, 4, 5), "weight": torch.zeros(4, 3), **change})
    launch.assert_not_called()
