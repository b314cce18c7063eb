"""Calls of scaled_dot_product_attention. They keep its meaning, which the math backend defines."""

import math
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.attention import sdpa
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_training, forms, rewritten, through_inductor
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass.kernels.attention.call import Call
from fusepass.kernels.attention.summary import summarize
from fusepass.patterns.attention import profitability

by_default = partial(rewritten, force=False)


def calling(**settings):
    return lambda *tensors: sdpa(*tensors, **settings)


def randn(*shape, dtype=FP32, train=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(train)


def qkv(queries=9, keys=11, outer=(2, 4), kv=None, dim=16, **settings):
    shapes = (outer, queries), *((own, keys) for own in kv or (outer, outer))
    return [randn(*own, length, dim, **settings) for own, length in shapes]


def keeping(*shape):
    """A mask whose third row, if it has one, keeps no key."""
    keep = torch.rand(shape, device=DEVICE) < 0.7
    keep[..., 0], keep[..., 2:3, :] = True, False
    return keep


def added(keep, number=-math.inf, dtype=FP32):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, number)


def padded(*lengths, keys=11):
    """On the left, so that under a causal mask the first queries have no key."""
    return torch.arange(keys, device=DEVICE) >= keys - torch.tensor(lengths, device=DEVICE)[:, None]


def built(window=None):
    def model(q, k, v, keep):
        i, j = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        near = i[:, None] >= (0 if window == "none" else j)
        near = near & (i[:, None] - j < window) if isinstance(window, int) else near
        k, v = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v))
        return sdpa(q, k, v, near & keep[:, None, None]).transpose(1, 2).contiguous()

    return model


GROUPED = {"kv": [(2, 2)] * 2}
CALLS = {  # the model, the sizes, what makes its other arguments, and the form
    "plain": (calling(), {}, list, "plain"),
    "a row without a key": (calling(), {}, lambda: [keeping(2, 1, 9, 11)], "mask"),
    "a row of -inf": (calling(), {}, lambda: [added(keeping(9, 11))], "bias"),
    "causal with more keys": (calling(is_causal=True), {}, list, "causal"),
    "causal with more queries": (calling(is_causal=True), {"queries": 14}, list, "causal"),
    "one query": (calling(), {"queries": 1}, lambda: [padded(0, 5)[:, None, None]], "mask"),
    "a scale of zero": (calling(scale=0.0), {}, lambda: [keeping(9, 11)], "mask"),
    "a negative scale": (calling(scale=-0.3, is_causal=True), {}, list, "causal"),
    "groups": (calling(enable_gqa=True), GROUPED, lambda: [keeping(2, 4, 9, 11)], "mask"),
    "K and V in other groups": (calling(enable_gqa=True), {"kv": [(2, 1), (2, 2)]}, list, "plain"),
    "two axes": (calling(), {"outer": ()}, lambda: [keeping(9, 11)], "mask"),
    "five axes": (calling(), {"outer": (2, 3, 2)}, lambda: [randn(3, 1, 9, 11, train=True)], "bias"),
    "broadcast batches": (calling(), {"outer": (1, 4), "kv": [(3, 4), (4,)]}, list, "plain"),
    "built, causal": (built(), GROUPED, lambda: [padded(11, 6)], "causal, mask"),
    "built, a window": (built(3), GROUPED, lambda: [padded(11, 6)], "window, mask"),
    "built, only padding": (built("none"), GROUPED, lambda: [padded(0, 6)], "mask"),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_result_and_the_gradients(name):
    model, sizes, others, form = CALLS[name]
    assert forms(check_training(model, *qkv(**sizes, train=True), *others())) == [f"Triton: {form}"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16])
@pytest.mark.parametrize("name", CALLS)
def test_inference_on_the_paths_for_large_calls(name, dtype, as_if_large):
    model, sizes, others, form = CALLS[name]
    others = [x.detach().to(dtype) if x.is_floating_point() else x for x in others()]
    assert forms(check(model, *qkv(**sizes, dtype=dtype), *others)) == [f"Triton: {form}"]


def saved_in_fp32(model, *args):
    """The result, and whether a tensor of its size was saved in float32."""
    saved = []
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = rewritten(model)(*args)
    return result, any(x.dtype == FP32 and x.numel() == result.numel() for x in saved)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(FP16, marks=pytest.mark.slow)])
