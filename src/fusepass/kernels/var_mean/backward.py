"""The backward kernel and its launch: dx = (x − mean) · 2 · dvar / (n − correction) + dmean / n."""

import math

import triton
import triton.language as tl

from fusepass._torch.strides import dense_strides, order_of
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.var_mean.config import schedule
from fusepass.kernels.var_mean.spec import Spec
from fusepass.kernels.var_mean.tiles import addresses, offset, result_of, tile_of


@triton.jit(do_not_specialize=["size"])
def fusepass_var_mean_bwd(
    dx, x, saved, dspread, dmean, x_kept, x_reduced, dx_kept, dx_reduced, places, extent, size,
    slope_factor, level_factor, ROOT: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """One tile of dx, from the gradients of the spread and of the mean. `saved` is both results in fp32, [2, size]."""
    _, kept, reduced, end = tile_of(extent, config)
    live = kept < extent.kept
    place, inside = offset(result_of(kept, config), places), live & (reduced < end)
    values = tl.load(addresses(x, offset(kept, x_kept) + offset(reduced, x_reduced), config), inside)
    values, dvar = values.to(tl.float32), tl.load(dspread + place, live).to(tl.float32)
    if ROOT:
        spread = tl.load(saved + place, live, 0.0)
        dvar = tl.where(spread == 0, 0.0, tl.div_rn(dvar, 2 * spread))
    gradient = (values - tl.load(saved + size + place, live)) * (dvar * slope_factor)
    if dmean is not None:
        gradient += tl.load(dmean + place, live).to(tl.float32) * level_factor
    tl.store(addresses(dx, offset(kept, dx_kept) + offset(reduced, dx_reduced), config), gradient, inside)


@planned
def backward(plan: LaunchPlan, buffers: list[Buffer], spec: Spec) -> Buffer:
    """Gives dx. The buffers are x, what the forward saved, the spread's gradient and perhaps the mean's."""
    x, *others = buffers
    dx = plan.empty(x.shape, x.meta.dtype, dense_strides(x.shape, order_of(x.strides)))
    if x.meta.numel():
        work, count = schedule([x, dx], spec.dims, plan.processors, backward=True), spec.count(x.shape)
        saved, dspread, *dmean = map(plan.contiguous, others)
        factors = 2 / (count - spec.correction) if count != spec.correction else math.inf, 1 / count
        tensors = dx, x, saved, dspread, dmean[0] if dmean else None
        arguments = *tensors, *work.axes, work.places, work.extent, x.meta.numel() // count, *factors
        plan.launch(fusepass_var_mean_bwd, [work.programs], *arguments, spec.root, work.config, num_warps=work.warps)
    return dx
