"""AlphaFold's triangle multiplicative update, found from its contraction t:

    front    z = LN(x)    a = mask · σ(z Wga) · (z Wa), b likewise    t_ij = Σk a_ik b_jk or Σk a_ki b_kj
    back     residual + keep · (LN(t) · σ(z Wg)) Wo, or residual + keep · (LN(t) Wo) · σ(z Wg)

The masks, the output gate, `keep` and the residual may be absent. Where only one half matches, it fuses alone.
"""

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.indices import indices
from fusepass.graph.match.queries import CONTRACTIONS, downstream, layer_norm, linear, product
from fusepass.graph.match.tail import LONGEST_TAIL, TAIL_OPS
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.trimul.match import Planes, read_backs, whole_product
from fusepass.patterns.trimul.replacement import back_only, front_only, whole_update

_AFTER = CONTRACTIONS | TAIL_OPS | {"native_layer_norm"}
_LONGEST_BACK = 7 + LONGEST_TAIL  # scale, norm, sum, gate, projection, bias, gate
_UNROLLED = (
    "the update runs in place, a few columns at a time: "
    "use fusepass.compile_blocks(model), or call the layer with inplace_safe=False"
)


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The fusions to try around one bmm, the largest first."""
    precision = context.precision
    try:
        t, planes = whole_product(anchor)
        if not planes or anchor is not planes.ops[0]:
            return
        roots = list(_roots(t, anchor))[::-1]
    except Refusal:  # empty, or of a size that depends on data
        return
    gated = [bool(planes.batch and product(side).gates) for side in (planes.left, planes.right)]
    if not roots and not all(gated):
        if any(gated) and _is_unrolled(planes):
            yield partial(_refuse, _UNROLLED)
        return
    yield from (partial(whole_update, root, anchor, precision) for root in roots)
    t = t if t.op.name == "cat" else anchor.outputs[0]
    yield partial(front_only, next(downstream(t, (), 0), t), precision)
    yield from (partial(back_only, root, anchor, precision) for root in roots)
    if not roots:
        yield partial(_refuse, "the product does not go through a LayerNorm over its channels and then a linear layer")


def _roots(t: Value, anchor: Op) -> Iterator[Value]:
    """The values at which a back ends, nearest first. None lies past the residual."""
    for root in downstream(t, _AFTER, _LONGEST_BACK):
        if backs := read_backs(root, anchor):
            yield root
            if backs[0].tail.residual:
                return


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


def _refuse(reason: str) -> Fusion:
    raise Refusal(reason)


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
