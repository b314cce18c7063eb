"""The key loop: which blocks a program visits, and in what order.

A program owns a block of queries and loops over the keys, or the other way round. Its blocks are in three runs:
clear ones, which no mask touches; edges; and removed ones. A mask removes a key only in rows that keep another, so
the last run is visited only for stranded rows: those whose highest score is itself as low as a masked one.
All rows count as stranded if a masked score may be lifted higher than that, which `lifting.py` works out.

Bands give the runs by arithmetic. Masks that are data are reduced to a block mask first, and then the runs are lists.
"""

import triton
import triton.language as tl

from fusepass.kernels.attention.scores import LOWER, UPPER, operands, sides_at
from fusepass.kernels.attention.tiles import coordinates, matrix, positions

_CLEAR, _EDGE, _REMOVED = map(tl.constexpr, range(3))
_AT_ONCE = tl.constexpr(128)  # blocks that one warp sorts into runs


@triton.jit
def _within(position, count):
    return tl.minimum(tl.maximum(position, 0), count)


@triton.jit
def loop_bounds(own, lists, at, scene, OVER_KEYS: tl.constexpr, P: tl.constexpr):
    """Where the clear run, the edges and the removed run end, and what `block_at` needs."""
    OWN: tl.constexpr = P.block_q if OVER_KEYS else P.block_k
    OTHER: tl.constexpr = P.block_k if OVER_KEYS else P.block_q
    count = scene[4] if OVER_KEYS else scene[3]
    total = tl.cdiv(count, OTHER)
    if P.listed:
        base, stride, _ = matrix(lists, at, 1)
        entries = base + own.to(tl.int64) * stride
        loop = tl.load(entries), tl.load(entries + 1), total, entries + 2
    elif P.banded:
        lower = scene[2][LOWER] if OVER_KEYS else -scene[2][UPPER]
        upper = scene[2][UPPER] if OVER_KEYS else -scene[2][LOWER]
        first = own * OWN
        last = tl.minimum(first + OWN, scene[3] if OVER_KEYS else scene[4]) - 1
        begin = _within(first + lower, count) // OTHER
        end = tl.maximum(tl.cdiv(_within(last + upper + 1, count), OTHER), begin)
        clear_begin = tl.cdiv(_within(last + lower, count), OTHER)
        clear = tl.maximum(_within(first + upper + 1, count) // OTHER - clear_begin, 0)
        loop = clear, end - begin, total, begin, clear_begin
    else:
        loop = count // OTHER, total, total
    if not P.has_clear:
        loop = (0,) + loop[1:]
    return loop


@triton.jit
def expect_clear(loop, P: tl.constexpr):
    """Tells the compiler that the clear run is not empty, where no mask can empty it.

    If a kernel's only loop might not run at all, ptxas makes each of its tensor-core instructions wait.
    """
    if not (P.banded or P.listed):
        tl.assume(loop[0] > 0)


@triton.jit
def block_at(loop, n, CLEAR: tl.constexpr, P: tl.constexpr):
    block = n
    if P.listed:
        block = tl.load(loop[3] + n)
    elif P.banded:
        if CLEAR:
            block = loop[4] + n
        else:  # over the clear run, and round the end to the blocks before the band
            block = loop[3] + n - loop[0]
            block = tl.where(block >= loop[4], block + loop[0], block)
            block = tl.where(block >= loop[2], block - loop[2], block)
    return block


@triton.jit
def _all(flags):
    return tl.min(flags.to(tl.int32)) != 0


@triton.jit(do_not_specialize=["rows", "columns"])
def fusepass_attention_block_mask(
    table, sizes, tensors, layouts, numbers, limits, queries, keys, rows, columns, cut, P: tl.constexpr
):
    """Writes one entry of the block mask: whether the masks leave a tile clear, cut it, or remove all of it.

    A bias removes a key with `cut` or less.
    """
    tile = tl.program_id(0)
    row, column = tile // columns % rows, tile % columns
    at = coordinates(tile // columns // rows, sizes, P)
    scene = sides_at(tensors, layouts, at, P), numbers, limits, queries, keys
    i, j = positions(row, P.block_q, P)[:, None], positions(column, P.block_k, P)[None, :]
    STEPS: tl.constexpr = P.steps
    tiles = operands(scene, i, j, STEPS, True, True)
    clear = tl.full((1, 1), True, tl.int1)
    kept = clear
    for n in tl.static_range(tl.constexpr(STEPS.count)):
        if STEPS.at(n).is_mask:
            clear, kept = clear & tiles[n], kept & tiles[n]
        else:
            clear, kept = clear & (tiles[n] == 0), kept & ~(tiles[n] <= cut)
    outside = tl.full((1, 1), False, tl.int1)
    if clear.shape[0] > 1:
        outside = outside | (i >= queries)
    if clear.shape[1] > 1:
        outside = outside | (j >= keys)
    kind = tl.where(_all(~kept | outside), _REMOVED, tl.where(_all(clear | outside), _CLEAR, _EDGE))
    base, row_stride, column_stride = matrix(table, at, 1)
    tl.store(base + row.to(tl.int64) * row_stride + column * column_stride, kind.to(tl.int8))


@triton.jit
def _flags(kinds, stride, block, whole, total):
    kind = tl.load(kinds + block.to(tl.int64) * stride, block < total, _REMOVED)
    return ((kind == _CLEAR) & (block < whole)).to(tl.int32), (kind != _REMOVED).to(tl.int32)


@triton.jit(do_not_specialize=["owners", "whole", "total"])
def fusepass_attention_block_list(table, lists, sizes, owners, whole, total, P: tl.constexpr):
    """Writes one program's list from its row of the block mask: where two runs end, then the blocks.

    `whole` are not ragged.
    """
    own, at = (tl.program_id(0) % owners).to(tl.int64), coordinates(tl.program_id(0) // owners, sizes, P)
    kinds, own_stride, other_stride = matrix(table, at, 1)
    base, stride, _ = matrix(lists, at, 1)
    entries, kinds = base + own * stride, kinds + own * own_stride
    clear_end, kept_end = 0, 0
    for first in range(0, total, _AT_ONCE):
        clear, kept = _flags(kinds, other_stride, first + tl.arange(0, _AT_ONCE), whole, total)
        clear_end, kept_end = clear_end + tl.sum(clear), kept_end + tl.sum(kept)
    tl.store(entries, clear_end)
    tl.store(entries + 1, kept_end)
    clear_done, kept_done = 0, 0
    for first in range(0, total, _AT_ONCE):
        block = first + tl.arange(0, _AT_ONCE)
        clear, kept = _flags(kinds, other_stride, block, whole, total)
        clear_before, kept_before = clear_done + tl.cumsum(clear, 0) - clear, kept_done + tl.cumsum(kept, 0) - kept
        place = tl.where(kept != 0, clear_end + kept_before - clear_before, kept_end + block - kept_before)
        tl.store(entries + 2 + tl.where(clear != 0, clear_before, place), block, block < total)
        clear_done, kept_done = clear_done + tl.sum(clear), kept_done + tl.sum(kept)
