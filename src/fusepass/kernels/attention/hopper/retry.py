"""What a forward does when the softmax without a maximum fails.

A consumer takes exp(s) as it is, until the sums of a tile leave the safe range. From then on it subtracts the running
maximum, and notes that one tile. When a program has been through its tiles, all its warps do the noted ones again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.hopper import smem
from fusepass.kernels.hopper import pipeline
from fusepass.kernels.runtime.triton_compat import reinterpret

NO_TILE = gl.constexpr(2**31 - 1)


@gluon.jit
def new_failures():
    """Shared memory in which each consumer notes a tile that is to be done again."""
    nothing = gl.full((4,), NO_TILE, gl.int32, gl.BlockedLayout([1], [32], [4], [0]))
    failures = gl.allocate_shared_memory(gl.int32, [4], smem.UNSWIZZLED, nothing)
    return reinterpret(failures, gl.int32, [4, 1], smem.UNSWIZZLED)


@gluon.jit
def warp_uniform(number):
    """Shows ptxas that all lanes hold the same integer, which it cannot tell of a reduction's result in Triton 3.8.

    Otherwise a branch on it takes the loops' addresses out of the uniform registers.
    """
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def all_of(fine):
    """Whether all of a consumer's 512 checks have passed."""
    return warp_uniform(gl.min(gl.reshape(fine.to(gl.int32), (512,)), 0)) != 0


@gluon.jit
def _failed_after(tile, failures, WARPS: gl.constexpr):
    listed = reinterpret(failures, gl.int32, [4], failures.layout).load(gl.BlockedLayout([4], [32], [WARPS], [0]))
    return gl.min(gl.where(listed > tile, listed, NO_TILE), 0)


@gluon.jit
def next_for_producer(again, failures, C: gl.constexpr):
    """The next tile to be done again, after the tile `again`, which is −1 at first."""
    if again < 0:
        pipeline.meet(C)
    return _failed_after(again, failures, 1)


@gluon.jit
def next_for_consumer(again, failed, failures, G: gl.constexpr, C: gl.constexpr):
    """The same for a consumer, which first notes the tile in which it has `failed`."""
    if again < 0:
        failures.index(G).store(gl.full((1,), failed, gl.int32, gl.BlockedLayout([1], [32], [4], [0])))
        pipeline.meet(C)
    return _failed_after(again, failures, 4)
