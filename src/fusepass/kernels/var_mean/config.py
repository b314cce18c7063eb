"""Flat indices over strided axes, and the tiles that cover them. The constants were measured on an H100."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton

from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import Unspecialized

_LOAD_BYTES = 16
_MOST_STEPS = 1024  # of a lane, whose sums lose accuracy as they grow
_MOST_SPLITS = 2048
_ONE_WARP_ELEMENTS = 256


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # in each tensor


@dataclass(frozen=True)
class Config:
    """The kernels' compile-time constants. A tile is [kept, reduced] along rows, and otherwise [reduced, kept]."""

    rows: bool  # x's fastest axis is reduced
    vector: int
    kept: int  # elements
    reduced: int
    unroll: int  # loads in flight
    stages: int
    once: bool  # one tile spans the reduction
    wide: bool  # offsets need 64 bits


class Extent(NamedTuple):
    """The lengths of the two flat indices, and of one split of the reduced one. The fast index counts vectors."""

    kept: int
    reduced: int
    span: int


class Schedule(NamedTuple):
    """One pass over tensors of one shape."""

    config: Config
    extent: Extent
    axes: list[tuple[int, ...]]  # for `tiles.offset`: the kept and then the reduced axes of each tensor
    places: tuple[int, ...]  # from a flat kept element to its place in a contiguous result
    splits: int
    programs: int
    warps: int


class _Tiles(NamedTuple):
    kept: int  # vectors along the fast index, and elements along the other
    reduced: int
    unroll: int
    warps: int
    splits: int = 1
    stages: int = 1


