"""softmax(scale · Q Kᵀ + biases) V, however it is spelled. A match starts at the second product."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.queries import CONTRACTIONS, downstream, last_copy
from fusepass.graph.trace.ir import Op, Value
from fusepass.patterns.attention import sdpa_call, triton_call
from fusepass.patterns.attention.changes import Changes
from fusepass.patterns.attention.near_miss import to_conceal
from fusepass.patterns.attention.reading import find_softmax, read_attention
from fusepass.patterns.attention.scores import without_own_scales

_MODULE = "multi_head_attention_forward"


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """The second attempt takes every tensor as the model hands it over, so less can stand in its way."""
    if found := find_softmax(anchor):
        result = next(downstream(anchor.outputs[0], (), 0), anchor.outputs[0])
        yield partial(_match, last_copy(result), found[1], context, proves=True)
        yield partial(_match, result, found[1], context, proves=False)


def _match(root: Value, side: int, context: Context, proves: bool) -> Fusion:
    attention = read_attention(root, side)
    scores = without_own_scales(attention.scores) if proves else attention.scores
    for term in (scores.query, scores.key, attention.value):
        term.core()  # so that the outer indices are split as finely as any of the three needs
    changes = Changes(attention.axes, proves)
    for edit in scores.edits:
        changes.add(edit)
    if proves and not context.force and sdpa_call.applies(attention, scores, changes, context):
        return sdpa_call.fusion(attention, scores, changes)
    return triton_call.fusion(attention, scores, changes, context)


PATTERN = Pattern(
    name="attention",
    needs=(
        frozenset({"einsum", "matmul", "bmm", "mm", "__matmul__", "linalg_matmul", "tensordot", _MODULE}),
        frozenset({"softmax", "_softmax", "special_softmax", "softmin", "exp", "exp_", _MODULE}),
    ),
    anchors=CONTRACTIONS,
    attempts=_attempts,
    has_hopper_kernels=True,
    to_conceal=to_conceal,
)
