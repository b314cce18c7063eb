"""x's gradient for projections, as the portable `fusepass_projections_bwd` gives it, and z for the weights'."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, zeros
from fusepass.kernels.mlp.hopper.norm import norm_backward, read_parameters, stage_parameters
from fusepass.kernels.mlp.hopper.tiles import LINES, SLICE, TOKENS, indices, load_slices, new_tile, prefetch
from fusepass.kernels.mlp.hopper.weights import CHUNK, new_weights, produce
from fusepass.kernels.mlp.norm import store_sums
from fusepass.kernels.runtime.triton_compat import async_load, barrier
from fusepass.kernels.wgrad import matrix_at

_AHEAD = gl.constexpr(7)  # chunks of the projections' gradients on their way: a tile of Q, K, V and a pair bias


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
    state, done, of_norm = pipeline.start(), 0, (gl.full((SLICE, C), 0.0, gl.float32, LINES),) * 2
    gdc_wait()
    parameters = stage_parameters(table, 4, CFG)
    for early in range(_AHEAD):
        _fetch_gradient(staged, gradients, early, consumer * TOKENS, step, count, HEIGHTS, CFG)
    for first in range(consumer * TOKENS, count + G * TOKENS, step):
        dz, xs = zeros(C), load_slices(x, first, count, C)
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
        passing.store(dz.to(passing.dtype))
        addends = load_slices(added, first, count, C)
        own_parameters = read_parameters(parameters, LINES)
        for n in gl.static_range(len(xs)):
            dz_slice, addend = passing.slice(n * SLICE, SLICE).load(LINES), None if added is None else addends[n]
            row = first + n * SLICE
            of_norm = norm_backward(dz_slice, xs[n], addend, of_norm, eps, own_parameters, dx, zs, row, count, CFG)
    async_copy.wait_group(0)
    if sums is not None:
        store_sums(sums, consumer, indices(0, C, LINES)[1], of_norm[0], of_norm[1], CFG)


@gluon.jit(do_not_specialize=["count"])
def fusepass_projections_bwd_sm90(
    x, eps, gradients, added, packed, table, dx, zs, sums, count,
    HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_projections_consumer, (x, eps, gradients, added, weights, table, dx, zs, sums, count, 0, HEIGHTS, CFG, R)),
        (_projections_consumer, (x, eps, gradients, added, weights, table, dx, zs, sums, count, 1, HEIGHTS, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [240, 24])  # fmt: skip
