"""What autograd may count on in every pattern, however its op is reached."""

from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers.sites import attention, gathered, mlp, trimul
from helpers.support import DEVICE, FLOOR, FP32, assert_as_accurate, in_float64, rewritten, through_inductor
from torch.utils._pytree import tree_map_only

import fusepass
from fusepass import ops
from fusepass._torch import dispatcher
from fusepass.kernels.runtime.launch_plan import LaunchPlan
from fusepass.ops import _projections

pytestmark = pytest.mark.usefixtures("large_tiles")
randn = partial(torch.randn, device=DEVICE)


def direct_trimul(x, values, gates, out):
    sides = {"left_weight": values[0], "right_weight": values[1]}
    sides |= {"left_gate_weight": gates[0], "right_gate_weight": gates[1]}
    return 2 * ops.trimul(x, **sides, out_weight=out, gate_weight=out.new_zeros(len(out), len(out)))  # σ(0) = ½


def rows():
    return torch.arange(6, device=DEVICE) % 3


class Case(NamedTuple):
    model: object
    direct: object
    shapes: list  # of x, and then of the weights


CASES = {
    "trimul": Case(trimul, direct_trimul, [(2, 2, 8), (2, 4, 8), (2, 4, 8), (8, 4)]),
    "mlp": Case(mlp, lambda x, up, down: ops.mlp(x, up_weight=up, down_weight=down), [(3, 8), (12, 8), (4, 12)]),
    "attention": Case(attention, partial(ops.attention, scale=1), [(3, 8), (5, 8), (5, 4)]),
    "conv1d": Case(
        lambda x, w: F.silu(F.conv1d(x, w, groups=2)), partial(ops.conv1d, activation="silu"), [(1, 2, 6), (2, 1, 2)]
    ),
    "var_mean": Case(
        lambda x, w: torch.mul(*torch.var_mean(x * w, 1)),
        lambda x, w: torch.mul(*ops.var_mean(x * w, 1)),
        [(3, 8), (8,)],
    ),
    "segments": Case(
        lambda x, table: gathered(x, table, rows()),
        lambda x, table: ops.fused_modulate_(x.clone(), table, table, rows()),
        [(6, 8), (3, 8)],
    ),
}
HELPERS = "sdpa", "snapshot", "copy", "lookup", "exact"
COMPILERS = {"direct": None, "rewritten": rewritten, "inductor": through_inductor}


def leaves(case):
    return [randn(shape).requires_grad_() for shape in case.shapes]


def check_double_backward_raises(result, args):
    """A sum hands the backward a constant. Beside another term, a second derivative of zero would go unnoticed."""
    x = args[0]
    for loss in (result.sum(), result.square().sum() + x.pow(3).sum()):
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        assert torch.equal(slope, torch.autograd.grad(loss, x, retain_graph=True)[0])
        for arg in args:
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(slope.sum() + arg.pow(3).sum(), arg, retain_graph=True)


def check_a_retained_graph_gives_the_same_bits(result, args):
    seed = torch.randn_like(result)
    first, second = (torch.autograd.grad(result, args, seed.clone(), retain_graph=True) for _ in range(2))
    assert all(gradient.any() and torch.equal(gradient, again) for gradient, again in zip(first, second, strict=True))


def check_new_weights_are_read(result, args, function, model):
    """A fused optimiser does not even change their versions."""
    for weight in args[1:]:
        weight.grad = torch.randn_like(weight)
    torch.optim.Adam(args[1:], lr=0.1, fused=True).step()
    stepped, eager = function(*args).detach(), model(*args).detach()
    assert not torch.allclose(stepped, result)
    assert_as_accurate(stepped, eager, in_float64(model, *(t.detach() for t in args))[0], FLOOR[FP32])


