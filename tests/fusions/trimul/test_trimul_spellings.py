"""Ways to write the update. Each must fuse whole, in the right form, and agree with eager."""

from functools import partial

import einops
import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, C, H, finish, outgoing, pair, plain, sides, with_ending, with_product, with_sides
from helpers.support import BF16, DEVICE, FP16, check, forms, rewritten
from torch import einsum
from torch.utils.checkpoint import checkpoint

import fusepass

pytestmark = pytest.mark.usefixtures("large_tiles")

OUT, IN = "outgoing, gate last", "incoming, gate last"


def by_bmm(a, b):
    batch, n, _, hidden = a.shape
    a, b = (side.permute(0, 3, 1, 2).reshape(batch * hidden, n, n) for side in (a, b))
    return torch.bmm(a, b.transpose(1, 2)).view(batch, hidden, n, n).permute(0, 2, 3, 1)


def by_einops(a, b):
    a, b = einops.rearrange(a, "b k i d -> (d b) i k"), einops.rearrange(b, "b k j d -> (d b) k j")
    return einops.rearrange(a @ b, "(d b) i j -> b i j d", d=H)


def by_heads(a, b):
    a, b = a.unflatten(-1, (4, H // 4)), b.unflatten(-1, (4, H // 4))
    return einsum("bikhd,bjkhd->bijhd", a, b).flatten(-2)


def in_fp32(a, b):
    with torch.autocast(DEVICE, enabled=False):
        return outgoing(a.float(), b.float()).to(a.dtype)


def with_dead_statistics(a, b):
    a.std(), b.std()
    return outgoing(a, b)


PRODUCTS = {
    "einsum": (outgoing, OUT),
    "incoming einsum": (lambda a, b: einsum("bkid,bkjd->bijd", a, b), IN),
    "operands exchanged": (lambda a, b: einsum("bjkd,bikd->bijd", b, a), OUT),
    "transposed result": (lambda a, b: einsum("bikd,bjkd->bjid", a, b), OUT),
    "transposed incoming result": (lambda a, b: einsum("bkid,bkjd->bjid", a, b), IN),
    "matmul": (lambda a, b: (a.permute(0, 3, 1, 2) @ b.permute(0, 3, 2, 1)).permute(0, 2, 3, 1), OUT),
    "movedim": (lambda a, b: torch.matmul(a.movedim(-1, 0).mT, b.movedim(-1, 0)).movedim(0, -1).contiguous(), IN),
    "bmm": (by_bmm, OUT),
    "einops": (by_einops, IN),
    "heads": (by_heads, OUT),
    "divided by N": (lambda a, b: outgoing(a, b / float(a.shape[1])), OUT),
    "scaled product": (lambda a, b: outgoing(a, b) * 0.01, OUT),
    "dead statistics": (with_dead_statistics, OUT),
}


def in_place(m, z, mask):
    both = m.gates(z)
    both.sigmoid_()
    both *= m.values(z)
    both.mul_(mask[..., None])
    return both[..., :H], both[..., H:]


def interleaved(m, z, mask):
    both = m.values(z) * mask[..., None] * m.gates(z).sigmoid()
    return both[..., ::2], both[..., 1::2]


def matmul_layer(layer, z):
    return z @ layer.weight.T + layer.bias


def einsum_layer(layer, z):
    return layer.bias + einsum("hc,...c->...h", layer.weight, z)


def flat_layer(layer, z):
    return torch.addmm(layer.bias, z.reshape(-1, C), layer.weight.t()).view(*z.shape[:-1], -1)


def spelled_layers(apply, m, z, mask):
    return apply(m.left, z) * apply(m.left_gate, z).sigmoid(), torch.sigmoid(apply(m.right_gate, z)) * apply(m.right, z)


def joined_weights(m, z, mask):
    weight, bias = torch.cat([m.values.weight, m.gates.weight]), torch.cat([m.values.bias, m.gates.bias])
    return F.glu(F.linear(z, weight, bias)).chunk(2, -1)


SIDES = {
    "no mask": lambda m, z, mask: sides(m, z),
    "boolean mask": lambda m, z, mask: sides(m, z, mask > 0),
    "integer mask": lambda m, z, mask: sides(m, z, mask.long()),
    "fractional mask": lambda m, z, mask: sides(m, z, mask * 0.37 - 0.1),
    "mask shared by the batch": lambda m, z, mask: sides(m, z, mask[0]),
    "expanded mask": lambda m, z, mask: [side * mask[..., None].expand_as(side) for side in sides(m, z)],
    "row and column masks": lambda m, z, mask: [
        s * mask[:, 0, :, None, None] * mask[:, 1, None, :, None] for s in sides(m, z)
    ],
    "truncated mask on one side": lambda m, z, mask: (sides(m, z, f := mask * 1.5)[0], sides(m, z, f.long())[1]),
    "mask on one side": lambda m, z, mask: (sides(m, z, mask)[0], sides(m, z)[1]),
    "transposed mask on one side": lambda m, z, mask: (sides(m, z, mask)[0], sides(m, z, mask.mT)[1]),
    "masked_fill": lambda m, z, mask: [side.masked_fill(mask[..., None] == 0, 0) for side in sides(m, z)],
    "where": lambda m, z, mask: [torch.where(mask[..., None] > 0, s, torch.zeros_like(s)) for s in sides(m, z)],
    "where and a factor": lambda m, z, mask: [torch.where(mask[..., None] > 0, 0.0, -3 * s) for s in sides(m, z)],
    "chunk": lambda m, z, mask: (m.values(z) * m.gates(z).sigmoid() * mask[..., None]).chunk(2, -1),
    "unbind": lambda m, z, mask: (m.values(z) * m.gates(z).sigmoid()).unflatten(-1, (2, H)).unbind(-2),
    "negative slices": lambda m, z, mask: ((both := m.values(z) * m.gates(z).sigmoid())[..., -H:], both[..., :-H]),
    "in place": in_place,
    "interleaved": interleaved,
    "glu of joined weights": joined_weights,
    "matmul layers": partial(spelled_layers, matmul_layer),
    "einsum layers": partial(spelled_layers, einsum_layer),
    "flattened layers": partial(spelled_layers, flat_layer),
    "a with itself": lambda m, z, mask: [sides(m, z, mask)[0]] * 2,
}


def gate_in_place(m, x, z, t):
    result = m.out(m.out_norm(t))
    result.mul_(m.gate(z).sigmoid_())
    result.add_(x)
    return result


ENDINGS = {
    "gate first": (lambda m, x, z, t: m.out(m.out_norm(t) * m.first_gate(z).sigmoid()), "gate first"),
    "no gate": (lambda m, x, z, t: m.out(m.out_norm(t)), "no gate"),
    "another gate": (lambda m, x, z, t: m.out(m.out_norm(t)) * m.gate(z).tanh(), "no gate"),
    "gate from x": (lambda m, x, z, t: m.out(m.out_norm(t)) * m.gate(x).sigmoid(), "no gate"),
    "residual": (lambda m, x, z, t: x + finish(m, z, t), "gate last, residual"),
    "eval dropout": (lambda m, x, z, t: F.dropout(finish(m, z, t), 0.25, False) + x, "gate last, residual"),
    "boolean keep": (lambda m, x, z, t: (x[0, ..., :1] > 0) * finish(m, z, t), "gate last, scaled"),
    "keep for each channel": (
        lambda m, x, z, t: x + finish(m, z, t) * x[0, 0, 0].long(),
        "gate last, scaled, residual",
    ),
    "squared": (lambda m, x, z, t: (update := finish(m, z, t)) * update, "gate last"),
    "normalised residual": (lambda m, x, z, t: z + finish(m, z, t), "gate last, residual"),
    "broadcast residual": (lambda m, x, z, t: finish(m, z, t) + x[:1, :, :1], "gate last, residual"),
    "transposed residual": (lambda m, x, z, t: x.transpose(1, 2) + finish(m, z, t), "gate last, residual"),
    "scaled residual": (lambda m, x, z, t: torch.add(x, finish(m, z, t), alpha=0.5), "gate last"),
    "wider residual": (lambda m, x, z, t: torch.stack([x, -x]) + finish(m, z, t), "gate last"),
    "residual into the input": (lambda m, x, z, t: x.add_(finish(m, z, t)), "gate last, residual"),
    "masked residual into the input": (
        lambda m, x, z, t: x.transpose(1, 2).add_(finish(m, z, t) / 0.75 * (x[:, :1] > 0)),
        "gate last, scaled, residual",
    ),
    "two masks": (
        lambda m, x, z, t: x + finish(m, z, t) * x[:, :1, :, :1] * x[:, :, :1, :1],
        "gate last, scaled, residual",
    ),
    "halved": (lambda m, x, z, t: x + finish(m, z, t) / 2, "gate last, scaled, residual"),
    "in place": (gate_in_place, "gate last, residual"),
    "z returned": (lambda m, x, z, t: (finish(m, z, t), z), "gate last"),
    "update returned": (lambda m, x, z, t: (update := finish(m, z, t), x + update), "gate last"),
    "symmetrised": (lambda m, x, z, t: (update := finish(m, z, t)) + update.transpose(1, 2), "gate last"),
    "doubled": (lambda m, x, z, t: (update := finish(m, z, t)) + update, "gate last"),
    "viewed afterwards": (lambda m, x, z, t: finish(m, z, t).view(t.shape[0], -1), "gate last"),
    "affine-free norm": (lambda m, x, z, t: m.out(F.layer_norm(t, (H,))) * m.gate(z).sigmoid(), "gate last"),
}


def one_projection(m, x, mask):
    a, b, a_gate, b_gate, gate = m.packed(m.norm(x)).split([H, H, H, H, C], -1)
    return m.out(m.out_norm(outgoing(a * a_gate.sigmoid(), b * b_gate.sigmoid()))) * gate.sigmoid()


def norms_in_fp32(m, x, mask):
    def norm(layer, value):
        return F.layer_norm(value.float(), value.shape[-1:], layer.weight.float(), layer.bias.float(), layer.eps).to(
            x.dtype
        )

    z = norm(m.norm, x)
    return m.out(norm(m.out_norm, outgoing(*sides(m, z, mask)))) * m.gate(z).sigmoid()


def flat_tokens(m, x, mask):
    z = m.norm(x.flatten(0, 2))
    a, b = (side.view(*x.shape[:3], H) for side in sides(m, z, mask.flatten()))
    return finish(m, z, outgoing(a, b).flatten(0, 2))


def expanded_parameters(m, x, mask):
    z = F.layer_norm(x, (C,), m.norm.weight[:1].expand(C), m.norm.bias)
    a, b = sides(m, z, mask)
    torch._assert_async((mask >= 0).all())
    t = F.layer_norm(outgoing(a, b), (H,), m.out_norm.weight, m.out_norm.bias[0].expand(H))
    return (
        F.linear(t, m.out.weight, m.out.bias[:1].expand(C)) * F.linear(z, m.gate.weight[:, :1].expand(C, C)).sigmoid()
    )


def copied_first(m, x, mask):
    copy = x.clone()
    x.zero_()
    return plain(m, copy, mask)


BODIES = {
    "one projection": one_projection,
    "flat tokens": flat_tokens,
    "transposed input": lambda m, x, mask: plain(m, x.transpose(1, 2), mask).transpose(1, 2),
    "cropped input": lambda m, x, mask: plain(m, x[:, 1:, :-1], mask[:, 1:, :-1]),
    "repeated batch": lambda m, x, mask: plain(m, x.repeat_interleave(2, 0), mask.repeat_interleave(2, 0)),
    "expanded batch": lambda m, x, mask: plain(m, x[:1].expand_as(x), mask),
    "expanded parameters": expanded_parameters,
    "input overwritten after a copy": copied_first,
    "checkpointed": lambda m, x, mask: checkpoint(plain, m, x, mask, use_reentrant=False),
}


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.slow
def test_product(name):
    contract, form = PRODUCTS[name]
    assert forms(check(Block(with_product(contract)), *pair())) == [form]


@pytest.mark.slow
@pytest.mark.parametrize("name", SIDES)
def test_sides(name):
    assert forms(check(Block(with_sides(SIDES[name])), *pair())) == [OUT]


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_ending(name):
    end, form = ENDINGS[name]
    assert forms(check(Block(with_ending(end)), *pair())) == [f"outgoing, {form}"]


@pytest.mark.parametrize("name", BODIES)
def test_body(name):
    assert forms(check(Block(BODIES[name]), *pair())) == [OUT]


@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 2)])
def test_leading_dimensions(leading):
    assert forms(check(Block(plain, bias=False), *pair(leading=leading))) == [OUT]


