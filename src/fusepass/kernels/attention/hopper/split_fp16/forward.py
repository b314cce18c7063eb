"""The float32 forward on Hopper: out = softmax(scale · Q Kᵀ) V, for q [..., Lq, D] and k, v [..., Lk, D].

A consumer splits its own queries, and blocks of K and V take turns in the pipe. Training has checked the data's range
before this launch, and inference checks it here. The splitter looks for faint values in V. A number that is too large
has halves of inf and −inf, and so shows as a NaN in the result.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.call import Results
from fusepass.kernels.attention.hopper import mma, smem
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.split_fp16 import pipe as pipes
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles, tile_at
from fusepass.kernels.attention.scores import NO_SCORE, SPLIT_FP16_SHIFT, Softmax, shifted_exp
from fusepass.kernels.attention.split_fp16 import FAINT_RESULT, is_faint
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, rows_layout, sums_layout, zeros

_BY_COLUMNS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [1, 4], [0, 1]))  # a warp has whole columns


class Queries(NamedTuple):
    """Each consumer's queries in fp32, and their pipeline, which has one stage."""

    tiles: Any
    pipe: pipeline.Pipeline


def launch_forward(launch: Launch, results: Results) -> None:
    """Adds the kernel to the plan."""
    call, block, descriptor = launch.call, launch.config.block, launch.descriptor
    sources = descriptor(call.q, 64), descriptor(call.k, block), descriptor(call.v, block)
    targets = launch.strided(results.out, 8), launch.strided(results.saved_out, 8), launch.strided(results.stats)
    args = *sources, *targets, call.out_of_range
    launch.add(fusepass_attention_fwd_split_fp16_sm90, *args, registers=pipes.REGISTERS)


@gluon.jit
def _produce(sources, queries, pipe, shape, C: gl.constexpr):
    """Loads each tile's blocks. The last ends with the last key, since a few rows alone could be faint by chance."""
    q, k, v = sources
    state = pipeline.start()
    for tile in range(own_tiles(shape, C)):
        at, first = tile_at(tile, shape, False, C)
        filled = pipeline.acquire(queries.pipe, pipeline.State(0, tile % 2), C.consumers * q.block_type.nbytes)
        for g in gl.static_range(gl.constexpr(C.consumers)):
            smem.load(q, at, first + 64 * g, 0, filled, queries.tiles.index(g))
        for block in range(gl.cdiv(shape.loop_length, C.block)):
            key = gl.minimum(block * C.block, shape.loop_length - C.block)
            state = pipes.copy_block(k, at, key, pipe, state, C)
            state = pipes.copy_block(v, at, key, pipe, state, C)


@gluon.jit
def _flag(out_of_range, beyond):
    """Sets the flag if any element of a vector is true."""
    gl.store(out_of_range + 0 * beyond.to(gl.int32), 1, beyond)


@gluon.jit
def _check_values(block, out_of_range, C: gl.constexpr):
    """Looks for faint rows and channels in each 64 rows of V."""
    for first in gl.static_range(0, gl.constexpr(C.block), 64):
        rows = block.slice(first, 64)
        _flag(out_of_range, is_faint(gl.max(gl.abs(rows.load(pipes.BY_ROWS)), 1)))
        _flag(out_of_range, is_faint(gl.max(gl.abs(rows.load(_BY_COLUMNS)), 0)))


