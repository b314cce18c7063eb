"""y = residual + keep · scale · (h Wdᵀ + bd) for h = act(z Wuᵀ + bu) · v, as the portable `fusepass_mlp_fwd`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, new_tiles, sums_layout, zeros
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper.tiles import LINES, TOKENS, fetch, in_lines, indices, new_tile, take
from fusepass.kernels.mlp.hopper.weights import CHUNK, as_left, new_weights, produce, start_layers
from fusepass.kernels.mlp.layers import kept, with_bias, without_padding
from fusepass.kernels.mlp.norm import affine, norm_parameters, standardized
from fusepass.kernels.mlp.tokens import load_tile, store_rows


@gluon.jit
def _hidden(pending, chunk, weights, state, table, value, values, following, count, CFG: gl.constexpr):
    """A chunk of h, as a left operand. The activation runs while the value layer's product does."""
    hidden, v = chunk * CHUNK + gl.arange(0, CHUNK, columns_layout(CHUNK)), 1.0
    if CFG.v_from == "tensor":
        v = take(values.index(chunk), value, following, count, chunk * CHUNK, gl.constexpr(values.shape[0]))
    opened = activated(with_bias(warpgroup_mma_wait(len(pending) - 1, (pending[0],)), table, hidden, CFG), CFG)[0]
    if CFG.v_from == "layer":
        opened = pipeline.pinned(opened, weights.up_pipe, state)
        v = with_bias(warpgroup_mma_wait(0, (pending[1],)), table, CFG.padded_hidden + hidden, CFG)
    pipeline.release(weights.up_pipe, state.stage)
    return as_left(without_padding(opened * v, hidden, CFG), weights, CFG.dim)


@gluon.jit
def _consume(
    x, eps, value, keep, residual, weights, table, out, count, G: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr
):
    """One warpgroup's tiles. It copies the next tile of x, and of a given value, while it works on this one."""
    C: gl.constexpr = CFG.dim
    CHUNKS: gl.constexpr = CFG.padded_hidden // CHUNK
    start, step = (gl.program_id(0) * R.consumers + G) * TOKENS, gl.num_programs(0) * R.consumers * TOKENS
    staged, values = new_tile(x.data.dtype.element_ty, C), ()
    fetch(staged, x, start, count, 0)
    if CFG.v_from == "tensor":
        values = new_tiles(value.data.dtype.element_ty, CHUNKS, TOKENS, CHUNK)
        for early in gl.static_range(CHUNKS):
            fetch(values.index(early), value, start, count, early * CHUNK)
    gdc_wait()
    up, down = pipeline.start(), pipeline.start()
    for first in range(start, count + G * TOKENS, step):  # both consumers take every stage of the weights
        z = take(staged, x, first + step, count, 0, CHUNKS if CFG.v_from == "tensor" else 0)
        rows, columns = indices(first, C, sums_layout(C))
        z = standardized(z, rows < count, columns, eps, CFG)[0]
        z = as_left(affine(z, norm_parameters(table, columns, CFG), CFG), weights, CHUNK)

        h = _hidden(start_layers(z, weights, up, CFG), 0, weights, up, table, value, values, first + step, count, CFG)
        up, update = pipeline.advance(up, R.up_stages), zeros(C)
        for chunk in range(1, CHUNKS):
            pipeline.wait(weights.down_pipe, down)
            adding = warpgroup_mma(h, weights.down.index(down.stage), update, is_async=True)
            pending = start_layers(z, weights, up, CFG)
            update = warpgroup_mma_wait(len(pending), (adding, h))[0]
            pipeline.release(weights.down_pipe, down.stage)
            h = _hidden(pending, chunk, weights, up, table, value, values, first + step, count, CFG)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)

        pipeline.wait(weights.down_pipe, down)
        adding = warpgroup_mma(h, weights.down.index(down.stage), update, is_async=True)
        tokens, channels = indices(first, C, LINES)
        if residual is not None:
            added = load_tile(residual, tokens, tokens < count, channels, C, C)
        update = warpgroup_mma_wait(0, (adding, h))[0]
        pipeline.release(weights.down_pipe, down.stage)
        down = pipeline.advance(down, R.down_stages)
        if CFG.has_down_bias:
            update += gl.load(table + CFG.down_bias_at + columns)[None, :]
        result = kept(in_lines(update, weights.up), keep, tokens, tokens < count, table, channels, CFG)
        store_rows(out, tokens, tokens < count, channels, result if residual is None else result + added, C, C)
    async_copy.wait_group(0)


@gluon.jit(do_not_specialize=["count"])
def fusepass_mlp_fwd_sm90(x, eps, value, keep, residual, packed, table, out, count, CFG: gl.constexpr, R: gl.constexpr):
    weights = new_weights(packed, CFG, R)
    gl.warp_specialize([
        (_consume, (x, eps, value, keep, residual, weights, table, out, count, 0, CFG, R)),
        (_consume, (x, eps, value, keep, residual, weights, table, out, count, 1, CFG, R)),
        (produce, (packed, weights, count, CFG, R)),
    ], [4, 1], [232, 40])  # fmt: skip
