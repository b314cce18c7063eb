"""A consumer's tiles of tokens: their layout for loads and stores, and their way into L2 and shared memory."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fusepass.kernels.hopper.layouts import sums_layout, swizzled
from fusepass.kernels.mlp.hopper import config
from fusepass.kernels.mlp.tokens import load_tile, token_pointers
from fusepass.kernels.runtime.triton_compat import async_load, barrier, reinterpret

TOKENS = gl.constexpr(config.TOKENS)
SLICE = gl.constexpr(16)  # tokens of a tile that a warpgroup holds side by side in `LINES`
SLICES = gl.constexpr(config.TOKENS // SLICE.value)
_SWIZZLE = gl.constexpr(64)  # a tile lies in shared memory as blocks of this many columns
_THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.constexpr_function
def lines(element_bits: int) -> Any:
    """A layout in which eight threads take 128 adjacent bytes of a token."""
    return gl.BlockedLayout([1, 128 // element_bits], [4, 8], [4, 1], [1, 0])


LINES = gl.constexpr(lines(16))


@gluon.jit
def new_tile(dtype: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [TOKENS, WIDTH], swizzled(dtype, WIDTH))


@gluon.jit
def indices(first, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """The tokens from `first` on, and the channels."""
    return first + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def in_lines(sums, like):
    """A product's sums in the layout for stores. They pass through shared memory in the dtype of `like`."""
    return gl.convert_layout(sums.to(like.dtype), LINES)


@gluon.jit
def prefetch(tensor, first, end, WIDTH: gl.constexpr):
    """Asks L2 for the tile from token `first` on. Two threads share a token."""
    thread = gl.arange(0, 2 * TOKENS, _THREADS)
    pointers = token_pointers(tensor, gl.minimum(first + thread // 2, end - 1))
    LINE: gl.constexpr = 1024 // tensor.data.dtype.element_ty.primitive_bitwidth
    for at in gl.static_range(0, WIDTH, 2 * LINE):
        line = pointers + gl.minimum(at + thread % 2 * LINE, WIDTH - 1).to(gl.int64) * tensor.channel_stride
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [line], gl.int32, False, 1)


@gluon.jit
def fetch(staged, tensor, first, count, channel):
    """Starts the copy of the tile from token `first` and this `channel` on. Tokens past the `count` become zeros."""
    tokens, channels = indices(first, staged.shape[1], lines(staged.dtype.primitive_bitwidth))
    pointers = token_pointers(tensor, tokens)[:, None] + (channel + channels)[None, :]
    async_load(staged, pointers, (tokens < count)[:, None])
    async_copy.commit_group()


@gluon.jit
def take(staged, tensor, following, count, channel, LATER: gl.constexpr):
    """A fetched tile, once only `LATER` copies are pending. The `following` tile's copy then begins."""
    async_copy.wait_group(LATER)
    barrier()
    values = staged.load(sums_layout(staged.shape[1]))
    barrier()
    fetch(staged, tensor, following, count, channel)
    return values


@gluon.jit
def slice_tokens(first, n):
    return first + n * SLICE + gl.arange(0, SLICE, gl.SliceLayout(1, LINES))


@gluon.jit
def load_slice(tensor, first, n, end, channels):
    """One slice of the tile from token `first` on, or zeros past its end. No tensor gives a plain 0."""
    values, tokens = 0, slice_tokens(first, n)
    if tensor is not None:
        values = load_tile(
            tensor, tokens, (tokens < end) & (n < SLICES), channels, channels.shape[0], channels.shape[0]
        )
    return values


@gluon.jit
def _blocks(tile):
    """A tile in shared memory as [column blocks · SLICES, SLICE, 64]."""
    return reinterpret(tile, tile.dtype, [tile.shape[1] // _SWIZZLE * SLICES, SLICE, _SWIZZLE], tile.layout)


@gluon.jit
def write_slice(tile, n, values):
    blocks = (values.to(tile.dtype),)
    if tile.shape[1] > _SWIZZLE:
        blocks = blocks[0].reshape(SLICE, 2, _SWIZZLE).permute(0, 2, 1).split()
    for at in gl.static_range(len(blocks)):
        _blocks(tile).index(at * SLICES + n).store(blocks[at])


@gluon.jit
def read_slice(tile, n):
    values = _blocks(tile).index(n).load(LINES)
    if tile.shape[1] > _SWIZZLE:
        both = gl.join(values, _blocks(tile).index(SLICES + n).load(LINES))
        values = gl.convert_layout(both.permute(0, 2, 1).reshape(SLICE, 2 * _SWIZZLE), LINES, assert_trivial=True)
    return values
