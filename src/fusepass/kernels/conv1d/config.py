"""The kernels' compile-time constants and launch parameters. Lengths and batch sizes count only by a few classes.

The tiles were measured on an H100 with 8 × 4096 × 2048 elements. Longer runs read less of their neighbours' steps
again, and shorter ones leave registers for more warps. A vector of two bf16 channels already fills a warp's 128 bytes,
so wider ones gain nothing in the forward.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton

from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.runtime.launch_plan import Buffer

_VECTOR_BYTES = 16  # in the widest load
_ANY_TILE = 128  # Triton's compile time grows with the number of loads, so strided steps come in as few as possible


class Strided(NamedTuple):
    """A tensor of [B, C, L] as a kernel argument."""

    pointer: Any
    batch_stride: int
    channel_stride: int
    time_stride: int


@dataclass(frozen=True)
class Config:
    """The filter, and how the lanes are laid over channels and time."""

    channels: int  # how many the lanes must cover
    inputs: int  # of a group
    outputs: int
    input_lanes: int  # those two, up to a power of two
    output_lanes: int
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

    def stretches(self, length: int) -> int:
        """The number of stretches that cover this length."""
        runs = length // (self.dilation * self.steps) * self.dilation
        return triton.cdiv(runs + min(length - runs * self.steps, self.dilation), self.time_lanes)


@dataclass(frozen=True)
class Access:
    """How the lanes load or store one tensor."""

    tile: int  # the most steps that a lane moves at once
    unit: int = 1  # steps in a vector: it divides the length and the other strides
    phase: int = 0  # the part of the padding that is no whole number of units
    across: int = 1  # channels in a vector: it divides the other strides
    time_stride: int = 0  # if it is the same for every length and batch size


class Tiles(NamedTuple):
    """What the tuning rules choose."""

    lanes: int
    warps: int
    steps: int  # in a lane's run
    tile: int  # contiguous steps that a lane moves at once. More than one vector go through shared memory
    time_lanes: int = 1  # at least
    along_time: bool = False
    programs: int = 8192  # about how many share the backward's work
    registers: int | None = None


def configure(
    x: Buffer, parameters: list[Buffer], y: Buffer, spec: Spec, left: int, backward: bool
) -> tuple[Config, Tiles]:
    """Chooses a launch. `parameters` are the weight and any bias, and in the backward `y` is dy."""
    channels, inputs, taps = parameters[0].shape
    groups = x.shape[1] // inputs
    outputs = channels // groups
    input_lanes, output_lanes = triton.next_power_of_2(inputs), triton.next_power_of_2(outputs)
    pairs = input_lanes * output_lanes  # a group's lanes in the backward
    if backward:
        channels, tiles = groups * pairs, _backward_tiles(x, y, spec, taps, pairs)
    else:
        tiles = _forward_tiles(x, y, spec, taps, inputs, pairs)
    channel_lanes = min(tiles.lanes // tiles.time_lanes, triton.next_power_of_2(channels))
    overhang = 2 * spec.dilation * (taps + tiles.steps)
    config = Config(
        channels=channels,
        inputs=inputs,
        outputs=outputs,
        input_lanes=input_lanes,
        output_lanes=output_lanes,
        taps=taps,
        dilation=spec.dilation,
        weight_strides=_strides(parameters[0]),
        bias_stride=_strides(parameters[-1])[0],
        flipped=spec.flipped,
        biased=len(parameters) == 2,
        silu=spec.silu,
        skips_padding=spec.skips_padding,
        long=x.shape[2] + y.shape[2] + abs(left) + overhang >= 2**30,
        channel_lanes=channel_lanes,
        time_lanes=tiles.lanes // channel_lanes,
        along_time=tiles.along_time,
        steps=tiles.steps,
    )
    return config, tiles


def needs_reorder_pass(x: Buffer, y: Buffer, weight: Buffer, spec: Spec) -> bool:
    """Whether a change of order between x and y, or y's gradient, is faster as a pass of its own.

    A dilated run's steps are no neighbours in memory, so each would move a whole sector. And with many products for
    each result, a time-contiguous x takes twice as long unless the lanes lie along time.
    """
    _, inputs, taps = weight.shape
    gains = spec.dilation > 1 or (runs_along_time(x) and inputs * taps > 64)
    return gains and min(x.shape[2], y.shape[2]) > 1 and runs_along_time(x) != runs_along_time(y)


def _forward_tiles(x: Buffer, y: Buffer, spec: Spec, taps: int, inputs: int, pairs: int) -> Tiles:
    work, half, unit = taps * inputs, _is_half(x, y), min(_unit(x, spec.dilation), _unit(y, spec.dilation))
    if runs_along_time(x) and runs_along_time(y):
        if spec.dilation > 1:
            return _along_time(y, warps=4, steps=4 if spec.dilation < 8 and taps <= 8 else 16, tile=4)
        if unit == 1:
            return _along_time(y, warps=1, steps=16, tile=16)
        if work <= 8:
            return _along_time(y, warps=4, steps=8, tile=unit if half else 8)
        return _along_time(y, warps=2, steps=32 if taps > 16 and unit == 8 else 16, tile=unit)
    if runs_along_time(x) or runs_along_time(y):
        if half and work > 128:
            return Tiles(128, 4, 64, 64)
        return Tiles(64, 2, 64, 64) if half and work <= 8 else Tiles(128, 4, 32, 32)
    if spec.gates:  # on an H200, 16 steps of three tensors took a tenth longer with 7 taps
        return Tiles(64 if half else 32, 1, 8, 8)
    steps = 32 if taps > 8 else 16 if half or work > 4 else 8
    return Tiles(128, 4, steps, steps) if pairs > 1 else Tiles(64 if half else 32, 1, steps, steps)


def _backward_tiles(x: Buffer, dy: Buffer, spec: Spec, taps: int, pairs: int) -> Tiles:
    half, unit = _is_half(x, dy), min(_unit(x, spec.dilation), _unit(dy, spec.dilation))
    if pairs > 1:  # one warp, so that a group's sums need no shared memory
        lanes = max(32, pairs)
        return Tiles(lanes, 1, 16 if taps <= 8 else 8, 8, time_lanes=lanes // pairs if runs_along_time(x) else 1)
    if runs_along_time(x) and runs_along_time(dy):
        if unit > 1 and taps <= 4:
            return _along_time(dy, warps=4, steps=8 if half else 4, tile=unit)._replace(programs=16384)
        return _along_time(dy, warps=1, steps=16, tile=unit if unit > 1 else 16)
    if runs_along_time(x) or runs_along_time(dy) or taps > 16:
        return Tiles(32, 1, 16, 16)
    if half and taps <= 4:
        return Tiles(128, 1, 8, 8, programs=2048, registers=128)
    return Tiles(64, 1, 16, 16, programs=4096)


def _along_time(y: Buffer, warps: int, steps: int, tile: int) -> Tiles:
    """Tiles whose lanes lie along time. Short sequences share a program among channels, in two classes of length."""
    lanes, runs = 32 * warps, triton.cdiv(y.shape[2], steps)
    return Tiles(lanes, warps, steps, tile, time_lanes=1 if runs <= 1 else 8 if runs <= 16 else lanes, along_time=True)


def access(buffer: Buffer, tiles: Tiles, config: Config, padding: int = 0) -> Access:
    """The widest vectors that this tensor's strides allow."""
    batch, channel, time = _strides(buffer)
    if runs_along_time(buffer):
        unit = min(_unit(buffer, config.dilation), tiles.tile)
        return Access(tiles.tile if time == config.dilation == 1 else _ANY_TILE, unit, padding % unit)
    across = 1
    if channel == config.inputs == config.outputs == 1 and not config.along_time:
        held = tiles.lanes // (32 * tiles.warps)  # a wider vector would put a run's steps in different threads
        across = math.gcd(_VECTOR_BYTES // buffer.meta.element_size(), batch, time, config.channel_lanes, held)
    return Access(_ANY_TILE, across=across, time_stride=0 if 0 < batch < time else time)


def gate_access(buffer: Buffer, tiles: Tiles, config: Config) -> Access:
    """How the lanes load a gate: never in vectors along time, which would need a phase of their own."""
    return Access(_ANY_TILE) if runs_along_time(buffer) else access(buffer, tiles, config)


def time_last(buffer: Buffer, spec: Spec) -> Buffer:
    return Buffer(buffer.slot, buffer.meta.mT) if spec.transposed else buffer


def strided(buffer: Buffer) -> Strided:
    return Strided(buffer, *_strides(buffer))


def _strides(buffer: Buffer) -> tuple[int, ...]:
    """The strides, with 0 along axes of size 1. Those may have any, and each new one might compile the kernel again."""
    return tuple(stride * (size > 1) for size, stride in zip(buffer.shape, buffer.strides, strict=True))


def _is_half(x: Buffer, y: Buffer) -> bool:
    return x.meta.element_size() == y.meta.element_size() == 2


def runs_along_time(buffer: Buffer) -> bool:
    """Whether time is a nearer axis in memory than the channels."""
    _, channel, time = _strides(buffer)
    return time > 0 and not 0 < channel <= time


def _unit(buffer: Buffer, dilation: int) -> int:
    """The steps in one vector along time, or 1. Vectors of two steps are not worth a kernel of their own."""
    batch, channel, time = _strides(buffer)
    unit = math.gcd(_VECTOR_BYTES // buffer.meta.element_size(), batch, channel, buffer.shape[2])
    return unit if unit > 2 and time == dilation == 1 else 1
