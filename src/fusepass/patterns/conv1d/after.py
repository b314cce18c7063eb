"""What follows the convolution: a window in time, a bias, SiLU, a gate, casts, and a copy into an order or tensor."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.indices import Axis, Window, atoms, indices, is_whole
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.queries import silu, summands
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op, Size, Value, call_name
from fusepass.patterns.conv1d import gates

_WORK = frozenset({"slice", "select", "clone", "_to_copy", "add", "silu", "mul", "copy"})  # that a fusion would save
_ASSIGNMENTS = frozenset({"copy_", "setitem", "__setitem__"})


@dataclass(frozen=True)
class Result:
    root: Term
    convolved: Term
    axes: tuple[Axis, Axis, Axis]  # batch, channels, and the steps that are kept
    start: Size  # the first of them
    bias: Term | None
    silu: bool
    gate: Term | None
    target: Term | None  # what the root copies into


def roots(anchor: Op) -> list[Value]:
    """Where a match may end, from the last. The convolution's own result is always one, to have a reason to give."""
    chain = list(_chain(anchor.outputs[0]))
    trains = any(value.requires_grad for value in chain)
    ends, worked = [], True
    for value in chain:
        worked |= value.op.name in _WORK
        if worked and (not trains if value.op.name == "copy" else value.visible):
            ends.append(value)
            worked = False
    first, *later = ends or chain
    return [*(value for value in reversed(later) if _can_end_at(anchor, value)), first]


def _can_end_at(anchor: Op, value: Value) -> bool:
    try:
        return read_result(anchor, value) is not None
    except Refusal:
        return False


def _chain(value: Value) -> Iterator[Value]:
    """It and its successors, for as long as nothing else reads them."""
    while True:
        yield value
        users = {user: None for user in value.users if user.live}
        if [user.name for user in users] == ["sigmoid", "mul"]:
            users.pop(next(iter(users)))
        op = next(iter(users), None)
        if op is None or len(users) > 1 or len(op.outputs) != 1 or op.name not in MOVES | _WORK:
            return
        if value.op.name == "copy" or op.outputs[0].dtype not in FLOATS:
            return
        value = op.outputs[0]


def read_result(anchor: Op, value: Value) -> Result | None:
    root = term = Term.of(value)
    target = bias = gate = None
    if value.op.name == "copy":
        target, term = root.labelled(value.op.args["self"], root.axes), root.operand(value.op.args["src"])
        if not _may_be_written(target, value.op) or term.value.device != value.device:
            return None
    if not silu(term) and (pair := gates.factors(term)) and gates.takes_gates(anchor, root):
        term, gate = pair[::-1] if gates.is_stored(pair[0]) else pair
    activated = silu(term)
    term = activated or term
    if anchor.args["bias"] is None and (pair := summands(term)):
        term, bias = pair if pair[0].core().op is anchor else pair[::-1]
    convolved = term.core()
    if convolved.op is not anchor or set(convolved.indices) != set(root.indices):
        return None
    batch, channels, time = convolved.axes
    start: Size = 0
    while len(time) == 1 and isinstance(window := time[0], Window) and root.sizes.equal(window.step, 1):
        start, time = start + window.start, atoms(window.inner)
    if not all(map(is_whole, (batch, channels, time))) or (bias and set(bias.core().indices) != set(indices(channels))):
        return None
    axes = batch, channels, time
    if gate and not (gates.is_gate(gate, axes) and memory_order(root, axes)[-1] == 1):
        return None
    return Result(root, convolved, axes, start, bias, activated is not None, gate, target)


def _may_be_written(target: Term, copy: Op) -> bool:
    """By an op that autograd does not see. torch refuses a target whose elements overlap, and so it is left to."""
    tracked = copy.grad_enabled and any(term.value.requires_grad for term in target.history())
    overlaps = any(
        axis and target.sizes.hint(stride) == 0 for axis, stride in zip(target.axes, target.value.strides, strict=True)
    )
    return call_name(copy.node) in _ASSIGNMENTS and not tracked and not overlaps
