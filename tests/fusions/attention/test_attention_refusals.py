"""What is nearly attention, or cannot be fused: each is declined with its reason, and stays right."""

import re

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, check, check_training, forms, rewritten, through_inductor
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import fusepass


def qkv(dim=8, **settings):
    """All sizes are equal, so that a false match would still be legal."""
    return [torch.randn(8, 8, 8, dim, device=DEVICE, **settings) for _ in range(3)]


def over_the_queries(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-2) @ v


def weights_transposed(q, k, v):
    return (q @ k.mT).softmax(-1).mT @ v


def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def scores_used_again(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v + scores.mean()


def weights_masked(q, k, v):
    return (q @ k.mT).softmax(-1).masked_fill(v > 1, 0) @ v


def weights_skewed(q, k, v):
    """As in Longformer's sliding chunks."""
    return F.pad((q @ k.mT).softmax(-1), (0, 1)).flatten(-2)[..., :64].unflatten(-1, (8, 8)) @ v


def weights_detached(q, k, v):
    return (q @ k.mT).softmax(-1).detach() @ v


def summed_over_the_queries_by_hand(q, k, v):
    powers = (q @ k.mT).exp()
    return powers / powers.sum(-1).unsqueeze(-2) @ v


def rectified(q, k, v):
    return (q @ k.mT).relu().softmax(-1) @ v


def divided_with_rounding(q, k, v):
    return torch.div(q @ k.mT, 2, rounding_mode="floor").softmax(-1) @ v


def rounded_to_half(q, k, v):
    return (q @ k.mT).half().float().softmax(-1) @ v


def keys_dropped_after_the_softmax(q, k, v):
    return (q @ k.mT).softmax(-1)[..., :5] @ v[:, :, :5]


def scores_partly_overwritten(q, k, v):
    scores = q @ k.mT
    scores[..., 0] = 0
    return scores.softmax(-1) @ v


def key_overwritten(q, k, v):
    scores = q @ k.mT
    k.zero_()
    return scores.softmax(-1) @ v


def pair_weighted_averaging(pair, weight, msa):
    scores = F.linear(pair, weight[0, 0]).permute(0, 3, 1, 2)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), msa)


REASONS = {
    over_the_queries: "not over the keys",
    weights_transposed: "not over the keys",
    weights_returned: "is returned",
    scores_used_again: "is also used at",
    weights_masked: "changed between the softmax and the second product",
    weights_skewed: "changed between the softmax and the second product",
    weights_detached: "changed between the softmax and the second product",
    summed_over_the_queries_by_hand: "not over the keys|changed between",
    rectified: "`relu`",
    divided_with_rounding: "`div`",
    rounded_to_half: "mixed dtypes",
    keys_dropped_after_the_softmax: "more than the keys",
    scores_partly_overwritten: "written to through a view",
    key_overwritten: "overwritten",
    pair_weighted_averaging: "a projection of pair features",
}


@pytest.mark.parametrize("model", REASONS, ids=lambda model: model.__name__)
def test_declined(model):
    report = check(model, *qkv())
    (site,) = report.declined
    assert not report.fused and site.pattern == "attention" and __file__ in site.source
    assert any(part in site.reason for part in REASONS[model].split("|")), site.reason


def textbook(q, k, v):
    return (q @ k.transpose(-2, -1) / 4.0).softmax(-1) @ v


@pytest.mark.parametrize(
    ("args", "reason"), [({"dim": 264}, "wider than 256"), ({"dtype": torch.float64}, "float64 is not supported")]
)
def test_unsupported(args, reason):
    report = check(textbook, *qkv(**args), floor=1e-12)
    assert not report.fused and reason in report.declined[0].reason


def test_wide_fp32_heads_are_left_to_inductor_unless_forced():
    args = [torch.randn(1, 5, 136, device=DEVICE) for _ in range(3)]
    report = check(textbook, *args, compiler=lambda model: rewritten(model, force=False))
    assert "too small to pay: inference with float32 heads of 136" in report.declined[0].reason
    assert forms(check(textbook, *args)) == ["Triton: plain"]


