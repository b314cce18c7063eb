"""The pipelines that pass tiles from the warp that copies them to the warpgroups that read them.

A pipeline has two barriers for each stage: one says that it is filled, and one that it is free. A place in a pipeline
is a stage and the phase of its barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from fusepass.kernels.runtime.triton_compat import barrier, reinterpret, tma_load

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Among the hardware's named barriers. Triton takes the first two, and one for each further partition.
_FIRST_PINGPONG, _MEETING = gl.constexpr(8), gl.constexpr(15)


@gluon.constexpr_function
def swizzled(dtype, columns):
    return gl.NVMMASharedLayout(min(128, columns * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth)


@gluon.jit
def new_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], swizzled(dtype, COLUMNS))


@gluon.jit
def new_vectors(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    """Allocates `COUNT` vectors in shared memory.

    A copy's target must start at a multiple of 128 bytes, which Triton sees to only in the tensor cores' layouts.
    """
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(0, dtype.primitive_bitwidth)
    rows = gl.allocate_shared_memory(dtype, [COUNT, 1, LENGTH], LAYOUT)
    return reinterpret(rows, dtype, [COUNT, LENGTH], UNSWIZZLED)


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, P: gl.constexpr):
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(free.index(stage), P.groups)
    return filled, free


@gluon.jit
def new_pair_pipeline(stand_in, P: gl.constexpr):
    """The pair bias's pipeline, if there is one.

    Triton would give an unused pipeline's memory to a tile, and the GPU writes barriers back there when it switches
    tasks.
    """
    pipeline = stand_in
    if P.pair_steps:
        pipeline = new_pipeline(1, P)
    return pipeline


@gluon.jit
def first_place():
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_place(place, STAGES: gl.constexpr):
    stage, phase = place
    return gl.where(stage == STAGES - 1, 0, stage + 1), gl.where(stage == STAGES - 1, phase ^ 1, phase)


@gluon.jit
def reserve(pipeline, place, BYTES: gl.constexpr):
    """Waits until the stage is free. Gives the barrier that the copies into this stage are to signal."""
    mbarrier.wait(pipeline[1].index(place[0]), place[1] ^ 1)
    mbarrier.expect(pipeline[0].index(place[0]), BYTES)
    return pipeline[0].index(place[0])


@gluon.jit
def fetch(source, at, row, column, filled, target):
    """Starts the TMA copy of one tile into `target`. An axis along which the source repeats has the size 1."""
    place = ()
    for axis in gl.static_range(3):
        place += (gl.minimum(at[axis], source.shape[axis] - 1),)
    tile = reinterpret(target, source.dtype, source.block_shape, source.layout)
    tma_load(source, place + (row, column), filled, tile)


@gluon.jit
def await_filled(pipeline, place):
    mbarrier.wait(pipeline[0].index(place[0]), place[1])


@gluon.jit
def pinned(tile, pipeline, place):
    """Keeps the compilers from moving the work on this tile past the wait that follows. The stage is filled already."""
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tile], gl.float32, False, 1)
    await_filled(pipeline, place)
    return tile


@gluon.jit
def release(pipeline, stage):
    """Marks a stage as free. One thread arrives for the whole warpgroup."""
    barrier()
    mbarrier.arrive(pipeline[1].index(stage))


@gluon.jit
def release_loaded(pipeline, stage):
    """Marks a stage as free, after loads that are not used yet.

    A barrier does not wait for those, so the next copy could overtake them.
    """
    fence_async_shared()
    release(pipeline, stage)


@gluon.jit
def meet(P: gl.constexpr):
    """Synchronises all the warpgroups, and the warp that copies.

    One barrier would do, but racecheck then reports a race.
    """
    for _ in gl.static_range(2):
        gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,n,n", [_MEETING, 128 * P.groups + 32], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(G: gl.constexpr, P: gl.constexpr):
    """Waits at warpgroup `G`'s ping-pong barrier until it may use the tensor cores."""
    if P.pingpong:
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [_FIRST_PINGPONG + G], gl.int32, False, 1)


@gluon.jit
def pingpong_arrive(G: gl.constexpr, P: gl.constexpr):
    """Lets the next warpgroup use the tensor cores."""
    if P.pingpong:
        NEXT: gl.constexpr = _FIRST_PINGPONG + (G + 1) % P.groups
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [NEXT], gl.int32, False, 1)


@gluon.jit
def pingpong_start(G: gl.constexpr, P: gl.constexpr):
    """The last warpgroup lets the first one begin."""
    if P.groups == G + 1:
        pingpong_arrive(G, P)


@gluon.jit
def pingpong_finish(G: gl.constexpr, P: gl.constexpr):
    """The first warpgroup takes the last arrival, so that none is left pending."""
    if G == 0:
        pingpong_wait(G, P)
