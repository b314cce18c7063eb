"""silu(conv1d(zero-padded x, weight)[a window in time] + bias), however it is spelled. A match starts at the conv."""

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.conv1d import match, replacement


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """Each root from the last, and also with the operands as the model hands them over, so that less is in its way."""
    if match.resembles(anchor):
        for root in match.roots(anchor):
            yield partial(_match, anchor, root, context, folds=True)
            yield partial(_match, anchor, root, context, folds=False)


def _match(anchor: Op, root: Value, context: Context, folds: bool) -> Fusion:
    result = found(match.read_result(anchor, root), "its result cannot be followed")
    operands = match.read_operands(result.convolved, folds)
    if folds and result.axes[2] and match.takes_gates(anchor, result.root):
        match.fold_gate(operands, anchor)
    require(not result.gate or match.is_channels_last(operands.x), "a gate joins only where x has its channels last")
    return replacement.fusion(operands, result, context)


PATTERN = Pattern(
    name="conv1d",
    needs=(frozenset({"conv1d", "convolution"}),),
    anchors=frozenset({"convolution"}),
    attempts=_attempts,
)
