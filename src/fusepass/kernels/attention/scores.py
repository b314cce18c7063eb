"""One tile of scores: the steps between Q Kᵀ and the softmax, their derivatives, the softmax's weights, and dropout.

The query index `i` and the key index `j` are a column and a row, or the other way round for a transposed tile.
`key_block` is the number of the block that `j` lists.
`aux` is one head's matrix of each aux tensor: those of the steps, then the sinks, then dropout's two.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.attention.spec import CELL, MASKED_OUT
from fusepass.kernels.attention.tiles import matrix

NO_SCORE = tl.constexpr(float("-inf"))
SPLIT_FP16_SHIFT = tl.constexpr(15.0)  # split-fp16's weights are 2¹⁵ times too large, to use fp16's range
_MASKED_OUT, _CELL = tl.constexpr(MASKED_OUT), tl.constexpr(CELL)


class Scales(NamedTuple):
    """A call's factors, in the units in which a kernel holds its scores."""

    product: Any  # of Q Kᵀ
    exponent: Any  # of a score under exp2: log₂e, times the above if the scale is late
    coarse_exponent: Any  # a power of two that stands in for it
    masked_level: Any  # a row whose highest score is no higher is fully masked
    dropout: Any  # of the weights that it keeps
    gradient: Any  # of dQ and dK
    drop_below: Any  # dropout drops a weight whose product of random numbers is less


class StepValues(NamedTuple):
    """A step's number and band."""

    number: Any
    lower: Any
    upper: Any


class Aux(NamedTuple):
    """An aux tensor, and how many queries and keys of it may be read."""

    tensor: Any
    queries: Any
    keys: Any


class CallInfo(NamedTuple):
    """The run-time argument that the portable kernels share."""

    sizes: Any  # of the outer axes
    queries: Any
    keys: Any
    aux: Any  # an `Aux` for each
    steps: Any  # `StepValues` for each
    scales: Scales
    lower: Any  # the band outside which blocks are skipped
    upper: Any
    masked_stay_low: Any  # points to what `check_lifts` found
    out_of_range: Any  # points to split-fp16's flag


class Softmax(NamedTuple):
    """The state of the online softmax for a block of queries."""

    total: Any  # the weighted sum of V
    row_max: Any
    row_sum: Any


class RowStats(NamedTuple):
    """What the backward knows of each query in a tile."""

    row_max: Any
    log_row_sum: Any
    delta: Any


@triton.jit
def as_values(info):
    """The `CallInfo` with values for its constants, which a kernel needs before its first loop or branch.

    After one, Triton 3.6 has forgotten each 1 that it specialized in a nested tuple.
    """
    return info


@triton.jit
def is_idle(info, C: tl.constexpr):
    """Whether the data's range leaves the work to this kernel's other form."""
    return (tl.load(info.out_of_range) == 0) != C.split_fp16


@triton.jit
def masked_level(info, C: tl.constexpr):
    """The highest maximum of a row that counts as fully masked, and so needs the removed blocks too."""
    level = info.scales.masked_level
    if C.may_lift:
        level = tl.where(tl.load(info.masked_stay_low), level, float("inf"))
    return level


@triton.jit
def aux_at(info, at, C: tl.constexpr, other_at=0, AT_OTHER: tl.constexpr = 0):
    """Each `Aux` with its matrix at these coordinates. Those with a bit in `AT_OTHER` are taken at `other_at`."""
    aux = ()
    for n in tl.static_range(tl.constexpr(C.aux_count)):
        own = matrix(info.aux[n].tensor, other_at if (AT_OTHER >> n) & 1 else at, 1)
        aux += ((own, info.aux[n].queries, info.aux[n].keys),)
    return aux


