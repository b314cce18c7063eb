"""Index labels: what runs along each axis of a tensor, in the sense of einsum's letters.

An `Axis` is a tuple of digits, most significant first, as in a number. A digit is an `Index`, which is one letter, or a
`Window`, which is a slice. An axis of size 1, or one that is broadcast, has no digit. Views only move labels:

    w = v[..., C:]             v: (b,) (n,) (Window(size=2C, start=C, step=1, inner=(h, d)),)
    x = w.view(B, N, H, D)     w: (b,) (n,) (h, d)
    y = x.transpose(1, 2)      x: (b,) (n,) (h,) (d,)
                               y: (b,) (h,) (n,) (d,)     a match starts here, and labels the others backwards
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusepass._torch import symbolic
from fusepass.graph.refusal import found
from fusepass.graph.trace.ir import Size


@dataclass(eq=False)
class Index:
    """One einsum letter, which runs over `size` positions. Indices are compared by identity, and not by size."""

    size: Size
    parts: tuple[Index, ...] = ()  # set once a reshape has shown it to be two indices in one


@dataclass(eq=False)
class Window:
    """The label of an axis of `size` that is only read at `start + step · inner`.

    That is a slice, or with no inner digits a single position.
    """

    size: Size
    start: Size
    step: Size
    inner: Axis


Digit = Index | Window
Axis = tuple[Digit, ...]


def atoms(digits: Iterable[Digit]) -> Axis:
    """The same digits, with every index that has been split replaced by its parts."""
    return tuple(
        atom
        for digit in digits
        for atom in (atoms(digit.parts) if isinstance(digit, Index) and digit.parts else [digit])
    )


def indices(digits: Iterable[Digit]) -> tuple[Index, ...]:
    """The indices that run along these digits, inside slices too."""
    return tuple(
        index for digit in atoms(digits) for index in (indices(digit.inner) if isinstance(digit, Window) else [digit])
    )


def is_whole(digits: Iterable[Digit]) -> bool:
    """Whether no slice is among them."""
    return all(isinstance(digit, Index) for digit in digits)


def extent(digits: Iterable[Digit]) -> Size:
    """The size of the axis that has these digits."""
    first, *others = [digit.size for digit in digits] or [1]  # even a product with 1 is slow for a symbolic size
    return math.prod(others, start=first)


@dataclass
class Sizes:
    """Compares the sizes of one match, which may be symbolic, by the values that they have in this call.

    Each comparison that the match relies on is kept in `assumed`. They become guards only if it is taken, so a match
    that fails costs no recompilation.
    """

    assumed: list[Any] = field(default_factory=list)

    @staticmethod
    def hint(size: Size) -> Any:
        """A size's value in this call. Nothing is assumed."""
        return found(symbolic.hint(size), "a size depends on the data")

    def equal(self, a: Size, b: Size) -> bool:
        """Whether two sizes are equal now. If so, they are assumed to stay equal."""
        if self.hint(a) != self.hint(b):
            return False
        if symbolic.expression(a) != symbolic.expression(b):
            self.assumed.append(a == b)
        return True

    def at_most(self, size: Size, limit: int) -> bool:
        """Whether the size is within the limit now. The answer is assumed to stay the same."""
        self.assumed.append(size <= limit)
        return self.hint(size) <= limit

    def holds(self, condition: Any) -> bool:
        """Whether it is true now, and is settled or can be guarded. Nothing is guarded if the answer is no."""
        if not (self.hint(condition) and (symbolic.is_settled(condition) or symbolic.may_be_guarded(condition))):
            return False
        self.assumed.append(condition)
        return True

    def fixed(self, size: Size) -> Any:
        """A size's value in this call, for which the graph is then specialized."""
        self.equal(size, self.hint(size))
        return self.hint(size)

    def guard(self) -> None:
        """Turns the assumptions into Dynamo's guards, which taking a SymBool's truth does."""
        for condition in self.assumed:
            bool(condition)

    def new_axis(self, size: Size) -> Axis:
        """The label of an axis that nothing has labelled yet."""
        return () if self.equal(size, 1) else (Index(size),)

    def regroup(self, axes: Sequence[Axis], shape: Sequence[Size]) -> tuple[Axis, ...] | None:
        """The labels of the same elements in `shape`, or None where its axes cut across the digits.

        An index that a new axis ends inside is split into two `parts`, for every term that has it.
        """
        queue = deque(atoms(digit for axis in axes for digit in axis))
        grouped = []
        for size in shape:
            axis: list[Digit] = []
            missing = self.hint(size)
            while missing > 1:
                digit = queue.popleft()
                if missing % self.hint(digit.size):
                    if isinstance(digit, Window) or self.hint(digit.size) % missing:
                        return None
                    outer = size // extent(axis)
                    digit.parts = Index(outer), Index(digit.size // outer)
                    queue.appendleft(digit.parts[1])
                    digit = digit.parts[0]
                axis.append(digit)
                missing //= self.hint(digit.size)
            if not self.equal(extent(axis), size):
                return None
            if len(axis) == 1:
                axis[0].size = size  # the same number, but one that the graph has a node for
            grouped.append(tuple(axis))
        return tuple(grouped)

    def window(self, inner: Axis, size: Size, start: Size, step: Size = 1) -> Axis:
        """The label of an axis of `size`, of which `inner` labels a slice."""
        if self.equal(extent(inner), size):
            return inner
        if self.hint(start) < 0:
            start = start + size if self.hint(start + size) > 0 else 0
        return (Window(size, start, step, inner),)
