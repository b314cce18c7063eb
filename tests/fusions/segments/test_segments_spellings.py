"""Every way to write a modulation or a gate is one launch, with eager's bits and right gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.segments import randn
from helpers.segments_spellings import (
    IN_PLACE,
    SPANS,
    H,
    S,
    args,
    assigned,
    assigned_gate,
    augmented,
    gate_,
    index_of,
    joined,
    joined_gate,
    modulate_,
    on_a_copy,
    reassigned,
)
from helpers.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    check,
    check_bits,
    check_training,
    forms,
    rewritten,
    through_inductor,
)

import fusepass


def split(x, u, shift, scale):
    parts = x.split([b - a for a, b, _ in SPANS], -2)
    return torch.cat([shift[i] + (1 + scale[i]) * part for i, part in enumerate(parts)], -2)


def own_vectors(x, u, shift, scale):
    text, video = x[..., :6, :] * (1 + scale[0].tanh()), x[..., 6:, :] * (1 + scale[1].sin())
    return torch.cat([text + shift[0], video + shift[1]], -2)


def chunks(x, u, shift, scale):
    shift, scale = torch.cat([shift, scale], -1).chunk(2, -1)
    return joined(x, u, shift, scale)


NEW = {assigned: "modulate", assigned_gate: "gate", joined: "modulate", joined_gate: "gate", split: "modulate"}


@pytest.mark.parametrize("loop", IN_PLACE, ids=lambda f: f.__name__)
def test_loops_stay_in_place(loop, launches):
    assert forms(check_bits(loop, *args())) == [f"{IN_PLACE[loop]}, 4 segments, in place, bit-exact"]
    assert launches == ["fusepass_segments_fwd"]
    if loop is not reassigned:  # eager cannot differentiate it
        assert len(check_training(on_a_copy(loop), *args(FP32, batch=[2], train=True)).fused) == 1


@pytest.mark.parametrize("model", NEW, ids=lambda f: f.__name__)
def test_new_tensors(model, launches):
    assert forms(check_bits(model, *args(batch=[2]))) == [f"{NEW[model]}, 4 segments, bit-exact"]
    assert launches == ["fusepass_segments_fwd"]
    assert len(check_training(model, *args(train=True)).fused) == 1


@pytest.mark.parametrize("model", [own_vectors, chunks])
def test_vectors_from_anywhere(model):
    assert len(check_bits(model, *args()).fused) == len(check_training(model, *args(train=True)).fused) == 1


@pytest.mark.parametrize(("dtype", "tables"), [(FP32, FP32), (FP16, FP32), (BF16, BF16), (FP32, BF16), (FP16, BF16)])
@pytest.mark.parametrize("model", [augmented, gate_, joined], ids=lambda f: f.__name__)
def test_every_rounding_is_the_graphs(model, dtype, tables):
    assert check_bits(model, *args(dtype, tables)).fused


LOOKUPS = {
    "brackets": lambda table, index: table[index],
    "negative": lambda table, index: table[index - 5],
    "index_select": lambda table, index: table.index_select(0, index.int()),
    "embedding": lambda table, index: F.embedding(index, table),
    "gather": lambda table, index: table.gather(0, index[:, None].expand(-1, H)),
    "gather by a repeated index": lambda table, index: table.gather(0, index[:, None].repeat(1, H)),
    "an index computed twice": lambda table, index: table[index.clamp(max=3)],
    "where": lambda table, index: torch.where(index[:, None] == 1, table[0], table[3]),
    "cast first": lambda table, index: table.to(BF16)[index],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("kind", ["modulate", "gate"])
def test_gathers(name, kind, launches):
    def model(x, u, shift, scale, index):
        shift, scale = (LOOKUPS[name](table, index).to(x.dtype) for table in (shift, scale))
        return x * (1 + scale) + shift if kind == "modulate" else x + scale * u

    assert forms(check_bits(model, *args(batch=[2]), index_of())) == [f"{kind}, gathered, bit-exact"]
    assert launches == ["fusepass_segments_fwd"]
    assert len(check_training(model, *args(train=True), index_of()).fused) == 1


def test_a_gather_in_place():
    def model(x, u, shift, scale, index):
        return x.mul_(1 + scale[index]).add_(shift[index])

    report = check_bits(model, *args(), index_of(), compiler=through_inductor)
    assert forms(report) == ["modulate, gathered, in place, bit-exact"]


def test_a_table_for_each_batch_item():
    def model(x, table, first):
        shift, scale, later_shift, later_scale = table[:, :, None].unbind(1)
        gathered = x * (1 + torch.where(first, scale, later_scale)) + torch.where(first, shift, later_shift)
        return gathered, torch.cat([x[:, :5] * (1 + scale) + shift, x[:, 5:] * (1 + later_scale) + later_shift], 1)

    x, table, first = randn(3, S, H, dtype=BF16), randn(3, 4, H, dtype=BF16), randn(3, S, 1) > 0
    assert len(check_bits(model, x, table, first).fused) == 2
    assert len(check_training(model, x.requires_grad_(), table.requires_grad_(), first).fused) == 2


def test_an_index_for_each_batch_item():
    def model(x, table, index, items):
        shift, scale = (part[items(x)[:, None], index] for part in table.chunk(2, -1))
        return x * (1 + scale) + shift

    x, table, index = randn(3, S, H), randn(3, 4, 2 * H), torch.randint(4, (3, S), device=DEVICE)
    counted = partial(model, items=lambda x: torch.arange(len(x), device=x.device))
    assert forms(check_bits(counted, x, table, index)) == ["modulate, gathered, bit-exact"]
    assert not check_bits(partial(model, items=lambda x: torch.arange(-1, 2, device=x.device)), x, table, index).fused
    assert check_training(counted, x.requires_grad_(), table.requires_grad_(), index).fused


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_segments_of_frames(dynamic):
    def model(x, table, spans):
        for a, b, row in spans:
            x[:, a:b].mul_(1 + table[:, row, None, None])
        return torch.cat([x[:, a:b] * table[:, row, None, None] + table[:, 0, None, None] for a, b, row in spans], 1)

    x, table, spans = randn(2, 9, 3, H, dtype=BF16), randn(2, 5, H), [(0, 2, 1), (4, -1, 3)]
    report = check_bits(model, x, table, spans, compiler=partial(rewritten, dynamic=dynamic))
    assert forms(report) == ["modulate, 2 segments, in place, bit-exact", "modulate, 2 segments, bit-exact"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "spans", [[(0, 4, 3)], [(0, 0, 1), (0, 4, 3), (4, 4, 2)], [(at, at + 1, at) for at in range(4)]], ids=str
)
@pytest.mark.parametrize("model", [*IN_PLACE, assigned, assigned_gate, joined], ids=lambda f: f.__name__)
def test_segments_of_all_rows_or_of_one(model, spans, launches):
    assert len(check_bits(model, *args(rows=4), spans).fused) == 1 and launches == ["fusepass_segments_fwd"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_one_segment_assigned_to_itself(dynamic):
    def model(x, u, shift, scale, end):
        x[0:end] = x[0:end] * (1 + scale[2]) + shift[2]
        return x

    assert check_bits(model, *args(), S, compiler=partial(rewritten, dynamic=dynamic)).fused


def test_a_product_with_a_rounded_table():
    assert check_bits(lambda x, u, shift, scale: x * scale[index_of()].to(x.dtype), *args()).fused


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 24, 130])
def test_any_number_of_segments_is_one_launch(count, launches):
    spans = [(2 * at, 2 * at + 2, at % 5) for at in range(count)]
    assert len(check_bits(partial(modulate_, spans=spans), *args(rows=2 * count)).fused) == 1
    assert launches == ["fusepass_segments_fwd"]


def test_the_memory_order_is_eagers():
    x, *others = args(batch=[2])
    for model in (modulate_, assigned, lambda x, u, shift, scale: x * scale[index_of()] + shift[0] + 1):
        check_bits(model, x.mT.contiguous().mT, *others)


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


NORMS = {
    "rms_norm": ("RMS", lambda x, weight: F.rms_norm(x, x.shape[-1:], weight, 1e-5)),
    "bare rms_norm": ("RMS", lambda x, weight: F.rms_norm(x, x.shape[-1:])),
    "written out": ("RMS", llama_norm),
    "layer_norm": ("Layer", lambda x, weight: F.layer_norm(x, x.shape[-1:], weight, weight.flip(0))),
    "layer_norm in fp32": ("Layer", lambda x, weight: F.layer_norm(x.float(), x.shape[-1:], eps=1e-6).type_as(x)),
}


def gathered(x, u, shift, scale):
    index = index_of()
    return x * (1 + scale[index].to(x.dtype)) + shift[index].to(x.dtype)


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("modulation", [modulate_, joined, gathered], ids=lambda f: f.__name__)
@pytest.mark.slow
def test_a_norm_is_fused_in(name, modulation, launches):
    def model(x, u, shift, scale):
        return modulation(NORMS[name][1](x + 0.5, u[0]), u, shift, scale)

    (form,) = forms(check(model, *args()))
    assert form.endswith(f"with {NORMS[name][0]}Norm, so within tolerance") and launches == ["fusepass_segments_fwd"]
    assert forms(check_training(model, *args(FP32, train=True))) == [form]


@pytest.mark.slow
def test_a_norm_over_several_chunks():
    def model(x, u, shift, scale):
        return joined(NORMS["layer_norm"][1](x, u[0]), u, shift, scale)

    assert "LayerNorm" in forms(check_training(model, *args(width=1100, train=True)))[0]


def test_a_norm_of_each_slice():
    def model(x, u, shift, scale):
        return torch.cat([F.layer_norm(x[a:b], [H]) * (1 + scale[r]) + shift[r] for a, b, r in SPANS])

    assert "LayerNorm" in forms(check_training(model, *args(FP32, train=True)))[0]


def block(x, u, shift, scale):
    h = modulate_(F.rms_norm(x, [H]), u, shift, scale)
    x = gate_(x.clone(), h @ u.T @ u / H, shift, scale)
    return gate_(x.clone(), modulate_(F.rms_norm(x, [H]), u, scale, shift).tanh(), scale, shift)


@pytest.mark.slow
def test_a_whole_block_through_inductor():
    assert len(check(block, *args(FP32), compiler=through_inductor).fused) == 4
    assert len(check_training(block, *args(FP32, train=True), compiler=through_inductor).fused) == 4


def test_two_loops_over_one_tensor():
    def model(x, u, shift, scale):
        return modulate_(modulate_(gate_(x, u, shift, scale), u, shift, scale), u, scale, shift)

    assert len(check_bits(model, *args(), compiler=through_inductor).fused) == 3


def test_autocast():
    def model(x, u, shift, scale):
        return joined(x @ u.T @ u, u, shift, scale)

    assert check_bits(model, *args(FP32), mode=partial(torch.autocast, DEVICE, BF16)).fused


def test_an_infinite_gradient_behind_a_biased_norm_stays_infinite():
    def model(x, shift, scale, weight, bias):
        y = F.layer_norm(x, (H,), weight, bias)
        return torch.cat([y[a:b] * (1 + scale[row]) + shift[row] for a, b, row in SPANS])

    x, seed, shift, scale = args(FP32, train=True)
    leaves, seed = (x, shift, scale, randn(H).requires_grad_(), randn(H).requires_grad_()), seed.detach()
    seed[2, :12] = seed[20, 12:20] = torch.inf
    with torch.enable_grad(), fusepass.record() as report:
        ours, eager = (torch.autograd.grad(function(*leaves), leaves, seed) for function in (rewritten(model), model))
    assert len(report.fused) == 1 and eager[2].isinf().sum() == 20
    torch.testing.assert_close(ours[1:], eager[1:], equal_nan=True)
    assert torch.equal(ours[0].isfinite(), eager[0].isfinite())
