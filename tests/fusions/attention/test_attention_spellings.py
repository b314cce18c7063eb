"""Ways to write attention. Each must fuse in the form that is named, and match eager in values and gradients."""

import math
from functools import partial

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.layouts import LAYOUTS, laid_out
from helpers.support import BF16, DEVICE, FP16, FP32, check, check_training, forms, rewritten, through_inductor
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass._torch import dynamo_graph
from fusepass.backend import driver
from fusepass.graph.trace.shadow import called_names
from fusepass.kernels.attention import launch
from fusepass.options import Options
from fusepass.patterns.attention import profitability

LOW = torch.finfo(FP32).min
QKV = (1, 2, 9, 16), (1, 2, 11, 16), (1, 2, 11, 16)
SQUARE = ((1, 2, 9, 16),) * 3
CASES = {}


def spelling(form, *shapes, train=False):
    def register(function):
        CASES[function.__name__] = function, shapes or QKV, form, train
        return function

    return register


def tensors(shapes, dtype=FP32, train=False):
    return [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(train) for shape in shapes]


def grid(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


@spelling("plain", (9, 16), (11, 16), (11, 8))
def two_matrices_with_no_scale(q, k, v):
    return torch.mm(torch.mm(q, k.t()).softmax(1), v)


@spelling("plain", train=True)
def scales_on_both_q_and_k(q, k, v):
    return ((q * 0.5) @ (k / torch.sqrt(torch.tensor(4.0))).mT * -1).softmax(-1) @ v


@spelling("plain", (2, 16, 9), (2, 16, 11), (2, 24, 11), train=True)
def channels_first(q, k, v):
    return torch.einsum("bts,bcs->bct", torch.einsum("bct,bcs->bts", q, k).softmax(-1), v).contiguous()


@spelling("plain")
def transposed_throughout(q, k, v):
    return (v.mT @ (k @ q.mT).softmax(-2)).mT


@spelling("plain", (1, 9, 96))
def einops_from_one_projection(x):
    q, k, v = einops.rearrange(x, "b n (three h d) -> three (b h) n d", three=3, h=2)
    weights = einops.einsum(q, k, "b i d, b j d -> b i j").mul_(0.25).softmax(-1)
    return einops.rearrange(weights @ v, "(b h) n d -> b n (h d)", h=2)


@spelling("plain", (2, 9, 16), (2, 11, 16), (2, 11, 16))
def baddbmm_with_beta_zero_reads_nothing(q, k, v):
    junk = q.new_full((2, 9, 11), math.nan)
    return torch.bmm(torch.baddbmm(junk, q, k.mT, beta=0, alpha=0.3).softmax(-1), v)


@spelling("bias", (2, 9, 16), (2, 11, 16), (2, 11, 16), (2, 1, 11), train=True)
def baddbmm_with_a_bias(q, k, v, bias):
    return torch.bmm(bias.baddbmm(q, k.mT, beta=0.5, alpha=0.3).softmax(-1), v)


@spelling("bias, bias", *QKV, (9, 11), (2, 1, 11), train=True)
def alpha_and_a_scale_after_the_biases(q, k, v, first, second):
    return (torch.sub(first, torch.add(q @ k.mT, second, alpha=3), alpha=0.5) / 2).softmax(-1) @ v


@spelling(
    "bias, bias", (1, 3, 2, 5, 16), (1, 3, 2, 5, 16), (1, 3, 2, 5, 16), (1, 3, 1, 1, 5), (1, 1, 2, 5, 5), train=True
)
def biases_summed_ahead(q, k, v, mask, pair):
    return (q @ k.mT + (mask + pair)).softmax(-1) @ v


@spelling("bias", *QKV, (9, 11))
def an_added_boolean_adds_one(q, k, v, x):
    return (q @ k.mT + (x > 0)).softmax(-1) @ v


@spelling("bias", (1, 9, 2, 16), (1, 9, 2, 16), (1, 9, 2, 16), (1, 9, 9, 4), (2, 4))
def a_pair_bias_from_a_product_with_heads_last(q, k, v, z, weight):
    scores = F.linear(z, weight) + torch.einsum("bihd,bjhd->bijh", q, k)
    return torch.einsum("bijh,bjhd->bihd", scores.softmax(2), v)


@spelling("tensor scale, bias, tensor scale", *QKV, (2, 1, 1), (9, 11), (9, 1), train=True)
def learned_temperatures(q, k, v, temperature, bias, divisor):
    return ((q @ k.mT * temperature + bias) / divisor.exp()).softmax(-1) @ v


@spelling("bias, soft cap, mask", *QKV, (9, 11), train=True)
def a_soft_cap_after_a_bias(q, k, v, bias):
    return torch.where(bias > -1, 2 * torch.tanh((q @ k.mT + bias) / 2), -1e9).softmax(-1) @ v


@spelling("mask, bias", *QKV, (9, 11), train=True)
def a_mild_fill_and_then_a_bias(q, k, v, bias):
    return ((q @ k.mT).masked_fill_(bias > 0, -2.0) * 0.5 + bias).softmax(-1) @ v


@spelling("mask, bias", *QKV, (9, 11), (), train=True)
def a_fill_value_that_is_data(q, k, v, x, value):
    return torch.where(x > 0, value, q @ k.mT).softmax(-1) @ v


@spelling("plain", (1, 4, 9, 16), (1, 2, 11, 16), (1, 2, 11, 16), train=True)
def groups_by_repeat_interleave(q, k, v):
    return (q @ k.repeat_interleave(2, 1).mT).softmax(-1) @ v.repeat_interleave(2, 1)


@spelling("plain", (1, 2, 2, 9, 16), (1, 2, 11, 16), (1, 2, 11, 16))
def groups_by_einsum(q, k, v):
    return torch.einsum("bhgij,bhjd->bhgid", torch.einsum("bhgid,bhjd->bhgij", q, k).softmax(-1), v)


@spelling("plain", (9, 16), (2, 1, 11, 16), (2, 2, 11, 16), train=True)
def learned_queries_and_keys_shared_without_their_values(q, k, v):
    return (q @ k.expand(2, 2, 11, 16).mT).softmax(-1) @ v


@spelling("bias", (1, 4, 1, 16), (1, 1, 11, 16), (1, 1, 11, 16), (1, 1, 1, 11))
def one_query(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


@spelling("plain", train=True)
def a_softmax_by_hand(q, k, v):
    scores = q @ k.mT
    powers = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return powers / powers.sum(-1)[..., None] @ v


@spelling("plain")
def the_exp_of_log_softmax_and_eval_dropout(q, k, v):
    return F.dropout((q @ k.mT).log_softmax(-1).exp(), 0.3, training=False) @ v


@spelling("plain", (2, 8, 2, 3), (2, 8, 2, 3), (2, 8, 2, 3), train=True)
def queries_and_keys_over_two_axes(q, k, v):
    scores = torch.einsum("bchw,bcyx->bhwyx", q, k).contiguous() / 3
    return torch.einsum("bhwyx,bcyx->bchw", scores.view(2, 2, 3, 6).softmax(-1).view(2, 2, 3, 2, 3), v)


@spelling("mask, causal", *SQUARE, (9,), train=True)
def two_huge_fills_stay_apart(q, k, v, x):
    i, j = grid(q, k)
    return (q @ k.mT / 8).masked_fill((x > 0) | (j < 2), LOW / 2).masked_fill(j > i, LOW).softmax(-1) @ v


@spelling("plain")
def a_scale_from_numpy(q, k, v):
    return (q @ k.mT / np.sqrt(q.shape[-1])).softmax(-1) @ v


@spelling("sinks", *QKV, (2,), train=True)
def a_sink_in_front(q, k, v, sinks):
    return torch.cat([sinks.view(1, 2, 1, 1).expand(1, 2, 9, 1), q @ k.mT], -1).softmax(-1)[..., 1:] @ v


@spelling("causal", *SQUARE)
def causal_by_an_added_triangle(q, k, v):
    return (q @ k.mT + torch.empty(9, 9, device=q.device).fill_(-math.inf).triu_(1)).softmax(-1) @ v


@spelling("causal", *SQUARE)
def causal_by_arithmetic(q, k, v):
    return (q @ k.mT - 1e4 * (1 - torch.ones(9, 9, device=q.device).tril()[None, None])).softmax(-1) @ v


@spelling("causal")
def causal_sliced_from_a_larger_triangle(q, k, v):
    keep = torch.tril(torch.ones(32, 32, dtype=torch.bool, device=q.device)).view(1, 1, 32, 32)[:, :, 2:11, :11]
    return torch.where(keep, q @ k.mT, torch.full([], LOW, device=q.device)).softmax(-1) @ v


@spelling("causal", train=True)
def causal_with_rows_that_keep_nothing(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT).masked_fill(i - 3 < j, LOW).softmax(-1) @ v


@spelling("window")
def a_transposed_triangle(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(11, 9, device=q.device).triu(1).t().bool(), -math.inf).softmax(-1) @ v


@spelling("window")
def a_window_by_two_comparisons(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT).masked_fill((j > i + 1) | ~(i - j < 4), -math.inf).softmax(-1) @ v


@spelling("window")
def a_window_by_distance(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT).masked_fill((i - j).abs() > 2, -1e9).softmax(-1) @ v


@spelling("causal, mask", *QKV, (11,), (9, 1))
def causal_and_two_paddings(q, k, v, keys, queries):
    i, j = grid(q, k)
    keep = (j <= i) & (keys > -0.5) & ~(queries > 1)
    return (q @ k.mT + torch.zeros(9, 11, device=q.device).masked_fill(keep.logical_not(), LOW)).softmax(-1) @ v


@spelling("mask")
def what_lies_outside_a_window_is_no_band(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT).masked_fill((i - j).abs() < 2, -math.inf).softmax(-1) @ v


@spelling("mask")
def a_steeper_line_is_no_band(q, k, v):
    i, j = grid(q, k)
    return (q @ k.mT).masked_fill(j > i + i, -math.inf).softmax(-1) @ v


@spelling("mask", *SQUARE)
def a_triangle_that_was_written_to_is_data(q, k, v):
    future = torch.ones(9, 9, dtype=torch.bool, device=q.device).triu(1)
    future[:, :4] = False
    return (q @ k.mT).masked_fill(future, -math.inf).softmax(-1) @ v


@spelling("mask", (9, 9, 16), (9, 9, 16), (9, 9, 16))
def a_triangle_over_heads_and_keys_is_data(q, k, v):
    return (q @ k.mT).masked_fill(torch.ones(9, 9, device=q.device).triu(1).bool()[:, None], LOW).softmax(-1) @ v


@pytest.mark.parametrize("name", CASES)
def test_spelling(name):
    function, shapes, form, train = CASES[name]
    report = (check_training if train else check)(function, *tensors(shapes, train=train))
    assert forms(report) == [f"Triton: {form}"] and not report.declined


def causal(q, k, v):
    i, j = grid(q, k)
    scores = (q @ k.mT / math.sqrt(q.shape[-1])).masked_fill(j > i + (k.shape[-2] - q.shape[-2]), -math.inf)
    return (scores.softmax(-1, dtype=FP32).to(v.dtype) @ v).transpose(1, 2).flatten(2)


def widened_scores(q, k, v):
    return (q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v


def all_widened(q, k, v):
    return ((q.float() @ k.float().mT / 4).softmax(-1) @ v.float()).to(v.dtype)


@pytest.mark.parametrize(("function", "dtype"), [(causal, FP16), (widened_scores, BF16), (all_widened, BF16)])
def test_half_precision(function, dtype):
    assert len(check_training(function, *tensors(QKV, dtype, train=True)).fused) == 1


@pytest.mark.parametrize("proved", [False, True])
def test_fp16s_lowest_number_swallows_the_scores_of_a_padded_row(proved):
    def model(q, k, v, keep):
        (i, j), lowest = grid(q, k), torch.finfo(q.dtype).min
        mask = torch.where((j <= i) & keep, q.new_zeros(()), lowest)
        return (q @ k.mT / 4 + (mask if proved else mask.roll(1, 0))).softmax(-1) @ v

    report = check_training(model, *tensors(SQUARE, FP16, train=True), torch.arange(9, device=DEVICE) > 3)
    assert forms(report) == ["Triton: causal, mask" if proved else "Triton: bias"]


@pytest.mark.slow
def test_a_scale_that_keeps_changing_stops_recompiling():
    def model(q, k, v, temperature):
        return (q @ k.mT / k.shape[-2] * temperature / q.shape[-1] ** 0.5).softmax(-1) @ v

    fast = through_inductor(model, dynamic=True)
    with fusepass.record() as report:
        for keys in (5, 7, 9, 11):
            args = tensors(((2, 3, 4, 16), *[(2, 3, keys, 16)] * 2))
            torch.testing.assert_close(fast(*args, keys * 0.7), model(*args, keys * 0.7))
    assert forms(report) == ["Triton: tensor scale", "Triton: tensor scale, tensor scale"]


def test_a_scale_that_is_a_scalar_on_the_cpu():
    def model(q, k, v, scale):
        return (q @ k.mT / scale).softmax(-1) @ v

    report = check(
        model, *tensors(QKV), torch.tensor(3.0), compiler=through_inductor if DEVICE == "cuda" else rewritten
    )
    assert forms(report) == ["Triton: tensor scale"]


def test_autocast_with_an_fp32_bias():
    def model(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    args = tensors((*QKV, (9, 11)), train=True)
    assert forms(check_training(model, *args, mode=partial(torch.autocast, DEVICE, BF16))) == ["Triton: bias"]


def test_a_later_finite_fill_brings_back_keys_that_a_band_removed():
    def model(q, k, v, padding):
        i, j = grid(q, k)
        return (q @ k.mT).masked_fill(j > i, -math.inf).masked_fill(padding, -1e9).softmax(-1) @ v

    padding = torch.arange(140, device=DEVICE) % 130 < 4
    assert forms(check(model, *tensors([(1, 140, 16)] * 3, FP32), padding)) == ["Triton: causal, mask"]


def test_training_through_inductor():
    def model(q, k, v, bias):
        scores = (q @ k.mT + bias).masked_fill(torch.ones(9, 11, device=q.device).triu(3) > 0, -math.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).reshape(1, 9, 32)

    report = check_training(model, *tensors((*QKV, (2, 9, 11)), train=True), compiler=through_inductor)
    assert forms(report) == ["Triton: bias, causal"]


def test_no_copy_and_no_mask_is_left_around_the_op():
    graphs = []

    def backend(module, inputs):
        driver.fuse(module, Options(force=True, interpret=True))
        graphs.append(module)
        return module.forward

    def model(q, k, v):
        return causal(q * 0.5, *(x[:, :, None].expand(1, 2, 2, 11, 16).reshape(1, 4, 11, 16) for x in (k, v)))

    args = tensors(((1, 4, 9, 16), *QKV[1:]))
    check(model, *args, compiler=partial(torch.compile, backend=backend))
    assert called_names(graphs[0]) <= {"attention", "reshape", "permute", "squeeze", "unsqueeze", "getitem"}
    for node in graphs[0].graph.find_nodes(op="call_method", target="reshape"):
        assert dynamo_graph.example_value(node)._is_view(), "it copies"


def test_one_graph_serves_every_length():
    fast = rewritten(causal, dynamic=True)
    with fusepass.record() as report:
        for queries, keys in ((5, 9), (7, 7 + 13), (3, 70)):
            check(causal, *tensors(((2, 3, queries, 16), *[(2, 3, keys, 16)] * 2)), compiler=lambda _: fast)
    assert forms(report) == ["Triton: causal"]


@pytest.mark.parametrize("inplace", [False, True])
def test_live_dropout(inplace):
    def model(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.25, inplace=inplace) @ v

    q, identity = torch.zeros(4, 64, 16, device=DEVICE), torch.eye(64, device=DEVICE).expand(4, 64, 64)
    with fusepass.record() as report:
        weights = rewritten(model)(q, q.clone(), identity) * 64
    assert forms(report) == ["Triton: dropout"]
    torch.testing.assert_close(weights.unique(), torch.tensor([0, 4 / 3], device=DEVICE))
    assert abs((weights == 0).float().mean() - 0.25) < 0.015


@pytest.mark.slow
def test_dropout_under_checkpointing_and_inductor_keeps_its_mask():
    def model(q, v):
        return checkpoint(lambda q, v: F.dropout((q @ q.mT).softmax(-1), 0.5) @ v, q, v, use_reentrant=False)

    q, v = torch.randn(16, 16, device=DEVICE) / 4, torch.eye(16, device=DEVICE).requires_grad_()
    fast, results = through_inductor(model), []
    with fusepass.record() as report, torch.enable_grad():
        for seed in (1, 1, 2):
            torch.manual_seed(seed)
            results.append(weights := fast(q, v))
            torch.testing.assert_close(torch.autograd.grad(weights, v, v.detach())[0], weights.t())
    assert forms(report) == ["Triton: dropout"]
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])


class TestLoweringToSdpa:
    @pytest.fixture(autouse=True)
    def as_if_on_hopper(self, monkeypatch):
        monkeypatch.setattr(profitability, "has_cudnn", lambda device: True)
        monkeypatch.setattr(profitability, "_LEAST_LENGTH", 2)
        monkeypatch.setattr(profitability, "_LEAST_SCORES", 2)

    @staticmethod
    def model(q, k, v, diagonal=1, low=-math.inf, scale=0.1):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        future = torch.ones(9, 9, dtype=torch.bool, device=q.device).triu(diagonal)
        return (q @ k.mT * scale).masked_fill(future, low).softmax(-1) @ v

    @pytest.mark.parametrize(
        ("settings", "dtype", "force", "runner"),
        [
            ({}, BF16, False, "SDPA"),
            ({}, BF16, True, "Triton"),
            ({}, FP32, False, "Triton"),
            ({"diagonal": 2}, BF16, False, "Triton"),
            ({"low": -3.0}, BF16, False, "Triton"),
            ({"scale": -0.1}, BF16, False, "Triton"),
        ],
    )
    def test_only_where_it_is_the_same(self, settings, dtype, force, runner):
        args = tensors(((1, 4, 9, 64), (1, 2, 9, 64), (1, 2, 9, 64)), dtype, train=runner == "SDPA")
        run = check_training if runner == "SDPA" else check
        report = run(partial(self.model, **settings), *args, compiler=partial(rewritten, force=force))
        assert forms(report) == [f"{runner}: causal"]

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("model", "dim", "runner"),
        [
            (lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, 128, "SDPA"),
            (lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, 32, "Triton"),
            (lambda q, k, v: (q / 8 @ k.mT).softmax(-1) @ v, 128, "Triton"),
            (lambda q, k, v: (torch.einsum("bhid,bhjd->bhij", q, k) / 8).softmax(-1) @ v, 128, "Triton"),
        ],
    )
    def test_a_symbolic_length_only_where_inductor_would_call_it(self, model, dim, runner):
        fast = torch.compile(model, backend="fusepass", options={"fusepass.interpret": True})

        def marked(*args):
            for arg in args:
                torch._dynamo.mark_dynamic(arg, 2)
            return fast(*args)

        shapes = ([(1, 2, length, dim)] * 3 for length in (9, 12))
        reports = [check_training(model, *tensors(own, BF16, train=True), compiler=lambda _: marked) for own in shapes]
        assert list(map(forms, reports)) == [[f"{runner}: plain"], []]

    @pytest.mark.parametrize(("dim", "runner"), [(64, "Triton"), (128, "SDPA")])
    def test_dropout_in_wide_heads(self, dim, runner):
        def model(q, v):
            return F.dropout((q @ q.mT / 64).softmax(-1), 0.5) @ v

        (q,), v = tensors([(1, 2, 32, dim)], BF16), torch.eye(32, dim, dtype=BF16, device=DEVICE).repeat(1, 2, 1, 1)
        with fusepass.record() as report:
            kept = rewritten(model, force=False)(q, v)[..., :32]
        assert forms(report) == [f"{runner}: dropout"] and 0.4 < kept.eq(0).float().mean() < 0.6
        torch.testing.assert_close(kept, 2 * (q @ q.mT / 64).softmax(-1) * kept.ne(0), rtol=0.04, atol=0)

    def test_not_where_dropout_takes_everything(self):
        def model(q):
            return F.dropout((q @ q.mT / 64).softmax(-1), 1.0) @ q

        report = check(model, *tensors([(1, 2, 32, 128)], BF16), compiler=partial(rewritten, force=False))
        assert forms(report) == ["Triton: dropout"]

    def test_not_where_its_result_is_overwritten_in_training(self):
        def model(q, k, v):
            return ((q @ k.mT).softmax(-1) @ v).add_(q)

        args = tensors([(1, 2, 9, 64)] * 3, BF16, train=True)
        assert forms(check_training(model, *args, compiler=partial(rewritten, force=False))) == ["Triton: plain"]

    @pytest.mark.parametrize("layout", [*LAYOUTS, "foreign"])
    def test_its_backward_only_meets_aligned_gradients_with_the_results_strides(self, layout):
        q, k, v = tensors(((2, 4, 9, 64), (2, 2, 9, 64), (2, 2, 9, 64)), BF16, train=True)
        with torch.enable_grad():
            result, seen = rewritten(self.model, force=False)(q, k, v), []
            node = result.grad_fn
            while "Attention" not in node.name():
                node = node.next_functions[0][0]
            node.register_prehook(lambda gradients: seen.append(gradients[0]))
            gradient = laid_out(torch.randn_like(result), layout.replace("foreign", "shifted"))
            result.backward(torch.from_dlpack(gradient) if layout == "foreign" else gradient)
        assert torch.equal(seen[0].view_as(gradient), gradient)
        assert seen[0].is_contiguous() and seen[0].data_ptr() % 16 == 0

    def test_its_backward_takes_a_batch_of_gradients(self):
        args = tensors(((2, 4, 9, 64), (2, 2, 9, 64), (2, 2, 9, 64)), BF16, train=True)
        with torch.enable_grad():
            result = rewritten(self.model, force=False)(*args)
            seeds = torch.stack([torch.randn_like(result) for _ in range(2)])
            (both,) = torch.autograd.grad(result, args[0], seeds, is_grads_batched=True, retain_graph=True)
            torch.testing.assert_close(both[1], torch.autograd.grad(result, args[0], seeds[1])[0])

    @pytest.mark.parametrize(("length", "runner"), [(8, "SDPA"), (9, "Triton")])
    def test_only_where_it_is_faster(self, monkeypatch, length, runner):
        monkeypatch.setattr(profitability, "_OURS_FROM_LENGTH", 9)
        args = tensors([(1, 2, length, 64)] * 3, BF16)
        report = check(lambda q, k, v: (q @ k.mT / 8).softmax(-1) @ v, *args, compiler=partial(rewritten, force=False))
        assert forms(report) == [f"{runner}: plain"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("added", "narrow"),
    [
        (lambda s, a, b, c: s + (a + b), [True, True]),
        (lambda s, a, b, c: s + c + (a + b), [False, True, True]),
        (lambda s, a, b, c: s + (a + b + c), [False, False, False]),
        (lambda s, a, b, c: s - (a + b), [False, False]),
        (lambda s, a, b, c: s.float() + (a.float() + b.float()), [False, False]),
    ],
)
def test_only_a_plain_sum_of_two_biases_is_taken_in_bfloat16(monkeypatch, dtype, added, narrow):
    def model(q, k, v, *biases):
        return added(q @ k.mT, *biases).softmax(-1).to(dtype) @ v

    shapes = *[(3, 2, 9, 16)] * 3, (3, 1, 1, 9), (9, 9), (2, 9, 1)
    seen, paired = set(), launch.paired
    monkeypatch.setattr(launch, "paired", lambda *args: seen.add(steps := paired(*args)) or steps)
    args = [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(n < 5) for n, shape in enumerate(shapes)]
    assert forms(check_training(model, *args)) == ["Triton: " + ", ".join(["bias"] * len(narrow))]
    assert [[step.narrow for step in steps] for steps in seen] == [[n and dtype == BF16 for n in narrow]]


@pytest.mark.parametrize("added", [lambda s, a, b: s + a + b, lambda s, a, b: s.add_(a.float() + b.float())])
def test_two_float16_biases_whose_sum_alone_would_overflow(added):
    q, k, v = tensors(SQUARE, FP16)
    q[..., 0] = k[..., 0] = 8
    biases = q.new_full((2, 1, 9), torch.finfo(FP16).min), q.new_full((9, 9), -20)
    report = check(lambda q, k, v, *biases: added(q @ k.mT, *biases).softmax(-1) @ v, q, k, v, *biases)
    assert forms(report) == ["Triton: bias, bias"]


@pytest.mark.parametrize("between", [False, True])
def test_blocks_that_skip_a_mask_round_their_biases_as_the_others_do(as_if_large, between):
    """The kernels skip it in different blocks. A row's weights sum to 1, so dV sums to the number of queries."""

    def model(q, k, v, mask, low, pair):
        scores = q @ k.mT / 6
        masked = (scores + low).masked_fill(mask < 0, -math.inf) if between else scores + mask + low
        return (masked + pair).softmax(-1) @ v

    q, k, v, pair = tensors([(2, 2, 140, 32)] * 3 + [(2, 2, 140, 140)], BF16, train=True)
    biases = q.new_full((140, 140), -math.inf).triu(1), torch.full_like(pair, -1e4), 4 * pair.detach()
    with torch.enable_grad(), fusepass.record() as report:
        result = rewritten(model)(q, k, v, *biases)
        (d_v,) = torch.autograd.grad(result, v, torch.ones_like(result))
    assert len(report.fused) == 1 and (d_v.float().sum(-2) / 140 - 1).abs().max() < 0.02
