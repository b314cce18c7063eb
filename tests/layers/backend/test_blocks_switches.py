"""What an entry of the table does to a block's call, and the ways back to the model's own path."""

import copy
import gc
import weakref

import pytest
import torch
from helpers.compiled_blocks import WIDTH, Graphs, Layer, Stack, compiled_names, tokens
from helpers.support import DEVICE
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fusepass
from fusepass import backend
from fusepass.backend.blocks.switches import REGISTERED, Switches, full_name
from fusepass.graph.refusal import FallbackWarning

NEEDS = {"attention": 1}


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    earlier = dict(REGISTERED)
    yield Graphs(monkeypatch)
    REGISTERED.clear()
    REGISTERED.update(earlier)


class Chunked(nn.Module):
    """Attention over chunks of queries. `eager_calls` has the switches of each call that ran outside a graph."""

    def __init__(self):
        super().__init__()
        self.qkv, self.eager_calls, self.kernel, self.breaks = nn.Linear(WIDTH, 48), [], "own", False
        self.to(DEVICE)

    def forward(self, x, chunk=2, in_place=False, add=False):
        if not torch.compiler.is_dynamo_compiling():
            self.eager_calls.append((chunk, in_place, self.kernel))
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        parts = [(part @ k.mT / 4).softmax(-1) @ v for part in (q.split(chunk, 2) if chunk else [q])]
        result = torch.cat(parts, 2)[:, 0, :, :WIDTH]
        if self.breaks:
            torch._dynamo.graph_break()
        if in_place:
            return x.add_(result) if add else x.copy_(result)
        return result


ENTRY = Switches({"chunk": None}, {"kernel": "plain"}, NEEDS, "in_place", ("x",), residual_flag="add")


def chunked(entry=ENTRY, **options):
    """A compiled block, and an eager one with the same weights."""
    REGISTERED[full_name(Chunked)], eager = entry, Chunked()
    return fusepass.compile_blocks(copy.deepcopy(eager), **{"interpret": True, **options}), eager


class Positional(Layer):
    def forward(self, x, shift=0, scale=2, /):
        return self.up(x) * scale + shift


class Ordinary(Layer):
    def forward(self, x, shift=0, scale=2):
        return self.up(x) * scale + shift


class Variadic(Layer):
    def forward(self, x, *shifts, scale=2, **others):
        return self.up(x) * scale + sum(shifts) + sum(others.values())


class Keywords(Layer):
    def forward(self, *args, **kwargs):
        return self.up(args[0]) * kwargs.get("scale", 2) + sum(args[1:])


@pytest.mark.parametrize(
    ("cls", "args", "kwargs", "shift"),
    [
        (Ordinary, (), {}, 0),
        (Ordinary, (3, 4), {}, 3),
        (Ordinary, (), {"scale": 4, "shift": 3}, 3),
        (Positional, (), {}, 0),
        (Positional, (3, 4), {}, 3),
        (Variadic, (1, 2, 3), {"scale": 4, "other": 5}, 11),
        (Keywords, (3,), {"scale": 4}, 3),
    ],
)
def test_arguments_are_switched_however_they_are_passed(graphs, cls, args, kwargs, shift):
    fusepass.register_block(cls, arguments={"scale": 7})
    block, x = fusepass.compile_blocks(cls().to(DEVICE)), tokens()
    assert_close(block(x, *args, **kwargs), block.up(x) * 7 + shift)
    assert graphs.runs == 1


@pytest.mark.parametrize(("args", "kwargs"), [((1, 2, 3), {}), ((1, 2), {"scale": 3}), ((), {"size": 3})])
def test_a_bad_call_is_not_mended(args, kwargs):
    fusepass.register_block(Ordinary, arguments={"scale": 7})
    with pytest.raises(TypeError, match="forward"):
        fusepass.compile_blocks(Ordinary().to(DEVICE))(tokens(), *args, **kwargs)


