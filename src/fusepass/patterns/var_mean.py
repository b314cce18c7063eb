"""The variance, or the standard deviation, and the mean of one tensor over the same axes: one call, or two."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass._torch.precision import FLOATS
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Fusion, Operand, Pattern, example
from fusepass.graph.match.indices import Axis, Sizes, atoms, extent
from fusepass.graph.match.profitability import Rule, at_least, fields
from fusepass.graph.match.terms import MOVES, RESHAPES, Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.kernels.var_mean.spec import Spec
from fusepass.ops import _var_mean as ops

_SPREADS = frozenset({"var_mean", "std_mean", "var", "std"})
_ELEMENTWISE = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "tanh",
    "sigmoid", "relu", "gelu", "silu", "clamp", "clamp_min", "where", "masked_fill", "addcmul", "maximum", "minimum",
})  # fmt: skip
_LEAST_ELEMENTS = 10**8  # inductor does fewer in the time that the host takes for the op and one more launch
_LEAST_IN_TRAINING = 25 * 10**7
_SHORT_ROW = 1025  # inductor holds a shorter one in registers, and then reads at the memory's full rate
_LONG_ROW = 1 << 17  # no cache keeps it for a normalisation, so inductor reads it twice as well


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    if len(anchor.outputs) == 2:
        yield partial(_match, anchor, anchor.outputs[1], context)
        return
    for mean in sorted(_means_of(anchor.args["self"], context), key=lambda mean: _dims(mean) != _dims(anchor)):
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


def _means_of(x: Value, context: Context) -> list[Op]:
    """In any shape. A tensor's means are filed once by the part that they read, as it may have thousands of slices."""
    source = _source(x)
    if (key := ("means", source)) not in context.memo:
        context.memo[key] = defaultdict(list)
        for op in (op for op in _readers(source) if op.name == "mean"):
            context.memo[key][_offsets(op.args["self"])].append(op)
    means = context.memo[key][_offsets(x)]
    return [op for op in means if same(_source(op.args["self"], RESHAPES), _source(x, RESHAPES))]


def _offsets(x: Value) -> tuple[Any, ...]:
    """Of the views and copies that lead to it, reshapes aside."""
    x = _source(x, RESHAPES)
    return (symbolic.expression(x.offset), *_offsets(x.op.inputs[0])) if x.op.name in MOVES else ()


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
    threshold = _threshold(inputs[0].value, dims, [spread, mean], context) if free_to_decline else {}
    named = sorted((at for at in range(2) if results[at].value.handles), key=lambda at: results[at].op.index)
    keepdim, root = anchor.args["keepdim"], anchor.name.startswith("std")
    spec = Spec(tuple(reduced), keepdim, correction, root, spread.dtype)
    return Fusion(
        root=results[found(next(iter(named), None), "its results exist only inside another call")],
        beside=[results[at] for at in named[1:]],
        axes=_kept(axes, reduced, keepdim),
        function=partial(_call, named=named, spec=spec),
        operands=Operand(x, axes),
        dtype=spread.dtype,
        replaces=[anchor, mean.op],
        deduced=[again],
        detail=f"{'std' if root else 'var'} and mean over axes {dims}" + ", from two calls" * (mean.op is not anchor),
        **threshold,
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


def _threshold(x: Value, dims: list[int], results: list[Value], context: Context) -> dict[str, Any]:
    """Inductor can share one pass over x between the reduction and its neighbours, and an opaque op cannot.

    `make sweep` measured the sizes on an H100.
    """
    source, trains = _source(x), results[0].requires_grad
    require(source.op.name not in _ELEMENTWISE, f"inductor fuses it with the `{source.op.name}` that computes x")
    readers = [op for result in results for op in _readers(result, MOVES | _ELEMENTWISE) if op.name in _ELEMENTWISE]
    elements, row, run = math.prod(x.shape), math.prod(x.shape[dim] for dim in dims), _contiguous_run(x, dims)
    rules = [at_least(elements, _LEAST_IN_TRAINING if trains else _LEAST_ELEMENTS, "elements")]
    if (key := ("readers", source)) not in context.memo:
        context.memo[key] = set(_readers(source, MOVES | _ELEMENTWISE))
    after_x, exact = context.memo[key], x.dtype == torch.float32
    if op := next((op for op in readers if op in after_x), None):
        rules.append(at_least(row, _LONG_ROW, "elements in a row that is normalised"))
        may_win = run is not None and not trains and rules[-1].met is not False
        require(may_win, f"inductor fuses it with the normalisation at {op.source}")
    if run is not None and (readers or not exact):
        rules.append(at_least(row, _SHORT_ROW, "elements in a row"))
    if run is not None and not (exact and same(run, row)):
        rules.append(
            Rule(run % 4 == 0, f"runs of a multiple of 4 adjacent elements, and they have {symbolic.hint(run):,}")
        )
    return fields("training" if trains else "inference", rules)


def _contiguous_run(x: Value, dims: list[int]) -> Any:
    """How many reduced elements lie side by side. None if x's fastest axis is kept."""
    run, strides = None, list(map(symbolic.hint, x.strides))
    for dim in sorted(dims, key=strides.__getitem__):
        if strides[dim] == (1 if run is None else symbolic.hint(run)) and symbolic.hint(x.shape[dim]) > 1:
            run = x.shape[dim] if run is None else run * x.shape[dim]
    return run


def _call(x: Any, named: list[int], spec: Spec) -> Any:
    results = ops.call(x if example(x).dtype in FLOATS else x.to(torch.float32), spec)
    return tuple(results[at] for at in named) if len(named) > 1 else results[named[0]]


PATTERN = Pattern(name="var_mean", needs=(_SPREADS,), anchors=_SPREADS, attempts=_attempts)
