"""One tile of scores: the steps between Q Kᵀ and the softmax, their derivatives, and dropout.

The query index `i` and the key index `j` are a column and a row, or the other way round for a transposed tile.
A `scene` is (sides, numbers, limits, queries, keys), and a side is any tensor other than q, k and v.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention.spec import MASKED_OUT

SCALE, EXPONENT, COARSE, STRANDED, KEPT_SCALE, GRADIENT_SCALE = map(tl.constexpr, range(6))  # among the numbers
FIRST_STEP = tl.constexpr(6)
LOWER, UPPER, DROP_BELOW = map(tl.constexpr, range(3))  # among the limits
FIRST_BAND = tl.constexpr(3)
_MASKED_OUT = tl.constexpr(MASKED_OUT)


@triton.jit
def stranded_level(numbers, P: tl.constexpr):
    """The score that marks a row as stranded. A row whose highest score is no higher needs the removed blocks too."""
    level = numbers[STRANDED]
    if P.may_lift:
        level = tl.where(tl.load(numbers[len(numbers) - 1]), level, float("inf"))
    return level


@triton.jit
def side(tensors, layouts, at, N: tl.constexpr):
    """Side `N`'s base, its query and key strides, and how many of each may be read."""
    first: tl.constexpr = N * (len(at) + 4)
    base = tensors[N]
    for axis in tl.static_range(len(at)):
        base += at[axis] * layouts[first + axis]
    rest: tl.constexpr = first + len(at)
    return base, layouts[rest], layouts[rest + 1], layouts[rest + 2], layouts[rest + 3]


@triton.jit
def sides_at(tensors, layouts, at, P: tl.constexpr):
    sides = ()
    for n in tl.static_range(tl.constexpr(P.sides)):
        sides += (side(tensors, layouts, at, n),)
    return sides


