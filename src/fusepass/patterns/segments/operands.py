"""Which tensors the op reads for a formula, and with which axes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Size
from fusepass.patterns.segments.formula import Formula, Reach, Rows
from fusepass.patterns.segments.norm import Norm, narrowest, read_norm
from fusepass.patterns.segments.places import Place
from fusepass.patterns.segments.vectors import Vectors, in_one_table, lookup, rounding, separately

_MOST_TABLE_ROWS = 256  # more are positions or tokens. The backward keeps a slot for each


@dataclass(frozen=True)
class Source:
    """A tensor of rows, with the copy or the norm before it that the op makes needless."""

    term: Term
    steps: str = ""
    norm: Norm | None = None
    skipped: Sequence[Op] = ()


def read_sources(formula: Formula, reach: Reach) -> dict[str, Source]:
    normed = "x" if reach == Reach.NORM and len(formula.updated) < 2 else None
    return {name: _source(rows, formula, reach, name == normed) for name, rows in formula.sides.items()}


def _source(rows: Rows, formula: Formula, reach: Reach, may_be_normed: bool) -> Source:
    term, skipped = rows.term, []
    if rows.norm or reach == Reach.NEAREST:
        return Source(term, rows.steps, rows.norm, rows.norm.ops if rows.norm else ())
    if rows.updated and term.op.name in ("clone", "_to_copy"):
        before = term.before_move() if term.op.name == "clone" else narrowest(term)
        if before and before is not term:
            term, skipped = before, [term.op]
    if may_be_normed and (norm := read_norm(term, formula.root.axes[-1])):
        return Source(norm.input, rounding(torch.float32, term.value.dtype) + rows.steps, norm, [*skipped, *norm.ops])
    return Source(narrowest(term), rows.steps, None, skipped)


def read_vectors(formula: Formula, reach: Reach) -> tuple[list[Vectors], Sequence[Size]]:
    """The scale and any shift, and each segment's table row."""
    given, deep, sizes = [formula.scale, *filter(None, [formula.shift])], reach > Reach.NEAREST, formula.root.sizes
    if chooser := formula.chooser:
        few = sizes.at_most(extent(chooser.axis), _MOST_TABLE_ROWS)
        require(few, f"the table has over {_MOST_TABLE_ROWS} rows, so it is no table of segments")
        others = [found(lookup(pieces[0], formula.root.axes[-1]), "the shift is not gathered") for pieces in given[1:]]
        formula.also_read += [other.index for other in others]
        return [one.vectors(deep) for one in (chooser, *others)], ()
    tables, count = [in_one_table(pieces) if deep else None for pieces in given], len(formula.scale)
    choices = [(list(table.rows), extent(table.axis)) for table in tables if table and table.rows]
    rows, length = choices[0] if choices else ([0] * count, 1)
    agree = all(tables) and all(same(choice, choices[0]) for choice in choices)
    if agree and (not formula.root.value.requires_grad or sizes.at_most(length, _MOST_TABLE_ROWS)):
        return list(filter(None, tables)), rows
    pairs = zip(tables, given, strict=True)
    return [table if table and not table.rows else separately(pieces, deep) for table, pieces in pairs], range(count)


def result_axes(place: Place, formula: Formula, vectors: list[Vectors]) -> tuple[list[Axis], Axis]:
    """The root's batch, rows and channels, and the part of the rows that lies within one step of the bounds.

    No table varies along the rows. Segments of frames take in the frames' pixels, so that x needs no copy.
    """
    *tokens, channels = formula.root.axes
    tables = {i for one in vectors for table in one.tables for i in table.indices}
    free = [at for at, axis in enumerate(tokens) if not tables & set(indices(axis))]
    inner: list[int] = []
    if formula.chooser is None:
        cut = len(tokens) + 1 + found(place.dim, "it has no axis of rows")
        inner = list(range(cut + 1, len(tokens))) if cut and set(range(cut + 1, len(tokens))) <= set(free) else []
        rows = [cut, *inner]
    else:
        index = set(formula.chooser.index.indices)
        chosen = [at for at in free if index & set(indices(tokens[at]))]
        rows = (chosen or free)[-1:] if len(tokens) <= 2 or not chosen else chosen

    def merged(positions: Iterable[int]) -> Axis:
        return tuple(digit for at in positions for digit in tokens[at])

    batch = [at for at in range(len(tokens)) if at not in rows]
    return [*[merged(batch)] * bool(batch), merged(rows), channels], merged(inner)
