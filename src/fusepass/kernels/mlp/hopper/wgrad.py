"""An mlp's weight gradients, from z and the update's gradient alone. h, du and dv are recomputed, and never stored.

A program has one chunk of the hidden channels and one share of the tokens. Its tiles are [hidden, tokens], so they are
the left operands of the sums, which stay in registers. Those fill two warpgroups:

    forward      u, v and h             dWdᵀ += h · d_update
    backward     dh, du and dv          dWu += du · z        dWv += dv · z

The first hands the second the factors by which dh becomes du and dv.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, rows_layout, sums_layout, zeros
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper.shares import new_ones, store_matrix, store_token_sums, store_vector
from fusepass.kernels.mlp.hopper.tiles import ONE_READER, TOKENS
from fusepass.kernels.mlp.hopper.weights import CHUNK
from fusepass.kernels.runtime.triton_compat import tma_load


class _Shared(NamedTuple):
    """What lies in shared memory."""

    weights: Any  # the chunk's rows of Wu, Wdᵀ and Wv
    z: Any
    d_update: Any
    to_du: Any  # v · act′(u)
    to_dv: Any  # act(u)
    tiles: pipeline.Pipeline
    factors: pipeline.Pipeline


@gluon.jit
def _produce(packed, zs, d_updates, smem, count, CFG: gl.constexpr, R: gl.constexpr):
    """Copies the share's tiles. The weights arrive with the first."""
    BYTES: gl.constexpr = 2 * TOKENS * CFG.dim
    LAYERS: gl.constexpr = smem.weights.shape[0]
    state, row = pipeline.start(), gl.program_id(0) * CHUNK
    gdc_wait()
    for first in range(gl.program_id(1) * TOKENS, count, gl.num_programs(1) * TOKENS):
        filled = smem.tiles.filled.index(state.stage)
        if first == gl.program_id(1) * TOKENS:
            pipeline.acquire(smem.tiles, state, (2 + LAYERS) * BYTES)
            for n in gl.static_range(LAYERS):
                tma_load(packed, ((0, CFG.rows, CFG.padded_hidden)[n] + row, 0), filled, smem.weights.index(n))
        else:
            pipeline.acquire(smem.tiles, state, 2 * BYTES)
        tma_load(zs, (first, 0), filled, smem.z.index(state.stage))
        tma_load(d_updates, (first, 0), filled, smem.d_update.index(state.stage))
        state = pipeline.advance(state, R.tile_stages)


@gluon.jit
def _start_transposed(rows, tile):
    """Starts rows · tileᵀ, which is [hidden, tokens]."""
    return warpgroup_mma(rows, tile.permute((1, 0)), zeros(TOKENS), use_acc=False, is_async=True)


@gluon.jit
def _as_left(tile, like, CFG: gl.constexpr):
    return gl.convert_layout(tile.to(like.dtype), left_layout(CFG.dim), assert_trivial=True)


@gluon.jit
def _forward(smem, table, shares, count, CFG: gl.constexpr, R: gl.constexpr):
    """A tile's activation runs beside its value layer's product, and beside the sum for the tile before it.

    The first tile has none before it. What is summed in its place may hold 0 · inf, so the next sum starts afresh.
    """
    GATED: gl.constexpr = CFG.v_from == "layer"
    hidden = gl.program_id(0) * CHUNK + gl.arange(0, CHUNK, rows_layout(TOKENS))
    state, handed, before, done = pipeline.start(), pipeline.start(), 0, 0
    total, h = zeros(CFG.dim), _as_left(zeros(TOKENS), smem.z, CFG)
    if CFG.has_down_bias:
        ones, of_bias = new_ones(smem.z.dtype, 4), gl.full((CFG.dim, 8), 0.0, gl.float32, sums_layout(8))
    gdc_wait()
    if CFG.biases:
        up_bias = gl.load(table + CFG.biases_at + hidden)[:, None]
        value_bias = gl.load(table + CFG.biases_at + GATED * CFG.padded_hidden + hidden)[:, None]
    for _ in range(gl.program_id(1) * TOKENS, count, gl.num_programs(1) * TOKENS):
        pipeline.wait(smem.tiles, state)
        u, v = _start_transposed(smem.weights.index(0), smem.z.index(state.stage)), 1.0
        if GATED:
            v = _start_transposed(smem.weights.index(2), smem.z.index(state.stage))
        adding = warpgroup_mma(h, smem.d_update.index(before), total, use_acc=done > 1, is_async=True)
        u = warpgroup_mma_wait(1 + GATED, (u,))
        opened, slope = activated(u + up_bias if CFG.biases else u, CFG)
        opened = pipeline.pinned(opened, smem.tiles, state)
        if GATED:
            v = warpgroup_mma_wait(0, (v,))
            v = v + value_bias if CFG.biases else v
        total = warpgroup_mma_wait(0, (adding, h))[0]
        if CFG.has_down_bias:
            of_bias = warpgroup_mma(smem.d_update.index(state.stage).permute((1, 0)), ones, of_bias)
        if done > 0:
            pipeline.release(smem.tiles, before)
        pipeline.wait_until_free(smem.factors, handed)
        smem.to_du.index(handed.stage).store((v * slope).to(smem.to_du.dtype))
        if GATED:
            smem.to_dv.index(handed.stage).store(opened.to(smem.to_dv.dtype))
        pipeline.fill(smem.factors, handed.stage)
        h, before, done = _as_left(opened * v, smem.z, CFG), state.stage, done + 1
        state, handed = pipeline.advance(state, R.tile_stages), pipeline.advance(handed, R.factor_stages)
    total = warpgroup_mma(h, smem.d_update.index(before), total, use_acc=done > 1)
    share = shares + gl.program_id(1) * CFG.share_size
    store_matrix(share + CFG.down_at + gl.program_id(0) * CHUNK, total, 1, CFG.padded_hidden)
    if CFG.has_down_bias:
        if gl.program_id(0) == 0:
            store_token_sums(share + CFG.part_size + CFG.down_bias_at, of_bias)


