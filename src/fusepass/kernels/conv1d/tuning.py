"""Tiles, by rule. Measured on an H100 with 8 × 4096 × 2048 elements.

Longer runs read less of their neighbours' steps again, and shorter ones leave registers for more warps. A vector of
two bf16 channels already fills a warp's 128 bytes, so wider ones gain nothing in the forward.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton


@dataclass(frozen=True)
class Task:
    inputs: int  # of a group
    outputs: int
    taps: int
    dilation: int
    half: bool  # x and the result both have two bytes an element
    length: int  # of the result
    x_along_time: bool  # time is its nearer axis in memory
    y_along_time: bool
    unit: int  # the steps in the widest vector that both allow
    gated: bool

    @property
    def pairs(self) -> int:
        """The lanes that one group takes in the backward."""
        return triton.next_power_of_2(self.inputs) * triton.next_power_of_2(self.outputs)


@dataclass(frozen=True)
class Tiles:
    lanes: int
    warps: int
    steps: int  # in a lane's run
    tile: int  # contiguous steps that a lane moves at once. More than one vector go through shared memory
    time_lanes: int = 1  # at least
    along_time: bool = False  # neighbouring lanes differ in time, and not in channel
    programs: int = 8192  # about how many share the backward's work
    registers: int | None = None


def forward(task: Task) -> Tiles:
    work = task.taps * task.inputs
    if task.x_along_time and task.y_along_time:
        if task.dilation > 1:
            return _along_time(task, 4, 4 if task.dilation < 8 and task.taps <= 8 else 16, 4)
        if task.unit == 1:
            return _along_time(task, 1, 16, 16)
        if work <= 8:
            return _along_time(task, 4, 8, task.unit if task.half else 8)
        return _along_time(task, 2, 32 if task.taps > 16 and task.unit == 8 else 16, task.unit)
    if task.x_along_time or task.y_along_time:
        return Tiles(64, 2, 64, 64) if task.half and work <= 8 else Tiles(128, 4, 32, 32)
    if task.gated:  # on an H200, 16 steps of three tensors took a tenth longer with 7 taps
        return Tiles(64 if task.half else 32, 1, 8, 8)
    steps = 32 if task.taps > 8 else 16 if task.half or work > 4 else 8
    return Tiles(128, 4, steps, steps) if task.pairs > 1 else Tiles(64 if task.half else 32, 1, steps, steps)


def backward(task: Task) -> Tiles:
    if task.pairs > 1:  # one warp, so that a group's sums need no shared memory
        lanes = max(32, task.pairs)
        return Tiles(lanes, 1, 16 if task.taps <= 8 else 8, 8, lanes // task.pairs if task.x_along_time else 1)
    if task.x_along_time and task.y_along_time:
        if task.unit > 1 and task.taps <= 4:
            return _along_time(task, 4, 8 if task.half else 4, task.unit, programs=16384)
        return _along_time(task, 1, 16, task.unit if task.unit > 1 else 16)
    if task.x_along_time or task.y_along_time or task.taps > 16:
        return Tiles(32, 1, 16, 16)
    if task.half and task.taps <= 4:
        return Tiles(128, 1, 8, 8, programs=2048, registers=128)
    return Tiles(64, 1, 16, 16, programs=4096)


def _along_time(task: Task, warps: int, steps: int, tile: int, programs: int = Tiles.programs) -> Tiles:
    """Short sequences share a program among channels. Each class of length is one more kernel to compile."""
    lanes, runs = 32 * warps, triton.cdiv(task.length, steps)
    return Tiles(lanes, warps, steps, tile, 1 if runs <= 1 else 8 if runs <= 16 else lanes, True, programs)
