"""The forward kernels and their launch: mean = Σ x / n, and var = Σ (x − mean)² / max(0, n − correction).

x is seen as [kept, reduced]. The spread is the variance, or with `ROOT` the standard deviation. With `EARLY`, the
kernel that combines the splits is launched while the first one still runs.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned
from fusepass.kernels.var_mean.config import reduction_warps, schedule
from fusepass.kernels.var_mean.spec import Spec
from fusepass.kernels.var_mean.tiles import addresses, offset, result_of, tile_of

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


class Results(NamedTuple):
    spread: Any
    mean: Any
    saved: Any = None  # both in fp32, for the backward


@triton.jit
def fusepass_var_mean_fwd(
    results, partials, x, kept_axes, reduced_axes, places, extent, correction,
    ROOT: tl.constexpr, EARLY: tl.constexpr, config: tl.constexpr,
):  # fmt: skip
    """The mean and the variance of one tile of results, or of one split of their elements.

    `correction` turns the mean squared distance into the variance. `partials` takes each split's two, in fp64.
    """
    if EARLY:
        gdc_launch_dependents()
    split, kept, first, end = tile_of(extent, config)
    live, length = kept < extent.kept, end - split * extent.span
    tile = offset(kept, kept_axes), live, first, end, length
    dtype: tl.constexpr = results.spread.dtype.element_ty
    mean, variance = _moments(x, tile, reduced_axes, None, dtype, config)
    unit = tl.full(mean.shape, 1.0, tl.float32)
    if dtype != tl.float16 and (ROOT or not config.once):  # a square, or a sum of them, may have left fp32's range
        is_faint = (variance < 2.0**-100) & (tl.abs(mean) < 2.0**-20) & live & ROOT
        unit = tl.where(variance < LARGEST, tl.where(is_faint, 2.0**-90, 1.0), 2.0**84)
        if tl.max((unit != 1.0).to(tl.int32)) != 0:
            scaled_mean, variance = _moments(x, tile, reduced_axes, 1.0 / unit, dtype, config)
            mean = scaled_mean * unit
    index = result_of(kept, config)
    size = extent.kept * (1 if config.rows else config.vector)
    if partials is None:
        spread = tl.sqrt_rn(variance * correction) * unit if ROOT else variance * correction * unit * unit
        _store(results, index, live, places, size, mean, spread)
    else:
        wide = unit.to(tl.float64)
        tl.store(partials + split.to(tl.int64) * 2 * size + index, mean, live)
        tl.store(partials + (split.to(tl.int64) * 2 + 1) * size + index, variance.to(tl.float64) * wide * wide, live)


@triton.jit
def _moments(x, tile, axes, scale, DTYPE: tl.constexpr, config: tl.constexpr):
    """The mean and the mean squared distance from it, of this program's elements times any `scale` (Welford)."""
    start, live, first, end, length = tile
    along: tl.constexpr = config.reduced // config.vector if config.rows else config.reduced
    if config.once:
        means = tl.load(addresses(x, start + offset(first, axes), config), live & (first < end), 0.0)
        means = _scaled(means, scale, DTYPE)
        squares, counts, centres = tl.zeros_like(means), (first < end).to(tl.float32), None
    else:
        means = tl.zeros((start + first).shape, tl.float32)
        squares = tl.zeros_like(means)
        centres = tl.zeros_like(means) if x.dtype.element_ty == tl.float32 else None
        UNROLL: tl.constexpr = config.unroll if scale is None else 1
        STAGES: tl.constexpr = config.stages if scale is None else 1  # the second pass is rare, so it is kept small
        for step in tl.range(0, tl.cdiv(length, along).to(tl.int32), UNROLL, num_stages=STAGES):
            values, current = (), first + step * along
            for ahead in tl.static_range(UNROLL):
                reduced = current + ahead * along
                values += (tl.load(addresses(x, start + offset(reduced, axes), config), live & (reduced < end), 0.0),)
            if centres is not None:  # a mean far from zero is too coarse in fp32, so it is held as centre + mean
                moved = tl.where(step == 0, values[0] if scale is None else values[0] * scale, centres + means)
                moved = tl.where(tl.abs(moved) < LARGEST / 4, moved, centres)
                centres, means = moved, means - (moved - centres)
            for ahead in tl.static_range(len(values)):
                value, inside = _scaled(values[ahead], scale, DTYPE), first + (step + ahead) * along < end
                if centres is not None:
                    value -= centres
                # The clamp keeps an infinite mean from turning into NaN at the next finite element.
                distance = tl.where(inside, value - tl.clamp(means, -LARGEST, LARGEST), 0.0)
                means += distance * (1.0 / (step + ahead + 1))
                squares += distance * (value - means)
        counts = tl.cdiv(tl.maximum(end - first, 0), along).to(tl.float32)
    share = 1.0 / (length.to(tl.float32) * (config.vector if config.rows else 1))
    return _combined(centres, means, squares * share, counts * share, 1 if config.rows else 0)


