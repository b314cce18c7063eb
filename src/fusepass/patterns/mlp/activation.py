"""Reads an MLP's hidden tensor as act(input) · value, where the activation is called or written out."""

import math
from itertools import zip_longest
from typing import Any, NamedTuple

from fusepass.graph.match.equivalence import same, same_elements
from fusepass.graph.match.queries import dropout, needs_gradient, product
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Value

_UNSUPPORTED = frozenset({"tanh", "elu", "celu", "leaky_relu", "mish", "softplus", "hardswish", "hardtanh"})
_SUPPORTED = frozenset({"relu", "clamp", "clamp_min", "gelu", "erf", "silu", "sigmoid", "glu"})
ACTIVATION_CALLS = frozenset(name + end for name in _SUPPORTED | _UNSUPPORTED for end in ("", "_"))

# GELU is u · (1 + f(p(u))) / 2. For each f, the activation's name and p's coefficients.
_WRITTEN_OUT = {
    "erf": ("gelu", [0, math.sqrt(1 / 2)]),
    "tanh": ("gelu_tanh", [0, math.sqrt(2 / math.pi), 0, 0.044715 * math.sqrt(2 / math.pi)]),
}
_DEEPEST = 6  # ops in such a polynomial


class Hidden(NamedTuple):
    """activation(input) · value."""

    activation: str  # as the op names it
    input: Term
    value: Term | None
    obstacle: str = ""  # why the kernels cannot compute it


def read_hidden(term: Term) -> Hidden | None:
    """Reads the term as an activation, times at most one other tensor."""
    if live := dropout(term):
        hidden = read_hidden(live[0])
        return hidden and hidden._replace(obstacle="a dropout is live between the projections: set its rate to 0")
    parts = product(term)
    if len(parts.gates) > 1 or not all(isinstance(by, int | float) and by for _, by in parts.scalings):
        return None
    number = math.prod(by if how == "times" else 1 / by for how, by in parts.scalings)
    if parts.gates:
        gate, others = parts.gates[0], _without(parts.factors, parts.gates[0])
        hidden = _times("sigmoid", gate, parts.factors) if others is None else _times("silu", gate, others)
        return hidden if number == 1 else None
    read = _called if number == 1 else _written_out_gelu
    for factor in parts.factors if number in (1, 0.5) else ():
        if hidden := read(factor.core(), [other for other in parts.factors if other is not factor]):
            return hidden
    return None


def _times(activation: str, source: Term, others: list[Term]) -> Hidden | None:
    return Hidden(activation, source, next(iter(others), None)) if len(others) <= 1 else None


def _without(factors: list[Term], term: Term) -> list[Term] | None:
    """The other factors, if the term is one of them."""
    own = next((factor for factor in factors if same_elements(factor, term)), None)
    return [factor for factor in factors if factor is not own] if own else None


def _called(core: Term, others: list[Term]) -> Hidden | None:
    op, name = core.op, core.op.name
    if name in ("clamp", "clamp_min") and (bound := op.bind("self", "min")) and same(bound[1], 0):
        name = "relu"
    elif name == "gelu" and op.args["approximate"] == "tanh":
        name = "gelu_tanh"
    elif name not in _UNSUPPORTED | {"relu", "gelu", "silu"}:
        return None
    hidden = _times(name, core.operand(op.args["self"]), others)
    if hidden and name in _UNSUPPORTED:
        return hidden._replace(obstacle=f"the activation is `{name}`: only ReLU, GELU, SiLU and sigmoid fuse")
    if hidden and op.name.startswith("clamp") and needs_gradient(core):
        return hidden._replace(obstacle="`clamp` has another gradient at 0 than the kernels' ReLU: write `relu`")
    return hidden


def _written_out_gelu(core: Term, others: list[Term]) -> Hidden | None:
    """Twice a GELU, if `core` is its 1 + f(p(u)), and u is among the other factors."""
    bound = core.op.bind("self", "other") if core.op.name == "add" else None
    if bound is None or not same(bound[1], 1) or (curve := core.operand(bound[0]).core()).op.name not in _WRITTEN_OUT:
        return None
    name, expected = _WRITTEN_OUT[curve.op.name]
    for source in others:
        coefficients = _polynomial(curve.operand(curve.op.args["self"]), source, _DEEPEST)
        if all(math.isclose(*pair, rel_tol=1e-7) for pair in zip_longest(coefficients, expected, fillvalue=0)):
            return _times(name, source, [other for other in others if other is not source])
    return None


def _polynomial(term: Any, variable: Term, depth: int) -> list[float]:
    """A term's or a number's coefficients in `variable`, from the constant up. They are NaN if it is no polynomial."""
    if not isinstance(term, Term):
        return [variable.sizes.fixed(term)]
    if same_elements(term, variable):
        return [0, 1]
    core = term.core()
    name = core.op.name
    bound = core.op.bind("self", "exponent" if name == "pow" else "other") if depth else None
    if bound is None or name not in ("add", "mul", "div", "pow"):
        return [math.nan]
    left, right = (_polynomial(core.operand(a) if isinstance(a, Value) else a, variable, depth - 1) for a in bound)
    if name == "add":
        return [a + b for a, b in zip_longest(left, right, fillvalue=0)]
    if name == "div":
        return [a / right[0] for a in left] if len(right) == 1 and right[0] else [math.nan]
    if name == "pow":
        return [0.0] * int(right[0]) + [1.0] if left == [0, 1] and right in ([2], [3]) else [math.nan]
    degrees = range(len(left) + len(right) - 1)
    return [sum(a * b for i, a in enumerate(left) for j, b in enumerate(right) if i + j == k) for k in degrees]
