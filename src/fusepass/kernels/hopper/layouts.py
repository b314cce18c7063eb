"""Tiles as the tensor cores want them: a warpgroup's 64 rows in its registers, and swizzled tiles in shared memory.

In the layout of a product's sums, a thread has two rows, and two neighbours in every eight columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def sums_layout(columns):
    """The register layout of a product that has so many columns."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def rows_layout(columns):
    return gl.SliceLayout(1, sums_layout(columns))


@gluon.constexpr_function
def columns_layout(columns):
    return gl.SliceLayout(0, sums_layout(columns))


@gluon.constexpr_function
def left_layout(columns):
    """The register layout of the left operand of a product that has so many columns."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.constexpr_function
def lines(run, warps=4):
    """A layout for copies, in which eight threads take 128 adjacent bytes. `run` elements are 16 bytes."""
    return gl.BlockedLayout([1, run], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.full((64, COLUMNS), 0.0, gl.float32, sums_layout(COLUMNS))


@gluon.constexpr_function
def swizzled(dtype, columns):
    return gl.NVMMASharedLayout(min(128, columns * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth)


@gluon.jit
def new_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], swizzled(dtype, COLUMNS))
