"""Addresses, loads and products of tiles, for every attention kernel.

A tensor arrives as (pointer, *outer strides, row stride, column stride). An operand of a product is a tuple of
parts that sum to it: itself in half precision, and for fp32 two or three half-precision numbers.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention import plan

SPLIT_FP16_SCALE = tl.constexpr(plan.SPLIT_FP16_SCALE)


@triton.constexpr_function
def _padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def coordinates(outer, sizes, P: tl.constexpr):
    at = ()
    for axis in tl.static_range(tl.constexpr(P.rank - 1), 0, -1):
        at = ((outer % sizes[axis]).to(tl.int64),) + at
        outer = outer // sizes[axis]
    return (outer.to(tl.int64),) + at


@triton.jit
def matrix(tensor, at, UNIT: tl.constexpr):
    """The base, the row stride and the column stride of the matrix at the outer coordinates `at`.

    Triton only learns whether an argument divides by 16, so strides come in units that it can see.
    """
    base = tensor[0]
    for axis in tl.static_range(len(at)):
        base += at[axis] * tensor[1 + axis] * UNIT
    return base, tensor[len(at) + 1] * UNIT, tensor[len(at) + 2]


@triton.jit
def positions(block, SIZE: tl.constexpr, P: tl.constexpr):
    index = block * SIZE + tl.arange(0, SIZE)
    if P.wide:
        index = index.to(tl.int64)
    return index


@triton.jit
def _addresses(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, P: tl.constexpr):
    columns = positions(0, _padded(WIDTH), P)[None, :]
    inside = columns < WIDTH
    if CHECK:
        inside = inside & (rows[:, None] < count)
    return source[0] + rows[:, None] * source[1] + columns * source[2], inside


@triton.jit
def load_rows(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, P: tl.constexpr):
    """Loads these rows, padded with zeros to a power of two, and past `count` rows if `CHECK`."""
    pointers, inside = _addresses(source, rows, count, WIDTH, CHECK, P)
    if CHECK or pointers.shape[1] != WIDTH:
        tile = tl.load(pointers, inside, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def store_rows(target, rows, count, tile, WIDTH: tl.constexpr, P: tl.constexpr):
    pointers, inside = _addresses(target, rows, count, WIDTH, True, P)
    tl.store(pointers, tile.to(pointers.dtype.element_ty), inside)


@triton.jit
def zeros(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros((ROWS, _padded(WIDTH)), tl.float32)


@triton.jit
def _leading(x, BITS: tl.constexpr):
    """The leading `BITS` significant bits of an fp32 number. Cutting bits off, unlike rounding, cannot overflow."""
    return (x.to(tl.int32, bitcast=True) & -(1 << (24 - BITS))).to(tl.float32, bitcast=True)


@triton.jit
def split(x, P: tl.constexpr):
    if P.parts == 1:
        parts = (x.to(P.part_type),)
    else:
        high = _leading(x, 11 if P.split_fp16 else 8)
        parts, rest = (high.to(P.part_type),), x - high
        if P.parts == 3:
            middle = _leading(rest, 8)
            parts, rest = parts + (middle.to(P.part_type),), rest - middle
        parts += (rest.to(P.part_type),)
    return parts


@triton.jit
def split_scaled(x, P: tl.constexpr):
    """The split-fp16 parts of q, k or v. Rounding to nearest leaves the second part a bit more."""
    x *= SPLIT_FP16_SCALE
    parts = (x.to(tl.float16),)
    if P.parts == 2:
        parts += ((x - parts[0].to(tl.float32)).to(tl.float16),)
    return parts


@triton.jit
def load_parts(source, rows, count, WIDTH: tl.constexpr, CHECK: tl.constexpr, P: tl.constexpr):
    """Loads these rows as the parts that `product` takes.

    With split-fp16 the parts are made already, and lie side by side in each row.
    """
    if P.split_fp16:
        PADDED: tl.constexpr = _padded(WIDTH)
        parts = ()
        for n in tl.static_range(tl.constexpr(P.parts)):
            parts += (load_rows((source[0] + n * PADDED, source[1], source[2]), rows, count, PADDED, CHECK, P),)
    else:
        parts = split(load_rows(source, rows, count, WIDTH, CHECK, P), P)
    return parts


@triton.jit
def transposed(parts):
    result = ()
    for n in tl.static_range(len(parts)):
        result += (tl.trans(parts[n]),)
    return result


@triton.jit
def product(a, b, P: tl.constexpr, MIRRORED: tl.constexpr = False):
    """The matrix product of two operands that come in parts.

    The smallest terms come first, since tensor cores cut their sums off instead of rounding them.

    With `MIRRORED`, K Qᵀ adds the terms of Q Kᵀ in the same order, and so has the same bits.
    """
    total = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    for order in tl.static_range(len(a) - 1, 0, -1):
        for n in tl.static_range(order + 1):
            total = tl.dot(a[n if MIRRORED else order - n], b[order - n if MIRRORED else n], total)
    if len(a) > 1 and not P.split_fp16:
        total = tl.where(total == total, total, 0.0)  # the lesser parts of an infinity are NaN
    return tl.dot(a[0], b[0], total)


@triton.jit
def add_product(total, a, b, P: tl.constexpr):
    """total + a · b. A long fp32 sum is kept out of the tensor cores, where it would drift towards zero."""
    if len(a) == 1:
        total = tl.dot(a[0], b[0], total)
    else:
        total += product(a, b, P)
    return total
