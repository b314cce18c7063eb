"""How tiles pass from the warp that copies them to the warpgroups that read them.

A ring has two barriers for each slot: one says that it is filled, and one that it is free. A place in a ring is a slot
and the phase of its barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from fusepass.kernels.runtime.triton_compat import barrier, reinterpret, tma_load

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Among the hardware's named barriers. Triton takes the first two, and one for each further partition.
_FIRST_TURN, _MEETING = gl.constexpr(8), gl.constexpr(15)


@gluon.constexpr_function
def swizzled(dtype, columns):
    return gl.NVMMASharedLayout(min(128, columns * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth)


@gluon.jit
def new_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], swizzled(dtype, COLUMNS))


@gluon.jit
def new_vectors(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    """A copy's target must start at a multiple of 128 bytes, which Triton sees to only in the tensor cores' layouts."""
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(0, dtype.primitive_bitwidth)
    rows = gl.allocate_shared_memory(dtype, [COUNT, 1, LENGTH], LAYOUT)
    return reinterpret(rows, dtype, [COUNT, LENGTH], UNSWIZZLED)


@gluon.jit
def new_ring(SLOTS: gl.constexpr, P: gl.constexpr):
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), 1)
        mbarrier.init(free.index(slot), P.groups)
    return filled, free


@gluon.jit
def new_pair_ring(stand_in, P: gl.constexpr):
    """The pair bias's ring, if there is one.

    Triton would give an unused ring's memory to a tile, and the GPU writes barriers back there when it switches tasks.
    """
    ring = stand_in
    if P.pair_steps:
        ring = new_ring(1, P)
    return ring


@gluon.jit
def first_place():
    return gl.to_tensor(0), gl.to_tensor(0)


@gluon.jit
def next_place(place, SLOTS: gl.constexpr):
    slot, phase = place
    return gl.where(slot == SLOTS - 1, 0, slot + 1), gl.where(slot == SLOTS - 1, phase ^ 1, phase)


@gluon.jit
def reserve(ring, place, BYTES: gl.constexpr):
    """Gives the barrier that the copies into this slot are to signal."""
    mbarrier.wait(ring[1].index(place[0]), place[1] ^ 1)
    mbarrier.expect(ring[0].index(place[0]), BYTES)
    return ring[0].index(place[0])


@gluon.jit
def fetch(source, at, row, column, filled, target):
    """An axis along which the source repeats has the size 1."""
    place = ()
    for axis in gl.static_range(3):
        place += (gl.minimum(at[axis], source.shape[axis] - 1),)
    tile = reinterpret(target, source.dtype, source.block_shape, source.layout)
    tma_load(source, place + (row, column), filled, tile)


@gluon.jit
def await_filled(ring, place):
    mbarrier.wait(ring[0].index(place[0]), place[1])


@gluon.jit
def pinned(tile, ring, place):
    """Keeps the compilers from moving the work on this tile past the wait that follows. The slot is filled already."""
    tile = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tile], gl.float32, False, 1)
    await_filled(ring, place)
    return tile


@gluon.jit
def release(ring, slot):
    """One thread arrives for the whole warpgroup."""
    barrier()
    mbarrier.arrive(ring[1].index(slot))


@gluon.jit
def release_loaded(ring, slot):
    """After loads that are not used yet. A barrier does not wait for those, so the next copy could overtake them."""
    fence_async_shared()
    release(ring, slot)


@gluon.jit
def meet(P: gl.constexpr):
    """All the warpgroups, and the warp that copies. One barrier would do, but racecheck then reports a race."""
    for _ in gl.static_range(2):
        gl.inline_asm_elementwise("bar.sync $1, $2;", "=r,n,n", [_MEETING, 128 * P.groups + 32], gl.int32, False, 1)


@gluon.jit
def take_turn(G: gl.constexpr, P: gl.constexpr):
    if P.turns:
        gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,n", [_FIRST_TURN + G], gl.int32, False, 1)


@gluon.jit
def pass_turn(G: gl.constexpr, P: gl.constexpr):
    if P.turns:
        NEXT: gl.constexpr = _FIRST_TURN + (G + 1) % P.groups
        gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,n", [NEXT], gl.int32, False, 1)


@gluon.jit
def open_turns(G: gl.constexpr, P: gl.constexpr):
    if P.groups == G + 1:
        pass_turn(G, P)


@gluon.jit
def close_turns(G: gl.constexpr, P: gl.constexpr):
    if G == 0:
        take_turn(G, P)
