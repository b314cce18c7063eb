"""The backward kernels and their launch. With z the convolution and dz = dy · silu′(z):

    dx[s] = Σk weight[k] · dz[s + left − k]      dweight[k] = Σs x[s] · dz[s + left − k]      dbias = Σt dz[t]

One pass reads x and dy, computes z again, writes dx, and leaves each program's part of the two sums. A second kernel
ends at once unless that met an inf or a NaN, and a small third adds the parts in a fixed order. A lane's channel is a
pair of an input and an output of one group.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides
from fusepass.kernels.conv1d import runs
from fusepass.kernels.conv1d.config import Strided, access, configure, strided, time_last
from fusepass.kernels.conv1d.reorder import launch_reorder, staging_buffer
from fusepass.kernels.conv1d.runs import Row, per_lane, within
from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.runtime.launcher import unspecialized
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent

_ORIGIN_UNIT = tl.constexpr(8)  # no access has a larger one
# Up to so many taps, dweight leaves out the products of absent steps of dz. With more that would triple the time.
_GUARDED_TAPS = tl.constexpr(8)


@dataclass(frozen=True)
class Wanted:
    """Which gradients to compute."""

    input: bool
    parameters: bool
    bias_tap: int  # dbias adds up the dz that this tap meets


class Schedule(NamedTuple):
    """How the programs share the work. An item is one stretch of one sequence."""

    origin: int  # the time at which the first stretch starts
    stretches: int  # in a sequence
    items: int
    share: int  # the items of one program


@triton.jit(do_not_specialize=["length", "outputs", "shift"])
def fusepass_conv1d_bwd(
    x, weight, bias, dy, dx, parts, flags, length, outputs, shift, schedule,
    X: tl.constexpr, DY: tl.constexpr, DX: tl.constexpr, wanted: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """dx, each program's partial sums of dweight and dbias, and its flag: whether a tap or a sum is not finite.

    The padding on the left is `-shift - DY.phase`.
    """
    BACK: tl.constexpr = config.taps - 1
    part, block = tl.program_id(0) // config.blocks, tl.program_id(0) % config.blocks
    lane, place = runs.lanes(block, config)
    source, target, i, o, live = _pair(lane, config)
    taps, offset = (
        runs.load_taps(weight, target, i, live, config),
        runs.load_bias(bias, target, live & (i == 0), config),
    )
    zero = per_lane(tl.zeros([], tl.float32), config)
    tap_sums, bias_sum = runs.repeated(zero, config.taps), zero
    for item in range(part * schedule.share, tl.minimum(part * schedule.share + schedule.share, schedule.items)):
        batch = item // schedule.stretches
        x_row, y_row = Row(batch, source, live), Row(batch, target, live)
        start = runs.multiple(schedule.origin, _ORIGIN_UNIT) + runs.first_step(item % schedule.stretches, place, config)
        begin, exists = start - runs.multiple(shift, DY.unit), ()
        dz = runs.load_run(dy, y_row, begin, outputs, -DY.phase - BACK, config.steps + BACK, DY, config)
        for step in tl.static_range(len(dz)):
            exists += (within(begin + (step - DY.phase - BACK) * config.dilation, outputs),)
        if config.silu:
            around = runs.load_run(x, x_row, start, length, -BACK, config.steps + 2 * BACK, X, config)
            own, upstream, dz = around[BACK : BACK + config.steps], dz, ()
            for step in tl.static_range(len(upstream)):
                z = _sum_among(runs.filtered(offset, taps, around, step, 1), config.input_lanes, 1)
                dz += (_silu_bwd(upstream[step], z, live & exists[step]),)
        elif wanted.parameters:
            own = runs.load_run(x, x_row, start, length, 0, config.steps, X, config)
        if wanted.input:
            results = ()
            for step in tl.static_range(len(dz) - BACK):
                total = runs.filtered(zero, taps, dz, step + BACK, -1)
                results += (_sum_among(total, config.output_lanes, config.input_lanes),)
            runs.store_run(dx, Row(batch, source, live & (o == 0)), start, length, results, DX, config)
        if wanted.parameters:
            tap_sums = _with_products(tap_sums, own, dz, exists)
            for step in tl.static_range(len(own)):
                bias_sum += dz[step + BACK - wanted.bias_tap]
    if wanted.parameters:
        rows = parts + part.to(tl.int64) * (config.taps + 1) * config.channels
        _store_sums(rows, tap_sums, block, config)
        _store_sums(rows + config.taps * config.channels, (bias_sum,), block, config)
    probe = bias_sum
    for k in tl.static_range(len(taps)):
        probe += taps[k] + tap_sums[k]
    tl.store(flags + tl.program_id(0), runs.any_not_finite(probe).to(tl.int8))


@triton.jit
def _pair(lane, config: tl.constexpr):
    """The input's channel and the output's, their places in the group, and whether the pair exists."""
    group = lane // (config.input_lanes * config.output_lanes)
    i, o = lane % config.input_lanes, lane // config.input_lanes % config.output_lanes
    live = lane < config.channels
    if config.inputs < config.input_lanes or config.outputs < config.output_lanes:
        live &= (i < config.inputs) & (o < config.outputs)
    if config.input_lanes * config.output_lanes == 1:
        source, target, i, o = lane, lane, 0, 0
    else:
        source, target = group * config.inputs + i, group * config.outputs + o
    return source, target, i, o, live


@triton.jit
def _sum_among(value, COUNT: tl.constexpr, APART: tl.constexpr):
    """Gives every lane the sum over `COUNT` lanes that lie `APART`."""
    if COUNT > 1:
        grouped = tl.reshape(value, [value.shape[0] // (COUNT * APART), COUNT, APART])
        value = tl.reshape(tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape), value.shape)
    return value


@triton.jit
def _store_sums(rows, sums, block, config: tl.constexpr):
    """Adds up the lanes that share a channel, and stores each of `sums` as a row."""
    CHANNELS: tl.constexpr = config.channel_lanes
    TIMES: tl.constexpr = config.time_lanes
    COUNT: tl.constexpr = len(sums)
    WIDTH: tl.constexpr = triton.next_power_of_2(COUNT)
    tile = runs.joined(sums + sums, 0, WIDTH, tl.float32)
    if config.along_time:
        tile = tl.sum(tl.reshape(tile, [CHANNELS, TIMES, WIDTH]), 1)
    else:
        tile = tl.sum(tl.reshape(tile, [TIMES, CHANNELS, WIDTH]), 0)
    column, row = block * CHANNELS + tl.arange(0, CHANNELS)[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(rows + row.to(tl.int64) * config.channels + column, tile, (column < config.channels) & (row < COUNT))


@triton.jit
def _silu_bwd(dy, z, exists):
    gate = sigmoid_of_exponent(z * NEGATIVE_LOG2E)
    return tl.where(exists, dy * gate * (1.0 + z * (1.0 - gate)), 0.0)


@triton.jit
def _with_products(sums, own, dz, exists):
    """Adds a run's share to each tap's sum. dz starts K − 1 steps before the `own` steps of x."""
    added = ()
    for k in tl.static_range(len(sums)):
        total = sums[k]
        for step in tl.static_range(len(own)):
            more = tl.fma(own[step], dz[step + len(sums) - 1 - k], total)
            total = tl.where(exists[step + len(sums) - 1 - k], more, total) if len(sums) <= _GUARDED_TAPS else more
        added += (total,)
    return added


@triton.jit(do_not_specialize=["length", "outputs", "left"])
def fusepass_conv1d_bwd_nonfinite(
    x, weight, bias, dy, dx, parts, flags, length, outputs, left, schedule, wanted: tl.constexpr, config: tl.constexpr
):
    """Redoes a program of `fusepass_conv1d_bwd` that has set its flag, with no product of an absent step."""
    if tl.load(flags + tl.program_id(0)) == 0:
        return
    call = x, weight, bias, dy, length, outputs, left
    origin, stretches, items, share = schedule
    part, block = tl.program_id(0) // config.blocks, tl.program_id(0) % config.blocks
    lane, place = runs.lanes(block, config)
    source, target, i, o, live = _pair(lane, config)
    zero = per_lane(tl.zeros([], tl.float32), config)
    rows = parts + part.to(tl.int64) * (config.taps + 1) * config.channels
    first, end = part * share, tl.minimum(part * share + share, items)
    if wanted.input:
        for item in range(first, end):
            batch, start = item // stretches, origin + runs.first_step(item % stretches, place, config)
            for step in range(config.steps):
                at, total = start + step * config.dilation, zero
                for k in range(config.taps):
                    time = at + left - k * config.dilation
                    tap = per_lane(runs.load_tap(weight, target, i, live, k, config), config)
                    more = tl.fma(tap, _dz_at(call, batch, lane, time, config), total)
                    total = tl.where(within(time, outputs), more, total)
                total = _sum_among(total, config.output_lanes, config.input_lanes)
                runs.store_step(dx, Row(batch, source, live & (o == 0)), at, length, total, config)
    if wanted.parameters:
        for k in range(config.taps):
            total, bias_sum = zero, zero
            for item in range(first, end):
                batch, start = item // stretches, origin + runs.first_step(item % stretches, place, config)
                for step in range(config.steps):
                    at = start + step * config.dilation
                    time = at + left - k * config.dilation
                    dz = _dz_at(call, batch, lane, time, config)
                    value = runs.load_step(x, Row(batch, source, live), at, length, config)
                    more = runs.add_product(total, value, dz, at, length, config)
                    total, bias_sum = tl.where(within(time, outputs), more, total), bias_sum + dz
                    if not config.skips_padding:  # its zeros count, also where no run reaches them
                        dz = _dz_at(call, batch, lane, at + left - wanted.bias_tap * config.dilation, config)
                        total += tl.where(within(at + (k - wanted.bias_tap) * config.dilation, length), 0.0, 0.0 * dz)
            _store_sums(rows + k * config.channels, (total,), block, config)
            if k == wanted.bias_tap:
                _store_sums(rows + config.taps * config.channels, (bias_sum,), block, config)


@triton.jit
def _dz_at(call, batch, lane, time, config: tl.constexpr):
    """dz at one step, or zero if there is none at this time."""
    x, weight, bias, dy, length, outputs, left = call
    source, target, i, _, live = _pair(lane, config)
    dz = runs.load_step(dy, Row(batch, target, live), time, outputs, config)
    if config.silu:
        z = runs.load_bias(bias, target, live & (i == 0), config)
        for k in range(config.taps):
            at = time - left + k * config.dilation
            value = runs.load_step(x, Row(batch, source, live), at, length, config)
            z = runs.add_product(z, runs.load_tap(weight, target, i, live, k, config), value, at, length, config)
        dz = _silu_bwd(dz, _sum_among(z, config.input_lanes, 1), live & within(time, outputs))
    return dz


@triton.jit(do_not_specialize=["count"])
def fusepass_conv1d_wgrad_reduce(
    parts, dweight, dbias, count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, config: tl.constexpr
):
    """Adds up the programs' partial sums [count, K + 1, channels] into dweight and dbias."""
    k, lane = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        part = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (part < count) & (lane < config.channels)[None, :]
        totals += tl.load(parts + (part * (config.taps + 1) + k) * config.channels + lane[None, :], inside, 0.0)
    total = tl.sum(totals, 0)
    _, target, i, _, live = _pair(lane, config)
    if k < config.taps:
        at = (target.to(tl.int64) * config.inputs + i) * config.taps + (config.taps - 1 - k if config.flipped else k)
        tl.store(dweight + at, total.to(dweight.dtype.element_ty), live)
    elif config.biased:
        tl.store(dbias + target, total.to(dbias.dtype.element_ty), live & (i == 0))


