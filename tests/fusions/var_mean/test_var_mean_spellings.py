"""What the var_mean pattern takes, and what it leaves to inductor."""

from functools import partial
from unittest import mock

import pytest
import torch
from helpers.support import BF16, DEVICE, check, check_training, forms, rewritten, through_inductor

import fusepass
from fusepass.patterns.var_mean import match

randn = partial(torch.randn, device=DEVICE)
pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
TWO = ", from two calls"


def apart(x):
    mean = x.mean(-1, keepdim=True)
    doubled = mean * 2
    return doubled, x.var(-1, keepdim=True, unbiased=False)


SPELLINGS = {
    "whole": (torch.var_mean, "var and mean over axes [0, 1, 2]"),
    "std_mean": (lambda x: torch.std_mean(x, (0, -1), keepdim=True), "std and mean over axes [0, 2]"),
    "unbiased": (lambda x: torch.var_mean(x, 1, False, True), "var and mean over axes [1]"),
    "unbiased alone": (lambda x: torch.var_mean(x, False), "var and mean over axes [0, 1, 2]"),
    "correction": (lambda x: torch.var_mean(x, 0, correction=1.5), "var and mean over axes [0]"),
    "only the variance is used": (lambda x: torch.var_mean(x, 0)[0], "var and mean over axes [0]"),
    "two calls": (lambda x: (x.var(1), x.mean(1)), f"var and mean over axes [1]{TWO}"),
    "the mean first": (lambda x: (torch.mean(x), torch.std(x)), f"std and mean over axes [0, 1, 2]{TWO}"),
    "used in between": (apart, f"var and mean over axes [2]{TWO}"),
    "axes spelled apart": (lambda x: (x.std((2, 0)), x.mean([0, -1], True)), f"std and mean over axes [0, 2]{TWO}"),
    "numpy's names": (lambda x: (x.var(axis=1), x.mean(axis=1, keepdims=True)), f"var and mean over axes [1]{TWO}"),
    "a view twice": (lambda x: (x.view(4, -1).var(1), x.view(4, -1).mean(1)), f"var and mean over axes [1]{TWO}"),
    "a copy after the mean": (
        lambda x: (x.mT.flatten(1).mean(1), x.mT.flatten(1).std(1)),
        f"std and mean over axes [1]{TWO}",
    ),
    "a reshape after the mean": (lambda x: (x.mean((1, 2)), x.flatten(1).var(1)), f"var and mean over axes [1]{TWO}"),
    "a cast after the mean": (lambda x: (x.float().mean(0), x.float().var(0)), f"var and mean over axes [0]{TWO}"),
    "a cast twice": (lambda x: (x.float().std(0), x.float().mean(0)), f"std and mean over axes [0]{TWO}"),
    "one call on a flat view": (lambda x: (x.flatten().std(), x.mean()), f"std and mean over axes [0]{TWO}"),
    "other shapes": (lambda x: (x.var((1, 2)), x.view(2, 2, -1).mean(2)), f"var and mean over axes [1, 2]{TWO}"),
    "a slice": (lambda x: torch.var_mean(x[1:, ::2].mT, 1), "var and mean over axes [1]"),
    "a copying reshape": (lambda x: torch.var_mean(x.transpose(0, 1).reshape(6, -1), 1), "var and mean over axes [1]"),
    "groups": (lambda x: torch.var_mean(x.view(4, 3, -1), 2), "var and mean over axes [2]"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    model, form = SPELLINGS[name]
    x = randn(4, 6, 10) + 2
    assert forms(check(model, x.to(BF16))) == [form]
    assert forms(check_training(model, x.requires_grad_())) == [form]


@pytest.mark.slow
def test_new_sizes_need_no_further_graph():
    def model(x):
        return x.std((0, 2)) + 1, x.mean((0, 2))

    fast = through_inductor(model, dynamic=True)
    reports = [check_training(model, randn(n, n + 1, 9).requires_grad_(), compiler=lambda _: fast) for n in (3, 6)]
    assert [len(report.fused) for report in reports] == [1, 0]


def test_the_gradient_of_a_deviation_of_zero_is_zero():
    x = randn(3, 8)
    x[1] = 2
    assert check_training(partial(torch.std_mean, dim=1), x.requires_grad_()).fused


@pytest.mark.slow
def test_results_may_be_overwritten():
    def model(x):
        var, mean = torch.var_mean(x, 1)
        return var.add_(1e-5).sqrt_(), mean.neg_()

    assert check_training(model, randn(3, 8).requires_grad_(), compiler=through_inductor).fused


@pytest.mark.parametrize(("shape", "dim"), [((0,), None), ((3, 0), 1)])
def test_a_reduction_over_nothing_fuses_at_any_size(shape, dim):
    with fusepass.record() as report:
        results = rewritten(lambda x: torch.var_mean(x, dim), force=False)(randn(shape))
    assert report.fused and all(result.isnan().all() and result.shape == shape[:-1] for result in results)


@pytest.mark.parametrize("correction", [2, 3])
def test_a_correction_of_n_or_more(correction):
    assert check(lambda x: torch.var_mean(x, 1, correction=correction), randn(4, 2), compiler=through_inductor).fused


def written_between(x):
    x = x.clone()
    mean = x.mean(1)
    x.mul_(2)
    return x.var(1), mean


def mean_without_gradient(x):
    with torch.no_grad():
        mean = x.mean(1)
    return x.var(1) + mean


MISSES = {
    "other axes": lambda x: (x.var(0), x.mean(1)),
    "another shape": lambda x: (x.view(4, 9).var(1), x.view(9, 4).mean(1)),
    "another split": lambda x: (x.view(3, 12).var(1), x.mean(1)),
    "another slice": lambda x: (x[1:].var(1), x[:-1].mean(1)),
    "a transpose": lambda x: (x.T.var(1), x.mean(1)),
    "another dtype": lambda x: (x.var(1), x.mean(1, dtype=torch.float64).float()),
    "written in between": written_between,
    "a detached mean": lambda x: x.var(1) + x.detach().mean(1),
    "a mean without a gradient": mean_without_gradient,
    "float64": lambda x: torch.var_mean(x.double(), 1)[0].float(),
    "no axes": lambda x: torch.var_mean(x, ()),
    "no mean": lambda x: x.var(1),
}


@pytest.mark.parametrize("name", MISSES)
def test_near_misses(name):
    assert not check_training(MISSES[name], randn(6, 6).requires_grad_()).fused


def normalised(x, dim):
    var, mean = torch.var_mean(x, dim, keepdim=True, correction=0)
    return (x - mean) * torch.rsqrt(var + 1e-5)


def layer_norm(x):
    return (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-5)


@pytest.mark.parametrize(
    ("model", "shape", "reason"),
    [
        (partial(normalised, dim=(1, 2, 3)), (4096, 4096, 3, 3), "inductor fuses it with the normalisation"),
        (layer_norm, (2**15, 4096), "inductor fuses it with the normalisation"),
        (partial(normalised, dim=1), (128, 256, 56, 56), "inductor fuses it with the normalisation"),
        (partial(normalised, dim=0), (2**18, 512), "inductor fuses it with the normalisation"),
        (lambda x: torch.var_mean(x.abs(), 1), (2**15, 4096), "inductor fuses it with the `abs`"),
        (lambda x: torch.var_mean(x, 1), (2**15, 4096), None),
        (partial(normalised, dim=(2, 3)), (4, 128, 512, 512), None),
    ],
)
def test_only_what_wins_is_taken(model, shape, reason):
    report = fusepass.explain(model, torch.empty(shape, dtype=BF16, device="meta"))
    (site,) = report.declined if reason else report.fused
    assert (site.reason or "").startswith(reason or "")


def test_force_takes_a_normalisation():
    assert check_training(layer_norm, randn(5, 33).requires_grad_()).fused


def test_a_site_takes_as_few_comparisons_among_many_slices_as_among_few():
    def comparisons(count):
        with mock.patch.object(match, "source_of", wraps=match.source_of) as source:
            report = fusepass.explain(lambda x: [(x[n].var(), x[n].mean()) for n in range(count)], randn(count, 4))
        assert len(report.declined) == count
        return source.call_count / count

    assert comparisons(30) == comparisons(3)
