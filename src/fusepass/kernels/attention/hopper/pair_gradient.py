"""dQ, δ and a pair bias's gradient, from one rebuilding of the weights.

A warpgroup owns 64 queries in two matrices that share the bias. For each block of keys it adds their dS to a slab of
its own, which lies partly in shared memory and partly in L2. One thread makes all additions to an element, in a fixed
order, so every run has the same bits. `fusepass_attention_dbias_reduce` then joins the splits into which the matrices
were cut.

`memory` holds what `new_queries` gives, the tiles of K, V, the pair bias and the key bias, and the slabs' first blocks.
The `pipelines` are those of the queries and of the keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.hopper.fragments import (
    as_left,
    columns_layout,
    columns_up_to,
    matrix_at,
    no_sums,
    rows_layout,
    start_product,
    sums_layout,
)
from fusepass.kernels.attention.hopper.pipelines import (
    UNSWIZZLED,
    await_filled,
    fetch,
    first_place,
    new_pipeline,
    new_tiles,
    new_vectors,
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
from fusepass.kernels.attention.hopper.tile_scheduler import even_share
from fusepass.kernels.attention.scores import GRADIENT_SCALE

_NEAR = gl.constexpr(2)  # a slab's first blocks, which are summed in shared memory
SLAB_TILE, SLAB_STRIP = gl.constexpr(64 * 64), gl.constexpr(16 * 64)  # a warpgroup's sums, and a warp's


@gluon.jit
def _place_of(program, work, P: gl.constexpr):
    """A program's first two outer coordinates and its first query, and how many programs make a split."""
    sizes, blocks = work[0], gl.cdiv(work[1], P.rows)
    outer = program // blocks % (sizes[0] * sizes[1])
    return (outer // sizes[1], outer % sizes[1]), program % blocks * P.rows, sizes[0] * sizes[1] * blocks


@gluon.jit
def _share(work, P: gl.constexpr):
    """This program's place, its first tile and the end."""
    home, first, programs_per_split = _place_of(gl.program_id(0), work, P)
    begin, end = even_share(
        gl.cdiv(work[0][2], 2), gl.num_programs(0) // programs_per_split, gl.program_id(0) // programs_per_split
    )
    return home, first, begin, end


@gluon.jit
def _first_key(step, tile, work, P: gl.constexpr):
    """The first key of a step.

    Tiles alternate in direction, so that each starts with the part of the slab that is surely still in L2.
    """
    return gl.where(tile % 2 == 0, step, gl.cdiv(work[2], P.step) - 1 - step) * P.step


@gluon.jit
def _fetch_keys(sources, memory, pipeline, place, home, tile, first, key, P: gl.constexpr):
    k, v, pair, key_bias = sources[4], sources[5], sources[6], sources[7]
    BYTES: gl.constexpr = 2 * k.block_type.nbytes + P.key_bias * key_bias.block_type.nbytes
    filled = reserve(pipeline, place, 2 * BYTES + P.groups * pair.block_type.nbytes)
    for m in gl.static_range(2):
        at, slot = (home[0], home[1], 2 * tile + m), 2 * place[0] + m
        fetch(k, at, key, 0, filled, memory[4].index(slot))
        fetch(v, at, key, 0, filled, memory[5].index(slot))
        if P.key_bias:
            fetch(key_bias, at, 0, key, filled, memory[7].index(slot))
    for g in gl.static_range(gl.constexpr(P.groups)):
        fetch(pair, (home[0], home[1], 0), first + 64 * g, key, filled, memory[6].index(place[0] * P.groups + g))


@gluon.jit
def _supply_keys(sources, memory, pipelines, work, P: gl.constexpr):
    own_place, place = first_place(), first_place()
    home, first, begin, end = _share(work, P)
    for tile in range(begin, end):
        fetch_queries(sources, memory, pipelines[0], own_place, (home[0], home[1], 2 * tile), first, 2, P)
        own_place = next_place(own_place, 1)
        for step in range(gl.cdiv(work[2], P.step)):
            _fetch_keys(sources, memory, pipelines[1], place, home, tile, first, _first_key(step, tile, work, P), P)
            place = next_place(place, P.stages)


@gluon.jit
def _with_key_bias(pair, memory, slot, P: gl.constexpr):
    return pair + memory[7].index(slot).load(columns_layout(P.step))[None, :] if P.key_bias else pair


@gluon.jit
def _d_scores(s, d_weights, bias, own, last, numbers, P: gl.constexpr):
    """dS for one block of keys. `last` is the block's last key that exists."""
    d_scores = rebuilt(s, d_weights, bias, own[2], numbers, P)[1]
    if last + 1 < P.step:
        d_scores = gl.where(columns_up_to(last + gl.zeros((64,), gl.int32, rows_layout(P.step)), P.step), d_scores, 0.0)
    return d_scores


@gluon.jit
def _in_slab(tile):
    """A tile flattened for the slab, and its offsets there.

    They are in the order of the registers, so that a warp adds to 512 adjacent bytes at once.
    """
    flat = gl.reshape(gl.permute(gl.reshape(tile, (4, 2, 8, 8, 4, 2)), (0, 3, 2, 4, 1, 5)), (SLAB_TILE,))
    return flat, gl.arange(0, SLAB_TILE, flat.type.layout)


@gluon.jit
def _add_block(totals, own, memory, stage, last, both, numbers, G: gl.constexpr, P: gl.constexpr):
    """Adds one block of keys to the gradients.

    The `totals` are the matrices' dQ, and the second one counts only if `both` exist.

    It gives those, the second as a product that is still running, and the sum of their dS.
    """
    pingpong_wait(G, P)
    started = start_rebuilding(own[0], memory[4:6], 2 * stage, P)
    pingpong_arrive(G, P)
    pair = memory[6].index(stage * P.groups + G).load(sums_layout(P.step))
    bias, other_bias = _with_key_bias(pair, memory, 2 * stage, P), _with_key_bias(pair, memory, 2 * stage + 1, P)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    d_scores = _d_scores(s, d_weights, bias, own[0], last, numbers, P)

    pingpong_wait(G, P)
    adding = start_product(as_left(d_scores, P), memory[4], 2 * stage, totals[0], False, True)
    started = start_rebuilding(own[1], memory[4:6], 2 * stage + 1, P)
    pingpong_arrive(G, P)
    total, s, d_weights = warpgroup_mma_wait(0, deps=(adding,) + started)
    others = _d_scores(s, d_weights, other_bias, own[1], gl.where(both, last, -1), numbers, P)

    adding = start_product(as_left(others, P), memory[4], 2 * stage + 1, totals[1], False, True)
    return total, adding, d_scores + others


@gluon.jit
def _add_to_slab(tile, slab, near, key, G: gl.constexpr):
    flat, offsets = _in_slab(tile)
    if key < 64 * _NEAR:
        sums = near.index(_NEAR * G + key // 64)
        sums.store(sums.load(flat.type.layout) + flat)
    else:
        gl.atomic_add(slab + key * 64 + offsets, flat, sem="relaxed")


@gluon.jit
def _sum_blocks(outputs, deltas, slabs, memory, pipelines, work, numbers, G: gl.constexpr, P: gl.constexpr):
    home, first, begin, end = _share(work, P)
    slab = slabs + (gl.program_id(0) * P.groups + G).to(gl.int64) * gl.cdiv(work[2], P.step) * SLAB_TILE
    nothing, offsets = _in_slab(no_sums(P.step))
    for block in gl.static_range(_NEAR):
        memory[8].index(_NEAR * G + block).store(nothing)
    for key in range(64 * _NEAR, work[2], P.step):
        gl.store(slab + key * 64 + offsets, nothing)
    own_place, place = first_place(), first_place()
    pingpong_start(G, P)
    for tile in range(begin, end):
        await_filled(pipelines[0], own_place)
        own = own_queries(memory, 2 * G, P), own_queries(memory, 2 * G + 1, P)
        release_loaded(pipelines[0], 0)
        own_place, both = next_place(own_place, 1), 2 * tile + 1 < work[0][2]
        totals = no_sums(P.dim), no_sums(P.dim)
        for step in range(gl.cdiv(work[2], P.step)):
            key = _first_key(step, tile, work, P)
            await_filled(pipelines[1], place)
            total, adding, summed = _add_block(totals, own, memory, place[0], work[2] - 1 - key, both, numbers, G, P)
            _add_to_slab(summed, slab, memory[8], key, G)
            totals = total, warpgroup_mma_wait(0, deps=[adding])
            release(pipelines[1], place[0])
            place = next_place(place, P.stages)
        matrices = (home[0], home[1], 2 * tile), (home[0], home[1], 2 * tile + 1)
        d_q = totals[0] * numbers[GRADIENT_SCALE], totals[1] * numbers[GRADIENT_SCALE]
        start_stores(outputs, d_q, matrices, first + 64 * G, G)
        store_deltas(deltas, matrices[0], first + 64 * G, work[1], own[0], P)
        store_deltas(deltas, matrices[1], first + 64 * G, gl.where(both, work[1], 0), own[1], P)
    pingpong_finish(G, P)
    await_stores()
    for block in range(gl.minimum(_NEAR, gl.cdiv(work[2], P.step))):
        gl.store(slab + block * SLAB_TILE + offsets, memory[8].index(_NEAR * G + block).load(offsets.type.layout))


@gluon.jit
def fusepass_attention_bwd_dq_dbias_sm90(
    q, d_out, exact, stats, k, v, pair, key_bias, d_q, deltas, slabs, work, numbers, P: gl.constexpr
):
    """dQ, δ and the partial sums of the pair bias's gradient, on Hopper. The first nine arguments are descriptors."""
    memory = new_queries(q.dtype, 2 * P.groups, P) + (
        new_tiles(q.dtype, 2 * P.stages, P.step, P.dim),
        new_tiles(q.dtype, 2 * P.stages, P.step, P.dim),
        new_tiles(q.dtype, P.groups * P.stages, 64, P.step),
        new_vectors(q.dtype, 2 * P.stages, P.step),
        gl.allocate_shared_memory(gl.float32, [_NEAR * P.groups, SLAB_TILE], UNSWIZZLED),
    )
    pipelines = new_pipeline(1, P), new_pipeline(P.stages, P)
    sources = q, d_out, exact, stats, k, v, pair, key_bias if P.key_bias else k
    outputs = new_output(d_q, P), new_output(d_q, P)
    fence_async_shared()
    gl.warp_specialize([
        (_sum_blocks, (outputs, deltas, slabs, memory, pipelines, work, numbers, 0, P)),
        (_sum_blocks, (outputs, deltas, slabs, memory, pipelines, work, numbers, 1, P)),
        (_supply_keys, (sources, memory, pipelines, work, P)),
    ], [4, 1], [232, 40])  # fmt: skip


@gluon.jit
def fusepass_attention_dbias_reduce(slabs, result, work, splits, P: gl.constexpr):
    """Adds up the splits' slabs into the pair bias's gradient.

    One program takes a warp's 16 queries in one block of keys.
    """
    steps, strip = gl.cdiv(work[2], P.step), gl.program_id(0)
    owner = strip // 4 // steps  # among the warpgroups of the first split
    home, first, _ = _place_of(owner // P.groups, work, P)
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [8], [0])
    at, total = gl.arange(0, SLAB_STRIP, LAYOUT), gl.zeros((SLAB_STRIP,), gl.float32, LAYOUT)
    for split_index in range(splits):
        total += gl.load(slabs + (split_index * gl.num_programs(0) + strip).to(gl.int64) * SLAB_STRIP + at)
    i = first + owner % P.groups * 64 + strip % 4 * 16 + at // 2 % 2 * 8 + at // 16 % 8
    j = strip // 4 % steps * P.step + at // 128 * 8 + at // 4 % 4 * 2 + at % 2
    base, stride = matrix_at(result, (home[0], home[1], gl.to_tensor(0)), 1)
    gl.store(base + i * stride + j, total.to(base.dtype.element_ty), (i < work[1]) & (j < work[2]))