def test_the_backward_reads_the_rounded_result_where_eagers_does(dtype):
    tensors = *qkv(dtype=dtype, train=True), keeping(9, 11)
    assert check_training(calling(), *tensors).fused and not saved_in_fp32(calling(), *tensors)[1]


@pytest.mark.slow
def test_after_the_math_backend_the_result_may_be_overwritten():
    q, k, v = qkv(outer=(1, 2, 2), dtype=BF16, train=True)
    result, has_copy = saved_in_fp32(calling(), q, k, v, keeping(9, 11))
    result.detach().zero_()
    assert has_copy and torch.autograd.grad(result, q, torch.ones_like(result))[0].any()


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [rewritten, through_inductor])
@pytest.mark.parametrize("inside", [False, True])
def test_a_copy_of_the_result_may_be_overwritten(compiler, inside):
    def model(*tensors):
        result = sdpa(*tensors).transpose(1, 2).clone(memory_format=torch.contiguous_format)
        return result.mul_(2) if inside else result

    def overwriting(function):
        return lambda *tensors: (lambda result: result if inside else result.mul_(2))(function(*tensors))

    tensors = *qkv(dtype=BF16, train=True), keeping(9, 11)
    assert check_training(overwriting(model), *tensors, compiler=lambda _: overwriting(compiler(model))).fused


def test_a_row_without_a_key_gives_zeros_in_split_kv(launches, monkeypatch):
    monkeypatch.setattr("fusepass.kernels.runtime.launch_plan.processors", lambda device: 132)
    tensors = *qkv(1, 600, (2, 1)), padded(0, 300, keys=600)[:, None, None]
    assert check(calling(), *tensors).fused and "fusepass_attention_combine" in launches


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_a_row_of_the_lowest_number(dtype):
    """In float32 it swallows the scores. In float16 it only shifts them."""
    assert check(calling(), *qkv(dtype=dtype), added(keeping(9, 11), torch.finfo(dtype).min, dtype)).fused


def test_two_masks_whose_sum_overflows_in_float16_only_shift_a_row():
    """As in float64. Eager's sum is −inf, which gives zeros."""
    q, k, v = qkv(dtype=FP16)
    rows, keys = (torch.full(shape, torch.finfo(FP16).min, device=DEVICE, dtype=FP16) for shape in ((9, 1), (11,)))
    result = rewritten(lambda *x: sdpa(*x[:3], x[3] + x[4]))(q, k, v, rows, keys)
    truth = sdpa(q.double(), k.double(), v.double(), rows.double() + keys.double())
    assert (result - truth).norm() < 2**-6 * truth.norm()  # float32's step at such scores


@pytest.mark.parametrize("is_built", [False, True])
def test_autocast_makes_minus_infinity_of_float32s_lowest_number(is_built):
    lowest, keep = torch.finfo(FP32).min, padded(0, 6)[:, None, None]
    model = (lambda *x: sdpa(*x[:3], added(x[3], lowest))) if is_built else calling()
    with torch.autocast(DEVICE, BF16), fusepass.record() as report:
        result = rewritten(model)(*qkv(), keep if is_built else added(keep, lowest))
    assert report.fused and result.dtype == BF16 and not result[0].any() and result[1].any()


def test_a_cast_there_and_back_makes_minus_infinity_too():
    mask = added(padded(0, 6)[:, None, None], torch.finfo(FP32).min)
    with fusepass.record() as report:
        result = rewritten(lambda *x: sdpa(*x[:3], x[3].bfloat16().float()))(*qkv(dtype=BF16), mask)
    assert report.fused and not result[0].any() and result[1].any()


@pytest.mark.parametrize(
    ("number", "train", "form"),
    [(-3.4e38, False, "bias, mask"), (-math.inf, True, "bias, mask"), (-3.4e38, True, "bias"), (-9.0, False, "bias")],
)
def test_a_bias_and_a_mask_are_taken_apart_where_that_is_exact(number, train, form):
    def model(q, k, v, bias, keep):
        return sdpa(q, k, v, torch.where(keep[:, None, None], bias, number).contiguous())

    tensors = *qkv(train=train), randn(1, 4, 9, 11, train=train), padded(0, 6)
    assert forms((check_training if train else check)(model, *tensors)) == [f"Triton: {form}"]


