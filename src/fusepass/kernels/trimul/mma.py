"""Tensor-core operands: their ranges, the layout of packed weights, and the product W · zᵀ.

Activations sit in shared memory as the right operand. Weights stream from L2 straight into registers as the
left operand, so they need no shared memory and several programs fit on one multiprocessor.
An operand is a tuple of parts: (value,), or (high, low) where two fp16 halves stand for an fp32.
"""

import triton
import triton.language as tl

from fusepass.kernels.trimul import config

ROWS = tl.constexpr(config.ROWS)
BIAS_COLUMNS = tl.constexpr(config.BIAS_COLUMNS)
PRODUCT_TOP = tl.constexpr(60000.0)  # where the bound of a scaled t is placed
TOP = tl.constexpr(32768.0)  # where a bounded fp16 operand's bound is placed
NORMED = tl.constexpr(1024.0)  # what a normalised value, at most √1024, is multiplied by in fp16
LOW_SCALE = tl.constexpr(2048.0)  # of the low part of a or b, which then underflows no sooner than the high part
HIGH, LOW = tl.constexpr(0), tl.constexpr(1)  # an operand's parts


@triton.jit
def split_side(value, DTYPE: tl.constexpr, PARTS: tl.constexpr):
    """The parts that the planes of a and b hold."""
    parts = (value.to(DTYPE),)
    if PARTS == 2:
        parts += (((value - parts[0].to(tl.float32)) * LOW_SCALE).to(DTYPE),)
    return parts


@triton.jit
def packed_offset(row, column, PADDED: tl.constexpr):
    """Where W[row, column] is packed: in the order in which the threads of a warpgroup hold a left operand."""
    from_row = row // ROWS * (ROWS * PADDED) + row // 16 % 4 * 256 + row % 8 * 32 + row // 8 % 2 * 2
    from_column = column // 16 * 1024 + column // 2 % 4 * 8 + column // 8 % 2 * 4 + column % 2
    return from_row + from_column


@triton.jit
def unpacked(flat):
    """The inverse of `packed_offset` for one chunk. It only renames registers."""
    CHUNK: tl.constexpr = flat.shape[0] // ROWS
    return flat.reshape(CHUNK // 16, 4, 8, 4, 2, 2, 2).permute(1, 5, 2, 0, 4, 3, 6).reshape(ROWS, CHUNK)


@triton.jit
def _fetch(weights, step, W: tl.constexpr, CFG: tl.constexpr):
    """Loads the parts of one chunk of the packed weights."""
    parts = ()
    for part in tl.static_range(tl.constexpr(CFG.parts)):
        parts += (tl.load(weights + part * CFG.part_size + step * (ROWS * W.chunk) + tl.arange(0, ROWS * W.chunk)),)
    return parts


@triton.jit
def fetch_ahead(weights, block, W: tl.constexpr, CFG: tl.constexpr):
    """The queue of weight chunks that `product` expects on reaching `block`."""
    queue = ()
    for step in tl.static_range(tl.constexpr(W.ahead)):
        queue += (_fetch(weights, block * W.chunks + step, W, CFG),)
    return queue


@triton.jit
def product(weights, block, queue, normed, W: tl.constexpr, CFG: tl.constexpr):
    """One block of weight rows times a `Normed` tile: [ROWS, tokens], and the next block's queue."""
    total = tl.zeros((ROWS, normed.mean.shape[0]), tl.float32)
    for step in tl.static_range(tl.constexpr(W.chunks)):
        w, z = queue[step], normed.chunks[step]
        high = unpacked(w[HIGH])
        if CFG.parts == 2:  # tensor cores truncate what they add to a large sum, so each chunk starts a small one
            own = tl.dot(unpacked(w[LOW]), z[HIGH], tl.dot(high, z[LOW]))
            total += tl.dot(high, z[HIGH], own)
        else:
            total = tl.dot(high, z[HIGH], total)
        queue += (_fetch(weights, block * W.chunks + step + W.ahead, W, CFG),)
    rest = ()
    for step in tl.static_range(tl.constexpr(W.ahead)):
        rest += (queue[W.chunks + step],)
    return total * normed.scale, rest


@triton.jit
def scale_and_bias(table, rows, CFG: tl.constexpr):
    """What turns a `product` into the linear layer's value, or for a gate into its exponent."""
    return tl.load(table + rows), tl.load(table + CFG.bias_at + rows)


@triton.jit
def output_weights(weights, CFG: tl.constexpr):
    """Where Wo starts among the packed weights."""
    return weights + CFG.output_row * CFG.dim.padded
