"""dK = scale · dSᵀ Q and dV = pᵀ dO on Hopper. The shapes are those of `backward_kernels.py`.

A consumer holds 64 keys and values, and loops over the queries: with `C.grouped`, over those of each head in turn.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from fusepass.kernels.attention.call import BackwardTensors
from fusepass.kernels.attention.hopper import dropout, mailbox, masks, mma, smem
from fusepass.kernels.attention.hopper.backward.recompute import recompute
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles, with_fast
from fusepass.kernels.attention.scores import NO_SCORE, RowStats
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, left_layout, new_tiles, rows_layout, sums_layout, zeros


class Shared(NamedTuple):
    """The tiles in shared memory."""

    k: Any
    v: Any
    q: Any
    d_out: Any
    rows: Any  # the three vectors of each stage's `RowStats`
    pair_bias: Any
    key_bias: Any
    numbers: dropout.Numbers
    mailboxes: Any


class Keys(NamedTuple):
    """A consumer's 64 keys in its registers."""

    k: Any  # these two are operands
    v: Any
    bias: Any
    numbers: Any  # dropout's


def launch_dkdv(launch: Launch, tensors: BackwardTensors) -> None:
    """Adds the kernel to the plan."""
    call, descriptor, block = launch.call, launch.descriptor, launch.config.block
    sources = (
        descriptor(call.q, block),
        descriptor(call.k, 64),
        descriptor(call.v, 64),
        descriptor(tensors.d_out, block),
    )
    rows = descriptor(tensors.stats, 1, block), descriptor(tensors.deltas, 1, block)
    biases = descriptor(launch.pair_bias, block, 64), descriptor(launch.key_bias, 1, 64)
    targets = descriptor(tensors.d_k, 64), descriptor(tensors.d_v, 64)
    numbers, mask = dropout.descriptors(launch, over_keys=False), masks.prepare_mask(launch, over_keys=False)
    launch.add(fusepass_attention_bwd_dkdv_sm90, *sources, *rows, *biases, *numbers, *targets, mask)


@gluon.jit
def _load_keys(sources, shared, pipe, state, at, first, C: gl.constexpr):
    """Copies each consumer's K, V and key bias."""
    k, v, key_bias, numbers = sources
    BYTES: gl.constexpr = 2 * k.block_type.nbytes + C.key_bias * key_bias.block_type.nbytes
    filled = pipeline.acquire(pipe, state, C.consumers * (BYTES + C.dropout * numbers.block_type.nbytes))
    for g in gl.static_range(gl.constexpr(C.consumers)):
        slot = state.stage * C.consumers + g
        smem.load(k, at, first + 64 * g, 0, filled, shared.k.index(slot))
        smem.load(v, at, first + 64 * g, 0, filled, shared.v.index(slot))
        if C.key_bias:
            smem.load(key_bias, at, 0, first + 64 * g, filled, shared.key_bias.index(slot))
        if C.dropout:
            smem.load(numbers, at, 0, first + 64 * g, filled, shared.numbers.own.index(slot))


@gluon.jit
def _load_queries(sources, shared, pipe, state, at, first, key, C: gl.constexpr):
    """Fills one stage with a block of queries, and its pair bias for the tile that begins with this key."""
    q, d_out, stats, deltas, pair_bias, numbers = sources
    BYTES: gl.constexpr = 2 * q.block_type.nbytes + (3 + C.dropout) * stats.block_type.nbytes
    filled = pipeline.acquire(pipe, state, BYTES + C.pair_bias * C.consumers * pair_bias.block_type.nbytes)
    smem.load(q, at, first, 0, filled, shared.q.index(state.stage))
    smem.load(d_out, at, first, 0, filled, shared.d_out.index(state.stage))
    for n in gl.static_range(3):
        smem.load(stats if n < 2 else deltas, at, n % 2, first, filled, shared.rows.index(3 * state.stage + n))
    if C.dropout:
        smem.load(numbers, at, 0, first, filled, shared.numbers.loop.index(state.stage))
    for g in gl.static_range(gl.constexpr(C.pair_bias * C.consumers)):
        smem.load(pair_bias, at, first, key + 64 * g, filled, shared.pair_bias.index(state.stage * C.consumers + g))