@pytest.mark.slow
def test_the_plain_path_serves_all_lengths_and_is_reported(graphs):
    (block, eager), seen = chunked(), []
    block.register_forward_pre_hook(lambda module, args: seen.append((args[1], module.kernel)))
    with fusepass.record() as report:
        for x in tokens(5), tokens(9):
            assert_close(block(x, 3), eager(x, 3))
    assert (len(graphs), len(report.fused), block.eager_calls, seen) == (1, 1, [], [(3, "own")] * 2)
    assert [site.detail for site in report.switched] == ["Chunked: chunk=None, in_place=False, Chunked.kernel='plain'"]
    assert report.switched[0].source.startswith(__file__) and "switched" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("add", [False, True])
def test_the_caller_sees_a_write_in_place(add):
    (block, eager), x = chunked(), tokens()
    expected = eager(x.clone(), 2, True, add)
    assert block(x, 2, True, add=add) is x and not block.eager_calls
    assert_close(x, expected)


class Two(Layer):
    def forward(self, s, z, in_place=True):
        return self.up(s), z.add_(1) if in_place else z + 1


def test_a_write_to_one_of_two_results_that_is_the_default(graphs):
    fusepass.register_block(Two, in_place_flag="in_place", writes=(None, "z"))
    block, s, z = fusepass.compile_blocks(Two().to(DEVICE)), tokens(), tokens()
    expected = block.up(s), z + 1
    apart, results = block(s, z, False), block(s, z=z)
    assert_close((apart, results), (expected, expected))
    assert apart[1] is not z and results[1] is z and graphs.runs == 2


def own_path(block, eager):
    """Checks that two calls in place run with the caller's switches, and gives the reasons."""
    with fusepass.record() as report:
        for x in tokens(5), tokens(7):
            expected = eager(x.clone(), 3, True, True)
            assert block(x, 3, True, True) is x
            assert_close(x, expected)
    assert block.eager_calls == [(3, True, "own")] * 2 and not report.fused and not report.switched
    return [site.reason for site in report.declined]


def test_a_disabled_site_keeps_the_own_path(graphs):
    first, second = own_path(*chunked(disable=["attention"]))
    assert "disabled" in first and second == "Chunked keeps its own path, since 0 of its 1 attention sites fused"
    assert not graphs


@pytest.mark.slow
def test_a_declined_site_keeps_the_own_path_only_in_such_calls(graphs):
    block, eager = (module.double() for module in chunked())
    x = tokens()
    with fusepass.record() as report:
        assert_close(block(x.double()), eager(x.double()))
        assert_close(block.float()(x), eager.float()(x))
    assert len(report.declined) == 2 and len(report.fused) == len(block.eager_calls) == graphs.runs == 1


@pytest.mark.parametrize("forced", [None, "eager"])
def test_a_graph_break_keeps_the_own_path(graphs, forced):
    block, eager = chunked()
    block.breaks = True
    with torch.compiler.set_stance(force_backend=forced):
        (reason,) = own_path(block, eager)
    assert "keeps its own path, since it has a graph break" in reason and not graphs


def test_a_failure_inside_fusepass_keeps_the_own_path(graphs, monkeypatch):
    monkeypatch.setattr(backend, "fuse", lambda *args: 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        (reason,) = own_path(*chunked())
    assert "failed to compile" in reason and not graphs


@pytest.mark.slow
def test_the_recompile_limit_keeps_the_own_path_in_new_calls(graphs):
    block, eager = chunked()
    with torch._dynamo.config.patch(recompile_limit=1):
        block(tokens(), 3, True, True)
        block.breaks = 0  # another constant
        assert "recompile_limit is the limit" in own_path(block, eager)[-1]
        block.breaks = False
        block(tokens(), 3, True, True)
    assert (len(graphs), graphs.runs) == (1, 2)


@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.compiler.set_stance("force_eager"),
        lambda: torch.compiler.set_stance("eager_on_recompile"),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["force_eager", "eager_on_recompile", "a dispatch mode"],
)
def test_a_call_that_dynamo_leaves_alone_keeps_the_own_path(graphs, mode):
    block, eager = chunked()
    with mode():
        assert not own_path(block, eager) and not graphs


