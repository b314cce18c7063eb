"""An RMSNorm or a LayerNorm over the channels, called or written out, with its weight and bias."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fusepass._torch.precision import FLOATS
from fusepass.graph.match.equivalence import same, same_elements
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.queries import layer_norm
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op, Value


@dataclass(frozen=True)
class Norm:
    """norm(input) · weight + bias. A fusion that computes it lists `also_read` as `deduced`."""

    kind: str  # "layer" or "rms"
    input: Term
    eps: float
    ops: Sequence[Op]  # those that pass over x and write as much
    weight: Term | None = None
    bias: Term | None = None
    also_read: Sequence[Term] = ()

    def operands(self, channels: Axis) -> dict[str, Operand | None]:
        """Its weight and bias, under the ops' names."""
        vectors = {"norm_weight": self.weight, "norm_bias": self.bias}
        return {name: Operand(vector, (channels,)) if vector else None for name, vector in vectors.items()}

    def is_like(self, other: Norm) -> bool:
        pairs = (self.weight, other.weight), (self.bias, other.bias)
        vectors = all(same_elements(a, b) if a and b else a is b for a, b in pairs)
        return (self.kind, self.eps) == (other.kind, other.eps) and vectors


def narrowest(term: Term) -> Term:
    """The term before the casts that only widen it."""
    while term.op.name == "_to_copy" and term.value.dtype == torch.float32:
        before = term.before_move()
        if before is None or before.value.dtype not in FLOATS:
            break
        term = before
    return term


def read_norm(term: Term, channels: Axis) -> Norm | None:
    """Reads a term as norm(x) · weight + bias."""
    return _affine(term, channels, ("add", "mul"))


def _uncast(term: Term) -> Term:
    """The term before views, and before casts between the dtypes that the kernels take."""
    for earlier in term.history():
        if earlier.value.dtype not in FLOATS:
            break
        term = earlier
    return term


def _pairs(term: Term, name: str) -> list[tuple[Term, Term]]:
    """The two tensors of that op, in each order that gives the same result."""
    bound = term.op.bind("self", "other") if term.op.name == name else None
    if bound is None or not isinstance(bound[1], Value):
        return []
    left, right = map(term.operand, bound)
    return [(left, right)] if name == "div" else [(left, right), (right, left)]


def _affine(term: Term, channels: Axis, outer: Sequence[str]) -> Norm | None:
    """A norm behind some of the `outer` ops with a vector: a product for the weight, and a sum for the bias."""
    term = _uncast(term)
    if norm := _layer_norm(term, channels) or _rms_norm(term, channels):
        return norm
    name = term.op.name
    for rest, vector in _pairs(term, name) if name in outer else []:
        is_vector = set(vector.indices) == set(indices(channels)) and vector.value.dtype in FLOATS
        norm = _affine(rest, channels, outer[outer.index(name) + 1 :]) if is_vector else None
        if norm and not norm.bias and name == "add":
            return replace(norm, bias=vector, ops=[*norm.ops, term.op])
        if norm and not norm.bias and not norm.weight:
            return replace(norm, weight=vector, ops=[*norm.ops, term.op])
    return None


def _layer_norm(term: Term, channels: Axis) -> Norm | None:
    norm = layer_norm(term) if term.op.name == "native_layer_norm" else None
    if norm is None or indices(norm.normalized) != indices(channels):
        return None
    return Norm("layer", narrowest(norm.input), norm.eps, [norm.op], norm.weight, norm.bias)


def _rms_norm(term: Term, channels: Axis) -> Norm | None:
    """x · rsqrt(mean(x²) + eps), or x / sqrt(…)"""
    for x, factor in _pairs(term, "mul") + _pairs(term, "div"):
        root = _uncast(factor)
        if root.op.name != ("rsqrt" if term.op.name == "mul" else "sqrt"):
            continue
        total = _uncast(root.operand(root.op.inputs[0]))
        bound = total.op.bind("self", "other") if total.op.name == "add" else None
        if bound is None or isinstance(bound[1], Value):
            continue
        squared = _squared(_uncast(total.operand(bound[0])), channels)
        if squared and all(same_elements(x, other) for other in squared):
            return Norm("rms", narrowest(x), float(term.sizes.fixed(bound[1])), [term.op], also_read=squared)
    return None


def _squared(mean: Term, channels: Axis) -> list[Term]:
    """What a mean of squares over the channels reads."""
    bound = mean.op.bind("self", "dim", "keepdim") if mean.op.name == "mean" else None
    if bound is None or list(bound[1] or ()) not in ([-1], [len(bound[0].shape) - 1]):
        return []
    if not mean.sizes.equal(bound[0].shape[-1], extent(channels)):
        return []
    square = _uncast(mean.labelled(bound[0], [*mean.axes[: len(bound[0].shape) - 1], channels]))
    if square.op.name == "pow" and same(square.op.args["exponent"], 2):
        return [square.operand(square.op.args["self"])]
    return list(next(iter(_pairs(square, "mul")), ()))
