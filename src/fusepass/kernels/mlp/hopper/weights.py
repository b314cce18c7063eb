"""The weights in shared memory: their stages, the producer that fills them, and the products that read them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, lines, new_tiles, swizzled, zeros
from fusepass.kernels.mlp.hopper import config
from fusepass.kernels.mlp.hopper.tiles import TOKENS
from fusepass.kernels.runtime.triton_compat import async_load, tma_load

CHUNK = gl.constexpr(config.CHUNK)


class Weights(NamedTuple):
    """Stages of [CHUNK, C], and their pipelines. `up` stands in for what a kernel does not have."""

    up: Any
    second: Any  # the value layer's, in step with `up`
    down: Any
    up_pipe: pipeline.Pipeline
    down_pipe: pipeline.Pipeline


@gluon.jit
def new_weights(packed, CFG: gl.constexpr, R: gl.constexpr):
    up, up_pipe = new_tiles(packed.dtype, R.up_stages, CHUNK, CFG.dim), pipeline.new_pipeline(R.up_stages, R)
    second = new_tiles(packed.dtype, R.up_stages, CHUNK, CFG.dim) if CFG.v_from == "layer" else up
    down = new_tiles(packed.dtype, R.down_stages, CHUNK, CFG.dim) if CFG.out else up
    down_pipe = pipeline.new_pipeline(R.down_stages, R) if CFG.out else up_pipe
    fence_async_shared()
    return Weights(up, second, down, up_pipe, down_pipe)


@gluon.jit
def produce(packed, weights, count, CFG: gl.constexpr, R: gl.constexpr):
    """Copies all the weights once for each of this program's tiles, out of `count` tokens."""
    BYTES: gl.constexpr = 2 * CHUNK * CFG.dim
    up, down = pipeline.start(), pipeline.start()
    gdc_wait()
    for _ in range(gl.program_id(0) * (R.consumers * TOKENS), count, gl.num_programs(0) * (R.consumers * TOKENS)):
        for row in range(0, CFG.padded_hidden if CFG.out else CFG.rows, CHUNK):
            filled = pipeline.acquire(weights.up_pipe, up, 2 * BYTES if CFG.v_from == "layer" else BYTES)
            tma_load(packed, (row, 0), filled, weights.up.index(up.stage))
            if CFG.v_from == "layer":
                tma_load(packed, (CFG.padded_hidden + row, 0), filled, weights.second.index(up.stage))
            up = pipeline.advance(up, R.up_stages)
            if CFG.out:
                filled = pipeline.acquire(weights.down_pipe, down, BYTES)
                tma_load(packed, (CFG.rows + row, 0), filled, weights.down.index(down.stage))
                down = pipeline.advance(down, R.down_stages)


@gluon.jit
def fetch_resident(packed, ROWS: gl.constexpr, C: gl.constexpr, WARPS: gl.constexpr):
    """Starts the copy of packed rows that a kernel without a producer keeps in shared memory."""
    LAYOUT: gl.constexpr = lines(8, WARPS)
    rows, channels = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, C, gl.SliceLayout(0, LAYOUT))
    tile = gl.allocate_shared_memory(packed.dtype.element_ty, [ROWS, C], swizzled(packed.dtype.element_ty, C))
    async_load(tile, packed + rows[:, None] * C + channels[None, :])
    async_copy.commit_group()
    return tile


@gluon.jit
def as_left(tile, weights, COLUMNS: gl.constexpr):
    """A product's sums, as the left operand of another with so many columns."""
    return gl.convert_layout(tile.to(weights.up.dtype), left_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def start_transposed(left, rows):
    """Starts left · rowsᵀ, for one stage's `rows`."""
    return warpgroup_mma(left, rows.permute((1, 0)), zeros(CHUNK), use_acc=False, is_async=True)


@gluon.jit
def start_layers(z, weights, state, CFG: gl.constexpr):
    """Starts the products of z with the next chunk of each of an mlp's layers up."""
    pipeline.wait(weights.up_pipe, state)
    pending = (start_transposed(z, weights.up.index(state.stage)),)
    if CFG.v_from == "layer":
        pending += (start_transposed(z, weights.second.index(state.stage)),)
    return pending