@triton.jit
def _load_aux(aux, N: tl.constexpr, i, j, C: tl.constexpr):
    """Loads a tile of aux tensor `N`. It is no larger than it must be: perhaps a column, a row or one number.

    Offsets into a vector have 64 bits, which lets the compiler fold them into the loads.
    """
    source, queries, keys = aux[N]
    base, query_stride, key_stride = source
    pointers = base + tl.zeros((1, 1), tl.int32)
    inside = tl.full((1, 1), True, tl.int1)
    if C.along_queries[N]:
        pointers = pointers + (i if C.along_keys[N] else i.to(tl.int64)) * query_stride
        if C.ragged_q:
            inside = inside & (i < queries)
    if C.along_keys[N]:
        pointers = pointers + (j if C.along_queries[N] else j.to(tl.int64)) * key_stride
        if C.ragged_k:
            inside = inside & (j < keys)
    if (C.along_queries[N] and C.ragged_q) or (C.along_keys[N] and C.ragged_k):
        tile = tl.load(pointers, inside, 0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _load_packed(aux, N: tl.constexpr, i, j, key_block, C: tl.constexpr):
    """Which keys of a tile the packed mask `N` keeps. It takes one word for each query and cell of keys."""
    source, queries, keys = aux[N]
    base, query_stride, word_stride = source
    words = tl.zeros((1, 1), tl.int32)
    for n in tl.static_range((C.block_k + _CELL - 1) // _CELL):
        first = key_block * C.block_k + n * _CELL
        word = (tl.minimum(first, keys - 1) if C.ragged_k else first) // _CELL
        pointers = base + tl.cast(word, tl.int64) * word_stride + i.to(tl.int64) * query_stride
        loaded = tl.load(pointers, i < queries, 0) if C.ragged_q else tl.load(pointers)
        words = tl.where((j & (C.block_k - 1)) >= n * _CELL, loaded, words)
    # All the scores of one thread share the first shift, and the compiler knows each one's second.
    return (words >> (j & 6).to(tl.int32)) & (1 << (j & (_CELL - 1 - 6)).to(tl.int32)) != 0


@triton.jit
def load_sinks(aux, i, C: tl.constexpr):
    """The sinks of a vector of queries, as a column or one number."""
    return _load_aux(aux, C.aux_count - 1 - 2 * C.dropout, i[:, None], 0, C.ragged()).to(tl.float32)


@triton.jit
def survives(of_query, of_key, scales):
    """Dropout's mask, from the product of the query's and the key's random numbers, so any kernel can make any tile.

    Both are odd. The product is thus uniform, and any three weights are dropped independently.
    """
    bits = of_query.to(tl.uint32, bitcast=True) * of_key.to(tl.uint32, bitcast=True)
    return bits.to(tl.int32, bitcast=True) >= scales.drop_below


@triton.jit
def survives_dropout(aux, info, i, j, C: tl.constexpr):
    """A tile of that mask, from the last two aux tensors."""
    return survives(_load_aux(aux, C.aux_count - 2, i, j, C), _load_aux(aux, C.aux_count - 1, i, j, C), info.scales)


@triton.jit
def widened(x):
    """Converts to fp32.

    For pairs of bf16 this takes one instruction a number, where the compiler's conversion takes one and a half.
    """
    if x.dtype == tl.bfloat16 and x.numel > 1:
        ASM: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(ASM, "=&r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return x.to(tl.float32)


@triton.jit
def _operand(aux, info, i, j, key_block, N: tl.constexpr, C: tl.constexpr):
    """What step `N` keeps if it is a mask, or else what it adds or multiplies by."""
    STEP: tl.constexpr = C.steps[N]
    tile, lower, upper = info.steps[STEP.index]
    if STEP.is_mask:
        keep = tl.full((1, 1), True, tl.int1)
        if STEP.aux >= 0 and STEP.packed:
            keep = _load_packed(aux, STEP.aux, i, j, key_block, C)
        elif STEP.aux >= 0:
            keep = _load_aux(aux, STEP.aux, i, j, C) != STEP.inverted
        if STEP.has_lower:
            keep = keep & (j >= i + lower)
        if STEP.has_upper:
            keep = keep & (j <= i + upper)
        tile = keep
    elif STEP.aux >= 0:
        loaded = _load_aux(aux, STEP.aux, i, j, C)
        tile = loaded if STEP.narrow else widened(loaded) * tile if STEP.scaled else widened(loaded)
    return tile


@triton.jit
def load_operands(aux, info, i, j, key_block, C: tl.constexpr):
    """Each step's operand for one tile."""
    operands = ()
    for n in tl.static_range(len(C.steps)):
        operands += (_operand(aux, info, i, j, key_block, n, C),)
    return operands


@triton.jit
def _tanh(x, C: tl.constexpr):
    """tanh: by the hardware's approximation in half precision, and otherwise at fp32 accuracy."""
    if C.components == 1:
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
def _apply_step(s, operand, held, info, N: tl.constexpr, C: tl.constexpr):
    """The scores after step `N`, the terms held, and what the step's derivative needs."""
    STEP: tl.constexpr = C.steps[N]
    SCALE_FIRST: tl.constexpr = C.first_step == N and not C.late_scale
    number = info.steps[STEP.index].number
    if SCALE_FIRST and STEP.kind != "add":
        s *= info.scales.product
    saved = s
    if STEP.joins:
        operand = widened(held + operand)
    if STEP.kind == "hold":
        held = operand
    elif STEP.kind == "add":
        s = tl.fma(s, info.scales.product, tl.broadcast_to(operand, s.shape)) if SCALE_FIRST else s + operand
    elif STEP.kind == "times":
        s *= operand
    elif STEP.kind == "cap":
        saved = _tanh(s, C)
        s = saved * number
    elif STEP.kind == "fill":
        s = tl.where(operand, s, number)
    else:
        s += tl.where(operand, 0.0, number)
    return s, held, saved


@triton.jit
def apply_steps(s, operands, info, C: tl.constexpr):
    """From Q Kᵀ, the scores and what each step's derivative needs. A late scale is left to the exponent."""
    held, saved = 0.0, ()
    if len(C.steps) == 0 and not C.late_scale:
        s *= info.scales.product
    for n in tl.static_range(len(C.steps)):
        s, held, kept = _apply_step(s, operands[n], held, info, n, C)
        saved += (kept,)
    if C.absorbs:
        s = tl.where(s <= _MASKED_OUT, s.to(tl.float16).to(tl.float32), s)
    return s, saved


@triton.jit
def steps_backward(gradient, operands, saved, FIRST: tl.constexpr, C: tl.constexpr):
    """From the gradient of the finished scores to that of the scores which step `FIRST` is given."""
    for n in tl.static_range(len(C.steps) - 1, FIRST - 1, -1):
        if C.steps[n].kind == "times":
            gradient *= operands[n]
        elif C.steps[n].kind == "cap":
            gradient *= tl.fma(-saved[n], saved[n], 1.0) * operands[n]
        elif C.steps[n].kind == "fill" and not (C.steps[n].zeroes and FIRST == 0):
            gradient = tl.where(operands[n], gradient, 0.0)
    return gradient


@triton.jit
def finite(row_max):
    """The maximum to subtract, which is 0 in a row that has no key yet."""
    return tl.where(row_max == NO_SCORE, 0.0, row_max)


@triton.jit
def divisor(row_sum, C: tl.constexpr):
    """What a row's total is divided by. A safe softmax takes 1 for a row without a key, whose weights are all 0."""
    if C.safe_softmax:
        row_sum += (row_sum == 0).to(tl.float32)
    return row_sum


@triton.jit
def shifted_exp(s, shift, scales, C: tl.constexpr):
    """exp(s − shift). Half-precision scores can afford one fma, which is off by the rounding of shift · log₂e.

    Past 2²², where fp32 holds no fraction of a score anyway, a power of two stands in for log₂e and nothing rounds.
    """
    if C.split_fp16:
        power = tl.fma(s - shift, scales.exponent, SPLIT_FP16_SHIFT)
    elif C.saves_copy or not C.rounds:  # δ would show the fma's error
        power = (s - shift) * scales.exponent
    else:
        factor = tl.where(tl.abs(shift * scales.exponent) < 4194304.0, scales.exponent, scales.coarse_exponent)
        power = tl.fma(s, tl.broadcast_to(factor, s.shape), tl.broadcast_to(-shift * factor, s.shape))
    return tl.exp2(power)


@triton.jit
def without_ones(weights):
    """The weights by which dS is multiplied in fp32: a one-hot row's own key has none."""
    return tl.where(weights == 1.0, 0.0, weights)


@triton.jit
def in_unshifted_range(row_sum, total_size):
    """Whether sums that were taken without a maximum lost nothing to overflow or underflow."""
    return (row_sum > 2.0**-64) & (row_sum < 2.0**120) & (total_size > 2.0**-100) & (total_size < 2.0**127)
