"""An MLP, found from its projection down:

    z = norm(x)    h = act(z Wu) · (z Wv)    residual + keep · scale · (h Wd)

The norm, the second projection up and all that follows Wd may be absent. A narrow one, such as AlphaFold's transition,
fuses whole. Of a wider one only h does, in half-precision inference: see `wide.py`.
"""

from collections.abc import Callable, Iterator
from functools import partial

from torch.fx import Node

from fusepass._torch import dynamo_graph, symbolic
from fusepass._torch.dynamo_graph import ENCODER_LAYER
from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.queries import CONTRACTIONS, downstream
from fusepass.graph.match.tail import LONGEST_TAIL, TAIL_OPS
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op, call_name
from fusepass.kernels.mlp.spec import WIDEST
from fusepass.patterns.mlp import wide
from fusepass.patterns.mlp.activation import ACTIVATION_CALLS
from fusepass.patterns.mlp.match import Mlp, read_mlp
from fusepass.patterns.mlp.replacement import fusion

_LAYER_CALLS = frozenset({"linear", "matmul", "__matmul__", "linalg_matmul", "mm", "addmm", "einsum", ENCODER_LAYER})


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The fusions to try around one product: the longest tail first, and each with the norm before without."""
    result = anchor.outputs[0]
    matches: list[Mlp] = []
    try:
        if not read_mlp(result, anchor):
            yield from wide.attempts(anchor, context)
            return
        for root in downstream(result, TAIL_OPS, 1 + LONGEST_TAIL):  # the bias may be a step of its own
            if mlp := read_mlp(root, anchor):
                matches.insert(0, mlp)
                if mlp.tail.residual:
                    break
    except Refusal:  # empty, or of a size that depends on data
        return
    for mlp in matches:
        for norm in [mlp.norm, None] if mlp.norm else [None]:
            yield partial(fusion, mlp, norm, context)


def _may_project_down(node: Node) -> bool:
    """Whether a call in Dynamo's graph has a matrix, and could end a narrow MLP or a wide one that fuses."""
    if call_name(node) not in _LAYER_CALLS:
        return False
    result, *given = map(dynamo_graph.example_value, (node, *node.all_input_nodes))
    if not (getattr(result, "ndim", 0) > 1 and any(getattr(tensor, "ndim", 0) == 2 for tensor in given)):
        return False
    return (symbolic.hint(result.shape[-1]) or 0) <= WIDEST or wide.is_half_inference(result)


PATTERN = Pattern(
    name="mlp",
    needs=(_LAYER_CALLS, ACTIVATION_CALLS | {ENCODER_LAYER}),
    anchors=CONTRACTIONS,
    attempts=_attempts,
    needs_call=_may_project_down,
)
