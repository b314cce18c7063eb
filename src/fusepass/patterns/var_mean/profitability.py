"""When var_mean pays. `make sweep` measured the sizes on an H100.

Inductor can share one pass over x between the reduction and its neighbours, and an opaque op cannot.
"""

import math
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context
from fusepass.graph.match.profitability import Rule, at_least, threshold_fields
from fusepass.graph.match.terms import MOVES
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Value
from fusepass.patterns.var_mean.match import readers_of, source_of

_ELEMENTWISE = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "pow", "sqrt", "rsqrt", "reciprocal", "exp", "log", "tanh",
    "sigmoid", "relu", "gelu", "silu", "clamp", "clamp_min", "where", "masked_fill", "addcmul", "maximum", "minimum",
})  # fmt: skip
_LEAST_ELEMENTS = 10**8  # inductor does fewer in the time that the host takes for the op and one more launch
_LEAST_IN_TRAINING = 25 * 10**7
_SHORT_ROW = 1025  # inductor holds a shorter one in registers, and then reads at the memory's full rate
_LONG_ROW = 1 << 17  # no cache keeps it for a normalisation, so inductor reads it twice as well


def threshold(x: Value, dims: list[int], results: list[Value], context: Context) -> dict[str, Any]:
    """The fusion's fields about its size. It refuses where inductor wins at any size."""
    source, trains = source_of(x), results[0].requires_grad
    require(source.op.name not in _ELEMENTWISE, f"inductor fuses it with the `{source.op.name}` that computes x")
    readers = [op for result in results for op in readers_of(result, MOVES | _ELEMENTWISE) if op.name in _ELEMENTWISE]
    elements, row, run = math.prod(x.shape), math.prod(x.shape[dim] for dim in dims), _contiguous_run(x, dims)
    rules = [at_least(elements, _LEAST_IN_TRAINING if trains else _LEAST_ELEMENTS, "elements")]
    if (key := ("readers", source)) not in context.memo:
        context.memo[key] = set(readers_of(source, MOVES | _ELEMENTWISE))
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
    return threshold_fields("training" if trains else "inference", rules)


def _contiguous_run(x: Value, dims: list[int]) -> Any:
    """How many reduced elements lie side by side. None if x's fastest axis is kept."""
    run, strides = None, list(map(symbolic.hint, x.strides))
    for dim in sorted(dims, key=strides.__getitem__):
        if strides[dim] == (1 if run is None else symbolic.hint(run)) and symbolic.hint(x.shape[dim]) > 1:
            run = x.shape[dim] if run is None else run * x.shape[dim]
    return run
