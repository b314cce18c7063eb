"""`fusepass.ops.attention` against the formula, with gradients."""

import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
from helpers.attention import compare, qkv, randn, written_out
from helpers.support import BF16, DEVICE, FP16, FP32, TF32_ERROR, check_training

from fusepass.kernels.attention import config, launch
from fusepass.kernels.attention.block_mask import Skipping
from fusepass.kernels.runtime import launch_plan
from fusepass.ops import _attention, attention


@pytest.fixture
def launched(monkeypatch):
    """Each launch's kernel name, config and arguments."""
    calls, run = [], launch_plan.launch_through_triton

    def spy(kernel, grid, device, args, options):
        calls.append((kernel.__name__, args[-1], args))
        return run(kernel, grid, device, args, options)

    monkeypatch.setattr(launch_plan, "launch_through_triton", spy)
    return calls


@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
def test_everything_at_once(dtype):
    q, k, v = (randn(*shape, dtype=dtype) for shape in ((1, 4, 21, 24), (1, 2, 37, 24), (1, 2, 37, 40)))
    learned = randn(4, 21, 37, dtype=dtype), randn(1, 1, 1, 37, dtype=dtype), randn(4, dtype=dtype)
    compare(q, k, v, *learned, mask=randn(21, 37) > -1, causal=True, softcap=3.0, scale=0.4)


@pytest.mark.parametrize(
    ("queries", "keys", "settings"),
    [
        (200, 200, {"causal": True}),
        (70, 260, {"causal": True}),
        (270, 270, {"window": (140, 3)}),
        (140, 140, {"window": (1, None)}),
        (150, 70, {"causal": True}),  # the first 80 queries have no key
        (128, 192, {}),
        (1, 150, {"window": (40, 0)}),
    ],
)
def test_bands_over_several_blocks(queries, keys, settings):
    compare(*qkv(queries, keys, heads=1, dtype=FP16), **settings)


@pytest.mark.parametrize(("dim", "value_dim"), [(1, 3), (8, 8), (80, 80), (256, 130)])
def test_head_sizes(dim, value_dim):
    compare(randn(9, dim, dtype=BF16), randn(11, dim, dtype=BF16), randn(11, value_dim, dtype=BF16))


@pytest.mark.parametrize("shape", [(2, 2, 70, 70), (2, 1, 1, 70), (70, 70), (2, 70, 1)])
def test_a_bias_gets_its_gradient_however_it_broadcasts(shape):
    q, k, v = (randn(2, 2, 70, 16, dtype=FP16) for _ in range(3))
    compare(q, k, v, randn(*shape, dtype=FP16), randn(2, dtype=FP16))


def test_any_strides_and_broadcast_leading_axes():
    q = randn(16, 9, 2, 3).permute(3, 2, 1, 0)[:, None]
    k = randn(2 * 2 * 22 * 16 + 1)[1:].view(2, 2, 22, 16)[:, :, ::2]
    compare(q, k, randn(1, 11, 16).expand(2, 11, 16), randn(11, 9).t(), scale=-0.3)


def test_a_summed_result_gives_a_gradient_of_stride_zero():
    args = [x.requires_grad_() for x in qkv()]
    check_training(lambda *a: written_out(*a).sum(), *args, compiler=lambda _: lambda *a: attention(*a).sum())


def with_holes(dtype, low):
    """Of four blocks of keys, the second is removed and the fourth is clear. The second sequence has rows with none."""
    mask = torch.zeros(2, 1, 70, 256, device=DEVICE, dtype=dtype)
    mask[..., 64:128] = mask[..., 3:9] = mask[0, :, :30, 130] = mask[1, :, 66:] = low
    return mask


@pytest.mark.parametrize(("dtype", "low"), [(BF16, torch.finfo(BF16).min), (FP16, -math.inf)])
@pytest.mark.parametrize("train", [False, True])
def test_data_masks_with_rows_that_keep_no_key(as_if_large, launched, dtype, low, train):
    q, k, v = randn(2, 2, 70, 16, dtype=dtype), *(randn(2, 1, 256, 16, dtype=dtype) for _ in "kv")
    compare(q, k, v, bias=[with_holes(dtype, low)], train=train)
    assert {"fusepass_attention_block_mask", "fusepass_attention_block_list"} <= {name for name, *_ in launched}


def test_a_list_of_more_blocks_than_are_sorted_at_once(as_if_large, launches):
    at = torch.arange(131 * 32 + 5, device=DEVICE)
    compare(*qkv(3, len(at), heads=1, dtype=FP16), mask=at % 1050 < 100, train=False)
    assert "fusepass_attention_block_list" in launches


