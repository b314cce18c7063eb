"""Which blocks a tile visits, and which of their scores count.

Without `C.listed` a causal mask and the lengths decide both. With it, the call has a boolean mask too. A tile then
follows its list from `block_mask.py` backwards, so the edges come first, and reads the mask's bits only in those.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.attention.block_mask import launch_block_lists
from fusepass.kernels.attention.hopper import mma, retry
from fusepass.kernels.attention.hopper.launch import Launch
from fusepass.kernels.attention.spec import CELL, Band
from fusepass.kernels.attention.summary import launch_summary
from fusepass.kernels.hopper.layouts import rows_layout
from fusepass.kernels.runtime.launcher import unspecialized

_CELL = gl.constexpr(CELL)


class Mask(NamedTuple):
    """A boolean mask as a kernel's argument."""

    lists: Any  # `Strided`, with a row for each tile of a matrix
    words: Any  # `Strided`, with a row for each 32 keys
    query_stride: Any  # within such a row: 0 for a mask over the keys alone, and otherwise 1
    lower: Any  # the lowest key − query that its band keeps


class Blocks(NamedTuple):
    """The blocks of one tile's loop, whose positions count down. Without `C.listed` there is only their `count`."""

    count: Any
    clear_end: Any  # the position of the first edge
    listed: Any  # points to the blocks
    words: Any  # points to this matrix's bits
    mask: Any


def prepare_mask(launch: Launch, over_keys: bool = True) -> Mask:
    """Adds the kernels that list each tile's blocks, and that pack the mask if the graph has not."""
    call, config = launch.call, launch.config
    if not config.listed:
        return Mask(*unspecialized((0, 0, 0, 0)))
    (step,) = call.steps
    if step.tensor.is_packed:
        summary, words = call.summary, step.tensor.transposed(-2, -1)
    else:
        distinct = replace(step.tensor, shape=step.tensor.distinct)
        summary, words = launch_summary(call.plan, distinct, False, step.inverted)
    band = step.band or Band(-call.queries, call.keys)
    owners = triton.cdiv(launch.work.rows, config.rows)
    shape, blocks = (*words.distinct[:-2], owners), (config.rows, config.block)
    lists = launch_block_lists(call, shape, None, summary, band, blocks, over_keys)
    return Mask(launch.strided(lists), launch.strided(words), *unspecialized((words.strides[-1], band.lower)))


@gluon.jit
def _list_of(mask, at, first, C: gl.constexpr):
    lists, stride = mma.matrix_at(mask.lists, at, 1)
    return lists + first // C.rows * stride


@gluon.jit
def counter(mask, shape, C: gl.constexpr):
    """Points to a number that is 0 when the kernel starts: the end of the first list."""
    return mask.lists.base + 2 + gl.cdiv(shape.loop_length, C.block)


