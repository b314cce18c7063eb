"""Reads the formula's parts from the graph: the product t as `Planes`, its `Front`, and its `Back`."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same_axes
from fusepass.graph.match.indices import Axis, Digit, Index, Window, atoms, extent, indices, is_whole
from fusepass.graph.match.queries import (
    LayerNorm,
    Linear,
    contraction,
    downstream,
    layer_norm,
    linear,
    product,
    summands,
    written_back,
)
from fusepass.graph.match.tail import Tail, read_tails
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require
from fusepass.graph.trace.ir import Op, Size, Value

Scalings = list[tuple[str, Any]]  # masks and numbers, each with how it acts: "times", "over", "where" or "unless"


@dataclass(frozen=True)
class Planes:
    """t[batch, rows, columns] = Σ over `summed` of left · right."""

    ops: tuple[Op, ...]
    left: Term
    right: Term
    batch: Axis
    rows: Axis
    columns: Axis
    summed: Axis


def read_planes(term: Term) -> Planes | None:
    """The term as one bmm, as several over slices that `cat` joins, or as one written back over an operand."""
    term = term.core()
    if term.op.name == "cat":
        return _joined(term)
    if source := written_back(term):
        return read_planes(source)
    if term.op.name != "bmm" or not (t := contraction(term)):
        return None
    batch, rows, columns = term.axes
    return Planes((t.op,), t.left, t.right, batch, rows, columns, t.summed)


def whole_product(anchor: Op) -> tuple[Value, Planes | None]:
    """The value that holds all of the product of which `anchor` computes a part, or the anchor's own."""
    result = anchor.outputs[0]
    for value in downstream(result, {"cat", "copy", ""}, 2):
        term = Term.of(value)
        if term.core().op is not anchor and (planes := read_planes(term)) and anchor in planes.ops:
            return value, planes
    return result, read_planes(Term.of(result))


def _joined(cat: Term) -> Planes | None:
    """The product of which a `cat` joins pieces. Each multiplies the same two tensors, sliced where it lies."""
    pieces, dim, sizes = cat.op.args["tensors"], cat.op.args["dim"], cat.sizes
    whole, start, joined = cat.axes[dim], 0, None
    if not is_whole(whole) or any(len(piece.shape) != len(cat.axes) for piece in pieces):
        return None
    for piece in pieces:
        axes = list(cat.axes)
        axes[dim] = own = whole if len(pieces) == 1 else sizes.new_axis(piece.shape[dim])
        if sizes.hint(piece.shape[dim]) == 0 or not (part := read_planes(cat.labelled(piece, axes))):
            return None
        sums = part.summed, (joined or part).summed
        left, right = (_widened(term.core(), own, whole, start, sums) for term in (part.left, part.right))
        if joined is None:
            batch, rows, columns = (_replaced(axis, own, whole) for axis in (part.batch, part.rows, part.columns))
            joined = Planes((), left, right, batch, rows, columns, part.summed)
        pairs = (left, joined.left), (right, joined.right)
        if not all(ours.value is first.value and same_axes(ours.axes, first.axes) for ours, first in pairs):
            return None
        joined, start = replace(joined, ops=joined.ops + part.ops), start + piece.shape[dim]
    return joined


def _widened(operand: Term, own: Axis, whole: Axis, start: Size, sums: tuple[Axis, Axis]) -> Term:
    """Relabels one piece's operand as the whole product would label it. `sums` are its summed axis and the first's."""

    def widened(axis: Axis) -> Axis:
        return _replaced(tuple(digit for atom in atoms(axis) for digit in digits(atom)), *sums)

    def digits(digit: Digit) -> Axis:
        if not isinstance(digit, Window):
            return (digit,)
        pairs = (digit.size, extent(whole)), (digit.start, start), (digit.step, 1)
        if atoms(digit.inner) == atoms(own) and all(operand.sizes.equal(*pair) for pair in pairs):
            return whole
        return (replace(digit, inner=widened(digit.inner)),)

    return replace(operand, axes=tuple(map(widened, operand.axes)))


def _replaced(axis: Axis, old: Axis, new: Axis) -> Axis:
    """The axis with `new` in place of `old`, which has at most one index unless it is `new`."""
    if old is new:
        return axis
    return tuple(digit for atom in atoms(axis) for digit in (new if (atom,) == old else (atom,)))


@dataclass(frozen=True)
class Projection:
    """LN(x) Wᵀ + b."""

    layer: Linear
    norm: LayerNorm


@dataclass(frozen=True)
class Side:
    """a = scalings · σ(gate) · value, or b."""

    value: Projection
    gate: Projection
    scalings: Scalings
    free: Index  # i for a, j for b


