"""The convolution itself, and what prepares its operands: zero pads, a gate and a flip."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, atoms
from fusepass.graph.match.queries import is_zero
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Size
from fusepass.kernels.conv1d.spec import MOST_DILATION, MOST_TAPS, WIDEST_GROUP
from fusepass.patterns.conv1d import gates


@dataclass
class Operands:
    x: Operand
    weight: Operand
    bias: Term | None
    left: Size  # the zeros before x. Those after it follow from the result's length
    dilation: int
    flipped: bool = False
    gate: Operand | None = None  # multiplies x
    zeros: list[Term] = field(default_factory=list)  # that the model joins to x


@dataclass
class _Pad:
    source: Term
    time: Axis  # the source's
    left: Size
    right: Size
    zeros: list[Term]


def resembles(op: Op) -> bool:
    """A dense convolution is no near miss, unless it is as narrow as one group."""
    shape, groups = op.args["weight"].shape, symbolic.hint(op.args["groups"])
    return (
        len(shape) == 3
        and not op.args["transposed"]
        and (groups != 1 or max(map(symbolic.hint, shape[:2])) <= WIDEST_GROUP)
    )


def read_operands(convolved: Term, folds: bool) -> Operands:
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
    x = operands.x
    pair = gates.factors(x.term)
    if pair and all(gates.is_gate(factor, x.axes) for factor in pair):
        unrounded = x.term.core().value.dtype in (torch.float32, convolution.outputs[0].dtype)
        if unrounded and gates.has_one_reader(x.term.core(), convolution):
            operands.x, operands.gate = (Operand(factor, x.axes) for factor in pair)


def _fold_pads(operands: Operands) -> None:
    """A negative pad crops. Zeros that come after it would be taken for the elements that it removed."""
    sizes, right = operands.x.term.sizes, operands.left
    while pad := _pad(operands.x.term.core(), operands.x.axes[2]):
        sides = (pad.left, operands.left), (pad.right, right)
        if not all(sizes.at_most(-amount, 0) or sizes.at_most(later, 0) for amount, later in sides):
            return
        operands.x = Operand(pad.source, (*operands.x.axes[:2], pad.time))
        operands.left, right = operands.left + pad.left, right + pad.right
        operands.zeros += pad.zeros


def _pad(term: Term, time: Axis) -> _Pad | None:
    """Zeros on either side in `time`, and along no other axis."""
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
    term, axes = operands.weight.term.core(), operands.weight.axes
    if term.op.name == "flip" and term.axes:
        dims = [dim % len(term.axes) for dim in term.op.args["dims"] if term.axes[dim]]
        if dims == ([_dim(term, axes[2])] if axes[2] else []):
            operands.weight, operands.flipped = Operand(term.operand(term.op.args["self"]), axes), bool(dims)


def _dim(term: Term, axis: Axis) -> int | None:
    """Where the term has just this axis, whole."""
    return next((dim for dim, own in enumerate(term.axes) if axis and atoms(own) == atoms(axis)), None)
