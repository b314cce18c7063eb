"""dQ = scale · dS K and δ on Hopper, perhaps with a pair bias. The shapes are those of `backward_kernels.py`.

A consumer holds 64 queries, and loops over the keys from the last block to the first.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.call import BackwardTensors
from fusepass.kernels.attention.hopper import mailbox, masks, mma, smem
from fusepass.kernels.attention.hopper.backward import recompute
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import new_tiles, sums_layout, zeros


class Inputs(NamedTuple):
    """What the kernel reads: as descriptors, or as their tiles in shared memory."""

    queries: recompute.QueryInputs
    k: Any
    v: Any
    pair_bias: Any


def launch_dq(launch: Launch, tensors: BackwardTensors) -> None:
    args = *recompute.dq_arguments(launch, tensors), launch.descriptor(launch.pair_bias, 64, launch.config.block)
    launch.add(fusepass_attention_bwd_dq_sm90, *args, masks.prepare_mask(launch))


@gluon.jit
def _load_keys(sources, shared, pipe, state, tile, key, C: gl.constexpr):
    """Fills one stage with a block of K and V, and each consumer's pair bias."""
    BYTES: gl.constexpr = 2 * sources.k.block_type.nbytes
    filled = pipeline.acquire(pipe, state, BYTES + C.pair_bias * C.consumers * sources.pair_bias.block_type.nbytes)
    smem.load(sources.k, tile.at, key, 0, filled, shared.k.index(state.stage))
    smem.load(sources.v, tile.at, key, 0, filled, shared.v.index(state.stage))
    for g in gl.static_range(gl.constexpr(C.pair_bias * C.consumers)):
        target = shared.pair_bias.index(state.stage * C.consumers + g)
        smem.load(sources.pair_bias, tile.at, tile.first + 64 * g, key, filled, target)


@gluon.jit
def _produce(sources, shared, mailboxes, pipes, mask, shape, C: gl.constexpr):
    """Loads each tile's queries, and then its blocks of keys."""
    own_state, state, end = pipeline.start(), pipeline.start(), own_tiles(shape, C)
    tile = mailbox.send(mailboxes, pipes.own, own_state, gl.to_tensor(0), end, mask, shape, False, C)
    while tile.number >= 0:
        recompute.load_queries(sources.queries, shared.queries, pipes.own, own_state, tile.at, tile.first, 1, C)
        blocks, own_state = masks.blocks_of(tile, mask, C), pipeline.advance(own_state, 1)
        for position in range(tile.count - 1, -1, -1):
            key = masks.key_block(blocks, position, C) * C.block
            _load_keys(sources, shared, pipes.loop, state, tile, key, C)
            if C.listed:
                masks.prefetch(blocks, position, tile.first, key, shape, False, C)
            state = pipeline.advance(state, C.stages)
        tile = mailbox.send(mailboxes, pipes.own, own_state, tile.number + 1, end, mask, shape, False, C)


@gluon.jit
def _load_bias(shared, stage, G: gl.constexpr, C: gl.constexpr):
    return shared.pair_bias.index(stage * C.consumers + G).load(sums_layout(C.block)) if C.pair_bias else 0.0


@gluon.jit
def _d_scores(s, d_weights, bias, own, first, position, blocks, shape, scales, IS_LAST: gl.constexpr, C: gl.constexpr):
    """One block's dS, as an operand."""
    _, d_scores = recompute.recompute(s, d_weights, bias, own.rows, scales, C)
    if C.causal or C.listed or (C.ragged and IS_LAST):
        d_scores = masks.masked(d_scores, 0.0, first, position, blocks, shape, C)
    return mma.as_left(d_scores, C)


