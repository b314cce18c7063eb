"""The variance, or the standard deviation, and the mean of one tensor over the same axes: one call, or two."""

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.var_mean.match import dims_of, means_of, read_moments
from fusepass.patterns.var_mean.replacement import fusion

_SPREADS = frozenset({"var_mean", "std_mean", "var", "std"})


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The anchor with its own mean, or else with each mean of the same tensor, from those over the same axes."""
    if len(anchor.outputs) == 2:
        yield partial(_match, anchor, anchor.outputs[1], context)
        return
    for mean in sorted(means_of(anchor.args["self"], context), key=lambda mean: dims_of(mean) != dims_of(anchor)):
        yield partial(_match, anchor, mean.outputs[0], context)


def _match(anchor: Op, mean: Value, context: Context) -> Fusion:
    return fusion(read_moments(anchor, mean), context)


PATTERN = Pattern(name="var_mean", needs=(_SPREADS,), anchors=_SPREADS, attempts=_attempts)
