"""silu(conv1d(zero-padded x, weight)[a window in time] + bias), however it is spelled. A match starts at the conv."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.conv1d import calls
from fusepass.patterns.conv1d.after import read_result, roots
from fusepass.patterns.conv1d.before import fold_gate, read_operands, resembles
from fusepass.patterns.conv1d.gates import is_channels_last, takes_gates


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """Each root is also tried with the operands as the model hands them over, so that less can stand in its way."""
    if resembles(anchor):
        for root in roots(anchor):
            yield partial(_match, anchor, root, context, folds=True)
            yield partial(_match, anchor, root, context, folds=False)


def _match(anchor: Op, root: Value, context: Context, folds: bool) -> Fusion:
    result = found(read_result(anchor, root), "its result cannot be followed")
    operands = read_operands(result.convolved, folds)
    if folds and result.axes[2] and takes_gates(anchor, result.root):
        fold_gate(operands, anchor)
    require(not result.gate or is_channels_last(operands.x), "a gate joins only where x has its channels last")
    return calls.fusion(operands, result, context)


PATTERN = Pattern(
    name="conv1d",
    needs=(frozenset({"conv1d", "convolution"}),),
    anchors=frozenset({"convolution"}),
    attempts=_attempts,
)
