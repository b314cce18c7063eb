"""t_ij = Σk a_ik b_jk or Σk a_ki b_kj, where a = mask · σ(z Wga) · (z Wa), b likewise, and z = LN(x)."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.indices import Axis, Index, atoms, indices, is_whole
from fusepass.graph.match.queries import LayerNorm, Linear, layer_norm, linear, product
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require
from fusepass.patterns.trimul.planes import Planes


@dataclass(frozen=True)
class Projection:
    """LN(x) Wᵀ + b."""

    layer: Linear
    norm: LayerNorm


@dataclass(frozen=True)
class Side:
    """a or b."""

    value: Projection
    gate: Projection
    scalings: list[tuple[str, Any]]
    free: Index  # i for a, j for b


@dataclass(frozen=True)
class Front:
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
    def form(self) -> str:
        return "incoming" if self.incoming else "outgoing"

    @property
    def shares_mask(self) -> bool:
        def key(side: Side, how: str, by: Any) -> Any:
            if not isinstance(by, Term):
                return how, symbolic.expression(by)
            core, casts = by.core(), {term.value.dtype for term in by.history()}
            return (
                how,
                core.value,
                casts,
                [["free" if d is side.free else d for d in atoms(axis)] for axis in core.axes],
            )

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
        order = result.indices
        return self if order.index(indices([self.row])[0]) < order.index(indices([self.column])[0]) else self.swapped()

    def read_by(self, gate: Projection) -> Front:
        """Oriented so that t_ij meets the gate of x_ij."""
        require(gate.norm.op is self.norm.op, "the output gate does not read the same LayerNorm as the projections")
        for front in (self, self.swapped()):
            renamed = dict(zip(self.pair_of(self.left), (front.row, front.column), strict=True))
            if gate.norm.tokens == tuple(renamed.get(index, index) for index in self.norm.tokens):
                return front
        raise Refusal("the output gate reads other positions of the input")


def read_projection(term: Term, pair: Collection[Index], what: str) -> Projection:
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


def read_front(t: Planes, scalings: list[tuple[str, Any]]) -> Front:
    """`scalings` are numbers that multiply t itself."""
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
