"""From the scores back to Q Kᵀ: scales, biases, masks and soft caps, in the order in which the model applies them.

A number that multiplies the scores is handed down to everything before it, as far as a tanh.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusepass._torch import dynamo, symbolic
from fusepass.graph.match.fusion import example
from fusepass.graph.match.indices import Axis, Index, indices
from fusepass.graph.match.masks import constant
from fusepass.graph.match.queries import CONTRACTIONS, Contraction, scaled_contraction
from fusepass.graph.match.terms import Term
from fusepass.graph.refusal import Refusal, found, require
from fusepass.graph.trace.ir import Value
from fusepass.kernels.attention.spec import Step
from fusepass.patterns.attention.match import Computed

_MOST_STEPS = 12


@dataclass(frozen=True)
class Scores:
    """steps(scale · query keyᵀ)."""

    product: Contraction
    query: Term
    key: Term
    queries: frozenset[Index]  # the indices that could serve as the query's
    scale: float
    steps: tuple[Step, ...] = ()
    deduced: tuple[Term, ...] = ()  # read by the model, and not by us

    def then(self, *steps: Step, deduced: Any = None) -> Scores:
        known = (deduced,) if isinstance(deduced, Term) else ()
        return replace(self, steps=self.steps + steps, deduced=self.deduced + known)


class _Reading(NamedTuple):
    """One way to see an op's result: as steps(factor · source)."""

    source: Any
    factor: float
    steps: Sequence[Step] = ()
    folded: Any = None  # a constant tensor that has become a number


def read_scores(term: Term, keys: Axis, rows: Collection[Index]) -> Scores:
    """Reads `term` as scores. `rows` are the indices of the weights that V does not have."""
    return _Reader(set(indices(keys)), set(rows)).read(term, 1.0, 0)


@dataclass(frozen=True)
class _Reader:
    keys: set[Index]
    rows: set[Index]

    def read(self, term: Term, factor: float, depth: int) -> Scores:
        require(depth <= _MOST_STEPS, f"the scores take more than {_MOST_STEPS} steps")
        require(factor and math.isfinite(factor), f"the scores are multiplied by {factor}")
        term = term.core()
        op = term.op
        require(op.name or op.opaque or not op.inputs, "the scores are written to through a view")
        if op.name in CONTRACTIONS:
            return self._product(term, factor)
        if op.name in ("tanh", "neg"):
            source = term.operand(op.inputs[0])
            if op.name == "neg":
                return self.read(source, -factor, depth + 1)
            return self.read(source, 1.0, depth + 1).then(Step("cap", factor))
        refusal = None
        for source, inner, steps, folded in self._readings(term, factor):
            try:
                if isinstance(source, Term) and self.keys <= set(source.indices):
                    return self.read(source, inner, depth + 1).then(*steps, deduced=folded)
            except Refusal as error:
                refusal = refusal or error
        raise refusal or Refusal(
            f"`{op.name or op.node.name}` at {op.source} is not a step that the kernels can apply to the scores"
        )

    def _readings(self, term: Term, factor: float) -> Iterator[_Reading]:
        op, sizes = term.op, term.sizes
        args = {
            name: term.operand(arg) if isinstance(arg, Value) and op.name in _BINARY else arg
            for name, arg in op.args.items()
        }
        if op.name in ("add", "sub"):
            alpha = sizes.fixed(args["alpha"]) * (1 if op.name == "add" else -1)
            pairs = (args["self"], factor), (args["other"], factor * alpha)
            for (source, inner), (bias, number) in (pairs, pairs[::-1]):
                if isinstance(bias, Term):
                    yield _Reading(source, inner, [Step("add", number, bias)])
                elif sizes.fixed(bias) == 0:
                    yield _Reading(source, inner)
        elif op.name in ("mul", "div") and op.bind("self", "other"):
            pair = args["self"], args["other"]
            for source, by in (pair, pair[::-1])[: 1 + (op.name == "mul")]:
                if _varies(by, term):
                    yield _Reading(source, factor, [_symbolic_scale(by, divides=op.name == "div")])
                elif (number := constant(by, sizes)) is None:
                    tensor = by if op.name == "mul" else Computed(lambda q, by: by.float().reciprocal(), (by,))
                    yield _Reading(source, factor, [Step("times", tensor=tensor)])
                elif number:
                    yield _Reading(source, factor * number if op.name == "mul" else factor / number, folded=by)
        else:
            for source, filling, mask, inverted in selections(term):
                if (number := constant(filling, sizes)) is None:
                    yield _Reading(source, factor, _filled_from(filling, factor, mask, inverted))
                else:
                    yield _Reading(source, factor, [Step("fill", factor * number, mask, inverted)], filling)

    def _product(self, term: Term, factor: float) -> Scores:
        reason = "the first product does not pair each query with each key"
        product, alpha, beta = found(scaled_contraction(term), reason)
        *_, left, right = (set(indices(axis)) for axis in term.axes)
        require(self.keys <= left or self.keys <= right, reason)
        query, key, free = (
            (product.left, product.right, left) if self.keys <= right else (product.right, product.left, right)
        )
        if not free & self.rows and (left | right) & self.rows:  # the factor with the keys has the queries too
            reason = "the scores are a projection of pair features, as in pair-weighted averaging, and not Q Kᵀ"
        require(free & self.rows or not self.rows, reason)
        scores = Scores(product, query, key, frozenset(free & self.rows), factor * alpha)
        if product.addend is None or beta == 0:  # baddbmm then reads nothing, not even NaN
            return scores.then(deduced=product.addend)
        return scores.then(Step("add", factor * beta, product.addend))


