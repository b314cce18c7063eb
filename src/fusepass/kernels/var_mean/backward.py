"""The backward kernel and its launch: dx = (x − mean) · slope + level, with one of each for every result."""

from __future__ import annotations

import triton
import triton.language as tl

from fusepass.kernels.program import Buffer, Program, programmed
from fusepass.kernels.var_mean import plan
from fusepass.kernels.var_mean.tiles import addresses, offset, result_of, tile_of
from fusepass.strides import dense_strides, order_of
from fusepass.var_mean_form import Form


@triton.jit(do_not_specialize=["kept_count", "reduced_count", "span"])
def spread_back(
    dx, x, mean, slope, level, x_kept, x_reduced, dx_kept, dx_reduced, places, kept_count, reduced_count, span,
    P: tl.constexpr,
):  # fmt: skip
    _, kept, reduced, end = tile_of(kept_count, reduced_count, span, P)
    live = kept < kept_count
    place, inside = offset(result_of(kept, P), places), live & (reduced < end)
    values = tl.load(addresses(x, offset(kept, x_kept) + offset(reduced, x_reduced), P), inside).to(tl.float32)
    gradient = (values - tl.load(mean + place, live)) * tl.load(slope + place, live) + tl.load(level + place, live)
    tl.store(addresses(dx, offset(kept, dx_kept) + offset(reduced, dx_reduced), P), gradient, inside)


@programmed
def backward(program: Program, buffers: list[Buffer], form: Form) -> Buffer:
    """The buffers are x, then the mean, the slope and the level in fp32."""
    x, *others = buffers
    dx = program.empty(x.shape, x.meta.dtype, dense_strides(x.shape, order_of(x.strides)))
    if x.meta.numel():
        walk = plan.walk([x, dx], form.dims, program.processors, writes=True)
        numbers = *walk.indices(0), *walk.indices(1), walk.places, *walk.counts, walk.span
        others = [program.contiguous(buffer) for buffer in others]
        program.launch(spread_back, [walk.programs], dx, x, *others, *numbers, walk.plan, num_warps=walk.warps)
    return dx
