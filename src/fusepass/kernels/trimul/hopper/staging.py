"""A warpgroup's tiles: where they lie, and their asynchronous copies into shared memory or into L2."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.runtime.triton_compat import async_load
from fusepass.kernels.trimul.hopper import config
from fusepass.kernels.trimul.hopper.layouts import FLAT, in_runs, indices, run_of, spread
from fusepass.kernels.trimul.tiles import locate_some, token_pointers

TOKENS = gl.constexpr(config.WARPGROUP_TOKENS)


@gluon.constexpr_function
def lines(run: int) -> Any:
    """A layout in which eight threads take 128 adjacent bytes."""
    return gl.BlockedLayout([1, run], [4, 8], [4, 1], [1, 0])


@gluon.jit
def locate_runs(index, n, pitch, HEIGHT: gl.constexpr, RUN: gl.constexpr):
    """The channels and the tokens of a tile of [HEIGHT, TOKENS] that is laid out `in_runs`."""
    channels, tokens = indices(HEIGHT, TOKENS, in_runs(HEIGHT, RUN))
    return channels, locate_some(index, n, pitch, None, tokens, TOKENS)


@gluon.jit
def plane_pointers(planes, index, first, area, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, RUN: gl.constexpr):
    """Where a tile has `HEIGHT` of its channels from `first` on. With a `RUN` of over 2 they are in `spread` order."""
    rows, columns = indices(HEIGHT, TOKENS, lines(8))
    tiles = area // TOKENS
    start = planes + ((index // tiles).to(gl.int64) * WIDTH + first) * area + index % tiles * TOKENS
    rows = spread(rows, RUN) if RUN > 2 else rows
    return start + (rows.to(gl.int64) * area)[:, None] + columns[None, :]


@gluon.jit
def copy_planes(target, planes, index, first, area, WIDTH: gl.constexpr, RUN: gl.constexpr):
    """Starts the copy of a tile's channels from `first` on."""
    async_load(target, plane_pointers(planes, index, first, area, target.shape[0], WIDTH, RUN))


@gluon.jit
def new_tokens(pairs, WIDTH: gl.constexpr):
    """Shared memory for `copy_tokens`."""
    DTYPE: gl.constexpr = pairs.data.dtype.element_ty
    return gl.allocate_shared_memory(DTYPE, [TOKENS, WIDTH], gl.NVMMASharedLayout(128, DTYPE.primitive_bitwidth))


@gluon.jit
def copy_tokens(target, pairs, index, n, pitch):
    """Starts the copy of a tile's tokens. Those in the padding become zeros."""
    tokens, channels = indices(TOKENS, target.shape[1], lines(run_of(pairs.data.dtype)))
    tile = locate_some(index, n, pitch, None, tokens, TOKENS)
    async_load(target, token_pointers(pairs, tile)[:, None] + channels[None, :], tile.valid[:, None])


@gluon.jit
def prefetch_lines(first, wanted, COUNT: gl.constexpr):
    """Asks L2 for `COUNT` elements from each `wanted` pointer on."""
    ASM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    for at in gl.static_range(0, COUNT, 8 * run_of(first.dtype)):
        gl.inline_asm_elementwise(ASM, "=r,l,r", [first + at, wanted.to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def prefetch_tokens(pairs, index, tiles, n, pitch, WIDTH: gl.constexpr):
    """Asks L2 for a tile's tokens, if the tile exists. Two threads share a token."""
    thread = gl.arange(0, 2 * TOKENS, FLAT)
    tile = locate_some(index, n, pitch, None, thread // 2, TOKENS)
    first = token_pointers(pairs, tile) + (thread % 2 * (WIDTH // 2)).to(gl.int64) * pairs.channel_stride
    prefetch_lines(first, tile.valid & (index < tiles), WIDTH // 2)
