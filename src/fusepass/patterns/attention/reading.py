"""Puts the two products, the weights and the scores together, and names the axes."""

from __future__ import annotations

from dataclasses import dataclass

from fusepass.graph.match.indices import Axis, Index, extent, indices
from fusepass.graph.match.queries import CONTRACTIONS, Contraction, contraction
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value, call_name
from fusepass.patterns.attention.scores import Scores, read_scores
from fusepass.patterns.attention.weights import Weights, read_weights

_AFTER_SOFTMAX = MOVES | {"native_dropout", "mul", "div", "where", "masked_fill", "detach", "copy", ""}
_BEFORE_SOFTMAX = _AFTER_SOFTMAX | {"add", "sub", "rsub", "neg", "tanh", "cat", "_log_softmax", "constant_pad_nd"}
_BEFORE_SOFTMAX |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "relu", "leaky_relu", "abs"}
_FURTHEST = 24  # ops from one landmark to the next


@dataclass(frozen=True)
class Attention:
    root: Term
    product: Contraction  # of the weights and V
    weights: Weights
    scores: Scores
    value: Term
    queries: Axis
    channels: Axis  # V's

    @property
    def keys(self) -> Axis:
        return self.product.summed

    @property
    def outer(self) -> list[Index]:
        inner = indices((*self.queries, *self.keys))
        return [index for index in self.weights.scores.indices if index not in inner]

    @property
    def axes(self) -> list[Axis]:
        """Of the scores, with one outer index on each. The model's axes of size 1 stay, so that no view is needed."""
        outer, axes = set(self.outer), list(self.weights.scores.axes)
        if not self.queries and () in axes:
            del axes[len(axes) - 1 - axes[::-1].index(())]
        split = [[(index,) for index in indices(axis) if index in outer] if axis else [()] for axis in axes]
        return [*(axis for parts in split for axis in parts), self.queries, self.keys]


def find_softmax(anchor: Op) -> tuple[Op, int] | None:
    """If a product, a softmax and `anchor` follow each other: the softmax or its exp, and which factor it gives."""
    for side, factor in enumerate(anchor.inputs[-2:]):
        for op in _nearest(factor, {"_softmax", "exp"}, _AFTER_SOFTMAX):
            by_hand = any(user.name == "div" for user in op.outputs[0].users) or op.inputs[0].op.name == "_log_softmax"
            if (_landmark(op) == "_softmax" or by_hand) and _nearest(op.inputs[0], CONTRACTIONS, _BEFORE_SOFTMAX):
                return op, side
    return None


def _landmark(op: Op) -> str:
    """An op with `out=` has no name. Its chain cannot be fused, but must be found so that it can be concealed."""
    if op.name or op.rereads or "out" not in op.node.kwargs:
        return op.name
    name = call_name(op.node)
    return "_softmax" if name == "softmax" else name


def _nearest(value: Value, names: set[str] | frozenset[str], through: frozenset[str]) -> list[Op]:
    reached, frontier = [], [value.op]
    for _ in range(_FURTHEST):
        reached += [op for op in frontier if _landmark(op) in names]
        passed = (op for op in frontier if op.name in through and _landmark(op) not in names and not op.opaque)
        frontier = list(dict.fromkeys(value.op for op in passed for value in op.inputs))
    return reached


def read_attention(root: Value, side: int) -> Attention:
    term = Term.of(root)
    product = found(
        contraction(term), "the second product is scaled, or used only through a view that cannot be followed"
    )
    require(product.addend is None, "the second product has an addend")
    probabilities, value = (product.right, product.left) if side else (product.left, product.right)
    rows, channels = (probabilities.axes[-1], value.axes[-2]) if side else (probabilities.axes[-2], value.axes[-1])
    require(product.summed, "there is only one key")
    weights = read_weights(probabilities, product.summed)
    shared = set(probabilities.indices) - set(weights.scores.indices)
    require(not shared, "the same weights multiply several values")
    scores = read_scores(weights.scores, product.summed, indices(rows))
    candidates = [tuple(index for index in indices(axis) if index in scores.queries) for axis in weights.scores.axes]
    queries = max(reversed(candidates), key=lambda axis: term.sizes.hint(extent(axis)))
    return Attention(term, product, weights, scores, value, queries, indices(channels))
