"""The kernels' tiles, and their tensor arguments. The constants were measured on an H100."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.segments.spec import Operands, Segment, Spec

_LOAD_BYTES = 16
_TILE_ELEMENTS = 2048  # without a norm
_LONG = 2**29  # rows. `chooser` doubles their numbers
_SHARED_BYTES = 96 << 10  # every supported GPU has more


@dataclass(frozen=True)
class Config:
    """A program's tile: so many rows, as a tuple of chunks of columns."""

    width: int  # H
    rows: int
    columns: int  # in a chunk
    chunks: int
    warps: int
    stages: int
    long: bool  # rows need 64 bits

    @property
    def blocks(self) -> int:
        """The number of programs side by side in a row."""
        return triton.cdiv(self.width, self.columns * self.chunks)


def forward_config(x: Buffer, spec: Spec) -> Config:
    return _whole_rows(x, most=48, stages=1) if spec.norm else _blocks(x, stages=1)


def backward_config(x: Buffer, spec: Spec) -> Config:
    return _whole_rows(x, most=24, stages=3) if spec.norm else _blocks(x, stages=3)


def _blocks(x: Buffer, stages: int) -> Config:
    """Tiles of one chunk, with the widest columns that waste little of the last block."""
    length, width = x.shape[-2:]
    columns = min(triton.next_power_of_2(width), 1024)
    while columns > 128 and -width % columns > width // 16:
        columns //= 2
    if x.strides[-2] == 1 and x.strides[-1] != 1:  # transposed
        columns = _TILE_ELEMENTS // 64
    return Config(width, _TILE_ELEMENTS // columns, columns, chunks=1, warps=4, stages=stages, long=length > _LONG)


def _whole_rows(x: Buffer, most: int, stages: int) -> Config:
    """Tiles of whole rows, with at `most` so many elements a thread. Few warps waste little, and seldom wait."""
    (length, width), warps = x.shape[-2:], 1
    while warps < 32 and width > 32 * warps * most:
        warps *= 2
    columns = min(triton.next_power_of_2(width), 32 * warps * (_LOAD_BYTES // x.meta.element_size()))
    chunks = triton.cdiv(width, columns)
    rows = 1 << max(0, (32 * warps * min(most, 32) // (columns * chunks)).bit_length() - 1)
    stage_bytes = 2 * 4 * rows * columns * chunks  # of x and dy, which may be in fp32
    return Config(width, rows, columns, chunks, warps, min(stages, 1 + _SHARED_BYTES // stage_bytes), length > _LONG)


class Strided(NamedTuple):
    """A tensor of [B, S, H] as a kernel argument. The index has no columns, and the norm's vectors nothing else."""

    pointer: Any
    batch_stride: int | None = None
    row_stride: int | None = None
    column_stride: int | None = None


def _strides(buffer: Buffer, rank: int = 3) -> tuple[int, ...]:
    """The buffer's strides at this rank: zero along an axis that is missing or has size 1."""
    strides = (0 if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides, strict=True))
    return (0,) * (rank - len(buffer.shape)) + tuple(strides)


def strided(buffer: Buffer | None) -> Strided | None:
    return Strided(buffer, *_strides(buffer)) if buffer else None


def vector(buffer: Buffer | None) -> Strided | None:
    return Strided(buffer, column_stride=_strides(buffer)[-1]) if buffer else None


def tables(plan: LaunchPlan, buffers: Sequence[Buffer], width: int) -> tuple[Any, ...] | None:
    """The scales or the shifts: the strides of rows and columns, then each tensor and its batch stride.

    Several vectors must share a column stride, so some may be copied. The tuple is flat, because Triton 3.6 loses a 1
    in a nested argument after a loop.
    """
    if not buffers:
        return None
    _, row_stride, column_stride = _strides(buffers[0])
    if len(buffers) > 1:
        whole = (Buffer(buffer.slot, buffer.meta.expand(*buffer.shape[:-1], width)) for buffer in buffers)
        buffers = [buffer if buffer.strides[-1] == 1 else plan.contiguous(buffer) for buffer in whole]
        row_stride, column_stride = 0, 1
    return row_stride, column_stride, *(part for buffer in buffers for part in (buffer, _strides(buffer)[0]))


def chooser(operands: Operands, segments: Sequence[Segment]) -> Strided | tuple[int, ...]:
    """What gives each row's table row: an index, or groups of four segments, each after the rows that it spans.

    Triton compiles anew for a number in a tuple that is 1 or a multiple of 16, so n goes in as 2n + 3.
    """
    if operands.index is not None:
        return Strided(operands.index, *_strides(operands.index, 2))
    padded = [*segments, *[(0, 0, 0)] * (-len(segments) % 4 if segments else 4)]
    numbers: list[int] = []
    for group in (padded[at : at + 4] for at in range(0, len(padded), 4)):
        ends = [end for start, stop, _ in group if start < stop for end in (start, stop)] or [0]
        numbers += min(ends), max(ends), *itertools.chain(*group)
    return tuple(2 * number + 3 for number in numbers)