@pytest.mark.parametrize("name", ["einsum", "incoming einsum", "transposed result"])
def test_every_size_equal(name):
    contract, form = PRODUCTS[name]
    assert forms(check(Block(with_product(contract), 4, 4), *pair(4, 4, (4,)))) == [form]


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("body", [with_product(in_fp32), norms_in_fp32], ids=["fp32 product", "fp32 norms"])
def test_half_precision_with_casts(body, dtype):
    assert forms(check(Block(body, dtype=dtype), *pair(dtype=dtype))) == [OUT]


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_autocast(dtype):
    block = Block(lambda m, x, mask: x + with_product(in_fp32)(m, x, mask))
    floor = 2e-3 if dtype == BF16 else 3e-4
    report = check(block, *pair(), mode=partial(torch.autocast, DEVICE, dtype), floor=floor)
    assert forms(report) == [f"{OUT}, residual"]


def test_modes_entered_inside_the_graph():
    def body(m, x, mask):
        with torch.no_grad(), torch.autocast(DEVICE, BF16, enabled=x.dtype != torch.float64):
            return plain(m, plain(m, x, mask).to(x.dtype), mask)

    assert forms(check(Block(body), *pair(), mode=torch.enable_grad)) == [OUT, OUT]
    assert not torch.is_autocast_enabled(DEVICE)


