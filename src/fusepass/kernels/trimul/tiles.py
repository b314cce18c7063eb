"""Tiles of tokens: where they lie, and their loads and stores as [channels, tokens]."""

from typing import NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.runtime.launch_plan import Buffer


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


class Tile(NamedTuple):
    """Where the tokens of one tile lie."""

    batch: tl.tensor  # int64
    start: tl.tensor  # of the first token, within a plane
    i: tl.tensor
    j: tl.tensor
    pair: tl.tensor  # int64: each token's number in [B, N, N]
    valid: tl.tensor  # false on padding


@triton.jit
def locate(index, n, pitch, band, TOKENS: tl.constexpr):
    """The tokens of the tile with this index. Tiles run through a plane in memory order, across its rows' ends."""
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
