"""Extends an attention's fusion by the layers around it, to three passes:

    q, k, v, bias = projections(norm(x))
    result = attention(q, k, v, bias)
    root = residual + keep · (σ(norm(x) Wg) · result) Wo

The last is the `mlp` op. A transposed x, as around the ending node, only changes the strides that the passes get.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fusepass._torch import pytree
from fusepass.graph.match.fusion import Context, Fusion, Intermediate, Operand, Stage
from fusepass.graph.match.indices import extent, is_whole
from fusepass.graph.match.queries import needs_gradient
from fusepass.graph.match.tail import with_tail
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.ops import _mlp, _projections
from fusepass.patterns.attention.match.gate import Back
from fusepass.patterns.attention.match.layers import Layers
from fusepass.patterns.attention.match.projections import Front


def with_layers(fusion: Fusion, layers: Layers, context: Context) -> Fusion:
    """The attention's fusion, with all that was found around it."""
    back, passed = layers.back, None
    for front in layers.fronts:
        passes_x = back is not None and _shares_a_trained_x(front, back)
        stage = _projections_stage(front, fusion, context.precision, passes_x)
        fusion = _with_front(fusion, front, stage)
        if back and back.norm and passes_x:
            labels = *front.token_axes(back.norm, back.gate), back.gate.summed
            passed = partial(Intermediate, stage, labels, position=len(front.projections))
    fusion = _with_back(fusion, back, passed, context.precision) if back else fusion
    note = layers.left_out and f" (layers around it would not pay: {layers.left_out})"
    return replace(fusion, detail=fusion.detail + note)


def _shares_a_trained_x(front: Front, back: Back) -> bool:
    """Whether both passes give x a gradient. The first then hands x on, so that its backward adds up the two."""
    shared = back.norm and back.norm.ops[-1] is front.first.norm.ops[-1] and all(map(is_whole, back.x.axes))
    return bool(shared) and back.tail.root.value.requires_grad and needs_gradient(back.x)


def _projections_stage(front: Front, fusion: Fusion, precision: str, passes_x: bool) -> Stage:
    first, norm = front.first, front.first.norm
    operands = {
        "x": Operand(norm.input, (*front.token_axes(norm, first.layer), first.layer.summed)),
        **norm.operands(first.layer.summed),
        "layers": [(*one.layer.operands("", one.features, one.layer.summed).values(),) for one in front.projections],
    }
    settings: dict[str, Any] = {"eps": norm.eps, "norm": norm.kind, "working": fusion.dtype, "precision": precision}
    return Stage(lambda given: _projections.call(**given, **settings, passes_x=passes_x), operands)


def _with_front(fusion: Fusion, front: Front, stage: Stage) -> Fusion:
    """The same fusion, in which the `stage` computes the front's projections."""
    norm = front.first.norm
    results: dict[Term, Any] = {}
    for position, one in enumerate(front.projections):
        norm.input.sizes.fixed(extent(one.features))
        labels = *front.token_axes(one.norm, one.layer), one.features
        results[one.term] = partial(Intermediate, stage, labels, position=position)

    def projected(leaf: Any) -> Any:
        return results[leaf.term](leaf.axes) if isinstance(leaf, Operand) and leaf.term in results else leaf

    return replace(
        fusion,
        operands=pytree.tree_map(projected, fusion.operands),
        replaces=[*fusion.replaces, *(one.layer.op for one in front.projections)],
        deduced=[*fusion.deduced, *norm.also_read],
        detail=f"{fusion.detail}; norm, {', '.join(one.name for one in front.projections)}",
    )


def _with_back(fusion: Fusion, back: Back, passed: Callable[..., Intermediate] | None, precision: str) -> Fusion:
    """The fusion that goes on from the attention's result to the tail's root. `passed` views an x that is handed on."""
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
    kind, eps = (norm.kind, norm.eps) if norm else ("none", 0.0)
    settings = {"eps": eps, "norm": kind, "working": fusion.dtype, "dtype": back.tail.root.value.dtype}
    longer = replace(
        fusion,
        root=back.tail.root,
        axes=(*tokens, back.out.features),
        function=partial(_call_gate, settings | {"precision": precision}),
        operands=(operands, passed and passed((*tokens, channels))),
        replaces=[*fusion.replaces, back.gate.op, back.out.op],
        deduced=[*fusion.deduced, *(norm.also_read if norm else ())],
        detail=f"{fusion.detail}; gate, output layer",
    )
    return with_tail(longer, back.tail)


def _call_gate(settings: dict[str, Any], given: tuple[dict[str, Any], Any], ending: dict[str, Any]) -> Any:
    """Calls the last pass. An x that was handed on takes the place of x, also as the residual."""
    operands, passed = given[0] | ending, given[1]
    if passed is not None:
        operands = {name: passed if operand is given[0]["x"] else operand for name, operand in operands.items()}
    return _mlp.call(operands, activation="sigmoid", **settings)
