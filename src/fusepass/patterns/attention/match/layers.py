"""An attention together with the layers around it: the projections before it, and the gated output layer after it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.match.gate import Back, find_roots, read_back
from fusepass.patterns.attention.match.projections import Front, read_fronts, with_their_scales


@dataclass(frozen=True)
class Layers:
    """back(attention(fronts)). One of the two sides may be absent."""

    attention: Attention
    fronts: Sequence[Front]
    back: Back | None


def read_layers(anchor: Op, alone: Attention, read: Callable[[Term, bool], Attention]) -> Iterator[Layers]:
    """The ways to extend an attention: on both sides, before it, and after it. `read` is what gave it `alone`."""
    backs = []
    for back in filter(None, (read_back(root, anchor) for root in find_roots(anchor))):
        attention = replace(read(back.result, True), stored_like=back.out.input)
        backs.append(Layers(attention, [], back))
        if fronts := read_fronts(attention, [back.gate]):
            yield Layers(with_their_scales(attention, fronts), fronts, back)
    if fronts := read_fronts(alone):
        yield Layers(with_their_scales(alone, fronts), fronts, None)
    yield from backs
