"""Runs the segments kernels for any bounds. These are only known at run time, and no guard holds them.

One launch serves segments in any order, with gaps, empty ones, and assignments that overlap. Updates that overlap,
and a `cat` of slices that do not tile the rows, take one launch a segment.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusepass.kernels.codec import changed
from fusepass.kernels.segments.backward import backward
from fusepass.kernels.segments.forward import forward, forward_into
from fusepass.kernels.segments.spec import Operands, Segment, Spec, table_rows


class _Bounds(NamedTuple):
    """A call's segments, and how they lie."""

    segments: tuple[Segment, ...]  # within the rows. Empty ones stay, since their number is part of a kernel
    tile: bool  # they cover every row once, in their order
    overlap: bool

    def needs_a_launch_each(self, spec: Spec) -> bool:
        return not self.tile and (spec.joined or (self.overlap and bool(spec.updated)))

    def alone(self, rows: int, table_row: int) -> tuple[Segment, ...]:
        """One segment from row 0, and as many empty ones as let the same kernel serve."""
        return ((0, rows, table_row), *[(0, 0, 0)] * (len(self.segments) - 1))


@functools.lru_cache(maxsize=256)
def _bounds(numbers: tuple[int, ...], length: int, count: int) -> _Bounds:
    """Reads the op's (start, stop, table row) triples as Python would read such slices."""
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


def _one_by_one(bounds: _Bounds, spec: Spec) -> Iterator[tuple[slice, slice, tuple[Segment, ...]]]:
    """For each segment, its rows in the operands and in the result, and itself as the only one."""
    end = 0
    for start, stop, row in bounds.segments:
        if start < stop:
            rows, end = slice(start, stop), end + stop - start
            yield rows, slice(end - stop + start, end) if spec.joined else rows, bounds.alone(stop - start, row)


def _cut(operands: Operands, rows: slice, y: Tensor, spec: Spec) -> Operands:
    """The operands for these rows. Those that are updated come from the result so far."""
    x, addend = (y if name in spec.updated else getattr(operands, name) for name in ("x", "addend"))
    return operands._replace(x=x[..., rows, :], addend=None if addend is None else addend[..., rows, :])


def _after_norm(operands: Operands, spec: Spec) -> tuple[Operands, Spec]:
    """The operands and the spec without the norm, if x is updated: it is normalised once, before any segment."""
    if "x" not in spec.updated or not (spec.norm or spec.x_steps):
        return operands, spec
    return operands._replace(weight=None, bias=None), changed(spec, norm="", weight=False, bias=False, x_steps="")


def _forward_one_by_one(operands: Operands, y: Tensor, spec: Spec, bounds: _Bounds) -> None:
    operands, spec = _after_norm(operands, spec)
    for rows, place, alone in _one_by_one(bounds, spec):
        forward_into([*_cut(operands, rows, y, spec).flat(), y[..., place, :]], spec, alone)


def run_forward(operands: Operands, spec: Spec, numbers: Sequence[int]) -> Tensor:
    """The result in a new tensor. `numbers` has a start, a stop and a table row for each segment."""
    bounds = _bounds(tuple(numbers), operands.x.shape[-2], table_rows(operands))
    if not bounds.needs_a_launch_each(spec):
        return forward(operands.flat(), spec, bounds.segments)
    if spec.joined:
        y = spec.new_rows(operands.x, sum(stop - start for start, stop, _ in bounds.segments), spec.dtype)
    else:
        y = forward(operands.flat(), spec, bounds.alone(0, 0))
    _forward_one_by_one(operands, y, spec, bounds)
    return y


def run_forward_into(operands: Operands, target: Tensor, spec: Spec, numbers: Sequence[int]) -> None:
    bounds = _bounds(tuple(numbers), target.shape[-2], table_rows(operands))
    if bounds.needs_a_launch_each(spec):
        _forward_one_by_one(operands, target, spec, bounds)
    else:
        forward_into([*operands.flat(), target], spec, bounds.segments)


def run_backward(
    operands: Operands, dy: Tensor, spec: Spec, numbers: Sequence[int], dx_dtype: torch.dtype | None, summing: bool
) -> list[Tensor]:
    """x's gradient if it has a dtype, the sums if asked, and the addend's gradient unless that is always dy."""
    length = operands.x.shape[-2]
    bounds, for_addend = _bounds(tuple(numbers), length, table_rows(operands)), spec.addend and not spec.passes_gradient
    if bounds.needs_a_launch_each(spec) or (for_addend and not bounds.tile) or not dy.numel():
        dx, sums, daddend = _backward_one_by_one(operands, dy, spec, bounds)
        return [*([dx.to(dx_dtype)] if dx_dtype else []), *[sums] * summing, *[daddend] * for_addend]
    results = backward([*operands.flat(), dy], spec, bounds.segments, dx_dtype, summing)
    return [*results, spec.new_rows(dy, length, dy.dtype).copy_(dy)] if for_addend else results


def _backward_one_by_one(operands: Operands, dy: Tensor, spec: Spec, bounds: _Bounds) -> tuple[Tensor, Tensor, Tensor]:
    """dx in fp32, the sums and the addend's gradient, from the last segment to the first."""
    x, (plain, plain_spec) = operands.x, _after_norm(operands, spec)
    totals = {name: spec.new_rows(x, x.shape[-2], torch.float32).zero_() for name in ("x", "addend")}
    sums = x.new_zeros((math.prod(x.shape[:-2]), table_rows(operands) + 1, spec.sums, x.shape[-1]), dtype=torch.float32)
    if not dy.numel():
        return totals["x"], sums, totals["addend"].to(dy.dtype)

    def differentiate(operands: Operands, dy: Tensor, spec: Spec, segments: tuple[Segment, ...]) -> Tensor:
        dx, part = backward([*operands.flat(), dy], spec, segments, torch.float32, True)
        sums[:, :, : spec.sums] += part
        return dx

    steps, found = list(_one_by_one(bounds, spec)), []
    y = forward(operands.flat(), spec, bounds.alone(0, 0)) if "x" in spec.updated else dy
    for rows, _, alone in steps:  # x as each segment found it
        cut = _cut(plain, rows, y, spec)
        found.append(cut._replace(x=cut.x.clone()) if "x" in spec.updated else cut)
        if "x" in spec.updated:
            forward_into([*cut.flat(), cut.x], plain_spec, alone)
    left = dy.to(torch.float32, copy=True)  # the gradient of the result so far
    for (rows, place, alone), cut in zip(reversed(steps), reversed(found), strict=True):
        gradient = left[..., place, :].clone()
        left[..., place, :] = 0
        parts = {"x": differentiate(cut, gradient, plain_spec, alone), "addend": gradient}
        for name, part in parts.items():
            (left if name in spec.updated else totals[name])[..., rows, :] += part
    if spec.gaps == "x" and not spec.joined:
        totals["x"] += differentiate(operands, left, spec, bounds.alone(0, 0))
    elif spec.gaps == "addend":
        totals["addend"] += left
    return totals["x"], sums, totals["addend"].to(dy.dtype)
