"""Finds the mean that goes with a variance, and labels the axes of both."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Operand
from fusepass.graph.match.indices import Axis, Sizes, atoms, extent
from fusepass.graph.match.terms import MOVES, RESHAPES, Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value


class Moments(NamedTuple):
    """A spread and a mean of one tensor."""

    results: list[Term]  # the spread, then the mean
    x: Operand  # as the earlier of the two calls reads it
    again: Term  # as the later does
    reduced: list[int]  # of x's axes
    correction: float


def read_moments(anchor: Op, mean: Value) -> Moments:
    """Reads a spread and a mean as reductions of the same elements."""
    spread, source, dims, sizes = anchor.outputs[0], anchor.args["self"], dims_of(anchor), Sizes()
    require(mean.dtype == spread.dtype == source.dtype, "the two results and the tensor differ in dtype")
    require(all(sizes.hint(size) > 0 for size in spread.shape), "the results are empty")
    listed = anchor.args["dim"] is None or anchor.args["dim"]
    require(listed or not spread.requires_grad, "torch's gradient for `dim=()` is not that of `dim=None`")
    correction = 1 if anchor.args["correction"] is None else sizes.fixed(anchor.args["correction"])
    require(math.isfinite(correction), "the correction is not finite")
    axes = [sizes.new_axis(size) for size in source.shape]
    labels = [axes, _means_axes(mean.op, axes, dims, sizes)]
    results = [
        Term(value, tuple(kept_axes(own, dims_of(value.op), value.op.args.get("keepdim"))), sizes)
        for value, own in zip((spread, mean), labels, strict=True)
    ]
    inputs = [result.labelled(result.op.args["self"], own) for result, own in zip(results, labels, strict=True)]
    x, again = sorted(inputs, key=lambda term: term.op.index)  # the later may not exist at the first call
    x.core()  # splits the axes that a reshape has merged, perhaps by a copy
    flat = [(part, dim in dims) for dim, axis in enumerate(axes) for part in _parts(axis)]
    axes, reduced = [part for part, _ in flat], [dim for dim, (_, is_reduced) in enumerate(flat) if is_reduced]
    return Moments(results, Operand(x, axes), again, reduced, correction)


def means_of(x: Value, context: Context) -> list[Op]:
    """The means of x, in any shape. They are filed once by the part that they read, as x may have many slices."""
    source = source_of(x)
    if (key := ("means", source)) not in context.memo:
        context.memo[key] = defaultdict(list)
        for op in (op for op in readers_of(source) if op.name == "mean"):
            context.memo[key][_offsets(op.args["self"])].append(op)
    means = context.memo[key][_offsets(x)]
    return [op for op in means if same(source_of(op.args["self"], RESHAPES), source_of(x, RESHAPES))]


def _offsets(x: Value) -> tuple[Any, ...]:
    """The offsets of the views and copies that lead to x, reshapes aside."""
    x = source_of(x, RESHAPES)
    return (symbolic.expression(x.offset), *_offsets(x.op.inputs[0])) if x.op.name in MOVES else ()


def _means_axes(mean: Op, axes: list[Axis], dims: list[int], sizes: Sizes) -> list[Axis]:
    """The labels of the mean's input, given the variance's."""
    shape, reason = mean.args["self"].shape, "the mean is over other axes"
    if len(shape) == len(axes) and all(map(same, shape, map(extent, axes))):
        require(dims_of(mean) == dims, reason)
        return axes
    require(all(map(sizes.hint, shape)), reason)
    own = found(sizes.regroup(axes, shape), reason)
    reduced = [
        atoms(digit for dim in at for digit in labels[dim]) for labels, at in ((axes, dims), (own, dims_of(mean)))
    ]
    require(reduced[0] == reduced[1], reason)
    return list(own)


def dims_of(op: Op) -> list[int]:
    """The axes that an op reduces."""
    rank = len(op.args["self"].shape)
    return sorted({dim % rank for dim in op.args.get("dim") or range(rank)}) if rank else []


def kept_axes(axes: Sequence[Axis], dims: list[int], keepdim: bool | None) -> list[Axis]:
    """The axes of a reduction's result."""
    return [() if dim in dims else axis for dim, axis in enumerate(axes) if keepdim or dim not in dims]


def source_of(x: Value, through: frozenset[str] = MOVES) -> Value:
    """What x is a view, a copy or a cast of."""
    while x.op.name in through and (x.op.name == "_to_copy" or x.dtype == x.op.inputs[0].dtype):
        x = x.op.inputs[0]
    return x


def readers_of(value: Value, through: frozenset[str] = MOVES) -> list[Op]:
    """The live ops that read a value, directly or behind ops of the named kinds, in order."""
    seen: set[Op] = set()
    pending = [value]
    while pending:
        users = [user for user in pending.pop().users if user.live and user not in seen]
        seen.update(users)
        pending += (output for user in users if user.name in through for output in user.outputs)
    return sorted(seen, key=lambda op: op.index)


def _parts(axis: Axis) -> list[Axis]:
    return [(digit,) for digit in atoms(axis)] if axis else [axis]
