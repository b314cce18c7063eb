"""The forward kernels and their launch."""

from __future__ import annotations

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusepass.kernels.program import Buffer, Program, programmed
from fusepass.kernels.var_mean import plan
from fusepass.kernels.var_mean.tiles import addresses, offset, result_of, tile_of
from fusepass.var_mean_form import Form

LARGEST = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit(do_not_specialize=["kept_count", "reduced_count", "span"])
def moments(
    results, parts, x, kept_axes, reduced_axes, places, kept_count, reduced_count, span, divisor,
    ROOT: tl.constexpr, EARLY: tl.constexpr, P: tl.constexpr,
):  # fmt: skip
    if EARLY:
        gdc_launch_dependents()
    split, kept, first, end = tile_of(kept_count, reduced_count, span, P)
    start, live = offset(kept, kept_axes), kept < kept_count
    dtype: tl.constexpr = results[0].dtype.element_ty
    along: tl.constexpr = P.reduced // P.vector if P.rows else P.reduced
    if P.once:
        means = _read(x, start, live, first, end, reduced_axes, along, 1, P)[0].to(dtype).to(tl.float32)
        squares, counts, centres = tl.zeros_like(means), (first < end).to(tl.float32), None
    else:
        means = tl.zeros((start + first).shape, tl.float32)
        squares = tl.zeros_like(means)
        centres = tl.zeros_like(means) if x.dtype.element_ty == tl.float32 else None
        for step in tl.range(0, tl.cdiv(end - split * span, along).to(tl.int32), P.unroll, num_stages=P.stages):
            values = _read(x, start, live, first + step * along, end, reduced_axes, along, tl.constexpr(P.unroll), P)
            if centres is not None:  # a mean far from zero is too coarse in fp32, so it is held as centre + mean
                moved = tl.where(step == 0, values[0], centres + means)
                moved = tl.where(tl.abs(moved) < LARGEST / 4, moved, centres)
                centres, means = moved, means - (moved - centres)
            for ahead in tl.static_range(len(values)):
                value, inside = values[ahead].to(dtype).to(tl.float32), first + (step + ahead) * along < end
                if centres is not None:
                    value -= centres
                # The clamp keeps an infinite mean from turning into NaN at the next finite element.
                distance = tl.where(inside, value - tl.clamp(means, -LARGEST, LARGEST), 0.0)
                means += distance * (1.0 / (step + ahead + 1))
                squares += distance * (value - means)
        counts = tl.cdiv(tl.maximum(end - first, 0), along).to(tl.float32)
    count = (end - split * span).to(tl.float32) * (P.vector if P.rows else 1)
    mean, total = _merged(centres, means, squares, counts, count, 1 if P.rows else 0)
    index = result_of(kept, P)
    size = kept_count * (1 if P.rows else P.vector)
    if parts is None:
        _finish(results, index, live, places, size, mean, total, divisor, ROOT)
    else:
        tl.store(parts + split.to(tl.int64) * 2 * size + index, mean, live)
        tl.store(parts + (split.to(tl.int64) * 2 + 1) * size + index, total, live)


@triton.jit
def _read(x, start, live, first, end, axes, ALONG: tl.constexpr, TILES: tl.constexpr, P: tl.constexpr):
    tiles = ()
    for ahead in tl.static_range(TILES):
        reduced = first + ahead * ALONG
        tiles += (tl.load(addresses(x, start + offset(reduced, axes), P), live & (reduced < end), 0.0),)
    return tiles


@triton.jit
def _merged(centres, means, squares, counts, count, AXIS: tl.constexpr):
    """The second look at the mean removes the first one's rounding, so that equal elements have no variance."""
    shares = counts * (1.0 / count)
    mean = tl.sum(shares * (means if centres is None else centres + means), AXIS, keep_dims=True)
    error = tl.sum(shares * _distances(centres, means, mean), AXIS, keep_dims=True)
    mean = tl.where(tl.abs(mean) < LARGEST / 2, mean + error, mean)
    distances = _distances(centres, means, mean)
    return mean, tl.sum(squares + counts * distances * distances, AXIS, keep_dims=True)


@triton.jit
def _distances(centres, means, mean):
    return means - mean if centres is None else centres - mean + means


@triton.jit
def _finish(results, index, live, places, size, mean, squares, divisor, ROOT: tl.constexpr):
    """`results` are the spread, the mean and perhaps both in fp32."""
    place, spread = offset(index, places), squares / divisor
    if ROOT:
        spread = tl.sqrt_rn(spread)
    tl.store(results[0] + place, spread, live)
    tl.store(results[1] + place, mean, live)
    if len(results) > 2:
        tl.store(results[2] + place, spread, live)
        tl.store(results[2] + size + place, mean, live)


@triton.jit(do_not_specialize=["size", "count", "span"])
def merge_splits(
    results, parts, places, size, count, span, divisor,
    ROOT: tl.constexpr, EARLY: tl.constexpr, SPLITS: tl.constexpr, KEPT: tl.constexpr,
):  # fmt: skip
    index = (tl.program_id(0).to(size.dtype) * KEPT + tl.arange(0, KEPT))[None, :]
    split = tl.arange(0, SPLITS).to(tl.int64)[:, None]
    counts = tl.minimum(tl.maximum(count - split * span, 0), span).to(tl.float32)
    live, means = index < size, parts + split * 2 * size + index
    inside = live & (counts > 0)
    if EARLY:
        gdc_wait()
    mean, total = _merged(None, tl.load(means, inside, 0.0), tl.load(means + size, inside, 0.0), counts, count, 0)
    _finish(results, index, live, places, size, mean, total, divisor, ROOT)


@programmed
def forward(program: Program, buffers: list[Buffer], form: Form, for_backward: bool) -> list[Buffer]:
    (x,) = buffers
    shape, count = form.shape(x.shape), form.count(x.shape)
    results = [program.empty(shape, form.dtype) for _ in range(2)]
    results += [program.empty((2, *shape), torch.float32)] if for_backward else []
    if not x.meta.numel():
        for result in results:
            program.call(lambda tensor: tensor.fill_(math.nan), result)
        return results
    walk, size = plan.walk([x], form.dims, program.processors), math.prod(shape)
    divisor = float(max(0, count - form.correction))
    parts = program.empty((walk.splits, 2, size), torch.float32) if walk.splits > 1 else None
    numbers = *walk.indices(0), walk.places, *walk.counts, walk.span, divisor
    early = program.hopper and parts is not None  # the merge is then launched while the moments still run
    flags = form.root, early
    tensors = tuple(results), parts
    program.launch(moments, [walk.programs], *tensors, x, *numbers, *flags, walk.plan, num_warps=walk.warps)
    if parts:
        splits = max(16, triton.next_power_of_2(walk.splits))
        kept = max(1, min(triton.next_power_of_2(size), 1024 // splits))
        numbers = walk.places, size, count, walk.span * (count // walk.counts[1]), divisor
        grid = [triton.cdiv(size, kept)]
        program.launch(merge_splits, grid, *tensors, *numbers, *flags, splits, kept, launch_pdl=early)
    return results
