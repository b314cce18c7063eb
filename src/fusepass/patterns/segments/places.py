"""Where a site's result is, and which values compute it: one for each segment, or one for all rows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Context
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.segments.cuts import Cut, Group, cut, runs
from fusepass.patterns.segments.vectors import LOOKUPS, lookup

_PRODUCTS = ("mul", "addcmul")
_CASTS = ("_to_copy", "clone")


@dataclass(frozen=True)
class Place:
    root: Value
    pieces: Sequence[Value]
    dim: int | None  # of the rows, from the end. None if an index chooses the table rows
    groups: Sequence[Group] = ()  # each piece's writes, if the root is written in place

    @property
    def writes(self) -> list[Op]:
        return [write for group in self.groups for write in group.writes]

    @property
    def before(self) -> Value:
        return self.groups[0].cut.base


def _written(groups: Sequence[Group], dim: int | None) -> Place:
    root = groups[0].cut.base.after([write for group in groups for write in group.writes])
    return Place(root, [group.writes[-1].outputs[0] for group in groups], dim, groups)


def places_at(anchor: Op, context: Context) -> Iterator[Place]:
    result = anchor.outputs[0]
    if len(result.shape) < 2 or not result.dtype.is_floating_point or not result.plain:
        return
    if result.earlier:
        if (runs, result.storage) not in context.memo:
            context.memo[runs, result.storage] = runs(result.storage)
        if groups := context.memo[runs, result.storage].get(anchor):
            dim = next((group.cut.dim for group in groups if group.cut.dim), -2)
            if _resemble([[write.outputs[0] for write in group.writes] for group in groups], dim):
                yield _written(groups, dim)
    if anchor.name == "cat":
        dim, pieces = anchor.args["dim"] % len(result.shape) - len(result.shape), anchor.args["tensors"]
        if all(len(piece.shape) == len(result.shape) for piece in pieces) and _resemble([[p] for p in pieces], dim):
            yield Place(result, pieces, dim)
    if anchor.name in _PRODUCTS and _gathers(anchor):
        yield from reversed(list(_ends(anchor)))


def _products(value: Value, depth: int = 4) -> Iterator[Op]:
    if value.op.name in _PRODUCTS:
        yield value.op
    elif depth and value.op.name in ("add", "copy", *_CASTS):
        for source in value.op.inputs:
            yield from _products(source, depth - (value.op.name not in _CASTS))


def _resemble(pieces: list[list[Value]], dim: int) -> bool:
    """Whether each multiplies a slice of rows by a vector. One alone must select its vector from a table."""

    def is_vector(value: Value) -> bool:
        flat = len(value.shape) < -dim or symbolic.hint(value.shape[dim]) == 1 or value.op.name == "expand"
        selected = len(pieces) > 1 or _comes_from(value, ("select", "unbind", "slice"))
        return bool(value.shape) and symbolic.hint(value.shape[-1]) != 1 and flat and selected

    def is_sliced(value: Value, depth: int = 6) -> bool:
        behind = value.op.inputs[:2] if depth and value.op.name in (*_CASTS, "mul", "native_layer_norm") else []
        return len(cut(value).path) > 1 or any(is_sliced(source, depth - 1) for source in behind)

    def scales(op: Op) -> bool:
        factors = op.inputs[-2:]
        return len(factors) == 2 and any(is_vector(a) and is_sliced(b) for a, b in (factors, factors[::-1]))

    return dim != -1 and all(any(scales(op) for value in values for op in _products(value)) for values in pieces)


def _comes_from(value: Value, names: Sequence[str]) -> bool:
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


def _ends(product: Op) -> Iterator[Place]:
    """The product, and each sum, narrowing cast or assignment that alone reads the step before it."""
    steps, sums = [product], int(product.name == "addcmul")
    while True:
        value = steps[-1].outputs[0]
        first = next(op.outputs[0] for op in steps if op.outputs[0].storage is value.storage)
        if first.earlier:
            writes = [op for op in steps if op.outputs[0].storage is value.storage]
            yield _written([Group(Cut([first.earlier]), writes)], None)
        elif value.visible:
            yield Place(value, [value], None)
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