@gluon.jit
def _produce(sources, shared, pipes, mask, shape, C: gl.constexpr):
    """Loads each tile's keys, and then the blocks of queries of each head that reads them."""
    of_keys, of_queries = sources
    key_state, state, end = pipeline.start(), pipeline.start(), own_tiles(shape, C)
    tile = mailbox.send(shared.mailboxes, pipes.own, key_state, gl.to_tensor(0), end, mask, shape, True, C)
    while tile.number >= 0:
        if tile.count > 0:
            _load_keys(of_keys, shared, pipes.own, key_state, tile.at, tile.first, C)
        else:
            mbarrier.arrive(pipes.own.filled.index(key_state.stage))
        blocks, key_state = masks.blocks_of(tile, mask, C), pipeline.advance(key_state, C.own_stages)
        for head in range(shape.outer.fast if C.grouped else 1):
            at = with_fast(tile.at, tile.at.fast + head)
            for position in range(tile.count - 1, -1, -1):
                first = masks.query_block(blocks, position, shape, C) * C.block
                _load_queries(of_queries, shared, pipes.loop, state, at, first, tile.first, C)
                if C.listed:
                    masks.prefetch(blocks, position, first, tile.first, shape, True, C)
                state = pipeline.advance(state, C.stages)
        tile = mailbox.send(shared.mailboxes, pipes.own, key_state, tile.number + 1, end, mask, shape, True, C)


@gluon.jit
def _own_keys(shared, slot, C: gl.constexpr):
    k, v = shared.k.index(slot), shared.v.index(slot)
    if C.in_registers:
        k, v = k.load(left_layout(C.block)), v.load(left_layout(C.block))
    bias = shared.key_bias.index(slot).load(rows_layout(C.block)) if C.key_bias else 0.0
    return Keys(k, v, bias, dropout.own_numbers(shared.numbers, slot, C))


@gluon.jit
def _start_scores(own, shared, stage, C: gl.constexpr):
    """Starts K Qᵀ and V dOᵀ."""
    return mma.start_scores(own.k, shared.q, stage, C), mma.start_scores(own.v, shared.d_out, stage, C)


@gluon.jit
def _load_bias(own, shared, stage, G: gl.constexpr, C: gl.constexpr):
    """One block's pair bias plus the key bias. The two are added in half precision, as in the forward."""
    bias = 0.0
    if C.pair_bias:
        bias = shared.pair_bias.index(stage * C.consumers + G).permute((1, 0)).load(sums_layout(C.block))
        if C.key_bias:
            bias += own.bias[:, None]
    return bias


@gluon.jit
def _row_stat(shared, stage, N: gl.constexpr, C: gl.constexpr):
    return shared.rows.index(3 * stage + N).load(columns_layout(C.block))[None, :]


@gluon.jit
def _outside_zeroed(weights, d_scores, key, first, shape, C: gl.constexpr):
    """Zeroes both under a causal mask and past the last query, in the block that begins with the query `first`."""
    unread, last = key - shape.diagonal - 1 - first, shape.loop_length - 1 - first
    if C.causal:
        if unread + 63 >= 0:
            removed = mma.columns_up_to(unread + gl.arange(0, 64, rows_layout(C.block)), C.block)
            weights, d_scores = gl.where(removed, 0.0, weights), gl.where(removed, 0.0, d_scores)
    if C.ragged:  # a query past the end reads as zeros, which an infinite key would turn into NaN
        if last + 1 < C.block:
            inside = mma.columns_up_to(last + gl.zeros((64,), gl.int32, rows_layout(C.block)), C.block)
            weights, d_scores = gl.where(inside, weights, 0.0), gl.where(inside, d_scores, 0.0)
    return weights, d_scores


