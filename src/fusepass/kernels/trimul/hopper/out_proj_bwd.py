"""From dy to t's gradient in one pass, for (LN(t) Wo) · σ(LN(x) Wg) in bf16:

    d_update = dy · keep · σ        d_logits = d_update · update · (1 − σ)        dt = norm's backward of d_update Wo

It multiplies by the packed weights, which have γ folded in. `unfold` has what that means for the parameters' gradients.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusepass.kernels.hopper.layouts import sums_layout, zeros
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret
from fusepass.kernels.sigmoid import NEGATIVE_LOG2E, sigmoid_of_exponent
from fusepass.kernels.trimul.hopper.layer_norm import normalized, through_norm
from fusepass.kernels.trimul.hopper.layouts import (
    FLAT,
    SWIZZLED,
    anew,
    column,
    in_runs,
    in_shared,
    in_spread_order,
    to_bf16,
    transposed_in_order,
)
from fusepass.kernels.trimul.hopper.resident import (
    as_operand,
    keep_weights,
    new_layer,
    new_ready,
    share_weights,
    start_product,
)
from fusepass.kernels.trimul.hopper.staging import (
    TOKENS,
    copy_planes,
    copy_tokens,
    lines,
    locate_runs,
    new_tokens,
    plane_pointers,
    prefetch_tokens,
)
from fusepass.kernels.trimul.layer_norm import norm_factor
from fusepass.kernels.trimul.mma import ROWS, output_weights
from fusepass.kernels.trimul.out_proj import load_keep
from fusepass.kernels.trimul.tiles import store_channels


@gluon.jit
def _copy_tile(staged_t, staged_x, t, x, index, tiles, n, pitch, area):
    """Starts the copy of a tile of t and of x, if it exists."""
    if index < tiles:
        copy_planes(staged_t, t, index, 0, area, staged_t.shape[0], 8)
        copy_tokens(staged_x, x, index, n, pitch)
    async_copy.commit_group()


@gluon.jit
def _as_bf16(staged, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """A tile's shared memory as all the bf16 blocks of this shape that fit."""
    SIZE: gl.constexpr = staged.shape[0] * staged.shape[1] * staged.dtype.primitive_bitwidth // 16
    return reinterpret(staged, gl.bfloat16, [SIZE // (HEIGHT * WIDTH), HEIGHT, WIDTH], SWIZZLED)


@gluon.jit
def _through_gate(
    staged_dy, z, values, wo, wg, biases, keep, d_update, d_logits, index, n, pitch,
    KEEP_BY_CHANNEL: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """Stores a tile of `d_logits` and of `d_update`. Gives the latter in blocks, in dy's shared memory."""
    C: gl.constexpr = CFG.dim.size
    BLOCK: gl.constexpr = in_runs(ROWS, 8)
    dy_blocks = reinterpret(staged_dy, staged_dy.dtype, [C // ROWS, TOKENS, ROWS], staged_dy.layout)
    kept = _as_bf16(staged_dy, TOKENS, ROWS)
    rows, tile = locate_runs(index, n, pitch, ROWS, 8)
    out_biases, gate_biases = biases
    for block in range(C // ROWS):
        own = block * ROWS + rows
        factor = 1.0 if keep is None else load_keep(keep, tile, own, KEEP_BY_CHANNEL, CFG)
        gate, update = start_product(z, wg, block), start_product(values, wo, block)
        gradient = dy_blocks.index(block).permute((1, 0)).load(BLOCK)
        gate = transposed_in_order(warpgroup_mma_wait(1, (gate,)), 8)
        gate = sigmoid_of_exponent(gate * NEGATIVE_LOG2E + column(gate_biases, block, BLOCK))
        update = transposed_in_order(warpgroup_mma_wait(0, (update,)), 8) + column(out_biases, block, BLOCK)
        gradient = gradient.to(gl.float32) * factor * gate
        store_channels(d_logits, tile, own, gradient * update * (1.0 - gate), C)
        gradient = to_bf16(gradient)
        if d_update is not None:
            store_channels(d_update, tile, own, gradient, C)
        barrier()
        kept.index(block).store(in_spread_order(gradient.permute(1, 0), 8))
    fence_async_shared()
    barrier()
    return kept


@gluon.jit
def _store_dt(dt, staged_dy, gradient, index, area):
    """Stores a tile in planes, by way of dy's shared memory."""
    H: gl.constexpr = gradient.shape[0]
    passing = _as_bf16(staged_dy, H, TOKENS).index(0)
    barrier()
    passing.permute((1, 0)).store(in_spread_order(gradient.to(passing.dtype).permute(1, 0), 8))
    barrier()
    gl.store(plane_pointers(dt, index, 0, area, H, H, 8), passing.load(lines(8)))


@gluon.jit
def _tiles_backward(
    dy, t, eps, x, x_eps, keep, weights, table, normed, d_update, d_logits, dt, wo, wg, ready, tiles, n, pitch, area,
    GROUP: gl.constexpr, KEEP_BY_CHANNEL: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """One warpgroup's work. t and x are copied a tile ahead, and dy while they are normalised."""
    DIM: gl.constexpr = CFG.dim
    HIDDEN: gl.constexpr = CFG.hidden
    C: gl.constexpr = DIM.size
    H: gl.constexpr = HIDDEN.size
    staged_t = gl.allocate_shared_memory(wo.dtype, [H, TOKENS], SWIZZLED)
    staged_x, staged_dy = new_tokens(x, C), new_tokens(dy, C)
    first, step = gl.program_id(0) + GROUP * gl.num_programs(0), 2 * gl.num_programs(0)
    _copy_tile(staged_t, staged_x, t, x, first, tiles, n, pitch, area)
    keep_weights(wo, output_weights(weights, CFG), GROUP, 2, 8, 8)
    keep_weights(wg, weights + CFG.gate_row * C, GROUP, 2, 8, 2)
    pointers = table + CFG.bias_at + gl.arange(0, C, FLAT)
    biases = in_shared(gl.load(pointers + CFG.output_row), ROWS), in_shared(gl.load(pointers + CFG.gate_row), ROWS)
    share_weights(ready)

    for index in range(first, tiles, step):
        barrier()
        copy_tokens(staged_dy, dy, index, n, pitch)
        async_copy.commit_group()
        async_copy.wait_group(1)
        barrier()
        z, valid = staged_x.permute((1, 0)).load(in_runs(C, 2)), locate_runs(index, n, pitch, C, 2)[1].valid
        z = as_operand(normalized((z.to(gl.float32),), x_eps, valid, z.dtype == gl.float32, DIM, CFG)[0][0], wg, 2)
        barrier()
        values = transposed_in_order(staged_t.permute((1, 0)).load(sums_layout(H)), 8)
        barrier()
        _copy_tile(staged_t, staged_x, t, x, index + step, tiles, n, pitch, anew(area))
        hidden, tile = locate_runs(index, n, pitch, H, 8)
        chunks, _, squares = normalized((values.to(gl.float32),), eps, tile.valid, False, HIDDEN, CFG)
        values = as_operand(to_bf16(chunks[0]), wo, 8)
        async_copy.wait_group(1)
        barrier()

        kept = _through_gate(
            staged_dy, z, values, wo, wg, biases, keep, d_update, d_logits, index, n, pitch, KEEP_BY_CHANNEL, CFG
        )
        total = zeros(H)
        for block in gl.static_range(C // ROWS):
            total = warpgroup_mma(kept.index(block), wo.index(block), total, use_acc=block > 0, is_async=True)
        prefetch_tokens(dy, index + step, tiles, n, pitch, C)
        values = transposed_in_order(values, 8)
        if normed is not None:
            store_channels(normed, tile, hidden, values, H)
        total = transposed_in_order(warpgroup_mma_wait(0, (total,)), 8)
        total = through_norm(total, values, norm_factor(squares, eps, tile.valid, HIDDEN, CFG))
        _store_dt(dt, staged_dy, total, index, anew(area))


@gluon.jit(do_not_specialize=["tiles", "n", "pitch"])
def fusepass_trimul_out_bwd_sm90(
    dy, t, eps, x, x_eps, keep, weights, table, normed, d_update, d_logits, dt, tiles, n, pitch, area,
    KEEP_BY_CHANNEL: gl.constexpr, CFG: gl.constexpr,
):  # fmt: skip
    """`normed` and `d_update` are for Wo's gradient, or None. `normed` is LN(t) without γ and β."""
    wo, wg = new_layer(weights, CFG.dim.size, CFG.hidden.size), new_layer(weights, CFG.dim.size, CFG.dim.size)
    ready = new_ready(2)
    gl.warp_specialize(
        [
            (_tiles_backward, (
                dy, t, eps, x, x_eps, keep, weights, table, normed, d_update, d_logits, dt, wo, wg, ready,
                tiles, n, pitch, area, group, KEEP_BY_CHANNEL, CFG,
            ))
            for group in (0, 1)
        ],
        [4],
        [248],
    )  # fmt: skip
