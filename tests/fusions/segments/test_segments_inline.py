"""A small site launches no kernel of ours. Without a norm it is plain ops with eager's bits."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.segments import randn, with_special_values
from helpers.segments_spellings import (
    IN_PLACE,
    SPANS,
    H,
    S,
    args,
    gate_,
    index_of,
    joined,
    joined_gate,
    modulate_,
    on_a_copy,
)
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_bits, check_training, forms, rewritten

from fusepass.patterns.segments import profitability

as_it_is = partial(rewritten, force=False)
compiled = partial(torch.compile, backend="fusepass", options={"fusepass.interpret": True})
INDEX = index_of()


def gathered(x, u, shift, scale):
    return x * (1 + scale[INDEX - 5].to(x.dtype)) + shift[INDEX - 5].to(x.dtype)


def gathered_gate(x, u, shift, gate):
    return torch.addcmul(x, u, gate.index_select(0, INDEX).to(x.dtype))


def chosen(x, u, shift, scale):
    first = INDEX[:, None] == 1
    return u + x * torch.where(first, scale[0], scale[3]) + torch.where(first, shift[0], shift[3])


def own_vectors(x, u, shift, scale):
    return torch.cat([x[..., :6, :] * scale[0].neg() + shift[1], x[..., 6:, :] * scale[1].abs() + shift[1]], -2)


MODELS = {model.__name__: model for model in (gathered, gathered_gate, chosen, own_vectors, joined, joined_gate)}
MODELS |= {"modulate_": on_a_copy(modulate_), "gate_": on_a_copy(gate_)}


def is_inline(report):
    return report.fused and all(form.endswith("inline, bit-exact") for form in forms(report))


@pytest.mark.parametrize("name", [n if n == "gathered" else pytest.param(n, marks=pytest.mark.slow) for n in MODELS])
def test_it_has_eagers_bits_and_right_gradients(name, launches):
    assert is_inline(check_bits(MODELS[name], *map(with_special_values, args(batch=[2])), compiler=as_it_is))
    assert is_inline(check_training(MODELS[name], *args(batch=[2], train=True), compiler=as_it_is))
    assert not launches


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_inductor_keeps_the_roundings_between_other_products_and_sums(dtype):
    def model(x, u, shift, scale):
        return [site(x * u, u * u, shift * shift, scale * shift) + x for site in (gathered, gathered_gate, joined_gate)]

    tensors = map(with_special_values, args(dtype, dtype, batch=[3]))
    report = check_bits(model, *tensors, compiler=compiled)
    assert is_inline(report) and len(report.fused) == 3


@pytest.mark.slow
def test_tables_and_an_index_for_each_batch_item_through_inductor():
    def model(x, table, index):
        shift, scale = (part[torch.arange(3, device=DEVICE)[:, None], index] for part in table.chunk(2, -1))
        y = x * (1 + scale) + shift
        shift, scale, later_shift, later_scale = table[:, :, None, :H].unbind(1)
        return torch.cat([y[:, :5] * scale + shift, y[:, 5:] * later_scale + later_shift], 1)

    x, table, index = randn(3, S, H, dtype=BF16), randn(3, 4, 2 * H, dtype=BF16), torch.randint(4, (3, S)).to(DEVICE)
    assert is_inline(check_bits(model, x, table, index, compiler=as_it_is))
    report = check_training(model, x.requires_grad_(), table.requires_grad_(), index, compiler=compiled)
    assert is_inline(report) and len(report.fused) == 2


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="a device-side assert would end the process's use of the GPU")
@pytest.mark.parametrize("row", [-1, 5])
def test_an_index_outside_the_table_fails(row):
    def model(x, u, shift, gate, index):
        return x + u * gate.index_select(0, index)

    with pytest.raises(IndexError, match="out of bounds"):
        as_it_is(model)(*args(), torch.full([S], row))


@pytest.mark.slow
def test_a_transposed_operand_leaves_the_order_to_the_model():
    def model(x, u, shift, gate):
        return torch.cat([torch.addcmul(x[a:b], u[a:b], gate[row].to(x.dtype)) for a, b, row in SPANS])

    x, *others = args()
    assert is_inline(check_bits(model, x.T.contiguous().T, *others, compiler=as_it_is))


@pytest.mark.slow
@pytest.mark.parametrize("loop", IN_PLACE, ids=lambda loop: loop.__name__)
def test_an_argument_is_written_inline(loop, launches):
    assert is_inline(check_bits(loop, *map(with_special_values, args()), compiler=as_it_is)) and not launches


@pytest.mark.slow
@pytest.mark.parametrize("loop", [modulate_, gate_], ids=lambda loop: loop.__name__)
def test_an_argument_is_written_through_inductor(loop):
    assert is_inline(check_bits(loop, *map(with_special_values, args(width=3072)), compiler=compiled))


@pytest.mark.slow
def test_a_view_of_an_argument_is_written_through_inductor():
    def model(x, u, shift, scale):
        before = x * 2
        return before, gate_(modulate_(x[1], u[0], shift, scale), u[1], shift, scale)

    assert is_inline(check_bits(model, *args(batch=[2]), compiler=compiled))


@pytest.mark.slow
def test_gaps_keep_the_kernel():
    with_gaps = on_a_copy(partial(modulate_, spans=SPANS[::2]))
    assert forms(check_bits(with_gaps, *args(), compiler=as_it_is)) == ["modulate, 2 segments, bit-exact"]


def gathered_(x, u, shift, scale):
    return x.mul_(scale[INDEX]).add_(shift[INDEX])


@pytest.mark.slow
@pytest.mark.parametrize(("site", "grown"), [(gathered_, ["modulate, gathered, in place, bit-exact"]), (gathered, [])])
def test_a_growing_batch_is_compiled_once_more_only_in_place(site, grown, monkeypatch):
    monkeypatch.setattr(profitability, "_ELEMENTS_IN_PLACE", 5 * S * H)
    model = as_it_is(site, dynamic=True)
    found = [forms(check_bits(site, *args(batch=[size]), compiler=lambda _: model)) for size in (2, 4, 6, 7, 3)]
    assert found == [["modulate, gathered, inline, bit-exact"], [], grown, [], []]


@pytest.mark.slow
def test_with_a_norm_only_slices_fuse_and_only_in_inference():
    def normed(site):
        return lambda x, *others: site(F.rms_norm(x, [H]), *others)

    assert "RMSNorm" in forms(check(normed(joined), *args(), compiler=as_it_is))[0]
    for report in (
        check(normed(gathered), *args(), compiler=as_it_is),
        check_training(normed(joined), *args(train=True), compiler=as_it_is),
    ):
        assert not report.fused and report.declined[0].reason.startswith("too small to pay: a site with a norm")
