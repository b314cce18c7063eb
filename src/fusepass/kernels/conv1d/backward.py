"""The backward kernels and their launch. With z the convolution and dz = dy · silu′(z):

    dx[s] = Σk weight[k] · dz[s + left − k]      dweight[k] = Σs x[s] · dz[s + left − k]      dbias = Σt dz[t]

One pass reads x and dy, computes z again, writes dx, and leaves each program's part of the two sums. A second kernel
ends at once unless that met an inf or a NaN, and a small third adds the parts in a fixed order. A lane's channel is a
pair of an input and an output of one group.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import float32

from fusepass._torch.strides import dense_strides
from fusepass.kernels.conv1d import plan, tuning
from fusepass.kernels.conv1d.runs import (
    filtered,
    first_step,
    joined,
    lanes,
    multiple,
    read,
    read_bias,
    read_taps,
    repeated,
    spread,
    within,
    write,
)
from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.conv1d.stepwise import add_product, any_not_finite, read_step, read_tap, write_step
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.runtime.launcher import unspecialized
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent

_ORIGIN_UNIT = tl.constexpr(8)  # no access has a larger one
# Up to so many taps, dweight leaves out the products of absent steps of dz. With more that would triple the time.
_GUARDED_TAPS = tl.constexpr(8)


@dataclass(frozen=True)
class Wanted:
    input: bool
    parameters: bool
    bias_tap: int  # dbias adds up the dz that this tap meets


@triton.jit
def _pair(lane, P: tl.constexpr):
    """The input's channel and the output's, their places in the group, and whether the pair exists."""
    group = lane // (P.input_lanes * P.output_lanes)
    i, o = lane % P.input_lanes, lane // P.input_lanes % P.output_lanes
    live = lane < P.channels
    if P.inputs < P.input_lanes or P.outputs < P.output_lanes:
        live &= (i < P.inputs) & (o < P.outputs)
    if P.input_lanes * P.output_lanes == 1:
        source, target, i, o = lane, lane, 0, 0
    else:
        source, target = group * P.inputs + i, group * P.outputs + o
    return source, target, i, o, live


@triton.jit
def _sum_among(value, COUNT: tl.constexpr, APART: tl.constexpr):
    """Every lane gets the sum over `COUNT` lanes that lie `APART`."""
    if COUNT > 1:
        grouped = tl.reshape(value, [value.shape[0] // (COUNT * APART), COUNT, APART])
        value = tl.reshape(tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape), value.shape)
    return value


@triton.jit
def _store_sums(rows, sums, block, P: tl.constexpr):
    """Adds up the lanes that share a channel, and gives each of `sums` a row."""
    CHANNELS: tl.constexpr = P.channel_lanes
    TIMES: tl.constexpr = P.time_lanes
    COUNT: tl.constexpr = len(sums)
    WIDTH: tl.constexpr = triton.next_power_of_2(COUNT)
    tile = joined(sums + sums, 0, WIDTH, tl.float32)
    if P.along_time:
        tile = tl.sum(tl.reshape(tile, [CHANNELS, TIMES, WIDTH]), 1)
    else:
        tile = tl.sum(tl.reshape(tile, [TIMES, CHANNELS, WIDTH]), 0)
    column, row = block * CHANNELS + tl.arange(0, CHANNELS)[:, None], tl.arange(0, WIDTH)[None, :]
    tl.store(rows + row.to(tl.int64) * P.channels + column, tile, (column < P.channels) & (row < COUNT))


@triton.jit
def _through_silu_at(dy, z, exists):
    gate = sigmoid_of_exponent(z * NEGATIVE_LOG2E)
    return tl.where(exists, dy * gate * (1.0 + z * (1.0 - gate)), 0.0)


@triton.jit
def _through_silu(dy, exists, around, taps, offset, live, P: tl.constexpr):
    """dz, from the x `around` the same steps."""
    dz = ()
    for step in tl.static_range(len(dy)):
        z = _sum_among(filtered(offset, taps, around, step, 1), P.input_lanes, 1)
        dz += (_through_silu_at(dy[step], z, live & exists[step]),)
    return dz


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


@triton.jit(do_not_specialize=["length", "outputs", "shift", "origin", "stretches", "items", "share"])
def fusepass_conv1d_bwd(
    x, weight, bias, dy, dx, parts, length, outputs, shift, origin, stretches, items, share,
    X: tl.constexpr, DY: tl.constexpr, DX: tl.constexpr, W: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """dx, and each program's partial sums of dweight and dbias.

    An item is one stretch of one sequence, and a program takes `share` of them. Runs start at `origin`.
    """
    BACK: tl.constexpr = P.taps - 1
    part, block = tl.program_id(0) // P.blocks, tl.program_id(0) % P.blocks
    lane, place = lanes(block, P)
    source, target, i, o, live = _pair(lane, P)
    taps, offset = read_taps(weight, target, i, live, P), read_bias(bias, target, live & (i == 0), P)
    zero = spread(tl.zeros([], tl.float32), P)
    tap_sums, bias_sum = repeated(zero, P.taps), zero
    for item in range(part * share, tl.minimum(part * share + share, items)):
        batch = item // stretches
        start = multiple(origin, _ORIGIN_UNIT) + first_step(item % stretches, place, P)
        begin, exists = start - multiple(shift, DY.unit), ()
        dz = read(dy, batch, target, live, begin, outputs, -DY.phase - BACK, P.steps + BACK, DY, P)
        for step in tl.static_range(len(dz)):
            exists += (within(begin + (step - DY.phase - BACK) * P.dilation, outputs),)
        if P.silu:
            around = read(x, batch, source, live, start, length, -BACK, P.steps + 2 * BACK, X, P)
            own, dz = around[BACK : BACK + P.steps], _through_silu(dz, exists, around, taps, offset, live, P)
        elif W.parameters:
            own = read(x, batch, source, live, start, length, 0, P.steps, X, P)
        if W.input:
            results = ()
            for step in tl.static_range(len(dz) - BACK):
                results += (_sum_among(filtered(zero, taps, dz, step + BACK, -1), P.output_lanes, P.input_lanes),)
            write(dx, batch, source, live & (o == 0), start, length, results, DX, P)
        if W.parameters:
            tap_sums = _with_products(tap_sums, own, dz, exists)
            for step in tl.static_range(len(own)):
                bias_sum += dz[step + BACK - W.bias_tap]
    if W.parameters:
        rows = parts + part.to(tl.int64) * (P.taps + 1) * P.channels
        _store_sums(rows, tap_sums, block, P)
        _store_sums(rows + P.taps * P.channels, (bias_sum,), block, P)


@triton.jit
def _dz_at(call, batch, lane, time, P: tl.constexpr):
    x, weight, bias, dy, length, outputs, left = call
    source, target, i, _, live = _pair(lane, P)
    dz = read_step(dy, batch, target, live, time, outputs, P)
    if P.silu:
        z = read_bias(bias, target, live & (i == 0), P)
        for k in range(P.taps):
            at = time - left + k * P.dilation
            value = read_step(x, batch, source, live, at, length, P)
            z = add_product(z, read_tap(weight, target, i, live, k, P), value, at, length, P)
        dz = _through_silu_at(dz, _sum_among(z, P.input_lanes, 1), live & within(time, outputs))
    return dz


@triton.jit(do_not_specialize=["length", "outputs", "left", "origin", "stretches", "items", "share"])
def fusepass_conv1d_bwd_nonfinite(
    x, weight, bias, dy, dx, parts, length, outputs, left, origin, stretches, items, share,
    W: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Redoes a program of `fusepass_conv1d_bwd` if a tap or a sum is not finite.

    It takes no product of an absent step.
    """
    call = x, weight, bias, dy, length, outputs, left
    part, block = tl.program_id(0) // P.blocks, tl.program_id(0) % P.blocks
    lane, place = lanes(block, P)
    source, target, i, o, live = _pair(lane, P)
    zero = spread(tl.zeros([], tl.float32), P)
    rows, probe = parts + part.to(tl.int64) * (P.taps + 1) * P.channels, zero
    for k in range(P.taps):
        probe += read_tap(weight, target, i, live, k, P)
    if W.parameters:
        for k in range(P.taps + 1):
            probe += tl.load(rows + k * P.channels + spread(lane, P), spread(live, P), 0.0)
    if not any_not_finite(probe):
        return
    first, end = part * share, tl.minimum(part * share + share, items)
    if W.input:
        for item in range(first, end):
            batch, start = item // stretches, origin + first_step(item % stretches, place, P)
            for step in range(P.steps):
                at, total = start + step * P.dilation, zero
                for k in range(P.taps):
                    time = at + left - k * P.dilation
                    tap = spread(read_tap(weight, target, i, live, k, P), P)
                    more = tl.fma(tap, _dz_at(call, batch, lane, time, P), total)
                    total = tl.where(within(time, outputs), more, total)
                total = _sum_among(total, P.output_lanes, P.input_lanes)
                write_step(dx, batch, source, live & (o == 0), at, length, total, P)
    if W.parameters:
        for k in range(P.taps):
            total, bias_sum = zero, zero
            for item in range(first, end):
                batch, start = item // stretches, origin + first_step(item % stretches, place, P)
                for step in range(P.steps):
                    at = start + step * P.dilation
                    time = at + left - k * P.dilation
                    dz = _dz_at(call, batch, lane, time, P)
                    more = add_product(total, read_step(x, batch, source, live, at, length, P), dz, at, length, P)
                    total, bias_sum = tl.where(within(time, outputs), more, total), bias_sum + dz
                    if not P.skips_padding:  # its zeros count, also where no run reaches them
                        dz = _dz_at(call, batch, lane, at + left - W.bias_tap * P.dilation, P)
                        total += tl.where(within(at + (k - W.bias_tap) * P.dilation, length), 0.0, 0.0 * dz)
            _store_sums(rows + k * P.channels, (total,), block, P)
            if k == W.bias_tap:
                _store_sums(rows + P.taps * P.channels, (bias_sum,), block, P)


