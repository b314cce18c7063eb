"""Products before and after a convolution join it where that saves a pass, and are right wherever they stay."""

import pytest
import torch
import torch.nn.functional as F
from helpers.conv1d import randn
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_training, rewritten, through_inductor

import fusepass

C, BOTH = 6, "before and after"


def conv(x, w, bias=None):
    return F.conv1d(x, w, bias, padding=w.shape[2] - 1, groups=len(w))[..., : x.shape[2]]


def parts(packed):
    return packed.mT.chunk(3, 1)


def lfm2(b, c, x, w):
    return (c * conv(b * x, w)).mT.contiguous()


def gating(model, *, dtype=FP32, shape=(2, 37, 3 * C), taps=3, checker=check, **settings):
    packed, w = randn(*shape, dtype=dtype), randn(shape[2] // 3, 1, taps, dtype=dtype)
    trained = packed.requires_grad_(checker is check_training)
    (site,) = checker(lambda packed, w: model(*parts(packed), w), trained, w, **settings).fused
    return site.detail.partition("(gated ")[2].partition(")")[0]


def kept_product(b, c, x, w):
    product = b * x
    return c * conv(product, w), product[..., -2:].clone()


def overwritten_factor(b, c, x, w):
    product = b * x
    b.zero_()
    return c * conv(product, w)


def overwritten_gate(b, c, x, w):
    y = conv(b * x, w)
    c.neg_()
    return c * y


CASES = {
    "lfm2": (lfm2, BOTH),
    "time last": (lambda b, c, x, w: c * conv(x * b, w), BOTH),
    "transposed first": (lambda b, c, x, w: c.mT * conv((b.mT * x.mT).mT, w).mT, BOTH),
    "bias and SiLU": (lambda b, c, x, w: c * F.silu(conv(b * x, w, w[:, 0, 0])), BOTH),
    "a pad": (lambda b, c, x, w: c * F.conv1d(F.pad(b * x, (2, 0)), w, groups=C), BOTH),
    "a crop and a dilation": (
        lambda b, c, x, w: c[..., 3:-4] * F.conv1d(F.pad(b * x, (-2, 0)), w, dilation=2, groups=C)[..., 1:],
        BOTH,
    ),
    "a square": (lambda b, c, x, w: x * conv(x * x, w), BOTH),
    "before": (lambda b, c, x, w: conv(b * x, w), "before"),
    "after": (lambda b, c, x, w: c * conv(x, w), "after"),
    "a copy of x": (lambda b, c, x, w: c * conv(x.sin().contiguous(), w), "after"),
    "a time-contiguous x": (lambda b, c, x, w: c * conv(x.contiguous().sin(), w), ""),
    "SiLU last": (lambda b, c, x, w: F.silu(c * conv(b * x, w)), BOTH),
    "computed gates": (lambda b, c, x, w: c.tanh() * conv(b.sigmoid() * x, w), ""),
    "broadcast gates": (lambda b, c, x, w: c[:1] * conv(b[:, :1] * x, w), ""),
    "a product with another reader": (kept_product, "after"),
    "a rounded product": (lambda b, c, x, w: conv((b * x).int().float(), w), ""),
    "an overwritten factor": (overwritten_factor, ""),
    "an overwritten gate": (overwritten_gate, "before"),
    "in place": (lambda b, c, x, w: c.mul_(conv(b.mul_(x), w)), ""),
}


@pytest.mark.parametrize(("model", "gates"), CASES.values(), ids=CASES)
def test_spellings(model, gates):
    assert gating(model) == gates


@pytest.mark.parametrize(("dtype", "taps"), [(BF16, 3), (FP16, 8)])
def test_half_precision_through_inductor(dtype, taps):
    shape = (2, 37, 3 * C) if DEVICE == "cpu" else (3, 1001, 3 * 330)
    assert gating(lfm2, dtype=dtype, taps=taps, shape=shape, compiler=through_inductor) == BOTH


@pytest.mark.slow
def test_a_projection_at_changing_lengths_under_autocast():
    def model(x, projection, w):
        return lfm2(*parts(F.linear(x, projection)), w)

    fast = through_inductor(model, dynamic=True)
    settings = {"compiler": lambda _: fast, "mode": lambda: torch.autocast(DEVICE, BF16)}
    reports = [check(model, randn(2, n, 5), randn(3 * C, 5), randn(C, 1, 3), **settings) for n in (9, 20)]
    assert [[BOTH in site.detail for site in report.fused] for report in reports] == [[True], []]


def test_nan_in_a_gate_falls_where_eagers_does():
    packed = randn(1, 9, 3 * C)
    packed[0, 0, 0] = packed[0, 8, C + 1] = torch.nan
    assert BOTH in str(check(lambda packed, w: lfm2(*parts(packed), w), packed, randn(C, 1, 3)))


@pytest.mark.parametrize("activation", [F.silu, torch.positive])
@pytest.mark.parametrize("tap", [torch.inf, -torch.inf])
def test_an_infinite_tap_meets_no_padding_behind_an_activation_or_a_gate(activation, tap):
    """The first step reads only the last tap. Eager's libraries differ on that, so the step is written out."""
    packed, w = randn(1, 9, 3 * C).abs(), randn(C, 1, 3)
    w[2, 0, 0], (b, c, x) = tap, parts(packed)
    with fusepass.record() as report:
        result = rewritten(lambda b, c, x, w: c * activation(conv(b * x, w)))(b, c, x, w)
    torch.testing.assert_close(result[..., 0], (c * activation(b * x * w[:, :, 2]))[..., 0])
    assert report.fused and not result[:, 2, 2:].isfinite().any()


def test_training_long_filters_and_single_steps_leave_the_gates_to_inductor():
    assert not gating(lfm2, checker=check_training) and not gating(lfm2, taps=9) and not gating(lfm2, shape=(2, 1, 18))
