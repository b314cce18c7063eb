"""Finds where a site's result is, and the values that compute it: one for each segment, or one for all rows.

A loop over segments leaves a run of writes into slices in the trace, a `cat` has its pieces, and a gathered table has
a single product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same, same_tensor
from fusepass.graph.match.fusion import Context
from fusepass.graph.match.terms import MOVES, SPLITS, Term
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op, Size, Storage, Value, call_name
from fusepass.kernels.segments.spec import MOST_SEGMENTS
from fusepass.patterns.segments.match.tables import LOOKUPS, lookup

_TO_THE_END = 2**62
_PRODUCTS = ("mul", "addcmul")
_CASTS = ("_to_copy", "clone")


@dataclass(frozen=True)
class Slice:
    """`base[start:stop]` along `dim`, which counts from the end. With no `dim`, it is the whole base."""

    path: Sequence[Value]  # from the slice back to its base
    dim: int | None = None
    start: Size = 0
    end: Size | None = None

    @property
    def base(self) -> Value:
        return self.path[-1]

    def bounds(self, dim: int) -> tuple[Size, Size]:
        """The start and the stop as the model wrote them, so they may be negative or past the end."""
        return self.start, self.base.shape[dim] if self.end is None else self.end

    def is_at(self, other: Slice) -> bool:
        """Whether a write to one is a write to the other."""
        here = self.dim == other.dim and same((self.start, self.end), (other.start, other.end))
        return (here or (self._is_whole and other._is_whole)) and same_tensor(self.base, other.base)

    @property
    def _is_whole(self) -> bool:
        return self.dim is None or same(self.bounds(self.dim), (0, self.base.shape[self.dim]))


def _end(op: Op) -> Size | None:
    end = op.args["end"]
    return None if isinstance(end, int) and end >= _TO_THE_END else end


def _without_aliases(value: Value) -> list[Value]:
    """The value, and those behind any aliases. Indexing leaves these where a slice takes everything."""
    op = value.op
    whole = op.name == "slice" and _end(op) is None and same((op.args["step"],), (1,))
    is_alias = op.name == "alias" or (whole and (op.args["start"] is None or same(op.args["start"], 0)))
    return [value, *_without_aliases(op.inputs[0])] if is_alias else [value]


def slice_of(value: Value) -> Slice:
    """The value as a slice of its base, which is the value itself if it is none."""
    versions = [value]
    while earlier := versions[-1].earlier:
        versions.append(earlier)
    path = versions[:-1] + _without_aliases(versions[-1])
    view, op = path[-1], path[-1].op
    if op.name == "slice" and same(op.args["step"], 1):
        start, end = 0 if op.args["start"] is None else op.args["start"], _end(op)
    elif op.name in SPLITS:
        start = sum(part.shape[op.args["dim"]] for part in op.outputs[: op.outputs.index(view)])
        end = start + view.shape[op.args["dim"]]
    else:
        return Slice(path if len(path) > len(versions) else [value])
    return Slice(path + _without_aliases(op.inputs[0]), op.args["dim"] % len(view.shape) - len(view.shape), start, end)


@dataclass(frozen=True)
class Update:
    """The writes into one segment."""

    rows: Slice
    writes: Sequence[Op]

    @property
    def first(self) -> int:
        """How many writes to the storage came before."""
        return self.writes[0].outputs[0].writes_seen - 1

    @property
    def signature(self) -> list[str]:
        return list(map(_signature, self.writes))


def _signature(write: Op) -> str:
    """The names of a write and of the op that it stores, by which updates are compared."""
    source = write.args["src"].op if write.name == "copy" else write
    while source.name == "_to_copy":
        source = source.inputs[0].op
    return f"{write.name} {source.name}"


def _updates(storage: Storage) -> Iterator[Update | None]:
    """A storage's writes, by the slice that they go to. None stands for any other write.

    A loop may meet one slice twice in a row, so a repetition is two updates.
    """
    found: list[Update | None] = []
    for write in storage.writes:
        rows = slice_of(write.args["self"]) if write.name else None
        assigned = call_name(write.node) in ("setitem", "__setitem__")  # which drops a slice that takes everything
        if rows is None or (len(rows.path) == 1 and not assigned):
            found.append(None)
        elif found and found[-1] and found[-1].rows.is_at(rows):
            found[-1] = Update(found[-1].rows, [*found[-1].writes, write])
        else:
            found.append(Update(rows, [write]))
    for update in found:
        if update is None:
            yield None
            continue
        names = update.signature
        period = next(n for n in itertools.count(1) if names[:n] * (len(names) // n) == names)
        for at in range(0, len(names), period):
            yield Update(slice_of(update.writes[at].args["self"]), update.writes[at : at + period])


def _loops(storage: Storage) -> dict[Op, list[Update]]:
    """Consecutive updates that look alike, by their first write. A slice that comes again starts the next loop."""
    found: list[list[Update]] = [[]]
    for update in _updates(storage):
        if update is None or not _continues(found[-1], update):
            found.append([])
        found[-1] += filter(None, [update])
    return {loop[0].writes[0]: loop for loop in found if loop}


def _continues(loop: list[Update], update: Update) -> bool:
    if not loop or len(loop) == MOST_SEGMENTS or loop[0].signature != update.signature:
        return False
    dims = {other.rows.dim for other in (*loop, update)} - {None}
    again = not same(update.rows.start, update.rows.end) and any(other.rows.is_at(update.rows) for other in loop)
    return len(dims) <= 1 and not again and same_tensor(loop[0].rows.base, update.rows.base)


@dataclass(frozen=True)
class Candidate:
    """A result that may be a site's, and the value of each of its segments."""

    root: Value
    pieces: Sequence[Value]
    dim: int | None  # of the rows, from the end. None if an index chooses the table rows
    updates: Sequence[Update] = ()  # each piece's writes, if the root is written in place

    @property
    def writes(self) -> list[Op]:
        return [write for update in self.updates for write in update.writes]

    @property
    def before(self) -> Value:
        """The written tensor before the first write."""
        return self.updates[0].rows.base