@dataclass(frozen=True)
class Front:
    """All that comes before t: t_ij = Σk a_ik b_jk (outgoing) or Σk a_ki b_kj (incoming)."""

    left: Side
    right: Side
    summed: Index
    leading: list[Axis]
    hidden: Axis
    incoming: bool
    dtype: torch.dtype  # of the contraction's result

    @property
    def row(self) -> Index:
        return self.left.free

    @property
    def column(self) -> Index:
        return self.right.free

    @property
    def pair_axes(self) -> list[Axis]:
        return [*self.leading, (self.row,), (self.column,)]

    @property
    def norm(self) -> LayerNorm:
        return self.left.value.norm

    @property
    def channels(self) -> Axis:
        return self.norm.normalized

    @property
    def projections(self) -> list[Projection]:
        return [self.left.value, self.left.gate, self.right.value, self.right.gate]

    @property
    def layers(self) -> list[Linear]:
        return [projection.layer for projection in self.projections]

    @property
    def direction(self) -> str:
        return "incoming" if self.incoming else "outgoing"

    @property
    def shares_mask(self) -> bool:
        """Whether a and b have the same scalings, each at its own tokens."""

        def key(side: Side, how: str, by: Any) -> Any:
            if not isinstance(by, Term):
                return how, symbolic.expression(by)
            core, casts = by.core(), {term.value.dtype for term in by.history()}
            axes = [["free" if digit is side.free else digit for digit in atoms(axis)] for axis in core.axes]
            return how, core.value, casts, axes

        left, right = ([key(side, *scaling) for scaling in side.scalings] for side in (self.left, self.right))
        return left == right

    def pair_of(self, side: Side) -> tuple[Index, Index]:
        """The indices at which `side` reads the two pair axes of x."""
        return (self.summed, side.free) if self.incoming else (side.free, self.summed)

    def token_axes(self, side: Side) -> list[Axis]:
        return [*self.leading, *((index,) for index in self.pair_of(side))]

    def swapped(self) -> Front:
        """The same product with a and b exchanged, which transposes it."""
        return replace(self, left=self.right, right=self.left)

    def ordered_like(self, result: Term) -> Front:
        """This product, oriented so that its row comes before its column in `result`."""
        order = result.indices
        return self if order.index(indices([self.row])[0]) < order.index(indices([self.column])[0]) else self.swapped()

    def read_by(self, gate: Projection) -> Front:
        """This product, oriented so that t_ij meets the gate of x_ij."""
        require(gate.norm.op is self.norm.op, "the output gate does not read the same LayerNorm as the projections")
        for front in (self, self.swapped()):
            renamed = dict(zip(self.pair_of(self.left), (front.row, front.column), strict=True))
            if gate.norm.tokens == tuple(renamed.get(index, index) for index in self.norm.tokens):
                return front
        raise Refusal("the output gate reads other positions of the input")


def read_projection(term: Term, pair: Collection[Index], what: str) -> Projection:
    """The term as a linear layer of a LayerNorm. `what` names it in a refusal."""
    layer = found(linear(term, pair), f"{what} is not a linear layer")
    norm = found(layer_norm(layer.input), f"{what} does not read the result of a LayerNorm")
    require(set(indices(layer.summed)) == set(indices(norm.normalized)), "the input norm is not over the channels")
    return Projection(layer, norm)


def _read_side(term: Term, free: Index, summed: Index) -> Side:
    shape = "an operand of the contraction is not one linear layer times the sigmoid of another"
    gate = next(filter(None, (linear(logits, (free, summed)) for logits in product(term).gates)), None)
    parts = product(term, along=found(gate, shape).features)
    require(len(parts.factors) == len(parts.gates) == 1, shape)
    value = read_projection(parts.factors[0], (free, summed), "a gated value")
    return Side(value, read_projection(parts.gates[0], (free, summed), "a gate"), parts.scalings, free)


