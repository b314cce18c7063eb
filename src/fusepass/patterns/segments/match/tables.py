"""The scale and the shift: which table they come from, who chooses the row, and what is done to them on the way."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.equivalence import faithful_history, same, same_axes, same_digit, same_elements
from fusepass.graph.match.indices import Axis, Index, Window, atoms, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require_float
from fusepass.graph.trace.ir import Size, Value
from fusepass.kernels.segments.spec import ROUNDINGS

LOOKUPS = ("index_select", "index", "embedding", "gather", "where")
_INTEGERS = (torch.int32, torch.int64)

Stop = tuple[str, Term]  # a term, and the steps that lead from it to the vector


@dataclass(frozen=True)
class Vectors:
    """The tensors that hold a scale or a shift, and the steps from them to the arithmetic."""

    steps: str
    tables: Sequence[Term]  # one table, or one vector for each table row
    axis: Axis = ()  # the table's rows
    rows: Sequence[Size] = ()  # each segment's, if they are in one table
    also_read: Sequence[Term] = ()  # the same table, as the other segments read it


@dataclass(frozen=True)
class Lookup:
    """A gather from a table, or a `where` between two vectors."""

    choice: str
    index: Term
    steps: str  # after the lookup
    tables: Sequence[Term]
    axis: Axis = ()

    def chooses_like(self, other: Lookup) -> bool:
        ours, theirs = ((one.choice, len(one.tables), [digit.size for digit in one.axis]) for one in (self, other))
        return same(ours, theirs) and same_elements(self.index, other.index)

    def vectors(self, deep: bool) -> Vectors:
        before = separately(self.tables, deep)
        return replace(before, steps=before.steps + self.steps, axis=self.axis)


def rounding(source: torch.dtype, target: torch.dtype) -> str:
    """The spec's step for a cast."""
    require_float(target)
    return "" if source == target else ROUNDINGS[target]


def _chain(term: Term) -> Iterator[Stop]:
    """The term, and each earlier one behind views, casts and additions of one."""
    steps = ""
    while True:
        yield steps, term
        op, dtype = term.op, term.value.dtype
        if dtype not in FLOATS or not op.inputs or op.inputs[0].dtype not in FLOATS:
            return
        if op.name == "add" and (bound := op.bind("self", "other")) and same(bound[1], 1.0):
            steps, term = f"1{ROUNDINGS[dtype]}{steps}", term.operand(bound[0])
        elif before := term.before_move():
            steps, term = rounding(before.value.dtype, dtype) + steps, before
        else:
            return


def _stops(term: Term) -> list[Stop]:
    """The terms of the chain that Dynamo's graph can name."""
    stops = [stop for stop in _chain(term) if stop[1].value.visible]
    return found(stops or None, f"a vector exists only inside `{term.op.node.name}`")


def _most_steps(stop: Stop) -> tuple[int, int]:
    """Ranks stops by the work that they take in. A cast that only widens is no step, but still counts."""
    return len(stop[0]), -stop[1].value.dtype.itemsize


def separately(terms: Sequence[Term], deep: bool) -> Vectors:
    """The vectors, each as a tensor of its own. If `deep`, from before as many steps as they share."""
    chains = list(map(_stops, terms))
    nearest = [chain[0] for chain in chains]
    for stops in [[max(chain, key=_most_steps) for chain in chains]] * deep + [nearest]:
        if len({(steps, term.value.dtype) for steps, term in stops}) == 1:
            (steps, _), *_ = stops
            return Vectors(steps, [term for _, term in stops])
    raise Refusal("the segments' vectors differ in dtype")


def in_one_table(terms: Sequence[Term]) -> Vectors | None:
    """The vectors as one tensor, if each is a row of one table or all are the same."""
    first, *others = map(_stops, terms)
    for steps, term in sorted(first, key=_most_steps, reverse=True):
        twins = [next((t for s, t in chain if s == steps and same(t.value, term.value)), None) for chain in others]
        if all(twins) and (table := _as_table([term, *filter(None, twins)], steps)):
            return table
    return None


def _as_table(terms: list[Term], steps: str) -> Vectors | None:
    """Views of one tensor as its rows, if they differ only in the entry that they select on one axis."""
    first, labels = terms[0], [list(map(atoms, term.axes)) for term in terms]
    if any(list(map(len, axes)) != list(map(len, labels[0])) for axes in labels):
        return None
    columns = zip(*([digit for axis in axes for digit in axis] for axes in labels), strict=True)
    differing = [digits for digits in columns if not all(same_digit(digit, digits[0]) for digit in digits)]
    if not differing:
        return Vectors(steps, [first], also_read=terms[1:])
    picks = [d for d in differing[0] if isinstance(d, Window) and not d.inner and same(d.size, differing[0][0].size)]
    if len(differing) > 1 or len(picks) < len(terms):
        return None
    rows = first.sizes.new_axis(picks[0].size)
    axes = tuple(tuple(rows[0] if digit is picks[0] else digit for digit in axis) for axis in labels[0])
    return Vectors(steps, [replace(first, axes=axes)], rows, [pick.start for pick in picks], terms[1:])


