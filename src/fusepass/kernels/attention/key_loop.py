"""The key loop: which blocks a program visits, and in what order.

A program owns a block of queries and loops over the keys, or the other way round. Its blocks are in three runs:
clear ones, which no mask touches; edges; and removed ones. A mask removes a key only in rows that keep another, so
the last run is visited only for fully masked rows: those whose highest score is itself as low as a masked one.
All rows count as such if a masked score may be lifted higher than that, which `lifting.py` works out.

Bands give the runs by arithmetic. For masks that are data, `block_mask.py` lists them. The clear blocks are
neighbours either way: loads whose addresses come from a list are pipelined only half as deep.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fusepass.kernels.attention.tiles import matrix


class BlockInfo(NamedTuple):
    """Where a program's three runs end in its loop, and what `block_at` needs to find their blocks."""

    clear_end: Any
    edge_end: Any
    end: Any
    listed: Any  # with a block mask: points to the blocks
    first_in_band: Any  # with a band
    first_clear: Any


class BandBlocks(NamedTuple):
    """The range of blocks that a band reaches, and the whole ones among them that lie inside it."""

    first: Any
    end: Any
    first_clear: Any
    clear_count: Any


@triton.jit
def _within(position, count):
    return tl.minimum(tl.maximum(position, 0), count)


@triton.jit
def band_blocks(own, own_length, count, lower, upper, OWN: tl.constexpr, OTHER: tl.constexpr):
    """The `BandBlocks` among `count` positions, for the block `own`. The limits are of a position − an own one."""
    first = own * OWN
    last = tl.minimum(first + OWN, own_length) - 1
    first_in_band = _within(first + lower, count) // OTHER
    end = tl.maximum(tl.cdiv(_within(last + upper + 1, count), OTHER), first_in_band)
    first_clear = tl.cdiv(_within(last + lower, count), OTHER)
    clear_count = tl.maximum(_within(first + upper + 1, count) // OTHER - first_clear, 0)
    return BandBlocks(first_in_band, end, first_clear, clear_count)


@triton.jit
def block_info(own, block_lists, at, info, OVER_KEYS: tl.constexpr, C: tl.constexpr):
    """The `BlockInfo` of the program that owns the block `own`."""
    OWN: tl.constexpr = C.block_q if OVER_KEYS else C.block_k
    OTHER: tl.constexpr = C.block_k if OVER_KEYS else C.block_q
    count = info.keys if OVER_KEYS else info.queries
    total = tl.cdiv(count, OTHER)
    listed, first_in_band, first_clear = 0, 0, 0
    if C.listed:
        lists = matrix(block_lists, at, 1)
        entries = lists.base + own.to(tl.int64) * lists.row_stride
        clear_end, edge_end, listed = tl.load(entries), tl.load(entries + 1), entries + 2
        first_clear = tl.load(listed)
    elif C.banded:
        lower = info.lower if OVER_KEYS else -info.upper
        upper = info.upper if OVER_KEYS else -info.lower
        band = band_blocks(own, info.queries if OVER_KEYS else info.keys, count, lower, upper, OWN, OTHER)
        first_in_band, first_clear = band.first, band.first_clear
        clear_end, edge_end = band.clear_count, band.end - band.first
    else:
        clear_end, edge_end = count // OTHER, total
    return BlockInfo(clear_end if C.has_clear else 0, edge_end, total, listed, first_in_band, first_clear)


@triton.jit
def expect_clear(blocks, C: tl.constexpr):
    """Tells the compiler that the clear run is not empty, where no mask can empty it.

    If a kernel's only loop might not run at all, ptxas makes each of its tensor-core instructions wait.
    """
    if not (C.banded or C.listed):
        tl.assume(blocks.clear_end > 0)


@triton.jit
def block_at(blocks, n, CLEAR: tl.constexpr, C: tl.constexpr):
    """The block that the loop visits in its iteration `n`."""
    block = n
    if CLEAR:
        block = blocks.first_clear + n
    elif C.listed:
        block = tl.load(blocks.listed + n)
    elif C.banded:  # over the clear run, and round the end to the blocks before the band
        block = blocks.first_in_band + n - blocks.clear_end
        block = tl.where(block >= blocks.first_clear, block + blocks.clear_end, block)
        block = tl.where(block >= blocks.end, block - blocks.end, block)
    return block
