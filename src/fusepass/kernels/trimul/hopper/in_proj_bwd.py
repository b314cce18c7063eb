"""From da, db and the gradient of the output gate's logits to x's gradient in one pass, in bf16:

    d_value = da · mask · σ        d_gate = d_value · value · (1 − σ)        and likewise from db
    dx = norm's backward of Σ gradient · W over the five layers, plus what is `added`

It multiplies by the packed weights, which have γ folded in. `unfold` has what that means for the parameters' gradients.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma_wait

from fusepass.kernels.hopper.layouts import columns_layout, rows_layout, sums_layout, zeros
from fusepass.kernels.runtime.triton_compat import barrier
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.hopper.layer_norm import normalized, through_norm
from fusepass.kernels.trimul.hopper.layouts import FLAT, SWIZZLED, in_shared, run_of, to_bf16, transposed_in_order
from fusepass.kernels.trimul.hopper.resident import (
    as_operand,
    keep_weights,
    new_layer,
    new_ready,
    share_weights,
    start_backward,
    start_product,
)
from fusepass.kernels.trimul.hopper.staging import TOKENS, copy_planes, locate_runs, prefetch_tokens
from fusepass.kernels.trimul.layer_norm import norm_factor
from fusepass.kernels.trimul.mma import ROWS
from fusepass.kernels.trimul.tiles import load_channels, store_channels

_CHANNELS = gl.constexpr(ROWS.value // 2)  # of a or b, in one block of packed rows
_AHEAD = gl.constexpr(4)  # blocks of da and db on their way


@gluon.jit
def _copy_block(staged, da, db, index, block, end, area, CFG: gl.constexpr):
    """Starts the copy of one block of da or db. A block past the last is in the warpgroup's next tile."""
    BLOCKS: gl.constexpr = CFG.side_rows // ROWS
    index += block // (2 * BLOCKS) * 2 * gl.num_programs(0)
    if index < end:
        planes = gl.where(block // BLOCKS % 2 == 0, da, db)
        copy_planes(staged.index(block % _AHEAD), planes, index, block % BLOCKS * _CHANNELS, area, CFG.hidden.size, 2)
    async_copy.commit_group()


@gluon.jit
def _halves(both):
    """A side's layer and its gate, from [TOKENS, ROWS] in which they alternate in columns of eight."""
    value, gate = both.reshape(TOKENS, ROWS // 16, 2, 8).permute(0, 1, 3, 2).reshape(TOKENS, _CHANNELS, 2).split()
    HALF: gl.constexpr = sums_layout(_CHANNELS)
    return gl.convert_layout(value, HALF, assert_trivial=True), gl.convert_layout(gate, HALF, assert_trivial=True)


@gluon.jit
def _gate_backward(raw, biases, gradient, mask, CFG: gl.constexpr):
    """The gradient of one block's `raw` product, in the same columns."""
    value, logit = _halves(raw)
    value_bias, gate_bias = _halves(gl.zeros_like(raw) + biases[None, :])
    gate = sigmoid_of_exponent(logit * NEGATIVE_LOG2E + gate_bias)
    gradient = gradient.to(gl.float32) * mask[:, None]
    if CFG.select:
        gradient = gl.where(mask[:, None] == 0.0, 0.0, gradient)
    gradient *= gate
    both = gl.join(gradient, gradient * (value + value_bias) * (1.0 - gate))
    return both.reshape(TOKENS, ROWS // 16, 8, 2).permute(0, 1, 3, 2).reshape(TOKENS, ROWS)


@gluon.jit
def _tiles_backward(
    da, db, d_logits, x, eps, added, weights, table, normed, d_sides, dx, sides, wg, ready,
    batch, n, pitch, area, start, end, skipped, GROUP: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """One warpgroup's work. The weights leave no shared memory for x and `d_logits`, which wait in L2."""
    C: gl.constexpr = CFG.dim.size
    SIDES: gl.constexpr = 2 * CFG.side_rows
    BLOCKS: gl.constexpr = SIDES // ROWS
    RUN: gl.constexpr = run_of(x.data.dtype)
    staged = gl.allocate_shared_memory(wg.dtype, [_AHEAD, _CHANNELS, TOKENS], SWIZZLED)
    first, step = start + gl.program_id(0) + GROUP * gl.num_programs(0), 2 * gl.num_programs(0)
    prefetch_tokens(x, first, end, n, pitch, C)
    for early in range(_AHEAD):
        _copy_block(staged, da, db, first, early, end, area, CFG)
    keep_weights(sides, weights, GROUP, 2, 2, RUN)
    keep_weights(wg, weights + CFG.gate_row * C, GROUP, 2, 8, RUN)
    biases = in_shared(gl.load(table + CFG.bias_at + gl.arange(0, SIDES, FLAT)), ROWS)
    share_weights(ready)

    for index in range(first, end, step):
        channels, whole = locate_runs(index, n, pitch, C, RUN)
        rows, tile = locate_runs(index, n, pitch, ROWS, 8)
        tokens = gl.arange(0, TOKENS, rows_layout(_CHANNELS))
        masks = table + CFG.planes_at + gl.cast(index, gl.int64) * TOKENS + tokens
        left, right = gl.load(masks), gl.load(masks + (CFG.masks - 1) * batch.to(gl.int64) * area)
        z = load_channels(x, whole, channels, C)
        gradients = ()
        for block in gl.static_range(C // ROWS):
            gradients += (load_channels(d_logits, tile, block * ROWS + rows, C),)
        chunks, _, squares = normalized((z.to(gl.float32),), eps, whole.valid, RUN == 4, gl.constexpr(CFG.dim), CFG)
        z = to_bf16(chunks[0])
        total, operands = zeros(C), ()
        for block in gl.static_range(C // ROWS):
            total, operand = start_backward(total, gradients[block], wg, block, 8)
            operands += (operand,)
        if normed is not None:
            store_channels(normed - skipped.to(gl.int64) * C, whole, channels, z, C)
        total = warpgroup_mma_wait(0, (total,) + operands)[0]

        operand = as_operand(z, wg, RUN)
        for block in range(BLOCKS):
            raw = start_product(operand, sides, block)
            async_copy.wait_group(_AHEAD - 1)
            barrier()
            gradient = staged.index(block % _AHEAD).permute((1, 0)).load(sums_layout(_CHANNELS))
            barrier()
            _copy_block(staged, da, db, index, block + _AHEAD, end, area, CFG)
            if block == BLOCKS - 1:  # any sooner is slower
                prefetch_tokens(x, index + step, end, n, pitch, C)
                prefetch_tokens(d_logits, index + step, end, n, pitch, C)
                if added is not None:
                    prefetch_tokens(added, index, end, n, pitch, C)
            bias, mask = biases.index(block).load(columns_layout(ROWS)), gl.where(block < BLOCKS // 2, left, right)
            both = _gate_backward(warpgroup_mma_wait(0, (raw,)), bias, gradient, mask, CFG)
            both = transposed_in_order(to_bf16(both), 8)
            adding = start_backward(total, both, sides, block, 8)
            if d_sides is not None:
                store_channels(d_sides - skipped.to(gl.int64) * SIDES, tile, block * ROWS + rows, both, SIDES)
            total = warpgroup_mma_wait(0, adding)[0]

        if added is not None:
            other = load_channels(added, whole, channels, C)
        factor = norm_factor(squares, eps, whole.valid, gl.constexpr(CFG.dim), CFG)
        result = through_norm(transposed_in_order(total, RUN), z, factor)
        store_channels(dx, whole, channels, result if added is None else result + other.to(gl.float32), C)


@gluon.jit(do_not_specialize=["batch", "n", "pitch", "start", "end", "skipped"])
def fusepass_trimul_in_bwd_sm90(
    da, db, d_logits, x, eps, added, weights, table, normed, d_sides, dx, batch, n, pitch, area, start, end, skipped,
    CFG: gl.constexpr,
):  # fmt: skip
    """The tiles from `start` to `end`, before which `skipped` pairs lie.

    `normed` and `d_sides` hold those tiles' pairs for the layers' gradients, or are None.
    `normed` is LN(x) without γ and β. `d_sides` has packed row r in column `spread(r, 8)`.
    """
    sides, wg = new_layer(weights, 2 * CFG.side_rows, CFG.dim.size), new_layer(weights, CFG.dim.size, CFG.dim.size)
    ready = new_ready(2)
    gl.warp_specialize(
        [
            (_tiles_backward, (
                da, db, d_logits, x, eps, added, weights, table, normed, d_sides, dx, sides, wg, ready,
                batch, n, pitch, area, start, end, skipped, group, CFG,
            ))
            for group in (0, 1)
        ],
        [4],
        [248],
    )  # fmt: skip
