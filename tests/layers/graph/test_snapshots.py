"""A fused backward reads a tensor that the caller can reach only if eager's backward reads it too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.support import BF16, DEVICE, OPTIONS, rewritten, through_inductor
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import ops
from fusepass.backend.driver import fuse
from fusepass.ops._snapshot import snapshot
from fusepass.options import Options
from fusepass.patterns.attention import profitability

pytestmark = pytest.mark.usefixtures("large_tiles")
randn = partial(torch.randn, device=DEVICE)


def masked(q, mask):
    return (q @ q.mT * 0.25 + mask).softmax(-1) @ q


def padded(w, x):
    return F.silu(F.conv1d(F.pad(x.mT, (3, 0)), w, groups=8))


def trimul(w, x):
    z = F.layer_norm(x, [8])
    a, b = (F.linear(z, w[n]) * F.linear(z, w[n + 1]).sigmoid() for n in (0, 2))
    return F.linear(F.layer_norm(torch.einsum("ikc,jkc->ijc", a, b), [8]), w[4])


def modulated(x, table):
    return torch.cat([x[a:b] * (1 + table[n]) + table[n] for n, (a, b) in enumerate([(0, 2), (2, 6)])])


# A function of a tensor that learns, and of one that eager's backward does not read; and their shapes.
CASES = {
    "a mask": (masked, (2, 6, 8), (6, 6)),
    "a mask behind a copy": (lambda q, mask: masked(q, mask.clone() * 1), (2, 6, 8), (6, 6)),
    "a stack of one mask": (lambda q, mask: masked(q, torch.stack([mask])), (2, 6, 8), (6, 6)),
    "a scaled query": (lambda k, q: ((q * 0.3) @ k.mT).softmax(-1) @ k, (2, 6, 8), (2, 5, 8)),
    "a reordered key": (lambda q, k: (q @ k.transpose(0, 1).contiguous().mT).softmax(-1) @ q, (2, 6, 8), (6, 2, 8)),
    "a padded signal": (padded, (8, 1, 4), (2, 9, 8)),
    "a convolution's bias": (lambda w, bias: F.silu(F.conv1d(w.transpose(0, 1), w, bias, groups=8)), (8, 1, 4), (8,)),
    "the input of a plain norm": (trimul, (5, 8, 8), (3, 3, 8)),
    "a table": (modulated, (6, 8), (2, 8)),
}
DIRECT = {
    "attention's bias": (lambda q, bias: ops.attention(q, q, q, bias=bias, scale=0.25), "a mask"),
    "a convolution's bias": (
        lambda w, bias: ops.conv1d(w.transpose(0, 1), w, bias, activation="silu"),
        "a convolution's bias",
    ),
    "a modulation's table": (
        lambda x, t: ops.fused_modulate_(x * 1, t, t, ops.segment_index(6, [(0, 2, 0), (2, 6, 1)], DEVICE)),
        "a table",
    ),
}


def gradient(function, learned, other, meddle=lambda other, result: None):
    with torch.enable_grad():
        result = function(leaf := learned.clone().requires_grad_(), other)
        loss = (result * 2).sin().sum()
        meddle(other, result)
        return torch.autograd.grad(loss, leaf)[0]


def assert_unaffected(function, name):
    """By an overwrite that autograd sees, by one that it does not, and by an inference tensor."""
    model, learned, other = CASES[name][0], *map(randn, CASES[name][1:])
    with torch.inference_mode():
        frozen = other.clone()
    found = [
        gradient(function, learned, other.clone(), lambda other, result: other.zero_()),
        gradient(function, learned, other.clone(), lambda other, result: (other.data.zero_(), result.data.zero_())),
        gradient(function, learned, frozen),
    ]
    torch.testing.assert_close(found, [gradient(model, learned, other)] * 3, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiler", [rewritten, pytest.param(through_inductor, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_the_caller_may_overwrite_what_eager_does_not_read(name, compiler):
    with fusepass.record() as report:
        assert_unaffected(compiler(CASES[name][0]), name)
    assert report.fused and not report.declined


@pytest.mark.parametrize("name", DIRECT)
def test_in_a_direct_function_too(name):
    assert_unaffected(*DIRECT[name])


def test_a_tensor_that_the_graph_returns_may_be_overwritten():
    def model(q, source):
        mask = source.sin()
        return masked(q, mask), mask

    def step(function, q, source):
        result, mask = function(q, source)
        mask.zero_()
        return result

    args = randn(2, 6, 8), randn(6, 6)
    with fusepass.record() as report:
        torch.testing.assert_close(*(gradient(partial(step, f), *args) for f in (rewritten(model), model)))
    assert report.fused


@pytest.mark.parametrize("compiler", [partial(rewritten, force=False), pytest.param(None, marks=pytest.mark.slow)])
def test_the_result_of_sdpa_may_be_overwritten(compiler, monkeypatch):
    monkeypatch.setattr(profitability, "has_cudnn", lambda device: False)
    monkeypatch.setattr(profitability, "is_unmeasured", lambda device: True)
    compiler = compiler or partial(torch.compile, backend=fusepass.make_backend(interpret=True))

    def model(q, k):
        return (q @ k.mT / 8).softmax(-1) @ k

    args = [randn(1, 2, 9, 64, dtype=BF16) for _ in "qk"]
    with fusepass.record() as report:
        found = [gradient(f, *args, lambda _, result: result.mul_(3)) for f in (compiler(model), model)]
    torch.testing.assert_close(*found, rtol=0.05, atol=0.05)
    assert report.fused[0].detail.startswith("SDPA")


def snapshots(model, *args):
    """How many the rewritten graph takes."""
    graphs = []

    def backend(module, example_inputs):
        assert all(site.reason is None for site in fuse(module, Options(force=True, interpret=True)))
        graphs.extend(part.graph for part in module.modules())
        return module.forward

    with torch.enable_grad():
        torch.compile(model, backend=backend)(*args)
    return sum(node.target is torch.ops.fusepass.snapshot.default for graph in graphs for node in graph.nodes)


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (lambda q, mask: (q @ q.mT).softmax(-1) @ q, 0),
        (lambda q, mask: masked(q, mask.sin()), 0),
        (lambda q, mask: F.conv1d(q, q[0, :, None, :3], mask[0], groups=6), 0),
        (lambda q, mask: masked(q.detach(), mask), 0),
        (lambda q, mask: checkpoint(masked, q, mask, use_reentrant=False), 0),
        (lambda q, mask: masked(masked(masked(q, mask), mask), mask), 1),
    ],
    ids=[
        "eager saves it",
        "only the graph sees it",
        "no backward reads it",
        "inference",
        "a checkpoint",
        "three layers",
    ],
)
def test_no_snapshot_is_needless(model, count):
    assert snapshots(model, randn(2, 6, 8, requires_grad=True), randn(6, 6)) == count


@pytest.mark.slow
def test_layers_that_each_slice_the_mask_share_its_snapshot():
    def model(q, mask):
        return masked(masked(q, mask[:, :6]), mask[:, :6])

    with torch.enable_grad():
        fast = torch.compile(model, backend="fusepass", options=OPTIONS)
        _, (code, *_) = run_and_get_code(fast, randn(2, 6, 8, requires_grad=True), randn(6, 9))
    assert code.count("fusepass.copy.default.directly(") == 1


@pytest.mark.slow
def test_a_snapshot_is_not_donated_so_a_later_graph_may_be_retained():
    fast = through_inductor(lambda w, x: F.conv1d(F.pad(x, (3, 0)), w, groups=8) * 2)
    w, x = randn(8, 1, 4, requires_grad=True), randn(2, 8, 9)
    with torch.enable_grad():
        first, second = (torch.autograd.grad(fast(w, x).sum(), w, retain_graph=keeps) for keeps in (False, True))
    assert torch.equal(*first, *second)


@pytest.mark.slow
def test_nor_are_dropouts_random_numbers():
    fast = through_inductor(lambda q: F.dropout((q @ q.mT).softmax(-1), 0.5) @ q)
    q, gradients = randn(1, 2, 9, 16, requires_grad=True), []
    for keeps in (False, True):
        torch.manual_seed(0)
        with torch.enable_grad():
            gradients += torch.autograd.grad(fast(q).sum(), q, retain_graph=keeps)
    assert torch.equal(*gradients)


def test_it_fuses_where_hooks_on_saved_tensors_are_disabled():
    with torch.autograd.graph.disable_saved_tensors_hooks("off"):
        assert snapshots(masked, randn(2, 6, 8, requires_grad=True), randn(6, 6)) == 1
        with pytest.raises(RuntimeError, match="off"), torch.autograd.graph.saved_tensors_hooks(id, id):
            pass


def test_a_snapshot_keeps_the_order_and_the_repeats_but_no_gaps():
    x = randn(5, 1, 8)[:, :, :3].expand(5, 4, 3).permute(2, 1, 0).requires_grad_()
    with torch.enable_grad():
        copy, seed = snapshot(x), randn(3, 4, 5)
        assert torch.equal(copy, x) and torch.equal(torch.autograd.grad(copy, x, seed)[0], seed)
    assert copy.stride() == (1, 0, 3) and copy.untyped_storage().size() == 4 * 15


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "direct"), [(0.3, False), (0.0, False), (0.3, True)])
def test_a_memory_budget_does_not_draw_dropout_again(budget, direct):
    """The result is linear in v, so ⟨result, seed⟩ equals ⟨v, dv⟩ just if both passes have one mask."""

    def model(q, k, v):
        if direct:
            return ops.attention(q.sin(), k.cos(), v, dropout=0.5) * 2
        return F.dropout((q.sin() @ k.cos().mT * 0.25).softmax(-1), 0.5) @ v * 2

    q, k, v, seed = (randn(1, 2, 32, 16, requires_grad=True) for _ in range(4))
    with torch.enable_grad(), torch._functorch.config.patch(activation_memory_budget=budget):
        result = through_inductor(model)(q, k, v)
        (d_v,) = torch.autograd.grad(result, v, seed)
    torch.testing.assert_close((result * seed).sum(), (v * d_v).sum(), rtol=0, atol=1e-2)
