"""Addresses, loads and products of tiles, for every attention kernel.

An operand of a product is a tuple of components that sum to it: itself in half precision, and for fp32 two or three
half-precision numbers. Each bf16 one is held at `LIFT` times the scale of the one before, lest it underflow.
`at` is a matrix's coordinates on the outer axes.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.attention import config
from fusepass.kernels.parts import LIFT

SPLIT_FP16_SCALE = tl.constexpr(128.0)  # fp16 halves hold this multiple of a value, so that small ones keep their bits
_padded = triton.constexpr_function(config.padded)


class Matrix(NamedTuple):
    """One matrix of a tensor."""

    base: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def coordinates(outer, sizes, C: tl.constexpr):
    """The coordinates of the matrix that has the number `outer`."""
    return coordinates_in(outer, sizes, C.rank)


@triton.jit
def coordinates_in(outer, sizes, RANK: tl.constexpr):
    """As `coordinates`, for a kernel without a config."""
    at = ()
    for axis in tl.static_range(tl.constexpr(RANK - 1), 0, -1):
        at = ((outer % sizes[axis]).to(tl.int64),) + at
        outer = outer // sizes[axis]
    return (outer.to(tl.int64),) + at


@triton.jit
def matrix(tensor, at, UNIT: tl.constexpr):
    """The `Matrix` at these coordinates, of a tensor that arrives as (pointer, *outer strides, row and column stride).

    Triton only learns whether an argument divides by 16, so strides come in units that it can see.
    """
    base = tensor[0]
    for axis in tl.static_range(len(at)):
        base += at[axis] * tensor[1 + axis] * UNIT
    return Matrix(base, tensor[len(at) + 1] * UNIT, tensor[len(at) + 2])


@triton.jit
def positions(block, SIZE: tl.constexpr, C: tl.constexpr):
    """The indices in one block."""
    index = block * SIZE + tl.arange(0, SIZE)
    if C.wide:
        index = index.to(tl.int64)
    return index


@triton.jit
def _addresses(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, C: tl.constexpr):
    """The pointers to these rows, padded to a power of two, and the mask of those that exist."""
    columns = positions(0, _padded(WIDTH), C)[None, :]
    inside = columns < WIDTH
    if CHECK:
        inside = inside & (rows[:, None] < count)
    return source.base + rows[:, None] * source.row_stride + columns * source.column_stride, inside


@triton.jit
def load_rows(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, C: tl.constexpr):
    """Loads these rows, padded with zeros to a power of two, and past `count` rows if `CHECK`."""
    pointers, inside = _addresses(source, rows, count, WIDTH, CHECK, C)
    if CHECK or pointers.shape[1] != WIDTH:
        tile = tl.load(pointers, inside, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(target, rows, count, tile, WIDTH: tl.constexpr, C: tl.constexpr):
    pointers, inside = _addresses(target, rows, count, WIDTH, True, C)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), inside)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros((ROWS, _padded(WIDTH)), tl.float32)


@triton.jit
def _leading(x, BITS: tl.constexpr):
    """The leading `BITS` significant bits of an fp32 number. Cutting bits off, unlike rounding, cannot overflow."""
    return (x.to(tl.int32, bitcast=True) & -(1 << (24 - BITS))).to(tl.float32, bitcast=True)


@triton.jit
def split(x, C: tl.constexpr):
    """The components of a tile, the largest first."""
    if C.components == 1:
        components = (x.to(C.mma_type),)
    else:
        high = _leading(x, 11 if C.split_fp16 else 8)
        components, rest = (high.to(C.mma_type),), (x - high) * (1.0 if C.split_fp16 else LIFT)
        if C.components == 3:
            middle = _leading(rest, 8)
            components, rest = components + (middle.to(C.mma_type),), (rest - middle) * LIFT
        components += (rest.to(C.mma_type),)
    return components


@triton.jit
def halves(x, C: tl.constexpr):
    """The split-fp16 halves of a tile. Rounding to nearest leaves the low half a bit more than `split` does."""
    components = (x.to(tl.float16),)
    if C.components == 2:
        components += ((x - components[0].to(tl.float32)).to(tl.float16),)
    return components


@triton.jit
def split_scaled(x, C: tl.constexpr):
    """The split-fp16 halves of q, k or v."""
    return halves(x * SPLIT_FP16_SCALE, C)


@triton.jit
def load_split(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, C: tl.constexpr):
    """Loads these rows of q, k or v as the components that `product` takes."""
    tile = load_rows(source, rows, count, WIDTH, CHECK, C)
    return split_scaled(tile, C) if C.split_fp16 else split(tile, C)


@triton.jit
def beyond(x, part):
    """x − part, where that is 0 for an infinity too."""
    return tl.where(x == part, 0.0, x - part)


@triton.jit
def row_units(x):
    """For each row, the power of two in which its largest element is from 2¹⁴ to 2¹⁵, and so fills fp16's range."""
    exponents = tl.max(tl.abs(x), 1).to(tl.int32, bitcast=True) >> 23 & 255
    return (tl.maximum(exponents - 14, 1) << 23).to(tl.float32, bitcast=True)