@pytest.mark.slow
def test_explain_and_real_calls_leave_each_other_alone(graphs, monkeypatch):
    block, eager = chunked(interpret=None)
    monkeypatch.setenv("FUSEPASS_DISABLE", "attention")
    assert len(fusepass.explain(block, tokens()).declined) == len(own_path(block, eager)) == 2
    monkeypatch.delenv("FUSEPASS_DISABLE")
    report = fusepass.explain(block, tokens(), 3, True, True)
    assert (len(report.switched), len(report.fused), report.declined) == (1, 1, [])


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 1

    def forward(self, x):
        return x * self.gain


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.norm = Norm()

    def forward(self, x):
        return self.norm(self.up(x))


def test_attributes_of_parts_hold_only_during_the_call():
    attributes = {"gain": 3, "forward": lambda self, x: x + self.gain}
    REGISTERED[full_name(Norm)] = Switches(attributes=attributes, is_block=False)
    model, x = fusepass.compile_blocks(Stack([Normed(), Normed()])), tokens()
    block, before = model.layers[0], dict(vars(model.layers[0].norm))
    with fusepass.record() as report:
        assert_close(block(x), block.up(x) + 3)
    assert report.switched[0].detail == "Normed: Norm.gain=3, Norm.forward in plain PyTorch"
    assert vars(block.norm) == before and "forward" not in vars(block)
    gc.collect()
    reference = weakref.ref(block.norm)
    del model, block
    assert reference() is None


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_attributes_are_put_back_after_an_error(graphs, monkeypatch, error):
    def fail(*args):
        raise error

    fusepass.register_block(Norm, attributes={"gain": 3})
    block = fusepass.compile_blocks(Norm())
    block(tokens())
    monkeypatch.setattr(graphs[0], "forward", fail)
    with pytest.raises(error):
        block(tokens())
    assert block.gain == 1 and "forward" not in vars(block)


@pytest.mark.parametrize(
    "entry", [Switches({"size": None}), Switches(attributes={"size": 1}), Switches(in_place_flag="size")]
)
@pytest.mark.parametrize("cls", [Ordinary, Variadic])
def test_another_version_is_left_alone(cls, entry):
    REGISTERED[full_name(cls)] = entry
    with fusepass.record() as report, pytest.warns(UserWarning, match=f"this version of {cls.__name__} has no size"):
        assert not compiled_names(fusepass.compile_blocks(Stack([cls(), cls()])))
    assert len(report.declined) == 1


def test_newer_arguments_are_switched_where_they_exist():
    REGISTERED[full_name(Ordinary)] = Switches(newer_arguments={"scale": 7, "size": 1})
    block, x = fusepass.compile_blocks(Ordinary().to(DEVICE)), tokens()
    assert_close(block(x), block.up(x) * 7)


def test_an_entry_holds_for_subclasses_that_keep_the_forward():
    class Same(Ordinary):
        pass

    class Other(Ordinary):
        def forward(self, x):
            return x

    fusepass.register_block(Ordinary, arguments={"scale": 7})
    assert compiled_names(fusepass.compile_blocks(nn.Sequential(Same(), Other()))) == ["0"]


@pytest.mark.parametrize(
    ("cls", "fields", "error", "words"),
    [
        (len, {}, TypeError, "subclass of nn.Module"),
        (Chunked, {"arguments": ["chunk"]}, TypeError, "`arguments` must be a dict"),
        (Chunked, {"arguments": {"size": 1}}, ValueError, "no parameter 'size'; it has x, chunk"),
        (Chunked, {"writes": "x"}, ValueError, "needs an `in_place_flag`"),
        (Chunked, {"needs": {"softmax": 1}}, ValueError, "unknown pattern"),
        (Chunked, {"needs": {"attention": 0}}, ValueError, "positive integer"),
    ],
)
def test_a_bad_entry(cls, fields, error, words):
    with pytest.raises(error, match=words):
        fusepass.register_block(cls, **fields)
    assert full_name(Chunked) not in REGISTERED
