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
    """`launch_summary` as an op of its own."""
    return [view.buffer for view in launch_summary(plan, View.of(buffers[0]), is_added, inverted)]


def launch_summary(plan: LaunchPlan, mask: View, is_added: bool, inverted: bool) -> list[View]:
    """One mask's summary, and unless it `is_added` its packed form. `inverted` is the step's.

    They have size 1 on the outer axes along which the mask repeats.
    """
    outer, (queries, keys) = mask.distinct[:-2], mask.shape[-2:]
    rows, columns = triton.cdiv(queries, CELL), triton.cdiv(keys, CELL)
    summary = View.of(plan.empty((*outer, rows, columns), torch.int8))
    packed = None if is_added else View.of(plan.empty((*outer, columns, queries), torch.int32))
    results = [summary, packed] if packed else [summary]
    axes = Axes(outer, (mask, *results))
    grid = (axes.count * rows * triton.cdiv(columns, _CELLS_AT_ONCE.value),)
    tensors = axes.argument(mask), axes.unspecialized_argument(summary), packed and axes.unspecialized_argument(packed)
    *strides, last = mask.strides
    is_aligned = last == 1 and plan.is_aligned(mask.buffer) and not any(number % 16 for number in (*strides, keys))
    in_fours = is_aligned and not is_added
    settings = axes.sizes, queries, keys, cut_of(mask.dtype), inverted, in_fours
    plan.launch(fusepass_attention_mask_summary, grid, *tensors, *settings, num_warps=2 if in_fours else 4)
    return results


@triton.jit
def _sums(numbers):
    """The sum of each cell's rows."""
    return tl.sum(tl.reshape(numbers.to(tl.int32), (_CELL, _CELLS_AT_ONCE, numbers.shape[1] // _CELLS_AT_ONCE)), 2)


@triton.jit
def _pack_in_fours(source, i, strip, queries, keys):
    """The bits of a strip of booleans with aligned rows. It takes four at a time, to keep up with the memory."""
    FOURS: tl.constexpr = _CELLS_AT_ONCE * _CELL // 4
    place = tl.arange(0, FOURS)[None, :]
    j = strip * FOURS + place
    pointers = source.base.to(tl.pointer_type(tl.uint32)) + i * (source.row_stride // 4) + j
    fours = tl.load(pointers, (i < queries) & (j < keys // 4), 0)
    tops = (((fours & 0x7F7F7F7F) + 0x7F7F7F7F) | fours) & 0x80808080  # the top bit of each byte that is not 0
    return _sums((tops * 0x00204081 >> 28) << (place * 4 % _CELL))  # the product has those in its own top four


@triton.jit(do_not_specialize=["queries"])
def fusepass_attention_mask_summary(
    mask, summary, packed, sizes, queries, keys, cut, INVERTED: tl.constexpr, IN_FOURS: tl.constexpr
):
    """Writes the entries of a few neighbouring cells. `packed` is None for an added mask."""
    WIDTH: tl.constexpr = _CELLS_AT_ONCE * _CELL
    rows, strips = tl.cdiv(queries, _CELL), tl.cdiv(keys, WIDTH)
    row, strip = (tl.program_id(0) // strips % rows).to(tl.int64), (tl.program_id(0) % strips).to(tl.int64)
    at = coordinates_in(tl.program_id(0) // strips // rows, sizes, len(sizes))
    source, target = matrix(mask, at, 1), matrix(summary, at, 1)
    i, j = row * _CELL + tl.arange(0, _CELL)[:, None], strip * WIDTH + tl.arange(0, WIDTH)[None, :]
    cells, inside = strip * _CELLS_AT_ONCE + tl.arange(0, _CELLS_AT_ONCE), (i < queries) & (j < keys)
    if not IN_FOURS:
        tile = tl.load(source.base + i * source.row_stride + j * source.column_stride, inside, 0)
    if packed is None:
        keeps, touches = _sums(inside & ~(tile.to(tl.float32) <= cut)) != 0, _sums(tile.to(tl.float32) != 0) != 0
    else:
        if IN_FOURS:
            words = _pack_in_fours(source, i, strip, queries, keys)
        else:
            words = _sums(tl.where(tile != 0, 1 << (tl.arange(0, WIDTH) % _CELL)[None, :], 0))
        left = tl.minimum(tl.maximum(keys - cells * _CELL, 0), _CELL)
        whole = tl.where(i < queries, ((1 << left) - 1).to(tl.int32)[None, :], 0)  # the bits of the scores that exist
        if INVERTED:
            words ^= whole
        base, stride, _ = matrix(packed, at, 1)
        tl.store(base + cells[None, :] * stride + i, words, (i < queries) & (cells[None, :] * _CELL < keys))
        keeps, touches = words != 0, words != whole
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
