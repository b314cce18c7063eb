"""The backward of attention's gate in one pass: x's and v's gradients, and each program's sums for the parameters'.

The weights stay in shared memory. Their sums take half of the registers of two warpgroups, so these share one tile of
tokens: each has half of a product's channels, and half of the tokens in the norm. C and H are 128.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper.layouts import new_tiles
from fusepass.kernels.mlp.activation import activated, through_activation
from fusepass.kernels.mlp.hopper.norm import norm_backward, normalized, read_parameters, stage_parameters
from fusepass.kernels.mlp.hopper.shares import new_ones, store_matrix, store_token_sums, store_vector
from fusepass.kernels.mlp.hopper.tiles import TOKENS, fetch, indices, prefetch
from fusepass.kernels.mlp.hopper.weights import fetch_resident
from fusepass.kernels.mlp.layers import kept, with_bias
from fusepass.kernels.mlp.tokens import store_tile
from fusepass.kernels.runtime.triton_compat import barrier

_C, _WARPS = gl.constexpr(128), gl.constexpr(8)
_SLICE = gl.constexpr(16)  # tokens that go through the norm side by side
_LINES = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [8, 1], [1, 0]))  # of a slice
_HALVES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 64, 16]))  # of a tile's product


@gluon.jit
def _new_sums(COLUMNS: gl.constexpr):
    return gl.full((_C, COLUMNS), 0.0, gl.float32, gl.NVMMADistributedLayout([3, 0], [8, 1], [16, COLUMNS, 16]))


@gluon.jit
def _read(tile, ROW: gl.constexpr):
    return tile.slice(ROW, _SLICE).load(_LINES)


@gluon.jit
def _start_product(tile, weights):
    return warpgroup_mma(tile, weights, gl.full((TOKENS, _C), 0.0, gl.float32, _HALVES), use_acc=False, is_async=True)


@gluon.jit
def _stage_inputs(z, d_update, x, eps, dy, keep, table, parameters, first, count, CFG: gl.constexpr):
    """Fills the tile z, and d_update unless dy is None."""
    parameters, normed, gradients = read_parameters(parameters, _LINES), (), ()
    for row in gl.static_range(0, TOKENS, _SLICE):
        normed += (normalized(_read(x, row), first + row, count, eps, parameters, CFG).to(z.dtype),)
        if dy is not None:
            tokens, channels = indices(first + row, _C, _LINES, _SLICE)
            gradients += (kept(_read(dy, row), keep, tokens, tokens < count, table, channels, CFG).to(z.dtype),)
    for n in gl.static_range(len(normed)):
        z.slice(n * _SLICE, _SLICE).store(normed[n])
        if dy is not None:
            d_update.slice(n * _SLICE, _SLICE).store(gradients[n])
    fence_async_shared()
    barrier()


@gluon.jit
def _hidden_backward(z, d_update, up, down, table, values, du, dv, LATER: gl.constexpr, CFG: gl.constexpr):
    """Fills du and dv. h takes the place of the `values`, which have arrived once only `LATER` copies are pending."""
    pending = _start_product(z, up.permute((1, 0))), _start_product(d_update, down.permute((1, 0)))
    async_copy.wait_group(LATER)
    barrier()
    v = values.load(_HALVES)
    u, dh = warpgroup_mma_wait(0, pending)
    opened, slope = activated(with_bias(u, table, gl.arange(0, _C, gl.SliceLayout(0, _HALVES)), CFG), CFG)
    values.store((opened * v).to(values.dtype))
    dv.store((dh * opened).to(dv.dtype))
    du.store(through_activation(dh * v, slope, CFG).to(du.dtype))
    fence_async_shared()
    barrier()


@gluon.jit(do_not_specialize=["count"])
def fusepass_gate_bwd_sm90(
    x, eps, value, keep, dy, packed, table, dx, d_value, shares, count, ADDS_DY: gl.constexpr, CFG: gl.constexpr
):
    """x and dy stay in shared memory to a tile's end. In float32 only one stage fits, and the next tile waits in L2."""
    dtype: gl.constexpr = packed.dtype.element_ty
    x_dtype: gl.constexpr = x.data.dtype.element_ty
    dy_dtype: gl.constexpr = dy.data.dtype.element_ty
    STAGES: gl.constexpr = 2 if x_dtype == dtype and dy_dtype == dtype else 1
    CHANGES_DY: gl.constexpr = keep is not None or CFG.has_scale or dy_dtype != dtype
    xs, dys, singles = new_tiles(x_dtype, STAGES, TOKENS, _C), new_tiles(dy_dtype, STAGES, TOKENS, _C), ()
    for _ in gl.static_range(5 if CHANGES_DY else 4):  # v and then h; z; du; dv and then dz; perhaps d_update
        singles += (new_tiles(dtype, 1, TOKENS, _C),)
    norm_sums = gl.allocate_shared_memory(gl.float32, [2, _SLICE, _C], gl.SwizzledSharedLayout(4, 1, 2, [1, 0]))
    for n in gl.static_range(2):
        norm_sums.index(n).store(gl.full((_SLICE, _C), 0.0, gl.float32, _LINES))
    if CFG.biases or CFG.has_down_bias:
        ones = new_ones(dtype, _WARPS)
    of_up, of_down, of_up_bias, of_down_bias = _new_sums(_C), _new_sums(_C), _new_sums(8), _new_sums(8)

    start, step, done = gl.program_id(0) * TOKENS, gl.num_programs(0) * TOKENS, 0
    gdc_wait()
    up, down = fetch_resident(packed, _C, _C, _WARPS), fetch_resident(packed + CFG.down_at, _C, _C, _WARPS)
    for early in gl.static_range(STAGES):
        fetch(xs.index(early), x, start + early * step, count, _WARPS)
        fetch(dys.index(early), dy, start + early * step, count, _WARPS)
        if early == 0:
            fetch(singles[0].index(0), value, start, count, _WARPS)
    parameters = stage_parameters(table, _WARPS, CFG)
    for first in range(start, count, step):
        zero = done >> 30  # the compiler cannot know that. It would work out every address once, and spill them
        h, z = singles[0].index(zero), singles[1].index(zero)
        du, passing = singles[2].index(zero), singles[3].index(zero)
        own_x, own_dy = xs.index(done % STAGES), dys.index(done % STAGES)
        d_update = singles[-1].index(zero) if CHANGES_DY else own_dy
        if STAGES == 1:
            prefetch(x, first + step, count, _C, _WARPS)
            prefetch(dy, first + step, count, _C, _WARPS)
        async_copy.wait_group(2 * STAGES - 1)
        barrier()
        to_change = own_dy if CHANGES_DY else None
        _stage_inputs(z, d_update, own_x, eps, to_change, keep, table, parameters, first, count, CFG)
        _hidden_backward(z, d_update, up, down, table, h, du, passing, 2 * STAGES - 2, CFG)

        dz = _start_product(du, up)
        if d_value is not None:
            for row in gl.static_range(0, TOKENS, _SLICE):
                tokens, channels = indices(first + row, _C, _LINES, _SLICE)
                store_tile(d_value, tokens, tokens < count, channels, _read(passing, row), _C, _C)
        dz = warpgroup_mma_wait(0, (dz,))
        of_up = warpgroup_mma(du.permute((1, 0)), z, of_up, is_async=True)
        of_down = warpgroup_mma(d_update.permute((1, 0)), h, of_down, is_async=True)
        passing.store(dz.to(dtype))
        barrier()
        sums = norm_sums.index(0).load(_LINES), norm_sums.index(1).load(_LINES)
        own_parameters = read_parameters(parameters, _LINES)
        for row in gl.static_range(0, TOKENS, _SLICE):
            own_dz, added = _read(passing, row), _read(own_dy, row) if ADDS_DY else None
            sums = norm_backward(
                own_dz, _read(own_x, row), added, sums, eps, own_parameters, dx, None, first + row, count, CFG
            )
        for n in gl.static_range(2):
            norm_sums.index(n).store(sums[n])
        of_up, of_down = warpgroup_mma_wait(0, (of_up, of_down))
        if CFG.biases:
            of_up_bias = warpgroup_mma(du.permute((1, 0)), ones, of_up_bias)
        if CFG.has_down_bias:
            of_down_bias = warpgroup_mma(d_update.permute((1, 0)), ones, of_down_bias)

        barrier()
        if STAGES == 2:  # the copies go in the order in which they are needed
            fetch(h, value, first + step, count, _WARPS)
        fetch(own_x, x, first + STAGES * step, count, _WARPS)
        fetch(own_dy, dy, first + STAGES * step, count, _WARPS)
        if STAGES == 1:
            fetch(h, value, first + step, count, _WARPS)
        done += 1
    async_copy.wait_group(0)
    barrier()

    share = shares + gl.program_id(0) * CFG.share_size
    store_matrix(share, of_up, _C, 1)
    store_matrix(share + CFG.down_at, of_down, _C, 1)
    for n in gl.static_range(2):
        store_vector(share + CFG.part_size + n * _C, gl.sum(norm_sums.index(n).load(_LINES), 0))
    if CFG.biases:
        store_token_sums(share + CFG.part_size + CFG.biases_at, of_up_bias)
    if CFG.has_down_bias:
        store_token_sums(share + CFG.part_size + CFG.down_bias_at, of_down_bias)
