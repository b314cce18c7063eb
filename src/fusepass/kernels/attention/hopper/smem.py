"""Shared memory: its tiles, and the TMA copies into and out of them.

Training stores its results by TMA too, so that a consumer starts its next tile while the last one is written.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from fusepass.kernels.hopper.layouts import new_tiles, swizzled
from fusepass.kernels.runtime.triton_compat import barrier, reinterpret, tma_load, tma_store

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Output(NamedTuple):
    """A tensor that TMA writes, which drops whatever lies outside it."""

    descriptor: Any
    staged: Any  # a tile for each consumer's matrix


@gluon.jit
def new_vectors(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    """Allocates `COUNT` vectors in shared memory.

    A copy's target must start at a multiple of 128 bytes, which Triton sees to only in the tensor cores' layouts.
    """
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(0, dtype.primitive_bitwidth)
    rows = gl.allocate_shared_memory(dtype, [COUNT, 1, LENGTH], LAYOUT)
    return reinterpret(rows, dtype, [COUNT, LENGTH], UNSWIZZLED)


@gluon.constexpr_function
def _grouped(shape, count):
    return [shape[0] // count, count * shape[1], *shape[2:]]


@gluon.jit
def together(tiles, COUNT: gl.constexpr):
    """The same memory with each `COUNT` neighbours as one, which a single copy fills."""
    return reinterpret(tiles, tiles.dtype, _grouped(tiles.shape, COUNT), tiles.layout)


@gluon.jit
def new_ones(dtype: gl.constexpr, LENGTH: gl.constexpr):
    """The right operand of `mma.start_row_sums`."""
    ones = gl.full((8, LENGTH), 1.0, dtype, gl.BlockedLayout([1, 2], [1, 32], [4, 1], [1, 0]))
    return gl.allocate_shared_memory(dtype, [8, LENGTH], swizzled(dtype, LENGTH), ones)


@gluon.jit
def new_output(descriptor, C: gl.constexpr):
    return Output(descriptor, new_tiles(descriptor.dtype, C.consumers * C.each, 64, C.dim))


@gluon.jit
def load(source, at, row, column, filled, target):
    """Starts the TMA copy of one tile into `target`. An axis along which the source repeats has the size 1."""
    outer = ()
    for axis in gl.static_range(3):
        outer += (gl.minimum(at[axis], source.shape[axis] - 1),)
    tile = reinterpret(target, source.dtype, source.block_shape, source.layout)
    tma_load(source, outer + (row, column), filled, tile)


@gluon.jit
def store(target, at, row, tile):
    """Starts the TMA copy of one tile out of shared memory."""
    tma_store(target, at + (row, 0), reinterpret(tile, target.dtype, target.block_shape, target.layout))


@gluon.jit
def complete_stores():
    """Waits until this consumer's stores have been written, so that a later one to the same place cannot lose."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)


@gluon.jit
def wait_for_stores():
    """Waits until this consumer's stores have read their shared memory, as they must have before it ends."""
    tma.store_wait(0)


@gluon.jit
def start_stores(outputs, tiles, matrices, first, slot):
    """Stores each of the `tiles` in one of the `matrices` of its output, from the row `first` on, through this slot."""
    wait_for_stores()
    barrier()  # one thread issues the stores, and so only it has waited
    for n in gl.static_range(len(tiles)):
        outputs[n].staged.index(slot).store(tiles[n].to(outputs[n].descriptor.dtype))
    fence_async_shared()
    barrier()
    for n in gl.static_range(len(tiles)):
        store(outputs[n].descriptor, matrices[n], first, outputs[n].staged.index(slot))
