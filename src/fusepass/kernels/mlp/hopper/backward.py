"""x's gradient and the workspace for the parameters', as the portable `fusepass_mlp_bwd` and `fusepass_projections_bwd`.

Each consumer keeps the sums for the norm's parameters in its registers, and stores them after its last tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.attention.hopper import pipeline
from fusepass.kernels.attention.hopper.mma import columns_layout, sums_layout, zeros
from fusepass.kernels.attention.hopper.smem import new_tiles
from fusepass.kernels.mlp.hopper.tiles import LINES, TOKENS, in_lines, indices, prefetch
from fusepass.kernels.mlp.hopper.weights import CHUNK, as_left, new_weights, produce, start_layers, start_transposed
from fusepass.kernels.mlp.layers import hidden_backward, kept, with_bias
from fusepass.kernels.mlp.norm import affine, load_normed, load_standardized, store_sums, through_norm
from fusepass.kernels.mlp.tokens import load_tile, store_rows, store_tile
from fusepass.kernels.runtime.triton_compat import async_load, barrier
from fusepass.kernels.wgrad import matrix_at

_AT_ONCE = gl.constexpr(16)  # tokens that a warpgroup holds side by side in `LINES`
_AHEAD = gl.constexpr(7)  # chunks of the projections' gradients on their way: a tile of Q, K, V and a pair bias


@gluon.jit
def _no_sums(C: gl.constexpr):
    nothing = gl.full((_AT_ONCE, C), 0.0, gl.float32, LINES)
    return nothing, nothing


@gluon.jit
def _with_tile(sums, dz, normed):
    """Adds a tile to the sums for the norm's weight and bias, within each thread."""
    added, tiles = (), (dz * normed, dz)
    for n in gl.static_range(2):
        own = gl.sum(tiles[n].reshape(TOKENS // _AT_ONCE, _AT_ONCE, dz.shape[1]), 0)
        added += (sums[n] + gl.convert_layout(own, LINES, assert_trivial=True),)
    return added


@gluon.jit
def _mlp_consumer(
    x, eps, value, keep, dy, weights, table, dx, d_value, workspace, sums, first_sum, start, end,
    G: gl.constexpr, ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """One warpgroup's tiles. z and the update's gradient stay in shared memory, which leaves room for three products."""
    C: gl.constexpr = CFG.dim
    H: gl.constexpr = CFG.padded_hidden
    consumer, step = gl.program_id(0) * R.consumers + G, gl.num_programs(0) * R.consumers * TOKENS
    z = new_tiles(weights.up.dtype, 1, TOKENS, C).index(0)
    d_update = new_tiles(weights.up.dtype, 1, TOKENS, C).index(0)
    up, down, totals = pipeline.start(), pipeline.start(), _no_sums(C)
    gdc_wait()
    for first in range(start + consumer * TOKENS, end + G * TOKENS, step):
        tokens, channels = indices(first, C, LINES)
        rows, valid = tokens - start, tokens < end
        gradient = kept(load_tile(dy, tokens, valid, channels, C, C), keep, tokens, valid, table, channels, CFG)
        normed = load_normed(x, tokens, valid, channels, eps, table, CFG)
        z.store(normed.to(z.dtype))
        d_update.store(gradient.to(z.dtype))
        fence_async_shared()
        barrier()
        if workspace.z is not None:
            store_rows(workspace.z, rows, valid, channels, normed, C, C)
        if workspace.d_update is not None:
            store_rows(workspace.d_update, rows, valid, channels, gradient, C, C)

        dz = zeros(C)
        for chunk in range(0, H, CHUNK):
            pending = start_layers(z, weights, up, CFG)
            pipeline.wait(weights.down_pipe, down)
            pending += (start_transposed(d_update, weights.down.index(down.stage)),)
            hidden, stored = chunk + gl.arange(0, CHUNK, columns_layout(CHUNK)), chunk + indices(0, CHUNK, LINES)[1]
            v = 1.0
            if CFG.v_from == "tensor":
                v = load_tile(value, tokens, valid, stored, CFG.hidden, H).to(value.data.dtype.element_ty)
            if chunk == max(0, H - 2 * CHUNK):  # any sooner, and the stores would push the lines out of L2 again
                prefetch(x, first + step, end, C)
                prefetch(dy, first + step, end, C)
                if CFG.v_from == "tensor":
                    prefetch(value, first + step, end, CFG.hidden)
                if H > 2 * CHUNK:
                    prefetch(x, first, end, C)
                    prefetch(dy, first, end, C)
            products = warpgroup_mma_wait(0, pending)
            pipeline.release(weights.down_pipe, down.stage)
            if CFG.v_from == "tensor":
                v = gl.convert_layout(v, sums_layout(CHUNK)).to(gl.float32)
            elif CFG.v_from == "layer":
                v = with_bias(products[1], table, H + hidden, CFG)
            h, du, dv = hidden_backward(with_bias(products[0], table, hidden, CFG), v, products[-1], hidden, CFG)
            lefts = (as_left(du, weights, C), as_left(dv, weights, C))
            adding = warpgroup_mma(lefts[0], weights.up.index(up.stage), dz, is_async=True)
            if CFG.v_from == "layer":
                adding = warpgroup_mma(lefts[1], weights.second.index(up.stage), adding, is_async=True)
            if workspace.h is not None:
                store_rows(workspace.h, rows, valid, stored, in_lines(h, z), H, H)
            if workspace.d_layers is not None:
                store_rows(workspace.d_layers, rows, valid, stored, in_lines(du, z), CFG.rows, CFG.rows)
                if CFG.v_from == "layer":
                    store_rows(workspace.d_layers, rows, valid, H + stored, in_lines(dv, z), CFG.rows, CFG.rows)
            if d_value is not None:
                store_tile(d_value, tokens, valid, stored, in_lines(dv, z), CFG.hidden, H)
            dz = warpgroup_mma_wait(0, (adding, lefts[0], lefts[1]))[0]
            pipeline.release(weights.up_pipe, up.stage)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)

        added = load_tile(dy, tokens, valid, channels, C, C) if ADDS_DY else 0.0
        normed, factor = load_standardized(x, tokens, valid, channels, eps, CFG)
        gradient = in_lines(dz, z).to(gl.float32)
        totals = _with_tile(totals, gradient, normed)
        if dx is not None:
            store_tile(
                dx, tokens, valid, channels, through_norm(gradient, normed, factor, table, channels, CFG) + added, C, C
            )
    if sums is not None:
        store_sums(sums, first_sum + consumer, indices(0, C, LINES)[1], totals[0], totals[1], CFG)


@gluon.jit(do_not_specialize=["first_sum", "start", "end"])
def fusepass_mlp_bwd_sm90(
    x, eps, value, keep, dy, packed, table, dx, d_value, workspace, sums, first_sum, start, end,
    ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_mlp_consumer, (
            x, eps, value, keep, dy, weights, table, dx, d_value, workspace, sums, first_sum, start, end,
            0, ADDS_DY, CFG, R,
        )),
        (_mlp_consumer, (
            x, eps, value, keep, dy, weights, table, dx, d_value, workspace, sums, first_sum, start, end,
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
    x, eps, gradients, weights, table, dx, z, sums, count,
    G: gl.constexpr, HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """One warpgroup's tiles. x is on its way while the gradients are multiplied."""
    C: gl.constexpr = CFG.dim
    consumer, step = gl.program_id(0) * R.consumers + G, gl.num_programs(0) * R.consumers * TOKENS
    staged = new_tiles(weights.up.dtype, _AHEAD, TOKENS, CHUNK)
    state, totals, done = pipeline.start(), _no_sums(C), 0
    gdc_wait()
    for early in range(_AHEAD):
        _fetch_gradient(staged, gradients, early, consumer * TOKENS, step, count, HEIGHTS, CFG)
    for first in range(consumer * TOKENS, count + G * TOKENS, step):
        tokens, channels = indices(first, C, LINES)
        valid, dz = tokens < count, zeros(C)
        prefetch(x, first, count, C)
        for _ in range(CFG.rows // CHUNK):
            async_copy.wait_group(_AHEAD - 1)
            fence_async_shared()
            barrier()
            pipeline.wait(weights.up_pipe, state)
            dz = warpgroup_mma(staged.index(done % _AHEAD), weights.up.index(state.stage), dz)
            pipeline.release(weights.up_pipe, state.stage)
            _fetch_gradient(staged, gradients, done + _AHEAD, consumer * TOKENS, step, count, HEIGHTS, CFG)
            state, done = pipeline.advance(state, R.up_stages), done + 1

        normed, factor = load_standardized(x, tokens, valid, channels, eps, CFG)
        if z is not None:
            store_rows(z, tokens, valid, channels, affine(normed, table, channels, CFG), C, C)
        gradient = in_lines(dz, staged).to(gl.float32)
        totals = _with_tile(totals, gradient, normed)
        if dx is not None:
            store_tile(dx, tokens, valid, channels, through_norm(gradient, normed, factor, table, channels, CFG), C, C)
    async_copy.wait_group(0)
    if sums is not None:
        store_sums(sums, consumer, indices(0, C, LINES)[1], totals[0], totals[1], CFG)


@gluon.jit(do_not_specialize=["count"])
def fusepass_projections_bwd_sm90(
    x, eps, gradients, packed, table, dx, z, sums, count, HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr
):
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_projections_consumer, (x, eps, gradients, weights, table, dx, z, sums, count, 0, HEIGHTS, CFG, R)),
        (_projections_consumer, (x, eps, gradients, weights, table, dx, z, sums, count, 1, HEIGHTS, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [232, 40])  # fmt: skip