@pytest.mark.slow
def test_training_reads_a_bias_whose_heads_are_adjacent_along_its_keys(monkeypatch):
    strides, real = [], Call.__init__

    def noting(call, *args):
        real(call, *args)
        strides.append(call.aux[0].strides[-1])

    monkeypatch.setattr(Call, "__init__", noting)
    tensors = *qkv(7, 13, train=True), randn(2, 7, 13, 4, train=True)
    assert check_training(lambda *x: sdpa(*x[:3], x[3].permute(0, 3, 1, 2)), *tensors).fused and strides == [1, 1]


@pytest.mark.slow
def test_under_autocast_the_sites_gradients_are_summed_in_float32():
    """The last site's comes first. In bfloat16 it would swallow the others."""

    def model(q, k, v):
        return sum(sdpa(q, k, v).float() * weight for weight in [2**-9] * 16 + [1])

    assert check_training(model, *qkv(outer=(1, 1), train=True), mode=partial(torch.autocast, DEVICE, BF16)).fused


def test_symbolic_sizes_compile_once_and_a_new_scale_is_seen():
    fast = rewritten(lambda q, k, v, keep, scale: sdpa(q, k, v, keep, scale=scale), dynamic=True)
    for n, scale, count in ((9, 0.3, 1), (13, 0.3, 0), (13, 0.7, 1)):
        tensors = *qkv(n, n + 2, (3, 5)), keeping(n, n + 2)
        with fusepass.record() as report:
            torch.testing.assert_close(fast(*tensors, scale), sdpa(*tensors, scale=scale))
        assert len(report.fused) == count


@pytest.mark.parametrize("rate", [0.3, 1.0])
def test_dropout(rate):
    q, v = randn(2, 4, 32, 32), torch.eye(32, device=DEVICE).repeat(2, 4, 1, 1)
    with fusepass.record() as report:
        kept = rewritten(calling(dropout_p=rate, scale=0.01))(q, q.clone(), v)
    assert forms(report) == ["Triton: dropout"] and abs(kept.eq(0).float().mean() - rate) < 0.03
    torch.testing.assert_close(kept * (1 - rate), sdpa(q, q, v, scale=0.01) * kept.ne(0))


def reasons(model, *args, compiler=rewritten):
    report = check(model, *args, compiler=compiler)
    assert not report.fused
    return [site.reason for site in report.declined]


def test_values_that_share_their_dropped_weights_keep_sharing_them():
    q, k, v = qkv(outer=(1, 2))
    with fusepass.record() as report:
        first, second = rewritten(calling(dropout_p=0.5))(q, k, v.repeat(2, 1, 1, 1))
    assert torch.equal(first, second) and "several values" in report.declined[0].reason