@triton.jit(do_not_specialize=["count"])
def fusepass_conv1d_wgrad_reduce(
    parts, dweight, dbias, count, ROWS: tl.constexpr, COLUMNS: tl.constexpr, P: tl.constexpr
):
    """Adds up the programs' partial sums into dweight and dbias."""
    k, lane = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, count, ROWS):
        part = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (part < count) & (lane < P.channels)[None, :]
        totals += tl.load(parts + (part * (P.taps + 1) + k) * P.channels + lane[None, :], inside, 0.0)
    total = tl.sum(totals, 0)
    _, target, i, _, live = _pair(lane, P)
    if k < P.taps:
        at = (target.to(tl.int64) * P.inputs + i) * P.taps + (P.taps - 1 - k if P.flipped else k)
        tl.store(dweight + at, total.to(dweight.dtype.element_ty), live)
    elif P.biased:
        tl.store(dbias + target, total.to(dbias.dtype.element_ty), live & (i == 0))


@planned
def backward(
    program: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int, order: tuple[int, ...], parameters: bool
) -> list[Buffer]:
    """The last buffer is dy. Gives dx in this `order`, unless it is empty, and then perhaps dweight and dbias."""
    x, *learned, dy = buffers
    gradients = [program.empty(x.shape, x.meta.dtype, dense_strides(x.shape, order))] if order else []
    x, dy, dx = (plan.time_last(buffer, spec) for buffer in (x, dy, gradients[0] if order else x))
    operands = [x, *learned]
    task = plan.task(operands, dy, spec)
    tiles = tuning.backward(task)
    P = plan.plan(operands, spec, task, tiles, x.shape[1] // task.inputs * task.pairs, left)

    # The runs must reach all of x, and all of dy as the bias's tap sees it.
    tap = min(max(left // P.dilation, 0), P.taps - 1)
    lead = left - tap * P.dilation
    origin = min(0, -lead) // _ORIGIN_UNIT.value * _ORIGIN_UNIT.value
    stretches = P.stretches(max(x.shape[2], dy.shape[2] - lead) - origin)
    items = x.shape[0] * stretches
    share = max(1, min(triton.cdiv(items * P.blocks, tiles.programs), items))
    count = triton.cdiv(items, share)
    parts = program.empty((count, P.taps + 1, P.channels), float32) if parameters else x

    X, DY, DX = (plan.access(buffer, tiles, P, pad) for buffer, pad in ((x, 0), (dy, -left), (dx, 0)))
    tensors = plan.argument(x), learned[0], learned[-1], plan.argument(dy), plan.argument(dx)
    numbers = x.shape[2], dy.shape[2], -left - DY.phase, origin, stretches, items, share
    wanted = Wanted(bool(order), parameters, tap)
    options = {"num_warps": tiles.warps, "maxnreg": tiles.registers}
    program.launch(fusepass_conv1d_bwd, [count * P.blocks], *tensors, parts, *numbers, X, DY, DX, wanted, P, **options)
    x_again, dy_again, dx_again = ((buffer, *unspecialized(buffer.strides)) for buffer in (x, dy, dx))
    again = x_again, learned[0], learned[-1], dy_again, dx_again, parts, *numbers[:2], left, *numbers[3:], wanted, P
    program.launch(fusepass_conv1d_bwd_nonfinite, [count * P.blocks], *again, num_warps=tiles.warps)
    if parameters:
        sums = [program.empty(buffer.shape, buffer.meta.dtype) for buffer in learned]
        columns = min(256 if count <= 8 else 32, triton.next_power_of_2(P.channels))
        grid = triton.cdiv(P.channels, columns), P.taps + P.biased
        program.launch(fusepass_conv1d_wgrad_reduce, grid, parts, sums[0], sums[-1], count, 2048 // columns, columns, P)
        gradients += sums
    return gradients