@triton.jit
def in_units(x, units):
    """Divides each row by its power of two."""
    return x * ((254 << 23) - units.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)[:, None]


@triton.jit
def transposed(components):
    result = ()
    for n in tl.static_range(len(components)):
        result += (tl.trans(components[n]),)
    return result


@triton.jit
def product(a, b, C: tl.constexpr, MIRRORED: tl.constexpr = False):
    """The matrix product of two operands that are split.

    The smallest terms come first, since tensor cores cut their sums off instead of rounding them.

    With `MIRRORED`, K Qᵀ adds the terms of Q Kᵀ in the same order, and so has the same bits.
    """
    total = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    for order in tl.static_range(len(a) - 1, 0, -1):
        for n in tl.static_range(order + 1):
            total = tl.dot(a[n if MIRRORED else order - n], b[order - n if MIRRORED else n], total)
        if not C.split_fp16:
            total *= 1 / LIFT
    if len(a) > 1 and not C.split_fp16:
        total = tl.where(total == total, total, 0.0)  # the lesser components of an infinity are NaN
    return tl.dot(a[0], b[0], total)


@triton.jit
def add_product(total, tile, b, C: tl.constexpr):
    """total + tile · b, where b is split. A long fp32 sum is kept out of the tensor cores, where it would drift to 0.

    Nothing bounds a gradient, so split-fp16 takes each of the tile's rows in a unit of its own.
    """
    if C.components == 1:
        total = tl.dot(split(tile, C)[0], b[0], total)
    elif C.split_fp16:
        units = row_units(tile)
        factors = tl.broadcast_to((units * (1 / SPLIT_FP16_SCALE))[:, None], total.shape)
        total = tl.fma(product(halves(in_units(tile, units), C), b, C), factors, total)
    else:
        total += product(split(tile, C), b, C)
    return total


@triton.jit
def fusepass_attention_transpose_bias(source, target, sizes, rows, columns, TILE: tl.constexpr):
    """Copies one tile of a bias into the other memory order. torch's own copy reads one element of each sector."""
    down, across = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    program = tl.program_id(0)
    i = (program % down * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    j = (program // down % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    outer, origin, destination = program // (down * across), source[0], target[0]
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        at, outer = (outer % sizes[axis]).to(tl.int64), outer // sizes[axis]
        origin, destination = origin + at * source[1 + axis], destination + at * target[1 + axis]
    ROW: tl.constexpr = len(sizes) + 1
    inside = (i < rows) & (j < columns)
    tile = tl.load(origin + i * source[ROW] + j * source[ROW + 1], inside)
    tl.store(destination + i * target[ROW] + j * target[ROW + 1], tile, inside)
