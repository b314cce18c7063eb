"""What the graph itself proves about a mask over rows and columns, whatever the inputs are.

A mask that is built from `arange`, `tril`, constants and boolean tensors takes two values: one inside a region and one
outside it. The region is a band of diagonals, cut down by boolean tensors that are only known at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fusepass._torch import fake_tensor
from fusepass.graph.match.indices import Axis, Sizes, Window, atoms
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import Op, Size, Value

_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "zero": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_FILLED_BY = {
    "scalar_tensor": "s",
    "full": "fill_value",
    "full_like": "fill_value",
    "new_full": "fill_value",
    "fill": "value",
}
_ELEMENTWISE = frozenset(
    {
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "neg",
        "pow",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "log",
        "minimum",
        "maximum",
        "where",
        "masked_fill",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "logical_not",
        "logical_and",
        "logical_or",
        "bitwise_not",
        "bitwise_and",
        "bitwise_or",
    }
)
_MOST_OPS = 400  # looked at for one mask


class Condition(NamedTuple):
    """Holds where a boolean tensor is true, or false if `inverted`."""

    tensor: Any  # a term
    inverted: bool = False


@dataclass(frozen=True)
class Region:
    """Where lower ≤ column − row ≤ upper, and each of the `conditions` holds."""

    lower: Size | None = None
    upper: Size | None = None
    conditions: tuple[Condition, ...] = ()

    @property
    def banded(self) -> bool:
        return self.lower is not None or self.upper is not None

    def complement(self) -> Region | None:
        if (self.lower is not None) + (self.upper is not None) + len(self.conditions) != 1:
            return None
        if self.conditions:
            (only,) = self.conditions
            return Region(conditions=(Condition(only.tensor, not only.inverted),))
        return Region(lower=self.upper + 1) if self.upper is not None else Region(upper=self.lower - 1)  # type: ignore[operator]

    def within(self, other: Region, sizes: Sizes) -> Region:
        def tighter(a: Any, b: Any, sign: int) -> Any:
            return b if a is None else a if b is None or sizes.at_most(sign * (a - b), 0) else b

        bounds = tighter(self.lower, other.lower, -1), tighter(self.upper, other.upper, 1)
        return Region(*bounds, self.conditions + other.conditions)


@dataclass(frozen=True)
class TwoValued:
    inside: Any
    outside: Any
    region: Region = Region()

    @property
    def is_constant(self) -> bool:
        return bool(self.inside == self.outside)

    def where(self, value: Any) -> Region | None:
        """Where it equals `value`, if that can be said."""
        return self.region if self.inside == value else self.region.complement() if self.outside == value else None


@dataclass(frozen=True)
class _Ramp:
    """rows · row + columns · column + offset."""

    rows: int
    columns: int
    offset: Size

    def plus(self, other: _Ramp, times: int = 1) -> _Ramp:
        return _Ramp(
            self.rows + times * other.rows, self.columns + times * other.columns, self.offset + times * other.offset
        )


def two_valued(term: Term, rows: Axis = (), columns: Axis = ()) -> TwoValued | None:
    return _Prover(term.sizes, rows, columns).values(term)


def constant(operand: Any, sizes: Sizes) -> Any:
    """The number that a number, or every element of a term, is known to be; else None."""
    if not isinstance(operand, Term):
        return sizes.fixed(operand)
    known = two_valued(operand)
    return known.inside if known and known.is_constant else None


class _Prover:
    def __init__(self, sizes: Sizes, rows: Axis, columns: Axis) -> None:
        self.sizes, self.rows, self.columns = sizes, rows, columns
        self.budget = _MOST_OPS

    def _trusted(self, term: Term) -> bool:
        self.budget -= 1
        value = term.value
        return self.budget > 0 and not (value.storage.exposed or value.requires_grad)

    def values(self, term: Term) -> TwoValued | None:
        if not self._trusted(term):
            return None
        known = self._computed(term)
        simple = known and (known.region.banded or len(known.region.conditions) <= 1)
        if term.value.dtype == torch.bool and not simple:
            return TwoValued(True, False, Region(conditions=(Condition(replace(term, via=None)),)))
        return known

    def _computed(self, term: Term) -> TwoValued | None:
        op, dtype = term.op, term.value.dtype
        if (number := _filling(op)) is not None:
            return _combined(
                [], lambda: torch.full((), self.sizes.fixed(number), dtype=dtype, device="cpu"), self.sizes
            )
        if source := _unchanged(term):
            known = self.values(source)
            if known is None or source.value.dtype == dtype:
                return known
            return _combined([known], lambda x: _tensor(x, source.value).to(dtype), self.sizes)
        if op.name in ("tril", "triu"):
            return self._triangle(term)
        if op.name in ("lt", "le", "gt", "ge") and (region := self._compared(term)):
            return region
        if op.name not in _ELEMENTWISE:
            return None
        tensors = {name: arg for name, arg in op.args.items() if isinstance(arg, Value)}
        operands = []
        for value in tensors.values():
            if (known := self.values(term.operand(value))) is None:
                return None
            operands.append(known)
        numbers = {
            name: self.sizes.fixed(arg) for name, arg in op.args.items() if name not in tensors and arg is not None
        }

        def evaluate(*elements: Any) -> torch.Tensor:
            given = {name: _tensor(x, value) for (name, value), x in zip(tensors.items(), elements, strict=True)}
            return getattr(torch.ops.aten, op.name)(**given, **numbers).to(dtype)

        return _combined(operands, evaluate, self.sizes)

    def _triangle(self, term: Term) -> TwoValued | None:
        row, column = map(self._position, term.axes[-2:])
        source = self.values(term.operand(term.op.args["self"]))
        if row is None or column is None or source is None:
            return None
        past = column.plus(row, -1).plus(_Ramp(0, 0, term.op.args["diagonal"]), -1)
        kept = self._at_most_zero(past if term.op.name == "tril" else _Ramp(0, 0, 0).plus(past, -1))
        return kept and _combined([kept, source], lambda keep, x: _tensor(x if keep else 0, term.value), self.sizes)

    def _compared(self, term: Term) -> TwoValued | None:
        sides = [term.operand(arg) if isinstance(arg, Value) else arg for arg in term.op.args.values()]
        low, high = sides if term.op.name in ("lt", "le") else sides[::-1]
        margin = _Ramp(0, 0, int(term.op.name in ("lt", "gt")))
        if _is_absolute(high):  # a < |b| is the opposite of |b| ≤ a
            within = self._no_more_than(high, low, _Ramp(0, 0, 1).plus(margin, -1))
            return within and TwoValued(not within.inside, not within.outside, within.region)
        return self._no_more_than(low, high, margin)

    def _no_more_than(self, low: Any, high: Any, margin: _Ramp) -> TwoValued | None:
        """low + margin ≤ high."""
        absolute = _is_absolute(low)
        left, right = self._ramp(low.operand(low.op.inputs[0]) if absolute else low), self._ramp(high)
        if left is None or right is None:
            return None
        halves = [self._at_most_zero(margin.plus(left, sign).plus(right, -1)) for sign in (1, -1)[: 1 + absolute]]
        known = [half for half in halves if half]
        both = len(known) == len(halves) and _combined(known, lambda *holds: all(holds), self.sizes)
        return both or None

    def _at_most_zero(self, ramp: _Ramp) -> TwoValued | None:
        if (ramp.rows, ramp.columns) == (-1, 1):
            return TwoValued(True, False, Region(upper=-ramp.offset))
        if (ramp.rows, ramp.columns) == (1, -1):
            return TwoValued(True, False, Region(lower=ramp.offset))
        if max(ramp.rows, ramp.columns) <= 0 and self.sizes.at_most(ramp.offset, 0):
            return TwoValued(True, True)
        return None

    def _position(self, axis: Axis) -> _Ramp | None:
        digits = atoms(axis)
        if not digits:
            return _Ramp(0, 0, 0)
        if digits in (atoms(self.rows), atoms(self.columns)):
            return _Ramp(1, 0, 0) if digits == atoms(self.rows) else _Ramp(0, 1, 0)
        if len(digits) == 1 and isinstance(window := digits[0], Window) and (inner := self._position(window.inner)):
            return _Ramp(0, 0, window.start).plus(inner, self.sizes.fixed(window.step))
        return None

    def _ramp(self, term: Any) -> _Ramp | None:
        if not isinstance(term, Term):
            return _Ramp(0, 0, term) if isinstance(term, int | torch.SymInt) else None
        op = term.op
        if not self._trusted(term) or term.value.dtype not in (torch.int32, torch.int64):
            return None
        if source := _unchanged(term):
            return self._ramp(source)
        if (number := _filling(op)) is not None:
            return self._ramp(number)
        if op.name == "arange":
            start, step, position = (
                self._ramp(op.args.get("start", 0)),
                op.args.get("step", 1),
                self._position(term.axes[0]),
            )
            return start.plus(position, step) if start and position and isinstance(step, int) else None
        if op.name not in ("add", "sub", "rsub", "neg") or op.args.get("alpha", 1) != 1:
            return None
        args = op.args["self"], op.args.get("other", 0)
        first, second = (self._ramp(term.operand(arg) if isinstance(arg, Value) else arg) for arg in args)
        if first is None or second is None:
            return None
        return (
            second.plus(first, -1) if op.name in ("rsub", "neg") else first.plus(second, -1 if op.name == "sub" else 1)
        )


def _is_absolute(operand: Any) -> bool:
    return isinstance(operand, Term) and operand.op.name == "abs" and not operand.value.storage.exposed


def _filling(op: Op) -> Any:
    """The number with which an op fills its result."""
    if op.name == "lift_fresh":
        number = op.node.args[0] if op.node.target is torch.tensor and op.node.args else op.args["number"]
        return number if isinstance(number, int | float) else None
    number = _FILLED.get(op.name, op.args.get(_FILLED_BY.get(op.name, "")))
    return None if isinstance(number, Value) else number


def _unchanged(term: Term) -> Term | None:
    """The same elements one op earlier, perhaps in another dtype or on another device."""
    if term.op.name in ("detach", "_to_copy"):
        return term.operand(term.op.inputs[0])
    return term.before_move() if term.op.name in MOVES else None


def _tensor(number: Any, like: Value) -> torch.Tensor:
    """With a dimension only if `like` has one, since that decides how dtypes are promoted."""
    return torch.full((1,) * bool(like.shape), number, dtype=like.dtype, device="cpu")


def _combined(operands: Sequence[TwoValued], function: Callable[..., Any], sizes: Sizes) -> TwoValued | None:
    """An elementwise function of them is two-valued if it is constant but for one choice of sides."""
    choices = list(itertools.product(*[(True,) if operand.is_constant else (True, False) for operand in operands]))
    results = []
    try:
        with fake_tensor.unfaked():
            for choice in choices:
                result = function(*(o.inside if side else o.outside for o, side in zip(operands, choice, strict=True)))
                results.append(result.item() if isinstance(result, torch.Tensor) else result)
    except RuntimeError:  # such as a number that overflows its dtype on a CPU only
        return None
    if any(result != result for result in results) or len(set(results)) > 2:
        return None
    if len(set(results)) == 1:
        return TwoValued(results[0], results[0])
    for choice, result in zip(choices, results, strict=True):
        sides = [
            o.region if side else o.region.complement()
            for o, side in zip(operands, choice, strict=True)
            if not o.is_constant
        ]
        if results.count(result) == 1 and all(sides):
            region = Region()
            for side in filter(None, sides):
                region = region.within(side, sizes)
            return TwoValued(result, next(other for other in results if other != result), region)
    return None
