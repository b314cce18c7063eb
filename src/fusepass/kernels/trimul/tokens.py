"""Tiles of tokens (pairs i, j): where they lie, and their layer norm."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.trimul.operands import NORMED, split


class Pairs(NamedTuple):
    """A [B, N, N, width] tensor as a kernel argument."""

    data: Buffer
    batch_stride: int
    row_stride: int
    column_stride: int
    channel_stride: int


class Band(NamedTuple):
    """A run of whole tiles, the same in every plane."""

    first: int
    places: int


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


class Tile(NamedTuple):
    batch: tl.tensor  # int64
    start: tl.tensor  # of the first token, within a plane
    i: tl.tensor
    j: tl.tensor
    pair: tl.tensor  # int64: each token's number in [B, N, N]
    valid: tl.tensor  # false on padding


@triton.jit
def locate(index, n, pitch, band, TOKENS: tl.constexpr):
    """The tokens of the tile with this index.

    Tiles run through each [pitch, pitch] plane in memory order, so a ragged N wastes only its padding.
    """
    return locate_some(index, n, pitch, band, tl.arange(0, TOKENS), TOKENS)


@triton.jit
def locate_some(index, n, pitch, band, offsets, TOKENS: tl.constexpr):
    """The tokens at these `offsets` in a tile."""
    if band is None:
        tiles = tl.cdiv(pitch * pitch, TOKENS)
        start = index % tiles * TOKENS
    else:
        tiles = band.places // TOKENS
        start = band.first + index % tiles * TOKENS
    column = start % pitch + offsets
    wraps = ((column.to(tl.float32) + 0.5) * (1.0 / pitch)).to(tl.int32)  # column // pitch, far cheaper
    i = start // pitch + wraps
    j = column - wraps * pitch
    batch = (index // tiles).to(tl.int64)
    return Tile(batch, start, i, j, (batch * n + i) * n + j, (i < n) & (j < n))


@triton.jit
def token_pointers(pairs, tile):
    offset = tile.i.to(tl.int64) * pairs.row_stride + tile.j.to(tl.int64) * pairs.column_stride
    return pairs.data + tile.batch * pairs.batch_stride + offset


@triton.jit
def load_channels(pairs, tile, channels, WIDTH: tl.constexpr):
    """Loads [channels, tokens], with zeros past the edges."""
    pointers = token_pointers(pairs, tile)[None, :] + channels.to(tl.int64)[:, None] * pairs.channel_stride
    return tl.load(pointers, tile.valid[None, :] & (channels < WIDTH)[:, None], 0.0)


@triton.jit
def store_channels(data, tile, channels, values, WIDTH: tl.constexpr):
    """Stores [channels, tokens] into a contiguous [B, N, N, WIDTH]."""
    inside = tile.valid[None, :]
    if WIDTH % channels.shape[0] != 0:
        inside &= (channels < WIDTH)[:, None]
    tl.store((data + tile.pair * WIDTH)[None, :] + channels[:, None], values.to(data.dtype.element_ty), inside)


@triton.jit
def as_pairs(planes, WIDTH: tl.constexpr, pitch):
    """A contiguous [B, WIDTH, pitch, pitch] as `Pairs`."""
    area = pitch.to(tl.int64) * pitch
    return Pairs(planes, WIDTH * area, pitch, 1, area)


@triton.jit
def store_pairs(pairs, tile, inside, channels, values, WIDTH: tl.constexpr):
    """Stores [channels, tokens] for the tokens `inside`."""
    pointers = token_pointers(pairs, tile)[None, :] + channels.to(tl.int64)[:, None] * pairs.channel_stride
    tl.store(pointers, values.to(pairs.data.dtype.element_ty), inside[None, :] & (channels < WIDTH)[:, None])


@triton.jit
def _in_planes(planes, tile, area, channels, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    """Pointers of [channels, tokens], and which are inside. `WHOLE` says that no tile reaches past a plane's end."""
    places = tile.start + tl.arange(0, tile.i.shape[0])[None, :]
    inside = tl.full((1, 1), 1, tl.int1)
    if WIDTH % channels.shape[0] != 0:
        inside = (channels < WIDTH)[:, None]
    if not WHOLE:
        inside &= places < area
    return planes + (tile.batch * WIDTH + channels)[:, None] * area + places, inside


