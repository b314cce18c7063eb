"""The variance, or the standard deviation, and the mean of one tensor over the same axes: one call, or two."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusepass.graph.fusion import Context, Fusion, Operand, Pattern, example
from fusepass.graph.indices import Axis, Sizes, atoms, extent
from fusepass.graph.ir import Op, Value
from fusepass.graph.refusal import found, require
from fusepass.graph.sameness import same
from fusepass.graph.terms import MOVES, RESHAPES, Term
from fusepass.ops import _var_mean as ops
from fusepass.precision import FLOATS

_SPREADS = frozenset({"var_mean", "std_mean", "var", "std"})
_ELEMENTWISE = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "tanh",
    "sigmoid", "relu", "gelu", "silu", "clamp", "clamp_min", "where", "masked_fill", "addcmul", "maximum", "minimum",
})  # fmt: skip
_LEAST_ELEMENTS = 1 << 26  # inductor does fewer in the time that the host takes to call the op
_LONG_ROW = 1 << 17  # no cache keeps it for a normalisation, so inductor reads it twice as well


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    if len(anchor.outputs) == 2:
        yield partial(_match, anchor, anchor.outputs[1], context)
        return
    for mean in sorted(_means_of(anchor.args["self"]), key=lambda mean: _dims(mean) != _dims(anchor)):
        yield partial(_match, anchor, mean.outputs[0], context)


def _dims(op: Op) -> list[int]:
    rank = len(op.args["self"].shape)
    return sorted({dim % rank for dim in op.args.get("dim") or range(rank)}) if rank else []


def _source(x: Value, through: frozenset[str] = MOVES) -> Value:
    while x.op.name in through and (x.op.name == "_to_copy" or x.dtype == x.op.inputs[0].dtype):
        x = x.op.inputs[0]
    return x


def _readers(value: Value, through: frozenset[str] = MOVES) -> list[Op]:
    """The live ops that read it, directly or behind ops of the named kinds, in order."""
    seen: set[Op] = set()
    pending = [value]
    while pending:
        users = [user for user in pending.pop().users if user.live and user not in seen]
        seen.update(users)
        pending += (output for user in users if user.name in through for output in user.outputs)
    return sorted(seen, key=lambda op: op.index)


def _means_of(x: Value) -> list[Op]:
    """In any shape."""
    means = (op for op in _readers(_source(x)) if op.name == "mean")
    return [op for op in means if same(_source(op.args["self"], RESHAPES), _source(x, RESHAPES))]


def _match(anchor: Op, mean: Value, context: Context) -> Fusion:
    spread, source, dims, sizes = anchor.outputs[0], anchor.args["self"], _dims(anchor), Sizes()
    require(mean.dtype == spread.dtype == source.dtype, "the two results and the tensor differ in dtype")
    require(all(sizes.hint(size) > 0 for size in spread.shape), "the results are empty")
    listed = anchor.args["dim"] is None or anchor.args["dim"]
    require(listed or not spread.requires_grad, "torch's gradient for `dim=()` is not that of `dim=None`")
    correction = 1 if anchor.args["correction"] is None else sizes.fixed(anchor.args["correction"])
    require(math.isfinite(correction), "the correction is not finite")
    axes = [sizes.new_axis(size) for size in source.shape]
    labels = [axes, _means_axes(mean.op, axes, dims, sizes)]
    results = [
        Term(value, tuple(_kept(own, _dims(value.op), value.op.args.get("keepdim"))), sizes)
        for value, own in zip((spread, mean), labels, strict=True)
    ]
    inputs = [result.labelled(result.op.args["self"], own) for result, own in zip(results, labels, strict=True)]
    x, again = sorted(inputs, key=lambda term: term.op.index)  # the later may not exist at the first call
    x.core()  # splits the axes that a reshape has merged, perhaps by a copy
    flat = [(part, dim in dims) for dim, axis in enumerate(axes) for part in _parts(axis)]
    axes, reduced = [part for part, _ in flat], [dim for dim, (_, is_reduced) in enumerate(flat) if is_reduced]
    free_to_decline = not context.force and all(map(sizes.hint, source.shape))  # inductor's mean of nothing is 0
    if free_to_decline:
        _require_a_gain(inputs[0], dims, [spread, mean])
    named = sorted((at for at in range(2) if results[at].value.handles), key=lambda at: results[at].op.index)
    keepdim, root = anchor.args["keepdim"], anchor.name.startswith("std")
    settings = {"keepdim": keepdim, "correction": correction, "root": root, "dtype": spread.dtype}
    differentiable = any(result.value.requires_grad for result in results)
    small = free_to_decline and sizes.at_most(math.prod(source.shape), _LEAST_ELEMENTS - 1)
    return Fusion(
        root=results[found(next(iter(named), None), "its results exist only inside another call")],
        beside=[results[at] for at in named[1:]],
        axes=_kept(axes, reduced, keepdim),
        function=partial(_call, dims=reduced, named=named, differentiable=differentiable, **settings),
        operands=Operand(x, axes),
        dtype=spread.dtype,
        replaces=[anchor, mean.op],
        deduced=[again],
        detail=f"{'std' if root else 'var'} and mean over axes {dims}" + ", from two calls" * (mean.op is not anchor),
        too_small=f"x has under {_LEAST_ELEMENTS:,} elements" if small else "",
    )


def _means_axes(mean: Op, axes: list[Axis], dims: list[int], sizes: Sizes) -> list[Axis]:
    """The labels of the mean's input, given the variance's."""
    shape, reason = mean.args["self"].shape, "the mean is over other axes"
    if len(shape) == len(axes) and all(map(same, shape, map(extent, axes))):
        require(_dims(mean) == dims, reason)
        return axes
    require(all(map(sizes.hint, shape)), reason)
    own = found(sizes.regroup(axes, shape), reason)
    reduced = [atoms(digit for dim in at for digit in labels[dim]) for labels, at in ((axes, dims), (own, _dims(mean)))]
    require(reduced[0] == reduced[1], reason)
    return list(own)


def _parts(axis: Axis) -> list[Axis]:
    return [(digit,) for digit in atoms(axis)] if axis else [axis]


def _kept(axes: list[Axis], dims: list[int], keepdim: bool | None) -> list[Axis]:
    return [() if dim in dims else axis for dim, axis in enumerate(axes) if keepdim or dim not in dims]


def _require_a_gain(x: Term, dims: list[int], results: list[Value]) -> None:
    """Inductor can share one pass over x between the reduction and its neighbours, and an opaque op cannot."""
    source = _source(x.value)
    require(source.op.name not in _ELEMENTWISE, f"inductor fuses it with the `{source.op.name}` that computes x")
    after_x = set(_readers(source, MOVES | _ELEMENTWISE))
    meeting = (op for result in results for op in _readers(result, MOVES | _ELEMENTWISE) if op in after_x)
    if op := next((op for op in meeting if op.name in _ELEMENTWISE), None):
        wins = not results[0].requires_grad and _has_long_rows(x, dims)
        require(wins, f"inductor fuses it with the normalisation at {op.source}")


def _has_long_rows(x: Term, dims: list[int]) -> bool:
    shape, strides, sizes = x.value.shape, x.value.strides, x.sizes
    contiguous = any(sizes.hint(strides[dim]) == 1 < sizes.hint(shape[dim]) for dim in dims)
    return contiguous and not sizes.at_most(math.prod(shape[dim] for dim in dims), _LONG_ROW - 1)


def _call(x: Any, named: list[int], **settings: Any) -> Any:
    results = ops.call(x if example(x).dtype in FLOATS else x.to(torch.float32), **settings)
    return tuple(results[at] for at in named) if len(named) > 1 else results[named[0]]


PATTERN = Pattern(name="var_mean", needs=(_SPREADS,), anchors=_SPREADS, attempts=_attempts)
