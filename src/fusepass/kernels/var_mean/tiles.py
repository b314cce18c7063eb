"""A program's tile, and the addresses of its elements. Counts and indices are in vectors along the fast axis."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def offset(index, axes):
    total = index * 0
    for at in tl.static_range(0, len(axes) - 1, 2):
        total += index % axes[at + 1] * axes[at]
        index //= axes[at + 1]
    return total + index * axes[len(axes) - 1]


@triton.jit
def tile_of(kept_count, reduced_count, span, P: tl.constexpr):
    """This program's split, its kept indices, the first of its reduced indices, and their end."""
    program = tl.program_id(0).to(tl.int64 if P.wide else tl.int32)
    across: tl.constexpr = P.kept if P.rows else P.kept // P.vector
    tiles = tl.cdiv(kept_count, across)
    first, split = program % tiles * across, program // tiles
    kept, reduced = tl.arange(0, P.kept), tl.arange(0, P.reduced)
    end = tl.minimum(split * span + span, reduced_count)
    if P.rows:
        return split, first + kept[:, None], split * span + (reduced // P.vector)[None, :], end
    else:
        return split, first + (kept // P.vector)[None, :], split * span + reduced[:, None], end


@triton.jit
def elements(vectors, P: tl.constexpr):
    if P.vector > 1:
        return vectors * P.vector + (tl.arange(0, vectors.shape[1]) % P.vector)[None, :]
    else:
        return vectors


@triton.jit
def addresses(tensor, vectors, P: tl.constexpr):
    pointers = tensor + elements(vectors, P)
    if P.vector == 1 and vectors.shape[1] > 1:
        # This lays neighbouring threads along the fast axis. Declared unaligned, they still load no vectors.
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 1)), (1, 2))
    return pointers


@triton.jit
def result_of(kept, P: tl.constexpr):
    """The flat index of the result that a kept index belongs to."""
    return kept if P.rows else elements(kept, P)
