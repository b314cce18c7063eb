"""The float32 backward on Hopper. Its formulas, shapes and units are those of `backward_kernels.py`.

For dQ a consumer owns 64 rows of Q and dO, and blocks of K and V take turns in the pipe. For dK and dV it is the other
way round. The stages are even in number, so such a pair never wraps round.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fusepass.kernels.attention.call import BackwardTensors, View
from fusepass.kernels.attention.hopper import mma, smem
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.split_fp16 import pipe as pipes
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles, tile_at
from fusepass.kernels.attention.scores import without_ones
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE, in_units, row_units
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, new_tiles, rows_layout, zeros
from fusepass.kernels.runtime.triton_compat import barrier

_UNSCALE = gl.constexpr(1 / SPLIT_FP16_SCALE.value)
_ROW_MAX, _LOG_ROW_SUM, _DELTA, _UNIT = map(gl.constexpr, range(4))  # the vectors that come with a block of dO


class Shared(NamedTuple):
    """What is in shared memory."""

    pipe: pipes.Pipe
    own: Any  # the low halves of each consumer's two operands, for which it has no registers left
    vectors: Any  # four for each pair of stages


def launch_dq(launch: Launch, tensors: BackwardTensors) -> None:
    call = launch.call
    sources = [launch.descriptor(view, launch.config.block) for view in (call.k, call.v)]
    own = [launch.strided(view, 8) for view in (call.q, tensors.d_out, tensors.saved_out, tensors.d_q)]
    args = *sources, *own, launch.strided(tensors.stats), launch.strided(tensors.deltas), call.out_of_range
    launch.add(fusepass_attention_bwd_dq_split_fp16_sm90, *args, registers=pipes.REGISTERS)


def launch_dkdv(launch: Launch, tensors: BackwardTensors, units: View) -> None:
    call, block = launch.call, launch.config.block
    sources = [launch.descriptor(view, block) for view in (call.q, tensors.d_out)]
    vectors = [launch.descriptor(view, 1, block) for view in (tensors.stats, tensors.deltas, units)]
    own = [launch.strided(view, 8) for view in (call.k, call.v, tensors.d_k, tensors.d_v)]
    args = *sources, *vectors, *own, call.out_of_range
    launch.add(fusepass_attention_bwd_dkdv_split_fp16_sm90, *args, registers=pipes.REGISTERS)


@gluon.jit
def _produce(sources, shared, shape, C: gl.constexpr):
    """Loads each tile's pairs of blocks. Any sources after the first two are the statistics, δ and the units."""
    VECTORS: gl.constexpr = 4 * (len(sources) > 2)
    state = pipeline.start()
    for tile in range(own_tiles(shape, C)):
        at, _ = tile_at(tile, shape, False, C)
        for first in range(0, shape.loop_length, C.block):
            second = pipes.copy_block(sources[0], at, first, shared.pipe, state, C)
            following = pipes.copy_block(sources[1], at, first, shared.pipe, second, C, VECTORS * 4 * C.block)
            for n in gl.static_range(VECTORS):
                source, target = sources[2 if n < _DELTA else n + 1], shared.vectors.index(2 * state.stage + n)
                smem.load(
                    source, at, 1 if n == _LOG_ROW_SUM else 0, first, shared.pipe.copied.index(second.stage), target
                )
            state = following


@gluon.jit
def _split(pipe, shape, HAS_GRADIENT: gl.constexpr, C: gl.constexpr):
    state = pipeline.start()
    for _ in range(own_tiles(shape, C) * gl.cdiv(shape.loop_length, C.block)):
        state = pipes.split_block(pipes.wait_for_copy(pipe, state, C), pipe, state, C)
        state = pipes.split_block(pipes.wait_for_copy(pipe, state, C), pipe, state, C, HAS_GRADIENT)


@gluon.jit
def _load_own(tensor, at, first, end, C: gl.constexpr):
    """Loads 64 rows. The last one stands in for those past the `end`."""
    base, stride = mma.matrix_at(tensor, at, 8)
    rows = gl.minimum(first + gl.arange(0, 64, rows_layout(C.dim)), end - 1)
    return gl.load(base + rows[:, None] * stride + gl.arange(0, C.dim, columns_layout(C.dim))[None, :])


