"""x's gradient and the workspace, as the portable `fusepass_mlp_bwd` and `fusepass_projections_bwd`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, left_layout, new_tiles, zeros
from fusepass.kernels.mlp.hopper.tiles import (
    LINES,
    SLICE,
    SLICES,
    TOKENS,
    indices,
    load_slice,
    new_tile,
    prefetch,
    read_slice,
    slice_tokens,
    write_slice,
)
from fusepass.kernels.mlp.hopper.weights import CHUNK, as_left, new_weights, produce, start_layers, start_transposed
from fusepass.kernels.mlp.layers import hidden_backward, kept, with_bias
from fusepass.kernels.mlp.norm import affine, norm_parameters, standardized, store_sums, through_norm
from fusepass.kernels.mlp.tokens import store_rows, store_tile
from fusepass.kernels.runtime.triton_compat import async_load, barrier, tma_store
from fusepass.kernels.wgrad import matrix_at

_AHEAD = gl.constexpr(7)  # chunks of the projections' gradients on their way: a tile of Q, K, V and a pair bias


@gluon.jit
def _norm_backward(dz, staged, x, eps, dy, table, dx, zs, sums, first, end, CFG: gl.constexpr):
    """Stores a tile of x's gradient, plus `dy` if it is given, and of z and the `sums` where those are wanted."""
    channels = indices(0, CFG.dim, LINES)[1]
    own_x, own_dy = load_slice(x, first, 0, end, channels), load_slice(dy, first, 0, end, channels)
    parameters, of_weight = norm_parameters(table, channels, CFG), gl.full((SLICE, CFG.dim), 0.0, gl.float32, LINES)
    of_bias = of_weight
    staged.store(dz.to(staged.dtype))
    barrier()
    for n in range(SLICES):
        coming = load_slice(x, first, n + 1, end, channels), load_slice(dy, first, n + 1, end, channels)
        tokens, gradient = slice_tokens(first, n), read_slice(staged, n).to(gl.float32)
        normed, factor = standardized(own_x, tokens < end, channels, eps, CFG)
        if zs is not None:
            store_rows(zs, tokens, tokens < end, channels, affine(normed, parameters, CFG), CFG.dim, CFG.dim)
        of_weight, of_bias = of_weight + gradient * normed, of_bias + gradient
        if dx is not None:
            gradient = through_norm(gradient, normed, factor, parameters, CFG)
            store_tile(
                dx, tokens, tokens < end, channels, gradient if dy is None else gradient + own_dy, CFG.dim, CFG.dim
            )
        own_x, own_dy = coming
    if sums is not None:
        if first < end:
            store_sums(sums, first // TOKENS, channels, of_weight, of_bias, CFG)


@gluon.jit
def _stage_inputs(z, d_update, x, eps, dy, keep, table, first, end, CFG: gl.constexpr):
    """Puts a tile of z and of the update's gradient into shared memory."""
    channels = indices(0, CFG.dim, LINES)[1]
    own_x, own_dy = load_slice(x, first, 0, end, channels), load_slice(dy, first, 0, end, channels)
    parameters = norm_parameters(table, channels, CFG)
    for n in range(SLICES):
        coming = load_slice(x, first, n + 1, end, channels), load_slice(dy, first, n + 1, end, channels)
        tokens = slice_tokens(first, n)
        gradient = kept(own_dy, keep, tokens, tokens < end, table, channels, CFG)
        write_slice(z, n, affine(standardized(own_x, tokens < end, channels, eps, CFG)[0], parameters, CFG))
        write_slice(d_update, n, gradient)
        own_x, own_dy = coming
    fence_async_shared()
    barrier()


@gluon.jit
def _store_chunk(staged, d_layers, hs, h, du, dv, row, column, CFG: gl.constexpr):
    """Starts to store a chunk of the hidden channels into the workspace, through the tiles in `staged`."""
    if hs is not None:
        staged[0].store(h.to(hs.dtype))
    if d_layers is not None:
        staged[1].store(du.to(d_layers.dtype))
        if CFG.v_from == "layer":
            staged[2].store(dv.to(d_layers.dtype))
    fence_async_shared()
    barrier()
    if hs is not None:
        tma_store(hs, (row, column), staged[0])
    if d_layers is not None:
        tma_store(d_layers, (row, column), staged[1])
        if CFG.v_from == "layer":
            tma_store(d_layers, (row, CFG.padded_hidden + column), staged[2])


@gluon.jit
def _mlp_consumer(
    x, eps, keep, dy, weights, table, dx, zs, d_layers, hs, d_updates, sums, start, end,
    G: gl.constexpr, ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """One warpgroup's tiles. z and d_update stay in shared memory: three products fill the registers."""
    C: gl.constexpr = CFG.dim
    H: gl.constexpr = CFG.padded_hidden
    consumer, step = gl.program_id(0) * R.consumers + G, gl.num_programs(0) * R.consumers * TOKENS
    z, d_update, staged = new_tile(weights.up.dtype, C), new_tile(weights.up.dtype, C), ()
    for _ in gl.static_range(3 if CFG.v_from == "layer" else 2):
        staged += (new_tile(z.dtype, CHUNK),)
    up, down = pipeline.start(), pipeline.start()
    gdc_wait()
    for first in range(start + consumer * TOKENS, end + G * TOKENS, step):
        _stage_inputs(z, d_update, x, eps, dy, keep, table, first, end, CFG)
        if zs is not None:
            tma_store(zs, (first - start, 0), z)
        if d_updates is not None:
            tma_store(d_updates, (first - start, 0), d_update)

        dz = zeros(C)
        for chunk in range(0, H, CHUNK):
            pending = start_layers(z, weights, up, CFG)
            pipeline.wait(weights.down_pipe, down)
            pending += (start_transposed(d_update, weights.down.index(down.stage)),)
            hidden, v = chunk + gl.arange(0, CHUNK, columns_layout(CHUNK)), 1.0
            if chunk == max(0, H - 2 * CHUNK):  # any sooner, and the stores would push the lines out of L2 again
                prefetch(x, first + step, end, C)
                prefetch(dy, first + step, end, C)
                if H > 2 * CHUNK:
                    prefetch(x, first, end, C)
                    prefetch(dy, first, end, C)
            products = warpgroup_mma_wait(0, pending)
            pipeline.release(weights.down_pipe, down.stage)
            if CFG.v_from == "layer":
                v = with_bias(products[1], table, H + hidden, CFG)
            h, du, dv = hidden_backward(with_bias(products[0], table, hidden, CFG), v, products[-1], hidden, CFG)
            lefts = (as_left(du, weights, C),)
            adding = warpgroup_mma(lefts[0], weights.up.index(up.stage), dz, is_async=True)
            if CFG.v_from == "layer":
                lefts += (as_left(dv, weights, C),)
                adding = warpgroup_mma(lefts[1], weights.second.index(up.stage), adding, is_async=True)
            tma.store_wait(0)
            barrier()  # one thread issues the stores, and so only it has waited
            _store_chunk(staged, d_layers, hs, h, du, dv, first - start, chunk, CFG)
            dz = warpgroup_mma_wait(0, (adding,) + lefts)[0]
            pipeline.release(weights.up_pipe, up.stage)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)
        _norm_backward(dz, z, x, eps, dy if ADDS_DY else None, table, dx, None, sums, first, end, CFG)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["start", "end"])
