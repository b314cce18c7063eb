"""A mask's summary: for each cell of 32 queries and 32 keys, whether it keeps any key, and whether it touches any.

    mask [..., Lq, Lk], boolean or added    summary [..., Lq / 32, Lk / 32], int8

It is made once for all the layers and kernels that read the mask. Each of those lists its own blocks from it.
"""

import torch
import triton
import triton.language as tl

from fusepass.kernels.attention.call import Axes, View
from fusepass.kernels.attention.spec import BELOW_ANY_PRODUCT, CELL, MASKED_OUT
from fusepass.kernels.attention.tiles import coordinates_in, matrix
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned

# An entry's bits. A true element keeps a key, and so does a bias above its cut. A false one touches it, and so does a
# bias that is not 0.
KEEPS, TOUCHES = tl.constexpr(1), tl.constexpr(2)
_CELL, _CELLS_AT_ONCE = tl.constexpr(CELL), tl.constexpr(8)


def cut_of(dtype: torch.dtype) -> float:
    """The highest value by which a bias of this dtype masks a key out."""
    return MASKED_OUT if dtype == torch.float16 else BELOW_ANY_PRODUCT


@planned
def summarize(plan: LaunchPlan, buffers: list[Buffer], inverted: bool) -> Buffer:
    """The summary of one mask, with size 1 on the outer axes along which that repeats. `inverted` is the step's."""
    mask = View.of(buffers[0])
    outer, (queries, keys) = mask.distinct[:-2], mask.shape[-2:]
    rows, columns = triton.cdiv(queries, CELL), triton.cdiv(keys, CELL)
    summary = View.of(plan.empty((*outer, rows, columns), torch.int8))
    axes = Axes(outer, (mask, summary))
    grid = (axes.count * rows * triton.cdiv(columns, _CELLS_AT_ONCE.value),)
    tensors = axes.argument(mask), axes.unspecialized_argument(summary)
    plan.launch(
        fusepass_attention_mask_summary, grid, *tensors, axes.sizes, queries, keys, cut_of(mask.dtype), inverted
    )
    return summary.buffer


@triton.jit(do_not_specialize=["queries"])
def fusepass_attention_mask_summary(mask, summary, sizes, queries, keys, cut, INVERTED: tl.constexpr):
    """Writes the entries of a few neighbouring cells."""
    WIDTH: tl.constexpr = _CELLS_AT_ONCE * _CELL
    rows, strips = tl.cdiv(queries, _CELL), tl.cdiv(keys, WIDTH)
    row, strip = (tl.program_id(0) // strips % rows).to(tl.int64), (tl.program_id(0) % strips).to(tl.int64)
    at = coordinates_in(tl.program_id(0) // strips // rows, sizes, len(sizes))
    source, target = matrix(mask, at, 1), matrix(summary, at, 1)
    i, j = row * _CELL + tl.arange(0, _CELL)[:, None], strip * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (i < queries) & (j < keys)
    tile = tl.load(source.base + i * source.row_stride + j * source.column_stride, inside, 0)
    if tile.dtype.is_floating():
        keeps, touches = ~(tile.to(tl.float32) <= cut), tile.to(tl.float32) != 0
    else:
        keeps, touches = tile != INVERTED, tile == INVERTED
    counts = tl.where(inside, keeps.to(tl.int32) + (touches.to(tl.int32) << 16), 0)  # one sum counts both
    counts = tl.sum(tl.sum(tl.reshape(counts, (_CELL, _CELLS_AT_ONCE, _CELL)), 2), 0)
    bits = tl.where(counts & 0xFFFF != 0, KEEPS, 0) | tl.where(counts >> 16 != 0, TOUCHES, 0)
    cells = strip * _CELLS_AT_ONCE + tl.arange(0, _CELLS_AT_ONCE)
    tl.store(target.base + row * target.row_stride + cells, bits.to(tl.int8), cells * _CELL < keys)


@triton.jit
def bits_of(summary, at, own_length, other_length, own, blocks, OWN: tl.constexpr, OTHER: tl.constexpr):
    """The bits of all the cells that each tile meets: that of the block `own` with one of `blocks`.

    The first has `OWN` positions along the summary's rows, and the others have `OTHER` along its columns.
    """
    base, row_stride, column_stride = matrix(summary, at, 1)
    rows, columns = tl.cdiv(own_length, _CELL), tl.cdiv(other_length, _CELL)
    bits = tl.zeros_like(blocks)
    for down in tl.static_range((OWN + _CELL - 1) // _CELL):
        for across in tl.static_range((OTHER + _CELL - 1) // _CELL):
            row, column = own.to(tl.int64) * OWN // _CELL + down, blocks.to(tl.int64) * OTHER // _CELL + across
            bits |= tl.load(base + row * row_stride + column * column_stride, (row < rows) & (column < columns), 0)
    return bits