def lookup(term: Term, channels: Axis) -> Lookup | None:
    """Reads a term as a vector along the `channels` for each row, chosen by an index or a condition for that row."""
    *_, (steps, term) = _chain(term)
    op, axes, along = term.op, list(term.axes), set(indices(channels))

    if op.name == "where":
        condition, *tables = (term.operand(op.args[name]) for name in ("condition", "other", "self"))
        index, tables = _without(along, condition), [_unexpanded(table) for table in tables]
        fits = index and all(along <= set(t.indices) for t in tables) and along
        if index and fits and set(index.indices) - {i for table in tables for i in table.indices}:
            return Lookup("index", index, steps, tables)
        return None
    if op.name == "index" and len(axes) == 3 and _counts_batch_items(term):
        table, given = op.args["self"], op.args["indices"][1]
        rows, chosen = term.sizes.new_axis(table.shape[1]), replace(term, axes=term.axes[:2]).operand(given)
        source = term.labelled(table, [axes[0], rows, axes[2]])
        return Lookup("wrapping", replace(chosen, via=term), steps, [source], rows) if axes[2] == channels else None
    if not (parts := _table_and_index(term)):
        return None
    if axes and axes[-1] and not indices(axes[-1]):  # single entries, as in a product of rotations, are no channels
        return None
    table, dim, given, rank = parts
    rows = term.sizes.new_axis(table.shape[dim])
    index = _without(along, term.labelled(given, axes if op.name == "gather" else axes[dim : dim + rank]))
    source = term.labelled(table, [*axes[:dim], rows, *axes[dim + rank :]])
    if index is None or not along or not along <= set(source.indices):
        return None
    return Lookup("wrapping" if op.name == "index" else "index", index, steps, [source], rows)


def _without(along: set[Index], index: Term) -> Term | None:
    """The index before it was expanded or repeated `along` the channels."""
    for term in faithful_history(index):
        if not along & set(term.indices):
            return term
    source = term.op.inputs[0] if term.op.name == "repeat" else None
    if source is None or len(source.shape) != len(term.axes):
        return None
    pairs = zip(source.shape, term.value.shape, strict=True)
    spread = all(term.sizes.equal(before, 1) or term.sizes.equal(before, after) for before, after in pairs)
    return _without(along, term.operand(source)) if spread else None


def _counts_batch_items(term: Term) -> bool:
    """Whether it is `table[arange(B)[:, None], index]`."""
    table, given = term.op.args["self"], term.op.args["indices"]
    if len(table.shape) != 3 or len(given) != 2 or not all(one and one.dtype in _INTEGERS for one in given):
        return False
    *_, counter = faithful_history(replace(term, axes=term.axes[:2]).operand(given[0]))
    op = counter.value.maker
    steps = op.args.get("start", 0), op.args.get("step", 1)
    counts = op.name == "arange" and same(steps, (0, 1)) and same_axes(counter.axes, term.axes[:1])
    return counts and term.sizes.equal(table.shape[0], term.value.shape[0])


def _unexpanded(term: Term) -> Term:
    return _unexpanded(term.operand(term.op.inputs[0])) if term.op.name == "expand" else term


def _table_and_index(term: Term) -> tuple[Value, int, Value, int] | None:
    """The table and the axis of its rows, then the index and how many axes of the result it spans."""
    op = term.op
    if op.name == "embedding" and (bound := op.bind("weight", "indices")):
        return bound[0], 0, bound[1], len(bound[1].shape)
    if op.name in ("index_select", "gather") and (bound := op.bind("self", "dim", "index")) and bound[2].shape:
        table, dim, index = bound[0], bound[1] % len(term.axes), bound[2]
        others = (term.sizes.equal(size, table.shape[at]) for at, size in enumerate(term.value.shape) if at != dim)
        return (table, dim, index, 1) if all(others) else None
    given = [pair for pair in enumerate(op.args["indices"]) if pair[1]] if op.name == "index" else []
    match given:
        case [(dim, index)] if index.dtype in _INTEGERS:
            return op.args["self"], dim, index, len(index.shape)
    return None