def fusepass_mlp_bwd_sm90(
    x, eps, value, keep, dy, packed, table, dx, d_value, zs, d_layers, hs, d_updates, sums, start, end,
    ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """It takes no `value`: with one, the portable kernel is as fast."""
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_mlp_consumer, (
            x, eps, keep, dy, weights, table, dx, zs, d_layers, hs, d_updates, sums, start, end,
            0, ADDS_DY, CFG, R,
        )),
        (_mlp_consumer, (
            x, eps, keep, dy, weights, table, dx, zs, d_layers, hs, d_updates, sums, start, end,
            1, ADDS_DY, CFG, R,
        )),
        (produce, (packed, weights, end - start, CFG, R)),
    ], [4, 1], [240, 24])  # fmt: skip


@gluon.jit
def _fetch_gradient(staged, gradients, done, start, step, count, HEIGHTS: gl.constexpr, CFG: gl.constexpr):
    """Starts the copy of the chunk of the gradients that comes after `done` others, over all of a consumer's tiles."""
    row = done % (CFG.rows // CHUNK) * CHUNK
    gradient, height, own_start = matrix_at(gradients, row, HEIGHTS, CHUNK)
    tokens, columns = indices(start + done // (CFG.rows // CHUNK) * step, CHUNK, LINES)
    columns += row - own_start
    pointers = gradient + tokens.to(gl.int64)[:, None] * height + columns[None, :]
    async_load(staged.index(done % _AHEAD), pointers, (tokens < count)[:, None] & (columns < height)[None, :])
    async_copy.commit_group()


@gluon.jit
def _projections_consumer(
    x, eps, gradients, added, weights, table, dx, zs, sums, count,
    G: gl.constexpr, HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """One warpgroup's tiles. x is on its way while the gradients are multiplied."""
    C: gl.constexpr = CFG.dim
    consumer, step = gl.program_id(0) * R.consumers + G, gl.num_programs(0) * R.consumers * TOKENS
    staged, passing = new_tiles(weights.up.dtype, _AHEAD, TOKENS, CHUNK), new_tile(weights.up.dtype, C)
    state, done = pipeline.start(), 0
    gdc_wait()
    for early in range(_AHEAD):
        _fetch_gradient(staged, gradients, early, consumer * TOKENS, step, count, HEIGHTS, CFG)
    for first in range(consumer * TOKENS, count + G * TOKENS, step):
        dz = zeros(C)
        prefetch(x, first, count, C)
        if added is not None:
            prefetch(added, first, count, C)
        for _ in range(CFG.rows // CHUNK):
            async_copy.wait_group(_AHEAD - 1)
            barrier()
            gradient = staged.index(done % _AHEAD).load(left_layout(C))
            pipeline.wait(weights.up_pipe, state)
            dz = warpgroup_mma(gradient, weights.up.index(state.stage), dz)
            pipeline.release(weights.up_pipe, state.stage)
            _fetch_gradient(staged, gradients, done + _AHEAD, consumer * TOKENS, step, count, HEIGHTS, CFG)
            state, done = pipeline.advance(state, R.up_stages), done + 1
        _norm_backward(dz, passing, x, eps, added, table, dx, zs, sums, first, count, CFG)
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=["count"])
def fusepass_projections_bwd_sm90(
    x,
    eps,
    gradients,
    added,
    packed,
    table,
    dx,
    zs,
    sums,
    count,
    HEIGHTS: gl.constexpr,
    CFG: gl.constexpr,
    R: gl.constexpr,
):
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_projections_consumer, (x, eps, gradients, added, weights, table, dx, zs, sums, count, 0, HEIGHTS, CFG, R)),
        (_projections_consumer, (x, eps, gradients, added, weights, table, dx, zs, sums, count, 1, HEIGHTS, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [232, 40])  # fmt: skip
