"""A consumer's tiles of tokens: their layout for loads and stores, and their way into L2 and shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from fusepass.kernels.hopper.l2 import prefetch_line
from fusepass.kernels.hopper.layouts import lines, sums_layout, swizzled
from fusepass.kernels.mlp.hopper import config
from fusepass.kernels.mlp.tokens import load_tile, token_pointers
from fusepass.kernels.runtime.triton_compat import async_load, barrier

TOKENS = gl.constexpr(config.TOKENS)
LINES = gl.constexpr(lines(8))
SLICE = gl.constexpr(16)  # tokens of a tile that a warpgroup holds side by side in `LINES`
ONE_READER = gl.constexpr(config.Roles(0, 0, consumers=1))  # for a pipeline whose stages one warpgroup reads


@gluon.jit
def new_tile(dtype: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(dtype, [TOKENS, WIDTH], swizzled(dtype, WIDTH))


@gluon.jit
def indices(first, WIDTH: gl.constexpr, LAYOUT: gl.constexpr, ROWS: gl.constexpr = TOKENS):
    """The tokens from `first` on, and the channels."""
    return first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))


@gluon.jit
def in_lines(sums, like):
    """A product's sums in the layout for stores. They pass through shared memory in the dtype of `like`."""
    return gl.convert_layout(sums.to(like.dtype), LINES)


@gluon.jit
def prefetch(tensor, first, end, WIDTH: gl.constexpr, WARPS: gl.constexpr = 4):
    """Asks L2 for the tile from token `first` on. Two threads share a token."""
    thread = gl.arange(0, 2 * TOKENS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    pointers = token_pointers(tensor, gl.minimum(first + thread // 2, end - 1))
    LINE: gl.constexpr = 1024 // tensor.data.dtype.element_ty.primitive_bitwidth
    for at in gl.static_range(0, WIDTH, 2 * LINE):
        line = pointers + gl.minimum(at + thread % 2 * LINE, WIDTH - 1).to(gl.int64) * tensor.channel_stride
        prefetch_line(line)


@gluon.jit
def fetch(staged, tensor, first, count, WARPS: gl.constexpr = 4):
    """Starts the copy of the tile from token `first` on. Tokens past the `count` become zeros."""
    tokens, channels = indices(first, staged.shape[1], lines(128 // staged.dtype.primitive_bitwidth, WARPS))
    pointers = token_pointers(tensor, tokens)[:, None] + channels[None, :]
    async_load(staged, pointers, (tokens < count)[:, None])
    async_copy.commit_group()


@gluon.jit
def take(staged, tensor, following, count, LATER: gl.constexpr):
    """A fetched tile, once only `LATER` copies are pending. The `following` tile's copy then begins."""
    async_copy.wait_group(LATER)
    barrier()
    values = staged.load(sums_layout(staged.shape[1]))
    barrier()
    fetch(staged, tensor, following, count)
    return values


@gluon.jit
def load_slice(tensor, first, count, WIDTH: gl.constexpr):
    """The slice from token `first` on, with zeros past the `count`. No tensor gives a plain 0."""
    tokens, channels = indices(first, WIDTH, LINES, SLICE)
    return 0 if tensor is None else load_tile(tensor, tokens, tokens < count, channels, WIDTH, WIDTH)


@gluon.jit
def load_slices(tensor, first, count, WIDTH: gl.constexpr):
    """All of a tile's slices at once, so that their latencies overlap."""
    slices = ()
    for row in gl.static_range(0, TOKENS, SLICE):
        slices += (load_slice(tensor, first + row, count, WIDTH),)
    return slices
