"""A program's tile, and the addresses of its elements. Counts and indices are in vectors along the fast axis."""

import triton
import triton.language as tl


@triton.jit
def offset(index, axes):
    """The offset of a flat index. `axes` holds strides and sizes in turns, from the fastest."""
    total = index * 0
    for at in tl.static_range(0, len(axes) - 1, 2):
        total += index % axes[at + 1] * axes[at]
        index //= axes[at + 1]
    return total + index * axes[len(axes) - 1]


@triton.jit
def tile_of(extent, config: tl.constexpr):
    """This program's split, its kept indices, the first of its reduced indices, and their end."""
    program = tl.program_id(0).to(tl.int64 if config.wide else tl.int32)
    across: tl.constexpr = config.kept if config.rows else config.kept // config.vector
    tiles = tl.cdiv(extent.kept, across)
    first, split = program % tiles * across, program // tiles
    kept, reduced = tl.arange(0, config.kept), tl.arange(0, config.reduced)
    end = tl.minimum(split * extent.span + extent.span, extent.reduced)
    if config.rows:
        return split, first + kept[:, None], split * extent.span + (reduced // config.vector)[None, :], end
    else:
        return split, first + (kept // config.vector)[None, :], split * extent.span + reduced[:, None], end


@triton.jit
def _elements(vectors, config: tl.constexpr):
    if config.vector > 1:
        vectors = vectors * config.vector + (tl.arange(0, vectors.shape[1]) % config.vector)[None, :]
    return vectors


@triton.jit
def addresses(tensor, vectors, config: tl.constexpr):
    """The pointers of a tile, given the offset of each element's vector."""
    pointers = tensor + _elements(vectors, config)
    if config.vector == 1 and vectors.shape[1] > 1:
        # This lays neighbouring threads along the fast axis. Declared unaligned, they still load no vectors.
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 1)), (1, 2))
    return pointers


@triton.jit
def result_of(kept, config: tl.constexpr):
    """The flat index of the result that a kept index belongs to."""
    return kept if config.rows else _elements(kept, config)
