"""softmax(scale · Q Kᵀ + biases) V, however it is spelled. It runs on our kernels, or on SDPA where that is ahead."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial

from fusepass._torch.dynamo_graph import SDPA
from fusepass.graph.match.fusion import Context, Fusion, Pattern
from fusepass.graph.match.queries import CONTRACTIONS, downstream, last_copy
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, Superseded
from fusepass.graph.trace.expansion import EXPANDED
from fusepass.graph.trace.ir import Op
from fusepass.patterns.attention import profitability
from fusepass.patterns.attention.barrier import find_pattern_barrier
from fusepass.patterns.attention.layers import with_layers
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.match.layers import Layers, read_layers
from fusepass.patterns.attention.match.sdpa import read_call
from fusepass.patterns.attention.match.written_out import find_softmax, read_written_out
from fusepass.patterns.attention.replacement import on_our_kernels, on_sdpa
from fusepass.patterns.attention.sdpa_backends import as_call

_WHOLE = {SDPA, *EXPANDED}  # calls that hold both products and the softmax


def _attempts(anchor: Op, context: Context) -> Iterator[Callable[[], Fusion]]:
    """First with the layers around it. The last attempt takes every tensor as the model hands it over."""
    read: Callable[[Term, bool], Attention]
    if anchor.name == SDPA and not anchor.outputs:
        yield _refuse_tensors
        return
    if anchor.name == SDPA:
        read = read_call
    elif found := find_softmax(anchor):
        _, side = found
        read = partial(read_written_out, side)
    else:
        return
    result = next(downstream(anchor.outputs[0], (), 0), anchor.outputs[0])
    proved = cache(lambda: read(Term.of(last_copy(result)), True))
    with suppress(Refusal):  # the attempts below give the reason
        for layers in read_layers(anchor, proved(), read, context):
            yield partial(_ours_between_layers, layers, context)
            yield partial(_sdpa_between_layers, layers, context)
    yield lambda: _ours(proved(), context, may_yield_to_sdpa=True)
    yield lambda: _sdpa(proved(), context)
    yield lambda: _ours(read(Term.of(result), False), context, may_yield_to_sdpa=False)


def _refuse_tensors() -> Fusion:
    raise Refusal("SDPA gets a nested, distributed or transformed tensor, a subclass, or a size that depends on data")


def _ours(attention: Attention, context: Context, may_yield_to_sdpa: bool) -> Fusion:
    unless_ahead = profitability.why_the_call_stays(attention) if attention.is_call and not context.force else None
    if may_yield_to_sdpa and not unless_ahead and profitability.suits_sdpa(attention, context):
        unless_ahead = Superseded()
    return on_our_kernels(attention, context, unless_ahead)


def _sdpa(attention: Attention, context: Context) -> Fusion:
    """A call of the model's is replaced by another only if that saves it a mask, or the math backend."""
    is_as_good = attention.is_call and profitability.why_the_call_stays(attention)
    if is_as_good or not profitability.suits_sdpa(attention, context):
        raise Superseded
    return on_sdpa(attention)


def _ours_between_layers(layers: Layers, context: Context) -> Fusion:
    attention = layers.attention
    if _repeats_the_call(layers, context):
        core = on_our_kernels(attention, context, Superseded())
    else:
        core = _ours(attention, context, may_yield_to_sdpa=True)
    return with_layers(core, layers, context)


def _sdpa_between_layers(layers: Layers, context: Context) -> Fusion:
    attention = layers.attention
    core = on_sdpa(attention) if _repeats_the_call(layers, context) else _sdpa(attention, context)
    return with_layers(core, layers, context)


def _repeats_the_call(layers: Layers, context: Context) -> bool:
    """Whether it is a call that would stay with torch. The layers around it still fuse, with such a call between."""
    attention, has_layers = layers.attention, layers.fronts or layers.back
    if not (has_layers and attention.is_call) or context.force:
        return False
    return bool(as_call(attention, context.fallback_random) and profitability.why_the_call_stays(attention))


PATTERN = Pattern(
    name="attention",
    needs=(
        frozenset({"einsum", "matmul", "bmm", "mm", "__matmul__", "linalg_matmul", "tensordot", *_WHOLE}),
        frozenset({"softmax", "_softmax", "special_softmax", "softmin", "exp", "exp_", *_WHOLE}),
    ),
    anchors=CONTRACTIONS | {SDPA},
    attempts=_attempts,
    has_hopper_kernels=True,
    find_pattern_barrier=find_pattern_barrier,
)
