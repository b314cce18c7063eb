"""The contraction, with the shapes and the sums of the portable `bmm`.

Programs are persistent. Each keeps the copies of its next steps on their way by TMA, also across the end of a tile.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.runtime.triton_compat import barrier, tma_load, tma_store
from fusepass.kernels.trimul.mma import HIGH, LOW, LOW_SCALE


class _Pipeline(NamedTuple):
    """The stages in shared memory. Each has a block for every part of a and of b."""

    a: Any
    b: Any
    filled: Any


@gluon.jit
def _locate(index, pitch, P: gl.constexpr):
    """A tile's plane, and its first row and column."""
    across = gl.cdiv(pitch, P.edge)
    return index // (across * across), index // across % across * P.edge, index % across * P.edge


@gluon.jit
def _copy_step(a, b, pipeline, stage, coming, tiles, count, pitch, P: gl.constexpr):
    """Starts the copies for the `coming` step, if there is one, and gives the step after it."""
    index, plane, row, column, k = coming
    filled, exists = pipeline.filled.index(stage), index < tiles
    mbarrier.expect(filled, 4 * P.parts * P.edge * P.depth, exists)
    for part in gl.static_range(gl.constexpr(P.parts)):
        own, slot = plane + part * count, stage * P.parts + part
        tma_load(a, (own, k, row) if P.incoming else (own, row, k), filled, pipeline.a.index(slot), exists)
        tma_load(b, (own, k, column) if P.incoming else (own, column, k), filled, pipeline.b.index(slot), exists)
    k += P.depth
    if k >= pitch:
        index, k = index + gl.num_programs(0), 0
        plane, row, column = _locate(index, pitch, P)
    return index, plane, row, column, k


@gluon.jit
def _matrix(block, TRANSPOSED: gl.constexpr):
    matrix = block.reshape([block.shape[1], block.shape[2]])
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@gluon.jit
def _start_product(total, pipeline, stage, A_PART: gl.constexpr, B_PART: gl.constexpr, P: gl.constexpr):
    left = _matrix(pipeline.a.index(stage * P.parts + A_PART), P.incoming)
    right = _matrix(pipeline.b.index(stage * P.parts + B_PART), not P.incoming)
    return warpgroup_mma(left, right, total, is_async=True)


@gluon.jit
def _store(t, passing, values, plane, row, column):
    """Stores a tile by TMA, in as many pieces as `passing` needs."""
    HALF: gl.constexpr = values.shape[1] // 2
    if passing.shape[2] <= HALF:
        first, second = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(t, passing, first, plane, row, column)
        _store(t, passing, second, plane, row, column + HALF)
    else:
        tma.store_wait(0)
        barrier()
        _matrix(passing, False).store(values)
        fence_async_shared()
        barrier()
        tma_store(t, (plane, row, column), passing)


@gluon.jit(do_not_specialize=["tiles", "count", "pitch", "first_channel", "channels", "hidden"])
def fusepass_trimul_bmm_fwd_sm90(a, b, t, tiles, count, pitch, first_channel, channels, hidden, alpha, P: gl.constexpr):
    """As `fusepass_trimul_bmm_fwd`. a, b and t are descriptors of [planes, pitch, pitch]."""
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, P.edge, 16])
    STAGES: gl.constexpr = [P.stages * P.parts, 1, a.block_shape[1], a.block_shape[2]]
    pipeline = _Pipeline(
        gl.allocate_shared_memory(a.dtype, STAGES, a.layout),
        gl.allocate_shared_memory(b.dtype, STAGES, b.layout),
        gl.allocate_shared_memory(gl.int64, [P.stages, 1], mbarrier.MBarrierLayout()),
    )
    passing = gl.allocate_shared_memory(t.dtype, t.block_shape, t.layout)
    for stage in gl.static_range(gl.constexpr(P.stages)):
        mbarrier.init(pipeline.filled.index(stage), 1)
    fence_async_shared()
    gdc_wait()
    coming, done = (gl.program_id(0),) + _locate(gl.program_id(0), pitch, P) + (gl.to_tensor(0),), 0
    for early in range(P.stages - 1):
        coming = _copy_step(a, b, pipeline, early, coming, tiles, count, pitch, P)

    for index in range(gl.program_id(0), tiles, gl.num_programs(0)):
        total = gl.full((P.edge, P.edge), 0.0, gl.float32, SUMS)
        small = gl.full((P.edge, P.edge), 0.0, gl.float32, SUMS)
        for _ in range(0, pitch, P.depth):
            mbarrier.wait(pipeline.filled.index(done % P.stages), done // P.stages % 2)
            total = _start_product(total, pipeline, done % P.stages, HIGH, HIGH, P)
            if P.parts == 2:
                small = _start_product(small, pipeline, done % P.stages, HIGH, LOW, P)
                small = _start_product(small, pipeline, done % P.stages, LOW, HIGH, P)
                total, small = warpgroup_mma_wait(3, (total, small))
            else:
                total = warpgroup_mma_wait(1, (total,))
            barrier()  # the step before this one is done in all warps
            coming = _copy_step(a, b, pipeline, (done + P.stages - 1) % P.stages, coming, tiles, count, pitch, P)
            done += 1
        if P.parts == 2:
            total, small = warpgroup_mma_wait(0, (total, small))
            total += small * (1.0 / LOW_SCALE)
        else:
            total = warpgroup_mma_wait(0, (total,))
        plane, row, column = _locate(index, pitch, P)
        plane = plane // channels * hidden + first_channel + plane % channels
        _store(t, passing, (total * alpha).to(t.dtype), plane, row, column)
    tma.store_wait(0)
    for stage in gl.static_range(gl.constexpr(P.stages)):
        mbarrier.invalidate(pipeline.filled.index(stage))
