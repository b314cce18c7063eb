"""Questions that patterns ask of a term. Each sees through views and casts, and gives None for "it is not that"."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Operand
from fusepass.graph.match.indices import Axis, Index, extent, indices, is_whole
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import Op, Value

_CONTRACTION_ARGUMENTS = {  # any addend, the two factors, and any numbers
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("self", "mat1", "mat2", "alpha", "beta"),
    "baddbmm": ("self", "batch1", "batch2", "alpha", "beta"),
}
CONTRACTIONS = frozenset(_CONTRACTION_ARGUMENTS)
_REORDERINGS = frozenset({"permute", "transpose", "t", "view", "_unsafe_view", "squeeze", "unsqueeze", "clone"})


@dataclass(frozen=True)
class Contraction:
    """addend + Σ over `summed` of left · right, however it was spelled."""

    op: Op
    left: Term
    right: Term
    summed: Axis
    addend: Term | None


@dataclass(frozen=True)
class Linear:
    """`F.linear(input, weight, bias)`, however it was spelled. `summed` labels the input's channels."""

    op: Op
    input: Term
    weight: Term
    bias: Term | None
    summed: Axis

    @property
    def features(self) -> tuple[Index, ...]:
        """The output's channels."""
        summed = indices(self.summed)
        return tuple(index for index in self.weight.core().indices if index not in summed)

    @property
    def dtype(self) -> torch.dtype:
        return self.op.outputs[0].dtype

    def summing_like(self, other: "Linear") -> "Linear | None":
        """This layer with the other's label on its input's channels, if they are as many."""
        if not self.input.sizes.equal(extent(self.summed), extent(other.summed)):
            return None
        source, weight = (
            replace(term, axes=tuple(other.summed if axis is self.summed else axis for axis in term.axes))
            for term in (self.input, self.weight)
        )
        return replace(self, input=source, weight=weight, summed=other.summed)

    def operands(self, name: str, features: Axis, inputs: Axis) -> dict[str, Operand | None]:
        """Its weight as [features, inputs] and its bias, under the ops' names."""
        bias = Operand(self.bias, (features,)) if self.bias else None
        return {f"{name}_weight": Operand(self.weight, (features, inputs)), f"{name}_bias": bias}


@dataclass(frozen=True)
class LayerNorm:
    """`F.layer_norm` of `input` over the `normalized` digits."""

    op: Op
    input: Term
    normalized: Axis
    weight: Term | None
    bias: Term | None
    eps: float

    @property
    def tokens(self) -> tuple[Index, ...]:
        """The input's other indices, in the order of its axes."""
        normalized = indices(self.normalized)
        return tuple(index for index in self.input.indices if index not in normalized)


@dataclass
class Product:
    """A tree of products, flattened: all its factors, times the sigmoids of its gates, under its scalings."""

    factors: list[Term] = field(default_factory=list)
    gates: list[Term] = field(default_factory=list)  # each stands for its sigmoid
    scalings: list[tuple[str, Any]] = field(default_factory=list)  # "times", "over", "where" or "unless", and by what


def contraction(term: Term) -> Contraction | None:
    """Reads the term as a matrix product, perhaps with an addend, that no number scales."""
    scaled = scaled_contraction(term)
    return scaled[0] if scaled and scaled[1:] == (1, 1) else None


def scaled_contraction(term: Term) -> tuple[Contraction, float, float] | None:
    """Reads the term as beta · addend + alpha · Σ left · right. Gives the contraction, alpha and beta."""
    term = term.core()
    op = term.op
    if op.name not in CONTRACTIONS or (bound := op.bind(*_CONTRACTION_ARGUMENTS[op.name])) is None:
        return None
    *addend, left, right = bound[:3]
    *batch, rows, columns = term.axes
    if term.sizes.hint(left.shape[-1]) == 0:
        return None
    summed = term.sizes.new_axis(left.shape[-1])
    operands = term.labelled(left, (*batch, rows, summed)), term.labelled(right, (*batch, summed, columns))
    alpha, beta = (term.sizes.fixed(op.args.get(name, 1)) for name in ("alpha", "beta"))
    return Contraction(op, *operands, summed, term.operand(addend[0]) if addend else None), alpha, beta


def summands(term: Term) -> tuple[Term, Term] | None:
    """Reads the term as a sum of two tensors."""
    term = term.core()
    bound = term.op.bind("self", "other") if term.op.name == "add" else None
    if bound is None or not isinstance(bound[1], Value):
        return None
    return term.operand(bound[0]), term.operand(bound[1])


