"""The pipelines that pass tiles from the producer to the consumers, and the consumers' ping-pong barriers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from fusepass.kernels.runtime.triton_compat import barrier

# Among the hardware's named barriers. Triton takes the first two, and one for each further partition.
_FIRST_PINGPONG, _MEETING = gl.constexpr(8), gl.constexpr(15)


class Pipeline(NamedTuple):
    """Two barriers for each stage."""

    filled: Any
    free: Any


class Pipelines(NamedTuple):
    """An attention kernel's pipelines."""

    own: Pipeline  # of the rows that the consumers own
    loop: Pipeline  # of the blocks over which they loop


class State(NamedTuple):
    """A warp's place in a pipeline."""

    stage: Any
    phase: Any


@gluon.jit
def new_pipeline(STAGES: gl.constexpr, C: gl.constexpr):
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1)
        mbarrier.init(free.index(stage), C.consumers)
    return Pipeline(filled, free)


@gluon.jit
def new_pipelines(C: gl.constexpr):
    return Pipelines(new_pipeline(C.own_stages, C), new_pipeline(C.stages, C))


@gluon.jit
def start():
    return State(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advance(state, STAGES: gl.constexpr):
    stage, phase = state
    return State(gl.where(stage == STAGES - 1, 0, stage + 1), gl.where(stage == STAGES - 1, phase ^ 1, phase))


@gluon.jit
def wait_until_free(pipe, state):
    mbarrier.wait(pipe.free.index(state.stage), state.phase ^ 1)


@gluon.jit
def fill(pipe, stage):
    """Marks a stage as filled, where a warpgroup's own stores fill it."""
    barrier()
    mbarrier.arrive(pipe.filled.index(stage))


@gluon.jit
def acquire(pipe, state, BYTES: gl.constexpr):
    """The producer waits until the stage is free. Gives the barrier that the copies into it are to signal."""
    wait_until_free(pipe, state)
    mbarrier.expect(pipe.filled.index(state.stage), BYTES)
    return pipe.filled.index(state.stage)


@gluon.jit
def wait(pipe, state):
    """A consumer waits until the stage is filled."""
    mbarrier.wait(pipe.filled.index(state.stage), state.phase)


@gluon.jit
def pinned(tile, pipe, state):
    """Keeps the compilers from moving the work on this tile past the wait that follows. The stage is filled already."""
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tile], gl.float32, False, 1)
    wait(pipe, state)
    return tile


@gluon.jit
def release(pipe, stage):
    """Marks a stage as free. One thread arrives for the whole warpgroup."""
    barrier()
    mbarrier.arrive(pipe.free.index(stage))


@gluon.jit
def release_loaded(pipe, stage):
    """Marks a stage as free, after loads that are not used yet.

    A barrier does not wait for those, so the next copy could overtake them.
    """
    fence_async_shared()
    release(pipe, stage)


@gluon.jit
def meet(C: gl.constexpr):
    """Synchronises the consumers and the producer.

    One barrier would do, but racecheck then reports a race.
    """
    for _ in gl.static_range(2):
        gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,n,n", [_MEETING, 128 * C.consumers + 32], gl.int32, False, 1)


@gluon.jit
def pingpong_wait(G: gl.constexpr, C: gl.constexpr):
    """Waits at warpgroup `G`'s ping-pong barrier until it may use the tensor cores."""
    if C.pingpong:
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [_FIRST_PINGPONG + G], gl.int32, False, 1)


@gluon.jit
def pingpong_arrive(G: gl.constexpr, C: gl.constexpr):
    """Lets the next warpgroup use the tensor cores."""
    if C.pingpong:
        NEXT: gl.constexpr = _FIRST_PINGPONG + (G + 1) % C.consumers
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [NEXT], gl.int32, False, 1)


@gluon.jit
def pingpong_start(G: gl.constexpr, C: gl.constexpr):
    """The last warpgroup lets the first one begin."""
    if C.consumers == G + 1:
        pingpong_arrive(G, C)


@gluon.jit
def pingpong_finish(G: gl.constexpr, C: gl.constexpr):
    """The first warpgroup takes the last arrival, so that none is left pending."""
    if G == 0:
        pingpong_wait(G, C)
