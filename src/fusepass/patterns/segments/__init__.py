"""(norm(x) · scale[i] + addend) + shift[i], where i differs from one segment of rows to the next.

A match starts at the first write of a loop over slices, at a `cat` of slices, or at a product with a gathered table.
"""

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.trace.ir import Op
from fusepass.patterns.segments.match.arithmetic import Reach, Reader
from fusepass.patterns.segments.match.segments import Candidate, candidates_at
from fusepass.patterns.segments.replacement import Delivery, fusion


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The matches to try. Each later one takes in less, so that less can stand in its way."""
    for candidate in candidates_at(anchor, context):
        match = partial(_match, candidate, context)
        yield partial(match, Reach.NORM, Delivery.CHEAPEST)
        yield partial(match, Reach.CASTS, Delivery.CHEAPEST)
        if candidate.updates:
            yield partial(match, Reach.CASTS, Delivery.IN_PLACE)
            yield partial(match, Reach.NEAREST, Delivery.IN_PLACE)
            yield partial(match, Reach.CASTS, Delivery.COPIED)
        yield partial(match, Reach.NEAREST, Delivery.COPIED if candidate.updates else Delivery.CHEAPEST)


def _match(candidate: Candidate, context: Context, reach: Reach, delivery: Delivery) -> Fusion:
    return fusion(candidate, Reader(candidate, reach).read(), reach, delivery, context)


PATTERN = Pattern(
    name="segments",
    needs=(
        frozenset({"mul", "mul_", "imul", "multiply", "multiply_", "addcmul", "addcmul_", "__mul__", "__imul__"}),
        frozenset({
            "getitem", "__getitem__", "select", "narrow", "slice", "index", "index_select", "embedding", "gather",
            "where",
        }),
    ),
    anchors=frozenset({"mul", "addcmul", "add", "copy", "cat"}),
    attempts=_attempts,
)  # fmt: skip
