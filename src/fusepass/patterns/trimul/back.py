"""residual + (LN(t) · σ(g)) Wo, or residual + (LN(t) Wo) · σ(g). The residual and the gate may be absent."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusepass.graph.indices import Axis, Index, extent, indices, is_whole
from fusepass.graph.ir import Op, Value
from fusepass.graph.queries import Contraction, LayerNorm, Linear, contraction, layer_norm, linear, product, summands
from fusepass.graph.terms import Term


@dataclass(frozen=True)
class Back:
    root: Term
    residual: Term | None
    gate: str  # "first", "last" or "none"
    logits: Term | None
    layer: Linear
    norm: LayerNorm
    scalings: list[tuple[str, Any]]  # numbers that multiply t
    contraction: Contraction

    @property
    def channels(self) -> Axis:
        return self.layer.features

    @property
    def pair_axes(self) -> list[Axis]:
        t, hidden = self.contraction, indices(self.norm.normalized)
        return [
            *((index,) for index in indices(t.left.axes[0]) if index not in hidden),
            t.left.axes[1],
            t.right.axes[2],
        ]

    @property
    def form(self) -> str:
        return ("no gate" if self.gate == "none" else f"gate {self.gate}") + (", residual" if self.residual else "")

    def gated_axis(self, hidden: Axis) -> Axis:
        return hidden if self.gate == "first" else self.channels


def read_back(value: Value, anchor: Op) -> Back | None:
    """`value` as such a result of the contraction `anchor`."""
    root = Term.of(value)
    pair = summands(root)
    for update, residual in [(root, None), *([pair, pair[::-1]] if pair else [])]:
        for channel in reversed(root.indices):
            back = _read_update(root, update, residual, channel)
            if back and back.contraction.op is anchor and _is_triangular(back):
                return back
    return None


def _gated(term: Term) -> tuple[Term, Term | None] | None:
    """The term as one factor, times at most one sigmoid."""
    parts = product(term)
    if len(parts.factors) != 1 or len(parts.gates) > 1 or parts.scalings:
        return None
    return parts.factors[0], next(iter(parts.gates), None)


def _read_update(root: Term, update: Term, residual: Term | None, channel: Index) -> Back | None:
    tokens = [index for index in root.indices if index not in indices([channel])]
    if not (outer := _gated(update)) or not (layer := linear(outer[0], tokens)):
        return None
    if not (inner := _gated(layer.input)) or not (norm := layer_norm(inner[0])) or (outer[1] and inner[1]):
        return None
    t = product(norm.input)
    if len(t.factors) != 1 or t.gates or any(isinstance(by, Term) for _, by in t.scalings):
        return None
    if not (planes := contraction(t.factors[0])):
        return None
    gate = "last" if outer[1] else "first" if inner[1] else "none"
    return Back(root, residual, gate, outer[1] or inner[1], layer, norm, t.scalings, planes)


def _is_triangular(back: Back) -> bool:
    """Square planes, one for each channel, normalised and projected across the channels."""
    t, hidden = back.contraction, set(indices(back.norm.normalized))
    batch, rows, columns = t.left.axes[0], t.left.axes[1], t.right.axes[2]
    return (
        all(map(is_whole, (batch, rows, columns)))
        and set() < hidden == set(indices(back.layer.summed)) <= set(indices(batch))
        and set(back.root.indices) == {*back.norm.tokens, *indices(back.channels)}
        and set(back.norm.input.indices) == set(indices((*batch, *rows, *columns)))
        and bool(rows)
        and back.root.sizes.equal(extent(rows), extent(columns))
    )