@gluon.jit
def _recompute_transposed(
    s, d_weights, bias, own, shared, stage, key, position, blocks, shape, scales, C: gl.constexpr
):
    """What dropout leaves of pᵀ, and dSᵀ, for the 64 keys from `key` on."""
    if C.listed:
        s = masks.masked_transposed(s, NO_SCORE, key, position, blocks, shape, C)
    rows = RowStats(_row_stat(shared, stage, 0, C), _row_stat(shared, stage, 1, C), _row_stat(shared, stage, 2, C))
    if C.dropout:
        alive = dropout.mask(own.numbers, shared.numbers, stage, scales, C)
        d_weights = gl.where(alive, d_weights * scales.dropout, 0.0)
    weights, d_scores = recompute(s, d_weights, bias, rows, scales, C)
    if C.dropout:
        weights = gl.where(alive, weights, 0.0)
    if not C.listed:
        first = masks.query_block(blocks, position, shape, C) * C.block
        weights, d_scores = _outside_zeroed(weights, d_scores, key, first, shape, C)
    return weights, d_scores


@gluon.jit
def _start_adding(p, d_s, d_k, d_v, shared, stage):
    """Starts adding one block to dK and to dV."""
    adding_to_v = mma.start(p, shared.d_out, stage, d_v, False, True)
    return mma.start(d_s, shared.q, stage, d_k, False, True), adding_to_v


