"""y = residual + keep · scale · (h Wdᵀ + bd) for h = act(z Wuᵀ + bu) · v, as the portable `fusepass_mlp_fwd`.

The kernel is persistent and warp-specialised. A producer copies the weights, a chunk of hidden channels at a time, into
two pipelines. Each consumer has its own tokens, so that one's activation runs beside another's products.
"""

from typing import Any, NamedTuple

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
from fusepass.kernels.attention.hopper.mma import columns_layout, left_layout, sums_layout, zeros
from fusepass.kernels.attention.hopper.smem import new_tiles
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper import config
from fusepass.kernels.mlp.layers import kept, with_bias, without_padding
from fusepass.kernels.mlp.norm import affine, standardized
from fusepass.kernels.mlp.tokens import load_tile, store_rows, token_pointers
from fusepass.kernels.runtime.triton_compat import async_load, barrier, tma_load

TOKENS = gl.constexpr(config.TOKENS)


class _Weights(NamedTuple):
    """The stages of the weights in shared memory, each [chunk, C], and their pipelines."""

    up: Any
    second: Any  # the value layer's, in step with `up`
    down: Any
    up_pipe: pipeline.Pipeline
    down_pipe: pipeline.Pipeline


@gluon.constexpr_function
def _lines(dtype: Any) -> Any:
    """A layout in which eight threads take 128 adjacent bytes of a token."""
    return gl.BlockedLayout([1, 128 // dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _indices(first, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    return first + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def _fetch(staged, tensor, first, count, channel):
    """Starts the copy of the tile from token `first` and this `channel` on. Tokens past the `count` become zeros."""
    tokens, channels = _indices(first, staged.shape[1], _lines(staged.dtype))
    pointers = token_pointers(tensor, tokens)[:, None] + (channel + channels)[None, :]
    async_load(staged, pointers, (tokens < count)[:, None])
    async_copy.commit_group()


@gluon.jit
def _take(staged, tensor, following, count, channel, LATER: gl.constexpr):
    """A fetched tile in fp32, once only `LATER` copies are pending. The `following` tile's copy then begins."""
    async_copy.wait_group(LATER)
    barrier()
    values = staged.load(sums_layout(staged.shape[1]))
    barrier()
    _fetch(staged, tensor, following, count, channel)
    return values.to(gl.float32)


@gluon.jit
def _start_layer(z, rows):
    return warpgroup_mma(z, rows.permute((1, 0)), zeros(rows.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def _start_up(z, weights, state, CFG: gl.constexpr):
    """Starts the products of z with a chunk of each layer."""
    pipeline.wait(weights.up_pipe, state)
    pending = (_start_layer(z, weights.up.index(state.stage)),)
    if CFG.v_from == "layer":
        pending += (_start_layer(z, weights.second.index(state.stage)),)
    return pending


@gluon.jit
def _hidden(pending, chunk, weights, state, table, value, values, following, count, CFG: gl.constexpr, R: gl.constexpr):
    """A chunk of h, as a left operand. The activation runs while the value layer's product does."""
    CHUNK: gl.constexpr = weights.up.shape[1]
    hidden = chunk * CHUNK + gl.arange(0, CHUNK, columns_layout(CHUNK))
    if CFG.v_from == "tensor":
        v = _take(values.index(chunk), value, following, count, chunk * CHUNK, gl.constexpr(values.shape[0]))
    h = activated(with_bias(warpgroup_mma_wait(len(pending) - 1, (pending[0],)), table, hidden, CFG), CFG)[0]
    if CFG.v_from == "layer":
        if R.pins:
            h = pipeline.pinned(h, weights.up_pipe, state)
        v = with_bias(warpgroup_mma_wait(0, (pending[1],)), table, CFG.padded_hidden + hidden, CFG)
    pipeline.release(weights.up_pipe, state.stage)
    h = without_padding(h if CFG.v_from == "none" else h * v, hidden, CFG)
    return gl.convert_layout(h.to(weights.up.dtype), left_layout(CFG.dim), assert_trivial=True)


@gluon.jit
def _consume(
    x, eps, value, keep, residual, weights, table, out, count, G: gl.constexpr, CFG: gl.constexpr, R: gl.constexpr
):
    C: gl.constexpr = CFG.dim
    CHUNKS: gl.constexpr = CFG.padded_hidden // R.chunk
    LATER: gl.constexpr = CHUNKS if CFG.v_from == "tensor" else 0
    start, step = gl.program_id(0) * (R.consumers * TOKENS), gl.num_programs(0) * (R.consumers * TOKENS)
    staged, values = new_tiles(x.data.dtype.element_ty, 1, TOKENS, C).index(0), ()
    _fetch(staged, x, start + G * TOKENS, count, 0)
    if CFG.v_from == "tensor":
        values = new_tiles(value.data.dtype.element_ty, CHUNKS, TOKENS, gl.constexpr(R.chunk))
        for early in gl.static_range(CHUNKS):
            _fetch(values.index(early), value, start + G * TOKENS, count, early * R.chunk)
    gdc_wait()
    up, down = pipeline.start(), pipeline.start()
    for first in range(start + G * TOKENS, count + G * TOKENS, step):
        z = _take(staged, x, first + step, count, 0, LATER)
        if CFG.norm != "none":
            rows, columns = _indices(first, C, sums_layout(C))
            z = affine(
                standardized(z, rows < count, columns, eps, staged.dtype == gl.float32, CFG)[0], table, columns, CFG
            )
        z = gl.convert_layout(z.to(weights.up.dtype), left_layout(R.chunk), assert_trivial=True)

        h = _hidden(_start_up(z, weights, up, CFG), 0, weights, up, table, value, values, first + step, count, CFG, R)
        up, update = pipeline.advance(up, R.up_stages), zeros(C)
        for chunk in range(1, CHUNKS):
            pipeline.wait(weights.down_pipe, down)
            adding = warpgroup_mma(h, weights.down.index(down.stage), update, is_async=True)
            pending = _start_up(z, weights, up, CFG)
            update = warpgroup_mma_wait(len(pending), (adding, h))[0]
            pipeline.release(weights.down_pipe, down.stage)
            h = _hidden(pending, chunk, weights, up, table, value, values, first + step, count, CFG, R)
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)

        pipeline.wait(weights.down_pipe, down)
        adding = warpgroup_mma(h, weights.down.index(down.stage), update, is_async=True)
        tokens, channels = _indices(first, C, _lines(weights.up.dtype))
        if residual is not None:
            added = load_tile(residual, tokens, tokens < count, channels, C, C)
        update = warpgroup_mma_wait(0, (adding, h))[0]
        pipeline.release(weights.down_pipe, down.stage)
        down = pipeline.advance(down, R.down_stages)
        if CFG.has_down_bias:
            update += gl.load(table + CFG.down_bias_at + gl.arange(0, C, columns_layout(C)))[None, :]
        result = gl.convert_layout(update.to(weights.up.dtype), _lines(weights.up.dtype)).to(gl.float32)
        result = kept(result, keep, tokens, tokens < count, table, channels, CFG)
        store_rows(out, tokens, tokens < count, channels, result if residual is None else result + added, C, C)
    async_copy.wait_group(0)


@gluon.jit
def _produce(packed, weights, count, CFG: gl.constexpr, R: gl.constexpr):
    BYTES: gl.constexpr = 2 * R.chunk * CFG.dim
    up, down = pipeline.start(), pipeline.start()
    gdc_wait()
    for _ in range(gl.program_id(0) * (R.consumers * TOKENS), count, gl.num_programs(0) * (R.consumers * TOKENS)):
        for row in range(0, CFG.padded_hidden, R.chunk):
            filled = pipeline.acquire(weights.up_pipe, up, 2 * BYTES if CFG.v_from == "layer" else BYTES)
            tma_load(packed, (row, 0), filled, weights.up.index(up.stage))
            if CFG.v_from == "layer":
                tma_load(packed, (CFG.padded_hidden + row, 0), filled, weights.second.index(up.stage))
            filled = pipeline.acquire(weights.down_pipe, down, BYTES)
            tma_load(packed, (CFG.rows + row, 0), filled, weights.down.index(down.stage))
            up, down = pipeline.advance(up, R.up_stages), pipeline.advance(down, R.down_stages)


@gluon.jit(do_not_specialize=["count"])
def fusepass_mlp_fwd_sm90(x, eps, value, keep, residual, packed, table, out, count, CFG: gl.constexpr, R: gl.constexpr):
    """`packed` is a descriptor of all the packed weights, as rows of C."""
    up = new_tiles(packed.dtype, R.up_stages, R.chunk, CFG.dim)
    second = new_tiles(packed.dtype, R.up_stages, R.chunk, CFG.dim) if CFG.v_from == "layer" else up
    down = new_tiles(packed.dtype, R.down_stages, R.chunk, CFG.dim)
    weights = _Weights(
        up, second, down, pipeline._new_pipeline(R.up_stages, R), pipeline._new_pipeline(R.down_stages, R)
    )
    fence_async_shared()
    if R.consumers == 2:
        gl.warp_specialize([
            (_consume, (x, eps, value, keep, residual, weights, table, out, count, 0, CFG, R)),
            (_consume, (x, eps, value, keep, residual, weights, table, out, count, 1, CFG, R)),
            (_produce, (packed, weights, count, CFG, R)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (x, eps, value, keep, residual, weights, table, out, count, 0, CFG, R)),
            (_consume, (x, eps, value, keep, residual, weights, table, out, count, 1, CFG, R)),
            (_consume, (x, eps, value, keep, residual, weights, table, out, count, 2, CFG, R)),
            (_produce, (packed, weights, count, CFG, R)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