def _written(updates: Sequence[Update], dim: int | None) -> Candidate:
    root = updates[0].rows.base.after([write for update in updates for write in update.writes])
    return Candidate(root, [update.writes[-1].outputs[0] for update in updates], dim, updates)


def candidates_at(anchor: Op, context: Context) -> Iterator[Candidate]:
    """The loop, the `cat` or the gathered product that starts at this op."""
    result = anchor.outputs[0]
    if len(result.shape) < 2 or not result.dtype.is_floating_point or not result.plain:
        return
    if result.earlier:
        if (_loops, result.storage) not in context.memo:
            context.memo[_loops, result.storage] = _loops(result.storage)
        if updates := context.memo[_loops, result.storage].get(anchor):
            dim = next((update.rows.dim for update in updates if update.rows.dim), -2)
            if _resemble([[write.outputs[0] for write in update.writes] for update in updates], dim):
                yield _written(updates, dim)
    if anchor.name == "cat":
        dim, pieces = anchor.args["dim"] % len(result.shape) - len(result.shape), anchor.args["tensors"]
        if all(len(piece.shape) == len(result.shape) for piece in pieces) and _resemble([[p] for p in pieces], dim):
            yield Candidate(result, pieces, dim)
    if anchor.name in _PRODUCTS and _gathers(anchor):
        yield from reversed(list(_ends(anchor)))


def _products(value: Value, depth: int = 4) -> Iterator[Op]:
    """The products that a value comes from, through sums and casts."""
    if value.op.name in _PRODUCTS:
        yield value.op
    elif depth and value.op.name in ("add", "copy", *_CASTS):
        for source in value.op.inputs:
            yield from _products(source, depth - (value.op.name not in _CASTS))


def _resemble(pieces: list[list[Value]], dim: int) -> bool:
    """Whether each piece multiplies a slice of rows by a vector. One alone must select its vector from a table."""

    def is_vector(value: Value) -> bool:
        flat = len(value.shape) < -dim or symbolic.hint(value.shape[dim]) == 1 or value.op.name == "expand"
        selected = len(pieces) > 1 or _comes_from(value, ("select", "unbind", "slice"))
        return bool(value.shape) and symbolic.hint(value.shape[-1]) != 1 and flat and selected

    def is_sliced(value: Value, depth: int = 6) -> bool:
        behind = value.op.inputs[:2] if depth and value.op.name in (*_CASTS, "mul", "native_layer_norm") else []
        return len(slice_of(value).path) > 1 or any(is_sliced(source, depth - 1) for source in behind)

    def scales(op: Op) -> bool:
        factors = op.inputs[-2:]
        return len(factors) == 2 and any(is_vector(a) and is_sliced(b) for a, b in (factors, factors[::-1]))

    return dim != -1 and all(any(scales(op) for value in values for op in _products(value)) for values in pieces)


def _comes_from(value: Value, names: Sequence[str]) -> bool:
    """Whether an op of these kinds lies behind the value, with only moves and added numbers between."""
    while value.op.name not in names:
        if value.op.name not in MOVES and not (value.op.name == "add" and len(value.op.inputs) == 1):
            return False
        value = value.op.inputs[0]
    return True


def _gathers(product: Op) -> bool:
    """Whether it multiplies whole rows by gathered ones. An embedding times a number for each row does not."""
    count = symbolic.hint(math.prod(product.outputs[0].shape))
    pairs = itertools.permutations(product.inputs[-2:], 2)
    factors = [a for a, b in pairs if _comes_from(a, LOOKUPS) and symbolic.hint(math.prod(b.shape)) == count]
    if not factors:
        return False
    try:
        result = Term.of(product.outputs[0])
        return any(lookup(result.operand(factor), result.axes[-1]) for factor in factors)
    except Refusal:  # empty, or of a size that depends on the data
        return False


def _ends(product: Op) -> Iterator[Candidate]:
    """Where a match may end: the product, and each sum, narrowing cast or assignment that alone reads the last."""
    steps, sums = [product], int(product.name == "addcmul")
    while True:
        value = steps[-1].outputs[0]
        first = next(op.outputs[0] for op in steps if op.outputs[0].storage is value.storage)
        if first.earlier:
            writes = [op for op in steps if op.outputs[0].storage is value.storage]
            yield _written([Update(Slice([first.earlier]), writes)], None)
        elif value.visible:
            yield Candidate(value, [value], None)
        users = [user for user in value.users if user.live and not user.rereads]
        if len(users) != 1 or steps[-1].name == "copy":
            return
        user = users[0]
        narrows = user.name == "_to_copy" and user.outputs[0].dtype.itemsize < value.dtype.itemsize
        adds = user.name == "add" and len(user.inputs) == 2 and sums < 2
        assigns = user.name == "copy" and user.args["src"] is value
        if not (adds or assigns or (narrows and user.outputs[0].dtype.is_floating_point)):
            return
        steps, sums = [*steps, user], sums + adds