@planned
def backward(
    plan: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int, order: tuple[int, ...], for_parameters: bool
) -> list[Buffer]:
    """Gives dx in this `order`, unless that is empty, and then perhaps dweight and dbias. The last buffer is dy."""
    x, *parameters, dy = buffers
    gradients = [plan.empty(x.shape, x.meta.dtype, dense_strides(x.shape, order))] if order else []
    x, given, dx = (time_last(buffer, spec) for buffer in (x, dy, gradients[0] if order else x))
    dy = staging_buffer(plan, given, x, parameters[0], spec)
    launch_reorder(plan, given, dy)
    config, tiles = configure(x, parameters, dy, spec, left, backward=True)
    weight, bias, length, outputs = parameters[0], parameters[-1], x.shape[2], dy.shape[2]

    # The runs must reach all of x, and all of dy as the bias's tap sees it.
    wanted = Wanted(bool(order), for_parameters, bias_tap=min(max(left // config.dilation, 0), config.taps - 1))
    lead = left - wanted.bias_tap * config.dilation
    origin = min(0, -lead) // _ORIGIN_UNIT.value * _ORIGIN_UNIT.value
    stretches = config.stretches(max(length, outputs - lead) - origin)
    items = x.shape[0] * stretches
    share = max(1, min(triton.cdiv(items * config.blocks, tiles.programs), items))
    schedule, count = Schedule(*unspecialized((origin, stretches, items, share))), triton.cdiv(items, share)
    grid, part_size = [count * config.blocks], (config.taps + 1) * config.channels * for_parameters
    parts, flags = plan.vectors((count * part_size, torch.float32), (grid[0], torch.int8))

    X, DY, DX = access(x, tiles, config), access(dy, tiles, config, -left), access(dx, tiles, config)
    tensors = strided(x), weight, bias, strided(dy), strided(dx), parts, flags
    arguments = *tensors, length, outputs, -left - DY.phase, schedule
    options = {"num_warps": tiles.warps, "maxnreg": tiles.registers}
    plan.launch(fusepass_conv1d_bwd, grid, *arguments, X, DY, DX, wanted, config, **options)
    any_x, any_dy, any_dx = (Strided(buffer, *unspecialized(buffer.strides)) for buffer in (x, dy, dx))
    arguments = any_x, weight, bias, any_dy, any_dx, parts, flags, length, outputs, left, schedule
    plan.launch(fusepass_conv1d_bwd_nonfinite, grid, *arguments, wanted, config, num_warps=tiles.warps)
    if for_parameters:
        sums = [plan.empty(buffer.shape, buffer.meta.dtype) for buffer in parameters]
        columns = min(256 if count <= 8 else 32, triton.next_power_of_2(config.channels))
        grid = [triton.cdiv(config.channels, columns), config.taps + config.biased]
        plan.launch(
            fusepass_conv1d_wgrad_reduce, grid, parts, sums[0], sums[-1], count, 2048 // columns, columns, config
        )
        gradients += sums
    return gradients