@gluon.jit
def _own_operands(tiles, shared, G: gl.constexpr, C: gl.constexpr):
    """The halves of a consumer's two tiles, which are scaled already."""
    own = ()
    for n in gl.static_range(2):
        high, low = pipes.halves(tiles[n])
        shared.own.index(2 * G + n).store(low)
        own += ((pipes.as_left(high, C), shared.own.index(2 * G + n)),)
    fence_async_shared()
    barrier()
    return own


@gluon.jit
def _start_scores(own, pipe, state, MIRRORED: gl.constexpr):
    """Starts Q Kᵀ and dO Vᵀ, or their transposes. It also gives the state of the pair's second block."""
    second = pipeline.State(state.stage + 1, state.phase)
    pipeline.wait(pipe, state)
    pipeline.wait(pipe, second)
    scores = pipes.start_product(own[0], pipe, state, True, MIRRORED)
    return scores, pipes.start_product(own[1], pipe, second, True, MIRRORED), second


@gluon.jit
def _in_row_units(tile, C: gl.constexpr):
    """A tile as a left operand, and the column of its rows' units."""
    units = row_units(tile)
    return pipes.left_halves(in_units(tile, units), C), units[:, None]


@gluon.jit
def _release(pipe, second, C: gl.constexpr):
    """Frees a pair of stages, and gives the next state."""
    pipeline.release(pipe, second.stage - 1)
    pipeline.release(pipe, second.stage)
    return pipeline.advance(second, C.stages)


