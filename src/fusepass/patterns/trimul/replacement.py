"""Turns what was matched into a `Fusion`: the op's operands, and the call that replaces the match."""

from functools import partial
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same_axes
from fusepass.graph.match.fusion import Fusion, Operand
from fusepass.graph.match.indices import Axis, Sizes, extent, indices
from fusepass.graph.match.queries import LayerNorm, Linear, needs_gradient
from fusepass.graph.match.tail import with_tail
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.kernels.trimul.spec import LONGEST, SIDES, WIDEST
from fusepass.ops import _trimul as ops
from fusepass.patterns.trimul.match import (
    Back,
    Front,
    Scalings,
    Side,
    read_backs,
    read_front,
    read_planes,
    read_projection,
)
from fusepass.patterns.trimul.profitability import threshold


def whole_update(root: Value, anchor: Op, precision: str) -> Fusion:
    """Fuses the update from x to `root`, or a sum of such updates."""
    backs = read_backs(root, anchor)
    fronts, layers, operands = zip(*(_front_of(back, root) for back in backs), strict=True)
    front, back, layers = fronts[0], backs[0], [layer for own in layers for layer in own]
    alike = all(same_axes(own.pair_axes, front.pair_axes) for own in fronts)
    require(alike, "the summed updates are laid out differently")
    dtype = _one_dtype(layers)
    settings = [_settings(root, dtype, precision, *halves) for halves in zip(fronts, backs, strict=True)]
    fusion = Fusion(
        root=back.root,
        axes=(*front.pair_axes, back.channels),
        function=partial(_call_each, settings=settings),
        operands=list(operands),
        dtype=dtype,
        replaces=[*(op for own in backs for op in own.planes.ops), *(layer.op for layer in layers)],
        detail=f"{' and '.join(own.direction for own in fronts)}, {back.detail}",
        **threshold(front.pair_axes, front.channels, front.hidden, dtype, precision, root.requires_grad),
    )
    return with_tail(fusion, back.tail, takes_scale=False)


def front_only(root: Value, precision: str) -> Fusion:
    """Fuses from x up to the product t, which is `root`."""
    term = Term.of(root)
    t = found(read_planes(term), "the product is used only through a view that cannot be followed")
    front = read_front(t, [])
    dtype = _one_dtype(front.layers)
    (*leading, row, column), settings = front.pair_axes, _settings(root, dtype, precision, front, None)
    return Fusion(
        root=term,
        axes=(*leading, front.hidden, row, column),
        function=partial(_call, **settings),
        operands=_front_operands(front, root),
        dtype=dtype,
        replaces=[*t.ops, *(layer.op for layer in front.layers)],
        detail=f"{front.direction}, up to the product",
        partial=True,
        **threshold(front.pair_axes, front.channels, front.hidden, dtype, precision, root.requires_grad),
    )


def back_only(root: Value, anchor: Op, precision: str) -> Fusion:
    """Fuses from the product t on, up to `root`. The gate's logits are given."""
    backs = read_backs(root, anchor)
    first = backs[0]
    dtype, hidden, pair_axes = first.layer.dtype, first.norm.normalized, first.pair_axes
    *leading, row, column = pair_axes
    logits = first.logits and Operand(first.logits, (*pair_axes, first.gated_axis(hidden)), broadcasts=True)
    given = [{"t": Operand(back.norm.input, (*leading, hidden, row, column)), "logits": logits} for back in backs]
    settings = [_settings(root, dtype, precision, None, back) for back in backs]
    fusion = Fusion(
        root=first.root,
        axes=(*pair_axes, first.channels),
        function=partial(_call_each, settings=settings),
        operands=[own | _back_operands(back, pair_axes, hidden) for own, back in zip(given, backs, strict=True)],
        dtype=dtype,
        replaces=[first.layer.op],
        detail=f"from the product on, {first.detail}",
        partial=True,
        **threshold(pair_axes, first.channels, hidden, dtype, precision, root.requires_grad),
    )
    return with_tail(fusion, first.tail, takes_scale=False)


def _front_of(back: Back, root: Value) -> tuple[Front, list[Linear], dict[str, Any]]:
    """The front that leads to `back`, with all the update's layers and its operands."""
    front = read_front(back.planes, back.scalings)
    over_channels = set(indices(back.norm.normalized)) == set(indices(front.hidden))
    require(over_channels, "the output norm is not over the channels")
    same_width = back.root.sizes.equal(extent(back.channels), extent(front.channels))
    require(same_width, "the output is not as wide as the input")
    layers, gate = [*front.layers, back.layer], {}
    if back.logits is None:
        front = front.ordered_like(back.root)
    else:
        projection = read_projection(back.logits, (front.row, front.column), "the output gate")
        front = front.read_by(projection)
        layers.append(projection.layer)
        gate = _layer_operands("gate", projection.layer, back.gated_axis(front.hidden), projection.norm.normalized)
    operands = _front_operands(front, root) | gate | _back_operands(back, front.pair_axes, front.hidden)
    return front, layers, operands


