"""The engine by itself, with small patterns of its own."""

from dataclasses import replace
from functools import partial

import networkx as nx
import pytest
import torch
from helpers.support import DEVICE, check, forms, rewritten

import fusepass
from fusepass.backend import driver
from fusepass.graph.match.fusion import Fusion, Operand, Pattern
from fusepass.graph.match.indices import Index, Sizes, atoms
from fusepass.graph.match.queries import downstream
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.rewrite.choice import heaviest_independent_set
from fusepass.graph.trace.shadow import called_names
from fusepass.options import Options
from fusepass.report import publish


def negated_twice(root):
    """-view(-x) is x, with whatever labels the views give it."""
    term = Term.of(root)
    inner = term.operand(root.op.args["self"]).core()
    require(inner.op.name == "neg", "it is negated once")
    source = Operand(inner.operand(inner.op.args["self"]), term.axes, broadcasts=True)
    call = lambda x: x.expand(root.shape).clone()  # noqa: E731
    return Fusion(term, term.axes, call, source, root.dtype, [inner.op], "cancelled")


def use(monkeypatch, match):
    def attempts(anchor, context):
        return [partial(match, root) for root in downstream(anchor.outputs[0], (), 0)]

    pattern = Pattern("negation", (frozenset({"neg"}),), frozenset({"neg"}), attempts)
    monkeypatch.setattr(driver, "PATTERNS", {"negation": pattern})


VIEWS = {
    "permute": lambda x: x.permute(2, 0, 1),
    "merge": lambda x: x.reshape(24, 10),
    "split": lambda x: x.view(2, 2, 6, 5, 2),
    "split across axes": lambda x: x.view(2, 12, 10),
    "copying reshape": lambda x: x.transpose(0, 2).reshape(10, 24),
    "slices": lambda x: x[1:, -4:, 1::3],
    "slice of a slice": lambda x: x[..., 2:][..., 1:6:2],
    "slice of a split axis": lambda x: x[..., 2:].unflatten(-1, (2, 4))[..., 1, 1:3],
    "start before the beginning": lambda x: x[..., -99:3],
    "select": lambda x: x[2, :, -1],
    "pieces": lambda x: x.split([1, 2, 3], 1)[2].chunk(3, -1)[1].unbind(0)[3],
    "expand": lambda x: x[:, None, :1].expand(4, 3, 7, 10),
    "squeeze": lambda x: x[:1].squeeze(0).t()[None],
}


@pytest.mark.parametrize("name", VIEWS)
def test_labels_follow_views(name, monkeypatch):
    use(monkeypatch, negated_twice)
    assert forms(check(lambda x: -VIEWS[name](-x), torch.randn(4, 6, 10, device=DEVICE))) == ["cancelled"]


def test_a_reshape_that_cuts_across_axes_ends_the_walk(monkeypatch):
    use(monkeypatch, negated_twice)
    assert not check(lambda x: -(-x).view(3, 8, 10), torch.randn(4, 6, 10, device=DEVICE)).fused


def test_a_replacement_of_another_dtype_is_refused(monkeypatch):
    use(monkeypatch, lambda root: replace(negated_twice(root), function=lambda x: x.half()))
    report = check(lambda x: x.neg().neg(), torch.randn(4, device=DEVICE))
    assert not report.fused and "eager's shape, dtype and strides" in report.declined[-1].reason


@pytest.mark.parametrize("force", [False, True])
def test_force_overrides_too_small(force, monkeypatch):
    use(monkeypatch, lambda root: replace(negated_twice(root), too_small="under 5 elements"))
    sites = []

    def backend(module, example_inputs):
        sites.extend(driver.fuse(module, Options(force=force, interpret=True)))
        return module.forward

    torch.compile(lambda x: x.neg().neg(), backend=backend)(torch.randn(4))
    assert sites[-1].reason == (None if force else "too small to pay: under 5 elements")


def test_sizes_that_are_equal_by_chance_are_guarded(monkeypatch):
    use(monkeypatch, lambda root: replace(negated_twice(root), function=lambda x: x.clone()))

    def function(x, y):
        return -(-x).view(y.shape)

    x, y = torch.randn(4, 6), torch.randn(4, 6)
    for tensor in (x, y):
        torch._dynamo.maybe_mark_dynamic(tensor, [0, 1])
    fast = rewritten(function)
    with fusepass.record() as report:
        assert torch.equal(fast(x, y), x)
        assert torch.equal(fast(x, torch.randn(3, 8)), x.view(3, 8))
    assert report.fused


def test_an_index_splits_everywhere_at_once():
    flat = Index(12)
    (rows,), (columns,) = Sizes().regroup([(flat,)], (3, 4))
    assert atoms([flat]) == (rows, columns) and (rows.size, columns.size) == (3, 4)


def test_two_light_matches_beat_the_heavy_one_between_them():
    assert sorted(heaviest_independent_set(nx.path_graph(3), [2, 3, 2])) == [0, 2]


def test_a_large_component_is_resolved_greedily():
    weights = [1, 2] * 200
    assert sorted(heaviest_independent_set(nx.path_graph(400), weights)) == list(range(1, 400, 2))


@pytest.mark.parametrize("returns_q", [False, True])
def test_matched_writes_go_unless_their_memory_is_still_read(returns_q):
    def model(x, bias):
        q = x.sin()
        flat = q.flatten()
        q /= 3
        scores = q @ x.mT
        scores += bias
        return scores.softmax(-1) @ x, flat if returns_q else x

    def backend(module, example_inputs):
        publish(driver.fuse(module, Options(force=True, interpret=True)))
        names.update(called_names(module))
        return module.forward

    names, tensors = set(), (torch.randn(2, 5, width, device=DEVICE) for width in (8, 5))
    assert check(model, *tensors, compiler=partial(torch.compile, backend=backend)).fused
    assert not names & {"matmul", "iadd"} and ("itruediv" in names or not returns_q)
