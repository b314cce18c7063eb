"""softmax(scale · Q Kᵀ + biases) V, however it is spelled. It runs on our kernels, or on SDPA where that is ahead."""

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.queries import CONTRACTIONS, downstream, last_copy
from fusepass.graph.refusal import Superseded
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.attention import profitability
from fusepass.patterns.attention.barrier import find_pattern_barrier
from fusepass.patterns.attention.match.masks import with_proved_masks
from fusepass.patterns.attention.match.written_out import find_softmax, read_attention
from fusepass.patterns.attention.replacement import on_our_kernels, on_sdpa

_MODULE = "multi_head_attention_forward"


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    if found := find_softmax(anchor):
        _, side = found
        result = next(downstream(anchor.outputs[0], (), 0), anchor.outputs[0])
        yield partial(_ours, last_copy(result), side, context)
        yield partial(_sdpa, last_copy(result), side, context)
        # The last attempt takes every tensor as the model hands it over, so less can stand in its way.
        yield lambda: on_our_kernels(read_attention(result, side, folds_scales=False), context)


def _ours(root: Value, side: int, context: Context) -> Fusion:
    attention = with_proved_masks(read_attention(root, side, folds_scales=True))
    return on_our_kernels(attention, context, Superseded() if profitability.suits_sdpa(attention, context) else None)


def _sdpa(root: Value, side: int, context: Context) -> Fusion:
    attention = with_proved_masks(read_attention(root, side, folds_scales=True))
    if not profitability.suits_sdpa(attention, context):
        raise Superseded
    return on_sdpa(attention)


PATTERN = Pattern(
    name="attention",
    needs=(
        frozenset({"einsum", "matmul", "bmm", "mm", "__matmul__", "linalg_matmul", "tensordot", _MODULE}),
        frozenset({"softmax", "_softmax", "special_softmax", "softmin", "exp", "exp_", _MODULE}),
    ),
    anchors=CONTRACTIONS,
    attempts=_attempts,
    has_hopper_kernels=True,
    find_pattern_barrier=find_pattern_barrier,
)
