"""Reads a convolution and what surrounds it.

Before it may stand zero pads, a gate and a flip of the weight. After it may stand a window in time, a bias, SiLU, a
gate, casts, and a copy into another order or tensor. Gates are products as in LFM2's C · conv(B · x).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fusepass._torch import symbolic
from fusepass._torch.precision import FLOATS
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, Window, atoms, indices, is_whole
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.queries import CONTRACTIONS, is_zero, silu, summands
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import Refusal, require
from fusepass.graph.trace.ir import Op, Size, Value, call_name
from fusepass.kernels.conv1d.spec import MOST_DILATION, MOST_TAPS, WIDEST_GROUP

_WORK = frozenset({"slice", "select", "clone", "_to_copy", "add", "silu", "mul", "copy"})  # that a fusion would save
_ASSIGNMENTS = frozenset({"copy_", "setitem", "__setitem__"})
_MOST_GATED_TAPS = 8


@dataclass
class Operands:
    """The convolution's inputs, from before whatever is folded into it."""

    x: Operand
    weight: Operand
    bias: Term | None
    left: Size  # the zeros before x. Those after it follow from the result's length
    dilation: int
    flipped: bool = False
    gate: Operand | None = None  # multiplies x
    zeros: list[Term] = field(default_factory=list)  # that the model joins to x


class _Pad(NamedTuple):
    """A `source` with zeros on either side in time."""

    source: Term
    time: Axis  # the source's
    left: Size
    right: Size
    zeros: list[Term]


def resembles(op: Op) -> bool:
    """Whether it is a 1D convolution worth reporting. A dense one is not, unless it is as narrow as one group."""
    shape, groups = op.args["weight"].shape, symbolic.hint(op.args["groups"])
    return (
        len(shape) == 3
        and not op.args["transposed"]
        and (groups != 1 or max(map(symbolic.hint, shape[:2])) <= WIDEST_GROUP)
    )


def read_operands(convolved: Term, folds: bool) -> Operands:
    """The convolution's inputs, if the kernels take their shapes. If it `folds`, from before any pads and flip."""
    args, sizes = convolved.op.args, convolved.sizes
    (batch, channels, _), (_, inputs, length) = convolved.axes, args["input"].shape
    (outputs, members, taps), groups = args["weight"].shape, args["groups"]
    require(sizes.equal(args["stride"][0], 1), f"it has a stride of {args['stride'][0]}")
    require(sizes.at_most(taps, MOST_TAPS), f"its filter has over {MOST_TAPS} taps")
    narrow = sizes.at_most(members, WIDEST_GROUP) and sizes.at_most(outputs - WIDEST_GROUP * groups, 0)
    require(narrow, f"its groups have over {WIDEST_GROUP} channels, which cuDNN handles well")
    require(sizes.hint(length) > 0, "the tensors are empty")

    def operand(name: str, *axes: Axis) -> Operand:
        return Operand(convolved.labelled(args[name], axes), axes)

    operands = Operands(
        x=operand("input", batch, sizes.new_axis(inputs), sizes.new_axis(length)),
        weight=operand("weight", channels, sizes.new_axis(members), sizes.new_axis(taps)),
        bias=None if args["bias"] is None else convolved.labelled(args["bias"], [channels]),
        left=args["padding"][0],
        dilation=sizes.fixed(args["dilation"][0]),
    )
    require(operands.dilation <= MOST_DILATION, f"the dilation is above {MOST_DILATION}")
    if folds:
        _fold_pads(operands)
        _fold_flip(operands)
    return operands


def fold_gate(operands: Operands, convolution: Op) -> None:
    """Replaces x by its two factors, if the kernel can multiply them on its way."""
    x = operands.x
    pair = _factors(x.term)
    if pair and all(_is_gate(factor, x.axes) for factor in pair):
        unrounded = x.term.core().value.dtype in (torch.float32, convolution.outputs[0].dtype)
        if unrounded and _has_one_reader(x.term.core(), convolution):
            operands.x, operands.gate = (Operand(factor, x.axes) for factor in pair)


def _fold_pads(operands: Operands) -> None:
    """Takes in x's zero pads. It stops at a crop that zeros follow, which would be taken for what it removed."""
    sizes, right = operands.x.term.sizes, operands.left
    while pad := _pad(operands.x.term.core(), operands.x.axes[2]):
        sides = (pad.left, operands.left), (pad.right, right)
        if not all(sizes.at_most(-amount, 0) or sizes.at_most(later, 0) for amount, later in sides):
            return
        operands.x = Operand(pad.source, (*operands.x.axes[:2], pad.time))
        operands.left, right = operands.left + pad.left, right + pad.right
        operands.zeros += pad.zeros


