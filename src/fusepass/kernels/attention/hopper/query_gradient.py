"""dQ and δ without a bias. A warpgroup holds 64 queries, and loops over the keys from the last block to the first.

`memory` holds what `new_queries` gives, and the tiles of K and V. The `pipelines` are those of the queries and of the
keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.hopper.fragments import as_left, no_sums, start_product, without_unread
from fusepass.kernels.attention.hopper.pipelines import (
    await_filled,
    fetch,
    first_place,
    new_pipeline,
    new_tiles,
    next_place,
    pingpong_arrive,
    pingpong_finish,
    pingpong_start,
    pingpong_wait,
    release,
    release_loaded,
    reserve,
)
from fusepass.kernels.attention.hopper.rebuilding import (
    fetch_queries,
    new_queries,
    own_queries,
    rebuilt,
    start_rebuilding,
    store_deltas,
)
from fusepass.kernels.attention.hopper.staging import await_stores, new_output, start_stores
from fusepass.kernels.attention.hopper.tile_scheduler import key_steps, own_tiles, run_at
from fusepass.kernels.attention.scores import GRADIENT_SCALE


@gluon.jit
def _supply_keys(sources, memory, pipelines, work, P: gl.constexpr):
    own_place, place = first_place(), first_place()
    for tile in range(own_tiles(work, P)[1]):
        at, first = run_at(tile, work, False, P)
        fetch_queries(sources, memory, pipelines[0], own_place, at, first, 1, P)
        own_place = next_place(own_place, 1)
        for block in range(key_steps(first, work, P) - 1, -1, -1):
            filled = reserve(pipelines[1], place, 2 * sources[4].block_type.nbytes)
            for n in gl.static_range(4, 6):
                fetch(sources[n], at, block * P.step, 0, filled, memory[n].index(place[0]))
            place = next_place(place, P.stages)


@gluon.jit
def _d_scores(s, d_weights, own, block, scene, EDGE: gl.constexpr, P: gl.constexpr):
    first, work, numbers = scene
    d_scores = rebuilt(s, d_weights, 0.0, own[2], numbers, P)[1]
    return as_left(without_unread(d_scores, 0.0, first, block, work, P) if EDGE else d_scores, P)


@gluon.jit
def _key_loop(own, memory, pipelines, place, count, scene, G: gl.constexpr, P: gl.constexpr):
    """Loops over a tile's keys. Gives dQ without its scale, and the next place in the pipeline."""
    pipeline = pipelines[1]
    await_filled(pipeline, place)
    pingpong_wait(G, P)
    started = start_rebuilding(own, memory[4:6], place[0], P)
    pingpong_arrive(G, P)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    d_scores, total = _d_scores(s, d_weights, own, count - 1, scene, P.causal or P.ragged, P), no_sums(P.dim)
    release_loaded(pipelines[0], 0)  # any sooner, its fence would wait for the last tile's stores
    for done in range(1, count):
        before, place = place[0], next_place(place, P.stages)
        await_filled(pipeline, place)
        pingpong_wait(G, P)
        adding = start_product(d_scores, memory[4], before, total, False, True)
        scoring = start_product(own[:1], memory[4], place[0], no_sums(P.step), True, False)
        total = warpgroup_mma_wait(1, deps=[adding])  # the third product needs the registers of dS
        weighing = start_product(own[1:2], memory[5], place[0], no_sums(P.step), True, False)
        pingpong_arrive(G, P)
        s, d_weights = warpgroup_mma_wait(0, deps=(scoring, weighing))
        release(pipeline, before)
        d_scores = _d_scores(s, d_weights, own, count - 1 - done, scene, P.causal, P)
    total = warpgroup_mma_wait(0, deps=[start_product(d_scores, memory[4], place[0], total, False, True)])
    release(pipeline, place[0])
    return total, next_place(place, P.stages)


@gluon.jit
def _sum_tiles(outputs, deltas, memory, pipelines, work, numbers, G: gl.constexpr, P: gl.constexpr):
    own_place, place = first_place(), first_place()
    pingpong_start(G, P)
    for tile in range(own_tiles(work, P)[1]):
        at, first = run_at(tile, work, False, P)
        await_filled(pipelines[0], own_place)
        own = own_queries(memory, G, P)
        own_place, scene = next_place(own_place, 1), (first + 64 * G, work, numbers)
        total, place = _key_loop(own, memory, pipelines, place, key_steps(first, work, P), scene, G, P)
        start_stores(outputs, (total * numbers[GRADIENT_SCALE],), (at,), scene[0], G)
        store_deltas(deltas, at, scene[0], work[1], own, P)
    pingpong_finish(G, P)
    await_stores()


@gluon.jit
def fusepass_attention_bwd_dq_sm90(q, d_out, exact, stats, k, v, d_q, deltas, work, numbers, P: gl.constexpr):
    """dQ and δ on Hopper. The first seven arguments are descriptors."""
    keys = new_tiles(q.dtype, P.stages, P.step, P.dim), new_tiles(q.dtype, P.stages, P.step, P.dim)
    memory, pipelines = new_queries(q.dtype, P.groups, P) + keys, (new_pipeline(1, P), new_pipeline(P.stages, P))
    sources, outputs = (q, d_out, exact, stats, k, v), (new_output(d_q, P),)
    fence_async_shared()
    gl.warp_specialize([
        (_sum_tiles, (outputs, deltas, memory, pipelines, work, numbers, 0, P)),
        (_sum_tiles, (outputs, deltas, memory, pipelines, work, numbers, 1, P)),
        (_supply_keys, (sources, memory, pipelines, work, P)),
    ], [4, 1], [232, 40])  # fmt: skip
