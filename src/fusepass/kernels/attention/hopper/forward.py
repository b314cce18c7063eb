"""The forward on Hopper: out = softmax(scale · Q Kᵀ + pair bias + key bias) V, or with a causal mask and no biases.

    q [..., Lq, D]    k, v [..., Lk, D]    pair bias [..., Lq, Lk]    key bias [..., 1, Lk]

A pair bias stays in shared memory while the matrices that share it pass by. With `C.unshifted` a consumer takes exp(s)
as it is, until the sums of a tile leave the safe range. From then on it subtracts the running maximum, and that one
tile is done again at the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fusepass.kernels.attention.call import Results, View
from fusepass.kernels.attention.hopper import mma, pipeline, smem
from fusepass.kernels.attention.hopper.config import Launch
from fusepass.kernels.attention.hopper.softmax import key_loop
from fusepass.kernels.attention.hopper.tile_scheduler import key_blocks, own_tiles, run_at, run_length, with_fast
from fusepass.kernels.attention.scores import divisor, finite, in_unshifted_range
from fusepass.kernels.attention.tiles import SPLIT_FP16_SCALE, split_scaled
from fusepass.kernels.runtime.launcher import unspecialized
from fusepass.kernels.runtime.triton_compat import reinterpret

_NO_TILE = gl.constexpr(2**31 - 1)


class RangeCheck(NamedTuple):
    """Split-fp16's check of Q."""

    out_of_range: Any  # points to the flag, which `fusepass_attention_split_fp16` sets to 1 and this kernel to 2
    bound: Any


class Shared(NamedTuple):
    """The tiles in shared memory."""

    q: Any
    k: Any
    v: Any
    pair_bias: Any
    key_bias: Any
    ones: Any


def launch_forward(launch: Launch, results: Results, kv_halves: Sequence[View] = (), check: Any = None) -> None:
    """Adds the kernel to the plan. Split-fp16 gives the halves of K and V, and a `RangeCheck`."""
    k, v = kv_halves or (launch.call.k, launch.call.v)
    block, descriptor = launch.config.block, launch.descriptor
    sources = descriptor(launch.call.q, 64), descriptor(k, block), descriptor(v, block)
    biases = descriptor(launch.pair_bias, 64, block), descriptor(launch.key_bias, 1, block)
    targets: tuple[Any, ...] = launch.strided(results.out, 8), None, None
    if launch.config.saves:
        targets = descriptor(results.out, 64), descriptor(results.out_fp32, 64), launch.strided(results.stats)
    launch.add(fusepass_attention_fwd_sm90, *sources, *biases, *targets, check or RangeCheck(*unspecialized((0, 0))))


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
def _load_keys(k, v, key_bias, shared, pipe, state, at, first_key, C: gl.constexpr):
    """Fills one stage with a block of K, V and the key bias for each of a tile's matrices."""
    BYTES: gl.constexpr = 2 * C.components * k.block_type.nbytes + C.key_bias * key_bias.block_type.nbytes
    filled = pipeline.acquire(pipe, state, C.matrices * BYTES)
    for m in gl.static_range(gl.constexpr(C.matrices)):
        own, slot = with_fast(at, at.fast + m), state.stage * C.matrices + m
        for n in gl.static_range(gl.constexpr(C.components)):
            smem.load(k, own, first_key, n * C.dim, filled, shared.k.index(slot * C.components + n))
            smem.load(v, own, first_key, n * C.dim, filled, shared.v.index(slot * C.components + n))
        if C.key_bias:
            smem.load(key_bias, own, 0, first_key, filled, shared.key_bias.index(slot))


