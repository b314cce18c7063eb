"""dQ = scale · dS K and δ on Hopper, without a bias. The shapes are those of the portable `backward.py`.

A consumer holds 64 queries, and loops over the keys from the last block to the first.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.call import BackwardTensors
from fusepass.kernels.attention.hopper import mma, smem
from fusepass.kernels.attention.hopper.backward import recompute
from fusepass.kernels.attention.hopper.config import Launch
from fusepass.kernels.attention.hopper.tile_scheduler import key_blocks, own_tiles, tile_at
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import new_tiles, zeros


class Inputs(NamedTuple):
    """What the kernel reads: as descriptors, or as their tiles in shared memory."""

    queries: recompute.QueryInputs
    k: Any
    v: Any


def launch_dq(launch: Launch, tensors: BackwardTensors) -> None:
    launch.add(fusepass_attention_bwd_dq_sm90, *recompute.dq_arguments(launch, tensors))


@gluon.jit
def _produce(sources, shared, pipes, shape, C: gl.constexpr):
    """Loads each tile's queries, and then its blocks of K and V."""
    own_state, state = pipeline.start(), pipeline.start()
    for tile in range(own_tiles(shape, C)):
        at, first = tile_at(tile, shape, False, C)
        recompute.load_queries(sources.queries, shared.queries, pipes.own, own_state, at, first, 1, C)
        own_state = pipeline.advance(own_state, 1)
        for block in range(key_blocks(first, shape, C) - 1, -1, -1):
            filled = pipeline.acquire(pipes.loop, state, 2 * sources.k.block_type.nbytes)
            smem.load(sources.k, at, block * C.block, 0, filled, shared.k.index(state.stage))
            smem.load(sources.v, at, block * C.block, 0, filled, shared.v.index(state.stage))
            state = pipeline.advance(state, C.stages)


@gluon.jit
def _d_scores(s, d_weights, own, first, block, shape, scales, EDGE: gl.constexpr, C: gl.constexpr):
    """One block's dS, as an operand."""
    _, d_scores = recompute.recompute(s, d_weights, 0.0, own.rows, scales, C)
    return mma.as_left(mma.masked(d_scores, 0.0, first, block, shape, C) if EDGE else d_scores, C)


@gluon.jit
def _key_loop(own, shared, pipes, state, first, count, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """dS K for the 64 queries from `first` on over `count` blocks of keys, and the pipeline's next state."""
    pipeline.wait(pipes.loop, state)
    pipeline.pingpong_wait(G, C)
    started = recompute.start_scores(own, shared, state.stage, C)
    pipeline.pingpong_arrive(G, C)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    d_scores = _d_scores(s, d_weights, own, first, count - 1, shape, scales, C.causal or C.ragged, C)
    total = zeros(C.dim)
    pipeline.release_loaded(pipes.own, 0)  # any sooner, its fence would wait for the last tile's stores
    for done in range(1, count):
        before, state = state.stage, pipeline.advance(state, C.stages)
        pipeline.wait(pipes.loop, state)
        pipeline.pingpong_wait(G, C)
        adding = mma.start(d_scores, shared.k, before, total, False, True)
        next_scores = mma.start_scores(own.q, shared.k, state.stage, C)
        total = warpgroup_mma_wait(1, deps=[adding])  # the third product needs the registers of dS
        next_d_weights = mma.start_scores(own.d_out, shared.v, state.stage, C)
        pipeline.pingpong_arrive(G, C)
        s, d_weights = warpgroup_mma_wait(0, deps=(next_scores, next_d_weights))
        pipeline.release(pipes.loop, before)
        d_scores = _d_scores(s, d_weights, own, first, count - 1 - done, shape, scales, C.causal, C)
    total = warpgroup_mma_wait(0, deps=[mma.start(d_scores, shared.k, state.stage, total, False, True)])
    pipeline.release(pipes.loop, state.stage)
    return total, pipeline.advance(state, C.stages)


@gluon.jit
def _consume(d_q, deltas, shared, pipes, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles."""
    own_state, state = pipeline.start(), pipeline.start()
    pipeline.pingpong_start(G, C)
    for tile in range(own_tiles(shape, C)):
        at, first = tile_at(tile, shape, False, C)
        pipeline.wait(pipes.own, own_state)
        own = recompute.own_queries(shared.queries, G, C)
        own_state, row = pipeline.advance(own_state, 1), first + 64 * G
        total, state = _key_loop(own, shared, pipes, state, row, key_blocks(first, shape, C), shape, scales, G, C)
        smem.start_stores((d_q,), (total * scales.gradient,), (at,), row, G)
        recompute.store_deltas(deltas, at, row, shape.rows, own, C)
    pipeline.pingpong_finish(G, C)
    smem.wait_for_stores()


@gluon.jit
def fusepass_attention_bwd_dq_sm90(q, d_out, out_fp32, stats, k, v, d_q, deltas, shape, scales, C: gl.constexpr):
    """dQ and δ on Hopper. The first seven arguments are descriptors."""
    k_tiles = new_tiles(q.dtype, C.stages, C.block, C.dim)
    v_tiles = new_tiles(q.dtype, C.stages, C.block, C.dim)
    shared = Inputs(recompute.new_queries(q.dtype, C.consumers, C), k_tiles, v_tiles)
    pipes, output = pipeline.new_pipelines(C), smem.new_output(d_q, C)
    sources = Inputs(recompute.QueryInputs(q, d_out, out_fp32, stats), k, v)
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (output, deltas, shared, pipes, shape, scales, 0, C)),
        (_consume, (output, deltas, shared, pipes, shape, scales, 1, C)),
        (_produce, (sources, shared, pipes, shape, C)),
    ], [4, 1], [232, 40])  # fmt: skip
