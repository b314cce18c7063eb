"""Copies a bias into the other memory order, tile by tile. torch's own copy reads one element of each sector."""

import triton
import triton.language as tl

TILE = 64


@triton.jit
def fusepass_attention_transpose_bias(source, target, sizes, rows, columns, TILE: tl.constexpr):
    """Copies one tile of a bias between two layouts. Each is (pointer, *outer strides, row stride, column stride)."""
    down, across = tl.cdiv(rows, TILE), tl.cdiv(columns, TILE)
    program = tl.program_id(0)
    i = (program % down * TILE + tl.arange(0, TILE)).to(tl.int64)[:, None]
    j = (program // down % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    outer, origin, destination = program // (down * across), source[0], target[0]
    for axis in tl.static_range(len(sizes) - 1, -1, -1):
        at, outer = (outer % sizes[axis]).to(tl.int64), outer // sizes[axis]
        origin, destination = origin + at * source[1 + axis], destination + at * target[1 + axis]
    inside = (i < rows) & (j < columns)
    tile = tl.load(origin + i * source[len(sizes) + 1] + j * source[len(sizes) + 2], inside)
    tl.store(destination + i * target[len(sizes) + 1] + j * target[len(sizes) + 2], tile, inside)
