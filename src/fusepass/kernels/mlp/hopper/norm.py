"""The norm and its backward, for any number of tokens from `first` on, in any layout."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fusepass.kernels.mlp.hopper.tiles import indices
from fusepass.kernels.mlp.norm import affine, standardized, through_norm
from fusepass.kernels.mlp.tokens import store_rows, store_tile


@gluon.jit
def stage_parameters(table, WARPS: gl.constexpr, CFG: gl.constexpr):
    """Copies the norm's weight and bias to shared memory, where no load waits behind a tile's copy."""
    channels, vectors = gl.arange(0, CFG.dim, gl.BlockedLayout([1], [32], [WARPS], [0])), ()
    for n in gl.static_range(2):
        values = gl.load(table + n * CFG.dim + channels)
        vectors += (gl.allocate_shared_memory(gl.float32, [CFG.dim], gl.SwizzledSharedLayout(1, 1, 1, [0]), values),)
    return vectors


@gluon.jit
def read_parameters(staged, LAYOUT: gl.constexpr):
    """The weight and the bias as rows, for tiles of this layout."""
    return staged[0].load(gl.SliceLayout(0, LAYOUT))[None, :], staged[1].load(gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def normalized(x, first, count, eps, parameters, CFG: gl.constexpr):
    """z, in fp32."""
    tokens, channels = indices(first, CFG.dim, gl.constexpr(x.type.layout), x.shape[0])
    return affine(standardized(x, tokens < count, channels, eps, CFG)[0], parameters, CFG)


@gluon.jit
def norm_backward(dz, x, added, sums, eps, parameters, dx, zs, first, count, CFG: gl.constexpr):
    """Stores x's gradient plus `added`, and z, where those are not None. Gives the weight's and the bias's `sums`."""
    C: gl.constexpr = CFG.dim
    tokens, channels = indices(first, C, gl.constexpr(x.type.layout), x.shape[0])
    normed, factor = standardized(x, tokens < count, channels, eps, CFG)
    dz = dz.to(gl.float32)
    if zs is not None:
        store_rows(zs, tokens, tokens < count, channels, affine(normed, parameters, CFG), C, C)
    if dx is not None:
        gradient = through_norm(dz, normed, factor, parameters, CFG)
        store_tile(dx, tokens, tokens < count, channels, gradient if added is None else gradient + added, C, C)
    return sums[0] + dz * normed, sums[1] + dz
