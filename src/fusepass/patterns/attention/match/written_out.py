"""Attention that is written out as two products with a softmax between them. A match starts at the second."""

from typing import NamedTuple

import torch

from fusepass._torch.precision import torch_precision
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.queries import CONTRACTIONS, Contraction, contraction
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.refusal import found, require
from fusepass.graph.trace.ir import Op, Value, call_name
from fusepass.patterns.attention.match import Attention, outer_axes
from fusepass.patterns.attention.match.masks import with_proved_masks
from fusepass.patterns.attention.match.scores import Scores, read_scores, without_own_scales
from fusepass.patterns.attention.match.softmax import Weights, read_weights

_AFTER_SOFTMAX = MOVES | {"native_dropout", "mul", "div", "where", "masked_fill", "detach", "copy", ""}
_AFTER_SOFTMAX |= {"constant_pad_nd"}  # as where sliding chunks are skewed
_BEFORE_SOFTMAX = _AFTER_SOFTMAX | {"add", "sub", "rsub", "neg", "tanh", "cat", "_log_softmax"}
_BEFORE_SOFTMAX |= {"clamp", "clamp_min", "clamp_max", "maximum", "minimum", "relu", "leaky_relu", "abs"}
_FURTHEST = 24  # ops from one landmark to the next


class Chain(NamedTuple):
    """The parts, as the model wrote them."""

    root: Term
    product: Contraction  # of the weights and V
    weights: Weights
    scores: Scores
    value: Term
    queries: Axis
    channels: Axis  # V's


def find_softmax(anchor: Op) -> tuple[Op, int] | None:
    """If a product, a softmax and `anchor` follow each other: the softmax or its exp, and which factor it gives."""
    for side, factor in enumerate(anchor.inputs[-2:]):
        for op in nearest(factor, {"_softmax", "exp"}, _AFTER_SOFTMAX):
            by_hand = any(user.name == "div" for user in op.outputs[0].users) or op.inputs[0].op.name == "_log_softmax"
            if (_landmark(op) == "_softmax" or by_hand) and nearest(op.inputs[0], CONTRACTIONS, _BEFORE_SOFTMAX):
                return op, side
    return None


def _landmark(op: Op) -> str:
    """The op's name, also if it has `out=`. Such a chain cannot be fused, but must be found to get its barrier."""
    if op.name or op.rereads or "out" not in op.node.kwargs:
        return op.name
    name = call_name(op.node)
    return "_softmax" if name == "softmax" else name


def nearest(value: Value, names: set[str] | frozenset[str], through: frozenset[str]) -> list[Op]:
    """The ops of these `names` that lie behind `value`, with only ops of `through` on the way."""
    reached, frontier = [], [value.op]
    for _ in range(_FURTHEST):
        reached += [op for op in frontier if _landmark(op) in names]
        passed = (op for op in frontier if op.name in through and _landmark(op) not in names and not op.opaque)
        frontier = list(dict.fromkeys(value.op for op in passed for value in op.inputs))
    return reached


def read_chain(term: Term, side: int) -> Chain:
    """Reads back from the second product, whose factor number `side` is the weights."""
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
    return Chain(term, product, weights, scores, value, queries, indices(channels))


def read_written_out(side: int, root: Term, proves: bool) -> Attention:
    """Unless it `proves`, Q, K, masks and biases are taken as the model hands them over."""
    chain = read_chain(root, side)
    scores, weights, keys = chain.scores, chain.weights, chain.product.summed
    scores = without_own_scales(scores) if proves else scores
    for term in (scores.query, scores.key, chain.value):
        term.core()  # so that the outer indices are split as finely as any of the three needs
    axes = list(weights.scores.axes)
    if not chain.queries and () in axes:  # the last axis of size 1 is the one query's
        del axes[len(axes) - 1 - axes[::-1].index(())]
    working, computed = _dtypes(chain, scores)
    arithmetic = _arithmetic(chain)
    attention = Attention(
        root=chain.root,
        query=scores.query,
        key=scores.key,
        value=chain.value,
        axes=[*outer_axes(axes, (*chain.queries, *keys)), chain.queries, keys],
        dim=scores.product.summed,
        channels=chain.channels,
        scale=scores.scale,
        steps=scores.steps,
        sinks=weights.sinks,
        dropout=weights.dropout,
        working=working,
        computed=computed,
        rounds=all(term.value.dtype == computed for term in arithmetic),
        replaces=[scores.product.op, weights.softmax, chain.product.op],
        deduced=scores.deduced,
        inductor_calls_sdpa=_inductor_calls_sdpa(chain, arithmetic),
    )
    return with_proved_masks(attention) if proves else attention


def _dtypes(chain: Chain, scores: Scores) -> tuple[torch.dtype, torch.dtype]:
    """The coarser of the two products' dtypes, and the one for the kernels.

    Products of half-precision numbers are exact in fp32, so a model that only widens Q and K needs no fp32 kernel.
    """
    first, second = (product.op.outputs[0].dtype for product in (scores.product, chain.product))
    working = first if second == torch.float32 else second
    widened = all(any(step.value.dtype == second for step in term.history()) for term in (scores.query, scores.key))
    narrow = first == second or (widened and all(step.kind != "cap" for step in scores.steps))
    return working, second if narrow else torch.float32


def _arithmetic(chain: Chain) -> list[Term]:
    """The first product, and each result on the way from it to the softmax."""
    terms, term = [], chain.scores.product.left.via
    while term is not None and term is not chain.weights.scores.via:
        if term.op.name not in MOVES:
            terms.append(term)
        term = term.via
    return terms


def _inductor_calls_sdpa(chain: Chain, arithmetic: list[Term]) -> bool:
    """Whether it is spelled as inductor's own rewrite expects. That also takes float32, but only as TF32."""
    products = chain.scores.product.op, chain.product.op
    by_matmul = all("matmul" in call_name(op.node) for op in products) and len(chain.weights.scores.axes) == 4
    allowed = products[0].outputs[0].dtype != torch.float32 or torch_precision() == "high"
    return by_matmul and allowed and [term.op.name for term in arithmetic[1:]] in (["mul"], ["div"], ["div", "add"])
