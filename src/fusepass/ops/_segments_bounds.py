"""Runs the segments kernels for any bounds. These are only known at run time, and no guard holds them.

One launch serves segments in any order, with gaps, empty ones, and assignments that overlap. Updates that overlap,
and a `cat` of slices that do not tile the rows, take one launch a segment.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch.strides import dense_strides
from fusepass.kernels.segments.spec import Form, Operands, Segment, table_rows
from fusepass.ops._forms import changed
from fusepass.ops._library import Programs


@functools.cache
def _programs() -> Programs:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.segments.backward import backward
    from fusepass.kernels.segments.forward import forward, forward_into

    return Programs(forward, forward_into, backward)


class _Bounds(NamedTuple):
    segments: tuple[Segment, ...]  # within the rows. Empty ones stay, since their number is part of a kernel
    tile: bool  # in their order
    overlap: bool

    def needs_steps(self, form: Form) -> bool:
        return not self.tile and (form.joined or (self.overlap and bool(form.updated)))

    def alone(self, rows: int, table_row: int) -> tuple[Segment, ...]:
        return ((0, rows, table_row), *[(0, 0, 0)] * (len(self.segments) - 1))


@functools.lru_cache(maxsize=256)
def _bounds(numbers: tuple[int, ...], length: int, count: int) -> _Bounds:
    for row in numbers[2::3]:
        if count > 1 and not 0 <= row < count:  # Dynamo does not guard a symbolic table row
            raise IndexError(f"table row {row if row >= 0 else row - count} is out of range for {count} rows")
    slices = (slice(start, stop).indices(length) for start, stop in zip(numbers[::3], numbers[1::3], strict=True))
    segments = tuple(
        (start, max(start, stop), row) for (start, stop, _), row in zip(slices, numbers[2::3], strict=True)
    )
    filled = [(start, stop) for start, stop, _ in segments if start < stop]
    tile = not numbers or [start for start, _ in filled] + [length] == [0] + [stop for _, stop in filled]
    return _Bounds(segments, tile, any(a[1] > b[0] for a, b in itertools.pairwise(sorted(filled))))


def _steps(bounds: _Bounds, form: Form) -> Iterator[tuple[slice, slice, tuple[Segment, ...]]]:
    """For each segment, its rows in the operands and in the result, and itself as the only one."""
    end = 0
    for start, stop, row in bounds.segments:
        if start < stop:
            rows, end = slice(start, stop), end + stop - start
            yield rows, slice(end - stop + start, end) if form.joined else rows, bounds.alone(stop - start, row)


def _cut(operands: Operands, rows: slice, y: Tensor, form: Form) -> Operands:
    x, addend = (y if name in form.updated else getattr(operands, name) for name in ("x", "addend"))
    return operands._replace(x=x[..., rows, :], addend=None if addend is None else addend[..., rows, :])


def _after_norm(operands: Operands, form: Form) -> tuple[Operands, Form]:
    """An x that is updated is normalised once, before the first segment."""
    if "x" not in form.updated or not (form.norm or form.x_steps):
        return operands, form
    return operands._replace(weight=None, bias=None), changed(form, norm="", weight=False, bias=False, x_steps="")


def _write_steps(operands: Operands, y: Tensor, form: Form, bounds: _Bounds) -> None:
    operands, form = _after_norm(operands, form)
    for rows, place, alone in _steps(bounds, form):
        _programs().forward_into([*_cut(operands, rows, y, form).flat(), y[..., place, :]], form, alone)


def new_rows(x: Tensor, length: Any, form: Form, dtype: torch.dtype) -> Tensor:
    """Like x with so many rows, in the result's memory order."""
    shape = (*x.shape[:-2], length, x.shape[-1])
    return x.new_empty_strided(shape, dense_strides(shape, form.order), dtype=dtype)