@gluon.jit
def _split(pipe, out_of_range, shape, C: gl.constexpr):
    """Splits each tile's blocks. A matrix's tiles take turns to check those of V."""
    state = pipeline.start()
    for tile in range(own_tiles(shape, C)):
        _, first = tile_at(tile, shape, False, C)
        checked = 2 * (first // C.rows) + 1
        for number in range(2 * gl.cdiv(shape.loop_length, C.block)):  # K and V in turn
            block = pipes.wait_for_copy(pipe, state, C)
            if not C.saves:
                if number == checked:
                    _check_values(block, out_of_range, C)
                    checked += 2 * gl.cdiv(shape.rows, C.rows)
            state = pipes.split_block(block, pipe, state, C)


@gluon.jit
def _own_queries(queries, tile, G: gl.constexpr, C: gl.constexpr):
    """The halves of this consumer's queries in the program's tile of that number."""
    pipeline.wait(queries.pipe, pipeline.State(0, tile % 2))
    rows = queries.tiles.index(G).load(sums_layout(C.dim))
    pipeline.release_loaded(queries.pipe, 0)
    halves = pipes.halves(rows * SPLIT_FP16_SCALE)
    return [gl.convert_layout(half, left_layout(C.block), assert_trivial=True) for half in halves]


@gluon.jit
def _add_block(sums, q, pipe, of_k, of_v, repeated, scales, G: gl.constexpr, C: gl.constexpr):
    """Adds a block to the `Softmax` of 64 queries, without its first `repeated` keys.

    A consumer's turn at the tensor cores is one block's values and the next one's scores. The long fp32 sum is kept out
    of them, since it would drift towards zero.
    """
    total, old_max, row_sum = sums
    pipeline.wait(pipe, of_k)
    scores = pipes.start_product(q, pipe, of_k, True)
    pipeline.pingpong_arrive(G, C)
    s = warpgroup_mma_wait(0, deps=[scores])
    pipeline.release(pipe, of_k.stage)
    if C.ragged:
        if repeated > 0:
            last = gl.full((64,), repeated - 1, gl.int32, rows_layout(C.block))
            s = gl.where(mma.columns_up_to(last, C.block), NO_SCORE, s)
    row_max = gl.maximum(old_max, gl.max(s, 1))
    weights = shifted_exp(s, row_max[:, None], scales, C)
    rescale = gl.exp2((old_max - row_max) * scales.exponent)
    row_sum = gl.fma(row_sum, mma.beside(rescale, row_sum), mma.eight_sums(weights))
    p = pipes.left_halves(weights, C)
    pipeline.wait(pipe, of_v)
    pipeline.pingpong_wait(G, C)
    added = warpgroup_mma_wait(0, deps=[pipes.start_product(p, pipe, of_v, False)])
    total = gl.fma(total, mma.beside(rescale, total), added)
    pipeline.release(pipe, of_v.stage)
    return Softmax(total, row_max, row_sum)


@gluon.jit
def _finish(sums, targets, out_of_range, at, first, end, C: gl.constexpr):
    """Normalises and stores a tile of the result, and with `C.saves` its copy and statistics."""
    ROWS: gl.constexpr = rows_layout(C.dim)
    row_sum = gl.convert_layout(gl.sum(sums.row_sum, 1), ROWS, assert_trivial=True)
    total = sums.total * ((1.0 / SPLIT_FP16_SCALE) / row_sum)[:, None]
    mma.store_tile(targets.out, at, first, end, total)
    if C.saves:
        mma.store_tile(targets.saved_out, at, first, end, total)
        base, stride = mma.matrix_at(targets.stats, at, 1)
        i = first + gl.arange(0, 64, ROWS)
        gl.store(base + i, gl.convert_layout(sums.row_max, ROWS, assert_trivial=True), i < end)
        gl.store(base + stride + i, gl.log2(row_sum * 2.0**-SPLIT_FP16_SHIFT), i < end)
    else:
        size = gl.sum(gl.abs(total), 1)
        _flag(out_of_range, (size * 0.0 != 0.0) | (size < C.dim * FAINT_RESULT))


@gluon.jit
def _consume(targets, queries, pipe, out_of_range, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles."""
    state = pipeline.start()
    pipeline.pingpong_start(G, C)
    for tile in range(own_tiles(shape, C)):
        q = _own_queries(queries, tile, G, C)
        sums = Softmax(zeros(C.dim), gl.full((64,), NO_SCORE, gl.float32, rows_layout(C.block)), zeros(8))
        pipeline.pingpong_wait(G, C)
        for block in range(gl.cdiv(shape.loop_length, C.block)):
            of_v, repeated = pipeline.advance(state, C.stages), (block + 1) * C.block - shape.loop_length
            sums = _add_block(sums, q, pipe, state, of_v, repeated, scales, G, C)
            state = pipeline.advance(of_v, C.stages)
        pipeline.pingpong_arrive(G, C)
        at, first = tile_at(tile, shape, False, C)
        _finish(sums, targets, out_of_range, at, first + 64 * G, shape.rows, C)
    pipeline.pingpong_finish(G, C)


@gluon.jit
def fusepass_attention_fwd_split_fp16_sm90(
    q, k, v, out, saved_out, stats, out_of_range, shape, scales, C: gl.constexpr
):
    """The float32 forward on Hopper. The first three arguments are descriptors."""
    if C.saves:
        if gl.load(out_of_range) != 0:
            return
    pipe, sources, targets = pipes.new_pipe(C), (q, k, v), Results(out, saved_out, stats)
    queries = Queries(new_tiles(gl.float32, C.consumers, 64, C.dim), pipeline.new_pipeline(1, C))
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (targets, queries, pipe, out_of_range, shape, scales, 0, C)),
        (_consume, (targets, queries, pipe, out_of_range, shape, scales, 1, C)),
        (_split, (pipe, out_of_range, shape, C)),
        (_produce, (sources, queries, pipe, shape, C)),
    ], [4, 4, 1], [208, 72, 24])  # fmt: skip
