"""Reads the formula's parts from the graph, from the root back to x."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusepass.graph.match.equivalence import same_axes
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, Index, extent, indices
from fusepass.graph.match.norm import Norm, read_norm
from fusepass.graph.match.queries import Linear, linear
from fusepass.graph.match.tail import Tail, read_tails
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import require
from fusepass.graph.trace.ir import Op, Value
from fusepass.kernels.mlp.spec import WIDEST
from fusepass.patterns.mlp.activation import Hidden, read_hidden

_PLAIN = {"relu": "ReLU", "gelu": "GELU", "gelu_tanh": "tanh GELU", "silu": "SiLU", "sigmoid": "sigmoid"}
_GATED = {"relu": "ReGLU", "gelu": "GEGLU", "gelu_tanh": "tanh GEGLU", "silu": "SwiGLU", "sigmoid": "GLU"}


@dataclass(frozen=True)
class HiddenLayer:
    """activation(up(z)) · value(z)."""

    hidden: Hidden
    up: Linear
    value: Linear | None
    also_read: Sequence[Term]  # z, as the second projection reads it

    @property
    def projections(self) -> list[Linear]:
        return [self.up, *filter(None, [self.value])]

    @property
    def name(self) -> str:
        """For the report."""
        return (_GATED if self.value else _PLAIN)[self.hidden.activation]

    def require_fusible(self, dtype: torch.dtype) -> None:
        """Requires an activation that the kernels have, and projections in the dtype of the one down."""
        require(not self.hidden.obstacle, self.hidden.obstacle)
        alike = all(layer.dtype == dtype for layer in self.projections)
        require(alike, "mixed dtypes: the linear layers differ in precision")

    def operands(self, features: Axis) -> dict[str, Operand | None]:
        """The projections' parameters, under the ops' names."""
        of_value = self.value.operands("value", features, self.up.summed) if self.value else {}
        return self.up.operands("up", features, self.up.summed) | of_value


@dataclass(frozen=True)
class Mlp:
    """tail(down(layer(z))), where z may be a `norm`."""

    tail: Tail
    channel: Index  # of the result
    down: Linear
    layer: HiddenLayer
    norm: Norm | None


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
    layer = read_hidden_layer(down.input, down.summed, tokens)
    if not (layer and _is_narrow(down.input, layer.up.summed)):
        return None
    source = layer.up.input
    norm = read_norm(source, layer.up.summed)
    if tail.residual and tail.residual.core().value is source.core().value:  # it follows the block before
        norm = None
    return Mlp(tail, channel, down, layer, norm)


def read_hidden_layer(term: Term, features: Axis, tokens: Sequence[Index]) -> HiddenLayer | None:
    """Reads the term as an MLP's hidden tensor, whose channels are the `features`."""

    def projection(result: Term) -> Linear | None:
        layer = linear(result, tokens)
        return layer if layer and set(layer.features) == set(indices(features)) else None

    if not (features and (hidden := read_hidden(term)) and (up := projection(hidden.input))):
        return None
    if not set(indices(tokens)) <= set(up.input.indices):  # the tail broadcasts the update
        return None
    if not hidden.value:
        return HiddenLayer(hidden, up, None, [])
    value = projection(hidden.value)
    value = value and value.summing_like(up)
    return HiddenLayer(hidden, up, value, [z]) if value and (z := _shared_input(up, value)) else None


def _shared_input(first: Linear, second: Linear) -> Term | None:
    """The second layer's input where it meets the first's, if both read the same elements through the same casts."""
    ours, theirs = (list(layer.input.history()) for layer in (first, second))
    for count, term in enumerate(theirs):
        if (at := next((at for at, own in enumerate(ours) if own.value is term.value), None)) is not None:
            casts = [{own.value.dtype for own in path} for path in (ours[: at + 1], theirs[: count + 1])]
            return term if casts[0] == casts[1] and same_axes(ours[at].axes, term.axes) else None
    return None
