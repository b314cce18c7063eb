"""The backward kernel and its launch: dx = (x − mean) · 2 · dvar / (n − correction) + dmean / n."""

from __future__ import annotations

import math

import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides, order_of
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.var_mean import plan
from fusepass.kernels.var_mean.spec import Spec
from fusepass.kernels.var_mean.tiles import addresses, offset, result_of, tile_of


@triton.jit(do_not_specialize=["kept_count", "reduced_count", "span", "size"])
def fusepass_var_mean_bwd(
    dx, x, saved, dspread, dmean, x_kept, x_reduced, dx_kept, dx_reduced, places, kept_count, reduced_count, span,
    size, slope_factor, level_factor, ROOT: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    """One tile of dx, from the gradients of the spread and of the mean."""
    _, kept, reduced, end = tile_of(kept_count, reduced_count, span, P)
    live = kept < kept_count
    place, inside = offset(result_of(kept, P), places), live & (reduced < end)
    values = tl.load(addresses(x, offset(kept, x_kept) + offset(reduced, x_reduced), P), inside).to(tl.float32)
    dvar = tl.load(dspread + place, live).to(tl.float32)
    if ROOT:
        spread = tl.load(saved + place, live, 0.0)
        dvar = tl.where(spread == 0, 0.0, tl.div_rn(dvar, 2 * spread))
    gradient = (values - tl.load(saved + size + place, live)) * (dvar * slope_factor)
    if dmean is not None:
        gradient += tl.load(dmean + place, live).to(tl.float32) * level_factor
    tl.store(addresses(dx, offset(kept, dx_kept) + offset(reduced, dx_reduced), P), gradient, inside)


@planned
def backward(program: LaunchPlan, buffers: list[Buffer], spec: Spec) -> Buffer:
    """Launches the backward.

    The buffers are x, what the forward saved, the spread's gradient and perhaps the mean's.
    """
    x, *others = buffers
    dx = program.empty(x.shape, x.meta.dtype, dense_strides(x.shape, order_of(x.strides)))
    if x.meta.numel():
        walk = plan.walk([x, dx], spec.dims, program.processors, writes=True)
        count = spec.count(x.shape)
        factors = 2 / (count - spec.correction) if count != spec.correction else math.inf, 1 / count
        numbers = *walk.indices(0), *walk.indices(1), walk.places, *walk.counts, walk.span, x.meta.numel() // count
        tensors = dx, x, *[*map(program.contiguous, others), None][:3]
        program.launch(
            fusepass_var_mean_bwd,
            [walk.programs],
            *tensors,
            *numbers,
            *factors,
            spec.root,
            walk.plan,
            num_warps=walk.warps,
        )
    return dx
