"""Extends an attention's fusion by the layers around it, to three passes:

    q, k, v, bias = projections(norm(x))
    result = attention(q, k, v, bias)
    root = residual + keep · (σ(norm(x) Wg) · result) Wo

The last is the `mlp` op. A transposed x, as around the ending node, only changes the strides that the passes get.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from fusepass._torch import pytree
from fusepass.graph.match.fusion import Context, Fusion, Intermediate, Operand, Stage
from fusepass.graph.match.indices import extent
from fusepass.graph.match.tail import with_tail
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.ops import _mlp, _projections
from fusepass.patterns.attention.match.gate import Back
from fusepass.patterns.attention.match.layers import Layers
from fusepass.patterns.attention.match.projections import Front


def with_layers(fusion: Fusion, layers: Layers, context: Context) -> Fusion:
    """The attention's fusion, with all that was found around it."""
    for front in layers.fronts:
        fusion = _with_front(fusion, front, context.precision)
    fusion = _with_back(fusion, layers.back, context.precision) if layers.back else fusion
    note = layers.left_out and f" (layers around it would not pay: {layers.left_out})"
    return replace(fusion, detail=fusion.detail + note)


def _with_front(fusion: Fusion, front: Front, precision: str) -> Fusion:
    """The same fusion, in which one call computes the front's projections."""
    first, norm = front.first, front.first.norm
    operands = {
        "x": Operand(norm.input, (*front.token_axes(first), first.layer.summed)),
        **norm.operands(first.layer.summed),
        "layers": [(*one.layer.operands("", one.features, one.layer.summed).values(),) for one in front.projections],
    }
    settings: dict[str, Any] = {"eps": norm.eps, "norm": norm.kind, "working": fusion.dtype, "precision": precision}
    stage = Stage(lambda given: _projections.call(**given, **settings), operands)
    results: dict[Term, Any] = {}
    for position, one in enumerate(front.projections):
        norm.input.sizes.fixed(extent(one.features))
        results[one.term] = partial(Intermediate, stage, (*front.token_axes(one), one.features), position=position)

    def projected(leaf: Any) -> Any:
        return results[leaf.term](leaf.axes) if isinstance(leaf, Operand) and leaf.term in results else leaf

    return replace(
        fusion,
        operands=pytree.tree_map(projected, fusion.operands),
        replaces=[*fusion.replaces, *(one.layer.op for one in front.projections)],
        deduced=[*fusion.deduced, *norm.also_read],
        detail=f"{fusion.detail}; norm, {', '.join(one.name for one in front.projections)}",
    )


def _with_back(fusion: Fusion, back: Back, precision: str) -> Fusion:
    """The fusion that goes on from the attention's result to the tail's root."""
    require(back.out.dtype == fusion.dtype, "mixed dtypes: the gate and the output layer differ from the attention")
    tokens = back.tail.token_axes(back.out.features)
    channels, hidden, norm = back.gate.summed, back.out.summed, back.norm
    back.x.sizes.fixed(extent(hidden))
    operands = {
        "x": Operand(back.x, (*tokens, channels)),
        **(norm.operands(channels) if norm else {}),
        **back.gate.operands("up", hidden, channels),
        "value": Intermediate(Stage(fusion.function, fusion.operands), fusion.axes, (*tokens, hidden)),
        **back.out.operands("down", back.out.features, hidden),
    }
    settings: dict[str, Any] = {
        "eps": norm.eps if norm else 0.0,
        "norm": norm.kind if norm else "none",
        "activation": "sigmoid",
    }
    settings |= {"working": fusion.dtype, "precision": precision, "dtype": back.tail.root.value.dtype}
    longer = replace(
        fusion,
        root=back.tail.root,
        axes=(*tokens, back.out.features),
        function=lambda given, ending: _mlp.call(given | ending, **settings),
        operands=operands,
        replaces=[*fusion.replaces, back.gate.op, back.out.op],
        deduced=[*fusion.deduced, *(norm.also_read if norm else ())],
        detail=f"{fusion.detail}; gate, output layer",
    )
    return with_tail(longer, back.tail)
