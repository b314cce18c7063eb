"""`segment_index`, `fused_modulate_` and `fused_gate_add_`."""

from functools import partial

import pytest
import torch
from helpers import offline
from helpers.segments import REFERENCE, randn, with_special_values
from helpers.support import BF16, DEVICE, FP16, FP32, assert_same_bits, check_bits, check_training, through_inductor

from fusepass.kernels.codec import encode
from fusepass.kernels.segments.reference import gate_add_, modulate_
from fusepass.kernels.segments.spec import Spec
from fusepass.ops import fused_gate_add_, fused_modulate_, segment_index


def compare(x, shift, scale, index, view=lambda x: x):
    def on_the_view(function):
        return lambda x, *others: function(view(x), *others)

    update = torch.randn_like(view(x))
    check_bits(on_the_view(modulate_), x, shift, scale, index, compiler=lambda _: on_the_view(fused_modulate_))
    check_bits(on_the_view(gate_add_), x, update, scale, index, compiler=lambda _: on_the_view(fused_gate_add_))


@pytest.mark.parametrize("special", [False, True], ids=["finite", "NaN and inf"])
@pytest.mark.parametrize("dtype", [BF16, *(pytest.param(d, marks=pytest.mark.gpu) for d in (FP16, FP32))])
def test_the_reference_case(dtype, special):
    tensors = *randn(2, 259, 1024, dtype=dtype), *randn(3, 9, 1024)
    x, update, shift, scale, gate = map(with_special_values, tensors) if special else tensors
    modulated, gated, index = x.clone(), x.clone(), segment_index(259, REFERENCE, DEVICE)
    for a, b, row in REFERENCE:
        modulated[a:b].mul_(1 + scale[row].to(dtype)).add_(shift[row].to(dtype))
        gated[a:b].addcmul_(update[a:b], gate[row].to(dtype))
    assert_same_bits(fused_modulate_(x.clone(), shift, scale, index), modulated)
    assert_same_bits(fused_gate_add_(x.clone(), update, gate, index), gated)


@pytest.mark.parametrize(
    ("shape", "table", "index"),
    [
        ((7, 1), (3, 1), (7,)),
        ((1, 1100), (1, 1100), (1,)),
        ((2, 9, 33), (4, 33), (9,)),
        ((2, 9, 33), (2, 4, 33), (2, 9)),
        ((2, 9, 33), (1, 4, 33), (1, 9)),
        ((0, 8), (4, 8), (0,)),
    ],
)
def test_shapes(shape, table, index):
    chosen = torch.randint(table[-2], index, device=DEVICE)
    compare(randn(shape, dtype=BF16), randn(table, dtype=FP16), randn(table), chosen)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1:, 1:], lambda x: x[::2, ::3]])
def test_any_strides(view):
    x = randn(24, 30, dtype=BF16)
    rows, width = view(x).shape
    shift, scale = randn(5, 2 * width).chunk(2, -1)
    compare(x, shift, scale.T.contiguous().T, torch.randint(5, (2 * rows,), device=DEVICE)[::2], view)


def test_operands_that_share_the_targets_memory():
    x, gate, index = randn(41, 16), randn(3, 16), segment_index(40, [(0, 40, 1)], DEVICE)
    expected = gate_add_(x[1:].clone(), x[:-1], gate, index)
    assert_same_bits(fused_gate_add_(x[1:], x[:-1], gate, index), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("eager", "ours"), [(modulate_, fused_modulate_), (gate_add_, fused_gate_add_)])
@pytest.mark.parametrize(
    "compiler", [lambda f: f, partial(through_inductor, fullgraph=True)], ids=["plain", "compiled"]
)
def test_gradients_and_torch_compile(eager, ours, compiler):
    def model(x, second, table, function=eager):
        y = x * 2
        function(y, second, table, segment_index(12, [(0, 5, 2), (5, 12, 0)], x.device))
        return y

    args = (
        randn(2, 12, 20, dtype=BF16),
        randn(2, 12, 20, dtype=BF16) if eager is gate_add_ else randn(3, 20),
        randn(3, 20),
    )
    fast = compiler(partial(model, function=ours))
    check_bits(model, *args, compiler=lambda _: fast)
    check_training(model, *(t.requires_grad_() for t in args), compiler=lambda _: fast)


def test_autograd_sees_the_write():
    x, weight = randn(4, 8), randn(8).requires_grad_()
    with torch.enable_grad():
        loss = (x * weight).sum()
    fused_modulate_(x, randn(1, 8), randn(1, 8), segment_index(4, [(0, 4, 0)], DEVICE))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_ops_are_registered_correctly():
    settings = {"order": (0, 1), "choice": "bounds", "shifts": 1}
    x, table, bounds, ops = randn(6, 8), randn(3, 8), [0, 2, 1, 2, 6, 0], torch.ops.fusepass
    into = encode(Spec(FP32, **settings, gaps="target", updated=("x",)))
    torch.library.opcheck(ops.segments_into.default, ([table, table + 1], x, into, bounds))
    with torch.enable_grad():
        tensors = [t.requires_grad_() for t in (x, table, table + 1)]
        torch.library.opcheck(ops.segments.default, (tensors, encode(Spec(FP32, **settings)), bounds))


