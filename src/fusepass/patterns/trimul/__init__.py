"""AlphaFold's triangle multiplicative update, around its contraction t_ij = Σk a_ik b_jk.

`front` reads what comes before t and `back` what comes after. Where only one of them matches, it fuses alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same_axes
from fusepass.graph.match.fusion import Context, Fusion, Operand, Pattern
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.profitability import at_least, fields
from fusepass.graph.match.queries import CONTRACTIONS, Linear, downstream, layer_norm, linear, product
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.trimul import calls
from fusepass.patterns.trimul.back import Back, read_backs
from fusepass.patterns.trimul.front import Front, read_front, read_projection
from fusepass.patterns.trimul.planes import Planes, read_planes, whole_product

_AFTER = CONTRACTIONS | {"native_layer_norm", "mul", "div", "add"}
_LONGEST_BACK = 9  # scale, norm, sum, gate, projection, bias, gate, keep, residual
_NARROW = 256 * 256  # weights in a layer. Each counts twice at fp32 accuracy, and twice again in training
_WEIGHTS_FOR_A_PAIR = 32
_WIDEST_TILE = 768  # channels. With more, a tile holds half as many pairs, and only long contractions make up for that


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    precision = context.precision
    try:
        t, planes = whole_product(anchor)
        if not planes or anchor is not planes.ops[0]:
            return
        roots = [root for root in reversed(list(downstream(t, _AFTER, _LONGEST_BACK))) if read_backs(root, anchor)]
    except Refusal:  # empty, or of a size that depends on data
        return
    gated = [bool(planes.batch and product(side).gates) for side in (planes.left, planes.right)]
    if not roots and not all(gated):
        if any(gated) and _is_unrolled(planes):
            yield _unrolled
        return
    yield from (partial(_whole, root, anchor, precision) for root in roots)
    t = t if t.op.name == "cat" else anchor.outputs[0]
    yield partial(_front_only, next(downstream(t, (), 0), t), precision)
    yield from (partial(_back_only, root, anchor, precision) for root in roots)
    if not roots:
        yield _no_back


def _is_unrolled(planes: Planes) -> bool:
    """Whether one operand is filled by assignments, and the other is gated by a layer after a LayerNorm."""
    sides = (planes.left, planes.right, planes.columns), (planes.right, planes.left, planes.rows)
    for filled, gated, free in sides:
        op = filled.core().op
        if op.name == "copy" or (op.rereads and all(value.op.name == "copy" for value in op.inputs[1:])):
            layers = (linear(logits, indices(free + planes.summed)) for logits in product(gated).gates)
            if any(layer and layer_norm(layer.input) for layer in layers):
                return True
    return False


def _unrolled() -> Fusion:
    raise Refusal("the update runs in place, a few columns at a time: call the layer with inplace_safe=False")


def _no_back() -> Fusion:
    raise Refusal("the product does not go through a LayerNorm over its channels and then a linear layer")


def _front_of(back: Back, root: Value) -> tuple[Front, list[Linear], dict[str, Any]]:
    """Also all the update's layers, and its operands."""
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
        gate = calls.layer_operands("gate", projection.layer, back.gated_axis(front.hidden), projection.norm.normalized)
    operands = calls.front_operands(front, root) | gate | calls.back_operands(back, front.pair_axes, front.hidden)
    return front, layers, operands


def _settings(
    root: Value, working: torch.dtype, precision: str, front: Front | None, back: Back | None
) -> dict[str, Any]:
    settings = {"working": working, "precision": precision, "dtype": root.dtype}
    if front:
        dtypes = {front.dtype, back.norm.input.value.dtype if back else root.dtype}
        settings |= {"eps": front.norm.eps, "incoming": front.incoming, "fp32_product": dtypes == {torch.float32}}
    return settings | ({"out_eps": back.norm.eps, "gate": back.gate} if back else {})