@gluon.jit
def _consume_dq(tensors, shared, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes dQ and δ for 64 rows of each of this program's tiles. The portable `_corrected` explains the residue."""
    q, d_out, saved_out, d_q, stats, deltas = tensors
    pipe, state, end = shared.pipe, pipeline.start(), shape.rows
    for tile in range(own_tiles(shape, C)):
        at, first = tile_at(tile, shape, False, C)
        first += 64 * G
        i = first + gl.arange(0, 64, rows_layout(C.block))
        base, stride = mma.matrix_at(stats, at, 1)
        row_max, log_row_sum = gl.load(base + i, i < end, 0.0), gl.load(base + stride + i, i < end, 0.0)
        q_rows, d_rows = _load_own(q, at, first, end, C), _load_own(d_out, at, first, end, C)
        delta, unit = gl.sum(d_rows * _load_own(saved_out, at, first, end, C), 1), row_units(d_rows)
        own = _own_operands((q_rows * SPLIT_FP16_SCALE, in_units(d_rows, unit)), shared, G, C)
        total, mean_key, residues = zeros(C.dim), zeros(C.dim), zeros(8)
        for key in range(0, shape.loop_length, C.block):
            scores, products, second = _start_scores(own, pipe, state, False)
            s = warpgroup_mma_wait(3, deps=[scores])
            weights = without_ones(gl.exp2(gl.fma(s - row_max[:, None], scales.exponent, log_row_sum[:, None] * -1.0)))
            if C.ragged:
                last = gl.full((64,), shape.loop_length - 1 - key, gl.int32, rows_layout(C.block))
                weights = gl.where(mma.columns_up_to(last, C.block), weights, 0.0)
            d_weights = warpgroup_mma_wait(0, deps=[products])
            d_scores = weights * gl.fma(d_weights, (unit * _UNSCALE)[:, None], delta[:, None] * -1.0)
            rough = pipes.as_left(weights.to(gl.float16), C)
            averaging = warpgroup_mma(rough, pipes.block_halves(pipe, state)[0], mean_key, is_async=True)
            residues += mma.eight_sums(d_scores)
            left, units = _in_row_units(d_scores, C)
            added, mean_key = warpgroup_mma_wait(0, deps=[pipes.start_product(left, pipe, state, False), averaging])
            total, state = gl.fma(added, units * _UNSCALE, total), _release(pipe, second, C)
        residue = gl.convert_layout(gl.sum(residues, 1), rows_layout(C.dim), assert_trivial=True)
        mma.store_tile(d_q, at, first, end, (total - residue[:, None] * (mean_key * _UNSCALE)) * scales.gradient)
        gl.store(mma.matrix_at(deltas, at, 1)[0] + i, delta + residue, i < end)


@gluon.jit
def _vector(shared, state, N: gl.constexpr, C: gl.constexpr):
    return shared.vectors.index(2 * state.stage + N).load(columns_layout(C.block))[None, :]


@gluon.jit
def _consume_dkdv(tensors, shared, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes dK and dV for 64 rows of each of this program's tiles. Queries past the end add zeros."""
    k, v, d_k, d_v = tensors
    pipe, state, end = shared.pipe, pipeline.start(), shape.rows
    for tile in range(own_tiles(shape, C)):
        at, first = tile_at(tile, shape, True, C)
        first += 64 * G
        k_rows, v_rows = _load_own(k, at, first, end, C), _load_own(v, at, first, end, C)
        own = _own_operands((k_rows * SPLIT_FP16_SCALE, v_rows * SPLIT_FP16_SCALE), shared, G, C)
        k_sum, v_sum = zeros(C.dim), zeros(C.dim)
        for _ in range(gl.cdiv(shape.loop_length, C.block)):
            scores, products, second = _start_scores(own, pipe, state, True)
            s = warpgroup_mma_wait(3, deps=[scores]) - _vector(shared, state, _ROW_MAX, C)
            weights = gl.exp2(gl.fma(s, scales.exponent, _vector(shared, state, _LOG_ROW_SUM, C) * -1.0))
            d_weights, unit = warpgroup_mma_wait(0, deps=[products]), _vector(shared, state, _UNIT, C)
            d_scores = without_ones(weights) * gl.fma(
                d_weights, unit * _UNSCALE, _vector(shared, state, _DELTA, C) * -1.0
            )
            left, v_units = _in_row_units(weights * (unit * SPLIT_FP16_SCALE), C)  # tiny ones keep their bits
            adding = pipes.start_product(left, pipe, second, False)
            left, k_units = _in_row_units(d_scores, C)
            v_sum = gl.fma(warpgroup_mma_wait(0, deps=[adding]), v_units * _UNSCALE, v_sum)
            added = warpgroup_mma_wait(0, deps=[pipes.start_product(left, pipe, state, False)])
            k_sum, state = gl.fma(added, k_units * _UNSCALE, k_sum), _release(pipe, second, C)
        mma.store_tile(d_k, at, first, end, k_sum * scales.gradient)
        mma.store_tile(d_v, at, first, end, v_sum)


@gluon.jit
def _new_shared(C: gl.constexpr):
    own = new_tiles(gl.float16, 2 * C.consumers, 64, C.dim)
    shared = Shared(pipes.new_pipe(C), own, smem.new_vectors(gl.float32, 2 * C.stages, C.block))
    fence_async_shared()
    return shared


@gluon.jit
def fusepass_attention_bwd_dq_split_fp16_sm90(
    k, v, q, d_out, saved_out, d_q, stats, deltas, out_of_range, shape, scales, C: gl.constexpr
):
    """dQ and δ in float32 on Hopper. The first two arguments are descriptors."""
    if gl.load(out_of_range) != 0:
        return
    shared, sources, tensors = _new_shared(C), (k, v), (q, d_out, saved_out, d_q, stats, deltas)
    gl.warp_specialize([
        (_consume_dq, (tensors, shared, shape, scales, 0, C)),
        (_consume_dq, (tensors, shared, shape, scales, 1, C)),
        (_split, (shared.pipe, shape, False, C)),
        (_produce, (sources, shared, shape, C)),
    ], [4, 4, 1], [216, 56, 24])  # fmt: skip


@gluon.jit
def fusepass_attention_bwd_dkdv_split_fp16_sm90(
    q, d_out, stats, deltas, units, k, v, d_k, d_v, out_of_range, shape, scales, C: gl.constexpr
):
    """dK and dV in float32 on Hopper. The first five arguments are descriptors."""
    if gl.load(out_of_range) != 0:
        return
    shared, sources, tensors = _new_shared(C), (q, d_out, stats, deltas, units), (k, v, d_k, d_v)
    gl.warp_specialize([
        (_consume_dkdv, (tensors, shared, shape, scales, 0, C)),
        (_consume_dkdv, (tensors, shared, shape, scales, 1, C)),
        (_split, (shared.pipe, shape, True, C)),
        (_produce, (sources, shared, shape, C)),
    ], [4, 4, 1], [216, 56, 24])  # fmt: skip
