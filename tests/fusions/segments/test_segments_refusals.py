"""Programs one edit away from a segments site, and sites with other reads and writes around them."""

import pytest
import torch
import torch.nn.functional as F
from helpers.segments import randn
from helpers.segments_spellings import SPANS, H, S, args, gate_, index_of, joined, modulate_
from helpers.support import DEVICE, FP32, check, check_bits, check_training, forms, through_inductor

import fusepass


def with_alpha(x, u, shift, scale):
    for a, b, row in SPANS:
        x[a:b].mul_(scale[row]).add_(shift[row], alpha=2)
    return x


def with_value(x, u, shift, gate):
    for a, b, row in SPANS:
        x[a:b].addcmul_(u[a:b], gate[row], value=0.5)
    return x


def other_rows(x, u, shift, gate):
    for a, b, row in SPANS:
        x[a:b].addcmul_(u[S - b : S - a], gate[row])
    return x


def reads_the_rows_before(x, u, shift, gate):
    for a in (5, 10, 15):
        x[a : a + 5].addcmul_(x[a - 5 : a], gate[a // 5])
    return x


def table_inside_x(x, u, shift, scale):
    return modulate_(x, u, shift, x[2:7])


def read_in_the_loop(x, u, shift, scale):
    seen = []
    for span in SPANS:
        seen.append(modulate_(x, u, shift, scale, [span]).clone())
    return seen


def table_written_in_the_loop(x, u, shift, scale):
    for span in SPANS:
        modulate_(x, u, shift, scale, [span])
        scale.neg_()
    return x


def update_written_in_the_loop(x, u, shift, gate):
    for span in SPANS:
        gate_(x, u, shift, gate, [span])
        u.neg_()
    return x


def stepped(x, u, shift, scale):
    for row in range(2):
        x[row::2].mul_(scale[row]).add_(shift[row])
    return x


def piece_returned(x, u, shift, scale):
    pieces = [x[a:b] * scale[row] + shift[row] for a, b, row in SPANS]
    return torch.cat(pieces), pieces[1]


def unlike(x, u, shift, scale):
    return torch.cat([x[:5] * (1 + scale[0]) + shift[0], x[5:] * scale[1] - shift[1]])


def two_tensors(x, u, shift, scale):
    return torch.cat([x[:5] * scale[0] + shift[0], u[5:] * scale[1] + shift[1]])


def two_indices(x, u, shift, scale):
    index = index_of()
    return x * scale[index] + shift[index.flip(0)]


def cast_index(x, u, shift, scale):
    index = index_of()
    return x * scale[index] + shift[index.bool().long()]


def cast_after_expanding(x, u, shift, scale):
    return x + u * scale.gather(0, index_of()[:, None].expand(-1, H).bool().long())


def other_shift_rows(x, u, shift, scale):
    return torch.cat([x[a:b] * scale[row] + shift[row - 1] for a, b, row in SPANS])


def view_from_before(x, u, shift, scale):
    y = x.clone()
    early = y[3:9]
    modulate_(y, u, shift, scale)
    return early * 2, y


def copy_from_before(x, u, shift, scale):
    y = x.clone()
    x.neg_()
    return modulate_(y, u, shift, scale)


def into_a_view(x, u, shift, scale):
    modulate_(x[:, 4:12], u, shift[:, :8], scale[:, :8])
    return x


def gated_by_itself(x, u, shift, gate):
    return gate_(x, x, shift, gate)


def partly_assigned(x, u, shift, scale):
    for a, b, row in SPANS[1:]:
        u[a:b] = x[a:b] * scale[row] + shift[row]
    return u


EDITS = [
    *(with_alpha, other_rows, reads_the_rows_before, table_inside_x, read_in_the_loop, stepped, unlike),
    *(table_written_in_the_loop, update_written_in_the_loop, piece_returned, two_tensors, two_indices),
    *(cast_index, cast_after_expanding),
    *(other_shift_rows, view_from_before, copy_from_before, into_a_view, gated_by_itself, partly_assigned),
]


@pytest.mark.parametrize("model", EDITS, ids=lambda f: f.__name__)
def test_eagers_bits_whatever_fuses(model):
    check_bits(model, *args(FP32))


def test_a_value_in_addcmul():
    assert not check(with_value, *args(FP32)).fused


@pytest.mark.slow
@pytest.mark.parametrize("model", [view_from_before, copy_from_before, into_a_view, gated_by_itself, partly_assigned])
def test_writes_around_a_site_through_inductor(model):
    assert check_bits(model, *args(FP32), compiler=through_inductor).fused


def detached_scale(x, u, shift, scale):
    return joined(x, u, shift, scale.detach())


def detached_slice(x, u, shift, scale):
    return torch.cat([x[:5].detach() * scale[0] + shift[0], x[5:] * scale[1] + shift[1]])


def detached_row(x, u, shift, scale):
    return torch.cat([x[:5] * scale[0].detach() + shift[0], x[5:] * scale[1] + shift[1]])


def padding_row(x, u, shift, scale):
    return x + F.embedding(index_of(), scale, padding_idx=1) * u


def detached_statistics(x, u, shift, scale):
    return joined(x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + 1e-5), u, shift, scale)


def copy_without_gradients(x, u, shift, gate):
    with torch.no_grad():
        out = x.clone()
    for a, b, row in SPANS[1:]:
        out[a:b] = x[a:b] + u[a:b] * gate[row]
    return out


def loop_without_gradients(x, u, shift, scale):
    y = x * 2
    with torch.no_grad():
        modulate_(y, u, shift, scale)
    return y


@pytest.mark.parametrize(
    "model",
    [
        *(detached_scale, detached_slice, detached_row, padding_row, detached_statistics),
        *(copy_without_gradients, loop_without_gradients),
    ],
)
def test_gradients_stop_where_eagers_do(model):
    check_training(model, *args(FP32, train=True))


def test_a_sum_with_a_tensor_of_no_axes():
    check_bits(lambda x, u, shift, scale: x * (1 + scale[index_of()].to(x.dtype)) + shift[0, 0], *args())


def test_training_writes_into_an_input():
    def outer(compiler):
        inner = compiler(modulate_)
        return lambda x, *others: (inner(y := x * 2, *others), y)

    assert check_training(outer(lambda f: f), *args(FP32, train=True), compiler=lambda _: outer(through_inductor)).fused


def test_inputs_that_share_memory_only_later():
    fast, (x, u, shift, gate) = through_inductor(gate_), args(FP32)
    fast(x.clone(), u, shift, gate)
    expected = gate_(y := x.clone(), y[:], shift, gate)
    assert torch.equal(fast(x, x[:], shift, gate), expected)


def test_a_norm_that_is_used_again_stays_outside():
    def model(x, u, shift, scale):
        normed = F.layer_norm(x, [H])
        return joined(normed, u, shift, scale), normed

    (site,) = check_bits(model, *args()).fused
    assert site.detail.startswith("modulate, 4 segments, bit-exact (the rest was declined: an intermediate result")


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: F.layer_norm(x, [S, H]),
        lambda x: x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt(x[:, :8].pow(2).mean(-1, keepdim=True) + 1e-5),
        lambda x: x * torch.rsqrt(x.flip(0).pow(2).mean(-1, keepdim=True) + 1e-5),
    ],
)
def test_other_norms_stay_outside(norm):
    report = check_bits(lambda x, *others: joined(norm(x), *others), *args())
    assert forms(report) == ["modulate, 4 segments, bit-exact"]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda *tensors: joined(*(t.double() for t in tensors)), "float64 is not supported"),
        (two_tensors, "the segments do not read slices of one tensor"),
        (piece_returned, "an intermediate result is returned"),
        (lambda x, u, shift, scale: x * scale[index_of()] + u * shift[index_of()], "as in a rotary embedding"),
        (lambda x, u, shift, scale: x + u * scale.repeat(60, 1)[index_of()], "the table has over 256 rows"),
    ],
)
def test_declined_with_a_reason(model, reason):
    report = check(model, *args(FP32))
    assert not report.fused and reason in report.declined[0].reason


def test_one_vector_for_all_rows_is_not_reported():
    report = check(lambda x, table: x * (1 + table[:, :1]) + table[:, 1:], randn(2, S, H), randn(2, 2, H))
    assert not report.fused and not report.declined


def test_it_can_be_disabled():
    with fusepass.record() as report:
        torch.compile(joined, backend=fusepass.make_backend(disable=["segments"], interpret=True))(*args())
    assert not report.fused and "disabled" in report.declined[0].reason


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a[..., 0, 0] * b[..., 0, 1] + a[..., 0, 1] * b[..., 1, 1] + a[..., 0, 2] * b[..., 2, 1],
        lambda a, b: a.unbind(-1)[0].unbind(-1)[1] * b[..., 0, 0] + b[..., 1, 1],
    ],
)
def test_entries_of_gathered_matrices_are_no_site(product):
    args = randn(21, 8, 3, 3), torch.randint(21, (1, 6), device=DEVICE), randn(1, 6, 8, 3, 3)
    report = check_bits(lambda table, kinds, b: product(table[kinds], b), *args)
    assert not report.fused and not report.declined
