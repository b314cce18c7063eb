"""The forward of an mlp without a given value, and of projections, as the portable kernels of the same names.

A producer warp streams the weights. Two consumer warpgroups have their own tokens, and in an mlp take turns on the
tensor cores, so that one's activation runs beside the other's products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, sums_layout, zeros
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper.norm import normalized, read_parameters, stage_parameters
from fusepass.kernels.mlp.hopper.tiles import LINES, TOKENS, fetch, in_lines, indices, new_tile, prefetch, take
from fusepass.kernels.mlp.hopper.weights import CHUNK, as_left, new_weights, produce, start_layers
from fusepass.kernels.mlp.layers import kept, with_bias, without_padding
from fusepass.kernels.mlp.tokens import load_tile, store_rows, store_tile


@gluon.jit
def _next_z(staged, x, eps, parameters, first, step, count, CFG: gl.constexpr):
    """The norm of the `staged` tile. The copy of the tile that is one `step` further begins."""
    own_x = take(staged, x, first + step, count, 0)
    return normalized(own_x, first, count, eps, read_parameters(parameters, sums_layout(CFG.dim)), CFG)


@gluon.jit
def _hidden(pending, LATER: gl.constexpr, chunk, weights, state, table, CFG: gl.constexpr):
    """A chunk of h. The activation runs beside the value layer's product, and beside the `LATER` ones."""
    hidden, v = chunk + gl.arange(0, CHUNK, columns_layout(CHUNK)), 1.0
    if CFG.biases:  # while the product runs
        bias = gl.load(table + CFG.biases_at + hidden)[None, :]
    u = warpgroup_mma_wait(len(pending) - 1 + LATER, (pending[0],))
    opened = pipeline.pinned(activated(u + bias if CFG.biases else u, CFG)[0], weights.up_pipe, state)
    if CFG.v_from == "layer":
        v = with_bias(warpgroup_mma_wait(LATER, (pending[1],)), table, CFG.padded_hidden + hidden, CFG)
    pipeline.release(weights.up_pipe, state.stage)
    return without_padding(opened * v, hidden, CFG)


@gluon.jit
def _mlp_consumer(
    x, eps, keep, residual, weights, table, out, count, G: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr
):
    """One warpgroup's tiles. It copies the next tile of x while it works on this one."""
    C: gl.constexpr = CFG.dim
    H: gl.constexpr = CFG.padded_hidden
    start, step = (gl.program_id(0) * R.consumers + G) * TOKENS, gl.num_programs(0) * R.consumers * TOKENS
    staged = new_tile(x.data.dtype.element_ty, C)
    fetch(staged, x, start, count)
    gdc_wait()
    parameters = stage_parameters(table, 4, CFG)
    up, down = pipeline.start(), pipeline.start()
    pipeline.pingpong_start(G, R)
    for first in range(start, count + G * TOKENS, step):  # both consumers take every stage of the weights
        z = as_left(_next_z(staged, x, eps, parameters, first, step, count, CFG), weights, CHUNK)
        h = as_left(_hidden(start_layers(z, weights, up, CFG), 0, 0, weights, up, table, CFG), weights, C)
        up, update = pipeline.advance(up, R.up_stages), zeros(C)
        for chunk in range(CHUNK, H, CHUNK):
            pipeline.pingpong_wait(G, R)
            pending = start_layers(z, weights, up, CFG)
            pipeline.wait(weights.down_pipe, down)
            adding = warpgroup_mma(h, weights.down.index(down.stage), update, is_async=True)
            pipeline.pingpong_arrive(G, R)
            if residual is not None:
                if chunk == H - 2 * CHUNK:  # it has left L2 again, even if it is x
                    prefetch(residual, first, count, C)
            following = _hidden(pending, 1, chunk, weights, up, table, CFG)
            update = warpgroup_mma_wait(0, (adding, h))[0]
            pipeline.release(weights.down_pipe, down.stage)
            h = as_left(following, weights, C)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)

        tokens, channels = indices(first, C, LINES)
        if residual is not None:
            added = load_tile(residual, tokens, tokens < count, channels, C, C)
        pipeline.wait(weights.down_pipe, down)
        update = warpgroup_mma(h, weights.down.index(down.stage), update)
        pipeline.release(weights.down_pipe, down.stage)
        down = pipeline.advance(down, R.down_stages)
        if CFG.has_down_bias:
            update += gl.load(table + CFG.down_bias_at + gl.arange(0, C, columns_layout(C)))[None, :]
        result = kept(in_lines(update, weights.up), keep, tokens, tokens < count, table, channels, CFG)
        store_rows(out, tokens, tokens < count, channels, result if residual is None else result + added, C, C)
    pipeline.pingpong_finish(G, R)
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=["count"])
def fusepass_mlp_fwd_sm90(x, eps, keep, residual, packed, table, out, count, CFG: gl.constexpr, R: gl.constexpr):
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_mlp_consumer, (x, eps, keep, residual, weights, table, out, count, 0, CFG, R)),
        (_mlp_consumer, (x, eps, keep, residual, weights, table, out, count, 1, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [232, 40])  # fmt: skip


@gluon.jit
def _project(
    z, weights, state, table, out, first, count, start, HEIGHT: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr
):
    """Stores the layer whose packed rows begin at `start`. A narrow one lies channel by channel, as the sums do."""
    WIDTH: gl.constexpr = 16 if HEIGHT < 16 else CHUNK
    PADDED: gl.constexpr = (HEIGHT + WIDTH - 1) // WIDTH * WIDTH
    tokens, channels = indices(first, WIDTH, sums_layout(WIDTH) if HEIGHT < 16 else LINES)
    z = as_left(z, weights, WIDTH)
    for channel in range(0, HEIGHT, CHUNK):
        pipeline.wait(weights.up_pipe, state)
        rows = weights.up.index(state.stage).slice(0, WIDTH)
        result = warpgroup_mma(z, rows.permute((1, 0)), zeros(WIDTH), use_acc=False)
        pipeline.release(weights.up_pipe, state.stage)
        result = with_bias(result, table, start + channel + gl.arange(0, WIDTH, columns_layout(WIDTH)), CFG)
        if HEIGHT >= 16:
            result = in_lines(result, weights.up)
        store_tile(out, tokens, tokens < count, channel + channels, result, HEIGHT, PADDED)
        state = pipeline.advance(state, R.up_stages)
    return state


@gluon.jit
def _projections_consumer(
    x, eps, weights, table, outs, count,
    G: gl.constexpr, STARTS: gl.constexpr, HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    start, step = (gl.program_id(0) * R.consumers + G) * TOKENS, gl.num_programs(0) * R.consumers * TOKENS
    staged, state = new_tile(x.data.dtype.element_ty, CFG.dim), pipeline.start()
    fetch(staged, x, start, count)
    gdc_wait()
    parameters = stage_parameters(table, 4, CFG)
    for first in range(start, count + G * TOKENS, step):
        z = _next_z(staged, x, eps, parameters, first, step, count, CFG)
        for n in gl.static_range(len(outs)):
            state = _project(
                z, weights, state, table, outs[n], first, count, STARTS[n], gl.constexpr(HEIGHTS[n]), CFG, R
            )
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=["count"])
def fusepass_projections_fwd_sm90(
    x, eps, packed, table, outs, count,
    STARTS: gl.constexpr, HEIGHTS: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_projections_consumer, (x, eps, weights, table, outs, count, 0, STARTS, HEIGHTS, CFG, R)),
        (_projections_consumer, (x, eps, weights, table, outs, count, 1, STARTS, HEIGHTS, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [232, 40])  # fmt: skip