def test_a_batch_stride_of_one_compiles():
    """Triton makes a constant of it, which the backward must still see after its loop."""
    x, vectors = torch.empty(2, 9, 1), [torch.empty(2, 1, 1, requires_grad=True) for _ in range(2)]
    spec = encode(Spec(FP32, (0, 1, 2), "bounds", scales=2))
    with offline.recording(90) as launches, torch.enable_grad():
        torch.ops.fusepass.segments([x, *vectors], spec, [0, 4, 0, 4, 9, 1]).sum().backward()
    assert launches[1].name == "fusepass_segments_bwd" and offline.lowered({90: launches[1]})


def test_segment_index():
    segments = [(0, 2, 1), (2, 5, 4), (5, 5, 7), (5, 8, 0)]
    index = segment_index(8, segments, DEVICE)
    assert (index.tolist(), index.dtype, index.device.type) == ([1, 1, 4, 4, 4, 0, 0, 0], torch.int32, DEVICE)
    assert segment_index(8, map(list, segments), index.device) is index
    assert segment_index(0, [], DEVICE).shape == (0,)


def test_the_cache_is_bounded_and_survives_a_write():
    first = segment_index(3, [(0, 3, 0)], DEVICE)
    for row in range(1, 65):
        segment_index(3, [(0, 3, row)], DEVICE)
    again = segment_index(3, [(0, 3, 0)], DEVICE)
    assert again is not first
    again.fill_(7)
    assert segment_index(3, [(0, 3, 0)], DEVICE).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("rows", "segments", "message"),
    [
        (8, [(0, 3, 0), (4, 8, 1)], "ordered, contiguous"),
        (8, [(0, 5, 0), (4, 8, 1)], "ordered, contiguous"),
        (8, [(4, 8, 0), (0, 4, 1)], "ordered, contiguous"),
        (8, [(0, 7, 0)], "ordered, contiguous"),
        (8, [(0, 9, 0)], "ordered, contiguous"),
        (8, [(0, 8, -1)], "table row -1"),
        (8, [(0, 8)], "three integers"),
        (8, [(0, 8.0, 1)], "three integers"),
        (-1, [], "rows must be"),
    ],
)
def test_bad_segments(rows, segments, message):
    with pytest.raises(ValueError, match=message):
        segment_index(rows, segments, DEVICE)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("residual", lambda t: t[0], ValueError, r"residual must be \[rows, channels\]"),
        ("residual", lambda t: t.double(), TypeError, "residual must be float32, bfloat16 or float16"),
        ("residual", lambda t: t[:1].expand(6, 8), ValueError, "its elements share memory"),
        ("update", lambda t: t[1:], ValueError, "update must have residual's shape"),
        ("update", lambda t: t.half(), TypeError, "update must have residual's dtype"),
        ("gate", lambda t: t[:, 1:], ValueError, r"gate must be \[table rows, 8\]"),
        ("gate", lambda t: t[:2], ValueError, "row_index holds table row 2, and gate has rows 0 to 1"),
        ("gate", lambda t: t[:0], ValueError, "gate has no table rows"),
        ("gate", lambda t: t.to("meta"), ValueError, "gate is on meta"),
        ("row_index", lambda t: t.float(), TypeError, "row_index must be int32 or int64"),
        ("row_index", lambda t: t[1:], ValueError, "an entry for each of 6 rows"),
        ("row_index", lambda t: t.tolist(), TypeError, "row_index must be a tensor"),
    ],
)
def test_bad_arguments_write_nothing(name, change, error, message):
    index = segment_index(6, [(0, 1, 0), (1, 6, 2)], DEVICE)
    given = {"residual": randn(6, 8), "update": randn(6, 8), "gate": randn(3, 8), "row_index": index}
    before = given["residual"].clone()
    with pytest.raises(error, match=message):
        fused_gate_add_(**given | {name: change(given[name])})
    assert torch.equal(given["residual"], before)


def test_tables_of_different_lengths():
    with pytest.raises(ValueError, match="shift has 2 table rows, and scale 3"):
        fused_modulate_(randn(6, 8), randn(2, 8), randn(3, 8), segment_index(6, [(0, 6, 0)], DEVICE))


@pytest.mark.parametrize("row", [-1, 3])
def test_an_index_on_the_cpu_is_checked_before_the_launch(row):
    with pytest.raises(ValueError, match=f"row_index holds table row {row}"):
        fused_modulate_(torch.ones(2, 8), torch.ones(3, 8), torch.ones(3, 8), torch.tensor([0, row]))