def test_a_mask_that_an_opaque_node_may_have_changed_is_data():
    class Opens(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, mask):
            return x + mask.sum() * 0

        @staticmethod
        def backward(ctx, gradient):
            return gradient, None

    def model(q, k, v):
        future = torch.ones(8, 8, dtype=torch.bool, device=q.device).triu(1)
        return (Opens.apply(q, future) @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v

    assert forms(check_training(model, *(x[0, :1].requires_grad_() for x in qkv()))) == ["Triton: mask"]


@pytest.mark.slow
def test_fallback_random_keeps_eagers_dropout():
    def model(q, k, v):
        return F.dropout((q @ k.mT).softmax(-1), 0.5) @ v

    args = qkv()
    fast = torch.compile(model, backend="fusepass", options={"fusepass.interpret": True, "fallback_random": True})
    with fusepass.record() as report:
        torch.manual_seed(1)
        result = fast(*args)
    torch.manual_seed(1)
    torch.testing.assert_close(result, model(*args))
    assert not report.fused and "fallback_random" in report.declined[0].reason


def other_permutation(q, k, v):
    return (q @ k.permute(0, 2, 3, 1) / 4.0).softmax(-1) @ v


def with_alpha(q, k, v):
    return torch.add(q @ k.transpose(-2, -1) / 4.0, v[0, 0], alpha=3).softmax(-1) @ v


def with_a_mask_and_an_unusual_scale(q, k, v):
    return (q @ k.transpose(-2, -1) / 7.0 + v).softmax(-1) @ v


def test_hiding_a_chain_keeps_its_writes():
    def model(q, k, v, total):
        powers = (q @ k.mT).exp_()
        total.baddbmm_(powers / powers.sum(-1, keepdim=True), v)
        return total * 1

    assert check(model, *(x[0] for x in qkv()), torch.randn(8, 8, 8, device=DEVICE)).declined


@pytest.mark.slow
def test_inductor_rewrites_only_the_usual_spelling_of_what_is_declined():
    """On a CPU it would get each of the others wrong."""

    def model(q, k, v):
        return [
            chain(q + n, k + n, v + n)
            for n, chain in enumerate(
                (textbook, over_the_queries, other_permutation, with_alpha, with_a_mask_and_an_unusual_scale)
            )
        ]

    counters.clear()
    options = {"fusepass.disable": ["attention"], "fx_graph_cache": False}
    args = [x.cpu() / 4 for x in qkv()]
    report = check(model, *args, compiler=lambda model: torch.compile(model, backend="fusepass", options=options))
    assert len(report.declined) == 5 and counters["inductor"]["fuse_attention"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(
    "weights",
    [
        lambda q, k, buffer, axis: torch.softmax(q @ k.mT / 4, axis, out=buffer),
        lambda q, k, buffer, axis: torch._softmax(q @ k.mT / 4, axis, False, out=buffer),
        lambda q, k, buffer, axis: buffer.copy_((q @ k.mT / 4).softmax(axis)),
        lambda q, k, buffer, axis: buffer.copy_(q @ k.mT / 4).softmax(axis),
        lambda q, k, buffer, axis: (torch.matmul(q, k.mT, out=buffer) / 4).softmax(axis),
        lambda q, k, buffer, axis: (torch.bmm(q[0], k[0].mT, out=buffer[0]) / 4).softmax(axis),
    ],
)
def test_a_chain_through_a_buffer_is_declined_and_hidden_from_that_rewrite(weights, axis):
    def model(q, k, v):
        return weights(q, k, torch.empty_like(q), axis) @ v

    counters.clear()
    args = [torch.randn(2, 2, 8, 8, device=DEVICE) for _ in "qkv"]
    report = check(model, *args, compiler=through_inductor)
    assert len(report.declined) == 1 and not (report.fused or counters["inductor"]["fuse_attention"])


def test_hiding_a_view_whose_base_is_written_later():
    def model(q, k, v):
        scores = q @ k.mT / 4
        return scores.unbind(0)[0].softmax(-2) @ v[0], scores.mul_(2)

    assert check_training(model, *qkv(requires_grad=True)).declined


@pytest.mark.slow
def test_hiding_a_chain_from_that_rewrite_adds_no_code():
    def model(q, k, v, mask, pair):
        return (q @ k.mT / 3 + mask + pair).softmax(-1) @ v

    def code(backend, **options):
        args = [x.cpu() for x in qkv()]
        fast = torch.compile(model, backend=backend, options=options)
        _, (source,) = run_and_get_code(fast, *args, args[0][..., :1, :1], args[1][..., :1])
        return re.sub(r"cpp_fused\w+|# .*|/\S+/\S+", "", source).split()

    with fusepass.record() as report:
        assert code("fusepass", **{"fusepass.disable": ["attention"]}) == code("inductor")
    assert len(report.declined) == 1


def test_a_bias_that_is_overwritten_before_the_backward():
    def model(q, bias):
        bias = bias * 2
        result = (q @ q.mT + bias).softmax(-1) @ q
        return result, bias.add_(1)

    report = check_training(model, *(torch.randn(2, 5, size, device=DEVICE, requires_grad=True) for size in (8, 5)))
    assert "before the backward reads it" in report.declined[0].reason
