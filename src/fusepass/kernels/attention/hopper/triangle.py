"""The triangle's forward on Hopper: out = softmax(scale · Q Kᵀ + key bias + pair bias) V, in bfloat16.

    q [..., Lq, D]    k, v [..., Lk, D]    key bias [..., 1, Lk]    pair bias [..., Lq, Lk], which many matrices share

Heads this narrow are bound by the softmax. So a consumer takes the same 64 queries in `C.each` matrices, and loads and
converts a block of the pair bias once for them all. It first shifts the scores only by the key bias's maximum, which is
enough for a row of padding: see `retry` for what follows if that fails.

A position bias that a batch shares, as T5's, counts as a pair bias too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fusepass.kernels.attention.call import Results
from fusepass.kernels.attention.hopper import mma, retry, smem
from fusepass.kernels.attention.hopper.key_bias import SUMMARIES, prepare_key_bias
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.hopper.retry import NO_TILE
from fusepass.kernels.attention.hopper.tile_scheduler import triangle_tile, triangle_tiles, with_fast
from fusepass.kernels.attention.scores import (
    NO_SCORE,
    Softmax,
    divisor,
    finite,
    in_unshifted_range,
    shifted_exp,
    widened,
)
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, new_tiles, rows_layout, sums_layout, zeros
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret

# The kinds of block: with a key bias of zeros, with any key bias, and with a running maximum too.
_CLEAR, _BIASED, _ONLINE = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
_SHORT_LOG2E = gl.constexpr(47274 / 32768)  # log₂e in 16 bits, so that its product with a bfloat16 number is exact


class Inputs(NamedTuple):
    """What the kernel reads: as descriptors, or as their tiles in shared memory."""

    q: Any  # a tile of the result takes its place there
    k: Any
    v: Any
    pair_bias: Any
    key_bias: Any
    summary: Any  # of the key bias


class Place(NamedTuple):
    """A consumer's place in both pipelines."""

    own: pipeline.State
    loop: pipeline.State
    holds_last: Any  # it has not yet released the last tile's stage, from which that result is being stored


def launch_triangle(launch: Launch, results: Results) -> None:
    """Adds the kernel to the plan, after the one that prepares its key bias."""
    call, block, matrices = launch.call, launch.config.block, launch.config.matrices
    q, k, v = (launch.descriptor(x, n, matrices=matrices) for x, n in ((call.q, 64), (call.k, block), (call.v, block)))
    biases = launch.descriptor(launch.pair_bias, 64, block), *prepare_key_bias(launch)
    copy = launch.descriptor(results.saved_out, 64) if launch.config.saves_copy else None
    saved = copy, launch.strided(results.stats) if launch.config.saves else None
    launch.add(fusepass_attention_fwd_triangle_sm90, q, k, v, *biases, launch.descriptor(results.out, 64), *saved)


@gluon.jit
def _load_queries(sources, shared, pipe, state, at, first, C: gl.constexpr):
    """Fills one stage with a tile's queries and summaries."""
    filled = pipeline.acquire(pipe, state, C.stacked * sources.q.block_type.nbytes + sources.summary.block_type.nbytes)
    smem.load(sources.summary, at, 0, 0, filled, smem.together(shared.summary, C.matrices).index(state.stage))
    for n in gl.static_range(gl.constexpr(C.stacked)):
        target = smem.together(shared.q, C.matrices).index(state.stage * C.stacked + n)
        smem.load(sources.q, at, first + 64 * n, 0, filled, target)


@gluon.jit
def _load_keys(sources, shared, pipe, state, at, first, key, C: gl.constexpr):
    """Fills one stage with a block of the pair bias, and of each matrix's K, V and key bias."""
    _, k, v, pair_bias, key_bias, _ = sources
    BYTES: gl.constexpr = C.stacked * pair_bias.block_type.nbytes + 2 * k.block_type.nbytes + key_bias.block_type.nbytes
    filled = pipeline.acquire(pipe, state, BYTES)
    for n in gl.static_range(gl.constexpr(C.stacked)):
        smem.load(pair_bias, at, first + 64 * n, key, filled, shared.pair_bias.index(state.stage * C.stacked + n))
    smem.load(k, at, key, 0, filled, smem.together(shared.k, C.matrices).index(state.stage))
    smem.load(v, at, key, 0, filled, smem.together(shared.v, C.matrices).index(state.stage))
    smem.load(key_bias, at, 0, key, filled, smem.together(shared.key_bias, C.matrices).index(state.stage))