@gluon.jit
def count_blocks(mask, at, first, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The number of blocks for the tile that begins with the row `first`, and how many of them are listed as clear.

    A tile that needs none still takes one, which is wholly masked, unless it is a listed tile of keys.
    """
    count, clear_end = gl.cdiv(shape.loop_length, C.block), gl.to_tensor(0)
    if C.listed:
        entries = _list_of(mask, at, first, C)
        count, clear_end = gl.maximum(gl.load(entries + 1), 0 if OWNS_KEYS else 1), gl.load(entries)
    elif C.causal and OWNS_KEYS:
        count -= gl.minimum(gl.maximum(first - shape.diagonal, 0), shape.loop_length - 1) // C.block
    elif C.causal:
        count = gl.minimum(count, gl.cdiv(first + C.rows + shape.diagonal, C.block))
    return count, clear_end


@gluon.jit
def blocks_of(tile, mask, C: gl.constexpr):
    """A `Tile`'s `Blocks`."""
    if C.listed:
        listed, words = _list_of(mask, tile.at, tile.first, C) + 2, mma.matrix_at(mask.words, tile.at, 1)[0]
        blocks = Blocks(tile.count, tile.clear_end, listed, words, mask)
    else:
        blocks = Blocks(tile.count, 0, 0, 0, 0)
    return blocks


@gluon.jit
def key_block(blocks, position, C: gl.constexpr):
    """The block of keys at this position of the loop."""
    return gl.load(blocks.listed + position) if C.listed else position


@gluon.jit
def query_block(blocks, position, shape, C: gl.constexpr):
    """The block of queries at this position of the loop."""
    return gl.load(blocks.listed + position) if C.listed else gl.cdiv(shape.loop_length, C.block) - 1 - position


@gluon.jit
def _words_at(blocks, i, cells, shape, OWNS_KEYS: gl.constexpr):
    """Points to the words of the queries `i` and these cells of keys. Past the end it repeats the last ones."""
    queries, keys = (shape.loop_length, shape.rows) if OWNS_KEYS else (shape.rows, shape.loop_length)
    rows = gl.minimum(cells, (keys - 1) // _CELL).to(gl.int64) * blocks.mask.words.row_stride
    return blocks.words + rows + gl.minimum(i, queries - 1) * blocks.mask.query_stride


@gluon.jit
def prefetch(blocks, position, query, key, shape, OWNS_KEYS: gl.constexpr, C: gl.constexpr):
    """The producer brings an edge's bits into L1, which saves 7% of a step under a dense window of 512."""
    if position >= blocks.clear_end:
        SECTORS: gl.constexpr = (C.block if OWNS_KEYS else C.rows) // 8  # of eight words, for each cell
        n = gl.arange(0, C.rows * C.block // _CELL // 8, gl.BlockedLayout([1], [32], [1], [0]))
        words = _words_at(blocks, query + n % SECTORS * 8, key // _CELL + n // SECTORS, shape, OWNS_KEYS)
        gl.inline_asm_elementwise("prefetch.global.L1 [$1];", "=r,l", [words], gl.int32, False, 1)


@gluon.jit
def _with_bits(tile, filling, first, key, blocks, shape):
    """Fills in where the mask has no bit, in a tile that begins with the query `first` and this key."""
    cells = gl.reshape(tile, (64, tile.shape[1] // _CELL, _CELL))
    WORDS: gl.constexpr = gl.SliceLayout(2, cells.type.layout)
    i = first + gl.arange(0, 64, gl.SliceLayout(1, WORDS))[:, None]
    own = key // _CELL + gl.arange(0, cells.shape[1], gl.SliceLayout(0, WORDS))[None, :]
    words = gl.load(_words_at(blocks, i, own, shape, False))[:, :, None]
    j = gl.arange(0, _CELL, gl.SliceLayout(0, gl.SliceLayout(1, cells.type.layout)))[None, :][:, None, :]
    cells = gl.where((words >> (j & 6)) & (1 << (j & -7)) != 0, cells, filling)  # only the first shift is not constant
    return gl.convert_layout(gl.reshape(cells, tile.shape), tile.type.layout, assert_trivial=True)


@gluon.jit
def _with_transposed_bits(tile, filling, key, first, blocks, shape):
    """The same for a tile whose rows are keys."""
    cells = gl.reshape(tile, (64 // _CELL, _CELL, tile.shape[1]))
    WORDS: gl.constexpr = gl.SliceLayout(1, cells.type.layout)
    own = key // _CELL + gl.arange(0, cells.shape[0], gl.SliceLayout(1, WORDS))[:, None]
    i = first + gl.arange(0, tile.shape[1], gl.SliceLayout(0, WORDS))[None, :]
    words = gl.load(_words_at(blocks, i, own, shape, True))[:, None, :]
    j = gl.arange(0, _CELL, gl.SliceLayout(0, gl.SliceLayout(2, cells.type.layout)))[None, :][:, :, None]
    cells = gl.where(words & (1 << j) != 0, cells, filling)
    return gl.convert_layout(gl.reshape(cells, tile.shape), tile.type.layout, assert_trivial=True)


@gluon.jit
def _from_diagonal(tile, filling, column, C: gl.constexpr):
    """Fills in to the left of the diagonal that starts in this column."""
    if column + 63 > 0:
        before = mma.columns_up_to(column - 1 + gl.arange(0, 64, rows_layout(C.block)), C.block)
        tile = gl.where(before, filling, tile)
    return tile


@gluon.jit
def masked(tile, filling, first, position, blocks, shape, C: gl.constexpr):
    """Fills in for a block's keys that are past the end or masked. `first` is the tile's first query."""
    if not C.listed:
        tile = mma.masked(tile, filling, first, position, shape, C)
    elif position >= blocks.clear_end:
        block = retry.warp_uniform(key_block(blocks, position, C))
        tile = _with_bits(tile, filling, first, block * C.block, blocks, shape)
        if C.causal or C.ragged:
            tile = mma.masked(tile, filling, first, block, shape, C)
        if C.windowed:
            tile = _from_diagonal(tile, filling, first + blocks.mask.lower - block * C.block, C)
    return tile


@gluon.jit
def masked_transposed(tile, filling, key, position, blocks, shape, C: gl.constexpr):
    """As `masked` with `C.listed`, for a tile whose rows are the keys from `key` on and whose columns are queries."""
    if position >= blocks.clear_end:
        first = retry.warp_uniform(query_block(blocks, position, shape, C)) * C.block
        tile = _with_transposed_bits(tile, filling, key, first, blocks, shape)
        if C.causal:
            tile = _from_diagonal(tile, filling, key - shape.diagonal - first, C)
        if C.windowed or C.ragged:
            last = gl.full((64,), shape.loop_length - 1, gl.int32, rows_layout(C.block))
            if C.windowed:
                last = gl.minimum(last, key - blocks.mask.lower + gl.arange(0, 64, rows_layout(C.block)))
            tile = gl.where(mma.columns_up_to(last - first, C.block), tile, filling)
    return tile
