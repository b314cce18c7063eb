"""The forward on Hopper: out = softmax(scale · Q Kᵀ) V, perhaps with a causal or a boolean mask, or with dropout.

    q [..., Lq, D]    k, v [..., Lk, D]

With `C.unshifted` it first tries the softmax without a maximum: see `retry`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fusepass.kernels.attention.call import Results
from fusepass.kernels.attention.hopper import dropout, mailbox, masks, mma, retry, smem
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.retry import NO_TILE
from fusepass.kernels.attention.hopper.softmax import Queries, key_loop
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles
from fusepass.kernels.attention.scores import divisor, finite, in_unshifted_range
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import left_layout, new_tiles, rows_layout


class Shared(NamedTuple):
    """The tiles in shared memory."""

    q: Any
    k: Any
    v: Any
    numbers: dropout.Numbers
    ones: Any
    mailboxes: Any


def launch_forward(launch: Launch, results: Results) -> None:
    """Adds the kernel to the plan."""
    call, block, descriptor = launch.call, launch.config.block, launch.descriptor
    sources = descriptor(call.q, 64), descriptor(call.k, block), descriptor(call.v, block)
    targets: tuple[Any, ...] = launch.strided(results.out, 8), None
    if launch.config.saves_copy:
        targets = descriptor(results.out, 64), descriptor(results.saved_out, 64)
    stats = launch.strided(results.stats) if launch.config.saves else None
    launch.add(
        fusepass_attention_fwd_sm90, *sources, *dropout.descriptors(launch), *targets, stats, masks.prepare_mask(launch)
    )


@gluon.jit
def _load_queries(q, numbers, shared, pipe, state, tile, C: gl.constexpr):
    """Copies each consumer's queries."""
    filled = pipeline.acquire(pipe, state, C.consumers * (q.block_type.nbytes + C.dropout * numbers.block_type.nbytes))
    for g in gl.static_range(gl.constexpr(C.consumers)):
        slot = state.stage * C.consumers + g
        smem.load(q, tile.at, tile.first + 64 * g, 0, filled, shared.q.index(slot))
        if C.dropout:
            smem.load(numbers, tile.at, 0, tile.first + 64 * g, filled, shared.numbers.own.index(slot))


@gluon.jit
def _load_keys(k, v, numbers, shared, pipe, state, at, first_key, C: gl.constexpr):
    """Fills one stage with a block of K and V."""
    filled = pipeline.acquire(pipe, state, 2 * k.block_type.nbytes + C.dropout * numbers.block_type.nbytes)
    smem.load(k, at, first_key, 0, filled, shared.k.index(state.stage))
    smem.load(v, at, first_key, 0, filled, shared.v.index(state.stage))
    if C.dropout:
        smem.load(numbers, at, 0, first_key, filled, shared.numbers.loop.index(state.stage))


@gluon.jit
def _produce(sources, shared, pipes, failures, mask, shape, C: gl.constexpr):
    """Loads all that this program's tiles read, and then the same for those that failed."""
    q, k, v, numbers = sources
    q_state, key_state = pipeline.start(), pipeline.start()
    begin, end, again = gl.to_tensor(0), own_tiles(shape, C), -1
    while begin != NO_TILE:
        tile = mailbox.send(shared.mailboxes, pipes.own, q_state, begin, end, mask, shape, False, C)
        while tile.number >= 0:
            _load_queries(q, numbers.own, shared, pipes.own, q_state, tile, C)
            blocks, q_state = masks.blocks_of(tile, mask, C), pipeline.advance(q_state, C.own_stages)
            for position in range(tile.count - 1, -1, -1):
                key = masks.key_block(blocks, position, C) * C.block
                _load_keys(k, v, numbers.loop, shared, pipes.loop, key_state, tile.at, key, C)
                if C.listed:
                    masks.prefetch(blocks, position, tile.first, key, shape, False, C)
                key_state = pipeline.advance(key_state, C.stages)
            tile = mailbox.send(shared.mailboxes, pipes.own, q_state, tile.number + 1, end, mask, shape, False, C)
        q_state = pipeline.advance(q_state, C.own_stages)
        again = retry.next_for_producer(again, failures, C) if C.unshifted else NO_TILE
        begin, end = again, again + 1


@gluon.jit
def _own_queries(shared, pipe, state, G: gl.constexpr, C: gl.constexpr):
    """This consumer's `Queries`."""
    slot = state.stage * C.consumers + G
    q, numbers = shared.q.index(slot), dropout.own_numbers(shared.numbers, slot, C)
    if C.in_registers:
        q = q.load(left_layout(C.block))
        pipeline.release_loaded(pipe, state.stage)
    return Queries(q, numbers)