def schedule(tensors: Sequence[Buffer], dims: Sequence[int], processors: int, backward: bool = False) -> Schedule:
    """Lays tiles over tensors of one shape, in the first one's memory order."""
    x = tensors[0]
    order = sorted((dim for dim, size in enumerate(x.shape) if size > 1), key=lambda dim: x.strides[dim] or math.inf)
    axes = {dim: Axis(x.shape[dim], tuple(tensor.strides[dim] for tensor in tensors)) for dim in order}
    kept, reduced = (_merged([axes[dim] for dim in order if (dim in dims) == side]) for side in (False, True))
    later = {dim: math.prod(size for at, size in enumerate(x.shape) if at > dim and at not in dims) for dim in order}
    places = _flat(_merged([Axis(x.shape[dim], (later[dim],)) for dim in order if dim not in dims]), 0, vector=1)

    rows = not order or order[0] in dims
    fast, vector = reduced if rows else kept, 1
    if fast and set(fast[0].strides) == {1}:
        others = (stride for axis in kept + reduced if axis is not fast[0] for stride in axis.strides)
        vector = math.gcd(_LOAD_BYTES // x.meta.element_size(), fast[0].size, *others)
        fast[0] = Axis(fast[0].size // vector, (vector,) * len(tensors))
    kept_count, reduced_count = (math.prod(axis.size for axis in side) for side in (kept, reduced))

    if backward:
        tiles = _backward_tiles(kept_count, reduced_count, vector, rows)
    else:
        tiles = _forward_tiles(kept_count, reduced_count, vector, rows, max(processors, 1))
    stride = tiles.reduced * tiles.unroll
    span = triton.cdiv(reduced_count, tiles.splits * stride) * stride
    splits = triton.cdiv(reduced_count, span)
    reach = max(x.meta.numel(), *(sum((size - 1) * strides[at] for size, strides in axes.values()) for at in (0, -1)))
    once, wide = reduced_count <= tiles.reduced, reach >= 2**31 - 2**20
    shape = (tiles.kept, tiles.reduced * vector) if rows else (tiles.kept * vector, tiles.reduced)
    return Schedule(
        config=Config(rows, vector, *shape, tiles.unroll, tiles.stages, once, wide),
        extent=Extent(*map(Unspecialized, (kept_count, reduced_count, span))),
        axes=[_flat(side, at, vector) for at in range(len(tensors)) for side in (kept, reduced)],
        places=places,
        splits=splits,
        programs=triton.cdiv(kept_count, tiles.kept) * splits,
        warps=tiles.warps if backward else reduction_warps(math.prod(shape), tiles.warps),
    )


def reduction_warps(elements: int, warps: int = 4) -> int:
    """The warps that reduce a tile: one if it is so small that a thread could hold a single term of a sum.

    The compiler fuses that term's product with the first shuffle's sum, so the lanes' copies of a warp's sum differ in
    the last bit. Triton 3.9 has them all store it to one shared address, which is a race. One warp stores nothing.
    """
    return 1 if elements <= _ONE_WARP_ELEMENTS else warps


def _flat(axes: Sequence[Axis], tensor: int, vector: int) -> tuple[int, ...]:
    """The strides and sizes, in turns, that turn a flat index into an offset in one of the tensors.

    The slowest axis needs no size. Numbers count vectors, so the compiler gains only from a 1.
    """
    numbers = [number for size, strides in axes for number in (strides[tensor] // vector, size)][:-1] or [0]
    return tuple(number if number == 1 else Unspecialized(number) for number in numbers)


def _merged(axes: Sequence[Axis]) -> list[Axis]:
    """Joins neighbours that are contiguous in every tensor. The axes come from the fastest."""
    merged: list[Axis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and axis.strides == tuple(last.size * stride for stride in last.strides):
            merged[-1] = Axis(last.size * axis.size, last.strides)
        else:
            merged.append(axis)
    return merged


def _shaped(kept: int, reduced: int, vectors: int, widest: int, rows: bool) -> tuple[int, int]:
    """A tile of about so many vectors, and at most `widest` along the fast index unless the other is short."""
    fast, slow = map(triton.next_power_of_2, (reduced, kept) if rows else (kept, reduced))
    fast = min(fast, max(widest, vectors // slow))
    slow = min(slow, vectors // fast)
    return (slow, fast) if rows else (fast, slow)


def _forward_tiles(kept: int, reduced: int, vector: int, rows: bool, processors: int) -> _Tiles:
    """Leaves a result to one warp, or to one lane, where there are enough of them: merging across warps is slow."""

    def splits(across: int, along: int, programs: int) -> int:
        """Enough for about so many programs, if each still has some steps to take."""
        steps = triton.cdiv(reduced, along)
        wanted = min(programs // triton.cdiv(kept, across), steps // 16)
        return min(max(wanted, triton.cdiv(steps, _MOST_STEPS)), _MOST_SPLITS)

    lanes = 32 * max(1, 4 // vector)  # the vectors that a warp takes at once
    if rows and reduced <= 16 * lanes:
        one_warp = lanes // 2 < reduced <= 8 * lanes
        vectors = (8 if one_warp else 16) * lanes
        return _Tiles(*_shaped(kept, reduced, vectors, vectors, rows), unroll=1, warps=1 if one_warp else 4)
    if rows and reduced <= 64 * lanes and kept >= 32 * processors:
        return _Tiles(1, lanes, unroll=8, warps=1)
    if rows:
        across, along = _shaped(kept, reduced, max(256, 512 // vector), 256, rows)
        programs = 4 * processors if 2 * kept < 3 * processors * across else 0
        return _Tiles(across, along, unroll=2, warps=8, splits=splits(across, along, programs), stages=4)
    across, along = _shaped(kept, reduced, 4 * lanes, 4 * lanes, rows)
    if reduced <= 64:
        return _Tiles(across, along, unroll=min(reduced, 8), warps=4)
    if vector == 1:  # too narrow for asynchronous copies to pay
        return _Tiles(across, along, unroll=8, warps=4, splits=splits(across, along, 8 * processors))
    return _Tiles(across, along, unroll=4, warps=4, splits=splits(across, along, 3 * processors), stages=4)


def _backward_tiles(kept: int, reduced: int, vector: int, rows: bool) -> _Tiles:
    vectors = 4096 // vector
    across, along = _shaped(kept, reduced, vectors, vectors if rows else 64, rows)
    return _Tiles(across, along, unroll=1, warps=4, splits=triton.cdiv(reduced, along))
