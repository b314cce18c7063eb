"""(norm(x) · scale[i] + addend) + shift[i], where i differs from one segment of rows to the next.

A match starts at the first write of a loop over slices, at a `cat` of slices, or at a product with a gathered table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.trace.ir import Op
from fusepass.patterns.segments.calls import Delivery, fusion
from fusepass.patterns.segments.formula import Reach, read_formula
from fusepass.patterns.segments.places import Place, places_at


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """Each later attempt takes in less, so that less can stand in its way."""
    for place in places_at(anchor, context):
        yield partial(_match, place, Reach.NORM, Delivery.CHEAPEST)
        yield partial(_match, place, Reach.CASTS, Delivery.CHEAPEST)
        if place.groups:
            yield partial(_match, place, Reach.CASTS, Delivery.IN_PLACE)
            yield partial(_match, place, Reach.NEAREST, Delivery.IN_PLACE)
            yield partial(_match, place, Reach.CASTS, Delivery.COPIED)
        yield partial(_match, place, Reach.NEAREST, Delivery.COPIED if place.groups else Delivery.CHEAPEST)


def _match(place: Place, reach: Reach, delivery: Delivery) -> Fusion:
    return fusion(place, read_formula(place, reach), reach, delivery)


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