_BINARY = frozenset({"add", "sub", "mul", "div"})


def selections(term: Term) -> list[tuple[Any, Any, Term, bool]]:
    """The readings of a `where` or `masked_fill`: what it keeps, its filling, its mask, and whether false keeps."""
    if term.op.name not in ("where", "masked_fill"):
        return []
    args: Any = {name: term.operand(arg) if isinstance(arg, Value) else arg for name, arg in term.op.args.items()}
    if term.op.name == "masked_fill":
        return [(args["self"], args["value"], args["mask"], True)]
    first, second, mask = args["self"], args["other"], args["condition"]
    return [(first, second, mask, False), (second, first, mask, True)]


def _symbolic_scale(number: Any, divides: bool = False) -> Step:
    """The step that multiplies the scores by a symbolic number, or divides them. It takes that as a tensor."""

    def as_tensor(q: Any, number: Any) -> Any:
        one = q.new_ones([1] * example(q).ndim, dtype=torch.float32)
        return one / number if divides else one * number

    return Step("times", tensor=Computed(as_tensor, (number,)))


def _filled_from(filling: Any, factor: float, mask: Term, inverted: bool) -> list[Step]:
    """Masked scores are replaced by a tensor's elements: zeroed, and then given a bias that is zero elsewhere."""

    def bias(q: Any, mask: Any, filling: Any) -> Any:
        return torch.where(mask, filling, 0.0) if inverted else torch.where(mask, 0.0, filling)

    as_it_is = Computed(lambda q, mask: mask, (mask,))  # the bias needs it, so a proof would save nothing
    return [Step("fill", 0.0, as_it_is, inverted), Step("add", factor, Computed(bias, (mask, filling)))]


def _varies(number: Any, term: Term) -> bool:
    """Whether a scale should stay symbolic, although a fixed one is faster. One from the head size never does."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return False
    if not dynamo.is_recompiling():
        return symbolic.comes_from_an_argument(number)
    lengths = {s for index in term.indices for s in getattr(symbolic.expression(index.size), "free_symbols", ())}
    return any(symbol in lengths or not symbol.is_integer for symbol in symbolic.expression(number).free_symbols)


def without_own_scales(scores: Scores) -> Scores:
    """Moves numbers that multiply Q or K into the scale, which saves a pass over them."""
    (query, of_query, known), (key, of_key, more) = map(before_scale, (scores.query, scores.key))
    scale, deduced = scores.scale * of_query * of_key, (*scores.deduced, *known, *more)
    return replace(scores, query=query, key=key, scale=scale, deduced=deduced)


def before_scale(term: Term, recomputed: bool = False) -> tuple[Term, float, list[Term]]:
    """The term before constants multiplied it, their product, and those of them that are tensors.

    A product in place, or in another dtype, is undone only if the term is `recomputed` by the match, and not read.
    """
    factor, deduced = 1.0, []
    while peeled := _peeled(term, recomputed):
        term, factor = peeled.source, factor * peeled.factor
        deduced += [peeled.folded] * isinstance(peeled.folded, Term)
    return term, factor, deduced


def _peeled(term: Term, recomputed: bool) -> _Reading | None:
    """The term before a moderate constant multiplied it."""
    *moves, core = term.history()
    op = core.op
    bound = op.bind("self", "other") if op.name in ("mul", "div") else None
    if bound is None or (op in core.value.storage.writes and not recomputed):
        return None
    pair = [core.operand(arg) if isinstance(arg, Value) else arg for arg in bound]
    for source, by in (pair, pair[::-1])[: 1 + (op.name == "mul")]:
        number = None if _varies(by, core) else constant(by, term.sizes)
        moderate = isinstance(source, Term) and number and 2**-20 < abs(number) < 2**20 and source.axes == core.axes
        if number and moderate and (recomputed or all(t.value.dtype == source.value.dtype for t in (*moves, core))):
            return _Reading(source, number if op.name == "mul" else 1 / number, folded=by)
    return None
