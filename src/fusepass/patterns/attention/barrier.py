"""Which declined chains must be kept from inductor's own attention rewrite.

That rewrite takes any softmax axis, any permutation and any `alpha` for the usual one, and then gives a wrong result.
With a mask or permuted heads it can also drop the scale, NaN rows or eager's strides. So it may have a chain only if
that is plain softmax(scale · Q Kᵀ) V.
"""

import itertools

from fusepass.graph.match.queries import CONTRACTIONS
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal
from fusepass.graph.trace.ir import Op
from fusepass.patterns.attention.match.written_out import Chain, find_softmax, read_chain


def find_pattern_barrier(anchor: Op) -> Op | None:
    """The op of a declined chain that gets a pattern barrier, unless inductor's rewrite would get it right."""
    found = find_softmax(anchor) if anchor.name in CONTRACTIONS else None
    if found is None or found[0].node is anchor.node:
        return None
    softmax, side = found
    try:
        if side == 0 and _is_usual(read_chain(Term.of(anchor.outputs[0]), side)):
            return None
    except Refusal:
        pass
    return anchor if softmax in softmax.outputs[0].storage.writes else softmax


def _is_usual(chain: Chain) -> bool:
    scores = chain.scores
    steps = [*scores.query.history(), *chain.value.history()]
    term = scores.query.via
    while term and term.op is not chain.product.op:
        steps.append(term)
        term = term.via
    of_key = _permutations(list(scores.key.history()))
    transposed = len(of_key) == 1 and of_key[0] in ((1, 0), (0, 2, 1), (0, 1, 3, 2))
    in_order = scores.query is scores.product.left and transposed and not _permutations(steps)
    scaled = any(term.core().op.name in ("mul", "div") for term in (scores.query, scores.key))  # it may hide a permute
    return in_order and not scaled and not scores.steps and scores.scale > 0


def _permutations(terms: list[Term]) -> list[tuple[int, ...]]:
    """The orders of axes of those among the terms that permute any."""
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
