"""y = residual + keep · scale · ((act(z Wuᵀ + bu) · v) Wdᵀ + bd) for a given v, as the portable `fusepass_mlp_fwd`.

This is attention's gate, which memory bounds. Its weights stay in shared memory, and each layer is one product.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma
from triton.language.extra.cuda import gdc_wait

from fusepass.kernels.hopper.layouts import columns_layout, left_layout, sums_layout, zeros
from fusepass.kernels.mlp.activation import activated
from fusepass.kernels.mlp.hopper.norm import normalized, read_parameters, stage_parameters
from fusepass.kernels.mlp.hopper.tiles import LINES, TOKENS, fetch, indices, new_tile, take
from fusepass.kernels.mlp.hopper.weights import fetch_resident
from fusepass.kernels.mlp.layers import load_keep, scaled
from fusepass.kernels.mlp.tokens import load_tile, store_rows


@gluon.jit
def _linear(left, right, biases, HAS_BIAS: gl.constexpr):
    """left · right + bias. The sums start from the bias, so that it is loaded before the product and not after it."""
    WIDTH: gl.constexpr = right.shape[1]
    sums = zeros(WIDTH)
    if HAS_BIAS:
        sums = gl.load(biases + gl.arange(0, WIDTH, columns_layout(WIDTH)))[None, :].broadcast_to(TOKENS, WIDTH)
    left = gl.convert_layout(left.to(right.dtype), left_layout(WIDTH), assert_trivial=True)
    return warpgroup_mma(left, right, sums, use_acc=HAS_BIAS)


@gluon.jit(do_not_specialize=["count"])
def fusepass_gate_fwd_sm90(
    x, eps, value, keep, residual, packed, table, out, count, ADDS_X: gl.constexpr, CFG: gl.constexpr
):
    """With `ADDS_X`, x is the residual. It then stays in registers, since it would have left L2 again."""
    C: gl.constexpr = CFG.dim
    H: gl.constexpr = CFG.hidden
    start, step = gl.program_id(0) * TOKENS, gl.num_programs(0) * TOKENS
    xs, values = new_tile(x.data.dtype.element_ty, C), new_tile(value.data.dtype.element_ty, H)
    fetch(xs, x, start, count)
    fetch(values, value, start, count)
    gdc_wait()
    up, down = fetch_resident(packed, H, C, 4), fetch_resident(packed + CFG.down_at, H, C, 4)
    parameters = stage_parameters(table, 4, CFG)
    async_copy.wait_group(0)
    fence_async_shared()
    for first in range(start, count, step):
        tokens, channels = indices(first, C, sums_layout(C))
        own_x = take(xs, x, first + step, count, 1)
        z = normalized(own_x, first, count, eps, read_parameters(parameters, sums_layout(C)), CFG)
        opened = activated(_linear(z, up.permute((1, 0)), table + CFG.biases_at, CFG.biases), CFG)[0]
        own_keep = load_keep(keep, tokens, tokens < count, channels, CFG)
        h = opened * take(values, value, first + step, count, 1)
        result = scaled(_linear(h, down, table + CFG.down_bias_at, CFG.has_down_bias), own_keep, table, channels, CFG)
        if ADDS_X:
            result += own_x
        elif residual is not None:
            result += load_tile(residual, tokens, tokens < count, channels, C, C)
        if out.dtype.element_ty != gl.float32:  # whose pairs already fill whole sectors
            result = gl.convert_layout(result.to(out.dtype.element_ty), LINES)
            tokens, channels = indices(first, C, LINES)
        store_rows(out, tokens, tokens < count, channels, result, C, C)
    async_copy.wait_group(0)
