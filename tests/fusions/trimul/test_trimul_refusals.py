"""Near misses and illegal sites. What still matches fuses, the rest has a reason, and the result is eager's."""

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, C, H, finish, outgoing, pair, plain, sides, with_ending, with_product, with_sides
from helpers.support import BF16, DEVICE, FLOOR, FP16, check, forms, rewritten
from torch import einsum

import fusepass

pytestmark = pytest.mark.usefixtures("large_tiles")

FRONT, BACK = "outgoing, up to the product", "from the product on, gate last"


def input_overwritten(m, x, mask):
    z = m.norm(x)
    x[0].zero_()
    return finish(m, z, outgoing(*sides(m, z, mask)))


def mask_overwritten(m, z, mask):
    a, b = sides(m, z, mask)
    mask.fill_(1)
    return a, b


def side_overwritten(m, z, mask):
    a, b = sides(m, z, mask)
    a[:, 0] = 1
    return a, b


def side_returned(m, x, mask):
    z = m.norm(x)
    a, b = sides(m, z, mask)
    return finish(m, z, outgoing(a, b)), a


def another_norm(m, z, mask):
    return sides(m, z, mask)[0], sides(m, F.layer_norm(z, (C,)), mask)[1]


def gate_from_elsewhere(m, z, mask):
    return m.left(z) * m.left_gate(z.transpose(1, 2)).sigmoid(), sides(m, z)[1]


def doubled_addmm(m, z, mask):
    value = torch.addmm(m.left.bias, z.flatten(0, 2), m.left.weight.T, alpha=2).view(*z.shape[:3], H)
    return value * m.left_gate(z).sigmoid(), sides(m, z)[1]


def through_cond(m, z, mask):
    a, b = sides(m, z, mask)
    torch.cond(mask.sum() > 0, lambda v: v + 1, lambda v: v - 1, (mask,))
    return a, b


def with_norm(norm):
    return lambda m, x, mask: finish(m, z := norm(x), outgoing(*sides(m, z, mask)))


