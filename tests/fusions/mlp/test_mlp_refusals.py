"""Near misses have a reason, other things have no row, and the result is eager's."""

import pytest
import torch
import torch.nn.functional as F
from helpers.mlp_spellings import C, Layers, swiglu, tokens, transition, update, with_hidden
from helpers.support import check, check_training, forms, rewritten

import fusepass


def hidden_returned(m, x, mask):
    hidden = swiglu(m, m.norm(x))
    return m.down(hidden), hidden


def weight_overwritten(m, x, mask):
    weight = m.up.weight.neg()
    hidden = F.linear(x, weight).relu()
    weight.zero_()
    return m.down(hidden)


def input_overwritten(m, x, mask):
    z = m.norm(x)
    x.neg_()
    return m.down(swiglu(m, z))


def overwritten_between_the_projections(m, z):
    gate = F.silu(m.up(z))
    return gate * m.value(z.neg_())


def half_down(m, x, mask):
    return F.linear(swiglu(m, x).bfloat16(), m.down.weight.bfloat16())


DECLINED = {
    "mish": (with_hidden(lambda m, z: F.mish(m.up(z))), "the activation is `mish`"),
    "hidden returned": (hidden_returned, "an intermediate result is returned"),
    "weight overwritten": (weight_overwritten, "an operand is overwritten"),
    "two dtypes": (half_down, "the linear layers differ in precision"),
    "rounded hidden": (with_hidden(lambda m, z: swiglu(m, z).half().to(z.dtype)), "mixed dtypes"),
}
NO_MLP = {
    "no activation": lambda m, z: m.up(z) * m.value(z),
    "a gate on something else": lambda m, z: m.up(z).sigmoid() * m.value(z).cumsum(1),
    "two inputs": lambda m, z: F.silu(m.up(z)) * m.value(z.sin()),
    "other tokens": lambda m, z: F.silu(m.up(z)) * m.value(z.transpose(1, 2)),
    "other channels": lambda m, z: (
        F.silu(m.up((both := z.repeat(1, 1, 1, 2))[..., :C])) * m.value(both[..., 1 : C + 1])
    ),
    "one input rounded": lambda m, z: F.silu(m.up(z.half().to(z.dtype))) * m.value(z),
    "overwritten between": overwritten_between_the_projections,
    "transposed hidden": lambda m, z: m.up(z).relu().unflatten(-1, (2, -1)).transpose(0, 3).flatten(-2),
    "scaled": lambda m, z: m.up(z).relu() * 2,
    "clamped on both sides": lambda m, z: m.up(z).clamp(0, 1),
    "nearly a gelu": lambda m, z: (u := m.up(z)) * 0.5 * (1 + torch.erf(u / 1.414)),
    "quick gelu": lambda m, z: (u := m.up(z)) * (1.702 * u).sigmoid(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DECLINED)
def test_declined(name):
    body, reason = DECLINED[name]
    report = check(Layers(body), *tokens())
    (site,) = report.declined
    assert not report.fused and site.pattern == "mlp" and reason in site.reason


@pytest.mark.slow
@pytest.mark.parametrize("name", NO_MLP)
def test_what_is_no_mlp_has_no_row(name):
    report = check(Layers(with_hidden(NO_MLP[name])), *tokens())
    assert not report.fused and not report.declined


@pytest.mark.slow
@pytest.mark.parametrize("clamp", [lambda u: u.clamp(min=0), lambda u: u.clamp_min_(0)], ids=["clamp", "clamp_min_"])
def test_a_clamp_passes_a_gradient_at_zero(clamp):
    model = Layers(with_hidden(lambda m, z: clamp(m.up(z))), bias=False)
    model.up.weight.zero_()
    report = check_training(model, *tokens(grad=True))
    assert not report.fused and "write `relu`" in report.declined[0].reason


@pytest.mark.slow
def test_a_dropout_between_the_projections():
    with fusepass.record() as report:
        rewritten(Layers(with_hidden(lambda m, z: F.dropout(swiglu(m, z), 0.1))))(*tokens())
    assert not report.fused and "set its rate to 0" in report.declined[0].reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "reason"),
    [(input_overwritten, "overwritten"), (lambda m, x, mask: (z := m.norm(x), m.down(swiglu(m, z))), "returned")],
    ids=["input overwritten", "norm returned"],
)
def test_a_norm_that_must_stay_is_left_out(body, reason):
    report = check(Layers(body), *tokens())
    assert forms(report) == ["SwiGLU"] and reason in report.fused[0].detail


@pytest.mark.slow
def test_a_wide_float32_mlp_beside_a_narrow_layer_has_no_row():
    report = check(Layers(lambda m, x, mask: m.up(update(m, x)), dim=257), *tokens(dim=257))
    assert not report.fused and not report.declined


@pytest.mark.slow
def test_a_width_at_which_cublas_is_ahead_needs_force():
    model, args = Layers(transition, dim=128), tokens(dim=128, grad=True)
    with torch.enable_grad(), fusepass.record() as report:
        rewritten(model, force=False)(*args)
    assert not report.fused and "in training at float32 accuracy it gains nothing above 64" in report.declined[0].reason
    assert check(model, *args).fused


@pytest.mark.slow
def test_float32_above_128_channels_is_declined_even_under_force():
    report = check(Layers(transition, dim=129), *tokens(dim=129))
    assert not report.fused and "in float32 mlp takes up to 128 channels" in report.declined[0].reason