def _whole(root: Value, anchor: Op, precision: str) -> Fusion:
    backs = read_backs(root, anchor)
    fronts, layers, operands = zip(*(_front_of(back, root) for back in backs), strict=True)
    front, back, layers = fronts[0], backs[0], [layer for own in layers for layer in own]
    require(
        all(same_axes(own.pair_axes, front.pair_axes) for own in fronts), "the summed updates are laid out differently"
    )
    dtype = _one_dtype(layers)
    settings = [_settings(root, dtype, precision, *halves) for halves in zip(fronts, backs, strict=True)]
    return Fusion(
        root=back.root,
        axes=(*front.pair_axes, back.channels),
        function=partial(calls.summed, settings=settings),
        operands=list(operands),
        dtype=dtype,
        replaces=[*(op for own in backs for op in own.planes.ops), *(layer.op for layer in layers)],
        detail=f"{' and '.join(own.form for own in fronts)}, {back.form}",
        **_threshold(front.pair_axes, front.channels, front.hidden, settings[0], root.requires_grad),
    )


def _front_only(root: Value, precision: str) -> Fusion:
    term = Term.of(root)
    t = found(read_planes(term), "the product is used only through a view that cannot be followed")
    front = read_front(t, [])
    dtype = _one_dtype(front.layers)
    (*leading, row, column), settings = front.pair_axes, _settings(root, dtype, precision, front, None)
    return Fusion(
        root=term,
        axes=(*leading, front.hidden, row, column),
        function=partial(calls.call, **settings),
        operands=calls.front_operands(front, root),
        dtype=dtype,
        replaces=[*t.ops, *(layer.op for layer in front.layers)],
        detail=f"{front.form}, up to the product",
        partial=True,
        **_threshold(front.pair_axes, front.channels, front.hidden, settings, root.requires_grad),
    )


def _back_only(root: Value, anchor: Op, precision: str) -> Fusion:
    backs = read_backs(root, anchor)
    first = backs[0]
    dtype, hidden, pair_axes = first.layer.dtype, first.norm.normalized, first.pair_axes
    *leading, row, column = pair_axes
    logits = first.logits and Operand(first.logits, (*pair_axes, first.gated_axis(hidden)), broadcasts=True)
    given = [{"t": Operand(back.norm.input, (*leading, hidden, row, column)), "logits": logits} for back in backs]
    settings = [_settings(root, dtype, precision, None, back) for back in backs]
    return Fusion(
        root=first.root,
        axes=(*pair_axes, first.channels),
        function=partial(calls.summed, settings=settings),
        operands=[own | calls.back_operands(back, pair_axes, hidden) for own, back in zip(given, backs, strict=True)],
        dtype=dtype,
        replaces=[first.layer.op],
        detail=f"from the product on, {first.form}",
        partial=True,
        **_threshold(pair_axes, first.channels, hidden, settings[0], root.requires_grad),
    )


def _threshold(
    pair_axes: list[Axis], channels: Axis, hidden: Axis, settings: dict[str, Any], trains: bool
) -> dict[str, Any]:
    """Each tile of pairs walks through all the weights, so wide layers need enough pairs to fill the GPU.

    `make sweep` measured this on an H100.
    """
    pairs, widths = math.prod(map(extent, pair_axes)), [symbolic.hint(extent(axis)) for axis in (channels, hidden)]
    exact = settings["working"] == torch.float32 and settings["precision"] == "highest"
    weights = math.prod(widths) * (1 + exact) * (1 + trains)
    if weights <= _NARROW and math.prod(widths) < _NARROW:
        return {}
    least = weights // _WEIGHTS_FOR_A_PAIR * (16 if max(widths) > _WIDEST_TILE else 1)
    subject = f"{'training with ' * trains}a layer of {widths[0]} × {widths[1]}"
    return fields(subject, [at_least(pairs, least, "pairs")])


def _one_dtype(layers: list[Linear]) -> torch.dtype:
    require(len({layer.dtype for layer in layers}) == 1, "mixed dtypes: the linear layers differ in precision")
    return layers[0].dtype


PATTERN = Pattern(
    name="trimul",
    needs=(
        frozenset({"einsum", "matmul", "bmm", "__matmul__", "linalg_matmul"}),
        frozenset({"layer_norm", "native_layer_norm", "sigmoid", "sigmoid_", "special_expit", "glu"}),
    ),
    anchors=frozenset({"bmm"}),
    attempts=_attempts,
    has_hopper_kernels=True,
)
