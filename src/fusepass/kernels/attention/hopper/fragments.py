"""A warpgroup's 64 rows in its registers: their layouts, products and stores.

In the layout of a product's sums, a thread has two rows, and two neighbours in every eight columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from fusepass.kernels.attention.tiles import split


@gluon.constexpr_function
def sums_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def rows_layout(columns):
    return gl.SliceLayout(1, sums_layout(columns))


@gluon.constexpr_function
def columns_layout(columns):
    return gl.SliceLayout(0, sums_layout(columns))


@gluon.constexpr_function
def left_layout(columns):
    """Of the left operand of a product that has so many."""
    return gl.DotOperandLayout(0, sums_layout(columns), 2)


@gluon.jit
def no_sums(COLUMNS: gl.constexpr):
    return gl.full((64, COLUMNS), 0.0, gl.float32, sums_layout(COLUMNS))


@gluon.jit
def beside(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def in_eights(tile):
    """A sum over the middle axis stays within each thread."""
    return gl.reshape(tile, (64, tile.shape[1] // 8, 8))


@gluon.jit
def eight_sums(tile):
    return gl.convert_layout(gl.sum(in_eights(tile), 1), sums_layout(8), assert_trivial=True)


@gluon.jit
def columns_up_to(last, COLUMNS: gl.constexpr):
    """One for each row. Only the bits 1 and 2 of a column differ between threads, so the rest is a constant."""
    j = gl.arange(0, COLUMNS, columns_layout(COLUMNS))
    return (j & -7)[None, :] <= last[:, None] - (j & 6)[None, :]


@gluon.jit
def as_left(tile, P: gl.constexpr):
    """Its parts, ready for a product with `P.dim` columns."""
    parts, left = split(tile, P), ()
    for n in gl.static_range(len(parts)):
        left += (gl.convert_layout(parts[n], left_layout(P.dim), assert_trivial=True),)
    return left


@gluon.jit
def start_product(left, tiles, slot, total, TRANSPOSED: gl.constexpr, ADDS: gl.constexpr):
    """The terms of the portable `product`, in its order. The right operand's parts lie one after another in `tiles`."""
    right = ()
    for n in gl.static_range(len(left)):
        tile = tiles.index(slot * len(left) + n)
        right += (tile.permute((1, 0)) if TRANSPOSED else tile,)
    if len(left) == 2:
        total = warpgroup_mma(left[1], right[0], total, use_acc=ADDS, is_async=True)
        total = warpgroup_mma(left[0], right[1], total, is_async=True)
    return warpgroup_mma(left[0], right[0], total, use_acc=ADDS or len(left) == 2, is_async=True)


@gluon.jit
def start_rebuilding(own, others, slot, P: gl.constexpr):
    """The scores and dO Vᵀ, or their transposes: the first two of `own`, times a tile of each of the `others`."""
    s = start_product(own[:1], others[0], slot, no_sums(P.step), True, False)
    return s, start_product(own[1:2], others[1], slot, no_sums(P.step), True, False)


@gluon.jit
def matrix_at(tensor, at, UNIT: gl.constexpr):
    """The base and the row stride, from (pointer, three outer strides, row stride)."""
    offset = at[0].to(gl.int64) * tensor[1] + at[1].to(gl.int64) * tensor[2] + at[2].to(gl.int64) * tensor[3]
    return tensor[0] + offset * UNIT, tensor[4].to(gl.int64) * UNIT


@gluon.jit
def store_tile(tensor, at, rows, inside, tile):
    base, stride = matrix_at(tensor, at, 8)
    tile = tile.to(base.dtype.element_ty)
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    gl.store(base + beside(rows, tile) * stride + columns[None, :], tile, beside(inside, tile))
