"""dK and dV, as in the portable `key_gradients`. A warpgroup holds 64 keys and values, and walks over the queries.

`memory` holds the tiles of K and V, of Q and of dO, and the queries' maxima, log masses and δ.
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
    store_tile,
)
from fusepass.kernels.attention.hopper.rings import (
    UNSWIZZLED,
    await_filled,
    close_turns,
    fetch,
    first_place,
    new_ring,
    new_tiles,
    next_place,
    open_turns,
    pass_turn,
    release,
    release_loaded,
    reserve,
    take_turn,
)
from fusepass.kernels.attention.hopper.rota import own_tiles, run_at
from fusepass.kernels.attention.scores import EXPONENT, GRADIENT_SCALE


@gluon.jit
def _query_blocks(first_key, work, P: gl.constexpr):
    """The first and the end. Keys that no query reads still take one block, in which they are masked."""
    begin = gl.minimum(gl.maximum(first_key - work[3], 0), work[2] - 1) // P.step if P.causal else 0
    return begin, gl.cdiv(work[2], P.step)


@gluon.jit
def _supply_queries(sources, memory, rings, work, P: gl.constexpr):
    q, k, v, d_out, stats, deltas = sources
    key_place, place = first_place(), first_place()
    for tile in range(own_tiles(work, P)[1]):
        at, first = run_at(tile, work, True, P)
        filled = reserve(rings[0], key_place, 2 * P.groups * k.block_type.nbytes)
        for g in gl.static_range(gl.constexpr(P.groups)):
            fetch(k, at, first + 64 * g, 0, filled, memory[0].index(2 * g))
            fetch(v, at, first + 64 * g, 0, filled, memory[0].index(2 * g + 1))
        key_place = next_place(key_place, 1)
        begin, end = _query_blocks(first, work, P)
        for block in range(begin, end):
            filled = reserve(rings[1], place, 2 * q.block_type.nbytes + 3 * stats.block_type.nbytes)
            fetch(q, at, block * P.step, 0, filled, memory[1].index(place[0]))
            fetch(d_out, at, block * P.step, 0, filled, memory[2].index(place[0]))
            for n in gl.static_range(3):
                fetch(stats if n < 2 else deltas, at, n % 2, block * P.step, filled, memory[3].index(3 * place[0] + n))
            place = next_place(place, P.stages)


@gluon.jit
def _start_rebuilding(own, memory, slot, P: gl.constexpr):
    """K Qᵀ and V dOᵀ."""
    s = start_product(own[:1], memory[1], slot, no_sums(P.step), True, False)
    return s, start_product(own[1:], memory[2], slot, no_sums(P.step), True, False)


@gluon.jit
def _vector(memory, slot, N: gl.constexpr, P: gl.constexpr):
    return memory[3].index(3 * slot + N).load(columns_layout(P.step))[None, :]


@gluon.jit
def _rebuilt(s, d_weights, memory, slot, block, limits, numbers, P: gl.constexpr):
    """pᵀ and dSᵀ. The `limits` are the last query that does not read the first key, and the last of all."""
    unread, last = limits[0] - block * P.step, limits[1] - block * P.step
    peak, log_mass = _vector(memory, slot, 0, P), _vector(memory, slot, 1, P)
    weights = gl.exp2(gl.fma(s - peak, numbers[EXPONENT], log_mass * -1.0))
    d_scores = weights * (d_weights - _vector(memory, slot, 2, P))
    if P.causal:
        if unread + 63 >= 0:
            removed = columns_up_to(unread + gl.arange(0, 64, rows_layout(P.step)), P.step)
            weights, d_scores = gl.where(removed, 0.0, weights), gl.where(removed, 0.0, d_scores)
    if P.ragged:  # a query past the end reads as zeros, which an infinite key would turn into NaN
        if last + 1 < P.step:
            inside = columns_up_to(last + gl.zeros((64,), gl.int32, rows_layout(P.step)), P.step)
            weights, d_scores = gl.where(inside, weights, 0.0), gl.where(inside, d_scores, 0.0)
    return as_left(weights, P), as_left(d_scores, P)


@gluon.jit
def _start_adding(rebuilt, totals, memory, slot):
    d_v = start_product(rebuilt[0], memory[2], slot, totals[1], False, True)
    return start_product(rebuilt[1], memory[1], slot, totals[0], False, True), d_v


@gluon.jit
def _sum_tiles(targets, memory, rings, work, numbers, G: gl.constexpr, P: gl.constexpr):
    key_place, place = first_place(), first_place()
    open_turns(G, P)
    for tile in range(own_tiles(work, P)[1]):
        at, first = run_at(tile, work, True, P)
        begin, end = _query_blocks(first, work, P)
        first += 64 * G
        await_filled(rings[0], key_place)
        own = memory[0].index(2 * G).load(left_layout(P.step)), memory[0].index(2 * G + 1).load(left_layout(P.step))
        release_loaded(rings[0], 0)
        key_place, limits = next_place(key_place, 1), (first - work[3] - 1, work[2] - 1)
        await_filled(rings[1], place)
        take_turn(G, P)
        started = _start_rebuilding(own, memory, place[0], P)
        pass_turn(G, P)
        s, d_weights = warpgroup_mma_wait(0, deps=started)
        rebuilt = _rebuilt(s, d_weights, memory, place[0], begin, limits, numbers, P)
        d_k, d_v = no_sums(P.dim), no_sums(P.dim)
        for block in range(begin + 1, end):
            before, place = place[0], next_place(place, P.stages)
            await_filled(rings[1], place)
            take_turn(G, P)
            adding = _start_adding(rebuilt, (d_k, d_v), memory, before)
            rebuilding = _start_rebuilding(own, memory, place[0], P)
            pass_turn(G, P)
            d_k, d_v, s, d_weights = warpgroup_mma_wait(0, deps=adding + rebuilding)
            release(rings[1], before)
            rebuilt = _rebuilt(s, d_weights, memory, place[0], block, limits, numbers, P)
        d_k, d_v = warpgroup_mma_wait(0, deps=_start_adding(rebuilt, (d_k, d_v), memory, place[0]))
        release(rings[1], place[0])
        place, j = next_place(place, P.stages), first + gl.arange(0, 64, rows_layout(P.dim))
        store_tile(targets[0], at, j, j < work[1], d_k * numbers[GRADIENT_SCALE])
        store_tile(targets[1], at, j, j < work[1], d_v)
    close_turns(G, P)


@gluon.jit
def key_gradients_on_hopper(q, k, v, d_out, stats, deltas, targets, work, numbers, P: gl.constexpr):
    """The first six are descriptors, and the `targets` are dK and dV."""
    memory = (
        new_tiles(k.dtype, 2 * P.groups, 64, P.dim),
        new_tiles(q.dtype, P.stages, P.step, P.dim),
        new_tiles(q.dtype, P.stages, P.step, P.dim),
        gl.allocate_shared_memory(gl.float32, [3 * P.stages, P.step], UNSWIZZLED),
    )
    rings, sources = (new_ring(1, P), new_ring(P.stages, P)), (q, k, v, d_out, stats, deltas)
    fence_async_shared()
    gl.warp_specialize([
        (_sum_tiles, (targets, memory, rings, work, numbers, 0, P)),
        (_sum_tiles, (targets, memory, rings, work, numbers, 1, P)),
        (_supply_queries, (sources, memory, rings, work, P)),
    ], [4, 1], [240, 24])  # fmt: skip