@pytest.mark.slow
@pytest.mark.parametrize("clear", [(), (0,), (1, 3, 4, 6), (2, 3, 126, 127, 128, 130), (5, 6, 7, 129, 130)])
def test_the_longest_stretch_of_clear_blocks_comes_first_in_a_list(as_if_large, monkeypatch, clear):
    lists, real = [], Skipping.block_lists

    def noting(skipping, config):
        view = real(skipping, config)
        skipping._call.plan.call(lambda tensor: lists.append(tensor.flatten().tolist()), view.buffer)
        return view

    monkeypatch.setattr(Skipping, "block_lists", noting)
    mask = torch.zeros(131, 32, dtype=torch.bool, device=DEVICE)
    mask[[*clear]] = mask[[8, 100], 3] = True
    compare(*qkv(3, mask.numel(), heads=1, dtype=FP16), mask=mask.flatten(), train=False)
    stretches = [[block for _, block in run] for _, run in itertools.groupby(enumerate(clear), lambda x: x[1] - x[0])]
    longest, kept = max(stretches, key=len, default=[]), {*clear, 8, 100}
    runs = longest, sorted(kept - {*longest}), sorted({*range(131)} - kept)
    assert lists == [[len(longest), len(kept), *itertools.chain(*runs), 0]]


@pytest.mark.parametrize("boolean", [False, True])
def test_blocks_that_a_data_mask_removes_are_not_read(as_if_large, boolean):
    q, k, v = qkv(70, 256, dtype=FP16)
    mask = with_holes(FP16, -65504)[:1]
    settings = {"mask": mask == 0} if boolean else {"bias": [mask]}
    with torch.enable_grad():
        expected = attention(q.requires_grad_(), k, v, **settings)
        v[..., 64:128, :] = math.nan  # zero times this would show
        result = attention(q, k, v, **settings)
        assert torch.equal(result, expected) and torch.autograd.grad(result.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize(("keys", "copies"), [(77, 0), (141, 1)])
def test_only_a_long_key_bias_is_copied_to_align_it(as_if_large, keys, copies):
    with mock.patch.object(launch, "_copy", wraps=launch._copy) as copy:
        compare(*qkv(20, keys, dtype=FP16), bias=[randn(1, keys, dtype=FP16)], train=False)
    assert copy.call_count == copies


def test_a_mask_that_hides_nothing_is_not_assumed_causal(as_if_large):
    q, k, v = qkv(130, 130, dtype=BF16)
    for diagonal in (1, 70, 200):
        compare(q, k, v, bias=[torch.full((130, 130), -1e9, device=DEVICE, dtype=BF16).triu(diagonal)], train=False)


def test_a_mild_mask_does_not_remove_a_key_with_a_large_score(as_if_large):
    q, k, v = qkv(20, 130)
    q[..., 0], k[..., 100, 0] = 400, 400
    compare(q, k, v, bias=[torch.where(torch.arange(130, device=DEVICE) < 64, 0.0, -1e4)[None]], train=False)


@pytest.mark.parametrize("shift", [0, -200, 200])
def test_bf16_starts_again_when_its_unshifted_sums_leave_the_range(as_if_large, launched, shift):
    q, k, v = (randn(3, 1, length, 16, dtype=BF16) for length in (20, 70, 70))
    pair, padding = randn(1, 1, 20, 70, dtype=BF16), torch.full((3, 1, 1, 70), shift, device=DEVICE, dtype=BF16)
    compare(q, k, v, pair, padding, train=False)
    assert [C.unshifted for name, C, _ in launched if name == "fusepass_attention_fwd"] == [True]


def test_heads_that_share_a_bias_share_a_program(as_if_large, launched, monkeypatch):
    monkeypatch.setattr("fusepass.kernels.attention.spec.BLOCK_MASK_FROM_SCORES", 1 << 25)
    q, k, v = (randn(5, 2, 21, 16, dtype=BF16) for _ in range(3))
    compare(q, k, v, randn(21, 21, 2, dtype=BF16).permute(2, 0, 1), bias=[-1e9 * (randn(5, 1, 1, 21) > 1).to(BF16)])
    assert launched[0][1].heads == 2


@pytest.mark.parametrize("by_columns", [False, True])
def test_a_shared_bias_is_transposed_across_ragged_tiles(as_if_large, launches, monkeypatch, by_columns):
    monkeypatch.setattr("fusepass.kernels.attention.spec.BLOCK_MASK_FROM_SCORES", 1 << 25)
    q, k, v = (randn(4, 2, 1, length, 16, dtype=BF16) for length in (70, 67, 67))
    bias = randn(2, 1, 67, 70, dtype=BF16).mT if by_columns else randn(2, 1, 70, 80, dtype=BF16)[..., :67]
    compare(q, k, v, bias=[bias])
    assert "fusepass_attention_transpose_bias" in launches


def test_each_gradient_has_its_inputs_memory_order():
    q, k, v = randn(2, 9, 2, 16).transpose(1, 2), randn(2, 2, 7, 16), randn(7, 2, 2, 16).permute(1, 2, 0, 3)
    compare(q, k, v)
    with torch.enable_grad():
        gradients = torch.autograd.grad(attention(q, k, v).sum(), (q, k, v))
    assert [gradient.stride() for gradient in gradients] == [x.stride() for x in (q, k, v)]


def test_a_single_key_gives_exactly_its_value(as_if_large):
    q, k, v = qkv(64, 70, dtype=BF16)
    result = attention(q, k, v, mask=torch.arange(70, device=DEVICE) == 5)
    assert torch.equal(result, v[:, :, 5:6].expand_as(result))


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_one_query_with_split_kv(monkeypatch, launched, dtype):
    monkeypatch.setattr(launch_plan, "processors", lambda device: 2)
    q, k, v = randn(1, 4, 1, 16, dtype=dtype), *(randn(1, 2, 530, 16, dtype=dtype) for _ in "kv")
    mask = torch.arange(530, device=DEVICE) > 200
    compare(q, k, v, randn(4, 1, 530, dtype=dtype), randn(4, dtype=dtype), mask=mask, train=False)
    assert [name for name, *_ in launched] == ["fusepass_attention_fwd", "fusepass_attention_combine"]


@pytest.mark.parametrize(("batch", "processors", "shape"), [(7, 2, (9, 9)), (19, 5, (9, 70)), (67, 132, (9, 9))])
def test_sums_of_a_bias_gradient_in_splits(monkeypatch, launched, batch, processors, shape):
    monkeypatch.setattr(launch_plan, "processors", lambda device: processors)
    monkeypatch.setattr(config, "TILES_PER_SPLIT", 2)
    compare(*(randn(batch, 1, length, 16) for length in (*shape, shape[1])), randn(*shape))
    assert "fusepass_attention_bwd_dbias_combine" in [name for name, *_ in launched]


def test_fp32_gradients_when_the_values_share_a_large_part():
    q, k, v = qkv(9, 130)
    compare(q, k + 3, v + 30, randn(2))


def test_fp32_gradients_far_from_one():
    q, k, v = qkv()
    compare(q * 1e15, k * 1e-15, v * 1e-10)


@pytest.mark.parametrize("train", [False, True])
def test_fp32_at_tf32_accuracy(as_if_large, train):
    compare(*qkv(), precision="high", train=train, floor=TF32_ERROR)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_nan_and_inf_fall_where_eagers_do(as_if_large, dtype, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # with AMX, its bf16 product spreads NaN to other rows
    q, k, v = qkv(heads=4, dtype=dtype)
    q[0, 0, 3, 1], k[0, 1, 4, 2], v[0, 2, 5, 3], v[0, 3, 6, 4] = math.nan, math.inf, math.inf, math.nan
    compare(q, k, v, train=False)


def dropout_mask(rate, length=64, heads=2):
    """With even weights and V the identity, the result is the mask."""
    zeros = torch.zeros(heads, length, 16, device=DEVICE)
    identity = torch.eye(length, device=DEVICE)
    return attention(zeros, zeros, identity, dropout=rate) * length


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_is_unbiased_and_independent(rate):
    weights = dropout_mask(rate, length=128, heads=4)
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 1 / (1 - rate)], device=DEVICE))
    x = ((weights == 0).double() - rate) / math.sqrt(rate * (1 - rate))
    pairs = x[:, :, ::2] * x[:, :, 1::2]
    for sample in (x, x[0] * x[1], x[:, ::2] * x[:, 1::2], pairs, pairs[:, ::2] * pairs[:, 1::2], (x * x.mT).triu(1)):
        assert sample.mean().abs() < 4.5 / math.sqrt(sample.numel())
    for axis in (1, 2):  # no row or column is more often dropped than chance allows
        assert 0.75 < (x.sum(axis) ** 2).mean() / 128 < 1.25


