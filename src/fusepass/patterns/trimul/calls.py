"""Turns what was matched into the operands of an op, and into the call that replaces it."""

from __future__ import annotations

from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, Sizes, extent, indices
from fusepass.graph.match.queries import LayerNorm, Linear
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Value
from fusepass.kernels.trimul.spec import LONGEST, WIDEST
from fusepass.ops import _trimul as ops
from fusepass.patterns.trimul.back import Back, needs_gradient
from fusepass.patterns.trimul.front import Front, Side


def _check_width(sizes: Sizes, axis: Axis) -> None:
    require(sizes.at_most(extent(axis), WIDEST), f"a layer is wider than {WIDEST} channels")


def _check_length(sizes: Sizes, pair_axes: list[Axis]) -> None:
    require(sizes.at_most(symbolic.hint_if_bounded(extent(pair_axes[-1])), LONGEST), f"N is above {LONGEST}")


def layer_operands(name: str, layer: Linear, features: Axis, inputs: Axis) -> dict[str, Any]:
    _check_width(layer.weight.sizes, features)
    _check_width(layer.weight.sizes, inputs)
    require(set(layer.features) == set(indices(features)), "a linear layer does not give one value for each channel")
    bias = layer.bias and Operand(layer.bias, (features,))
    return {f"{name}_weight": Operand(layer.weight, (features, inputs)), f"{name}_bias": bias}


def _norm_operands(name: str, norm: LayerNorm, axis: Axis) -> dict[str, Any]:
    vectors = {f"{name}_weight": norm.weight, f"{name}_bias": norm.bias}
    return {key: vector and Operand(vector, (axis,)) for key, vector in vectors.items()}


def front_operands(front: Front, root: Value) -> dict[str, Any]:
    """A mask is still a list of scalings here."""
    masks = [by for side in (front.left, front.right) for _, by in side.scalings if isinstance(by, Term)]
    require(not (root.requires_grad and any(map(needs_gradient, masks))), "a mask needs a gradient: detach it")

    def scalings(side: Side) -> list[tuple[str, Any]]:
        axes = front.token_axes(side)
        return [(how, Operand(by, axes, broadcasts=True) if isinstance(by, Term) else by) for how, by in side.scalings]

    _check_length(front.norm.input.sizes, front.pair_axes)
    operands: dict[str, Any] = {"x": Operand(front.norm.input, (*front.token_axes(front.left), front.channels))}
    operands |= _norm_operands("norm", front.norm, front.channels)
    for name, projection in zip(("left", "left_gate", "right", "right_gate"), front.projections, strict=True):
        operands |= layer_operands(name, projection.layer, front.hidden, projection.norm.normalized)
    return operands | {
        "mask" if front.shares_mask else "left_mask": scalings(front.left),
        "right_mask": scalings(front.right),
    }


def back_operands(back: Back, pair_axes: list[Axis], hidden: Axis) -> dict[str, Any]:
    _check_length(back.root.sizes, pair_axes)
    axes = (*pair_axes, back.channels)
    keep, residual = (term and Operand(term, axes, broadcasts=True) for term in (back.keep, back.residual))
    norm = _norm_operands("out_norm", back.norm, hidden)
    return norm | layer_operands("out", back.layer, back.channels, hidden) | {"keep": keep, "residual": residual}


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


def summed(updates: list[dict[str, Any]], settings: list[dict[str, Any]]) -> Any:
    """Each update is the next one's residual."""
    result = call(updates[0], **settings[0])
    for operands, own in zip(updates[1:], settings[1:], strict=True):
        result = call(operands | {"residual": result}, **own)
    return result


def call(operands: dict[str, Any], /, **settings: Any) -> Any:
    if "mask" in operands:  # it serves both sides
        operands = operands | {"right_mask": []}
    masks = {name: scalings for name, scalings in operands.items() if name.endswith("mask")}
    select = any(how in ("where", "unless") for scalings in masks.values() for how, _ in scalings)
    joined = {name: _joined_mask(operands["x"], scalings) for name, scalings in masks.items()}
    return ops.call(operands | joined, select=select, **settings)
