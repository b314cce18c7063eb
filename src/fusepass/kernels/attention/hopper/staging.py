"""Stores through shared memory and TMA, so that a warpgroup starts its next tile while the last one is written.

An output is a descriptor, and a tile of shared memory for each warpgroup. TMA drops what lies outside the tensor.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fusepass.kernels.attention.hopper.pipelines import new_tiles
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret, tma_store


@gluon.jit
def new_output(descriptor, P: gl.constexpr):
    return descriptor, new_tiles(descriptor.dtype, P.groups, 64, P.dim)


@gluon.jit
def await_stores():
    """Waits until this warpgroup's stores have read their shared memory, as they must have before it ends."""
    tma.store_wait(0)


@gluon.jit
def _start_store(output, at, first, G: gl.constexpr):
    descriptor, staged = output
    block = reinterpret(staged.index(G), descriptor.dtype, descriptor.block_shape, descriptor.layout)
    tma_store(descriptor, at + (first, 0), block)


@gluon.jit
def start_stores(outputs, tiles, matrices, first, G: gl.constexpr):
    """Stores each of the `tiles` in one of the `matrices` of its output, from the row `first` on."""
    await_stores()
    barrier()  # one thread issues the stores, and so only it has waited
    for n in gl.static_range(len(tiles)):
        outputs[n][1].index(G).store(tiles[n].to(outputs[n][0].dtype))
    fence_async_shared()
    barrier()
    for n in gl.static_range(len(tiles)):
        _start_store(outputs[n], matrices[n], first, G)
