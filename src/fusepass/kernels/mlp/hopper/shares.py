"""A program's partial sums for the parameters' gradients: how a bias's are formed, and how all are stored."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fusepass.kernels.hopper.layouts import swizzled
from fusepass.kernels.mlp.hopper.tiles import TOKENS
from fusepass.kernels.runtime.triton_compat import barrier


@gluon.jit
def new_ones(dtype: gl.constexpr, WARPS: gl.constexpr):
    """A right operand of [TOKENS, 8], with which the tensor cores sum over a tile's tokens."""
    ones = gl.full((8, TOKENS), 1.0, dtype, gl.BlockedLayout([1, 2], [1, 32], [WARPS, 1], [1, 0]))
    tile = gl.allocate_shared_memory(dtype, [8, TOKENS], swizzled(dtype, TOKENS), ones)
    fence_async_shared()
    barrier()
    return tile.permute((1, 0))


@gluon.jit
def store_matrix(pointer, values, ROW_STRIDE: gl.constexpr, COLUMN_STRIDE: gl.constexpr):
    rows = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))
    columns = gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    gl.store(pointer + rows[:, None] * ROW_STRIDE + columns[None, :] * COLUMN_STRIDE, values)


@gluon.jit
def store_vector(pointer, values):
    gl.store(pointer + gl.arange(0, values.shape[0], values.type.layout), values)


@gluon.jit
def store_token_sums(pointer, products):
    """Stores the vector that each of the eight columns of a product with `new_ones` is."""
    store_vector(pointer, gl.sum(products * 0.125, 1))