@gluon.jit
def _produce(sources, shared, pipes, failures, shape, C: gl.constexpr):
    """Loads all that this program's tiles read, and then the same for those that failed."""
    own_state, state = pipeline.start(), pipeline.start()
    begin, end, again = gl.program_id(0), triangle_tiles(shape, C), -1
    while begin != NO_TILE:
        for tile in range(begin, end, gl.num_programs(0)):
            at, first = triangle_tile(tile, shape, C)
            _load_queries(sources, shared, pipes.own, own_state, at, first, C)
            own_state = pipeline.advance(own_state, 2)
            for key in range(0, shape.loop_length, C.block):
                _load_keys(sources, shared, pipes.loop, state, at, first, key, C)
                state = pipeline.advance(state, C.stages)
        again = retry.next_for_producer(again, failures, C)
        begin, end = again, again + 1


@gluon.jit
def _slot(stage, M: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    """Where a stage has this consumer's matrix `M`."""
    return stage * C.matrices + G // C.stacked * C.each + M


@gluon.jit
def _own_rows(shared, place, M: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    return shared.q.index(_slot(place.own.stage * C.stacked + G % C.stacked, M, G, C))


@gluon.jit
def _from_summary(shared, slot, N: gl.constexpr):
    numbers = reinterpret(shared.summary, gl.float32, [2 * SUMMARIES, 1], smem.UNSWIZZLED)
    return gl.max(numbers.index(slot * shared.summary.shape[1] + N).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _named(states):
    """In Triton 3.6, `+=` drops the names."""
    return [Softmax(*fields) for fields in states]


@gluon.jit
def _load_pair_bias(shared, stage, G: gl.constexpr, C: gl.constexpr):
    return shared.pair_bias.index(stage * C.stacked + G % C.stacked).load(sums_layout(C.block))


@gluon.jit
def _biased(s, pair, key_bias, scales, C: gl.constexpr):
    """The scores from Q Kᵀ. They are rounded as in the backward kernels, which must get the same ones."""
    key = key_bias.load(columns_layout(C.block))[None, :]
    if key.dtype == gl.bfloat16 and (C.rounds or not C.key_bias):
        s = gl.fma(s, scales.product, widened(pair + key))
    else:
        s = gl.fma(s, scales.product, widened(key)) + widened(pair)
    return s


@gluon.jit
def _weights(s, pair, key_bias, shift, scales, KIND: gl.constexpr, C: gl.constexpr):
    """exp(score − shift). In a clear block the shift is 0, and `pair` has been multiplied by log₂e."""
    if KIND == _CLEAR:
        power = gl.fma(s, scales.product * scales.exponent, pair)
    elif key_bias.dtype == gl.bfloat16:
        factor = gl.where(gl.abs(shift) < 2.0**100, _SHORT_LOG2E, 1.0)  # finfo.min would overflow
        power = gl.fma(_biased(s, pair, key_bias, scales, C), factor, -shift * factor)
    else:
        power = (_biased(s, pair, key_bias, scales, C) - shift) * scales.exponent
    return gl.exp2(power)


@gluon.jit
def _start_scores(shared, place, M: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    return mma.start_scores(_own_rows(shared, place, M, G, C), shared.k, _slot(place.loop.stage, M, G, C), C)


@gluon.jit
def _start_values(p, sums, v, ones):
    return warpgroup_mma(p, v, sums.total, is_async=True), mma.start_row_sums(p, ones, sums.row_sum)


@gluon.jit
def _finish_values(started, sums):
    total, row_sum = warpgroup_mma_wait(0, deps=started)
    return Softmax(total, sums.row_max, row_sum)


@gluon.jit
def _add_overlapped(states, shared, ones, place, scales, KIND: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    """Adds a block to each matrix's sums. Its softmax overlaps the next one's scores and the last one's values."""
    stage, scores = place.loop.stage, _start_scores(shared, place, 0, G, C)
    pair = _load_pair_bias(shared, stage, G, C)
    if KIND == _CLEAR:
        pair = widened(pair) * scales.exponent
    added, p, started = (), (), ()
    for m in gl.static_range(gl.constexpr(C.each)):
        s = warpgroup_mma_wait(0, deps=[scores])
        if m > 1:
            added += (_finish_values(started, states[m - 2]),)
        if m + 1 < C.each:
            scores = _start_scores(shared, place, m + 1, G, C)
        if m > 0:
            started = _start_values(p, states[m - 1], shared.v.index(_slot(stage, m - 1, G, C)), ones)
        key_bias = shared.key_bias.index(_slot(stage, m, G, C))
        p = mma.as_left(_weights(s, pair, key_bias, states[m].row_max, scales, KIND, C), C)
    last = _start_values(p, states[C.each - 1], shared.v.index(_slot(stage, C.each - 1, G, C)), ones)
    return added + (_finish_values(started, states[C.each - 2]), _finish_values(last, states[C.each - 1]))


@gluon.jit
def _add_online(states, shared, ones, place, scales, G: gl.constexpr, C: gl.constexpr):
    """Adds a block to each matrix's sums in turn, under a running maximum."""
    added = ()
    for m in gl.static_range(gl.constexpr(C.each)):
        scores, slot = _start_scores(shared, place, m, G, C), _slot(place.loop.stage, m, G, C)
        pair = _load_pair_bias(shared, place.loop.stage, G, C)
        s = _biased(warpgroup_mma_wait(0, deps=[scores]), pair, shared.key_bias.index(slot), scales, C)
        total, old_row_max, row_sum = states[m]
        row_max = gl.maximum(old_row_max, gl.max(s, 1))
        p = mma.as_left(shifted_exp(s, finite(row_max)[:, None], scales, C), C)
        rescale = gl.exp2((old_row_max - finite(row_max)) * scales.exponent)
        sums = Softmax(total * mma.beside(rescale, total), row_max, row_sum * mma.beside(rescale, row_sum))
        added += (_finish_values(_start_values(p, sums, shared.v.index(slot), ones), sums),)
    return added


@gluon.jit
def _add_block(states, shared, ones, pipes, place, scales, KIND: gl.constexpr, G: gl.constexpr, C: gl.constexpr):
    """Adds one block of keys to each matrix's softmax, and gives the next `Place`."""
    pipeline.wait(pipes.loop, place.loop)
    if KIND == _ONLINE:
        added = _add_online(states, shared, ones, place, scales, G, C)
    else:
        added = _add_overlapped(states, shared, ones, place, scales, KIND, G, C)
    smem.wait_for_stores()
    pipeline.release(pipes.loop, place.loop.stage)
    mbarrier.arrive(pipes.own.free.index(place.own.stage ^ 1), pred=place.holds_last)
    return _named(added), Place(place.own, pipeline.advance(place.loop, C.stages), gl.to_tensor(False))


@gluon.jit
def _store_stats(sums, stats, at, first, end, C: gl.constexpr):
    """The backward needs no true maximum, only the shift under which the sum was taken."""
    ROWS: gl.constexpr = rows_layout(C.block)
    base, stride = mma.matrix_at(stats, at, 1)
    i, row_sum = first + gl.arange(0, 64, ROWS), gl.convert_layout(gl.max(sums.row_sum, 1), ROWS, assert_trivial=True)
    gl.store(base + i, finite(sums.row_max), i < end)
    gl.store(base + stride + i, gl.log2(divisor(row_sum, C)), i < end)


@gluon.jit
def _reciprocal(x):
    """1 / x in one instruction, where neither is subnormal."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def _finish(states, targets, shared, place, at, first, shape, G: gl.constexpr, C: gl.constexpr):
    """Normalises each matrix's rows and starts their stores. It gives the checks of the sums' range."""
    fine = True
    for m in gl.static_range(gl.constexpr(C.each)):
        sums, exists = states[m], at.fast + m < shape.outer.fast
        fine = fine & (in_unshifted_range(sums.row_sum, mma.eight_sums(gl.abs(sums.total))) | ~exists)
        inverse = mma.spread(_reciprocal(divisor(sums.row_sum, C)), sums.total)
        result = sums.total * inverse
        _own_rows(shared, place, m, G, C).store(result.to(gl.bfloat16))
        if C.saves_copy:  # with a step of Newton's, a one-hot row's copy is exactly its value
            rest = gl.fma(result, mma.spread(sums.row_sum * -1.0, result), sums.total)
            targets.saved_out.staged.index(G * C.each + m).store(gl.fma(rest, inverse, result))
        if C.saves:
            _store_stats(sums, targets.stats, with_fast(at, at.fast + m), first, gl.where(exists, shape.rows, 0), C)
    fence_async_shared()
    barrier()
    for m in gl.static_range(gl.constexpr(C.each)):
        smem.store(targets.out, with_fast(at, at.fast + m), first, _own_rows(shared, place, m, G, C))
        if C.saves_copy:
            staged = targets.saved_out.staged.index(G * C.each + m)
            smem.store(targets.saved_out.descriptor, with_fast(at, at.fast + m), first, staged)
    return fine


@gluon.jit
def _shifted_by_key_bias(shared, ones, pipes, place, blocks, scales, G: gl.constexpr, C: gl.constexpr):
    """Each matrix's `Softmax` over all keys, whose `row_max` is that of its key bias, and the next `Place`."""
    states, clear = (), blocks
    for m in gl.static_range(gl.constexpr(C.each)):
        slot = _slot(place.own.stage, m, G, C)
        states += ((zeros(C.dim), _from_summary(shared, slot, 0), zeros(8)),)
        clear = gl.minimum(clear, _from_summary(shared, slot, 1).to(gl.int32))
    states, clear = _named(states), retry.warp_uniform(clear)
    for _ in range(clear):
        states, place = _add_block(states, shared, ones, pipes, place, scales, _CLEAR, G, C)
    for _ in range(clear, blocks):
        states, place = _add_block(states, shared, ones, pipes, place, scales, _BIASED, G, C)
    return states, place


@gluon.jit
def _online(shared, ones, pipes, place, blocks, scales, G: gl.constexpr, C: gl.constexpr):
    """Each matrix's `Softmax` over all keys with a running maximum, and the next `Place`."""
    states = ()
    for _m in gl.static_range(gl.constexpr(C.each)):
        states += ((zeros(C.dim), gl.full((64,), NO_SCORE, gl.float32, rows_layout(C.block)), zeros(8)),)
    states = _named(states)
    for _ in range(blocks):
        states, place = _add_block(states, shared, ones, pipes, place, scales, _ONLINE, G, C)
    return states, place


@gluon.jit
def _consume(targets, shared, ones, pipes, failures, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes its rows of each of this program's tiles, and then of those in which any consumer failed."""
    place, blocks = Place(pipeline.start(), pipeline.start(), gl.to_tensor(False)), gl.cdiv(shape.loop_length, C.block)
    begin, end, again, failed = gl.program_id(0), triangle_tiles(shape, C), -1, gl.to_tensor(NO_TILE)
    while begin != NO_TILE:
        for tile in range(begin, end, gl.num_programs(0)):
            at, first = triangle_tile(tile, shape, C)
            at, first = with_fast(at, at.fast + G // C.stacked * C.each), first + G % C.stacked * 64
            pipeline.wait(pipes.own, place.own)
            if (failed == NO_TILE) & (again < 0):
                bare, place = _shifted_by_key_bias(shared, ones, pipes, place, blocks, scales, G, C)
                fine = _finish(bare, targets, shared, place, at, first, shape, G, C)
                failed = gl.where(retry.all_of(fine), failed, tile)
            else:
                states, place = _online(shared, ones, pipes, place, blocks, scales, G, C)
                _finish(states, targets, shared, place, at, first, shape, G, C)
            place = Place(pipeline.advance(place.own, 2), place.loop, gl.to_tensor(True))
        smem.complete_stores()
        again = retry.next_for_consumer(again, failed, failures, G, C)
        begin, end = again, again + 1


@gluon.jit
def fusepass_attention_fwd_triangle_sm90(
    q, k, v, pair_bias, key_bias, summary, out, saved_out, stats, shape, scales, C: gl.constexpr
):
    """The triangle's forward on Hopper. The first eight arguments are descriptors."""
    gl.static_assert(C.own_stages == 2)
    shared = Inputs(
        q=new_tiles(q.dtype, 2 * C.stacked * C.matrices, 64, C.dim),
        k=new_tiles(q.dtype, C.stages * C.matrices, C.block, C.dim),
        v=new_tiles(q.dtype, C.stages * C.matrices, C.block, C.dim),
        pair_bias=new_tiles(q.dtype, C.stages * C.stacked, 64, C.block),
        key_bias=smem.new_vectors(key_bias.dtype, C.stages * C.matrices, C.block),
        summary=smem.new_vectors(gl.float32, 2 * C.matrices, SUMMARIES // C.matrices),
    )
    ones, pipes, failures = smem.new_ones(q.dtype, C.block), pipeline.new_pipelines(C), retry.new_failures()
    sources = Inputs(q, k, v, pair_bias, key_bias, summary)
    targets = Results(out, smem.new_output(saved_out, C) if C.saves_copy else out, stats if C.saves else out)
    fence_async_shared()
    if C.consumers == 2:
        gl.warp_specialize([
            (_consume, (targets, shared, ones, pipes, failures, shape, scales, 0, C)),
            (_consume, (targets, shared, ones, pipes, failures, shape, scales, 1, C)),
            (_produce, (sources, shared, pipes, failures, shape, C)),
        ], [4, 1], [232, 40])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (targets, shared, ones, pipes, failures, shape, scales, 0, C)),
            (_consume, (targets, shared, ones, pipes, failures, shape, scales, 1, C)),
            (_consume, (targets, shared, ones, pipes, failures, shape, scales, 2, C)),
            (_produce, (sources, shared, pipes, failures, shape, C)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