def read_front(t: Planes, scalings: Scalings) -> Front:
    """Both operands of t as gated projections of one LN(x). `scalings` are numbers that multiply t itself."""
    batch, *pairs = t.batch, t.rows, t.columns, t.summed
    require(all(pairs), "N is 1, which leaves nothing to contract")
    require(all(map(is_whole, (batch, *pairs))), "only a slice of the product is used")
    row, column, summed = (indices(axis)[0] for axis in pairs)
    left, right = _read_side(t.left, row, summed), _read_side(t.right, column, summed)
    sizes = t.left.sizes
    square = all(len(indices(axis)) == 1 and sizes.equal(axis[0].size, summed.size) for axis in pairs)
    require(square, "the contraction is not over whole N × N planes")

    norm, hidden = left.value.norm, left.value.layer.features
    for side in (left, right):
        for projection in (side.value, side.gate):
            require(projection.norm.op is norm.op, "the projections do not read the same LayerNorm")
            expected = tuple(side.free if index is row else index for index in norm.tokens)
            require(projection.norm.tokens == expected, "the contraction is neither Σk a_ik b_jk nor Σk a_ki b_kj")
    leading = tuple(index for index in norm.tokens if index not in (row, summed))
    planes = len(leading) == len(norm.tokens) - 2 and {*leading, *hidden} == set(indices(batch))
    require(planes, "the contraction is not one product for each channel")
    incoming = norm.tokens.index(summed) < norm.tokens.index(row)
    # A batch of one has no index, but keeps its axis: dropping it would cost a view on every call.
    axes: list[Axis] = [(index,) for index in leading] or [()] * (len(norm.input.axes) - 3)
    left = replace(left, scalings=left.scalings + scalings)
    return Front(left, right, summed, axes, hidden, incoming, t.ops[0].outputs[0].dtype)


@dataclass(frozen=True)
class Back:
    """All that comes after t: residual + keep · (LN(t) · σ(g)) Wo, or residual + keep · (LN(t) Wo) · σ(g)."""

    tail: Tail
    gate: str  # "first", "last" or "none"
    logits: Term | None
    layer: Linear
    norm: LayerNorm
    scalings: Scalings  # numbers that multiply t
    planes: Planes

    @property
    def root(self) -> Term:
        return self.tail.root

    @property
    def channels(self) -> Axis:
        return self.layer.features

    @property
    def pair_axes(self) -> list[Axis]:
        t, hidden = self.planes, indices(self.norm.normalized)
        return [*((index,) for index in indices(t.batch) if index not in hidden), t.rows, t.columns]

    @property
    def detail(self) -> str:
        return "no gate" if self.gate == "none" else f"gate {self.gate}"

    def gated_axis(self, hidden: Axis) -> Axis:
        return hidden if self.gate == "first" else self.channels


def read_backs(value: Value, anchor: Op) -> list[Back]:
    """`value` as the sum of these, one of which follows `anchor`. The first has the bias.

    There are several where a sum of norms stands for LN(t): all that follows it is linear.
    """
    root = Term.of(value)
    for tail in read_tails(root, anchor):
        for channel in reversed(root.indices):
            backs = _read_update(tail, channel)
            if any(anchor in back.planes.ops for back in backs) and all(map(_is_triangular, backs)):
                return [backs[0], *(replace(back, layer=replace(back.layer, bias=None)) for back in backs[1:])]
    return []


class _Gated(NamedTuple):
    value: Term
    logits: Term | None


def _gated(term: Term) -> _Gated | None:
    """The term as one factor, times at most one sigmoid."""
    parts = product(term)
    if len(parts.factors) != 1 or len(parts.gates) > 1 or parts.scalings:
        return None
    return _Gated(parts.factors[0], next(iter(parts.gates), None))


def _read_update(tail: Tail, channel: Index) -> list[Back]:
    """A `Back` for each norm in the update, if it is a gated linear layer that gives this `channel`."""
    tokens = [index for index in tail.root.indices if index not in indices([channel])]
    if not (outer := _gated(tail.update)) or not (layer := linear(outer.value, tokens)):
        return []
    if not (inner := _gated(layer.input)) or (outer.logits and inner.logits):
        return []
    gate, backs = "last" if outer.logits else "first" if inner.logits else "none", []
    for normed in summands(inner.value) or [inner.value]:
        if not (norm := layer_norm(normed)):
            return []
        t = product(norm.input)
        if len(t.factors) != 1 or t.gates or any(isinstance(by, Term) for _, by in t.scalings):
            return []
        if not (planes := read_planes(t.factors[0])):
            return []
        backs.append(Back(tail, gate, outer.logits or inner.logits, layer, norm, t.scalings, planes))
    return backs


def _is_triangular(back: Back) -> bool:
    """Whether t is square planes, one for each channel, normalised and projected across the channels."""
    t, hidden = back.planes, set(indices(back.norm.normalized))
    return (
        all(map(is_whole, (t.batch, t.rows, t.columns)))
        and set() < hidden == set(indices(back.layer.summed)) <= set(indices(t.batch))
        and set(back.root.indices) == {*back.norm.tokens, *indices(back.channels)}
        and set(back.norm.input.indices) == set(indices((*t.batch, *t.rows, *t.columns)))
        and bool(t.rows)
        and back.root.sizes.equal(extent(t.rows), extent(t.columns))
    )
