"""x's gradient for an mlp, as the portable `fusepass_mlp_bwd` gives it, and z for the weights' gradients."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, zeros
from fusepass.kernels.mlp.hopper.norm import norm_backward, normalized, read_parameters, stage_parameters
from fusepass.kernels.mlp.hopper.tiles import LINES, SLICE, TOKENS, indices, load_slice, load_slices, new_tile, prefetch
from fusepass.kernels.mlp.hopper.weights import CHUNK, as_left, new_weights, produce, start_layers, start_transposed
from fusepass.kernels.mlp.layers import hidden_backward, kept, with_bias
from fusepass.kernels.mlp.norm import store_sums
from fusepass.kernels.mlp.tokens import store_rows
from fusepass.kernels.runtime.triton_compat import barrier


@gluon.jit
def _stage_inputs(z, d_update, xs, dys, eps, keep, table, parameters, zs, d_updates, first, count, CFG: gl.constexpr):
    """Puts a tile of z and of the update's gradient into shared memory, and into their matrices if those are wanted."""
    C: gl.constexpr = CFG.dim
    parameters, normed, gradients = read_parameters(parameters, LINES), (), ()
    for n in gl.static_range(len(xs)):
        tokens, channels = indices(first + n * SLICE, C, LINES, SLICE)
        normed += (normalized(xs[n], first + n * SLICE, count, eps, parameters, CFG).to(z.dtype),)
        gradients += (kept(dys[n], keep, tokens, tokens < count, table, channels, CFG).to(z.dtype),)
    for n in gl.static_range(len(xs)):
        z.slice(n * SLICE, SLICE).store(normed[n])
        d_update.slice(n * SLICE, SLICE).store(gradients[n])
    fence_async_shared()
    barrier()
    for n in gl.static_range(len(xs)):  # the fence would wait for these
        tokens, channels = indices(first + n * SLICE, C, LINES, SLICE)
        if zs is not None:
            store_rows(zs, tokens, tokens < count, channels, normed[n], C, C)
        if d_updates is not None:
            store_rows(d_updates, tokens, tokens < count, channels, gradients[n], C, C)


@gluon.jit
def _mlp_consumer(
    x, eps, keep, dy, weights, table, dx, zs, d_updates, sums, count,
    G: gl.constexpr, ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    """One warpgroup's tiles. z and d_update stay in shared memory: three products fill the registers."""
    C: gl.constexpr = CFG.dim
    H: gl.constexpr = CFG.padded_hidden
    consumer, step = gl.program_id(0) * R.consumers + G, gl.num_programs(0) * R.consumers * TOKENS
    z, d_update = new_tile(weights.up.dtype, C), new_tile(weights.up.dtype, C)
    up, down, of_norm = pipeline.start(), pipeline.start(), (gl.full((SLICE, C), 0.0, gl.float32, LINES),) * 2
    gdc_wait()
    xs, dys = load_slices(x, consumer * TOKENS, count, C), load_slices(dy, consumer * TOKENS, count, C)
    parameters = stage_parameters(table, 4, CFG)
    pipeline.pingpong_start(G, R)
    for first in range(consumer * TOKENS, count + G * TOKENS, step):
        _stage_inputs(z, d_update, xs, dys, eps, keep, table, parameters, zs, d_updates, first, count, CFG)
        dz = zeros(C)
        for chunk in range(0, H, CHUNK):
            pipeline.pingpong_wait(G, R)
            pending = start_layers(z, weights, up, CFG)
            pipeline.wait(weights.down_pipe, down)
            pending += (start_transposed(d_update, weights.down.index(down.stage)),)
            pipeline.pingpong_arrive(G, R)
            hidden, v = chunk + gl.arange(0, CHUNK, columns_layout(CHUNK)), 1.0
            if chunk == max(0, H - 3 * CHUNK):  # any sooner, and the lines would leave L2 again
                for ahead in gl.static_range(2):
                    prefetch(x, first + ahead * step, count, C)
                    prefetch(dy, first + ahead * step, count, C)
            products = warpgroup_mma_wait(0, pending)
            pipeline.release(weights.down_pipe, down.stage)
            if CFG.v_from == "layer":
                v = with_bias(products[1], table, H + hidden, CFG)
            _, du, dv = hidden_backward(with_bias(products[0], table, hidden, CFG), v, products[-1], hidden, CFG)
            lefts = (as_left(du, weights, C),)
            adding = warpgroup_mma(lefts[0], weights.up.index(up.stage), dz, is_async=True)
            if CFG.v_from == "layer":
                lefts += (as_left(dv, weights, C),)
                adding = warpgroup_mma(lefts[1], weights.second.index(up.stage), adding, is_async=True)
            dz = warpgroup_mma_wait(0, (adding,) + lefts)[0]
            pipeline.release(weights.up_pipe, up.stage)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)

        own_xs = load_slices(x, first, count, C)
        z.store(dz.to(z.dtype))
        own_dys = load_slices(dy if ADDS_DY else None, first, count, C)
        own_parameters, xs, dys = read_parameters(parameters, LINES), (), ()
        for n in gl.static_range(len(own_xs)):
            row = first + n * SLICE
            gradient = z.slice(n * SLICE, SLICE).load(LINES)
            added = own_dys[n] if ADDS_DY else None
            of_norm = norm_backward(gradient, own_xs[n], added, of_norm, eps, own_parameters, dx, None, row, count, CFG)
            xs, dys = xs + (load_slice(x, row + step, count, C),), dys + (load_slice(dy, row + step, count, C),)
    pipeline.pingpong_finish(G, R)
    if sums is not None:
        store_sums(sums, consumer, indices(0, C, LINES)[1], of_norm[0], of_norm[1], CFG)


@gluon.jit(do_not_specialize=["count"])
def fusepass_mlp_bwd_sm90(
    x, eps, keep, dy, packed, table, dx, zs, d_updates, sums, count,
    ADDS_DY: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr,
):  # fmt: skip
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_mlp_consumer, (x, eps, keep, dy, weights, table, dx, zs, d_updates, sums, count, 0, ADDS_DY, CFG, R)),
        (_mlp_consumer, (x, eps, keep, dy, weights, table, dx, zs, d_updates, sums, count, 1, ADDS_DY, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [240, 24])  # fmt: skip
