"""The published models' spellings, each with its residual: our own equivalents, and Hugging Face's ESMFold2 itself."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.blocks import Block, C, H, finish, outgoing, pair, shaken, sides, with_product
from helpers.support import BF16, DEVICE, FLOOR, check, check_training, forms, rewritten, through_inductor
from torch import einsum, nn

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("large_tiles")]


def incoming(a, b):
    return einsum("...kid,...kjd->...ijd", a, b)


def channels_first(side, transposed):
    side = side.movedim(-1, -3)
    return side.mT if transposed else side


def norm_in_fp32(layer, value):
    wide = (tensor.float() for tensor in (layer.weight, layer.bias))
    return F.layer_norm(value.float(), layer.normalized_shape, *wide, layer.eps).to(value.dtype)


def like_openfold(m, x, mask, keep):
    z = m.norm(x)
    a, b = sides(m, z, mask)
    a.std(), b.std()
    t = torch.matmul(channels_first(a, False), channels_first(b, True)).movedim(-3, -1)
    return x + finish(m, z, t) * keep[..., :1, :, :]  # its dropout is shared by the rows


def like_openfold_multimer(m, x, mask, keep):
    z = m.norm(x)
    both = mask[..., None] * m.gates(z).sigmoid() * m.values(z)
    return x + finish(m, z, incoming(both[..., :H], both[..., H:]))


def like_openfold3(m, x, mask, keep):
    z = norm_in_fp32(m.norm, x)
    a, b = sides(m, z, mask)
    t = einsum("...ij,...jk->...ik", channels_first(a, True), channels_first(b, False)).movedim(-3, -1)
    return x + m.out(norm_in_fp32(m.out_norm, t)) * m.gate(z).sigmoid()


def like_boltz(m, x, mask, keep):
    dropout = (keep[..., :1, :1].float() > 0) * 1.0 / 0.75
    z = m.norm(x)
    a, b = torch.chunk((m.values(z) * m.gates(z).sigmoid() * mask.unsqueeze(-1)).float(), 2, dim=-1)
    return x + dropout * finish(m, z, outgoing(a, b).to(z.dtype))


def in_row_chunks(a, b, size=2):
    return torch.cat([outgoing(a[:, row : row + size], b) for row in range(0, a.shape[1], size)], 1)


def like_esmfold2(m, x, mask, keep):
    z = m.norm(x)
    values, logits = m.packed(z)[..., : 4 * H].split(2 * H, -1)
    return x + finish(m, z, in_row_chunks(*(values * logits.sigmoid() * mask[..., None]).chunk(2, -1), size=4))


def like_chai(m, x, mask, keep):
    z = m.norm(x)
    gates = m.packed(z).sigmoid()
    a, b, c, d = (m.wide(z) * gates[..., :-C]).chunk(4, -1)
    hidden, hidden_transposed = mask[..., None] == 0, mask.mT[..., None] == 0
    one = outgoing(a.masked_fill(hidden, 0), b.masked_fill(hidden, 0))
    other = incoming(c.masked_fill(hidden_transposed, 0), d.masked_fill(hidden_transposed, 0))
    normed = F.layer_norm(one.float(), (H,)) + F.layer_norm(other.float(), (H,))
    return x + m.out(normed.to(z.dtype)) * gates[..., -C:]


MODELS = {
    "OpenFold": (like_openfold, "outgoing, gate last, scaled, residual"),
    "OpenFold multimer": (like_openfold_multimer, "incoming, gate last, residual"),
    "OpenFold3": (like_openfold3, "incoming, gate last, residual"),
    "Boltz": (like_boltz, "outgoing, gate last, scaled, residual"),
    "ESMFold2": (like_esmfold2, "outgoing, gate last, residual"),
    "Chai-1": (like_chai, "outgoing and incoming, gate last, residual"),
}


def block_and_args(body, n=5, leading=(2,), dtype=torch.float32, **settings):
    block = Block(body, dtype=dtype, **settings)
    block.wide = shaken(nn.Linear(C, 4 * H)).to(DEVICE, dtype)
    x, mask = pair(n, leading=leading, dtype=dtype)
    return block, x, mask, (torch.rand_like(x) < 0.75).to(dtype) * 1.5


def assert_one_site(report, form):
    assert [site.detail for site in report.fused] == [form] and not report.declined


@pytest.mark.parametrize("name", MODELS)
def test_inference_in_bf16(name):
    body, form = MODELS[name]
    assert_one_site(check(*block_and_args(body, dtype=BF16), floor=FLOOR[BF16]), form)


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    body, form = MODELS[name]
    block, x, *masks = block_and_args(body, leading=(1,))
    assert_one_site(check_training(block, x.requires_grad_(), *masks), form)


@pytest.mark.parametrize("name", ["Boltz", "Chai-1"])
def test_training_under_autocast_through_inductor(name):
    body, form = MODELS[name]
    block, x, *masks = block_and_args(body, leading=(1,))
    settings = {"compiler": through_inductor, "mode": partial(torch.autocast, DEVICE, BF16), "floor": FLOOR[BF16]}
    assert_one_site(check_training(block, x.requires_grad_(), *masks, **settings), form)


def test_templates_have_two_leading_dimensions():
    assert_one_site(check(*block_and_args(like_openfold3, 3, (2, 2), bias=False)), MODELS["OpenFold3"][1])


def written_back(m, x, mask, step=256, end=None):
    """OpenFold multimer with `inplace_safe=True`."""
    z = m.norm(x)
    both = m.gates(z)
    both.sigmoid_()
    both *= m.values(z)
    both *= mask[..., None]
    a, b = channels_first(both[..., :H], False), channels_first(both[..., H:], True)
    for first in range(0, end or H, step):
        some = (..., slice(first, first + step), slice(None), slice(None))
        a[some] = a[some] @ b[some]
    update = m.out(m.out_norm(a.movedim(-3, -1)))
    update *= m.gate(z).sigmoid_()
    x += update
    return x


@pytest.mark.parametrize("compiler", [rewritten, through_inductor])
def test_a_product_written_over_its_operand(compiler):
    report = check(Block(written_back), *pair(), compiler=compiler)
    assert forms(report) == ["outgoing, gate last, residual"] and not report.declined


@pytest.mark.parametrize(
    "body",
    [partial(written_back, step=H // 2, end=1), lambda m, x, mask: (written_back(m, x, mask, H // 2), x)],
    ids=["half of it", "in two steps"],
)
def test_other_write_backs_stay_right(body):
    assert "gate last" not in str(forms(check(Block(body), *pair())))


def unrolled(m, x, mask, step):
    """OpenFold with `inplace_safe=True`: a is filled in chunks, and x is updated a few columns at a time."""
    a, kept = x.new_zeros(x.shape[0], H, *x.shape[1:3]), x.clone()
    for rows in (slice(first, first + step) for first in range(0, 6, step)):
        a[:, :, rows] = channels_first(sides(m, m.norm(x[:, rows]), mask[:, rows])[0], False)
    for columns in (slice(0, 3), slice(3, 6)):
        b = channels_first(sides(m, m.norm(kept[:, columns]), mask[:, columns])[1], True)
        x[:, :, columns] += finish(m, m.norm(x[:, :, columns]), (a @ b).movedim(1, -1))
    return x


@pytest.mark.parametrize("step", [3, 256])
def test_the_unrolled_path_names_its_switch(step):
    report = check(Block(partial(unrolled, step=step)), *pair())
    assert report.declined and all("inplace_safe=False" in site.reason for site in report.declined)


CHUNKS = {
    "one piece": partial(in_row_chunks, size=64),
    "a last piece of one row": partial(in_row_chunks, size=5),
    "split": lambda a, b: torch.cat([outgoing(part, b) for part in a.split([2, 3, 1], 1)], -3),
    "columns": lambda a, b: torch.cat([outgoing(a, part) for part in b.chunk(2, 1)], 2),
    "channels": lambda a, b: torch.cat(
        [outgoing(*parts) for parts in zip(a.chunk(2, -1), b.chunk(2, -1), strict=True)], -1
    ),
}


@pytest.mark.parametrize("name", CHUNKS)
def test_chunks_that_make_the_whole_product(name):
    assert_one_site(check(Block(with_product(CHUNKS[name])), *pair()), "outgoing, gate last")


NOT_CHUNKS = {
    "out of order": lambda a, b: [outgoing(a[:, 3:], b), outgoing(a[:, :3], b)],
    "repeated": lambda a, b: [outgoing(a[:, :3], b)] * 2,
    "overlapping": lambda a, b: [outgoing(a[:, :3], b), outgoing(a[:, 2:5], b)],
    "strided": lambda a, b: [outgoing(a[:, ::2], b), outgoing(a[:, 3:], b)],
    "a wrong single row": lambda a, b: [outgoing(a[:, :5], b), outgoing(a[:, 4:5], b)],
    "other operands": lambda a, b: [outgoing(a[:, :3], b), outgoing(b[:, 3:], a)],
    "other directions": lambda a, b: [outgoing(a[:, :3], b), incoming(a[:, :, 3:], b)],
    "one transposed": lambda a, b: [outgoing(a[:, :3], b), outgoing(a[:, 3:], b.transpose(1, 2))],
    "one scaled": lambda a, b: [outgoing(a[:, :3], b), outgoing(a[:, 3:], b) * -2],
    "one rounded": lambda a, b: [outgoing(a[:, :3], b), outgoing(a[:, 3:].long().to(a.dtype), b)],
}


@pytest.mark.parametrize("name", NOT_CHUNKS)
def test_chunks_that_do_not(name):
    report = check(Block(with_product(lambda a, b: torch.cat(NOT_CHUNKS[name](a, b), 1))), *pair())
    assert not any(form.startswith("outgoing") for form in forms(report))


@pytest.mark.parametrize("training", [False, True])
def test_hugging_faces_esmfold2(training):
    model = pytest.importorskip("transformers.models.esmfold2.modeling_esmfold2")
    config = model.EsmFold2Config(pairwise_hidden_size=16, pair_transition_intermediate_size=16, chunk_size=2)
    layer, (x, mask) = shaken(model.EsmFold2PairUpdateLayer(config)).to(DEVICE), pair(5, 16, (1,))
    report = (check_training if training else check)(layer, x.requires_grad_(training), mask)
    assert forms(report, "trimul") == ["outgoing, gate last, residual", "incoming, gate last, residual"]
    assert not report.declined
