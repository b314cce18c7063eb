"""Builds the fusion: one call of our op for whichever of the two results the model uses."""

from functools import partial
from typing import Any

import torch

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.fusion import Context, Fusion, example
from fusepass.graph.refusal import require
from fusepass.kernels.var_mean.spec import Spec
from fusepass.ops import _var_mean as ops
from fusepass.patterns.var_mean.match import Moments, dims_of, kept_axes
from fusepass.patterns.var_mean.profitability import threshold


def fusion(moments: Moments, context: Context) -> Fusion:
    (spread, mean), anchor = moments.results, moments.results[0].op
    source, dims = anchor.args["self"], dims_of(anchor)
    may_decline = not context.force and all(map(spread.sizes.hint, source.shape))  # inductor's mean of nothing is 0
    profitability = threshold(source, dims, [spread.value, mean.value], context) if may_decline else {}
    named = sorted((result for result in (spread, mean) if result.value.handles), key=lambda result: result.op.index)
    require(named, "its results exist only inside another call")
    keepdim, root = anchor.args["keepdim"], anchor.name.startswith("std")
    spec = Spec(tuple(moments.reduced), keepdim, moments.correction, root, spread.value.dtype)
    return Fusion(
        root=named[0],
        beside=named[1:],
        axes=kept_axes(moments.x.axes, moments.reduced, keepdim),
        function=partial(_call, named=[moments.results.index(result) for result in named], spec=spec),
        operands=moments.x,
        dtype=spread.value.dtype,
        replaces=[anchor, mean.op],
        deduced=[moments.again],
        detail=f"{'std' if root else 'var'} and mean over axes {dims}" + ", from two calls" * (mean.op is not anchor),
        **profitability,
    )


def _call(x: Any, named: list[int], spec: Spec) -> Any:
    results = ops.call(x if example(x).dtype in FLOATS else x.to(torch.float32), spec)
    return tuple(results[at] for at in named) if len(named) > 1 else results[named[0]]