@gluon.jit
def _produce(sources, shared, pipes, failures, shape, C: gl.constexpr):
    """Loads all that this program's tiles read, and then the same for those that failed."""
    q, k, v, pair_bias, key_bias = sources
    q_state, key_state, pair_state = pipeline.start(), pipeline.start(), pipeline.start()
    begin, end = own_tiles(shape, C)
    each, again = run_length(shape, C), -1
    PAIR_TILES: gl.constexpr = C.pair_blocks * C.stacked
    while begin != _NO_TILE:
        for run in range(begin // each, gl.cdiv(end, each)):
            home, first = run_at(run, shape, False, C)
            if C.pair_blocks:
                filled = pipeline.acquire(pipes.pair_bias, pair_state, PAIR_TILES * pair_bias.block_type.nbytes)
                for n in range(PAIR_TILES):
                    row, column = first + n % C.stacked * 64, n // C.stacked * C.block
                    smem.load(pair_bias, home, row, column, filled, shared.pair_bias.index(n))
                pair_state = pipeline.advance(pair_state, 1)
            for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
                at = with_fast(home, home.fast + (tile - run * each) * C.matrices)
                filled = pipeline.acquire(pipes.own, q_state, C.consumers * q.block_type.nbytes)
                for g in gl.static_range(gl.constexpr(C.consumers)):
                    own = with_fast(at, at.fast + g // C.stacked)
                    target = shared.q.index(q_state.stage * C.consumers + g)
                    smem.load(q, own, first + g % C.stacked * 64, 0, filled, target)
                q_state = pipeline.advance(q_state, C.own_stages)
                for block in range(key_blocks(first, shape, C) - 1, -1, -1):
                    _load_keys(k, v, key_bias, shared, pipes.loop, key_state, at, block * C.block, C)
                    key_state = pipeline.advance(key_state, C.stages)
        if C.unshifted:
            if again < 0:
                pipeline.meet(C)
        again = _failed_after(again, failures, 1) if C.unshifted else _NO_TILE
        begin, end = again, again + 1


@gluon.jit
def _own_queries(shared, pipe, state, check, G: gl.constexpr, C: gl.constexpr):
    """Waits for this consumer's queries, and gives them as an operand.

    Split-fp16 checks their range here. If they are beyond it, the launch that follows does all the work again.
    """
    pipeline.wait(pipe, state)
    tile = shared.q.index(state.stage * C.consumers + G)
    q = (tile,)
    if C.in_registers:
        rows = tile.load(mma.left_layout(C.block))
        pipeline.release_loaded(pipe, state.stage)
        if C.split_fp16:
            beyond = gl.max(mma.in_eights((~(gl.abs(rows) < check.bound)).to(gl.int32)), 1)
            gl.store(check.out_of_range + 0 * beyond, 2, beyond != 0)
        q = split_scaled(rows, C) if C.split_fp16 else (rows,)
    return q


@gluon.jit
def _finish_shifted(sums, targets, at, first, end, G: gl.constexpr, C: gl.constexpr):
    """Normalises and stores a tile of the result, and with `C.saves` its statistics."""
    ROWS: gl.constexpr = mma.rows_layout(C.dim)
    row_sum = divisor(gl.convert_layout(gl.sum(sums.row_sum, 1), ROWS, assert_trivial=True), C)
    total = sums.total * ((1.0 / SPLIT_FP16_SCALE if C.split_fp16 else 1.0) / row_sum)[:, None]
    if C.saves:
        smem.start_stores((targets.out, targets.out_fp32), (total, total), (at, at), first, G)
        base, stride = mma.matrix_at(targets.stats, at, 1)
        i = first + gl.arange(0, 64, ROWS)
        gl.store(base + i, gl.convert_layout(finite(sums.row_max), ROWS, assert_trivial=True), i < end)
        gl.store(base + stride + i, gl.log2(row_sum), i < end)
    else:
        mma.store_tile(targets.out, at, first, end, total)


@gluon.jit
def _finish_unshifted(sums, out, at, first, end, C: gl.constexpr):
    """Normalises and stores a tile of the result, and says whether the sums were in the safe range."""
    total = mma.in_eights(sums.total)
    factor = gl.convert_layout(1.0 / sums.row_sum, gl.SliceLayout(1, total.type.layout), assert_trivial=True)
    result = gl.reshape(total * factor[:, None, :], (64, C.dim))
    mma.store_tile(out, at, first, end, gl.convert_layout(result, mma.sums_layout(C.dim), assert_trivial=True))
    fine = in_unshifted_range(sums.row_sum, mma.eight_sums(gl.abs(sums.total)))
    return _warp_uniform(gl.min(gl.reshape(fine.to(gl.int32), (512,)), 0)) != 0


@gluon.jit
def _consume(targets, shared, pipes, failures, shape, scales, check, G: gl.constexpr, C: gl.constexpr):
    """Computes 64 rows of each of this program's tiles, and then of those in which any consumer failed."""
    q_state, key_state, pair_state = pipeline.start(), pipeline.start(), pipeline.start()
    begin, end = own_tiles(shape, C)
    each, again, failed = run_length(shape, C), -1, gl.to_tensor(_NO_TILE)
    pipeline.pingpong_start(G, C)
    while begin != _NO_TILE:
        for run in range(begin // each, gl.cdiv(end, each)):
            home, first = run_at(run, shape, False, C)
            count, row = key_blocks(first, shape, C), first + G % C.stacked * 64
            if C.pair_blocks:
                pipeline.wait(pipes.pair_bias, pair_state)
            for tile in range(gl.maximum(begin, run * each), gl.minimum(end, (run + 1) * each)):
                at = with_fast(home, home.fast + (tile - run * each) * C.matrices + G // C.stacked)
                queries = gl.where(at.fast < shape.outer.fast, shape.rows, 0)
                q = _own_queries(shared, pipes.own, q_state, check, G, C)
                if (failed == _NO_TILE) & (again < 0) if C.unshifted else False:
                    bare, key_state = key_loop(q, shared, pipes.loop, key_state, row, count, shape, scales, False, G, C)
                    failed = gl.where(_finish_unshifted(bare, targets.out, at, row, queries, C), failed, tile)
                else:
                    sums, key_state = key_loop(q, shared, pipes.loop, key_state, row, count, shape, scales, True, G, C)
                    _finish_shifted(sums, targets, at, row, queries, G, C)
                if not C.in_registers:
                    pipeline.release(pipes.own, q_state.stage)
                q_state = pipeline.advance(q_state, C.own_stages)
            if C.pair_blocks:
                pipeline.release(pipes.pair_bias, 0)
                pair_state = pipeline.advance(pair_state, 1)
        if C.unshifted:
            if again < 0:
                failures.index(G).store(gl.full((1,), failed, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
                pipeline.meet(C)
        again = _failed_after(again, failures, 4) if C.unshifted else _NO_TILE
        begin, end = again, again + 1
    pipeline.pingpong_finish(G, C)
    if C.saves:
        smem.wait_for_stores()


@gluon.jit
def _new_failures():
    """Shared memory in which each consumer notes a tile that is to be done again."""
    nothing = gl.full((4,), _NO_TILE, gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
    failures = gl.allocate_shared_memory(gl.int32, [4], smem.UNSWIZZLED, nothing)
    return reinterpret(failures, gl.int32, [4, 1], smem.UNSWIZZLED)


@gluon.jit
def _new_shared(q_type: gl.constexpr, dtype: gl.constexpr, C: gl.constexpr):
    q = smem.new_tiles(q_type, C.own_stages * C.consumers, 64, C.dim)
    k = smem.new_tiles(dtype, C.stages * C.matrices * C.components, C.block, C.dim)
    v = smem.new_tiles(dtype, C.stages * C.matrices * C.components, C.block, C.dim)
    pair_bias, key_bias, ones = q, q, q  # stand-ins
    if C.pair_blocks:
        pair_bias = smem.new_tiles(dtype, C.pair_blocks * C.stacked, 64, C.block)
    if C.key_bias:
        key_bias = smem.new_vectors(dtype, C.stages * C.matrices, C.block)
    if C.unshifted:
        filling = gl.full((8, C.block), 1.0, dtype, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
        ones = gl.allocate_shared_memory(dtype, [8, C.block], smem.swizzled(dtype, C.block), filling)
    return Shared(q, k, v, pair_bias, key_bias, ones)


@gluon.jit
def fusepass_attention_fwd_sm90(
    q, k, v, pair_bias, key_bias, out, out_fp32, stats, check, shape, scales, C: gl.constexpr
):
    """The attention forward on Hopper. The first five are descriptors, and with `C.saves` so are the next two."""
    if C.split_fp16:
        if gl.load(check.out_of_range) == 1:
            return
    shared, failures = _new_shared(q.dtype, k.dtype, C), _new_failures()
    pipes = pipeline.new_pipelines(C.pair_blocks, C)
    if C.saves:
        targets = Results(smem.new_output(out, C), smem.new_output(out_fp32, C), stats)
    else:
        targets = Results(out, out, out)
    fence_async_shared()
    sources = q, k, v, pair_bias if C.pair_blocks else k, key_bias if C.key_bias else k
    if C.consumers == 2:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 0, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 1, C)),
            (_produce, (sources, shared, pipes, failures, shape, C)),
        ], [4, 1], [232, 40])  # fmt: skip
    elif C.consumers == 3:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 0, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 1, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 2, C)),
            (_produce, (sources, shared, pipes, failures, shape, C)),
        ], [4, 4, 1], [160, 160, 32])  # fmt: skip
    else:
        gl.warp_specialize([
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 0, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 1, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 2, C)),
            (_consume, (targets, shared, pipes, failures, shape, scales, check, 3, C)),
            (_produce, (sources, shared, pipes, failures, shape, C)),
        ], [4, 4, 4, 1], [112, 112, 112, 32])  # fmt: skip