def silu(term: Term) -> Term | None:
    """Reads the term as silu(x), which may be written out as x · σ(x). Gives x."""
    term = term.core()
    if term.op.name == "silu":
        return term.operand(term.op.args["self"])
    parts = product(term)
    if parts.scalings or not len(parts.factors) == len(parts.gates) == 1:
        return None
    (factor,), (gate,) = parts.factors, parts.gates
    return factor if (factor.value, factor.axes) == (gate.value, gate.axes) else None


def linear(term: Term, tokens: Collection[Index]) -> Linear | None:
    """Reads the term as a layer that treats all `tokens` alike: its weight and bias do not depend on them."""

    def shared(part: Term) -> bool:
        return not set(part.core().indices) & set(indices(tokens))

    bias = None
    if (pair := summands(term)) and shared(pair[0]) != shared(pair[1]):
        bias, term = pair if shared(pair[0]) else pair[::-1]
    product = contraction(term)
    if product is None or shared(product.left) == shared(product.right) or (bias and product.addend):
        return None
    weight, source = (product.left, product.right) if shared(product.left) else (product.right, product.left)
    layer = Linear(product.op, source, weight, bias or product.addend, product.summed)
    features = set(layer.features)
    if features & set(source.core().indices) or (layer.bias and not set(layer.bias.core().indices) <= features):
        return None  # a grouped layer, or an addend that is no bias
    return layer


def layer_norm(term: Term) -> LayerNorm | None:
    """Reads the term as the whole result of a layer norm."""
    term = term.core()
    op = term.op
    if op.name != "native_layer_norm" or term.value is not op.outputs[0]:
        return None
    bound = op.bind("input", "normalized_shape", "weight", "bias", "eps")
    if bound is None or not all(map(is_whole, term.axes)):
        return None
    source, shape, weight, bias, eps = bound
    normalized = tuple(digit for axis in term.axes[len(term.axes) - len(shape) :] for digit in axis)
    weight, bias = (None if vector is None else term.operand(vector) for vector in (weight, bias))
    return LayerNorm(op, term.operand(source), normalized, weight, bias, term.sizes.fixed(eps))


def product(term: Term, along: Collection[Index] | None = None) -> Product:
    """Reads the term as a product. A term that is none is its own one factor.

    Numbers are scalings, and so is whatever does not vary `along` the given indices: a mask. Without `along`, any
    divisor or condition is a scaling too.
    """
    result = Product()
    pending: list[Any] = [term]

    def constant(factor: Any) -> bool:
        if not isinstance(factor, Term):
            return True
        return along is not None and not set(factor.core().indices) & set(indices(along))

    while pending:
        factor = pending.pop()
        if constant(factor):
            result.scalings.append(("times", factor))
            continue
        core = factor.core()
        name = core.op.name
        args = {key: core.operand(arg) if isinstance(arg, Value) else arg for key, arg in _elementwise(core.op)}
        if name == "mul" and args:
            pending += args.values()
        elif name == "sigmoid":
            result.gates.append(args["self"])
        elif name == "glu":
            value, gate = _halves(core)
            pending.append(value)
            result.gates.append(gate)
        elif name == "div" and args and (along is None or constant(args["other"])):
            pending.append(args["self"])
            result.scalings.append(("over", args["other"]))
        elif (selection := _selection(name, args)) and (along is None or constant(selection.condition)):
            pending.append(selection.kept)
            result.scalings.append((selection.how, selection.condition))
        else:
            result.factors.append(factor)
    return result


_ELEMENTWISE = {
    "mul": ("self", "other"),
    "div": ("self", "other"),
    "sigmoid": ("self",),
    "masked_fill": ("self", "mask", "value"),
    "where": ("condition", "self", "other"),
}


def _elementwise(op: Op) -> list[tuple[str, Any]]:
    """The names and arguments of an op that `product` may look into. Any other has none."""
    names = _ELEMENTWISE.get(op.name, ())
    bound = op.bind(*names) if names else None
    return list(zip(names, bound, strict=True)) if bound else []


def _halves(glu: Term) -> tuple[Term, Term]:
    """The value and the gate of a `glu`, as slices of its input."""
    source, dim = glu.op.args["self"], glu.op.args["dim"]
    halves = []
    for start in (0, glu.value.shape[dim]):
        axes = list(glu.axes)
        axes[dim] = glu.sizes.window(axes[dim], source.shape[dim], start)
        halves.append(glu.labelled(source, axes))
    return halves[0], halves[1]