@gluon.jit
def _query_loop(own, shared, pipes, state, key, blocks, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """dK without its scale and dV for the 64 keys from `key` on, and the pipeline's next state.

    One block's weights are recomputed while the tensor cores add the block before it. Three consumers, or heads
    of 128, lack the registers for that, and start their products "apart".
    """
    position = blocks.count - 1
    pipeline.wait(pipes.loop, state)
    pipeline.pingpong_wait(G, C)
    started = _start_scores(own, shared, state.stage, C)
    pipeline.pingpong_arrive(G, C)
    bias = _load_bias(own, shared, state.stage, G, C)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    weights, d_scores = _recompute_transposed(
        s, d_weights, bias, own, shared, state.stage, key, position, blocks, shape, scales, C
    )
    p, d_s = mma.as_left(weights, C), mma.as_left(d_scores, C)
    d_k, d_v = zeros(C.dim), zeros(C.dim)
    if C.in_registers:
        pipeline.release_loaded(pipes.own, 0)
    for _ in range(1, blocks.count * (shape.outer.fast if C.grouped else 1)):
        position = (gl.where(position == 0, blocks.count, position) if C.grouped else position) - 1
        before, state = state.stage, pipeline.advance(state, C.stages)
        pipeline.wait(pipes.loop, state)
        pipeline.pingpong_wait(G, C)
        if C.order == "apart":
            d_k, d_v = warpgroup_mma_wait(0, deps=_start_adding(p, d_s, d_k, d_v, shared, before))
            next_scores = _start_scores(own, shared, state.stage, C)
            pipeline.release(pipes.loop, before)
        else:
            next_scores = _start_scores(own, shared, state.stage, C)
            adding = _start_adding(p, d_s, d_k, d_v, shared, before)
        pipeline.pingpong_arrive(G, C)
        bias = _load_bias(own, shared, state.stage, G, C)
        s, d_weights = warpgroup_mma_wait(0 if C.order == "apart" else 2, deps=next_scores)
        weights, d_scores = _recompute_transposed(
            s, d_weights, bias, own, shared, state.stage, key, position, blocks, shape, scales, C
        )
        if C.order != "apart":
            d_scores = pipeline.pinned(d_scores, pipes.loop, state)
            d_k, d_v = warpgroup_mma_wait(0, deps=adding)
            pipeline.release(pipes.loop, before)
        p, d_s = mma.as_left(weights, C), mma.as_left(d_scores, C)
    d_k, d_v = warpgroup_mma_wait(0, deps=_start_adding(p, d_s, d_k, d_v, shared, state.stage))
    pipeline.release(pipes.loop, state.stage)
    return d_k, d_v, pipeline.advance(state, C.stages)


@gluon.jit
def _consume(outputs, shared, pipes, mask, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles."""
    key_state, state = pipeline.start(), pipeline.start()
    pipeline.pingpong_start(G, C)
    tile = mailbox.receive(shared.mailboxes, pipes.own, key_state, C)
    while tile.number >= 0:
        slot, key = key_state.stage * C.consumers + G, tile.first + 64 * G
        if tile.count > 0 if C.listed else True:
            own, blocks = _own_keys(shared, slot, C), masks.blocks_of(tile, mask, C)
            d_k, d_v, state = _query_loop(own, shared, pipes, state, key, blocks, shape, scales, G, C)
        else:
            d_k, d_v = zeros(C.dim), zeros(C.dim)
            if C.in_registers:
                pipeline.release(pipes.own, 0)
        gradients = d_k * scales.gradient, d_v * scales.dropout if C.dropout else d_v
        smem.start_stores(outputs, gradients, (tile.at, tile.at), key, slot)
        if not C.in_registers:  # the results leave through the stage of their keys
            smem.wait_for_stores()
            pipeline.release(pipes.own, key_state.stage)
        key_state = pipeline.advance(key_state, C.own_stages)
        tile = mailbox.receive(shared.mailboxes, pipes.own, key_state, C)
    pipeline.pingpong_finish(G, C)
    smem.wait_for_stores()


@gluon.jit
def _new_shared(dtype: gl.constexpr, C: gl.constexpr):
    OWN: gl.constexpr = C.own_stages * C.consumers
    k, v = new_tiles(dtype, OWN, 64, C.dim), new_tiles(dtype, OWN, 64, C.dim)
    q = new_tiles(dtype, C.stages, C.block, C.dim)
    d_out = new_tiles(dtype, C.stages, C.block, C.dim)
    rows = smem.new_vectors(gl.float32, 3 * C.stages, C.block)
    pair_bias, key_bias = k, k  # stand-ins
    if C.pair_bias:
        pair_bias = new_tiles(dtype, C.stages * C.consumers, C.block, 64)
    if C.key_bias:
        key_bias = smem.new_vectors(dtype, OWN, 64)
    return Shared(k, v, q, d_out, rows, pair_bias, key_bias, dropout.new_numbers(k, C), mailbox.new_mailboxes(C))


@gluon.jit
def fusepass_attention_bwd_dkdv_sm90(
    q, k, v, d_out, stats, deltas, pair_bias, key_bias, k_numbers, q_numbers, d_k, d_v,
    mask, shape, scales, C: gl.constexpr,
):  # fmt: skip
    """dK and dV on Hopper. The first twelve arguments are descriptors."""
    gl.static_assert(C.own_stages == (1 if C.in_registers else 2))
    shared, pipes = _new_shared(k.dtype, C), pipeline.new_pipelines(C)
    of_keys = k, v, key_bias if C.key_bias else k, k_numbers if C.dropout else k
    sources = of_keys, (q, d_out, stats, deltas, pair_bias if C.pair_bias else k, q_numbers if C.dropout else k)
    if C.in_registers:
        outputs = smem.new_output(d_k, C), smem.new_output(d_v, C)
    else:
        outputs = smem.Output(d_k, shared.k), smem.Output(d_v, shared.v)
    fence_async_shared()
    if C.consumers == 2:
        gl.warp_specialize([
            (_consume, (outputs, shared, pipes, mask, shape, scales, 0, C)),
            (_consume, (outputs, shared, pipes, mask, shape, scales, 1, C)),
            (_produce, (sources, shared, pipes, mask, shape, C)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (outputs, shared, pipes, mask, shape, scales, 0, C)),
            (_consume, (outputs, shared, pipes, mask, shape, scales, 1, C)),
            (_consume, (outputs, shared, pipes, mask, shape, scales, 2, C)),
            (_produce, (sources, shared, pipes, mask, shape, C)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
