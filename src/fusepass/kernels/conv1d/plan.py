"""What the kernels are compiled for. Lengths and batch sizes are not, beyond a few classes of them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import triton

from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.conv1d.tuning import Task, Tiles
from fusepass.kernels.runtime.launch_plan import Buffer

_VECTOR = 16  # bytes in the widest load
_ANY_TILE = 128  # Triton's compile time grows with the number of loads, so strided steps come in as few as possible


@dataclass(frozen=True)
class Plan:
    channels: int  # how many the lanes must cover
    inputs: int  # of a group
    outputs: int
    taps: int
    dilation: int
    weight_strides: tuple[int, ...]
    bias_stride: int
    flipped: bool
    biased: bool
    silu: bool
    skips_padding: bool
    long: bool  # times need 64 bits
    channel_lanes: int
    time_lanes: int
    along_time: bool  # neighbouring lanes, and programs, differ in time and not in channel
    steps: int  # in a lane's run

    @property
    def blocks(self) -> int:
        return triton.cdiv(self.channels, self.channel_lanes)

    @property
    def padded_taps(self) -> int:
        return triton.next_power_of_2(self.taps)

    @property
    def input_lanes(self) -> int:
        return triton.next_power_of_2(self.inputs)

    @property
    def output_lanes(self) -> int:
        return triton.next_power_of_2(self.outputs)

    def stretches(self, length: int) -> int:
        """The number of stretches in this length.

        A stretch is the time that a program's lanes cover with one run each.
        """
        runs = length // (self.dilation * self.steps) * self.dilation
        return triton.cdiv(runs + min(length - runs * self.steps, self.dilation), self.time_lanes)


@dataclass(frozen=True)
class Access:
    """How the lanes reach one tensor."""

    tile: int  # the most steps that a lane moves at once
    unit: int = 1  # steps in a vector: it divides the length and the other strides
    phase: int = 0  # the part of the padding that is no whole number of units
    across: int = 1  # channels in a vector: it divides the other strides
    time_stride: int = 0  # if it is the same for every length and batch size


def time_last(buffer: Buffer, spec: Spec) -> Buffer:
    return Buffer(buffer.slot, buffer.meta.mT) if spec.transposed else buffer


def argument(buffer: Buffer) -> tuple[Any, ...]:
    """A tensor as a kernel argument, with the stride 0 along axes of size 1.

    An axis of size 1 may have any stride, and each new one might compile the kernel again.
    """
    return buffer, *(stride * (size > 1) for size, stride in zip(buffer.shape, buffer.strides, strict=True))


def task(operands: list[Buffer], y: Buffer, spec: Spec) -> Task:
    x, (channels, inputs, taps) = operands[0], operands[1].shape
    return Task(
        inputs=inputs,
        outputs=channels // (x.shape[1] // inputs),
        taps=taps,
        dilation=spec.dilation,
        half=x.meta.element_size() == y.meta.element_size() == 2,
        length=y.shape[2],
        x_along_time=_runs_along_time(x),
        y_along_time=_runs_along_time(y),
        unit=min(_unit(x, spec.dilation), _unit(y, spec.dilation)),
        gated=bool(spec.gates),
    )


def plan(operands: list[Buffer], spec: Spec, task: Task, tiles: Tiles, channels: int, left: int) -> Plan:
    channel_lanes = min(tiles.lanes // tiles.time_lanes, triton.next_power_of_2(channels))
    overhang = 2 * spec.dilation * (task.taps + tiles.steps)
    return Plan(
        channels=channels,
        inputs=task.inputs,
        outputs=task.outputs,
        taps=task.taps,
        dilation=spec.dilation,
        weight_strides=argument(operands[1])[1:],
        bias_stride=argument(operands[-1])[1],
        flipped=spec.flipped,
        biased=len(operands) == 3,
        silu=spec.silu,
        skips_padding=spec.skips_padding,
        long=operands[0].shape[2] + task.length + abs(left) + overhang >= 2**30,
        channel_lanes=channel_lanes,
        time_lanes=tiles.lanes // channel_lanes,
        along_time=tiles.along_time,
        steps=tiles.steps,
    )


def access(buffer: Buffer, tiles: Tiles, plan: Plan, padding: int = 0) -> Access:
    _, batch, channel, time = argument(buffer)
    if _runs_along_time(buffer):
        unit = min(_unit(buffer, plan.dilation), tiles.tile)
        return Access(tiles.tile if time == plan.dilation == 1 else _ANY_TILE, unit, padding % unit)
    across = 1
    if channel == plan.inputs == plan.outputs == 1 and not plan.along_time:
        held = tiles.lanes // (32 * tiles.warps)  # a wider vector would put a run's steps in different threads
        across = math.gcd(_VECTOR // buffer.meta.element_size(), batch, time, plan.channel_lanes, held)
    return Access(_ANY_TILE, across=across, time_stride=0 if 0 < batch < time else time)


def gate_access(buffer: Buffer, tiles: Tiles, plan: Plan) -> Access:
    """How the lanes reach a gate: never in vectors along time, which would need a phase of their own."""
    return Access(_ANY_TILE) if _runs_along_time(buffer) else access(buffer, tiles, plan)


def _runs_along_time(buffer: Buffer) -> bool:
    _, _, channel, time = argument(buffer)
    return time > 0 and not 0 < channel <= time


def _unit(buffer: Buffer, dilation: int) -> int:
    """The steps in one vector along time, or 1. Vectors of two steps are not worth a kernel of their own."""
    _, batch, channel, time = argument(buffer)
    unit = math.gcd(_VECTOR // buffer.meta.element_size(), batch, channel, buffer.shape[2])
    return unit if unit > 2 and time == dilation == 1 else 1
