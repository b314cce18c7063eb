"""A mask's summary: for each cell of 32 queries and 32 keys, whether it keeps any key, and whether it touches any.

    mask [..., Lq, Lk]    summary [..., Lq / 32, Lk / 32], int8    packed [..., Lk / 32, Lq], int32

It is made once for all the layers and kernels that read the mask. Each of those lists its own blocks from it.
A boolean mask is also packed, with a bit for each key that it keeps. The kernels then read only that.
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
def summarize(plan: LaunchPlan, buffers: list[Buffer], is_added: bool, inverted: bool) -> list[Buffer]:
    """One mask's summary, and unless it `is_added` its packed form. `inverted` is the step's.

    They have size 1 on the outer axes along which the mask repeats.
    """
    mask = View.of(buffers[0])
    outer, (queries, keys) = mask.distinct[:-2], mask.shape[-2:]
    rows, columns = triton.cdiv(queries, CELL), triton.cdiv(keys, CELL)
    summary = View.of(plan.empty((*outer, rows, columns), torch.int8))
    packed = None if is_added else View.of(plan.empty((*outer, columns, queries), torch.int32))
    results = [summary, packed] if packed else [summary]
    axes = Axes(outer, (mask, *results))
    grid = (axes.count * rows * triton.cdiv(columns, _CELLS_AT_ONCE.value),)
    tensors = axes.argument(mask), axes.unspecialized_argument(summary), packed and axes.unspecialized_argument(packed)
    settings = axes.sizes, queries, keys, cut_of(mask.dtype), inverted
    plan.launch(fusepass_attention_mask_summary, grid, *tensors, *settings)
    return [view.buffer for view in results]


@triton.jit
def _sums(numbers):
    """The sum of each cell's rows."""
    return tl.sum(tl.reshape(numbers.to(tl.int32), (_CELL, _CELLS_AT_ONCE, _CELL)), 2)


@triton.jit(do_not_specialize=["queries"])
def fusepass_attention_mask_summary(mask, summary, packed, sizes, queries, keys, cut, INVERTED: tl.constexpr):
    """Writes the entries of a few neighbouring cells. `packed` is None for an added mask."""
    WIDTH: tl.constexpr = _CELLS_AT_ONCE * _CELL
    rows, strips = tl.cdiv(queries, _CELL), tl.cdiv(keys, WIDTH)
    row, strip = (tl.program_id(0) // strips % rows).to(tl.int64), (tl.program_id(0) % strips).to(tl.int64)
    at = coordinates_in(tl.program_id(0) // strips // rows, sizes, len(sizes))
    source, target = matrix(mask, at, 1), matrix(summary, at, 1)
    i, j = row * _CELL + tl.arange(0, _CELL)[:, None], strip * WIDTH + tl.arange(0, WIDTH)[None, :]
    cells, inside = strip * _CELLS_AT_ONCE + tl.arange(0, _CELLS_AT_ONCE), (i < queries) & (j < keys)
    tile = tl.load(source.base + i * source.row_stride + j * source.column_stride, inside, 0)
    if packed is None:
        keeps, touches = _sums(inside & ~(tile.to(tl.float32) <= cut)) != 0, _sums(tile.to(tl.float32) != 0) != 0
    else:
        words = _sums(tl.where(inside & (tile != INVERTED), 1 << (tl.arange(0, WIDTH) % _CELL)[None, :], 0))
        base, stride, _ = matrix(packed, at, 1)
        tl.store(base + cells[None, :] * stride + i, words, (i < queries) & (cells[None, :] * _CELL < keys))
        left = tl.maximum(keys - cells * _CELL, 0)
        whole = ((1 << tl.minimum(left, _CELL)) - 1).to(tl.int32)  # the bits of the keys that exist
        keeps, touches = words != 0, (words != whole[None, :]) & (i < queries)
    counts = tl.sum(keeps.to(tl.int32) + (touches.to(tl.int32) << 16), 0)  # one sum counts both
    bits = tl.where(counts & 0xFFFF != 0, KEEPS, 0) | tl.where(counts >> 16 != 0, TOUCHES, 0)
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