@triton.jit
def load_planes(planes, tile, area, channels, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    pointers, inside = _in_planes(planes, tile, area, channels, WIDTH, WHOLE)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_planes(planes, tile, area, channels, values, WIDTH: tl.constexpr, WHOLE: tl.constexpr):
    pointers, inside = _in_planes(planes, tile, area, channels, WIDTH, WHOLE)
    tl.store(pointers, values.to(planes.dtype.element_ty), inside)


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
def norm_factor(squares, eps, valid, W: tl.constexpr, P: tl.constexpr):
    factor = tl.rsqrt(squares * (1.0 / W.size) + eps) * (NORMED if P.scaled else 1.0)
    return tl.where(valid, factor, 0.0)[None, :]  # padding stays zero even where eps is


@triton.jit
def merge_largest(largest, values, amplify):
    """Adds a chunk to each token's largest magnitude, if `amplify` is neither None nor false."""
    if amplify is not None:
        if amplify:
            largest = tl.maximum(largest, tl.max(tl.abs(values), 0))
    return largest


@triton.jit
def amplified(factor, largest):
    """A `norm_factor` that keeps a token far below √eps from underflowing in fp16, and the scale that undoes it.

    `largest` is the token's largest magnitude. Where it is 0, and for all other tokens, they are the factor and 1.
    """
    least = tl.where(largest > 0.0, (NORMED / 2) / tl.maximum(largest, 2.0**-110), 0.0)[None, :]
    return tl.maximum(factor, least), tl.where(factor >= least, 1.0, factor / least)


@triton.jit
def with_affine(normed, affine, channels, W: tl.constexpr, P: tl.constexpr):
    """The norm's own result, from centred values times `norm_factor`."""
    gamma = tl.load(affine + channels) * (1.0 / NORMED if P.scaled else 1.0)
    return normed * gamma[:, None] + tl.load(affine + W.padded + channels)[:, None]


@triton.jit
def record_moments(record, tile, mean, factor, P: tl.constexpr):
    first, valid = record.moments + 2 * tile.pair[None, :], tile.valid[None, :]
    tl.store(first, mean[None, :], valid)
    tl.store(first + 1, factor * (1.0 / NORMED if P.scaled else 1.0), valid)


@triton.jit
def record_normed(record, tile, channels, values, W: tl.constexpr, P: tl.constexpr):
    parts = split(values, record.normed.dtype.element_ty, P.plain_parts)
    for part in tl.static_range(tl.constexpr(P.plain_parts)):
        store_channels(record.normed + part * W.padded, tile, channels, parts[part], P.plain_parts * W.padded)


@triton.jit
def _input_channels(x, starts, valid, first, COUNT: tl.constexpr, W: tl.constexpr):
    """[tokens, COUNT] in fp32. Loading 32 channels at a time keeps a token in few threads, so its sums are cheap."""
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
def normalized_input(x, tile, eps, table, record, amplify, DTYPE: tl.constexpr, P: tl.constexpr):
    """LN(x) without its weight and bias, which are packed into the projections. It is `amplified` if asked."""
    W: tl.constexpr = P.dim
    starts = token_pointers(x, tile)
    REFINE: tl.constexpr = x.data.dtype.element_ty == tl.float32 or W.size < W.padded  # otherwise the mean is exact
    mean = tl.zeros(starts.shape, tl.float32)
    squares, largest = mean, mean
    held = ()
    if P.hold_input:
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
    factor = norm_factor(squares, eps, tile.valid, W, P)
    if record is not None:
        record_moments(record, tile, mean, factor, P)
    scale = 1.0
    if amplify is not None:
        factor, scale = amplified(factor, largest)
    operands = ()
    for step in tl.static_range(tl.constexpr(W.chunks)):
        values = held[step] if P.hold_input else _input_channels(x, starts, tile.valid, step * W.chunk, W.chunk, W).T
        normed = centered(values, mean, step * W.chunk, W) * factor
        operands += (split(normed, DTYPE, P.parts),)
        if record is not None:
            channels = step * W.chunk + tl.arange(0, W.chunk)
            own = with_affine(normed * scale, table + P.affine_at, channels, W, P)
            record_normed(record, tile, channels, own, W, P)
    return Normed(operands, scale, mean, squares)
