"""dK and dV, as in the portable `fusepass_attention_bwd_dkdv`.

A warpgroup holds 64 keys and values, and loops over the queries.

`memory` holds the tiles of K and V, of Q and of dO, the queries' maxima, log row sums and δ, the pair bias and the key
bias. The `pipelines` are those of the keys, of the queries and of the pair bias.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.hopper.fragments import (
    as_left,
    columns_layout,
    columns_up_to,
    left_layout,
    no_sums,
    rows_layout,
    start_product,
    sums_layout,
)
from fusepass.kernels.attention.hopper.pipelines import (
    await_filled,
    fetch,
    first_place,
    new_pair_pipeline,
    new_pipeline,
    new_tiles,
    new_vectors,
    next_place,
    pingpong_arrive,
    pingpong_finish,
    pingpong_start,
    pingpong_wait,
    pinned,
    release,
    release_loaded,
    reserve,
)
from fusepass.kernels.attention.hopper.rebuilding import rebuilt, start_rebuilding
from fusepass.kernels.attention.hopper.staging import await_stores, new_output, start_stores
from fusepass.kernels.attention.hopper.tile_scheduler import own_tiles, run_at, run_length
from fusepass.kernels.attention.scores import GRADIENT_SCALE


@gluon.jit
def _query_blocks(first_key, work, P: gl.constexpr):
    """The range [first, end) of the query blocks that read a tile of keys.

    Keys that no query reads still take one block, in which they are masked.
    """
    begin = gl.minimum(gl.maximum(first_key - work[3], 0), work[2] - 1) // P.step if P.causal else 0
    return begin, gl.cdiv(work[2], P.step)


@gluon.jit
def _fetch_own(sources, memory, pipeline, place, at, first, P: gl.constexpr):
    k, v, key_bias = sources[1], sources[2], sources[7]
    filled = reserve(pipeline, place, P.groups * (2 * k.block_type.nbytes + P.key_bias * key_bias.block_type.nbytes))
    for g in gl.static_range(gl.constexpr(P.groups)):
        fetch(k, at, first + 64 * g, 0, filled, memory[0].index(2 * g))
        fetch(v, at, first + 64 * g, 0, filled, memory[0].index(2 * g + 1))
        if P.key_bias:
            fetch(key_bias, at, 0, first + 64 * g, filled, memory[5].index(g))


@gluon.jit
def _fetch_queries(sources, memory, pipeline, place, at, first, P: gl.constexpr):
    q, d_out, stats, deltas = sources[0], sources[3], sources[4], sources[5]
    filled = reserve(pipeline, place, 2 * q.block_type.nbytes + 3 * stats.block_type.nbytes)
    fetch(q, at, first, 0, filled, memory[1].index(place[0]))
    fetch(d_out, at, first, 0, filled, memory[2].index(place[0]))
    for n in gl.static_range(3):
        fetch(stats if n < 2 else deltas, at, n % 2, first, filled, memory[3].index(3 * place[0] + n))


@gluon.jit
def _supply_queries(sources, memory, pipelines, work, P: gl.constexpr):
    key_place, place, pair_place = first_place(), first_place(), first_place()
    begin, end = own_tiles(work, P)
    each, pair = run_length(work, P), sources[6]
    for run in range(begin // each, gl.cdiv(end, each)):
        home, first = run_at(run, work, True, P)
        if P.pair_steps:
            filled = reserve(pipelines[2], pair_place, P.pair_steps * P.groups * pair.block_type.nbytes)
            for n in range(P.pair_steps * P.groups):
                fetch(pair, home, n // P.groups * P.step, first + n % P.groups * 64, filled, memory[4].index(n))
            pair_place = next_place(pair_place, 1)
        blocks = _query_blocks(first, work, P)
        for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
            at = home[0], home[1], home[2] + tile - run * each
            _fetch_own(sources, memory, pipelines[0], key_place, at, first, P)
            key_place = next_place(key_place, 1)
            for block in range(blocks[0], blocks[1]):
                _fetch_queries(sources, memory, pipelines[1], place, at, block * P.step, P)
                place = next_place(place, P.stages)


@gluon.jit
def _own_rows(memory, G: gl.constexpr, P: gl.constexpr):
    """K and V as operands, and the key bias."""
    k, v = memory[0].index(2 * G).load(left_layout(P.step)), memory[0].index(2 * G + 1).load(left_layout(P.step))
    return k, v, memory[5].index(G).load(rows_layout(P.step)) if P.key_bias else 0.0


@gluon.jit
def _vector(memory, stage, N: gl.constexpr, P: gl.constexpr):
    return memory[3].index(3 * stage + N).load(columns_layout(P.step))[None, :]


@gluon.jit
def _bias(own, memory, block, G: gl.constexpr, P: gl.constexpr):
    """One block's pair bias plus the key bias. The two are added in half precision, as in the forward."""
    bias = 0.0
    if P.pair_steps:
        bias = memory[4].index(block * P.groups + G).permute((1, 0)).load(sums_layout(P.step))
        if P.key_bias:
            bias += own[2][:, None]
    return bias


