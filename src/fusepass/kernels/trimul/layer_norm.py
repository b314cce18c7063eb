"""The layer norm of a tile, (v − mean) / √(variance + eps), over chunks of [channels, tokens]."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.parts import split
from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.trimul.mma import NORMED
from fusepass.kernels.trimul.tiles import store_channels, token_pointers


class Record(NamedTuple):
    """Where the backward keeps a norm that it has recomputed."""

    normed: Buffer  # [pairs, parts, padded width]: what the next layer multiplies
    moments: Buffer  # [pairs, 2]: the mean and 1 / deviation


class Normed(NamedTuple):
    """A tile's layer norm, as the tensor cores take it."""

    chunks: tuple  # operands of [chunk, tokens]
    scale: tl.tensor  # what each token's products are to be multiplied by
    mean: tl.tensor
    squares: tl.tensor  # the sum of squared deviations


@triton.jit
def centered(values, mean, first, W: tl.constexpr):
    """A [chunk, tokens] tile less its mean, and zero in the channels that pad it."""
    values -= mean[None, :]
    if W.size < W.padded:
        values = tl.where((first + tl.arange(0, W.chunk) < W.size)[:, None], values, 0.0)
    return values


@triton.jit
def merge_moments(mean, squares, values, first, REFINE: tl.constexpr, W: tl.constexpr):
    """Adds the chunk that starts at channel `first` to the mean and the sum of squared deviations before it.

    `REFINE` takes the rounding of the sum back out of the mean, or a constant token would not normalise to zero.
    """
    count = (W.chunk if W.size == W.padded else tl.minimum(W.size - first, W.chunk)) * 1.0
    own_mean = tl.sum(values, 0) * (1.0 / count)
    deviations = centered(values, own_mean, first, W)
    if W.chunk > 32:
        own_squares = tl.sum(deviations * deviations, 0)
    else:  # a thread may hold one channel. If its square were fused into the sum, the threads' totals would differ
        own_squares = tl.sum(tl.fma(deviations, deviations, tl.zeros_like(deviations)), 0)
    if REFINE:
        error = tl.sum(deviations, 0) * (1.0 / count)
        own_mean += error
        own_squares = tl.maximum(own_squares - error * error * count, 0.0)
    if W.chunks > 1:
        step = own_mean - mean
        share = tl.where(first == 0, 1.0, count / (first + count))
        own_mean = mean + step * share
        own_squares += squares + step * (step * (first * share))
    return own_mean, own_squares


@triton.jit
def norm_factor(squares, eps, valid, W: tl.constexpr, CFG: tl.constexpr):
    """1 / deviation, as [1, tokens]. Where operands are scaled, it includes `NORMED`."""
    factor = tl.rsqrt(squares * (1.0 / W.size) + eps) * (NORMED if CFG.scaled else 1.0)
    return tl.where(valid, factor, 0.0)[None, :]  # padding stays zero even where eps is


@triton.jit
def merge_largest(largest, values, amplify):
    """Adds a chunk to each token's largest magnitude, if `amplify` is neither None nor false."""
    if amplify is not None:
        if amplify:
            largest = tl.maximum(largest, tl.max(tl.abs(values), 0))
    return largest


@triton.jit
def finish_moments(mean, squares, largest, eps, tile, record, amplify, W: tl.constexpr, CFG: tl.constexpr):
    """The `norm_factor`, which a `record` gets with the mean, and the scale for `Normed`.

    With `amplify`, a token far below √eps gets a larger factor, or it would underflow in fp16. The scale undoes that.
    """
    factor = norm_factor(squares, eps, tile.valid, W, CFG)
    if record is not None:
        first, valid = record.moments + 2 * tile.pair[None, :], tile.valid[None, :]
        tl.store(first, mean[None, :], valid)
        tl.store(first + 1, factor * (1.0 / NORMED if CFG.scaled else 1.0), valid)
    scale = 1.0
    if amplify is not None:
        least = tl.where(largest > 0.0, (NORMED / 2) / tl.maximum(largest, 2.0**-110), 0.0)[None, :]
        factor, scale = tl.maximum(factor, least), tl.where(factor >= least, 1.0, factor / least)
    return factor, scale


