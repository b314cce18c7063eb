"""An attention together with the layers around it: the projections before it, and the gated output layer after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusepass.graph.match.fusion import Context
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.match.gate import Back, find_roots, read_back
from fusepass.patterns.attention.match.projections import Front, read_fronts, with_their_scales
from fusepass.patterns.attention.profitability import why_layers_stay


@dataclass(frozen=True)
class Layers:
    """back(attention(fronts)). Either side may be absent."""

    attention: Attention
    fronts: Sequence[Front]
    back: Back | None
    left_out: str  # why some layers that match would not pay


def read_layers(
    anchor: Op, alone: Attention, read: Callable[[Term, bool], Attention], context: Context
) -> Iterator[Layers]:
    """The ways to extend an attention: on both sides, before it, and after it. `read` is what gave it `alone`."""
    backs, left_out = [], ""
    for back in filter(None, (read_back(root, anchor) for root in find_roots(anchor))):
        trains = back.tail.root.value.requires_grad
        if left_out := why_layers_stay([back.gate, back.out], trains, context, is_gated=True):
            break
        attention = replace(read(back.result, True), stored_like=back.out.input)
        both = _with_fronts(Layers(attention, [], back, ""), context)
        backs.append(Layers(attention, [], back, both.left_out))
        if both.fronts:
            yield both
    before = _with_fronts(Layers(alone, [], None, left_out), context)
    if before.fronts:
        yield before
    yield from backs
    if before.left_out:
        yield Layers(alone, [], None, before.left_out)


def _with_fronts(layers: Layers, context: Context) -> Layers:
    """The same with those projections that pay."""
    attention, back, left_out, fronts = layers.attention, layers.back, layers.left_out, []
    for front in read_fronts(attention, [back.gate] if back else []):
        own = [one.layer for one in front.projections]
        reason = why_layers_stay(own, attention.trains, context, is_gated=bool(back))
        left_out = left_out or reason
        fronts += [] if reason else [front]
    return Layers(with_their_scales(attention, fronts), fronts, back, left_out)
