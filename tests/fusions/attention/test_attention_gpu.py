"""Attention at sizes, and in modes, that only a GPU has."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.attention import compare, qkv, randn, written_out
from helpers.cases import Scenario
from helpers.layouts import LAYOUTS, laid_out
from helpers.support import BF16, FP16, FP32, check, check_training, forms, through_inductor

import fusepass
from fusepass.ops import attention
from fusepass.tools.measure import median_ms, relative_error

pytestmark = pytest.mark.gpu


def causal(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    return (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(future, -math.inf).softmax(-1) @ v


def extra_bytes(step):
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = step()
    return torch.cuda.max_memory_allocated() - before, results


@pytest.mark.parametrize("force", [True, False])
def test_32768_tokens_train_in_under_a_gigabyte(force):
    q, k, v = (x.requires_grad_() for x in qkv(32768, 32768, 64, 16, BF16))
    fast = torch.compile(causal, backend="fusepass", options={"fusepass.force": force})

    @torch.enable_grad()
    def step():
        result = fast(q, k, v)
        return result, *torch.autograd.grad(result, (q, k, v), torch.ones_like(result))

    extra, (result, d_q, d_k, d_v) = extra_bytes(step)
    print(f"force={force}: {extra / 1e6:.0f} MB beyond the inputs")
    assert extra < 1e9
    with torch.enable_grad():  # the last queries, which alone read the last keys
        head = [x[0, 5].double().detach().requires_grad_() for x in (q[:, :, -200:], k, v)]
        truth = written_out(*head, causal=True)
        gradients = torch.autograd.grad(truth.sum(), head)
    for ours, theirs in zip((result, d_q, d_k, d_v), (truth, *gradients), strict=True):
        assert relative_error(ours[0, 5, -200:], theirs[-200:]) < 6e-3


@pytest.mark.parametrize(("dtype", "dim"), [(BF16, 32), (BF16, 64), (FP16, 128), (BF16, 256), (FP32, 64)])
@pytest.mark.parametrize("train", [False, True])
def test_large_and_ragged_with_a_bias_and_a_data_mask(dtype, dim, train):
    q, k, v = randn(4, 4, 1001, dim, dtype=dtype), *(randn(4, 2, 1300, dim, dtype=dtype) for _ in "kv")
    mask = torch.full((4, 1, 1001, 1300), torch.finfo(dtype).min, device="cuda", dtype=dtype).triu(300)
    mask[1, ..., :400] = torch.finfo(dtype).min
    compare(q, k, v, randn(4, 1001, 1300, dtype=dtype), bias=[mask], train=train)


@pytest.mark.parametrize("shape", [(), (4, 1, 1), (4, 300, 1), (4, 1, 300)], ids=["number", "head", "query", "key"])
@pytest.mark.parametrize("train", [False, True])
def test_a_bf16_scale_and_bias_that_broadcast(shape, train):
    def model(q, k, v, scale, bias):
        return (q @ k.mT * scale + bias).softmax(-1) @ v

    scale, bias = torch.rand(2, *shape, device="cuda", dtype=BF16) / 4
    learned = (x.requires_grad_(train) for x in (*qkv(300, 300, 64, 4, BF16), scale.clone()))
    assert (check_training if train else check)(model, *learned, bias).fused


@pytest.mark.parametrize("train", [False, True])
def test_triangle_attention_builds_no_summed_bias(train):
    def model(q, k, v, pair, mask):
        return (q @ k.mT / 32**0.5 + (mask + pair)).softmax(-1) @ v

    args = [randn(257, 4, 257, 32, dtype=BF16) for _ in "qkv"] + [randn(257, 257, 4, dtype=BF16).permute(2, 0, 1)]
    args = [x.requires_grad_(train) for x in args] + [-1e9 * (randn(257, 1, 1, 257) > 1).to(BF16)]
    fast = through_inductor(model)
    assert forms((check_training if train else check)(model, *args, compiler=lambda _: fast)) == ["Triton: bias, bias"]
    with torch.set_grad_enabled(train):
        assert extra_bytes(lambda: fast(*args))[0] < 4 * args[0].nbytes


@pytest.mark.parametrize("train", [False, True])
def test_fp32_does_not_drift_over_many_keys(train):
    q, k, v = qkv(512, 65536, 64, 1)
    compare(q, k, v.abs(), train=train)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_gradients_stay_finite_at_huge_scores(dtype):
    q, k, v = qkv(200, 200, 64, dtype=dtype)
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(attention(q * 1e6, k * 1e6, v.requires_grad_()).sum(), v)
    torch.testing.assert_close(gradient.float().sum(-2), torch.full((1, 2, 64), 200.0, device="cuda"))


def test_a_data_mask_saves_the_time_of_the_blocks_that_it_removes():
    q, k, v = qkv(8192, 8192, 64, 16, BF16)
    i = torch.arange(8192, device="cuda")
    sparse = ((i[:, None] - i).abs() < 256) | (i < 64)
    assert median_ms(lambda: attention(q, k, v, mask=sparse)) < 0.6 * median_ms(lambda: attention(q, k, v))


@pytest.mark.gigabytes(10)
def test_offsets_past_32_bits_and_many_heads():
    q, k, v = qkv(40, 40, 16, 70000, BF16)
    compare(q, k, v, train=False)
    wide = torch.empty(2**31 + 2**27, device="cuda", dtype=BF16).as_strided((33, 16), (2**26, 1)).normal_()
    assert torch.equal(attention(wide, wide, wide), attention(*[wide.contiguous()] * 3))


def test_the_gradients_have_the_same_bits_on_every_run():
    args = [x.requires_grad_() for x in (*(randn(64, 4, 256, 32, dtype=BF16) for _ in "qkv"), randn(4, 256, 256))]
    with torch.enable_grad():
        first, second = (torch.autograd.grad(attention(*args[:3], bias=args[3]).sum(), args) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_dropout_under_cuda_graphs_draws_again_and_follows_the_seed():
    def model(q, v):
        return F.dropout((q @ q.mT).softmax(-1), 0.5) @ v

    q, v = randn(64, 16) / 4, torch.eye(64, device="cuda").requires_grad_()
    fast, results = torch.compile(model, backend="fusepass", mode="reduce-overhead"), []
    with fusepass.record() as report, torch.enable_grad():
        for step in range(6):
            if step in (3, 5):
                torch.manual_seed(7)
            weights = fast(q, v)
            results.append(weights.detach().clone())
            torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], results[-1].t())
    assert forms(report) == ["Triton: dropout"]
    assert torch.equal(results[3], results[5]) and not torch.equal(results[3], results[4])


def test_cuda_graphs_replay_with_new_masks_and_ranges():
    def model(q, k, v, keep):
        return (q @ k.mT / 8).masked_fill(~keep, -math.inf).softmax(-1) @ v

    fast = torch.compile(model, backend="fusepass", mode="reduce-overhead")
    for step in range(5):
        q, k, v = qkv(2048, 2048, 64, 4)
        keep = torch.arange(2048, device="cuda") < 300 * (step + 1)
        check(model, q, k, v * (1e6 if step == 3 else 1), keep, compiler=lambda _: fast)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_causal_half_precision_goes_to_sdpa(mode):
    args = [x.requires_grad_() for x in qkv(1024, 1024, 128, 16, BF16)]
    report = check_training(causal, *args, compiler=lambda model: torch.compile(model, backend="fusepass", mode=mode))
    assert forms(report) == ["SDPA: causal"]


@pytest.mark.parametrize(("dim", "length"), [(40, 1024), (128, 1024), (160, 2048), (256, 2048)])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sdpa_keeps_the_contract_at_every_width(dim, length, dtype):
    args = [randn(2, 8, length, dim, dtype=dtype).requires_grad_() for _ in "qkv"]
    report = check_training(causal, *args, compiler=partial(torch.compile, backend="fusepass"))
    assert forms(report) == ["SDPA: causal"]


@pytest.mark.parametrize(("dim", "dtype"), [(96, FP16), (128, BF16), (200, BF16), (256, BF16)])
def test_wide_heads_with_padded_keys(dim, dtype):
    """They have tiles of their own. One sequence is all padding."""

    def model(q, k, v, padding):
        return (q @ k.mT / 16 + padding).softmax(-1) @ v

    args = [randn(4, 4, 1100, dim, dtype=dtype).requires_grad_() for _ in "qkv"]
    beyond = torch.arange(1100, device="cuda") >= torch.tensor([1100, 700, 64, 0], device="cuda").view(4, 1, 1, 1)
    padding = beyond.to(dtype) * torch.finfo(dtype).min
    assert check_training(model, *args, padding).fused and check(model, *args, padding).fused


@pytest.mark.parametrize(("length", "dim", "scale"), [(256, 64, 0.125), (333, 40, 0.125), (333, 64, 4.0)])
def test_many_plain_heads_of_middling_length(length, dim, scale):
    """They have tiles of their own. The large scale makes the unshifted softmax start again."""
    args = [randn(16, 8, length, dim, dtype=BF16) for _ in "qkv"]
    assert forms(check(lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v, *args)) == ["Triton: plain"]


@pytest.mark.parametrize("keys", [100, 1000])
def test_one_query_trains(keys):
    def model(q, k, v):
        return (q @ k.mT / 8).softmax(-1) @ v

    args = [x.requires_grad_() for x in qkv(1, keys, 64, 8, BF16)]
    assert len(check_training(model, *args, compiler=partial(torch.compile, backend="fusepass")).fused) == 1


def test_sdpa_is_never_handed_a_misaligned_input():
    fast, memory = torch.compile(causal, backend="fusepass"), randn(3, 8 * 1024 * 64 + 8, dtype=BF16)
    for start in (0, 1):
        args = [row[start : start - 8].view(1, 8, 1024, 64) for row in memory]
        assert relative_error(fast(*args), causal(*(x.double() for x in args))) < 4e-3


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_sdpa_takes_a_gradient_in_any_layout(layout):
    scenario = Scenario("attention", causal, None, partial(qkv, 1024, 1024, 64, 8, BF16))
    tensors = [x.view(2, 4, 1024, 64) for x in scenario.tensors()]
    with fusepass.record() as report:
        fast = torch.compile(causal, backend="fusepass")
        for place in ("plain", layout):
            scenario.check(fast, tensors, lambda gradient, place=place: laid_out(gradient, place))
    assert len(report.fused) == 1


def test_two_sdpa_sites_whose_gradients_differ_in_layout():
    def model(q, k, v):
        return causal(q, k, v).sin(), causal(v, q, k).transpose(1, 2).flatten(2).sin()

    args = [randn(2, 4, 1024, 64, dtype=BF16).requires_grad_() for _ in "qkv"]
    assert len(check_training(model, *args, compiler=partial(torch.compile, backend="fusepass")).fused) == 2


def test_inductor_leaves_a_softmax_over_the_queries_alone():
    def model(q, k, v):
        return (q @ k.transpose(-2, -1) / 4.0).softmax(-2) @ v

    assert not check(model, *qkv(64, 64, 64, 4, BF16), compiler=through_inductor).fused