class _Selection(NamedTuple):
    kept: Term
    how: str  # "where" or "unless"
    condition: Term


def _selection(name: str, args: dict[str, Any]) -> _Selection | None:
    """Reads an op as a choice between a term and zero."""
    if name == "masked_fill" and args and is_zero(args["value"]):
        return _Selection(args["self"], "unless", args["mask"])
    if name == "where" and args:
        if is_zero(args["other"]):
            return _Selection(args["self"], "where", args["condition"])
        if is_zero(args["self"]):
            return _Selection(args["other"], "unless", args["condition"])
    return None


def dropout(term: Term) -> tuple[Term, float] | None:
    """Reads the term as a live dropout. Gives its input and its rate."""
    term = term.core()
    op = term.op
    if op.name == "native_dropout" and op.args["train"] is not False and term.value is op.outputs[0]:
        return term.operand(op.args["input"]), term.sizes.fixed(op.args["p"])
    if op.name == "mul" and isinstance(noise := op.args["other"], Value) and noise.op.name == "div":  # on a CPU
        draw, divisor = noise.op.bind("self", "other") or (noise, None)
        if draw.op.name == "bernoulli" and (bound := draw.op.bind("self", "p")) and isinstance(divisor, float):
            whole = term.operand(noise).axes == term.axes and not any(u.live and u is not op for u in noise.users)
            if whole and bound[1] == divisor and sum(user.live for user in draw.users) == 1:
                return term.operand(op.args["self"]), 1 - divisor
    return None


def written_back(term: Term) -> Term | None:
    """What one assignment has filled the whole tensor with. With gradients enabled, it could be one through `.data`."""
    written = term.op.inputs[1] if term.op.rereads and len(term.op.inputs) == 2 else term.value
    if written.op.name != "copy" or written.op.grad_enabled:
        return None
    ours, theirs = ((value.shape, value.strides, value.offset) for value in (term.value, written))
    if not same(ours, theirs) or written.dtype != term.value.dtype:
        return None
    return (term if written is term.value else term.labelled(written, term.axes)).operand(written.op.args["src"])


def needs_gradient(term: Term) -> bool:
    """Whether the term needs a gradient, or may: nothing is known about a value inside one node."""
    return next((earlier.value.requires_grad for earlier in term.history() if earlier.value.visible), True)


def is_zero(operand: Any) -> bool:
    """Whether a number or a term is zero by the way the graph makes it, whatever the inputs are."""
    if not isinstance(operand, Term):
        return isinstance(operand, int | float) and operand == 0
    op = operand.op
    while op.name in MOVES or op.name == "detach":
        op = op.inputs[0].op
    if op.name in ("scalar_tensor", "full", "full_like", "new_full"):
        return is_zero(op.args.get("s", op.args.get("fill_value")))
    return op.name in ("zeros", "zeros_like", "new_zeros")


def downstream(value: Value, through: Collection[str], depth: int) -> Iterator[Value]:
    """Walks forward from an anchor's result, and gives the values at which a match could end, nearest first.

    They are the first visible form of `value`, and of each result up to `depth` ops of the kinds in `through` after it.
    """
    seen = {value}
    pending = [(value, 0, True)]  # a value, how many ops lie before it, and whether no form of it has been given yet
    while pending:
        value, steps, unnamed = pending.pop(0)
        if unnamed and value.visible:
            yield value
        for user in value.users:
            moves = user.name in MOVES
            if user.live and (moves or (user.name in through and steps < depth)):
                fresh = [output for output in user.outputs[: None if moves else 1] if output not in seen]
                seen.update(fresh)
                # A computing op starts a new result. A view or a cast is one more form of the present one.
                after = (steps, unnamed and not value.visible) if moves else (steps + 1, True)
                pending += [(output, *after) for output in fresh]


def last_copy(value: Value) -> Value:
    """The last visible form of `value` that a copy into another memory order gives, if nothing else reads it."""
    last, copied = value, False
    while len(users := [user for user in value.users if user.live]) == 1 and users[0].name in _REORDERINGS:
        value, copied = users[0].outputs[0], copied or users[0].name == "clone"
        if copied and value.visible:
            last, copied = value, False
    return last
