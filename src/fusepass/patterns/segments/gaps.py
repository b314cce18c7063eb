"""What a new tensor holds in the rows that no segment covers, and whether there can be any."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import extent
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Size
from fusepass.patterns.segments.formula import Formula
from fusepass.patterns.segments.places import Place

_BLANKS = frozenset({"empty", "empty_like", "new_empty", "empty_strided", "zeros", "zeros_like", "new_zeros"})


def gap_settings(place: Place, formula: Formula) -> dict[str, Any]:
    """The form's fields. Only the last resort puts a guard on the bounds."""
    tiled, sizes = {"gaps": "addend" if formula.addend else "zeros"}, formula.root.sizes
    if _tiles(formula, same, lambda start, stop: all(isinstance(n, int) for n in (start, stop)) and start <= stop):
        return tiled
    if not place.groups:
        return {"joined": True}
    if formula.updated:
        return {"gaps": formula.updated[0], "updated": formula.updated}
    if content := initial_content(place, formula):
        return {"gaps": content}
    covers = _tiles(formula, sizes.equal, lambda start, stop: sizes.at_most(start - stop, 0))
    require(covers, "the segments leave a part of the output as it was, and the op cannot write it in place")
    return tiled


def _tiles(formula: Formula, equal: Callable[[Size, Size], bool], ordered: Callable[[Size, Size], bool]) -> bool:
    if not formula.bounds:
        return True
    starts, stops = zip(*formula.bounds, strict=True)
    return all(map(ordered, starts, stops)) and all(map(equal, (*starts, extent(formula.rows)), (0, *stops)))


def initial_content(place: Place, formula: Formula) -> str | None:
    """Of a tensor that is made for the loop: "zeros", or the name of the operand that it is a copy of."""
    op = place.before.op
    if place.groups[0].first:
        return None
    is_copy = op.name == "clone" and op.grad_enabled == formula.root.op.grad_enabled
    for name, rows in formula.sides.items() if is_copy else ():
        if not (rows.steps or rows.norm) and same(rows.term.value, op.inputs[0]):
            return name
    return "zeros" if place.before.maker.name in _BLANKS else None
