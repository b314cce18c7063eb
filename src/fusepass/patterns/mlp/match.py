"""Reads the formula's parts from the graph, from the root back to x."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusepass.graph.match.equivalence import same_axes
from fusepass.graph.match.indices import Axis, Index, extent, indices
from fusepass.graph.match.norm import Norm, read_norm
from fusepass.graph.match.queries import Linear, linear
from fusepass.graph.match.tail import Tail, read_tails
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value
from fusepass.kernels.mlp.spec import WIDEST
from fusepass.patterns.mlp.activation import Hidden, read_hidden


@dataclass(frozen=True)
class Mlp:
    """tail(down(activation(up(z)) · value(z))), where z may be a `norm`."""

    tail: Tail
    channel: Index  # of the result
    down: Linear
    hidden: Hidden
    up: Linear
    value: Linear | None
    norm: Norm | None
    also_read: Sequence[Term]  # z, as the second projection reads it

    @property
    def layers(self) -> list[Linear]:
        return [self.up, *filter(None, [self.value]), self.down]


def read_mlp(value: Value, anchor: Op) -> Mlp | None:
    """Reads `value` as a narrow MLP of which `anchor` is the projection down."""
    root = Term.of(value)
    for tail in read_tails(root, anchor):
        for channel in reversed(root.indices):
            tokens = [index for index in root.indices if index not in indices([channel])]
            down = linear(tail.update, tokens) if _is_narrow(root, (channel,)) else None
            if down and down.op is anchor and set(down.features) == set(indices([channel])):
                return _read_from(tail, channel, down, tokens)
    return None


def _is_narrow(term: Term, channels: Axis) -> bool:
    return 1 < term.sizes.hint(extent(channels)) <= WIDEST


def _read_from(tail: Tail, channel: Index, down: Linear, tokens: list[Index]) -> Mlp | None:
    """The MLP that ends in this layer."""

    def projection(term: Term) -> Linear | None:
        layer = linear(term, tokens)
        fits = layer and set(layer.features) == set(indices(down.summed)) and _is_narrow(term, layer.summed)
        return layer if fits else None

    if not (down.summed and (hidden := read_hidden(down.input)) and (up := projection(hidden.input))):
        return None
    if not set(indices(tokens)) <= set(up.input.indices):  # the tail broadcasts the update
        return None
    value, also_read = None, []
    if hidden.value:
        value = projection(hidden.value)
        value = value and value.summing_like(up)
        if not (value and (z := _shared_input(up, value))):
            return None
        also_read = [z]
    norm = read_norm(up.input, up.summed)
    if tail.residual and tail.residual.core().value is up.input.core().value:  # it follows the block before
        norm = None
    return Mlp(tail, channel, down, hidden, up, value, norm, also_read)


def _shared_input(first: Linear, second: Linear) -> Term | None:
    """The second layer's input where it meets the first's, if both read the same elements through the same casts."""
    ours, theirs = (list(layer.input.history()) for layer in (first, second))
    for count, term in enumerate(theirs):
        if (at := next((at for at, own in enumerate(ours) if own.value is term.value), None)) is not None:
            casts = [{own.value.dtype for own in path} for path in (ours[: at + 1], theirs[: count + 1])]
            return term if casts[0] == casts[1] and same_axes(ours[at].axes, term.axes) else None
    return None
