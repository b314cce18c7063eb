"""A failure anywhere in fusepass is one warning and inductor's result, and leaves the process as it was."""

import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers.support import DEVICE, OPTIONS, rewritten, through_inductor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack, is_in_torch_dispatch_mode
from torch.utils.checkpoint import checkpoint

import fusepass
from fusepass import backend
from fusepass._torch import dispatcher, dynamo_graph
from fusepass.backend import driver
from fusepass.graph.match import profitability
from fusepass.graph.refusal import FallbackWarning
from fusepass.graph.rewrite import edit
from fusepass.graph.trace import shadow
from fusepass.tools import explain

randn = partial(torch.randn, device=DEVICE)
STAGES = {
    "copying the graph": (dynamo_graph, "copied_graphs"),
    "joining": (backend, "join_graph"),
    "listing the calls": (driver, "called_names"),
    "expanding": (driver, "expand"),
    "the shadow": (shadow._Shadow, "_mark_live"),
    "legality": (driver, "check"),
    "choosing": (driver, "choose"),
    "splicing": (edit, "_splice"),
    "dropping nodes": (edit, "_drop_unused"),
    "guarding": (profitability.Profitability, "guard"),
    "the hand-over": (backend, "compile_fused"),
}


class Model(torch.nn.Module):
    """With a site in the graph, one in a body and one in an expansion."""

    def __init__(self):
        super().__init__()
        self.conv, self.attend = torch.nn.Conv1d(4, 4, 3, groups=4), torch.nn.MultiheadAttention(4, 1)

    def forward(self, x):
        x = checkpoint(self.conv, F.silu(self.conv(x)), use_reentrant=False).mT
        return self.attend(x, x, x)[0]


def failing_after(function):
    def run(*args, **kwargs):
        function(*args, **kwargs)
        raise ZeroDivisionError

    return run


def assert_the_process_is_as_it_was():
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda module, inputs: graphs.append(module) or module.forward)(randn(1))
    assert len(graphs) == 1 and not _get_current_dispatch_mode_stack() and not is_in_torch_dispatch_mode()


def fall_back(model, x):
    with warnings.catch_warnings(record=True) as caught, fusepass.record() as report:
        warnings.simplefilter("always")
        result = torch.compile(model, backend="fusepass", options=OPTIONS | {"epilogue_fusion": False})(x)
    (site,) = report.declined
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert not report.fused and "fusepass failed" in site.reason
    assert_the_process_is_as_it_was()
    return result


@pytest.fixture
def handed_over(monkeypatch):
    """The code of each graph that inductor gets, which then runs uncompiled."""
    codes = []
    run = lambda inductor, module, inputs: codes.append(module.print_readable(False)) or module.forward  # noqa: E731
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", run)
    return codes


@pytest.mark.parametrize("stage", STAGES)
def test_inductor_gets_the_original_graph(stage, handed_over, monkeypatch):
    model, x = Model().to(DEVICE), randn(2, 4, 9)
    torch.compile(model)(x)
    torch.compiler.reset()
    monkeypatch.setattr(*STAGES[stage], failing_after(getattr(*STAGES[stage])))
    assert torch.equal(fall_back(model, x), model(x)) and handed_over[-1] == handed_over[0]


@pytest.mark.slow
def test_it_trains_after_inductor_has_compiled_the_fused_graph_in_vain(monkeypatch):
    model, x = Model().to(DEVICE), randn(2, 4, 9)
    monkeypatch.setattr(backend, "compile_fused", failing_after(backend.compile_fused))
    with torch.enable_grad():
        results = fall_back(model, x), model(x)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.conv.weight) for y in results))


def test_endless_recursion_in_the_shadow_leaves_no_mode_on(handed_over, monkeypatch):
    def dispatch(mode, function, types, args=(), kwargs=None):
        with mode:
            return function(*args, **kwargs or {})

    def from_depth(depth):
        return from_depth(depth - 1) if depth else fall_back(model, x)

    model, x = Model().to(DEVICE), randn(2, 4, 9)
    monkeypatch.setattr(shadow._Shadow, "__torch_dispatch__", dispatch)
    for depth in range(4):  # where the limit strikes decides what is left undone
        torch.compiler.reset()
        assert torch.equal(from_depth(depth), model(x))


def test_a_mode_that_was_not_left_is_taken_off():
    with pytest.raises(RecursionError), dispatcher.dispatch_modes_restored():
        dispatcher.TorchDispatchMode().__enter__()
        raise RecursionError
    assert_the_process_is_as_it_was()


@pytest.mark.parametrize("tool", [fusepass.explain, fusepass.verify])
def test_the_tools_fall_back_too(tool, monkeypatch):
    monkeypatch.setattr(explain, "join_graph", lambda *args: 1 / 0)
    with pytest.warns(FallbackWarning, match="ZeroDivisionError"):
        assert "ZeroDivisionError" in tool(Model().to(DEVICE), randn(2, 4, 9)).declined[0].reason


def test_inductors_own_failure_is_not_blamed_on_fusepass(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda *args: 1 / 0)
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="ZeroDivisionError"):
        through_inductor(lambda x: torch.var_mean(x.double()))(randn(3))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_jagged_tensor_is_no_failure(mode):
    def model(x, keys, bias):
        return (x @ keys * 0.25 + bias).softmax(-1) @ keys.mT

    x = torch.nested.nested_tensor([randn(3, 16), randn(5, 16)], layout=torch.jagged)
    args = x, randn(16, 6, requires_grad=True), randn(6)
    with mode():
        assert torch.equal(rewritten(model)(*args).values(), model(*args).values())
    assert_the_process_is_as_it_was()