@torch.library.custom_op("namesake::scaled_dot_product_attention", mutates_args=())
def namesake(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    return query * 2


namesake.register_fake(lambda query, key, value: torch.empty_like(query))


def test_only_torchs_own_op_is_taken():
    assert not reasons(lambda *tensors: torch.ops.namesake.scaled_dot_product_attention(*tensors), *qkv())
    op = torch.ops.aten.scaled_dot_product_attention
    assert len(check(lambda q, k, v: op(op.default(q, k, v), value=v, key=k), *qkv()).fused) == 2


def test_a_named_backend_is_kept_and_only_where_it_is_named():
    def model(q):
        with sdpa_kernel(SDPBackend.MATH):
            q = checkpoint(sdpa, q, q, q, use_reentrant=False)
        return sdpa(q, q, q)

    report = check(model, randn(2, 4, 9, 16))
    assert len(report.fused) == 1 and ["sdpa_kernel" in site.reason for site in report.declined] == [True]
    with sdpa_kernel(SDPBackend.MATH):
        assert "sdpa_kernel" in reasons(calling(), *qkv())[0]


@pytest.mark.parametrize(
    ("model", "tensors", "words"),
    [
        (calling(), partial(qkv, keys=1), "only one key"),
        (calling(), partial(qkv, keys=0), "empty"),
        (calling(), partial(qkv, dim=264), "wider than 256"),
        (calling(), partial(qkv, dtype=torch.float64), "float64"),
        (calling(enable_gqa=True), partial(qkv, outer=(1, 6), kv=[(1, 2), (1, 3)]), "different groups"),
        (torch.vmap(calling()), qkv, "transformed"),
    ],
)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_every_call_that_stays_has_a_row(model, tensors, words):
    assert [words in reason for reason in reasons(model, *tensors())] == [True]


@pytest.mark.parametrize("causal", [False, True])
def test_torchs_kernel_keeps_a_call_without_a_mask(causal):
    found = reasons(calling(is_causal=causal), *qkv(64, 64, dim=64, dtype=BF16), compiler=by_default)
    assert found == ["torch's own kernel is level with ours, or ahead"]


@pytest.mark.parametrize(("dim", "words"), [(16, "needs 4,194,304 scores"), (136, "spill")])
def test_and_a_small_or_wide_call_in_float32(dim, words):
    assert words in reasons(calling(), *qkv(dim=dim), compiler=by_default)[0]


def test_off_hopper_only_masks_and_the_math_backend_are_taken(monkeypatch):
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: False)
    monkeypatch.setattr(profitability, "is_unmeasured", lambda device: True)
    assert "not been timed" in reasons(calling(), *qkv(), compiler=by_default)[0]
    assert forms(check(calling(), *qkv(), keeping(9, 11), compiler=by_default)) == ["Triton: mask"]
    assert forms(check(calling(), *qkv(outer=(2, 2, 2)), compiler=by_default)) == ["Triton: plain"]


def blocks(queries=150, keys=200):
    """Clear blocks, removed ones, edges, and rows without a key."""
    ahead = torch.arange(keys, device=DEVICE) - torch.arange(queries, device=DEVICE)[:, None]
    keep = (ahead <= 70) & (torch.arange(queries, device=DEVICE)[:, None] % 140 != 139)
    return torch.stack([keep, keep & (ahead > -40)])[:, None]


@pytest.mark.parametrize("kind", ["boolean", *(pytest.param(k, marks=pytest.mark.slow) for k in ("added", "banded"))])
def test_layers_and_kernels_share_one_pass_over_a_mask(kind, as_if_large, launches):
    def model(q, k, v, mask):
        if kind == "banded":
            mask = ~mask & torch.ones(150, 200, dtype=torch.bool, device=q.device).tril(20)
        return sdpa(sdpa(q, k, v, mask), k, v, mask)

    mask = {"boolean": blocks(), "added": added(blocks()), "banded": ~blocks()}[kind]
    report = check_training(model, *qkv(150, 200, (2, 2), train=True), mask)
    assert len(report.fused) == 2 and launches.count("fusepass_attention_mask_summary") == 1
    assert launches.count("fusepass_attention_block_list") == 14  # a layer's three kernels in both forms, and a rerun
    assert "fusepass_attention_block_mask" not in launches


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(33, 9), (5, 31), (70, 32), (40, 65), (129, 290)])
@pytest.mark.parametrize("inverted", [False, True])
def test_a_packed_mask_of_any_size_and_order(queries, keys, inverted, as_if_large, launches):
    """The mask is read again for the gradient of the bias."""

    def model(q, k, v, bias, mask):
        return (q @ k.mT + bias).masked_fill(mask if inverted else ~mask, -1e30).softmax(-1) @ v

    tensors = *qkv(queries, keys, (2, 1), train=True), randn(keys, train=True), keeping(2, 1, keys, queries).mT
    assert check_training(model, *tensors).fused and "fusepass_attention_mask_summary" in launches


@pytest.mark.parametrize(("first", "keys"), [(0, 272), (16, 16), (1, 272), (0, 270)])
@pytest.mark.parametrize("inverted", [False, True])
def test_the_bits_of_a_mask_with_aligned_rows_or_without(first, keys, inverted):
    """Any byte but 0 is true."""
    data = torch.randint(256, (2, 40, 288), dtype=torch.uint8, device=DEVICE) * (randn(2, 40, 288) > 0)
    data[0, :, :96], data[1, :, 200:] = 0, 128
    summary, packed = summarize([data.view(torch.bool)[..., first : first + keys]], False, inverted)
    keep = (data[..., first : first + keys] != 0) != inverted
    bits = (packed.mT[..., None] >> torch.arange(32, device=DEVICE) & 1).flatten(-2)
    assert torch.equal(bits[..., :keys].bool(), keep) and not bits[..., keys:].any()
    keeps, touches = (F.max_pool2d(x.float(), 32, ceil_mode=True) for x in (keep, ~keep))
    assert torch.equal(summary.float(), keeps + 2 * touches)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1.0, 0.3, 0.0])