@triton.jit
def with_affine(normed, affine, channels, W: tl.constexpr, CFG: tl.constexpr):
    """The norm's own result, from centred values times `norm_factor`."""
    gamma = tl.load(affine + channels) * (1.0 / NORMED if CFG.scaled else 1.0)
    return normed * gamma[:, None] + tl.load(affine + W.padded + channels)[:, None]


@triton.jit
def record_normed(record, tile, channels, values, W: tl.constexpr, CFG: tl.constexpr):
    """Stores these channels of what the next layer multiplies, in parts."""
    parts = split(values, record.normed.dtype.element_ty, CFG.plain_parts)
    for part in tl.static_range(tl.constexpr(CFG.plain_parts)):
        store_channels(record.normed + part * W.padded, tile, channels, parts[part], CFG.plain_parts * W.padded)


@triton.jit
def _input_channels(x, starts, valid, first, COUNT: tl.constexpr, W: tl.constexpr):
    """Loads [tokens, COUNT] in fp32, 32 channels at a time: a token stays in few threads, so its sums are cheap."""
    if COUNT > 32:
        low = _input_channels(x, starts, valid, first, COUNT // 2, W)
        high = _input_channels(x, starts, valid, first + COUNT // 2, COUNT // 2, W)
        values = tl.join(low, high).permute(0, 2, 1).reshape(starts.shape[0], COUNT)
    else:
        channels = first + tl.arange(0, COUNT)[None, :]
        inside = valid[:, None]
        if W.size < W.padded:
            inside &= channels < W.size
        values = tl.load(starts[:, None] + channels.to(tl.int64) * x.channel_stride, inside, 0.0).to(tl.float32)
    return values


@triton.jit
def normalized_input(x, tile, eps, table, record, amplify, DTYPE: tl.constexpr, CFG: tl.constexpr):
    """LN(x) without its weight and bias, which are packed into the projections. See `finish_moments`."""
    W: tl.constexpr = CFG.dim
    starts = token_pointers(x, tile)
    REFINE: tl.constexpr = x.data.dtype.element_ty == tl.float32 or W.size < W.padded  # otherwise the mean is exact
    mean = tl.zeros(starts.shape, tl.float32)
    squares, largest = mean, mean
    held = ()
    if CFG.hold_input:
        for step in tl.static_range(tl.constexpr(W.chunks)):
            held += (_input_channels(x, starts, tile.valid, step * W.chunk, W.chunk, W).T,)
        for step in tl.static_range(tl.constexpr(W.chunks)):
            mean, squares = merge_moments(mean, squares, held[step], step * W.chunk, REFINE, W)
            largest = merge_largest(largest, held[step], amplify)
    else:
        for first in range(0, W.size, W.chunk):  # the fallback's last chunks may be all padding
            chunk = _input_channels(x, starts, tile.valid, first, W.chunk, W).T
            mean, squares = merge_moments(mean, squares, chunk, first, REFINE, W)
            largest = merge_largest(largest, chunk, amplify)
    factor, scale = finish_moments(mean, squares, largest, eps, tile, record, amplify, W, CFG)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        values = held[step] if CFG.hold_input else _input_channels(x, starts, tile.valid, step * W.chunk, W.chunk, W).T
        normed = centered(values, mean, step * W.chunk, W) * factor
        operands += (split(normed, DTYPE, CFG.parts),)
        if record is not None:
            channels = step * W.chunk + tl.arange(0, W.chunk)
            own = with_affine(normed * scale, table + CFG.affine_at, channels, W, CFG)
            record_normed(record, tile, channels, own, W, CFG)
    return Normed(operands, scale, mean, squares)
