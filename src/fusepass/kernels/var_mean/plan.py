"""Flat indices over strided axes, and the tiles that walk them. The constants were measured on an H100."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import triton

from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import Unspecialized

_LOAD_BYTES = 16
_MOST_STEPS = 1024  # of a lane, whose sums lose accuracy as they grow
_MOST_SPLITS = 2048

Axis = tuple[int, ...]  # its size, then its stride in each tensor


@dataclass(frozen=True)
class Tiles:
    kept: int  # vectors or elements
    reduced: int
    unroll: int  # loads in flight
    warps: int
    splits: int
    stages: int = 1


@dataclass(frozen=True)
class Plan:
    """The kernels' compile-time constant.

    A tile is [kept, reduced] along rows, and otherwise [reduced, kept]. Both count elements.
    """

    rows: bool  # x's fastest axis is reduced
    vector: int
    kept: int
    reduced: int
    unroll: int
    stages: int
    once: bool  # one tile spans the reduction
    wide: bool  # offsets need 64 bits


@dataclass(frozen=True)
class Walk:
    plan: Plan
    kept: list[Axis]  # from the fastest, in vectors
    reduced: list[Axis]
    places: tuple[int, ...]  # from a flat kept element to its place in a contiguous result
    warps: int
    splits: int
    span: int  # of a split

    @property
    def counts(self) -> tuple[int, int]:
        return _count(self.kept), _count(self.reduced)

    @property
    def programs(self) -> int:
        return triton.cdiv(self.counts[0], self.plan.kept // (1 if self.plan.rows else self.plan.vector)) * self.splits

    def indices(self, tensor: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """`offset`'s arguments for the kept and the reduced index into one of the tensors."""
        return _flat(self.kept, tensor), _flat(self.reduced, tensor)


def _count(axes: Sequence[Axis]) -> int:
    return math.prod(axis[0] for axis in axes)


def _flat(axes: Sequence[Axis], tensor: int) -> tuple[int, ...]:
    """The strides and sizes that turn a flat index into an offset.

    The slowest axis needs no size. Numbers count vectors, so the compiler gains only from a 1.
    """
    numbers = [number for axis in axes for number in (axis[1 + tensor], axis[0])][:-1] or [0]
    return tuple(number if number == 1 else Unspecialized(number) for number in numbers)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    merged: list[Axis] = []
    for size, *strides in axes:
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1:]]:
            merged[-1] = (merged[-1][0] * size, *merged[-1][1:])
        else:
            merged.append((size, *strides))
    return merged


def walk(tensors: Sequence[Buffer], dims: Sequence[int], processors: int, writes: bool = False) -> Walk:
    """Plans a pass over tensors of one shape, in the first one's memory order."""
    x = tensors[0]
    order = sorted((dim for dim, size in enumerate(x.shape) if size > 1), key=lambda dim: x.strides[dim] or math.inf)
    axes = {dim: (x.shape[dim], *(tensor.strides[dim] for tensor in tensors)) for dim in order}
    kept, reduced = (_merged([axes[dim] for dim in order if (dim in dims) == side]) for side in (False, True))
    later = {dim: math.prod(size for at, size in enumerate(x.shape) if at > dim and at not in dims) for dim in order}
    places = _flat(_merged([(x.shape[dim], later[dim]) for dim in order if dim not in dims]), 0)
    rows = not order or order[0] in dims
    fast = reduced if rows else kept
    vector = 1
    if fast and set(fast[0][1:]) == {1}:
        others = (stride for axis in kept + reduced if axis is not fast[0] for stride in axis[1:])
        vector = math.gcd(_LOAD_BYTES // x.meta.element_size(), fast[0][0], *others)
        fast[0] = (fast[0][0] // vector, *[vector] * len(tensors))
    kept, reduced = (
        [(axis[0], *(stride // vector for stride in axis[1:])) for axis in side] for side in (kept, reduced)
    )
    choose = backward_tiles if writes else forward_tiles
    tiles = choose(_count(kept), _count(reduced), vector, rows, max(processors, 1))
    stride = tiles.reduced * tiles.unroll
    span = triton.cdiv(_count(reduced), tiles.splits * stride) * stride
    reach = max(x.meta.numel(), *(sum((axis[0] - 1) * axis[at] for axis in axes.values()) for at in (1, -1)))
    once, wide = _count(reduced) <= tiles.reduced, reach >= 2**31 - 2**20
    shape = (tiles.kept, tiles.reduced * vector) if rows else (tiles.kept * vector, tiles.reduced)
    plan = Plan(rows, vector, *shape, tiles.unroll, tiles.stages, once, wide)
    return Walk(plan, kept, reduced, places, tiles.warps, triton.cdiv(_count(reduced), span), span)


def _shaped(kept: int, reduced: int, vectors: int, widest: int, rows: bool) -> tuple[int, int]:
    """A tile of about so many vectors, and at most `widest` along the fast index unless the other is short."""
    fast, slow = map(triton.next_power_of_2, (reduced, kept) if rows else (kept, reduced))
    fast = min(fast, max(widest, vectors // slow))
    slow = min(slow, vectors // fast)
    return (slow, fast) if rows else (fast, slow)


def forward_tiles(kept: int, reduced: int, vector: int, rows: bool, processors: int) -> Tiles:
    """Chooses the forward's tiles.

    Merging across warps is slow, so a result is left to one warp, or to one lane, where there are enough.
    """
    lanes = 32 * max(1, 4 // vector)  # the vectors that a warp takes at once
    if rows and reduced <= 16 * lanes:
        one_warp = lanes // 2 < reduced <= 8 * lanes
        vectors = (8 if one_warp else 16) * lanes
        return Tiles(*_shaped(kept, reduced, vectors, vectors, rows), 1, 1 if one_warp else 4, 1)
    if rows and reduced <= 64 * lanes and kept >= 32 * processors:
        return Tiles(1, lanes, 8, 1, 1)
    if rows:
        across, along = _shaped(kept, reduced, max(256, 512 // vector), 256, rows)
        programs = 4 * processors if 2 * kept < 3 * processors * across else 0
        return Tiles(across, along, 2, 8, _splits(kept, reduced, across, along, programs), 4)
    across, along = _shaped(kept, reduced, 4 * lanes, 4 * lanes, rows)
    if reduced <= 64:
        return Tiles(across, along, min(reduced, 8), 4, 1)
    if vector == 1:  # too narrow for asynchronous copies to pay
        return Tiles(across, along, 8, 4, _splits(kept, reduced, across, along, 8 * processors))
    return Tiles(across, along, 4, 4, _splits(kept, reduced, across, along, 3 * processors), 4)


def _splits(kept: int, reduced: int, across: int, along: int, programs: int) -> int:
    """The number of splits: enough for about so many programs, if each still has some steps to take."""
    steps = triton.cdiv(reduced, along)
    wanted = min(programs // triton.cdiv(kept, across), steps // 16)
    return min(max(wanted, triton.cdiv(steps, _MOST_STEPS)), _MOST_SPLITS)


def backward_tiles(kept: int, reduced: int, vector: int, rows: bool, processors: int) -> Tiles:
    vectors = 4096 // vector
    across, along = _shaped(kept, reduced, vectors, vectors if rows else 64, rows)
    return Tiles(across, along, 1, 4, triton.cdiv(reduced, along))
