"""dQ, δ and a pair bias's gradient on Hopper. That is dS [Lq, Lk], summed over the matrices that share the bias.

A consumer owns 64 queries in a tile of two such matrices. For each block of keys it adds their dS to a slab of its own,
which lies partly in shared memory and partly in L2. One thread makes all additions to an element, in a fixed order, so
every run has the same bits. `fusepass_attention_dbias_reduce` then combines the splits of the matrices.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from fusepass.kernels.attention.call import BackwardTensors, View
from fusepass.kernels.attention.hopper import mma, smem
from fusepass.kernels.attention.hopper.backward import recompute
from fusepass.kernels.attention.hopper.launch import Launch, Outer
from fusepass.kernels.attention.hopper.tile_scheduler import even_share, with_fast
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.hopper.layouts import columns_layout, new_tiles, rows_layout, sums_layout, zeros
from fusepass.kernels.runtime.launcher import Unspecialized

_NEAR = gl.constexpr(2)  # a slab's first blocks, which are summed in shared memory
_SLAB_TILE, _SLAB_STRIP = gl.constexpr(64 * 64), gl.constexpr(16 * 64)  # a consumer's sums, and a warp's


class Inputs(NamedTuple):
    """What the kernel reads: as descriptors, or as their tiles in shared memory."""

    queries: recompute.QueryInputs
    k: Any
    v: Any
    pair_bias: Any
    key_bias: Any


def launch_dq_dbias(launch: Launch, tensors: BackwardTensors, d_bias: View) -> None:
    """Adds both kernels to the plan. The matrices are cut into as many splits as fill the GPU."""
    config, shape, plan = launch.config, launch.shape, launch.call.plan
    assert config.block == 64
    per_split = shape.outer.slow * shape.outer.middle * triton.cdiv(shape.rows, config.rows)  # programs
    splits = max(1, min(plan.processors // per_split, shape.outer.fast // 2))
    size = per_split * config.consumers * triton.cdiv(shape.loop_length, config.block) * _SLAB_TILE.value
    slabs = plan.empty((splits, size), torch.float32)
    biases = launch.descriptor(launch.pair_bias, 64, config.block), launch.descriptor(launch.key_bias, 1, config.block)
    args = *recompute.dq_arguments(launch, tensors), *biases, slabs
    launch.add(fusepass_attention_bwd_dq_dbias_sm90, *args, programs=per_split * splits)
    args = slabs, launch.strided(d_bias), shape, Unspecialized(splits), config
    plan.launch(fusepass_attention_dbias_reduce, (size // _SLAB_STRIP.value,), *args, num_warps=8)
    plan.free(slabs)


@gluon.jit
def _place_of(program, shape, C: gl.constexpr):
    """A program's first matrix and its first query, and how many programs make a split."""
    sizes, blocks = shape.outer, gl.cdiv(shape.rows, C.rows)
    outer = program // blocks % (sizes.slow * sizes.middle)
    home = Outer(outer // sizes.middle, outer % sizes.middle, 0)
    return home, program % blocks * C.rows, sizes.slow * sizes.middle * blocks


@gluon.jit
def _own_tiles(shape, C: gl.constexpr):
    """This program's first matrix, its first query, and the range [begin, end) of its tiles."""
    home, first, per_split = _place_of(gl.program_id(0), shape, C)
    begin, end = even_share(
        gl.cdiv(shape.outer.fast, 2), gl.num_programs(0) // per_split, gl.program_id(0) // per_split
    )
    return home, first, begin, end


@gluon.jit
def _first_key(done, tile, shape, C: gl.constexpr):
    """The first key of a tile's next block, when so many are `done`.

    Tiles alternate in direction, so that each starts with the part of the slab that is surely still in L2.
    """
    return gl.where(tile % 2 == 0, done, gl.cdiv(shape.loop_length, C.block) - 1 - done) * C.block


@gluon.jit
def _load_keys(sources, shared, pipe, state, home, tile, first, key, C: gl.constexpr):
    """Fills one stage with a block of both matrices' K, V and key bias, and of the pair bias."""
    BYTES: gl.constexpr = 2 * sources.k.block_type.nbytes + C.key_bias * sources.key_bias.block_type.nbytes
    filled = pipeline.acquire(pipe, state, 2 * BYTES + C.consumers * sources.pair_bias.block_type.nbytes)
    for m in gl.static_range(2):
        at, slot = with_fast(home, 2 * tile + m), 2 * state.stage + m
        smem.load(sources.k, at, key, 0, filled, shared.k.index(slot))
        smem.load(sources.v, at, key, 0, filled, shared.v.index(slot))
        if C.key_bias:
            smem.load(sources.key_bias, at, 0, key, filled, shared.key_bias.index(slot))
    for g in gl.static_range(gl.constexpr(C.consumers)):
        row = first + 64 * g
        smem.load(sources.pair_bias, home, row, key, filled, shared.pair_bias.index(state.stage * C.consumers + g))


@gluon.jit
def _produce(sources, shared, pipes, shape, C: gl.constexpr):
    """Loads each tile's queries, and then its blocks of keys."""
    own_state, state = pipeline.start(), pipeline.start()
    home, first, begin, end = _own_tiles(shape, C)
    for tile in range(begin, end):
        at = with_fast(home, 2 * tile)
        recompute.load_queries(sources.queries, shared.queries, pipes.own, own_state, at, first, 2, C)
        own_state = pipeline.advance(own_state, 1)
        for done in range(gl.cdiv(shape.loop_length, C.block)):
            _load_keys(sources, shared, pipes.loop, state, home, tile, first, _first_key(done, tile, shape, C), C)
            state = pipeline.advance(state, C.stages)


@gluon.jit
def _with_key_bias(pair, shared, slot, C: gl.constexpr):
    return pair + shared.key_bias.index(slot).load(columns_layout(C.block))[None, :] if C.key_bias else pair


@gluon.jit
def _d_scores(s, d_weights, bias, own, last, scales, C: gl.constexpr):
    """dS for one block of keys. `last` is the block's last key that exists."""
    _, d_scores = recompute.recompute(s, d_weights, bias, own.rows, scales, C)
    if C.ragged:
        inside = mma.columns_up_to(last + gl.zeros((64,), gl.int32, rows_layout(C.block)), C.block)
        d_scores = gl.where(inside, d_scores, 0.0)
    return d_scores


@gluon.jit
def _add_block(totals, own, shared, stage, last, both, scales, G: gl.constexpr, C: gl.constexpr):
    """Adds one block of keys to the `totals`, which are the two matrices' dQ. The second counts only if `both` exist.

    It gives those, the second as a product that is still running, and the sum of their dS.
    """
    pipeline.pingpong_wait(G, C)
    started = recompute.start_scores(own[0], shared, 2 * stage, C)
    pipeline.pingpong_arrive(G, C)
    pair = shared.pair_bias.index(stage * C.consumers + G).load(sums_layout(C.block))
    bias, other_bias = _with_key_bias(pair, shared, 2 * stage, C), _with_key_bias(pair, shared, 2 * stage + 1, C)
    s, d_weights = warpgroup_mma_wait(0, deps=started)
    d_scores = _d_scores(s, d_weights, bias, own[0], last, scales, C)

    pipeline.pingpong_wait(G, C)
    adding = mma.start(mma.as_left(d_scores, C), shared.k, 2 * stage, totals[0], False, True)
    started = recompute.start_scores(own[1], shared, 2 * stage + 1, C)
    pipeline.pingpong_arrive(G, C)
    total, s, d_weights = warpgroup_mma_wait(0, deps=(adding,) + started)
    others = _d_scores(s, d_weights, other_bias, own[1], last, scales, C)

    adding = mma.start(mma.as_left(others, C), shared.k, 2 * stage + 1, totals[1], False, True)
    return total, adding, gl.fma(others, both.to(gl.float32), d_scores)


@gluon.jit
def _in_slab(tile):
    """A tile flattened for the slab, and its offsets there.

    They are in the order of the registers, so that a warp adds to 512 adjacent bytes at once.
    """
    flat = gl.reshape(gl.permute(gl.reshape(tile, (4, 2, 8, 8, 4, 2)), (0, 3, 2, 4, 1, 5)), (_SLAB_TILE,))
    return flat, gl.arange(0, _SLAB_TILE, flat.type.layout)


@gluon.jit
def _add_to_slab(tile, slab, near, key, G: gl.constexpr):
    """Adds a tile of dS to the slab's block that begins with this key."""
    flat, offsets = _in_slab(tile)
    if key < 64 * _NEAR:
        sums = near.index(_NEAR * G + key // 64)
        sums.store(sums.load(flat.type.layout) + flat)
    else:
        gl.atomic_add(slab + key * 64 + offsets, flat, sem="relaxed")


@gluon.jit
def _consume(outputs, deltas, slabs, shared, near, pipes, shape, scales, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles, and their slab. `near` has the slabs' first blocks."""
    home, first, begin, end = _own_tiles(shape, C)
    keys = shape.loop_length
    slab = slabs + (gl.program_id(0) * C.consumers + G).to(gl.int64) * gl.cdiv(keys, C.block) * _SLAB_TILE
    nothing, offsets = _in_slab(zeros(C.block))
    for block in gl.static_range(_NEAR):
        near.index(_NEAR * G + block).store(nothing)
    for key in range(64 * _NEAR, keys, C.block):
        gl.store(slab + key * 64 + offsets, nothing)
    own_state, state = pipeline.start(), pipeline.start()
    pipeline.pingpong_start(G, C)
    for tile in range(begin, end):
        pipeline.wait(pipes.own, own_state)
        own = recompute.own_queries(shared.queries, 2 * G, C), recompute.own_queries(shared.queries, 2 * G + 1, C)
        pipeline.release_loaded(pipes.own, 0)
        own_state, both = pipeline.advance(own_state, 1), 2 * tile + 1 < shape.outer.fast
        totals = zeros(C.dim), zeros(C.dim)
        for done in range(gl.cdiv(keys, C.block)):
            key = _first_key(done, tile, shape, C)
            pipeline.wait(pipes.loop, state)
            total, adding, summed = _add_block(totals, own, shared, state.stage, keys - 1 - key, both, scales, G, C)
            _add_to_slab(summed, slab, near, key, G)
            totals = total, warpgroup_mma_wait(0, deps=[adding])
            pipeline.release(pipes.loop, state.stage)
            state = pipeline.advance(state, C.stages)
        matrices = with_fast(home, 2 * tile), with_fast(home, 2 * tile + 1)
        d_q = totals[0] * scales.gradient, totals[1] * scales.gradient
        smem.start_stores(outputs, d_q, matrices, first + 64 * G, G)
        recompute.store_deltas(deltas, matrices[0], first + 64 * G, shape.rows, own[0], C)
        recompute.store_deltas(deltas, matrices[1], first + 64 * G, gl.where(both, shape.rows, 0), own[1], C)
    pipeline.pingpong_finish(G, C)
    smem.wait_for_stores()
    for block in range(gl.minimum(_NEAR, gl.cdiv(keys, C.block))):
        gl.store(slab + block * _SLAB_TILE + offsets, near.index(_NEAR * G + block).load(offsets.type.layout))


@gluon.jit
def fusepass_attention_bwd_dq_dbias_sm90(
    q, d_out, saved_out, stats, k, v, d_q, deltas, pair_bias, key_bias, slabs, shape, scales, C: gl.constexpr
):
    """dQ, δ and the slabs of the pair bias's gradient. All tensors but `deltas` and `slabs` are descriptors."""
    shared = Inputs(
        queries=recompute.new_queries(q.dtype, saved_out.dtype, 2 * C.consumers, C),
        k=new_tiles(q.dtype, 2 * C.stages, C.block, C.dim),
        v=new_tiles(q.dtype, 2 * C.stages, C.block, C.dim),
        pair_bias=new_tiles(q.dtype, C.consumers * C.stages, 64, C.block),
        key_bias=smem.new_vectors(q.dtype, 2 * C.stages, C.block),
    )
    near = gl.allocate_shared_memory(gl.float32, [_NEAR * C.consumers, _SLAB_TILE], smem.UNSWIZZLED)
    pipes = pipeline.new_pipelines(C)
    sources = Inputs(recompute.QueryInputs(q, d_out, saved_out, stats), k, v, pair_bias, key_bias if C.key_bias else k)
    outputs = smem.new_output(d_q, C), smem.new_output(d_q, C)
    fence_async_shared()
    gl.warp_specialize([
        (_consume, (outputs, deltas, slabs, shared, near, pipes, shape, scales, 0, C)),
        (_consume, (outputs, deltas, slabs, shared, near, pipes, shape, scales, 1, C)),
        (_produce, (sources, shared, pipes, shape, C)),
    ], [4, 1], [232, 40])  # fmt: skip


@gluon.jit
def fusepass_attention_dbias_reduce(slabs, result, shape, splits, C: gl.constexpr):
    """Adds up the splits' slabs into the pair bias's gradient. A program takes a warp's 16 queries in one block."""
    blocks, strip = gl.cdiv(shape.loop_length, C.block), gl.program_id(0)
    owner = strip // 4 // blocks  # among the consumers of the first split
    home, first, _ = _place_of(owner // C.consumers, shape, C)
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [8], [0])
    at, total = gl.arange(0, _SLAB_STRIP, LAYOUT), gl.zeros((_SLAB_STRIP,), gl.float32, LAYOUT)
    for split_index in range(splits):
        total += gl.load(slabs + (split_index * gl.num_programs(0) + strip).to(gl.int64) * _SLAB_STRIP + at)
    i = first + owner % C.consumers * 64 + strip % 4 * 16 + at // 2 % 2 * 8 + at // 16 % 8
    j = strip // 4 % blocks * C.block + at // 128 * 8 + at // 4 % 4 * 2 + at % 2
    base, stride = mma.matrix_at(result, home, 1)
    gl.store(base + i * stride + j, total.to(base.dtype.element_ty), (i < shape.rows) & (j < shape.loop_length))