@pytest.mark.slow
@pytest.mark.parametrize("route", COMPILERS)
@pytest.mark.parametrize("name", CASES)
def test_the_rules(name, route):
    """In one test, since they can share a compilation and a forward."""
    case = CASES[name]
    function, args = case.direct if route == "direct" else COMPILERS[route](case.model), leaves(case)
    with torch.enable_grad(), fusepass.record() as report:
        result = function(*args)
        assert [site.pattern for site in report.fused] == [name] * (route != "direct")
        check_double_backward_raises(result, args)
        check_a_retained_graph_gives_the_same_bits(result, args)
        check_new_weights_are_read(result, args, function, case.model)


ENDINGS = {
    "the result": lambda y, out: [y],
    "two chains of views": lambda y, out: [y.mT[0, 1:, :1].t(), y.mT[0, 1:, 1:].t()],
    "only a write": lambda y, out: [out.copy_(y)][:0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ENDINGS)
def test_double_backward_raises_if_the_compiled_graph_saves_no_input(name):
    x, weight, out = randn(1, 2, 6).requires_grad_(), randn(2, 1, 2), randn(1, 2, 5)
    with torch.enable_grad():
        model = through_inductor(lambda x, out: ENDINGS[name](CASES["conv1d"].model(x.cumsum(2), weight), out))
        for target in (out, randn(1, 2, 5)):  # only the first call looks for the graph's node
            check_double_backward_raises([*model(x, target), target][0], [x])


@pytest.mark.parametrize("compiler", [rewritten, pytest.param(through_inductor, marks=pytest.mark.slow)])
def test_double_backward_raises_for_an_input_with_a_history_that_is_not_saved(compiler):
    function = compiler(lambda x, values, gates, out: 2 * trimul(x, values, gates, out))
    with torch.enable_grad():
        for _ in range(2):
            args = [leaf * 1 for leaf in leaves(CASES["trimul"])]
            check_double_backward_raises(function(*args), args)


def test_an_earlier_graph_may_still_take_create_graph():
    a, x, weight = randn(4).requires_grad_(), randn(1, 2, 6), randn(2, 1, 2)
    with torch.enable_grad():
        earlier = torch.compile(torch.sin, backend="aot_eager")(a)
        through_inductor(lambda h: (CASES["conv1d"].model(x.cumsum(2), weight), h[1:]))(earlier)
        torch.testing.assert_close(torch.autograd.grad(earlier.sum(), a, create_graph=True)[0], a.cos())


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_short_training_run_follows_eagers(name):
    case = CASES[name]
    start, ends = leaves(case), []
    for function in (rewritten(case.model), case.model):
        args = [x.detach().clone().requires_grad_() for x in start]
        optimiser = torch.optim.SGD(args, lr=0.05, momentum=0.5)
        for _ in range(4):
            optimiser.zero_grad()
            with torch.enable_grad():
                function(*args).sin().mean().backward()
            optimiser.step()
        ends.append([end - begin for end, begin in zip(args, start, strict=True)])
    assert all(step.any() for step in ends[0])
    torch.testing.assert_close(*ends)


class Calls(dispatcher.TorchDispatchMode):
    """The first arguments of each of our ops that is called below autograd."""

    def __init__(self):
        super().__init__()
        self.args = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "fusepass":
            self.args.setdefault(func.name().removeprefix("fusepass::"), args)
        return func(*args, **kwargs or {})


def ops_of(name):
    everything = torch._C._dispatch_get_all_op_names()
    return {op.removeprefix("fusepass::") for op in everything if op.startswith(f"fusepass::{name}")}


def detached(tensor, learns):
    return tensor.detach().requires_grad_(learns and tensor.is_floating_point())


@pytest.fixture
def zeroed_buffers():
    """opcheck also compares the padding in what trimul and attention save, which nothing writes."""
    empty = LaunchPlan.empty

    def zeros(program, *args):
        program.call(torch.Tensor.zero_, buffer := empty(program, *args))
        return buffer

    with mock.patch.object(LaunchPlan, "empty", zeros):
        yield


def test_every_op_belongs_to_a_case():
    assert ops_of("") == set(HELPERS).union(*map(ops_of, [*CASES, "projections"]))


@pytest.mark.parametrize("op", HELPERS)
def test_opcheck_passes_for_the_helpers(op):
    x = randn(1, 2, 3, 4, requires_grad=True)
    arguments = {
        "sdpa": (x, x, x, 0.0, False, 0.5, False),
        "lookup": (torch.arange(6, device=x.device).view(2, 3) % 3, randn(3, 4, requires_grad=True)),
        "exact": ([x.detach()] * 2, "mul", torch.bfloat16),
    }.get(op, ([x],))
    with torch.enable_grad():
        outcome = torch.library.opcheck(getattr(torch.ops.fusepass, op).default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


def test_opcheck_passes_for_dropouts_random_numbers():
    """The check through AOTAutograd is left out: it would compare two draws."""
    op, checks = torch.ops.fusepass.attention_dropout_numbers.default, ("test_schema", "test_faketensor")
    outcome = torch.library.opcheck(op, (randn(2, 5, 16), randn(2, 7, 16)), test_utils=checks)
    assert set(outcome.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_opcheck_passes_for_every_op(name, zeroed_buffers):
    case, args = CASES[name], leaves(CASES[name])
    with Calls() as calls:
        case.direct(*args)
        with torch.enable_grad():
            case.direct(*args).sum().backward()
    made = {op: given for op, given in calls.args.items() if op not in HELPERS}
    if name == "conv1d":  # only the pattern writes into a target
        operands, form, left, outputs, _ = made[name]
        made["conv1d_into"] = operands, randn(1, 2, outputs), form, left
    if name == "attention":  # only the pattern asks for a summary
        made["attention_mask_summary"] = made["attention_saved_summary"] = [randn(2, 40, 70) > 0], False, False
    if name == "mlp":  # only the pattern asks for a hidden tensor alone
        made["mlp_hidden"] = [randn(3, 8).half(), randn(16, 8).half()], "x up_weight", "relu"
    if name == "segments":  # only the pattern writes a site inline
        made["segments_inline"] = made[name]
    assert set(made) == ops_of(name) - {"attention_dropout_numbers"}
    check_each_op(made, name, "segments_inline")


@pytest.mark.slow
@pytest.mark.parametrize("passes_x", [False, True])
def test_opcheck_passes_for_the_projections(passes_x, zeroed_buffers):
    """They have no direct function: only the attention pattern calls them."""
    x, *weights = (randn(shape).requires_grad_() for shape in [(2, 3, 8), (16, 8), (4, 8)])
    form = {"working": FP32, "precision": None, "norm": "layer", "passes_x": passes_x}
    call = partial(_projections.call, x, None, None, [(weight, None) for weight in weights], **form)
    with Calls() as calls:
        call()
        with torch.enable_grad():
            sum(result.sum() for result in call()).backward()
    assert set(calls.args) == ops_of("projections")
    check_each_op(calls.args, "projections")


def check_each_op(calls, *differentiable):
    for op, given in calls.items():
        learns = op in differentiable
        given = tree_map_only(torch.Tensor, partial(detached, learns=learns), given)
        with torch.set_grad_enabled(learns):
            outcome = torch.library.opcheck(getattr(torch.ops.fusepass, op).default, given)
        assert set(outcome.values()) == {"SUCCESS"}, op


@pytest.mark.parametrize("name", CASES)
def test_dynamo_traces_each_function_whole(name):
    case, args = CASES[name], leaves(CASES[name])
    traced = torch.compile(case.direct, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(traced(*args), case.direct(*args))


@pytest.mark.parametrize("corrections", [(2, 3), (0.5, 1.5)])
def test_a_symbolic_number_of_a_spec_is_guarded(corrections):
    traced, x = torch.compile(ops.var_mean, backend="eager", fullgraph=True, dynamic=True), randn(3, 8)
    for correction in corrections:
        torch.testing.assert_close(traced(x, 1, correction=correction), torch.var_mean(x, 1, correction=correction))