@gluon.jit
def _key_loop(own, shared, pipes, state, first, blocks, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """dS K for the 64 queries from `first` on over these `Blocks` of keys, and the pipeline's next state."""
    pipeline.wait(pipes.loop, state)
    pipeline.pingpong_wait(G, C)
    started = recompute.start_scores(own, shared, state.stage, C)
    pipeline.pingpong_arrive(G, C)
    bias = _load_bias(shared, state.stage, G, C)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    d_scores = _d_scores(s, d_weights, bias, own, first, blocks.count - 1, blocks, shape, scales, True, C)
    total = zeros(C.dim)
    pipeline.release_loaded(pipes.own, 0)  # any sooner, its fence would wait for the last tile's stores
    for done in range(1, blocks.count):
        before, state = state.stage, pipeline.advance(state, C.stages)
        pipeline.wait(pipes.loop, state)
        pipeline.pingpong_wait(G, C)
        adding = mma.start(d_scores, shared.k, before, total, False, True)
        next_scores = mma.start_scores(own.q, shared.k, state.stage, C)
        total = warpgroup_mma_wait(1, deps=[adding])  # the third product needs the registers of dS
        next_d_weights = mma.start_scores(own.d_out, shared.v, state.stage, C)
        pipeline.pingpong_arrive(G, C)
        bias = _load_bias(shared, state.stage, G, C)
        s, d_weights = warpgroup_mma_wait(0, deps=(next_scores, next_d_weights))
        pipeline.release(pipes.loop, before)
        d_scores = _d_scores(s, d_weights, bias, own, first, blocks.count - 1 - done, blocks, shape, scales, False, C)
    total = warpgroup_mma_wait(0, deps=[mma.start(d_scores, shared.k, state.stage, total, False, True)])
    pipeline.release(pipes.loop, state.stage)
    return total, pipeline.advance(state, C.stages)


@gluon.jit
def _consume(d_q, deltas, shared, mailboxes, pipes, mask, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles."""
    own_state, state = pipeline.start(), pipeline.start()
    pipeline.pingpong_start(G, C)
    tile = mailbox.receive(mailboxes, pipes.own, own_state, C)
    while tile.number >= 0:
        own, row = recompute.own_queries(shared.queries, G, C), tile.first + 64 * G
        total, state = _key_loop(own, shared, pipes, state, row, masks.blocks_of(tile, mask, C), shape, scales, G, C)
        smem.start_stores((d_q,), (total * scales.gradient,), (tile.at,), row, G)
        recompute.store_deltas(deltas, tile.at, row, shape.rows, own, C)
        own_state = pipeline.advance(own_state, 1)
        tile = mailbox.receive(mailboxes, pipes.own, own_state, C)
    pipeline.pingpong_finish(G, C)
    smem.wait_for_stores()


@gluon.jit
def fusepass_attention_bwd_dq_sm90(
    q, d_out, saved_out, stats, k, v, d_q, deltas, pair_bias, mask, shape, scales, C: gl.constexpr
):
    """dQ and δ on Hopper. All tensors but `deltas` and those of the `mask` are descriptors."""
    k_tiles = new_tiles(q.dtype, C.stages, C.block, C.dim)
    v_tiles = new_tiles(q.dtype, C.stages, C.block, C.dim)
    bias_tiles = new_tiles(q.dtype, C.stages * C.consumers, 64, C.block) if C.pair_bias else k_tiles
    shared = Inputs(recompute.new_queries(q.dtype, saved_out.dtype, C.consumers, C), k_tiles, v_tiles, bias_tiles)
    pipes, output = pipeline.new_pipelines(C), smem.new_output(d_q, C)
    sources = Inputs(recompute.QueryInputs(q, d_out, saved_out, stats), k, v, pair_bias if C.pair_bias else k)
    mailboxes = mailbox.new_mailboxes(C)
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (output, deltas, shared, mailboxes, pipes, mask, shape, scales, 0, C)),
        (_consume, (output, deltas, shared, mailboxes, pipes, mask, shape, scales, 1, C)),
        (_produce, (sources, shared, mailboxes, pipes, mask, shape, C)),
    ], [4, 1], [232, 40])  # fmt: skip