def _settings(
    root: Value, working: torch.dtype, precision: str, front: Front | None, back: Back | None
) -> dict[str, Any]:
    """The op's keyword arguments."""
    settings = {"working": working, "precision": precision, "dtype": root.dtype}
    if front:
        dtypes = {front.dtype, back.norm.input.value.dtype if back else root.dtype}
        settings |= {"eps": front.norm.eps, "incoming": front.incoming, "fp32_product": dtypes == {torch.float32}}
    return settings | ({"out_eps": back.norm.eps, "gate": back.gate} if back else {})


def _one_dtype(layers: list[Linear]) -> torch.dtype:
    require(len({layer.dtype for layer in layers}) == 1, "mixed dtypes: the linear layers differ in precision")
    return layers[0].dtype


def _check_length(sizes: Sizes, pair_axes: list[Axis]) -> None:
    require(sizes.at_most(symbolic.hint_if_bounded(extent(pair_axes[-1])), LONGEST), f"N is above {LONGEST}")


def _layer_operands(name: str, layer: Linear, features: Axis, inputs: Axis) -> dict[str, Any]:
    """A layer's weight and bias, under the spec's names."""
    for axis in (features, inputs):
        require(layer.weight.sizes.at_most(extent(axis), WIDEST), f"a layer is wider than {WIDEST} channels")
    require(set(layer.features) == set(indices(features)), "a linear layer does not give one value for each channel")
    return layer.operands(name, features, inputs)


def _norm_operands(name: str, norm: LayerNorm, axis: Axis) -> dict[str, Any]:
    vectors = {f"{name}_weight": norm.weight, f"{name}_bias": norm.bias}
    return {key: vector and Operand(vector, (axis,)) for key, vector in vectors.items()}


def _front_operands(front: Front, root: Value) -> dict[str, Any]:
    """x, its norm, the four layers and the masks. A mask is still its `Scalings` here."""
    masks = [by for side in (front.left, front.right) for _, by in side.scalings if isinstance(by, Term)]
    require(not (root.requires_grad and any(map(needs_gradient, masks))), "a mask needs a gradient: detach it")

    def scalings(side: Side) -> Scalings:
        axes = front.token_axes(side)
        return [(how, Operand(by, axes, broadcasts=True) if isinstance(by, Term) else by) for how, by in side.scalings]

    _check_length(front.norm.input.sizes, front.pair_axes)
    operands: dict[str, Any] = {"x": Operand(front.norm.input, (*front.token_axes(front.left), front.channels))}
    operands |= _norm_operands("norm", front.norm, front.channels)
    for name, projection in zip(SIDES, front.projections, strict=True):
        operands |= _layer_operands(name, projection.layer, front.hidden, projection.norm.normalized)
    left_mask = "mask" if front.shares_mask else "left_mask"
    return operands | {left_mask: scalings(front.left), "right_mask": scalings(front.right)}


def _back_operands(back: Back, pair_axes: list[Axis], hidden: Axis) -> dict[str, Any]:
    """t's norm and the output layer."""
    _check_length(back.root.sizes, pair_axes)
    return _norm_operands("out_norm", back.norm, hidden) | _layer_operands("out", back.layer, back.channels, hidden)


def _joined_mask(x: Any, scalings: Scalings) -> Any:
    """One tensor for all that multiplies a side. Inductor fuses this into whatever makes the masks."""
    if not scalings:
        return None
    how, by = scalings[0]
    if len(scalings) == 1 and how in ("times", "where") and isinstance(by, torch.fx.Proxy):
        return by
    mask = x.new_ones((1, 1), dtype=torch.float32)
    for how, by in sorted(scalings, key=lambda scaling: scaling[0] in ("where", "unless")):
        if how in ("times", "over"):
            mask = mask * by if how == "times" else mask / by
        else:
            mask = torch.where(by, mask, 0.0) if how == "where" else torch.where(by, 0.0, mask)
    return mask


def _call_each(updates: list[dict[str, Any]], ending: dict[str, Any], settings: list[dict[str, Any]]) -> Any:
    """Calls the op for each update, which is the next one's residual."""
    result = _call(updates[0] | ending, **settings[0])
    for operands, own in zip(updates[1:], settings[1:], strict=True):
        result = _call(operands | ending | {"residual": result}, **own)
    return result


def _call(operands: dict[str, Any], /, **settings: Any) -> Any:
    """Joins each side's scalings into a mask, and calls the op."""
    if "mask" in operands:  # it serves both sides
        operands = operands | {"right_mask": []}
    masks = {name: scalings for name, scalings in operands.items() if name.endswith("mask")}
    select = any(how in ("where", "unless") for scalings in masks.values() for how, _ in scalings)
    joined = {name: _joined_mask(operands["x"], scalings) for name, scalings in masks.items()}
    return ops.call(operands | joined, select=select, **settings)
