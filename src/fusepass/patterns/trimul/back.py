"""residual + keep · (LN(t) · σ(g)) Wo, or residual + keep · (LN(t) Wo) · σ(g). All but t and Wo may be absent.

In place of LN(t) there may be a sum of them. All that follows is linear, so each is then an update of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fusepass.graph.match.indices import Axis, Index, extent, indices, is_whole
from fusepass.graph.match.queries import LayerNorm, Linear, layer_norm, linear, product, summands
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.trimul.planes import Planes, read_planes


@dataclass(frozen=True)
class Back:
    root: Term
    residual: Term | None
    keep: Term | None  # such as a dropout mask
    gate: str  # "first", "last" or "none"
    logits: Term | None
    layer: Linear
    norm: LayerNorm
    scalings: list[tuple[str, Any]]  # numbers that multiply t
    planes: Planes

    @property
    def channels(self) -> Axis:
        return self.layer.features

    @property
    def pair_axes(self) -> list[Axis]:
        t, hidden = self.planes, indices(self.norm.normalized)
        return [*((index,) for index in indices(t.batch) if index not in hidden), t.rows, t.columns]

    @property
    def form(self) -> str:
        gate = "no gate" if self.gate == "none" else f"gate {self.gate}"
        return gate + (", scaled" if self.keep else "") + (", residual" if self.residual else "")

    def gated_axis(self, hidden: Axis) -> Axis:
        return hidden if self.gate == "first" else self.channels


def read_backs(value: Value, anchor: Op) -> list[Back]:
    """`value` as the sum of these, one of which follows `anchor`. The first has the residual and the bias."""
    root = Term.of(value)
    pair = summands(root)
    for scaled, residual in [(root, None), *([pair, pair[::-1]] if pair else [])]:
        for update, keep in _with_keep(scaled):
            for channel in reversed(root.indices):
                backs = _read_update(root, update, channel)
                if any(anchor in back.planes.ops for back in backs) and all(map(_is_triangular, backs)):
                    first, *others = (replace(back, keep=keep) for back in backs)
                    others = [replace(back, layer=replace(back.layer, bias=None)) for back in others]
                    return [replace(first, residual=residual), *others]
    return []


def needs_gradient(term: Term) -> bool:
    """Also true of a value inside one node, about which nothing is known."""
    return next((earlier.value.requires_grad for earlier in term.history() if earlier.value.visible), True)


def _with_keep(term: Term) -> Iterator[tuple[Term, Term | None]]:
    yield term, None
    core = term.core()
    bound = core.op.bind("self", "other") if core.op.name == "mul" else None
    if bound and isinstance(bound[1], Value):
        for update, keep in (map(core.operand, factors) for factors in (bound, bound[::-1])):
            if not product(keep).gates and not needs_gradient(keep):
                yield update, keep


def _gated(term: Term) -> tuple[Term, Term | None] | None:
    """The term as one factor, times at most one sigmoid."""
    parts = product(term)
    if len(parts.factors) != 1 or len(parts.gates) > 1 or parts.scalings:
        return None
    return parts.factors[0], next(iter(parts.gates), None)


def _read_update(root: Term, update: Term, channel: Index) -> list[Back]:
    tokens = [index for index in root.indices if index not in indices([channel])]
    if not (outer := _gated(update)) or not (layer := linear(outer[0], tokens)):
        return []
    if not (inner := _gated(layer.input)) or (outer[1] and inner[1]):
        return []
    gate, backs = "last" if outer[1] else "first" if inner[1] else "none", []
    for normed in summands(inner[0]) or [inner[0]]:
        if not (norm := layer_norm(normed)):
            return []
        t = product(norm.input)
        if len(t.factors) != 1 or t.gates or any(isinstance(by, Term) for _, by in t.scalings):
            return []
        if not (planes := read_planes(t.factors[0])):
            return []
        backs.append(Back(root, None, None, gate, outer[1] or inner[1], layer, norm, t.scalings, planes))
    return backs


def _is_triangular(back: Back) -> bool:
    """Square planes, one for each channel, normalised and projected across the channels."""
    t, hidden = back.planes, set(indices(back.norm.normalized))
    return (
        all(map(is_whole, (t.batch, t.rows, t.columns)))
        and set() < hidden == set(indices(back.layer.summed)) <= set(indices(t.batch))
        and set(back.root.indices) == {*back.norm.tokens, *indices(back.channels)}
        and set(back.norm.input.indices) == set(indices((*t.batch, *t.rows, *t.columns)))
        and bool(t.rows)
        and back.root.sizes.equal(extent(t.rows), extent(t.columns))
    )
