"""Before the attention: those of Q, K, V and the pair biases that are narrow linear layers of a norm.

One pass reads x for all the layers of one norm. Each of them labels x's tokens in its own way, since Q reads x at the
query and K at the key, so a result takes its labels from its own layer.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusepass.graph.match.indices import Axis, extent, indices, is_whole
from fusepass.graph.match.norm import Norm, read_norm
from fusepass.graph.match.queries import CONTRACTIONS, Linear, linear
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import Op
from fusepass.kernels.mlp.spec import WIDEST
from fusepass.patterns.attention.match import Attention
from fusepass.patterns.attention.match.scores import before_scale
from fusepass.patterns.attention.match.written_out import nearest

_AFTER_A_LAYER = MOVES | {"add", "mul", "div"}


@dataclass(frozen=True)
class Projection:
    """term = factor · layer(norm(x))."""

    name: str
    term: Term  # the attention's operand
    layer: Linear
    norm: Norm
    features: Axis  # in the order in which the attention wants them
    runs: Sequence[Axis]  # its token axes in the attention, which should not take a copy to make
    factor: float
    deduced: Sequence[Term]  # constant tensors that are in the factor

    @property
    def tokens(self) -> list[Axis]:
        return _leading_axes(self.norm, self.layer)


@dataclass(frozen=True)
class Front:
    """The projections of one norm."""

    projections: Sequence[Projection]

    @property
    def first(self) -> Projection:
        return self.projections[0]

    def token_axes(self, norm: Norm, layer: Linear) -> list[Axis]:
        """The axes of x, as a layer of the norm labels them. The sequence comes last, so its tokens are adjacent."""
        sequence, tokens, own = set(indices(self.first.runs[-1])), self.first.tokens, _leading_axes(norm, layer)
        order = sorted(range(len(tokens)), key=lambda axis: not sequence.isdisjoint(indices(tokens[axis])))
        return [own[axis] for axis in order]


def _leading_axes(norm: Norm, layer: Linear) -> list[Axis]:
    """The axes of x but for its channels, and those of size 1."""
    return [axis for axis in norm.input.axes if not set(indices(axis)) <= set(indices(layer.summed))]


def read_fronts(attention: Attention, beside: Sequence[Linear] = ()) -> list[Front]:
    """The projections that save a pass over memory, by their norms. The layers `beside` them are fused as well."""
    found = list(_projections(attention))
    inside = {step.op for layer in (*(one.layer for one in found), *beside) for step in _onwards(layer.input)}
    needed = {one.layer.op for one in found if _is_used_elsewhere(_onwards(one.layer.input.via, one.term), inside)}
    groups: dict[Op, list[Projection]] = defaultdict(list)
    for one in found:
        if one.layer.op not in needed:
            groups[one.norm.ops[-1]].append(one)
    fronts = map(Front, groups.values())
    return [front for front in fronts if _needs_no_copy(front) and _saves_a_pass(front, beside)]


def with_their_scales(attention: Attention, fronts: Sequence[Front]) -> Attention:
    """The attention, once Q and K are the layers' own results."""
    for one in (one for front in fronts for one in front.projections):
        attention = replace(attention, scale=attention.scale * one.factor, deduced=[*attention.deduced, *one.deduced])
    return attention


def is_narrow(axis: Axis, term: Term) -> bool:
    """Whether the kernels take so many channels. If so, their number is fixed."""
    return 1 < term.sizes.hint(extent(axis)) <= WIDEST and bool(term.sizes.fixed(extent(axis)))


def _projections(attention: Attention) -> Iterator[Projection]:
    queries, keys = attention.queries, attention.keys
    biases = (step.tensor for step in attention.steps if step.kind in ("add", "hold"))
    operands = [
        ("Q", attention.query, [queries], attention.dim),
        ("K", attention.key, [keys], attention.dim),
        ("V", attention.value, [keys], attention.channels),
        *(("bias", bias, [queries, keys], ()) for bias in biases if isinstance(bias, Term)),
    ]
    for name, term, runs, channels in operands if queries else ():
        one = _follows_a_narrow_product(term) and _projection(name, term, runs, channels)
        if one and one.layer.dtype == attention.working:
            yield one


def _follows_a_narrow_product(term: Term) -> bool:
    """A first test that needs no labels, so that a language model's sites cost no time."""
    products = nearest(term.value, CONTRACTIONS, _AFTER_A_LAYER)
    return any(term.sizes.hint(op.inputs[-1].shape[-2]) <= WIDEST for op in products)


def _projection(name: str, term: Term, runs: list[Axis], channels: Axis) -> Projection | None:
    """Reads an operand as a layer of a norm. A number may scale Q or K, and their input if the layer has no bias."""
    scales = name in ("Q", "K")
    result, factor, deduced = before_scale(term, recomputed=True) if scales else (term, 1.0, [])
    sequences = indices(digit for axis in runs for digit in axis)
    if not (layer := linear(result, sequences)) or not is_narrow(layer.summed, term):
        return None
    commutes = scales and not layer.bias and layer.dtype != torch.float16  # whose range the scale may be there for
    normed, inner, more = before_scale(layer.input, recomputed=True) if commutes else (layer.input, 1.0, [])
    if not (norm := read_norm(normed, layer.summed)) or not all(map(is_whole, norm.input.axes)):
        return None
    features = (*(index for index in layer.features if index not in indices(channels)), *indices(channels))
    one = Projection(name, term, layer, norm, features, runs, factor * inner, [*deduced, *more])
    tokens = set(indices(digit for axis in one.tokens for digit in axis))
    fits = tokens >= set(sequences) and tokens.isdisjoint(indices(layer.summed))
    is_whole_result = set(features) == set(layer.features) and tokens | set(features) == set(term.core().indices)
    return one if fits and is_whole_result else None


def _onwards(term: Term | None, last: Term | None = None) -> Iterator[Term]:
    """The term, and those on the way from it to `last`, or to the root."""
    while term:
        yield term
        term = None if term is last else term.via


def _is_used_elsewhere(terms: Iterable[Term], inside: Collection[Op]) -> bool:
    """Whether an op that is not `inside` reads a result of these terms' ops."""
    return any(user.live and user not in inside for term in terms for value in term.op.outputs for user in value.users)


def _needs_no_copy(front: Front) -> bool:
    """Whether the queries and the keys are one axis of each result. Those of a window of an image are not."""

    def is_a_run(axis: Axis, tokens: list[Axis]) -> bool:
        order, run = indices(digit for axis in tokens for digit in axis), indices(axis)
        return order[order.index(run[0]) :][: len(run)] == run

    return all(is_a_run(axis, front.token_axes(one.norm, one.layer)) for one in front.projections for axis in one.runs)


def _saves_a_pass(front: Front, beside: Sequence[Linear]) -> bool:
    """Whether it replaces several products, or nothing else needs the norm's result."""
    layers = [one.layer for one in front.projections]
    if len({layer.op for layer in layers}) > 1:
        return True
    paths = [_onwards(front.first.norm.input, front.first.layer.input)]
    paths += (_onwards(layer.input.core(), layer.input) for layer in (*layers, *beside))
    inside = {term.op for path in paths for term in path} | {layer.op for layer in (*layers, *beside)}
    normed = next(term for term in _onwards(front.first.norm.input) if term.op is front.first.norm.ops[-1])
    return not _is_used_elsewhere(_onwards(normed, front.first.layer.input), inside)