@pytest.mark.slow
def test_two_updates_summed_share_their_sum_and_their_norm():
    def body(m, x, mask):
        z = m.norm(x)
        return finish(m, z, outgoing(*sides(m, z, mask))) + finish(m, z, by_einops(*sides(m, z, mask)))

    fused = forms(check(Block(body), *pair()))
    assert sorted(form.removesuffix(", residual") for form in fused) == [IN, OUT]
    assert sum(form.endswith("residual") for form in fused) == 1


def test_masked_fill_hides_nan():
    def body(m, x, mask):
        return m.out(m.out_norm(outgoing(*SIDES["masked_fill"](m, m.norm(x), mask))))

    x, mask = pair()
    x[mask == 0] = torch.nan
    assert Block(body)(x, mask).isfinite().all()
    assert forms(check(Block(body), x, mask)) == ["outgoing, no gate"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [with_product(by_bmm), with_product(PRODUCTS["divided by N"][0]), flat_tokens, with_sides(in_place)],
    ids=["bmm", "divided by N", "flat tokens", "in place"],
)
def test_symbolic_sizes(body):
    block = Block(body)
    fast = rewritten(block, dynamic=True)
    with fusepass.record() as report:
        for n, batch in ((5, 3), (3, 2)):
            check(block, *pair(n, leading=(batch,)), compiler=lambda _: fast)
    assert forms(report) == [OUT]


def test_weights_of_symbolic_size():
    def function(x, packed, out):
        z = F.layer_norm(x, x.shape[-1:])
        a, b, a_gate, b_gate = (z @ packed).chunk(4, -1)
        t = outgoing(a * a_gate.sigmoid(), b * b_gate.sigmoid())
        return F.layer_norm(t, t.shape[-1:]) @ out

    fast = rewritten(function, dynamic=True)
    fused = []
    for hidden in (H, 24):
        weights = torch.randn(C, 4 * hidden, device=DEVICE), torch.randn(hidden, C, device=DEVICE)
        fused += forms(check(function, pair()[0], *weights, compiler=lambda _: fast))
    assert fused == ["outgoing, no gate"]  # one graph serves both widths