@triton.jit
def _scaled(values, scale, DTYPE: tl.constexpr):
    values = values.to(DTYPE).to(tl.float32)
    return values if scale is None else values * scale


@triton.jit
def _combined(centres, means, squares, shares, AXIS: tl.constexpr):
    """Combines partial means and squared distances along `AXIS`.

    The second look at the mean removes the first one's rounding, so that equal elements have no variance.
    """
    mean = tl.sum(shares * (means if centres is None else centres + means), AXIS, keep_dims=True)
    error = tl.sum(shares * _distances(centres, means, mean), AXIS, keep_dims=True)
    mean = tl.where(tl.abs(mean) < LARGEST / 2, mean + error, mean)
    distances = _distances(centres, means, mean)
    return mean, tl.sum(squares + shares * distances * distances, AXIS, keep_dims=True)


@triton.jit
def _distances(centres, means, mean):
    return means - mean if centres is None else centres - mean + means


@triton.jit
def _store(results, index, live, places, size, mean, spread):
    place = offset(index, places)
    tl.store(results.spread + place, spread, live)
    tl.store(results.mean + place, mean, live)
    if results.saved is not None:
        tl.store(results.saved + place, spread, live)
        tl.store(results.saved + size + place, mean, live)


@triton.jit(do_not_specialize=["size", "count", "span"])
def fusepass_var_mean_combine(
    results, partials, places, size, count, span, correction,
    ROOT: tl.constexpr, EARLY: tl.constexpr, SPLITS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    """Combines the splits' means and variances [splits, 2, size] into the results, in fp64."""
    index = (tl.program_id(0).to(size.dtype) * KEPT + tl.arange(0, KEPT))[None, :]
    split = tl.arange(0, SPLITS).to(tl.int64)[:, None]
    shares = tl.minimum(tl.maximum(count - split * span, 0), span).to(tl.float64) / count
    live, means = index < size, partials + split * 2 * size + index
    inside = live & (shares > 0)
    if EARLY:
        gdc_wait()
    mean, variance = tl.load(means, inside, 0.0), tl.load(means + size, inside, 0.0)
    mean, variance = _combined(None, mean, variance * shares, shares, 0)
    spread = tl.sqrt(variance * correction) if ROOT else variance * correction
    _store(results, index, live, places, size, mean.to(tl.float32), spread.to(tl.float32))


@planned
def forward(plan: LaunchPlan, buffers: list[Buffer], spec: Spec, for_backward: bool) -> list[Buffer]:
    """Gives the spread, the mean and, `for_backward`, both in fp32."""
    (x,) = buffers
    shape, count = spec.shape(x.shape), spec.count(x.shape)
    results = [plan.empty(shape, spec.dtype) for _ in range(2)]
    results += [plan.empty((2, *shape), torch.float32)] if for_backward else []
    if not x.meta.numel():
        for result in results:
            plan.call(lambda tensor: tensor.fill_(math.nan), result)
        return results
    work, size = schedule([x], spec.dims, plan.processors), math.prod(shape)
    correction = count / (count - spec.correction) if count > spec.correction else math.inf
    partials = plan.empty((work.splits, 2, size), torch.float64) if work.splits > 1 else None
    early = plan.hopper and partials is not None
    arguments = Results(*results), partials, x, *work.axes, work.places, work.extent, correction, spec.root, early
    plan.launch(fusepass_var_mean_fwd, [work.programs], *arguments, work.config, num_warps=work.warps)
    if partials:
        splits = max(16, triton.next_power_of_2(work.splits))
        kept = max(1, min(triton.next_power_of_2(size), 1024 // splits))
        span = work.extent.span * (count // work.extent.reduced)  # in elements
        arguments = Results(*results), partials, work.places, size, count, span, correction, spec.root, early
        options = {"num_warps": reduction_warps(splits * kept), "launch_pdl": early}
        plan.launch(fusepass_var_mean_combine, [triton.cdiv(size, kept)], *arguments, splits, kept, **options)
    return results
