"""The forward kernel. A pair bias stays in shared memory while the matrices that share it pass by.

With `P.unshifted` a warpgroup takes exp(s) as it is, until the sums of a tile leave the safe range. From then on it
subtracts the running maximum, and that one tile is done again at the end.

`memory` holds the tiles of Q, K, V, the pair bias and the key bias, and a tile of ones. The `pipelines` are those of Q,
of the keys and of the pair bias.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fusepass.kernels.attention.attend import finite
from fusepass.kernels.attention.hopper.fragments import (
    eight_sums,
    in_eights,
    left_layout,
    matrix_at,
    rows_layout,
    store_tile,
    sums_layout,
)
from fusepass.kernels.attention.hopper.pipelines import (
    UNSWIZZLED,
    await_filled,
    fetch,
    first_place,
    meet,
    new_pair_pipeline,
    new_pipeline,
    new_tiles,
    new_vectors,
    next_place,
    pingpong_finish,
    pingpong_start,
    release,
    release_loaded,
    reserve,
    swizzled,
)
from fusepass.kernels.attention.hopper.softmax import key_loop
from fusepass.kernels.attention.hopper.staging import await_stores, new_output, start_stores
from fusepass.kernels.attention.hopper.tile_scheduler import key_steps, own_tiles, run_at, run_length
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE, split_scaled
from fusepass.kernels.runtime.triton_compat import reinterpret

_NO_TILE = gl.constexpr(2**31 - 1)


@gluon.jit
def _warp_uniform(number):
    """Shows ptxas that all lanes hold the same integer, which it cannot tell of a reduction's result in Triton 3.8.

    Otherwise a branch on it takes the loops' addresses out of the uniform registers.
    """
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def _failed_after(tile, failures, WARPS: gl.constexpr):
    """The next tile that is to be done again."""
    listed = reinterpret(failures, gl.int32, [4], failures.layout).load(gl.BlockedLayout([4], [32], [WARPS], [0]))
    return gl.min(gl.where(listed > tile, listed, _NO_TILE), 0)


@gluon.jit
def _fetch_keys(sources, memory, pipeline, place, at, first_key, P: gl.constexpr):
    _q, k, v, _pair, key_bias = sources
    BYTES: gl.constexpr = 2 * P.parts * k.block_type.nbytes + P.key_bias * key_bias.block_type.nbytes
    filled = reserve(pipeline, place, P.matrices * BYTES)
    for m in gl.static_range(gl.constexpr(P.matrices)):
        own, stage = (at[0], at[1], at[2] + m), place[0] * P.matrices + m
        for n in gl.static_range(gl.constexpr(P.parts)):
            fetch(k, own, first_key, n * P.dim, filled, memory[1].index(stage * P.parts + n))
            fetch(v, own, first_key, n * P.dim, filled, memory[2].index(stage * P.parts + n))
        if P.key_bias:
            fetch(key_bias, own, 0, first_key, filled, memory[4].index(stage))


@gluon.jit
def _supply(sources, memory, pipelines, failures, work, P: gl.constexpr):
    q, pair = sources[0], sources[3]
    q_place, key_place, pair_place = first_place(), first_place(), first_place()
    begin, end = own_tiles(work, P)
    each, again = run_length(work, P), -1
    while begin != _NO_TILE:
        for run in range(begin // each, gl.cdiv(end, each)):
            home, first = run_at(run, work, False, P)
            if P.pair_steps:
                filled = reserve(pipelines[2], pair_place, P.pair_steps * P.stacked * pair.block_type.nbytes)
                for n in range(P.pair_steps * P.stacked):
                    fetch(pair, home, first + n % P.stacked * 64, n // P.stacked * P.step, filled, memory[3].index(n))
                pair_place = next_place(pair_place, 1)
            for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
                at = home[0], home[1], home[2] + (tile - run * each) * P.matrices
                filled = reserve(pipelines[0], q_place, P.groups * q.block_type.nbytes)
                for g in gl.static_range(gl.constexpr(P.groups)):
                    own, target = (at[0], at[1], at[2] + g // P.stacked), memory[0].index(q_place[0] * P.groups + g)
                    fetch(q, own, first + g % P.stacked * 64, 0, filled, target)
                q_place = next_place(q_place, P.own_stages)
                for block in range(key_steps(first, work, P) - 1, -1, -1):
                    _fetch_keys(sources, memory, pipelines[1], key_place, at, block * P.step, P)
                    key_place = next_place(key_place, P.stages)
        if P.unshifted:
            if again < 0:
                meet(P)
        again = _failed_after(again, failures, 1) if P.unshifted else _NO_TILE
        begin, end = again, again + 1


@gluon.jit
def _queries(memory, pipeline, place, check, G: gl.constexpr, P: gl.constexpr):
    """Waits for this warpgroup's queries, and gives them as an operand.

    Split-fp16 checks their range here. If they are beyond it, the launch that follows does all the work again.
    """
    await_filled(pipeline, place)
    q = (memory[0].index(place[0] * P.groups + G),)
    if P.holds:
        rows = q[0].load(left_layout(P.step))
        release_loaded(pipeline, place[0])
        if P.split_fp16:
            beyond = gl.max(in_eights((~(gl.abs(rows) < check[1])).to(gl.int32)), 1)
            gl.store(check[0] + 0 * beyond, 2, beyond != 0)
        q = split_scaled(rows, P) if P.split_fp16 else (rows,)
    return q


@gluon.jit
def _finish_shifted(state, targets, at, first, end, G: gl.constexpr, P: gl.constexpr):
    row_sum = gl.convert_layout(gl.sum(state[2], 1), rows_layout(P.dim), assert_trivial=True)
    total = state[0] * ((1.0 / SPLIT_FP16_SCALE if P.split_fp16 else 1.0) / row_sum)[:, None]
    if P.saves:
        start_stores(targets[:2], (total, total), (at, at), first, G)
        base, stride = matrix_at(targets[2], at, 1)
        i = first + gl.arange(0, 64, rows_layout(P.dim))
        gl.store(base + i, gl.convert_layout(finite(state[1]), rows_layout(P.dim), assert_trivial=True), i < end)
        gl.store(base + stride + i, gl.log2(row_sum), i < end)
    else:
        store_tile(targets[0], at, first, end, total)


@gluon.jit
def _finish_unshifted(state, out, at, first, end, P: gl.constexpr):
    """Normalises and stores a tile of the result, and says whether the sums were in the safe range."""
    total, row_sum = in_eights(state[0]), state[2]
    factor = gl.convert_layout(1.0 / row_sum, gl.SliceLayout(1, total.type.layout), assert_trivial=True)
    result = gl.reshape(total * factor[:, None, :], (64, P.dim))
    store_tile(out, at, first, end, gl.convert_layout(result, sums_layout(P.dim), assert_trivial=True))
    largest = eight_sums(gl.abs(state[0]))
    fine = (row_sum > 2.0**-64) & (row_sum < 2.0**120) & (largest > 2.0**-100) & (largest < 2.0**127)
    return _warp_uniform(gl.min(gl.reshape(fine.to(gl.int32), (512,)), 0)) != 0


@gluon.jit
def _attend_tiles(targets, memory, pipelines, failures, work, numbers, check, G: gl.constexpr, P: gl.constexpr):
    q_place, key_place, pair_place = first_place(), first_place(), first_place()
    begin, end = own_tiles(work, P)
    each, again, failed = run_length(work, P), -1, gl.to_tensor(_NO_TILE)
    pingpong_start(G, P)
    while begin != _NO_TILE:
        for run in range(begin // each, gl.cdiv(end, each)):
            home, first = run_at(run, work, False, P)
            count, scene = key_steps(first, work, P), (first + G % P.stacked * 64, work, numbers)
            if P.pair_steps:
                await_filled(pipelines[2], pair_place)
            for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
                at = home[0], home[1], home[2] + (tile - run * each) * P.matrices + G // P.stacked
                queries = gl.where(at[2] < work[0][2], work[1], 0)
                q = _queries(memory, pipelines[0], q_place, check, G, P)
                if (failed == _NO_TILE) & (again < 0) if P.unshifted else False:
                    sums, key_place = key_loop(q, memory, pipelines[1], key_place, count, scene, False, G, P)
                    failed = gl.where(_finish_unshifted(sums, targets[0], at, scene[0], queries, P), failed, tile)
                else:
                    state, key_place = key_loop(q, memory, pipelines[1], key_place, count, scene, True, G, P)
                    _finish_shifted(state, targets, at, scene[0], queries, G, P)
                if not P.holds:
                    release(pipelines[0], q_place[0])
                q_place = next_place(q_place, P.own_stages)
            if P.pair_steps:
                release(pipelines[2], 0)
                pair_place = next_place(pair_place, 1)
        if P.unshifted:
            if again < 0:
                failures.index(G).store(gl.full((1,), failed, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
                meet(P)
        again = _failed_after(again, failures, 4) if P.unshifted else _NO_TILE
        begin, end = again, again + 1
    pingpong_finish(G, P)
    if P.saves:
        await_stores()


@gluon.jit
def _new_failures():
    """Shared memory in which each warpgroup notes a tile that is to be done again."""
    nothing = gl.full((4,), _NO_TILE, gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
    return reinterpret(gl.allocate_shared_memory(gl.int32, [4], UNSWIZZLED, nothing), gl.int32, [4, 1], UNSWIZZLED)


@gluon.jit
def _new_memory(q_type: gl.constexpr, dtype: gl.constexpr, P: gl.constexpr):
    q = new_tiles(q_type, P.own_stages * P.groups, 64, P.dim)
    k = new_tiles(dtype, P.stages * P.matrices * P.parts, P.step, P.dim)
    v = new_tiles(dtype, P.stages * P.matrices * P.parts, P.step, P.dim)
    pair, key_bias, ones = q, q, q  # stand-ins
    if P.pair_steps:
        pair = new_tiles(dtype, P.pair_steps * P.stacked, 64, P.step)
    if P.key_bias:
        key_bias = new_vectors(dtype, P.stages * P.matrices, P.step)
    if P.unshifted:
        filling = gl.full((8, P.step), 1.0, dtype, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
        ones = gl.allocate_shared_memory(dtype, [8, P.step], swizzled(dtype, P.step), filling)
    return q, k, v, pair, key_bias, ones


@gluon.jit
def fusepass_attention_fwd_sm90(q, k, v, pair, key_bias, out, exact, stats, work, numbers, check, P: gl.constexpr):
    """The attention forward on Hopper.

    The first five are descriptors. With `P.saves` so are `out` and `exact`, which are as in the portable kernel.

    With split-fp16, `check` is the flag, which `fusepass_attention_split_fp16` sets to 1 and this kernel to 2, and the
    bound for Q.
    """
    if P.split_fp16:
        if gl.load(check[0]) == 1:
            return
    memory, failures = _new_memory(q.dtype, k.dtype, P), _new_failures()
    own_pipeline = new_pipeline(P.own_stages, P)
    pipelines = own_pipeline, new_pipeline(P.stages, P), new_pair_pipeline(own_pipeline, P)
    targets = (new_output(out, P), new_output(exact, P), stats) if P.saves else (out,)
    fence_async_shared()
    sources = q, k, v, pair if P.pair_steps else k, key_bias if P.key_bias else k
    if P.groups == 2:
        gl.warp_specialize([
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 0, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 1, P)),
            (_supply, (sources, memory, pipelines, failures, work, P)),
        ], [4, 1], [232, 40])  # fmt: skip
    elif P.groups == 3:
        gl.warp_specialize([
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 0, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 1, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 2, P)),
            (_supply, (sources, memory, pipelines, failures, work, P)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
    else:
        gl.warp_specialize([
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 0, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 1, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 2, P)),
            (_attend_tiles, (targets, memory, pipelines, failures, work, numbers, check, 3, P)),
            (_supply, (sources, memory, pipelines, failures, work, P)),
        ], [4, 4, 4, 1], [112, 112, 112, 32])  # fmt: skip
