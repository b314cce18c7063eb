"""Whether two values are sure to hold the same elements: a model may compute a view, a cast or a mask twice."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.indices import Axis, Digit, Window, atoms
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import Value

# Ops that give equal results for equal arguments, and that models repeat.
REPEATABLE = MOVES | {
    "eq", "ne", "lt", "le", "gt", "ge", "logical_not", "bitwise_not", "arange", "add", "sub", "mul", "div",
    "floor_divide", "remainder", "clamp", "clamp_min", "clamp_max", "repeat", "detach",
}  # fmt: skip
_DEEPEST = 8  # how many ops back `same` looks


def same(a: Any, b: Any, depth: int = _DEEPEST) -> bool:
    """Whether two values, numbers or lists of them are sure to be equal: by equal ops on equal arguments.

    Symbolic numbers must be one expression, so this adds no guard.
    """
    if isinstance(a, tuple | list) and isinstance(b, tuple | list):
        return len(a) == len(b) and all(same(x, y, depth) for x, y in zip(a, b, strict=True))
    if isinstance(a, Value) != isinstance(b, Value):
        return False
    if not isinstance(a, Value):
        return symbolic.expression(a) == symbolic.expression(b)
    if a is b:
        return True
    if not (depth and a.op.name in REPEATABLE and _alike(a, b)):
        return False
    return all(same(arg, b.op.args[name], depth - 1) for name, arg in a.op.args.items())


def same_tensor(a: Value, b: Value) -> bool:
    """Whether writing to one is writing to the other, also for autograd. They may be from different times."""
    if a.handles is b.handles:
        return True
    if not (a.storage is b.storage and a.op.name in MOVES and _alike(a, b)):
        return False
    others = all(same(arg, b.op.args[name]) for name, arg in a.op.args.items() if name != "self")
    return others and same_tensor(a.op.inputs[0], b.op.inputs[0])


def _alike(a: Value, b: Value) -> bool:
    """Whether two values are the same result of the same kind of op, and no opaque node can have changed them."""
    traits = [(v.op.name, v.op.args.keys(), v.op.grad_enabled, v.op.outputs.index(v), v.dtype) for v in (a, b)]
    return traits[0] == traits[1] and not (a.storage.exposed or b.storage.exposed)


def same_digit(a: Digit, b: Digit) -> bool:
    """Whether two digits are one index, or equal slices of equally labelled axes."""
    if not isinstance(a, Window) or not isinstance(b, Window):
        return a is b
    return same((a.size, a.start, a.step), (b.size, b.start, b.step)) and same_axes([a.inner], [b.inner])


def same_axes(a: Sequence[Axis], b: Sequence[Axis]) -> bool:
    """Whether two tensors' axes have the same labels, one by one."""
    pairs = [(atoms(x), atoms(y)) for x, y in zip(a, b, strict=False)]
    return len(a) == len(b) and all(len(x) == len(y) and all(map(same_digit, x, y)) for x, y in pairs)


def faithful_history(term: Term) -> Iterator[Term]:
    """As `Term.history`, but it ends at a cast that may change an integer, or make one of a float."""
    for earlier in term.history():
        yield earlier
        if earlier.op.name == "_to_copy":
            source, target = earlier.op.inputs[0].dtype, earlier.value.dtype
            widens = not target.is_floating_point and torch.promote_types(source, target) == target
            if not (widens or (source.is_floating_point and target.is_floating_point)):
                return


def same_elements(a: Term, b: Term) -> bool:
    """Whether two terms hold the same element at each index, apart from casts that only round a float."""
    (*_, a), (*_, b) = faithful_history(a), faithful_history(b)
    return same(a.value, b.value) and same_axes(a.axes, b.axes)
