"""The fallback's norms and linear layers, on tiles of [channels, tokens]."""

import triton
import triton.language as tl

from fusepass.kernels.trimul.operands import BIAS_COLUMNS, ROWS, fetch_ahead
from fusepass.kernels.trimul.project import value_and_gate
from fusepass.kernels.trimul.tokens import Tile, load_channels, norm_factor, normalized_input, with_affine

# Small tiles make little code, and every user waits for these kernels to compile.
TOKENS = tl.constexpr(16)
DEPTH = tl.constexpr(32)


@triton.jit
def add_product(total, left, right):
    """total + left · right, at fp32's accuracy and range.

    Tensor cores truncate what they add, and Triton would move a `+` into them.
    """
    return tl.fma(tl.dot(left, right, input_precision="tf32x3"), tl.full(total.shape, 1.0, tl.float32), total)


@triton.jit
def tile_of(item, i, j, n):
    """The pairs (i, j) of one item of the batch."""
    item = item.to(tl.int64)
    return Tile(item, 0, i, j, (item * n + i) * n + j, (i < n) & (j < n))


@triton.jit
def project_side(
    target, channel_stride, x, eps, weights, table, tile, side, batch, pitch,
    IN_UNITS: tl.constexpr, MASKS: tl.constexpr, SELECT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """Stores a tile of a (side 0) or b through its tokens' `target` pointers, as it is or in the planes' units.

    The layers round as they do in `fusepass_trimul_fallback_in_gate_bwd`. Some gradients cancel only if both have the
    same gates.
    """
    BLOCKS: tl.constexpr = P.side_rows // ROWS
    plane = (1 + side % MASKS) * batch + tile.batch
    mask = tl.load(table + P.planes_at + (plane * pitch + tile.i) * pitch + tile.j, tile.valid, 0.0)[None, :]
    z = normalized_input(x, tile, eps, table, None, True, weights.dtype.element_ty, P)
    queue = fetch_ahead(weights, side * BLOCKS, tl.constexpr(P.dim), P)
    for block in range(BLOCKS):
        channels = (block * (ROWS // 2) + tl.arange(0, ROWS // 2))[:, None]
        value, gate, queue = value_and_gate(weights, table, side * BLOCKS + block, queue, z, P)
        if not IN_UNITS:
            value *= tl.load(table + P.unit_at + side * (P.side_rows // 2) + channels)
        value = tl.where(mask != 0.0 if SELECT else tile.valid[None, :], value * gate * mask, 0.0)
        tl.store(target[None, :] + channels.to(tl.int64) * channel_stride, value, channels < P.hidden.size)


@triton.jit
def moments(source, tile, eps, W: tl.constexpr, P: tl.constexpr):
    """Each token's mean and `norm_factor`. A second pass mends the first one's rounding, and a third gives squares."""
    mean, squares = tl.zeros((1, TOKENS), tl.float32), tl.zeros((ROWS, TOKENS), tl.float32)
    for _ in range(3):
        total = tl.zeros_like(squares)
        squares = total
        for first in range(0, W.size, ROWS):
            channels = first + tl.arange(0, ROWS)
            deviations = load_channels(source, tile, channels, W.size).to(tl.float32) - mean
            deviations = tl.where((channels < W.size)[:, None], deviations, 0.0)
            total += deviations
            squares += deviations * deviations
        mean += tl.sum(total, 0)[None, :] * (1.0 / W.size)
    return mean, norm_factor(tl.sum(squares, 0), eps, tile.valid, W, P)


@triton.jit
def normalized(source, tile, norm, affine, channels, W: tl.constexpr, P: tl.constexpr):
    """These channels of the layer norm, given its `moments`."""
    values = (load_channels(source, tile, channels, W.size).to(tl.float32) - norm[0]) * norm[1]
    values = with_affine(values, affine, tl.minimum(channels, W.size - 1), W, P)
    return tl.where((channels < W.size)[:, None], values, 0.0)


@triton.jit
def linear(weights, first_row, source, tile, norm, affine, W: tl.constexpr, P: tl.constexpr):
    """[ROWS, tokens] of a layer, from its copy in the table. With `moments`, it reads the norm."""
    weights += (first_row + tl.arange(0, ROWS))[:, None] * (W.padded + BIAS_COLUMNS)
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, W.padded, DEPTH):
        channels = first + tl.arange(0, DEPTH)
        if norm is None:
            inputs = load_channels(source, tile, channels, W.size)
        else:
            inputs = normalized(source, tile, norm, affine, channels, W, P)
        total = add_product(total, tl.load(weights + channels[None, :]), inputs)
    return total + tl.load(weights + W.padded)