def test_the_backward_reads_the_packed_mask_and_no_copy(budget, as_if_large):
    q, keep = randn(2, 2, 40, 16, train=True), keeping(2, 1, 40, 40)

    def model(q, keep):
        return sdpa(q, q, q, keep)

    def gradient(function, keep):
        loss = function(q, keep).sin().sum()
        keep.data.fill_(True)
        return torch.autograd.grad(loss, q)

    with torch.enable_grad(), torch._functorch.config.patch(activation_memory_budget=budget):
        found, codes = run_and_get_code(gradient, through_inductor(model), keep.clone())
        torch.testing.assert_close(found, gradient(model, keep.clone()))
    assert "attention_mask_summary.default.directly(" in codes[0] and "fusepass.copy" not in "".join(codes)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.int32])
@pytest.mark.parametrize(
    "model", [lambda q, k, v, x: sdpa(q, k, v, x.to(q.dtype)), lambda q, k, v, x: (q @ k.mT + x).softmax(-1) @ v]
)
def test_booleans_and_integers_that_are_added_are_no_mask(model, dtype, as_if_large):
    ones = (torch.arange(100, device=DEVICE) < 64).repeat(70, 1).to(dtype)
    assert forms(check(model, *qkv(70, 100, (1, 2)), ones)) == ["Triton: bias"]


@pytest.mark.slow
def test_through_inductor_with_symbolic_lengths(as_if_large):
    fast = through_inductor(calling(), dynamic=True)
    for n, count in ((70, 1), (100, 0)):
        tensors = *qkv(n, n + 30, (2, 3), train=True), blocks(n, n + 30)
        assert len(check_training(calling(), *tensors, compiler=lambda _: fast).fused) == count


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.to(DEVICE), call

    def forward(self, *args):
        return self.call(self.layer, *args)


def future(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)


@pytest.mark.parametrize(
    ("masks", "form"),
    [
        (lambda x, pad: {"key_padding_mask": pad}, "mask"),
        (lambda x, pad: {"attn_mask": future(x), "is_causal": True}, "causal"),
        (lambda x, pad: {"attn_mask": future(x), "key_padding_mask": pad}, "causal, mask"),
    ],
)
def test_multihead_attention_without_its_weights(masks, form):
    def call(layer, x, pad):
        return layer(x, x, x, need_weights=False, **masks(x, pad))[0]

    model = Calling(nn.MultiheadAttention(32, 2, batch_first=True), call)
    assert forms(check_training(model, randn(2, 11, 32, train=True), ~padded(11, 6))) == [f"Triton: {form}"]


@pytest.mark.parametrize(
    ("settings", "masks", "form"),
    [
        ({}, lambda x, pad: {}, "plain"),
        (
            {"norm_first": True, "activation": "gelu"},
            lambda x, pad: {"src_key_padding_mask": pad},
            "mask; norm, Q, K, V",
        ),
        ({}, lambda x, pad: {"src_mask": future(x)}, "causal"),
    ],
)
def test_the_encoder_layers_fast_path(settings, masks, form):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True, **settings).eval()
    model = Calling(layer, lambda layer, x, pad: layer(x, **masks(x, pad)))
    assert forms(check(model, randn(3, 11, 32), ~padded(11, 6, 0)), "attention") == [f"Triton: {form}"]


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
def test_the_encoder_layer_keeps_its_dtype_under_autocast(inside):
    def call(layer, x):
        with torch.autocast(DEVICE, BF16) if inside else nullcontext():
            return layer(x)

    model, x = Calling(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True).eval(), call), randn(3, 11, 32)
    with torch.no_grad(), nullcontext() if inside else torch.autocast(DEVICE, BF16):
        torch.testing.assert_close(rewritten(model)(x), model(x), atol=0.05, rtol=0.05)