ONLY_THE_BACK = {
    "mixed directions": (with_product(lambda a, b: einsum("bikd,bkjd->bijd", a, b)), "neither"),
    "no input norm": (with_norm(lambda x: x), "does not read the result of a LayerNorm"),
    "RMS norm": (with_norm(lambda x: F.rms_norm(x, (C,), eps=1e-5)), "does not read the result of a LayerNorm"),
    "norm over two axes": (with_norm(lambda x: F.layer_norm(x, x.shape[-2:])), "not over the channels"),
    "two norms": (with_sides(another_norm), "the same LayerNorm"),
    "gate from another position": (with_sides(gate_from_elsewhere), "neither"),
    "no gates": (with_sides(lambda m, z, mask: (m.left(z), m.right(z))), "times the sigmoid"),
    "mask for each channel": (
        with_sides(lambda m, z, mask: [s * m.left.bias for s in sides(m, z)]),
        "times the sigmoid",
    ),
    "mask added": (with_sides(lambda m, z, mask: [s + mask[..., None] for s in sides(m, z)]), "times the sigmoid"),
    "filled with ones": (
        with_sides(lambda m, z, mask: [s.masked_fill(mask[..., None] == 0, 1) for s in sides(m, z)]),
        "times the sigmoid",
    ),
    "floored": (with_product(lambda a, b: outgoing(a, b.div(1e30, rounding_mode="floor"))), "times the sigmoid"),
    "alpha": (with_sides(doubled_addmm), "not a linear layer"),
    "detach": (with_product(lambda a, b: outgoing(a, b.detach())), "times the sigmoid"),
    "part of k": (with_product(lambda a, b: outgoing(a[:, :, 1:], b[:, :, 1:])), "LayerNorm"),
    "input overwritten": (input_overwritten, "overwritten at"),
    "mask overwritten": (with_sides(mask_overwritten), "overwritten at"),
    "side overwritten": (with_sides(side_overwritten), "times the sigmoid"),
    "side returned": (side_returned, "is returned"),
    "opaque node": (with_sides(through_cond), "effects are unknown"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ONLY_THE_BACK)
def test_only_the_back_fuses(name):
    body, reason = ONLY_THE_BACK[name]
    report = check(Block(body), *pair())
    assert forms(report) == [BACK]
    assert reason in report.fused[0].detail


ONLY_THE_FRONT = {
    "no output norm": lambda m, x, z, t: m.out(t),
    "product returned": lambda m, x, z, t: t,
    "norm over tokens too": lambda m, x, z, t: m.out(F.layer_norm(t, t.shape[-2:])),
    "activation": lambda m, x, z, t: m.out(m.out_norm(t).relu()),
    "tanh gate first": lambda m, x, z, t: m.out(m.out_norm(t) * m.first_gate(z).tanh()),
    "product cropped": lambda m, x, z, t: m.out(m.out_norm(t[:, 1:, 1:])),
}


@pytest.mark.parametrize("name", ONLY_THE_FRONT)
def test_only_the_front_fuses(name):
    report = check(Block(with_ending(ONLY_THE_FRONT[name])), *pair())
    assert forms(report) == [FRONT]
    assert "does not go through a LayerNorm" in report.fused[0].detail


BOTH_HALVES = {
    "product also returned": (lambda m, x, z, t: (finish(m, z, t), t), "gate last"),
    "first gate from x": (
        lambda m, x, z, t: m.out(m.out_norm(t) * m.first_gate(x).sigmoid()) + x,
        "gate first, residual",
    ),
    "narrower output": (lambda m, x, z, t: F.linear(m.out_norm(t), m.out.weight[:20]), "no gate"),
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOOR)
@pytest.mark.parametrize("name", BOTH_HALVES)
def test_the_halves_fuse_apart(name, dtype):
    end, form = BOTH_HALVES[name]
    report = check(Block(with_ending(end), dtype=dtype), *pair(7, dtype=dtype))
    assert forms(report) == [FRONT, f"from the product on, {form}"]


def test_an_alias_of_the_result_keeps_its_writes():
    def end(m, x, z, t):
        result = m.out(m.out_norm(t))
        first = result[0]
        result.mul_(m.gate(z).sigmoid())
        first.neg_()
        return result

    assert forms(check(Block(with_ending(end)), *pair())) == ["outgoing, no gate"]


def test_a_write_through_another_input_is_seen():
    def body(m, x, mask, alias):
        z = m.norm(x)
        alias.zero_()
        return finish(m, z, outgoing(*sides(m, z, mask)))

    x, mask = pair()
    block, copy = Block(body), x.clone()
    with fusepass.record() as report:
        result = rewritten(block)(x, mask, x[0])
    torch.testing.assert_close(result, block(copy, mask, copy[0]), rtol=1e-4, atol=1e-4)
    assert forms(report) == [BACK]


@torch.library.custom_op("fusepass_tests::negate_", mutates_args=["x"])
def negate_(x: torch.Tensor) -> None:
    x.neg_()


def test_a_residual_from_inside_the_match_hides_nothing():
    def overwritten(m, x, mask):
        z = m.norm(x)
        negate_(x)
        return z + finish(m, z, outgoing(*sides(m, z, mask)))

    assert forms(check(Block(overwritten), *pair())) == [f"{BACK}, residual"]
    truncated = with_ending(lambda m, x, z, t: (u := finish(m, z, (t * 4).long().to(t.dtype))) + u.transpose(1, 2))
    assert forms(check(Block(truncated), *pair())) == [FRONT, BACK]


def test_weights_keep_a_rounding_that_the_model_asks_for():
    def end(m, x, z, t):
        return F.linear(m.out_norm(t), m.out.weight.to(BF16).to(t.dtype))

    block, args = Block(with_ending(end)), pair()
    with fusepass.record() as report:
        torch.testing.assert_close(rewritten(block)(*args), block(*args), rtol=1e-4, atol=1e-4)
    assert forms(report) == ["outgoing, no gate"]


def coarse_product(m, x, mask):
    a, b = sides(m, m.norm(x), mask)
    return outgoing(a.to(FP16), b.to(FP16))


NOTHING = {
    "float64": (lambda: (Block(plain, dtype=torch.float64), *pair(dtype=torch.float64)), "float64 is not supported"),
    "coarser product": (lambda: (Block(coarse_product), *pair()), "mixed dtypes"),
    "too wide": (lambda: (Block(plain, dim=1040), *pair(3, 1040)), "wider than 1024"),
}


@pytest.mark.parametrize("name", NOTHING)
def test_nothing_fuses(name):
    build, reason = NOTHING[name]
    report = check(*build())
    assert not report.fused
    assert reason in report.declined[0].reason


@pytest.mark.parametrize("shape", [(0, 5, 5), (2, 0, 0), (2, 1, 1)])
def test_degenerate_sizes_are_left_to_inductor(shape):
    x, mask = torch.randn(*shape, C, device=DEVICE), torch.ones(shape, device=DEVICE)
    assert not check(Block(plain), x, mask).fused


def test_attention_on_square_scores_is_no_trimul():
    def attend(q):
        return F.layer_norm((q @ q.mT).softmax(-1) @ q, (8,)).sigmoid()

    report = check(attend, torch.randn(8, 8, 8, 8, device=DEVICE))
    assert [site.pattern for site in report.fused + report.declined] == ["attention"]


def test_a_change_of_grad_mode_is_not_fused_across():
    def body(m, x, mask):
        with torch.enable_grad():
            z = m.norm(x)
        return finish(m, z, outgoing(*sides(m, z, mask)))

    report = check(Block(body), *pair())
    assert forms(report) == [BACK] and "grad mode changes" in report.fused[0].detail


def test_vmap_stays_right():
    block = Block(lambda m, x, mask: torch.vmap(lambda x, mask: plain(m, x, mask))(x, mask))
    assert not check(block, *pair()).fused


def test_forward_mode_keeps_its_tangent():
    def body(m, x, mask):
        with torch.autograd.forward_ad.dual_level():
            result = plain(m, x, mask) + torch.autograd.forward_ad.make_dual(x, x.flip(0))
            return torch.autograd.forward_ad.unpack_dual(result).tangent

    block, args = Block(body), pair()
    with fusepass.record() as report:
        torch.testing.assert_close(rewritten(block)(*args), block(*args))
    assert not report.fused


@pytest.mark.slow
def test_tensor_subclasses_decline():
    from torch.testing._internal.two_tensor import TwoTensor

    block, (x, mask) = Block(plain), pair()
    with fusepass.record() as report:
        result = rewritten(block)(TwoTensor(x, -x), mask)
    torch.testing.assert_close(result.b, block(-x, mask))
    assert not report.fused
