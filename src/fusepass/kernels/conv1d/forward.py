"""The forward kernel and its launch. A lane's channel is one of the result's."""

from __future__ import annotations

import triton
import triton.language as tl

from fusepass.kernels.conv1d import plan, tuning
from fusepass.kernels.conv1d.runs import (
    filtered,
    first_step,
    lanes,
    multiple,
    read,
    read_bias,
    read_taps,
    repeated,
    write,
)
from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.conv1d.stepwise import add_product, any_not_finite, read_step, read_tap, write_step
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent


@triton.jit
def _times(run, factors):
    products = ()
    for step in tl.static_range(len(run)):
        products += (run[step] * factors[step],)
    return products


@triton.jit
def _has_a_tap_that_is_not_finite(weight, channel, P: tl.constexpr):
    total = tl.zeros_like(channel).to(tl.float32)
    for n in range(P.inputs * P.taps):
        total += read_tap(weight, channel, n // P.taps, channel < P.channels, n % P.taps, P)
    return any_not_finite(total)


@triton.jit
def _convolve_stepwise(
    x, weight, bias, y, before, after, length, outputs, left, batch, channel, start,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    live = channel < P.channels
    for step in range(P.steps):
        time, total = start + step * P.dilation, read_bias(bias, channel, live, P)
        for n in range(P.inputs * P.taps):
            member, k = n // P.taps, n % P.taps
            source, at = channel // P.outputs * P.inputs + member, time - left + k * P.dilation
            value = read_step(x, batch, source, live, at, length, P)
            if BEFORE is not None:
                value *= read_step(before, batch, source, live, at, length, P)
            total = add_product(total, read_tap(weight, channel, member, live, k, P), value, at, length, P)
        if P.silu:
            total *= sigmoid_of_exponent(total * NEGATIVE_LOG2E)
        if AFTER is not None:
            total *= read_step(after, batch, channel, live, time, outputs, P)
        write_step(y, batch, channel, live, time, outputs, total, P)


@triton.jit(do_not_specialize=["length", "outputs", "shift", "stretches"])
def fusepass_conv1d_fwd(
    x, weight, bias, y, before, after, length, outputs, shift, stretches,
    X: tl.constexpr, Y: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """The convolution, with its bias, activation and gates.

    The padding on the left is `shift + X.phase`. A gate whose access is None is absent.
    """
    program = tl.program_id(0)
    if P.along_time:
        stretch, block = program % stretches, program // stretches % P.blocks
    else:
        stretch, block = program // P.blocks % stretches, program % P.blocks
    batch = program // (stretches * P.blocks)
    channel, place = lanes(block, P)
    live = channel < P.channels
    start = first_step(stretch, place, P)
    totals = repeated(read_bias(bias, channel, live, P), P.steps)
    for member in range(P.inputs):
        source, begin = channel // P.outputs * P.inputs + member, start - multiple(shift, X.unit)
        run = read(x, batch, source, live, begin, length, -X.phase, P.steps + P.taps - 1, X, P)
        if BEFORE is not None:
            run = _times(run, read(before, batch, source, live, begin, length, -X.phase, len(run), BEFORE, P))
        taps, sums = read_taps(weight, channel, member, live, P), ()
        for step in tl.static_range(len(totals)):
            sums += (filtered(totals[step], taps, run, step, 1),)
        totals = sums
    if P.silu:
        gated = ()
        for step in tl.static_range(len(totals)):
            gated += (totals[step] * sigmoid_of_exponent(totals[step] * NEGATIVE_LOG2E),)
        totals = gated
    if AFTER is not None:
        totals = _times(totals, read(after, batch, channel, live, start, outputs, 0, P.steps, AFTER, P))
    write(y, batch, channel, live, start, outputs, totals, Y, P)
    if P.skips_padding:
        left, span = shift + X.phase, P.time_lanes * P.steps + (2 * P.steps + P.taps) * P.dilation
        earliest = first_step(stretch, 0, P) - left
        if (earliest < 0) | (earliest + span > length):  # it may reach the padding
            if _has_a_tap_that_is_not_finite(weight, channel, P):
                tl.debug_barrier()  # another thread may have written the same elements
                _convolve_stepwise(
                    x, weight, bias, y, before, after, length, outputs, left, batch, channel, start, BEFORE, AFTER, P
                )


@planned
def forward(program: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int, outputs: int, gap: int) -> Buffer:
    shape, strides = spec.result(buffers[0].shape[0], buffers[1].shape[0], outputs, gap)
    y = program.empty(shape, spec.dtype, strides)
    _launch(program, buffers, y, spec, left)
    return y


@planned
def forward_into(program: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int) -> Buffer:
    """Launches the forward into the last buffer."""
    _launch(program, buffers[:-1], buffers[-1], spec, left)
    return buffers[-1]


def _launch(program: LaunchPlan, operands: list[Buffer], y: Buffer, spec: Spec, left: int) -> None:
    x, y = plan.time_last(operands[0], spec), plan.time_last(y, spec)
    first_gate = len(operands) - len(spec.gates)
    gates = {side: plan.time_last(gate, spec) for side, gate in zip(spec.gates, operands[first_gate:], strict=True)}
    operands = [x, *operands[1:first_gate]]
    if not y.meta.numel():
        return
    task = plan.task(operands, y, spec)
    tiles = tuning.forward(task)
    P = plan.plan(operands, spec, task, tiles, y.shape[1], left)
    X, Y = plan.access(x, tiles, P, left), plan.access(y, tiles, P)
    before, after = gates.get("before"), gates.get("after")
    accesses = X, Y, *(gate and plan.gate_access(gate, tiles, P) for gate in (before, after))
    stretches = P.stretches(y.shape[2])
    tensors = plan.argument(x), operands[1], operands[-1], plan.argument(y)
    tensors += tuple(plan.argument(gate) if gate else 0 for gate in (before, after))
    numbers = x.shape[2], y.shape[2], left - X.phase, stretches
    programs = x.shape[0] * stretches * P.blocks
    program.launch(fusepass_conv1d_fwd, [programs], *tensors, *numbers, *accesses, P, num_warps=tiles.warps)
