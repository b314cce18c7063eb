"""Layers whose weights stay in shared memory, as [blocks, ROWS, width], and their products with a tile of tokens.

Tokens are the rows of the products, so that four threads hold a whole token, and one product's result goes from the
registers into the next.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from fusepass.kernels.hopper.layouts import left_layout, zeros
from fusepass.kernels.runtime.triton_compat import barrier
from fusepass.kernels.trimul.hopper.layouts import SWIZZLED, as_weights, in_spread_order, load_words
from fusepass.kernels.trimul.mma import ROWS


@gluon.jit
def new_layer(weights, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return gl.allocate_shared_memory(weights.dtype.element_ty, [HEIGHT // ROWS, ROWS, WIDTH], SWIZZLED)


@gluon.jit
def new_ready(GROUPS: gl.constexpr):
    """The barrier for `share_weights`."""
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, GROUPS)
    return ready


@gluon.jit
def keep_weights(
    layer, weights, GROUP: gl.constexpr, GROUPS: gl.constexpr, ROW_RUN: gl.constexpr, COLUMN_RUN: gl.constexpr
):
    """Puts one warpgroup's share of a `layer` in shared memory, in `spread` order. A run of 2 is the plain order."""
    WIDTH: gl.constexpr = layer.shape[2]
    for block in gl.static_range(GROUP, gl.constexpr(layer.shape[0]), GROUPS):
        rows = in_spread_order(as_weights(load_words(weights + block * ROWS * WIDTH, WIDTH), layer), COLUMN_RUN)
        layer.index(block).store(in_spread_order(rows.permute(1, 0), ROW_RUN).permute(1, 0))


@gluon.jit
def share_weights(ready):
    """Waits until every warpgroup's share of the weights is there."""
    fence_async_shared()
    barrier()
    mbarrier.arrive(ready)
    mbarrier.wait(ready, 0)


@gluon.jit
def as_operand(tile, layer, RUN: gl.constexpr):
    """A tile of [channels, tokens], laid out `in_runs`, as a left operand."""
    operand = in_spread_order(tile.to(layer.dtype).permute(1, 0), RUN)
    return gl.convert_layout(operand, left_layout(ROWS), assert_trivial=True)


@gluon.jit
def start_product(operand, layer, block):
    """Starts one block of a layer: [tokens, ROWS]."""
    return warpgroup_mma(operand, layer.index(block).permute((1, 0)), zeros(ROWS), use_acc=False, is_async=True)


@gluon.jit
def start_backward(total, gradient, layer, block, RUN: gl.constexpr):
    """Starts to add one block's share to the gradient of a layer's input. Gives what `warpgroup_mma_wait` takes."""
    operand = in_spread_order(gradient.permute(1, 0), RUN)
    operand = gl.convert_layout(operand, left_layout(layer.shape[2]), assert_trivial=True)
    return warpgroup_mma(operand, layer.index(block), total, is_async=True), operand
