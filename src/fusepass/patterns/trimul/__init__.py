"""AlphaFold's triangle multiplicative update, around its contraction t_ij = Σk a_ik b_jk.

`front` reads what comes before t and `back` what comes after. Where only one of them matches, it fuses alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch

from fusepass.graph.fusion import Context, Fusion, Operand, Pattern
from fusepass.graph.indices import Axis, extent, indices
from fusepass.graph.ir import Op, Value
from fusepass.graph.queries import CONTRACTIONS, Linear, contraction, downstream, product
from fusepass.graph.refusal import Refusal, found, require
from fusepass.graph.terms import Term
from fusepass.patterns.trimul import calls
from fusepass.patterns.trimul.back import read_back
from fusepass.patterns.trimul.front import read_front, read_projection

_AFTER = CONTRACTIONS | {"native_layer_norm", "mul", "div", "add"}
_LONGEST_BACK = 7  # scale, norm, gate, projection, bias, gate, residual


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    precision = context.precision
    t, *later = list(downstream(anchor.outputs[0], _AFTER, _LONGEST_BACK)) or [anchor.outputs[0]]
    try:
        roots = [root for root in reversed(later) if read_back(root, anchor)]
        if not roots and not _is_gated(anchor):
            return
    except Refusal:  # empty, or of a size that depends on data
        return
    yield from (partial(_whole, root, anchor, precision) for root in roots)
    yield partial(_front_only, t, precision)
    yield from (partial(_back_only, root, anchor, precision) for root in roots)
    if not roots:
        yield _no_back


def _is_gated(anchor: Op) -> bool:
    t = contraction(Term.of(anchor.outputs[0]))
    return bool(t and t.left.axes[0] and product(t.left).gates and product(t.right).gates)


def _no_back() -> Fusion:
    raise Refusal("the product does not go through a LayerNorm over its channels and then a linear layer")


def _whole(root: Value, anchor: Op, precision: str) -> Fusion:
    back = found(read_back(root, anchor), "")
    front = read_front(back.contraction, back.scalings)
    same_width = back.root.sizes.equal(extent(back.channels), extent(front.channels))
    require(
        set(indices(back.norm.normalized)) == set(indices(front.hidden)), "the output norm is not over the channels"
    )
    require(same_width, "the output is not as wide as the input")
    layers = [*front.layers, back.layer]
    gate = {}
    if back.logits is None:
        front = front.ordered_like(back.root)
    else:
        projection = read_projection(back.logits, (front.row, front.column), "the output gate")
        front = front.read_by(projection)
        layers.append(projection.layer)
        gate = calls.layer_operands("gate", projection.layer, back.gated_axis(front.hidden), projection.norm.normalized)
    dtype = _one_dtype(layers)
    settings = {"eps": front.norm.eps, "incoming": front.incoming, "out_eps": back.norm.eps, "gate": back.gate}
    return Fusion(
        root=back.root,
        axes=(*front.pair_axes, back.channels),
        function=partial(calls.call, working=dtype, precision=precision, dtype=root.dtype, **settings),
        operands=calls.front_operands(front) | gate | calls.back_operands(back, front.pair_axes, front.hidden),
        dtype=dtype,
        replaces=[anchor, *(layer.op for layer in layers)],
        detail=f"{front.form}, {back.form}",
        too_small=_too_small(front.pair_axes, front.channels, front.hidden),
    )


def _front_only(root: Value, precision: str) -> Fusion:
    term = Term.of(root)
    t = found(contraction(term), "the product is used only through a view that cannot be followed")
    front = read_front(t, [])
    dtype, settings = _one_dtype(front.layers), {"eps": front.norm.eps, "incoming": front.incoming}
    *leading, row, column = front.pair_axes
    return Fusion(
        root=term,
        axes=(*leading, front.hidden, row, column),
        function=partial(calls.call, working=dtype, precision=precision, dtype=root.dtype, **settings),
        operands=calls.front_operands(front),
        dtype=dtype,
        replaces=[t.op, *(layer.op for layer in front.layers)],
        detail=f"{front.form}, up to the product",
        too_small=_too_small(front.pair_axes, front.channels, front.hidden),
        partial=True,
    )


def _back_only(root: Value, anchor: Op, precision: str) -> Fusion:
    back = found(read_back(root, anchor), "")
    dtype, hidden, settings = back.layer.dtype, back.norm.normalized, {"out_eps": back.norm.eps, "gate": back.gate}
    *leading, row, column = back.pair_axes
    t = Operand(back.norm.input, (*leading, hidden, row, column))
    logits = back.logits and Operand(back.logits, (*back.pair_axes, back.gated_axis(hidden)), broadcasts=True)
    return Fusion(
        root=back.root,
        axes=(*back.pair_axes, back.channels),
        function=partial(calls.call, working=dtype, precision=precision, dtype=root.dtype, **settings),
        operands={"t": t, "logits": logits} | calls.back_operands(back, back.pair_axes, hidden),
        dtype=dtype,
        replaces=[back.layer.op],
        detail=f"from the product on, {back.form}",
        too_small=_too_small(back.pair_axes, back.channels, hidden),
        partial=True,
    )


def _too_small(pair_axes: list[Axis], channels: Axis, hidden: Axis) -> str:
    """Each tile of pairs walks through all the weights, so wide layers need enough pairs to fill the GPU.

    On an H100 at C = H = 768, inductor is ahead at 1,024 pairs and behind at 9,216. Symbolic sizes always fuse.
    """
    pairs, weights = math.prod(map(extent, pair_axes)), extent(channels) * extent(hidden)
    if isinstance(pairs, int) and isinstance(weights, int) and pairs < 4096 and weights > 384 * 384:
        return f"layers with C · H above 384² need 4096 pairs, and there are {pairs}"
    return ""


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
)
