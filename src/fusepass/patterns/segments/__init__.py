"""(norm(x) · scale[i] + addend) + shift[i], where i differs from one segment of rows to the next.

A match starts at the first write of a loop over slices, at a `cat` of slices, or at a product with a gathered table.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.fusion import Context, Fusion, Pattern
from fusepass.graph.ir import Op
from fusepass.patterns.segments import calls
from fusepass.patterns.segments.formula import Reach, read_formula
from fusepass.patterns.segments.places import Place, places_at


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """Each later attempt takes in less, so that less can stand in its way."""
    for place in places_at(anchor, context):
        yield partial(_match, place, Reach.NORM, False)
        yield partial(_match, place, Reach.CASTS, False)
        if place.groups:
            yield partial(_match, place, Reach.CASTS, True)
        yield partial(_match, place, Reach.NEAREST, bool(place.groups))


def _match(place: Place, reach: Reach, in_place: bool) -> Fusion:
    return calls.fusion(place, read_formula(place, reach), reach, in_place)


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
