"""Tiles, and the kernels' arguments. The constants were measured on an H100."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import triton

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.segments.spec import Operands, Segment, Spec

_LOAD_BYTES = 16
_LONG = 2**29  # rows. `chooser` doubles their numbers
_SHARED_BYTES = 96 << 10  # every supported GPU has more


@dataclass(frozen=True)
class Tiles:
    width: int  # H
    rows: int
    columns: int  # in a chunk
    chunks: int  # in a program
    warps: int
    stages: int = 1
    long: bool = False  # rows need 64 bits

    @property
    def blocks(self) -> int:
        """The number of programs side by side in a row."""
        return -(-self.width // (self.columns * self.chunks))


def forward_tiles(x: Buffer, spec: Spec) -> Tiles:
    tiles = _whole_rows(x, most=48) if spec.norm else _blocks(x, elements=2048)
    return replace(tiles, long=x.shape[-2] > _LONG)


def backward_tiles(x: Buffer, spec: Spec) -> Tiles:
    tiles = _whole_rows(x, most=24, stages=3) if spec.norm else _blocks(x, elements=2048, stages=3)
    return replace(tiles, long=x.shape[-2] > _LONG)


def backward_programs(processors: int, spec: Spec, tiles: Tiles) -> int:
    return max(processors, 2) * (8 // tiles.warps or 1) * (1 if spec.norm else 2)


def _blocks(x: Buffer, elements: int, stages: int = 1) -> Tiles:
    """The widest columns that waste little of the last block."""
    width = x.shape[-1]
    if x.strides[-2] == 1 and x.strides[-1] != 1:
        return Tiles(width, 64, elements // 64, 1, 4, stages)
    columns = min(triton.next_power_of_2(width), 1024)
    while columns > 128 and -width % columns > width // 16:
        columns //= 2
    return Tiles(width, elements // columns, columns, 1, 4, stages)


def _whole_rows(x: Buffer, most: int, stages: int = 1) -> Tiles:
    """Tiles that hold whole rows.

    A thread holds `most` elements, or fewer. Few warps waste little of the last chunk, and seldom wait.
    """
    width, vector, warps = x.shape[-1], _LOAD_BYTES // x.meta.element_size(), 1
    while warps < 32 and width > 32 * warps * most:
        warps *= 2
    columns = min(triton.next_power_of_2(width), 32 * warps * vector)
    chunks = -(-width // columns)
    rows = 1 << max(0, (32 * warps * min(most, 32) // (columns * chunks)).bit_length() - 1)
    stage_bytes = 2 * 4 * rows * columns * chunks  # of x and dy, which may be in fp32
    return Tiles(width, rows, columns, chunks, warps, min(stages, 1 + _SHARED_BYTES // stage_bytes))


def _strides(buffer: Buffer, rank: int) -> tuple[int, ...]:
    """The buffer's strides at this rank: zero along an axis that is missing or has size 1."""
    strides = (0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
    return (0,) * (rank - len(buffer.shape)) + tuple(strides)


def strided(buffer: Buffer | None, rank: int = 3) -> tuple[Any, ...] | None:
    return (buffer, *_strides(buffer, rank)) if buffer else None


def tables(program: LaunchPlan, buffers: Sequence[Buffer], width: int) -> tuple[Any, ...] | None:
    """The strides of rows and columns, which several vectors must share, then each tensor and its batch stride."""
    if len(buffers) > 1:
        whole = (Buffer(buffer.slot, buffer.meta.expand(*buffer.shape[:-1], width)) for buffer in buffers)
        buffers = [buffer if buffer.strides[-1] == 1 else program.contiguous(buffer) for buffer in whole]
        shared: tuple[int, ...] = (0, 1)
    elif buffers:
        shared = _strides(buffers[0], 3)[1:]
    else:
        return None
    return (*shared, *(part for buffer in buffers for part in (buffer, _strides(buffer, 3)[0])))


def chooser(operands: Operands, segments: Sequence[Segment]) -> Any:
    """An index, or groups of four segments, each after the range of rows that it spans.

    Triton compiles anew for a number in a tuple that is 1 or a multiple of 16, so n goes in as 2n + 3.
    """
    if operands.index is not None:
        return strided(operands.index, 2)
    padded = [*segments, *[(0, 0, 0)] * (-len(segments) % 4 if segments else 4)]
    numbers: list[int] = []
    for group in (padded[at : at + 4] for at in range(0, len(padded), 4)):
        ends = [end for start, stop, _ in group if start < stop for end in (start, stop)] or [0]
        numbers += min(ends), max(ends), *itertools.chain(*group)
    return tuple(2 * number + 3 for number in numbers)