def test_dropout_follows_the_seed():
    first, second = dropout_mask(0.3), dropout_mask(0.3)
    torch.manual_seed(0)
    assert torch.equal(dropout_mask(0.3), first) and not torch.equal(first, second)
    assert not dropout_mask(1.0).any()


def test_dropout_has_one_mask_forward_and_backward():
    q, k, v, bias = randn(2, 70, 16), randn(2, 70, 16), randn(2, 70, 16), randn(70, 70)
    torch.manual_seed(5)
    kept = dropout_mask(0.3, length=70) > 0

    def ours(q, k, v, bias):
        torch.manual_seed(5)
        return attention(q, k, v, bias=bias, dropout=0.3)

    args = [x.requires_grad_() for x in (q, k, v, bias)]
    check_training(lambda q, k, v, b: ((q @ k.mT / 4 + b).softmax(-1) * kept / 0.7) @ v, *args, compiler=lambda _: ours)


@pytest.mark.slow
def test_compiled_autograd_takes_saved_views():
    """Dropout's random numbers are such views, and so is the bias."""
    q, k, v = (x.requires_grad_() for x in qkv(5, 7))
    with torch.enable_grad():
        result = attention(q, k, v, bias=randn(7, 5).T, dropout=0.3)
        (expected,) = torch.autograd.grad(result.sum(), q, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            result.sum().backward()
    torch.testing.assert_close(q.grad, expected)


@pytest.mark.parametrize(("queries", "keys", "heads"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_tensors(queries, keys, heads):
    compare(*qkv(queries, keys, heads=heads))


def test_the_result_may_be_changed_in_place():
    args = [x.requires_grad_() for x in qkv()]
    check_training(lambda *a: written_out(*a).mul_(2), *args, compiler=lambda _: lambda *a: attention(*a).mul_(2))


def test_forward_mode_raises():
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(attention, tuple(qkv()), tuple(qkv()))


@pytest.mark.slow
def test_it_compiles_without_a_graph_break():
    def model(function, q, k, v, bias):
        return function(q, k, v, bias=[bias], causal=True, scale=0.3)

    ours = torch.compile(partial(model, attention), backend="aot_eager", fullgraph=True, dynamic=True)
    args = [x.requires_grad_() for x in (randn(1, 4, 9, 16), *qkv(keys=11)[1:], randn(9, 11))]
    check_training(partial(model, written_out), *args, compiler=lambda _: ours)


@pytest.mark.parametrize("trains", [False, True])
def test_opcheck(trains):
    op = torch.ops.fusepass.attention.default
    args = [x.requires_grad_(trains) for x in (*qkv(5, 7, heads=1), randn(5, 7))]
    with mock.patch.object(_attention, "_ATTENTION", side_effect=op) as spy, torch.enable_grad():
        attention(*args[:3], bias=args[3], causal=True)
        operands, *rest = spy.call_args.args
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in operands]
        assert set(torch.library.opcheck(op, (leaves, *rest)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": [1.0]}, TypeError, "query must be a tensor"),
        ({"query": torch.zeros(4, 3, 8).double()}, TypeError, "query must be float32"),
        ({"key": torch.zeros(2, 5, 8).half()}, TypeError, "key is torch.float16"),
        ({"key": torch.zeros(2, 5, 8, device="meta")}, ValueError, "key is on meta"),
        ({"key": torch.zeros(8)}, ValueError, "key must be"),
        ({"key": torch.zeros(2, 5, 9)}, ValueError, "key has 9 channels"),
        ({"value": torch.zeros(2, 6, 8)}, ValueError, "value has length 6"),
        ({"value": torch.zeros(2, 5, 257)}, ValueError, "value has 257 channels"),
        ({"query": torch.zeros(3, 3, 8)}, ValueError, "neither broadcast nor form groups"),
        ({"bias": torch.zeros(3, 4)}, ValueError, r"bias of shape \[3, 4\]"),
        ({"bias": torch.zeros(3, 5).bool()}, TypeError, "bias must be float32"),
        ({"mask": torch.zeros(3, 5)}, TypeError, "mask must be boolean"),
        ({"sinks": torch.zeros(3)}, ValueError, "sinks of shape"),
        ({"scale": torch.ones(())}, TypeError, "scale must be a number"),
        ({"scale": math.nan}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"dropout": 1.5}, ValueError, "dropout must be from 0 to 1"),
        ({"window": 3}, ValueError, "window must be"),
        ({"window": (-1, 0)}, ValueError, "window must be"),
        ({"precision": "low"}, ValueError, "precision must be"),
    ],
)
def test_bad_input_names_the_argument(change, error, message):
    good = {"query": torch.zeros(4, 3, 8), "key": torch.zeros(2, 5, 8), "value": torch.zeros(2, 5, 8)}
    with pytest.raises(error, match=message):
        attention(**(good | change))


def test_a_result_without_a_gradient_gives_its_inputs_none():
    class Blocking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: None)

    q = randn(2, 5, 8).requires_grad_()
    with torch.enable_grad():
        Blocking.apply(attention(q, q, q)).sum().backward()
    assert q.grad is None