@gluon.jit
def _transposed(s, d_weights, bias, memory, stage, block, limits, numbers, P: gl.constexpr):
    """pᵀ and dSᵀ. The `limits` are the last query that does not read the first key, and the last of all."""
    unread, last = limits[0] - block * P.step, limits[1] - block * P.step
    rows = _vector(memory, stage, 0, P), _vector(memory, stage, 1, P), _vector(memory, stage, 2, P)
    weights, d_scores = rebuilt(s, d_weights, bias, rows, numbers, P)
    if P.causal:
        if unread + 63 >= 0:
            removed = columns_up_to(unread + gl.arange(0, 64, rows_layout(P.step)), P.step)
            weights, d_scores = gl.where(removed, 0.0, weights), gl.where(removed, 0.0, d_scores)
    if P.ragged:  # a query past the end reads as zeros, which an infinite key would turn into NaN
        if last + 1 < P.step:
            inside = columns_up_to(last + gl.zeros((64,), gl.int32, rows_layout(P.step)), P.step)
            weights, d_scores = gl.where(inside, weights, 0.0), gl.where(inside, d_scores, 0.0)
    return weights, d_scores


@gluon.jit
def _start_adding(left, totals, memory, stage):
    d_v = start_product(left[0], memory[2], stage, totals[1], False, True)
    return start_product(left[1], memory[1], stage, totals[0], False, True), d_v


@gluon.jit
def _query_loop(own, memory, pipelines, place, first, work, numbers, G: gl.constexpr, P: gl.constexpr):
    """Gives dK without its scale, dV, and the next place in the pipeline. `first` is the tile's first key.

    One block's weights are rebuilt while the tensor cores add the block before it.
    """
    begin, end = _query_blocks(first, work, P)
    pipeline, limits = pipelines[1], (first + 64 * G - work[3] - 1, work[2] - 1)
    await_filled(pipeline, place)
    pingpong_wait(G, P)
    started = start_rebuilding(own, memory[1:3], place[0], P)
    pingpong_arrive(G, P)
    bias = _bias(own, memory, begin, G, P)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    weights, d_scores = _transposed(s, d_weights, bias, memory, place[0], begin, limits, numbers, P)
    left, totals = (as_left(weights, P), as_left(d_scores, P)), (no_sums(P.dim), no_sums(P.dim))
    release_loaded(pipelines[0], 0)
    for block in range(begin + 1, end):
        before, place = place[0], next_place(place, P.stages)
        await_filled(pipeline, place)
        pingpong_wait(G, P)
        rebuilding = start_rebuilding(own, memory[1:3], place[0], P)
        adding = _start_adding(left, totals, memory, before)
        pingpong_arrive(G, P)
        bias = _bias(own, memory, block, G, P)
        s, d_weights = warpgroup_mma_wait(2, deps=rebuilding)
        weights, d_scores = _transposed(s, d_weights, bias, memory, place[0], block, limits, numbers, P)
        d_scores = pinned(d_scores, pipeline, place)
        d_k, d_v = warpgroup_mma_wait(0, deps=adding)
        release(pipeline, before)
        left, totals = (as_left(weights, P), as_left(d_scores, P)), (d_k, d_v)
    d_k, d_v = warpgroup_mma_wait(0, deps=_start_adding(left, totals, memory, place[0]))
    release(pipeline, place[0])
    return d_k, d_v, next_place(place, P.stages)


@gluon.jit
def _sum_tiles(outputs, memory, pipelines, work, numbers, G: gl.constexpr, P: gl.constexpr):
    key_place, place, pair_place = first_place(), first_place(), first_place()
    begin, end = own_tiles(work, P)
    each = run_length(work, P)
    pingpong_start(G, P)
    for run in range(begin // each, gl.cdiv(end, each)):
        home, first = run_at(run, work, True, P)
        if P.pair_steps:
            await_filled(pipelines[2], pair_place)
        for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
            await_filled(pipelines[0], key_place)
            own = _own_rows(memory, G, P)
            key_place = next_place(key_place, 1)
            d_k, d_v, place = _query_loop(own, memory, pipelines, place, first, work, numbers, G, P)
            at = home[0], home[1], home[2] + tile - run * each
            start_stores(outputs, (d_k * numbers[GRADIENT_SCALE], d_v), (at, at), first + 64 * G, G)
        if P.pair_steps:
            release(pipelines[2], 0)
            pair_place = next_place(pair_place, 1)
    pingpong_finish(G, P)
    await_stores()


@gluon.jit
def _new_memory(dtype: gl.constexpr, P: gl.constexpr):
    own = new_tiles(dtype, 2 * P.groups, 64, P.dim)
    q = new_tiles(dtype, P.stages, P.step, P.dim)
    d_out = new_tiles(dtype, P.stages, P.step, P.dim)
    rows = new_vectors(gl.float32, 3 * P.stages, P.step)
    pair, key_bias = own, own  # stand-ins
    if P.pair_steps:
        pair = new_tiles(dtype, P.pair_steps * P.groups, P.step, 64)
    if P.key_bias:
        key_bias = new_vectors(dtype, P.groups, 64)
    return own, q, d_out, rows, pair, key_bias


@gluon.jit
def fusepass_attention_bwd_dkdv_sm90(
    q, k, v, d_out, stats, deltas, pair, key_bias, d_k, d_v, work, numbers, P: gl.constexpr
):
    """dK and dV on Hopper. The first ten arguments are descriptors."""
    memory, own_pipeline = _new_memory(k.dtype, P), new_pipeline(1, P)
    pipelines = own_pipeline, new_pipeline(P.stages, P), new_pair_pipeline(own_pipeline, P)
    sources = q, k, v, d_out, stats, deltas, pair if P.pair_steps else k, key_bias if P.key_bias else k
    outputs = new_output(d_k, P), new_output(d_v, P)
    fence_async_shared()
    gl.warp_specialize([
        (_sum_tiles, (outputs, memory, pipelines, work, numbers, 0, P)),
        (_sum_tiles, (outputs, memory, pipelines, work, numbers, 1, P)),
        (_supply_queries, (sources, memory, pipelines, work, P)),
    ], [4, 1], [232, 40])  # fmt: skip
