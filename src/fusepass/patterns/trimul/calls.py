"""Turns what was matched into the operands of an op, and into the call that replaces it."""

from __future__ import annotations

from typing import Any

import torch

from fusepass.graph.fusion import Operand
from fusepass.graph.indices import Axis, Sizes, extent, indices
from fusepass.graph.queries import LayerNorm, Linear
from fusepass.graph.refusal import require
from fusepass.graph.terms import Term
from fusepass.ops import _trimul as ops
from fusepass.patterns.trimul.back import Back
from fusepass.patterns.trimul.front import Front, Side


def _check_width(sizes: Sizes, axis: Axis) -> None:
    require(sizes.at_most(extent(axis), ops.WIDEST), f"a layer is wider than {ops.WIDEST} channels")


def layer_args(layer: Linear, features: Axis, inputs: Axis) -> tuple[Operand, Operand | None]:
    _check_width(layer.weight.sizes, features)
    _check_width(layer.weight.sizes, inputs)
    require(set(layer.features) == set(indices(features)), "a linear layer does not give one value for each channel")
    require(layer.bias is None or layer.bias.core().indices, "a linear layer's bias is one number for all channels")
    bias = layer.bias and Operand(layer.bias.leaf(layer.dtype), (features,))
    return Operand(layer.weight.leaf(layer.dtype), (features, inputs)), bias


def _norm(norm: LayerNorm, axis: Axis, dtype: torch.dtype) -> tuple[Operand | None, ...]:
    return tuple(vector and Operand(vector.leaf(dtype), (axis,)) for vector in (norm.weight, norm.bias))


def front_args(front: Front, dtype: torch.dtype) -> tuple[Any, ...]:
    def axes(side: Side) -> list[Axis]:
        return [(index,) for index in (*front.leading, *front.pair_of(side))]

    def scalings(side: Side) -> list[tuple[str, Any]]:
        return [(how, Operand(by.leaf(dtype), axes(side)) if isinstance(by, Term) else by) for how, by in side.scalings]

    norm = front.left.value.norm
    require(norm.input.sizes.hint(front.row.size) <= ops.LONGEST, f"N is above {ops.LONGEST}")
    x = Operand(norm.input.leaf(dtype), (*axes(front.left), front.channels))
    sides = [part for one in front.projections for part in layer_args(one.layer, front.hidden, one.norm.normalized)]
    masks = [scalings(side) for side in ([front.left] if front.shares_mask else [front.left, front.right])]
    return x, _norm(norm, front.channels, dtype), norm.eps, sides, masks, front.incoming


def back_args(back: Back, hidden: Axis, dtype: torch.dtype) -> tuple[Any, ...]:
    return [*_norm(back.norm, hidden, dtype), *layer_args(back.layer, back.channels, hidden)], back.norm.eps


def _joined_mask(x: Any, scalings: list[tuple[str, Any]]) -> Any:
    """One tensor for all that multiplies a side. Inductor fuses this into whatever makes the masks."""
    if not scalings:
        return None
    if len(scalings) == 1 and scalings[0][0] in ("times", "where") and isinstance(scalings[0][1], torch.fx.Proxy):
        return scalings[0][1]
    mask = x.new_ones((1, 1), dtype=torch.float32)
    for how, by in sorted(scalings, key=lambda scaling: scaling[0] in ("where", "unless")):
        if how in ("times", "over"):
            mask = mask * by if how == "times" else mask / by
        else:
            mask = torch.where(by, mask, 0.0) if how == "where" else torch.where(by, 0.0, mask)
    return mask


def _front_call(x: Any, norm: Any, eps: float, sides: Any, masks: Any, incoming: bool) -> tuple[Any, ...]:
    select = any(how in ("where", "unless") for scalings in masks for how, _ in scalings)
    return x, [*norm, *sides], [_joined_mask(x, scalings) for scalings in masks], eps, select, incoming


def call_whole(front: Any, back: Any, gate_layer: Any, residual: Any, *, gate: str, **numerics: Any) -> Any:
    return ops.whole(*_front_call(*front), [*back[0], *gate_layer], back[1], gate, residual, **numerics)


def call_front(front: Any, **numerics: Any) -> Any:
    return ops.front(*_front_call(*front), **numerics)


def call_back(t: Any, back: Any, logits: Any, residual: Any, *, gate: str, **numerics: Any) -> Any:
    return ops.back(t, logits, *back, gate, residual, **numerics)