@gluon.jit
def _backward(smem, shares, count, CFG: gl.constexpr, R: gl.constexpr):
    """A tile's dh is under way while its factors are awaited."""
    LAYERS: gl.constexpr = smem.weights.shape[0] - 1
    state, handed = pipeline.start(), pipeline.start()
    totals, of_biases = (zeros(CFG.dim),) * LAYERS, (gl.full((CHUNK,), 0.0, gl.float32, rows_layout(TOKENS)),) * LAYERS
    for _ in range(gl.program_id(1) * TOKENS, count, gl.num_programs(1) * TOKENS):
        pipeline.wait(smem.tiles, state)
        dh = _start_transposed(smem.weights.index(1), smem.d_update.index(state.stage))
        pipeline.wait(smem.factors, handed)
        to_du = smem.to_du.index(handed.stage).load(sums_layout(TOKENS))
        if LAYERS == 2:
            to_dv = smem.to_dv.index(handed.stage).load(sums_layout(TOKENS))
        dh = warpgroup_mma_wait(0, (dh,))
        gradients = (gl.where(to_du == 0.0, 0.0, dh * to_du) if CFG.activation == "relu" else dh * to_du,)
        if LAYERS == 2:
            gradients += (dh * to_dv,)
        lefts, adding, summed = (), (), ()
        for n in gl.static_range(LAYERS):
            summed += (of_biases[n] + gl.sum(gradients[n], 1) if CFG.biases else of_biases[n],)
            lefts += (_as_left(gradients[n], smem.z, CFG),)
        for n in gl.static_range(LAYERS):
            adding += (warpgroup_mma(lefts[n], smem.z.index(state.stage), totals[n], is_async=True),)
        pipeline.release(smem.factors, handed.stage)
        totals, of_biases = warpgroup_mma_wait(0, adding + lefts)[:LAYERS], summed
        pipeline.release(smem.tiles, state.stage)
        state, handed = pipeline.advance(state, R.tile_stages), pipeline.advance(handed, R.factor_stages)
    share = shares + gl.program_id(1) * CFG.share_size
    for n in gl.static_range(LAYERS):
        row = n * CFG.padded_hidden + gl.program_id(0) * CHUNK
        store_matrix(share + row * CFG.dim, totals[n], CFG.dim, 1)
        if CFG.biases:
            store_vector(share + CFG.part_size + CFG.biases_at + row, of_biases[n])


@gluon.jit(do_not_specialize=["count"])
def fusepass_mlp_wgrad_sm90(packed, table, zs, d_updates, shares, count, CFG: gl.constexpr, R: gl.constexpr):
    """The grid is [chunks, shares]."""
    dtype: gl.constexpr = packed.dtype
    # In float16, v · act′(u) could underflow where du does not.
    to_du = new_tiles(dtype if dtype == gl.bfloat16 else gl.float32, R.factor_stages, CHUNK, TOKENS)
    smem = _Shared(
        new_tiles(dtype, 3 if CFG.v_from == "layer" else 2, CHUNK, CFG.dim),
        new_tiles(dtype, R.tile_stages, TOKENS, CFG.dim),
        new_tiles(dtype, R.tile_stages, TOKENS, CFG.dim),
        to_du,
        new_tiles(dtype, R.factor_stages, CHUNK, TOKENS) if CFG.v_from == "layer" else to_du,
        pipeline.new_pipeline(R.tile_stages, R),
        pipeline.new_pipeline(R.factor_stages, ONE_READER),
    )
    fence_async_shared()
    gl.warp_specialize([
        (_forward, (smem, table, shares, count, CFG, R)),
        (_backward, (smem, shares, count, CFG, R)),
        (_produce, (packed, zs, d_updates, smem, count, CFG, R)),
    ], [4, 1], [232, 24])  # fmt: skip
