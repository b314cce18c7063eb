"""Which declined chains must be kept from inductor's own attention rewrite.

That rewrite takes any softmax axis, any permutation, any `alpha` and any fill value for the usual one, and then gives
a wrong result. It may have a chain only if that is attention in the usual spelling.
"""

from __future__ import annotations

import itertools

from fusepass.graph.ir import Op
from fusepass.graph.refusal import Refusal
from fusepass.graph.terms import Term
from fusepass.patterns.attention.reading import Attention, find_softmax, read_attention

_HEADS_FIRST = (0, 2, 1, 3)


def to_conceal(anchor: Op) -> Op | None:
    found = find_softmax(anchor)
    if found is None or found[0].node is anchor.node:
        return None
    softmax, side = found
    try:
        if side == 0 and _is_usual(read_attention(anchor.outputs[0], side)):
            return None
    except Refusal:
        pass
    return anchor if softmax in softmax.outputs[0].storage.writes else softmax


def _is_usual(attention: Attention) -> bool:
    scores = attention.scores
    biases = all(
        e.kind == "add" and e.number == 1 and e.term and e.term.value.dtype.is_floating_point for e in scores.edits
    )
    between = []
    term = scores.query.via
    while term and term.op is not attention.product.op:
        between.append(term)
        term = term.via
    first, *rest = _permutations(list(scores.key.history())) or [()]
    rest += _permutations([*scores.query.history(), *attention.value.history()])
    transposed = len(first) > 1 and first == (*range(len(first) - 2), len(first) - 1, len(first) - 2)
    in_order = scores.query is scores.product.left and not _permutations(between) and set(rest) <= {_HEADS_FIRST}
    return biases and scores.scale > 0 and transposed and in_order


def _permutations(terms: list[Term]) -> list[tuple[int, ...]]:
    orders = []
    for op in (term.op for term in terms if term.op.name in ("permute", "transpose", "t")):
        order = list(range(len(op.outputs[0].shape)))
        if op.name == "permute":
            order = [order[dim] for dim in op.args["dims"]]
        elif order:
            first, second = op.args.get("dim0", 0), op.args.get("dim1", -1)
            order[first], order[second] = order[second], order[first]
        if any(a > b for a, b in itertools.pairwise(order)):
            orders.append(tuple(order))
    return orders
