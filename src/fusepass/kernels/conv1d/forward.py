"""The forward kernel and its launch: y = after · silu(bias + weight ∗ (before · x)). Both gates are optional.

x and before are [B, C, L], y and after [B, D, T]. A lane's channel is one of y's.
"""

import triton
import triton.language as tl

from fusepass.kernels.conv1d import runs
from fusepass.kernels.conv1d.config import access, configure, gate_access, strided, time_last
from fusepass.kernels.conv1d.reorder import launch_reorder, staging_buffer
from fusepass.kernels.conv1d.runs import Row
from fusepass.kernels.conv1d.spec import Spec
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent


@triton.jit(do_not_specialize=["length", "outputs", "shift", "stretches"])
def fusepass_conv1d_fwd(
    x, weight, bias, y, before, after, length, outputs, shift, stretches,
    X: tl.constexpr, Y: tl.constexpr, BEFORE: tl.constexpr, AFTER: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """One stretch of a block of channels. Each name in capitals is that tensor's `Access`, or None if it is absent.

    The padding on the left is `shift + X.phase`.
    """
    program = tl.program_id(0)
    if config.along_time:
        stretch, block = program % stretches, program // stretches % config.blocks
    else:
        stretch, block = program // config.blocks % stretches, program % config.blocks
    batch = program // (stretches * config.blocks)
    channel, place = runs.lanes(block, config)
    row = Row(batch, channel, channel < config.channels)
    start = runs.first_step(stretch, place, config)
    totals = runs.repeated(runs.load_bias(bias, channel, row.live, config), config.steps)
    for member in range(config.inputs):
        source = Row(batch, channel // config.outputs * config.inputs + member, row.live)
        begin = start - runs.multiple(shift, X.unit)
        run = runs.load_run(x, source, begin, length, -X.phase, config.steps + config.taps - 1, X, config)
        if BEFORE is not None:
            run = _times(run, runs.load_run(before, source, begin, length, -X.phase, len(run), BEFORE, config))
        taps, sums = runs.load_taps(weight, channel, member, row.live, config), ()
        for step in tl.static_range(len(totals)):
            sums += (runs.filtered(totals[step], taps, run, step, 1),)
        totals = sums
    if config.silu:
        gated = ()
        for step in tl.static_range(len(totals)):
            gated += (totals[step] * sigmoid_of_exponent(totals[step] * NEGATIVE_LOG2E),)
        totals = gated
    if AFTER is not None:
        totals = _times(totals, runs.load_run(after, row, start, outputs, 0, config.steps, AFTER, config))
    runs.store_run(y, row, start, outputs, totals, Y, config)
    if config.skips_padding:
        left = shift + X.phase
        span = config.time_lanes * config.steps + (2 * config.steps + config.taps) * config.dilation
        earliest = runs.first_step(stretch, 0, config) - left
        if (earliest < 0) | (earliest + span > length):  # it may reach the padding
            if runs.any_not_finite(totals[len(totals) - 1]):  # a tap that is not finite shows in every result
                tl.debug_barrier()  # another thread may have written the same elements
                _redo(x, weight, bias, y, before, after, length, outputs, left, row, start, BEFORE, AFTER, config)


@triton.jit
def _times(run, factors):
    products = ()
    for step in tl.static_range(len(run)):
        products += (run[step] * factors[step],)
    return products


@triton.jit
def _redo(
    x, weight, bias, y, before, after, length, outputs, left, row, start,
    BEFORE: tl.constexpr, AFTER: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """Computes the program's results again, one step at a time and with no product of the padding."""
    for step in range(config.steps):
        time, total = start + step * config.dilation, runs.load_bias(bias, row.channel, row.live, config)
        for n in range(config.inputs * config.taps):
            member, k = n // config.taps, n % config.taps
            source = Row(row.batch, row.channel // config.outputs * config.inputs + member, row.live)
            at = time - left + k * config.dilation
            value = runs.load_step(x, source, at, length, config)
            if BEFORE is not None:
                value *= runs.load_step(before, source, at, length, config)
            tap = runs.load_tap(weight, row.channel, member, row.live, k, config)
            total = runs.add_product(total, tap, value, at, length, config)
        if config.silu:
            total *= sigmoid_of_exponent(total * NEGATIVE_LOG2E)
        if AFTER is not None:
            total *= runs.load_step(after, row, time, outputs, config)
        runs.store_step(y, row, time, outputs, total, config)


@planned
def forward(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int, outputs: int, gap: int) -> Buffer:
    """Launches the forward into a new tensor."""
    shape, strides = spec.result(buffers[0].shape[0], buffers[1].shape[0], outputs, gap)
    y = plan.empty(shape, spec.dtype, strides)
    _launch(plan, buffers, y, spec, left)
    return y


@planned
def forward_into(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, left: int) -> Buffer:
    """Launches the forward into the last buffer."""
    _launch(plan, buffers[:-1], buffers[-1], spec, left)
    return buffers[-1]


def _launch(plan: LaunchPlan, operands: list[Buffer], result: Buffer, spec: Spec, left: int) -> None:
    if not result.meta.numel():
        return
    first_gate = len(operands) - len(spec.gates)
    x, parameters, result = time_last(operands[0], spec), operands[1:first_gate], time_last(result, spec)
    y = staging_buffer(plan, result, x, parameters[0], spec)
    given = {side: time_last(gate, spec) for side, gate in zip(spec.gates, operands[first_gate:], strict=True)}
    gates = given.get("before"), given.get("after")
    config, tiles = configure(x, parameters, y, spec, left, backward=False)
    X, Y = access(x, tiles, config, left), access(y, tiles, config)
    accesses = X, Y, *(gate and gate_access(gate, tiles, config) for gate in gates)
    tensors = strided(x), parameters[0], parameters[-1], strided(y), *(strided(gate) if gate else 0 for gate in gates)
    stretches = config.stretches(y.shape[2])
    numbers = x.shape[2], y.shape[2], left - X.phase, stretches
    grid = [x.shape[0] * stretches * config.blocks]
    plan.launch(fusepass_conv1d_fwd, grid, *tensors, *numbers, *accesses, config, num_warps=tiles.warps)
    launch_reorder(plan, y, result)