def forward(operands: Operands, form: Form, numbers: Sequence[int]) -> Tensor:
    bounds = _bounds(tuple(numbers), operands.x.shape[-2], table_rows(operands))
    if not bounds.needs_steps(form):
        return _programs().forward(operands.flat(), form, bounds.segments)
    if form.joined:
        y = new_rows(operands.x, sum(stop - start for start, stop, _ in bounds.segments), form, form.dtype)
    else:
        y = _programs().forward(operands.flat(), form, bounds.alone(0, 0))
    _write_steps(operands, y, form, bounds)
    return y


def forward_into(operands: Operands, target: Tensor, form: Form, numbers: Sequence[int]) -> None:
    bounds = _bounds(tuple(numbers), target.shape[-2], table_rows(operands))
    if bounds.needs_steps(form):
        _write_steps(operands, target, form, bounds)
    else:
        _programs().forward_into([*operands.flat(), target], form, bounds.segments)


def backward(
    operands: Operands, dy: Tensor, form: Form, numbers: Sequence[int], dx_dtype: torch.dtype | None, summing: bool
) -> list[Tensor]:
    """x's gradient if it has a dtype, the sums if asked, and the addend's gradient unless that is always dy."""
    length = operands.x.shape[-2]
    bounds, for_addend = _bounds(tuple(numbers), length, table_rows(operands)), form.addend and not form.passes_gradient
    if bounds.needs_steps(form) or (for_addend and not bounds.tile) or not dy.numel():
        dx, sums, daddend = _backward_steps(operands, dy, form, bounds)
        return [*([dx.to(dx_dtype)] if dx_dtype else []), *[sums] * summing, *[daddend] * for_addend]
    results = _programs().backward([*operands.flat(), dy], form, bounds.segments, dx_dtype, summing)
    return [*results, new_rows(dy, length, form, dy.dtype).copy_(dy)] if for_addend else results


def _backward_steps(operands: Operands, dy: Tensor, form: Form, bounds: _Bounds) -> tuple[Tensor, Tensor, Tensor]:
    x, (plain, plain_form) = operands.x, _after_norm(operands, form)
    totals = {name: new_rows(x, x.shape[-2], form, torch.float32).zero_() for name in ("x", "addend")}
    sums = x.new_zeros((math.prod(x.shape[:-2]), table_rows(operands) + 1, form.sums, x.shape[-1]), dtype=torch.float32)
    if not dy.numel():
        return totals["x"], sums, totals["addend"].to(dy.dtype)

    def differentiate(operands: Operands, dy: Tensor, form: Form, segments: tuple[Segment, ...]) -> Tensor:
        dx, part = _programs().backward([*operands.flat(), dy], form, segments, torch.float32, True)
        sums[:, :, : form.sums] += part
        return dx

    steps, found = list(_steps(bounds, form)), []
    y = _programs().forward(operands.flat(), form, bounds.alone(0, 0)) if "x" in form.updated else dy
    for rows, _, alone in steps:  # x as each segment found it
        cut = _cut(plain, rows, y, form)
        found.append(cut._replace(x=cut.x.clone()) if "x" in form.updated else cut)
        if "x" in form.updated:
            _programs().forward_into([*cut.flat(), cut.x], plain_form, alone)
    left = dy.to(torch.float32, copy=True)  # the gradient of the result so far
    for (rows, place, alone), cut in zip(reversed(steps), reversed(found), strict=True):
        gradient = left[..., place, :].clone()
        left[..., place, :] = 0
        parts = {"x": differentiate(cut, gradient, plain_form, alone), "addend": gradient}
        for name, part in parts.items():
            (left if name in form.updated else totals[name])[..., rows, :] += part
    if form.gaps == "x" and not form.joined:
        totals["x"] += differentiate(operands, left, form, bounds.alone(0, 0))
    elif form.gaps == "addend":
        totals["addend"] += left
    return totals["x"], sums, totals["addend"].to(dy.dtype)
