"""What the conv1d pattern must leave alone, and when it must keep eager's memory order."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.conv1d import randn
from helpers.conv1d_spellings import CHANNELS, INTO, TIME, C, L, args, causal, depthwise
from helpers.support import BF16, check, check_training, forms, rewritten, through_inductor

import fusepass


@pytest.mark.parametrize(
    ("weight", "settings", "reason"),
    [
        ((18, 1, 3), {"groups": 18, "stride": 2}, "it has a stride of 2"),
        ((18, 1, 33), {"groups": 18}, "over 32 taps"),
        ((18, 9, 3), {"groups": 2}, "over 8 channels"),
        ((162, 1, 3), {"groups": 18}, "over 8 channels"),
    ],
)
def test_declined_with_a_reason(weight, settings, reason):
    report = check(lambda x, w: F.conv1d(x, w, **settings), randn(2, 18, 40), randn(*weight))
    assert not report.fused and reason in report.declined[0].reason


def test_float64_is_declined():
    assert "float64 is not supported" in check(causal, *(t.double() for t in args())).declined[0].reason


def test_other_convolutions_are_not_reported():
    def model(x, w, images):
        wide = F.conv1d(x, w.expand(12, 12, 3))
        return wide, F.conv_transpose1d(x, w, groups=12), F.conv2d(images, w[..., None], groups=12)

    report = check(model, randn(2, 12, 9), randn(12, 1, 3), randn(2, 12, 5, 5))
    assert not report.fused and not report.declined


def overwritten(x, w, b):
    padded = F.pad(x.mT, (3, 0))
    x.zero_()
    return depthwise(padded, w)


def padding_filled_later(x, w, b):
    padded = F.pad(x.mT, (3, 0))
    padded[..., 0] = 1
    return depthwise(padded, w)


def also_unactivated(x, w, b):
    y = causal(x, w)
    return y, F.silu(y)


def also_unsliced(x, w, b):
    y = depthwise(x.mT, w, padding=3)
    return y[..., :L].mul_(2), y


NEAR_MISSES = {
    "padded with ones": lambda x, w, b: depthwise(F.pad(x.mT, (3, 0), value=1.0), w),
    "reflected": lambda x, w, b: depthwise(F.pad(x.mT, (3, 0), mode="reflect"), w),
    "channels padded too": lambda x, w, b: depthwise(F.pad(x[..., 1:].mT, (3, 0, 1, 0)), w),
    "cropped, then padded": lambda x, w, b: depthwise(F.pad(x.mT, (-2, -1)), w, padding=2),
    "padded, then sliced": lambda x, w, b: depthwise(F.pad(x.mT, (3, 3))[..., ::2], w),
    "ones joined on": lambda x, w, b: depthwise(torch.cat([x.new_ones(2, C, 3), x.mT], -1), w),
    "channels flipped": lambda x, w, b: depthwise(x.mT, w.flip(0, 2)),
    "flipped, then sliced": lambda x, w, b: depthwise(x.mT, torch.cat([w, w[..., :1]], 2).flip(2)[..., :4]),
    "every other step": lambda x, w, b: causal(x, w)[..., ::2],
    "some channels": lambda x, w, b: F.silu(causal(x, w)[:, 1:]),
    "a bias over time": lambda x, w, b: causal(x, w)[..., :C] + b,
    "a scaled bias": lambda x, w, b: torch.add(causal(x, w), b[:, None], alpha=2),
    "a bias after SiLU": lambda x, w, b: causal(x, w).mT.sigmoid() * 2 + b,
    "a gate on something else": lambda x, w, b: causal(x, w) * x.mT.sigmoid(),
    "broadcast": lambda x, w, b: F.silu(causal(x, w).expand(3, -1, -1, -1)),
    "overwritten": overwritten,
    "padding filled later": padding_filled_later,
    "also unactivated": also_unactivated,
    "also unsliced": also_unsliced,
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_the_convolution_fuses_without_what_only_looks_like_its_part(name):
    assert forms(check(NEAR_MISSES[name], *args())) == [f"4 taps, {TIME}"]


def test_a_second_bias_and_a_detach_stay_outside():
    def model(x, w, b):
        return F.silu(causal(x.detach(), w, b) + b[:, None]) + x.mT

    assert forms(check_training(model, *(t.requires_grad_() for t in args()))) == [f"4 taps, bias, {TIME}"]


def written_through_a_view(y, m):
    y.reshape(2, -1).add_(1)
    return y.mT @ m


def written_through_a_copy(y, m):
    copy = y.mT.contiguous().add_(1)
    return copy @ m, y.mT @ m


USES = {
    "a projection": (lambda y, m: y.mT @ m, CHANNELS),
    "heads, a gate and a norm": (lambda y, m: F.layer_norm((y * y).mT.view(2, L, 2, 3).flatten(2), [C]), CHANNELS),
    "another convolution": (lambda y, m: F.conv1d(y, m.repeat(2, 1)[..., None]), TIME),
    "added to a residual": (lambda y, m: m.new_ones(2, L, C) + y.mT, CHANNELS),
    "added to a vector": (lambda y, m: m[0] + y.mT, TIME),
    "added to an expanded vector": (lambda y, m: m[0].expand(2, L, C) + y.mT, TIME),
    "a contiguous cast": (lambda y, m: (y * y).mT.to(BF16, memory_format=torch.contiguous_format), CHANNELS),
    "another cast": (lambda y, m: (y * y).mT.to(BF16), TIME),
    "returned": (lambda y, m: (y.mT @ m, y), TIME),
    "a product is returned": (lambda y, m: y.mT * 2, TIME),
    "a view that merges": (lambda y, m: (y.mT @ m, (y * 2).view(2, -1).sum(1)), TIME),
    "a tensor like it": (lambda y, m: (y.mT @ m, torch.ones_like(y)), TIME),
    "two copies are returned": (lambda y, m: (y.mT.contiguous(), y.mT.contiguous()), TIME),
    "written through a view": (written_through_a_view, TIME),
    "written through a copy": (written_through_a_copy, TIME),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
def test_the_order_changes_only_where_nothing_can_tell(name):
    use, order = USES[name]
    report = check(lambda x, w, b, m: use(F.silu(causal(x, w)), m), *args(), randn(C, C))
    assert forms(report) == [f"4 taps, SiLU, {order}"]


def test_a_returned_slice_keeps_eagers_strides():
    assert rewritten(causal)(*args()).stride() == causal(*args()).stride()


def test_a_slice_whose_memory_is_read_is_declined():
    report = check(lambda x, w, b: causal(x, w).as_strided([20], [1]) * 2, *args())
    assert not report.fused and "reads its memory" in report.declined[0].reason


def copy_into(x, w, b, out):
    return out.copy_(causal(x, w, b).mT)


def test_a_target_that_is_the_input_is_written_afterwards():
    assert forms(check(lambda x, w, b: copy_into(x, w, b, x), *args())) == [f"4 taps, bias, {CHANNELS}"]


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [rewritten, through_inductor])
def test_a_target_that_shares_memory_only_in_a_later_call(compiler):
    x, w, b = args(length=600)
    fast, expected = compiler(copy_into), causal(x, w, b).mT
    assert forms(check(copy_into, x, w, b, x.clone(), compiler=lambda _: fast)) == [f"4 taps, bias, {INTO}"]
    torch.testing.assert_close(fast(x, w, b, x.view_as(x)), expected)


def into_a_row(x, w, b, out):
    out[1] = causal(x, w, b).mT
    return out


def into_later_steps(x, w, b, out):
    out[:, 2:] = causal(x, w, b).mT
    return out


@pytest.mark.slow
def test_a_target_at_a_symbolic_offset_is_copied_into():
    report = check(into_a_row, *args(), randn(3, 2, L, C), compiler=partial(through_inductor, dynamic=True))
    assert forms(report) == [f"4 taps, bias, {CHANNELS}"] and "offset" in report.fused[0].detail


@pytest.mark.parametrize(("model", "steps", "form"), [(copy_into, L, INTO), (into_later_steps, L + 2, CHANNELS)])
def test_an_output_argument_with_an_offset_of_its_own(model, steps, form):
    tensors, ours, theirs = args(), *randn(4, steps, C).expand(2, -1, -1, -1).clone()
    with fusepass.record() as report:
        through_inductor(model)(*tensors, ours[2:])
    model(*tensors, theirs[2:])
    torch.testing.assert_close(ours, theirs)
    assert forms(report) == [f"4 taps, bias, {form}"]


@pytest.mark.parametrize("copied", [lambda h: F.pad(h, (3, 0)), lambda h: F.pad(h.contiguous(), (2, 1))])
def test_an_in_place_residual_trains_on_the_models_own_copy(copied):
    def model(x, w, b):
        h = x * 2
        h += depthwise(copied(h.mT), w, b).mT
        return h

    assert check_training(model, *(t.requires_grad_() for t in args())).fused


def test_eagers_dropout_mask_needs_eagers_order():
    def model(x, w, m):
        torch.manual_seed(1)
        return F.dropout(F.silu(causal(x, w)), 0.5).mT @ m

    tensors = *args()[:2], randn(C, C)
    with torch._inductor.config.patch(fallback_random=True), fusepass.record() as report:
        torch.testing.assert_close(through_inductor(model)(*tensors), model(*tensors))
    assert forms(report) == [f"4 taps, SiLU, {TIME}"]


def test_a_copy_that_needs_gradients_stays():
    def model(x, w, b):
        return copy_into(x, w, b, x.new_zeros(x.shape))

    assert forms(check_training(model, *(t.requires_grad_() for t in args()))) == [f"4 taps, bias, {CHANNELS}"]


def test_a_copy_that_broadcasts_stays():
    assert forms(check(copy_into, *args(), randn(3, 2, L, C))) == [f"4 taps, bias, {CHANNELS}"]


def test_an_assigned_data_attribute_leaves_no_size_unguarded():
    """At first the length and the taps are equal, and so are one symbol."""

    def model(x, w):
        w.data = w.data.neg()
        return F.conv1d(x, w, groups=3, dilation=2, padding="same")

    fast = rewritten(model, dynamic=True)
    for length in (4, 7):
        report = check(model, randn(2, 3, length), randn(3, 1, 4), compiler=lambda _: fast)
        assert not report.fused and (length == 7 or "`.data` is assigned" in report.declined[0].reason)