@gluon.jit
def _finish_shifted(sums, targets, at, first, end, scales, G: gl.constexpr, C: gl.constexpr):
    """Normalises and stores a tile of the result, and with `C.saves` its statistics."""
    ROWS: gl.constexpr = rows_layout(C.dim)
    row_sum = divisor(gl.convert_layout(gl.sum(sums.row_sum, 1), ROWS, assert_trivial=True), C)
    total = sums.total * ((scales.dropout if C.dropout else 1.0) / row_sum)[:, None]
    if C.saves_copy:
        smem.start_stores((targets.out, targets.saved_out), (total, total), (at, at), first, G)
    else:
        mma.store_tile(targets.out, at, first, end, total)
    if C.saves:
        base, stride = mma.matrix_at(targets.stats, at, 1)
        i = first + gl.arange(0, 64, ROWS)
        gl.store(base + i, gl.convert_layout(finite(sums.row_max), ROWS, assert_trivial=True), i < end)
        gl.store(base + stride + i, gl.log2(row_sum), i < end)


@gluon.jit
def _finish_unshifted(sums, out, at, first, end, C: gl.constexpr):
    """Normalises and stores a tile of the result, and says whether the sums were in the safe range."""
    mma.store_tile(out, at, first, end, sums.total * mma.spread(1.0 / sums.row_sum, sums.total))
    return retry.all_of(in_unshifted_range(sums.row_sum, mma.eight_sums(gl.abs(sums.total))))


@gluon.jit
def _consume(targets, shared, pipes, failures, mask, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles, and then of those in which any consumer failed."""
    q_state, key_state = pipeline.start(), pipeline.start()
    again, failed = gl.to_tensor(-1), gl.to_tensor(NO_TILE)
    pipeline.pingpong_start(G, C)
    while again != NO_TILE:
        tile = mailbox.receive(shared.mailboxes, pipes.own, q_state, C)
        while tile.number >= 0:
            blocks, row = masks.blocks_of(tile, mask, C), tile.first + 64 * G
            own = _own_queries(shared, pipes.own, q_state, G, C)
            if (failed == NO_TILE) & (again < 0) if C.unshifted else False:
                bare, key_state = key_loop(own, shared, pipes.loop, key_state, row, blocks, shape, scales, False, G, C)
                fine = _finish_unshifted(bare, targets.out, tile.at, row, shape.rows, C)
                failed = gl.where(fine, failed, tile.number)
            else:
                sums, key_state = key_loop(own, shared, pipes.loop, key_state, row, blocks, shape, scales, True, G, C)
                _finish_shifted(sums, targets, tile.at, row, shape.rows, scales, G, C)
            if not C.in_registers:
                pipeline.release(pipes.own, q_state.stage)
            q_state = pipeline.advance(q_state, C.own_stages)
            tile = mailbox.receive(shared.mailboxes, pipes.own, q_state, C)
        pipeline.release(pipes.own, q_state.stage)
        q_state = pipeline.advance(q_state, C.own_stages)
        again = retry.next_for_consumer(again, failed, failures, G, C) if C.unshifted else gl.to_tensor(NO_TILE)
    pipeline.pingpong_finish(G, C)
    if C.saves_copy:
        smem.wait_for_stores()


@gluon.jit
def _new_shared(dtype: gl.constexpr, C: gl.constexpr):
    q = new_tiles(dtype, C.own_stages * C.consumers, 64, C.dim)
    k = new_tiles(dtype, C.stages, C.block, C.dim)
    v = new_tiles(dtype, C.stages, C.block, C.dim)
    ones = smem.new_ones(dtype, C.block) if C.unshifted else q
    return Shared(q, k, v, dropout.new_numbers(q, C), ones, mailbox.new_mailboxes(C))


@gluon.jit
def fusepass_attention_fwd_sm90(
    q, k, v, q_numbers, k_numbers, out, saved_out, stats, mask, shape, scales, C: gl.constexpr
):
    """The attention forward on Hopper. The first five are descriptors, and with `C.saves_copy` so are the next two."""
    shared, failures = _new_shared(q.dtype, C), retry.new_failures()
    pipes = pipeline.new_pipelines(C)
    if C.saves_copy:
        targets = Results(smem.new_output(out, C), smem.new_output(saved_out, C), stats)
    else:
        targets = Results(out, out, stats if C.saves else out)
    fence_async_shared()
    sources = q, k, v, dropout.Numbers(q_numbers, k_numbers) if C.dropout else dropout.Numbers(q, q)
    if C.consumers == 2:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 0, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 1, C)),
            (_produce, (sources, shared, pipes, failures, mask, shape, C)),
        ], [4, 1], [232, 40])  # fmt: skip
    elif C.consumers == 3:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 0, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 1, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 2, C)),
            (_produce, (sources, shared, pipes, failures, mask, shape, C)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 0, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 1, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 2, C)),
            (_consume, (targets, shared, pipes, failures, mask, shape, scales, 3, C)),
            (_produce, (sources, shared, pipes, failures, mask, shape, C)),
        ], [4, 4, 4, 1], [112, 112, 112, 32])  # fmt: skip