@triton.jit
def load_side(scene, i, j, SIDE: tl.constexpr, CHECK_I: tl.constexpr, CHECK_J: tl.constexpr):
    """Loads a side's tile. It is no larger than it must be: a column, a row or one number if that is all there is.

    Offsets into a vector have 64 bits, which lets the compiler fold them into the loads.
    """
    base, query_stride, key_stride, rows, columns = scene[0][SIDE.index]
    pointers = base + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if SIDE.along_queries:
        pointers = pointers + (i if SIDE.along_keys else i.to(tl.int64)) * query_stride
        if CHECK_I:
            inside = inside & (i < rows)
    if SIDE.along_keys:
        pointers = pointers + (j if SIDE.along_queries else j.to(tl.int64)) * key_stride
        if CHECK_J:
            inside = inside & (j < columns)
    if (SIDE.along_queries and CHECK_I) or (SIDE.along_keys and CHECK_J):
        tile = tl.load(pointers, inside, 0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def widened(x):
    """Converts to fp32.

    For bf16 this takes one instruction a number, where the compiler's conversion takes one and a half.
    """
    if x.dtype == tl.bfloat16:
        ASM: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(ASM, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(tl.float32)


@triton.jit
def _operand(scene, i, j, STEP: tl.constexpr, CHECK_I: tl.constexpr, CHECK_J: tl.constexpr):
    """What a mask keeps, or what another step adds or multiplies by."""
    tile = scene[1][FIRST_STEP + STEP.index]
    if STEP.is_mask:
        keep = tl.full((1, 1), True, tl.int1)
        if STEP.has_side:
            keep = load_side(scene, i, j, tl.constexpr(STEP.side), CHECK_I, CHECK_J) != STEP.inverted
        if STEP.has_lower:
            keep = keep & (j >= i + scene[2][FIRST_BAND + 2 * STEP.index])
        if STEP.has_upper:
            keep = keep & (j <= i + scene[2][FIRST_BAND + 2 * STEP.index + 1])
        tile = keep
    elif STEP.has_side:
        loaded = load_side(scene, i, j, tl.constexpr(STEP.side), CHECK_I, CHECK_J)
        tile = loaded if STEP.narrow else widened(loaded) * tile if STEP.scaled else widened(loaded)
    return tile


@triton.jit
def operands(scene, i, j, STEPS: tl.constexpr, CHECK_I: tl.constexpr, CHECK_J: tl.constexpr):
    tiles = ()
    for n in tl.static_range(tl.constexpr(STEPS.count)):
        tiles += (_operand(scene, i, j, STEPS.at(n), CHECK_I, CHECK_J),)
    return tiles


@triton.jit
def _tanh(x, P: tl.constexpr):
    if P.parts == 1:
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:  # Taylor's series near zero, where the closed form cancels
        square = x * x
        series = tl.fma(square, 21844 / 6081075, -1382 / 155925)
        series = tl.fma(square, tl.fma(square, series, 62 / 2835), -17 / 315)
        series = tl.fma(square, tl.fma(square, series, 2 / 15), -1 / 3)
        closed = 1.0 - 2.0 / (tl.exp2(tl.abs(x) * 2.8853900817779268) + 1.0)
        y = tl.where(square < 0.25, tl.fma(x * square, series, x), tl.where(x < 0, -closed, closed))
    return y


@triton.jit
def _apply(s, tile, held, scene, STEP: tl.constexpr, SCALE_FIRST: tl.constexpr, P: tl.constexpr):
    """The new scores, the terms held, and what the step's derivative needs."""
    number = scene[1][FIRST_STEP + STEP.index]
    if SCALE_FIRST and STEP.kind != "add" and STEP.kind != "hold":
        s *= scene[1][SCALE]
    saved = s
    if STEP.joins:
        tile = widened(held + tile)
    if STEP.kind == "hold":
        held = tile
    elif STEP.kind == "add":
        s = tl.fma(s, scene[1][SCALE], tl.broadcast_to(tile, s.shape)) if SCALE_FIRST else s + tile
    elif STEP.kind == "times":
        s *= tile
    elif STEP.kind == "cap":
        saved = _tanh(s, P)
        s = saved * number
    elif STEP.kind == "fill":
        s = tl.where(tile, s, number)
    else:
        s += tl.where(tile, 0.0, number)
    return s, held, saved


@triton.jit
def adjusted(s, tiles, scene, STEPS: tl.constexpr, P: tl.constexpr):
    """The scores, from Q Kᵀ and the steps' operands. With a late scale, the exponent holds it instead."""
    held, saved = 0.0, ()
    if STEPS.count == 0 and not P.late_scale:
        s *= scene[1][SCALE]
    for n in tl.static_range(tl.constexpr(STEPS.count)):
        s, held, kept = _apply(s, tiles[n], held, scene, STEPS.at(n), n == STEPS.first and not P.late_scale, P)
        saved += (kept,)
    if P.absorbs and STEPS.adds:
        s = tl.where(s <= _MASKED_OUT, s.to(tl.float16).to(tl.float32), s)
    return s, saved


@triton.jit
def _undo(gradient, tile, saved, STEP: tl.constexpr):
    if STEP.kind == "times":
        gradient *= tile
    elif STEP.kind == "cap":
        gradient *= tl.fma(-saved, saved, 1.0) * tile
    elif STEP.kind == "fill":
        gradient = tl.where(tile, gradient, 0.0)
    return gradient


@triton.jit
def back_through(gradient, tape, STEPS: tl.constexpr, FIRST: tl.constexpr):
    """From the gradient of the finished scores to that of the scores which step `FIRST` is given.

    The `tape` holds the steps' operands, and what `adjusted` saved.
    """
    for n in tl.static_range(tl.constexpr(STEPS.count - 1), FIRST - 1, -1):
        gradient = _undo(gradient, tape[0][n], tape[1][n], STEPS.at(n))
    return gradient


@triton.jit
def survives(scene, i, j, CHECK_I: tl.constexpr, CHECK_J: tl.constexpr, P: tl.constexpr):
    """Dropout's mask: a hash of the query's and the key's random numbers, so any kernel can make any tile of it."""
    bits = load_side(scene, i, j, tl.constexpr(P.row_keys), CHECK_I, CHECK_J) ^ load_side(
        scene, i, j, tl.constexpr(P.column_keys), CHECK_I, CHECK_J
    )
    bits = bits.to(tl.uint32, bitcast=True) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return bits.to(tl.int32, bitcast=True) >= scene[2][DROP_BELOW]