def _pad(term: Term, time: Axis) -> _Pad | None:
    """The term as a pad or a `cat` with zeros on either side in `time`, and along no other axis."""
    op, sizes, dim = term.op, term.sizes, _dim(term, time)
    if dim is None:
        return None
    rank, zeros = len(term.axes), []
    if op.name == "constant_pad_nd" and is_zero(op.args["value"]):
        amounts, at = [*op.args["pad"], *[0] * 2 * rank], 2 * (rank - 1 - dim)
        if not all(sizes.equal(amount, 0) for amount in amounts[:at] + amounts[at + 2 :]):
            return None
        source, (left, right) = op.args["self"], amounts[at : at + 2]
    elif op.name == "cat" and op.args["dim"] % rank == dim and all(len(v.shape) == rank for v in op.args["tensors"]):
        pieces = [term.labelled(value, ()) for value in op.args["tensors"]]
        zeros = list(filter(is_zero, pieces))
        if len(pieces) - len(zeros) != 1:
            return None
        at = next(at for at, piece in enumerate(pieces) if piece not in zeros)
        left, right = (sum(piece.value.shape[dim] for piece in side) for side in (pieces[:at], pieces[at + 1 :]))
        source = pieces[at].value
    else:
        return None
    if sizes.hint(source.shape[dim]) == 0 or source.dtype != term.value.dtype:
        return None
    own = sizes.new_axis(source.shape[dim])
    return _Pad(term.labelled(source, (*term.axes[:dim], own, *term.axes[dim + 1 :])), own, left, right, zeros)


def _fold_flip(operands: Operands) -> None:
    """Takes in a flip of the weight's taps."""
    term, axes = operands.weight.term.core(), operands.weight.axes
    if term.op.name == "flip" and term.axes:
        dims = [dim % len(term.axes) for dim in term.op.args["dims"] if term.axes[dim]]
        if dims == ([_dim(term, axes[2])] if axes[2] else []):
            operands.weight, operands.flipped = Operand(term.operand(term.op.args["self"]), axes), bool(dims)


def _dim(term: Term, axis: Axis) -> int | None:
    """The dimension at which the term has just this axis, whole."""
    return next((dim for dim, own in enumerate(term.axes) if axis and atoms(own) == atoms(axis)), None)


@dataclass(frozen=True)
class Result:
    """What is done between the convolution and the root."""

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
    """The value and its successors, for as long as nothing else reads them."""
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
    """Reads a value as gate · silu(window(convolution) + bias), perhaps copied into a target."""
    root = term = Term.of(value)
    target = bias = gate = None
    if value.op.name == "copy":
        target, term = root.labelled(value.op.args["self"], root.axes), root.operand(value.op.args["src"])
        if not _may_be_written(target, value.op) or term.value.device != value.device:
            return None
    if not silu(term) and (pair := _factors(term)) and takes_gates(anchor, root):
        term, gate = pair[::-1] if _is_stored(pair[0]) else pair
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
    if gate and not (_is_gate(gate, axes) and memory_order(root, axes)[-1] == 1):
        return None
    return Result(root, convolved, axes, start, bias, activated is not None, gate, target)


def _may_be_written(target: Term, copy: Op) -> bool:
    """Whether an op that autograd does not see may write the target. One that overlaps is for torch to refuse."""
    tracked = copy.grad_enabled and any(term.value.requires_grad for term in target.history())
    overlaps = any(
        axis and target.sizes.hint(stride) == 0 for axis, stride in zip(target.axes, target.value.strides, strict=True)
    )
    return call_name(copy.node) in _ASSIGNMENTS and not tracked and not overlaps


def takes_gates(convolution: Op, root: Term) -> bool:
    """Whether gates may join: for short depthwise filters in inference. A decode step is left to inductor anyway."""
    channels, members, taps = map(symbolic.hint, convolution.args["weight"].shape)
    _, inputs, _ = map(symbolic.hint, convolution.args["input"].shape)
    depthwise = members == 1 and channels == inputs and symbolic.hint(convolution.outputs[0].shape[2]) > 1
    return depthwise and taps <= _MOST_GATED_TAPS and not root.value.requires_grad and root.op.name != "copy"


def _factors(term: Term) -> tuple[Term, Term] | None:
    """The two tensors of a product that is not in place."""
    core = term.core()
    bound = core.op.bind("self", "other") if core.op.name == "mul" else None
    if bound is None or not isinstance(bound[1], Value) or core.op in core.value.storage.writes:
        return None
    return core.operand(bound[0]), core.operand(bound[1])


def _is_stored(factor: Term) -> bool:
    """Whether it lies in memory anyway. Inductor would compute any other factor within the product, for nothing."""
    core = factor.core()
    return core.op.name in CONTRACTIONS or core.op.node.op == "placeholder"


def _is_gate(factor: Term, axes: Sequence[Axis]) -> bool:
    """Whether the kernel can load this factor: stored, whole and with channels last."""
    core = factor.core()
    whole = set(core.indices) == {index for axis in axes for index in indices(axis)} == set(factor.indices)
    same = core.value.storage is factor.value.storage and factor.value.dtype in FLOATS
    return _is_stored(factor) and whole and same and bool(axes[2]) and memory_order(factor, axes)[-1] == 1


def is_channels_last(x: Operand) -> bool:
    """Whether x's channels are its fastest axis. The tiles that change the order are not tuned for a gate."""
    return memory_order(x.term.leaf(x.term.value.dtype, x.is_filled_by), x.axes)[-1] == 1


def _has_one_reader(term: Term, reader: Op) -> bool:
    """Whether only `reader` uses the term. Otherwise it is computed anyway, and is less to read than its factors."""
    while term.via and term.op is not reader:
        if any(user.live and user is not term.via.op for user in term.value.users):
            return False
        term = term.via
    return True
