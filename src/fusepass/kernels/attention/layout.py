"""Tensors as the kernels address them: any number of outer axes, then rows and columns."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import aligned_together, unspecialized


@dataclass(frozen=True, eq=False)
class View:
    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # zero along an axis of size 1

    @staticmethod
    def of(buffer: Buffer, shape: Sequence[int] | None = None, strides: Sequence[int] | None = None) -> View:
        shape, strides = tuple(shape or buffer.shape), strides or buffer.strides
        return View(buffer, shape, tuple(stride * (size > 1) for size, stride in zip(shape, strides, strict=True)))

    @property
    def distinct(self) -> tuple[int, ...]:
        """Its shape, with 1 wherever it only repeats itself."""
        return tuple(size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def span(self) -> int:
        """A bound on offsets within one matrix, with room for a ragged tile."""
        return sum((size + 256) * stride for size, stride in zip(self.shape[-2:], self.strides[-2:], strict=True))

    @property
    def reach(self) -> int:
        """How many elements lie from its first to its last. It has more than that if they overlap."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    def exchanged(self, a: int, b: int) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return View(self.buffer, tuple(shape), tuple(strides))


class Axes:
    """The outer axes in the order in which programs count through them, merged wherever all the views allow.

    The `inner` ones come last, and `shared` is the product of their sizes. The `near` ones come just before.
    """

    def __init__(
        self, shape: Sequence[int], views: Sequence[View], inner: Collection[int] = (), near: Collection[int] = ()
    ) -> None:
        self._axes: list[int] = []
        sizes: list[int] = []
        for axis in sorted((a for a, size in enumerate(shape) if size > 1), key=lambda a: (a in inner, a in near)):
            if sizes and all(view.strides[self._axes[-1]] == view.strides[axis] * shape[axis] for view in views):
                self._axes[-1], sizes[-1] = axis, sizes[-1] * shape[axis]
            else:
                self._axes.append(axis)
                sizes.append(shape[axis])
        self.sizes = tuple(sizes) or (1,)
        self.count, self.shared = math.prod(shape), math.prod(shape[axis] for axis in inner)

    def strides(self, view: View) -> tuple[int, ...]:
        return (*([view.strides[axis] for axis in self._axes] or [0]), *view.strides[-2:])

    def argument(self, view: View, unit: int = 1) -> tuple[Any, ...]:
        """A view as a kernel argument: its buffer and its strides.

        The outer strides change with the length, and in units of 8 the compiler knows enough of them.
        """
        *outer, row, last = self.strides(view)
        outer, row = [stride // unit for stride in outer], row // unit
        if unit == 8:
            return view.buffer, *unspecialized(outer), row, last
        return view.buffer, *aligned_together((*outer, row, last))

    def unspecialized_argument(self, view: View) -> tuple[Any, ...]:
        """As `argument`, with no stride specialized. It is for a small table, which is not read in vectors."""
        return view.buffer, *unspecialized(self.strides(view))
