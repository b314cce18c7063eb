"""Prepares a portable kernel's launch: its config and common arguments, and the copies and lists that it reads."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from fusepass.kernels.attention.block_mask import Skipping
from fusepass.kernels.attention.call import Axes, Call, View
from fusepass.kernels.attention.config import (
    FITS_L2,
    SHORT_VECTOR,
    Config,
    StaticStep,
    Tiles,
    Work,
    edge_stages,
    is_short_loop,
    preparing_pays,
)
from fusepass.kernels.attention.lifting import check_lifts
from fusepass.kernels.attention.scores import CallInfo
from fusepass.kernels.attention.tiles import fusepass_attention_transpose_bias
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan

_TRANSPOSE_TILE = 64


@dataclass(frozen=True)
class Launch:
    """All of a launch but its grid and its own tensors."""

    config: Config
    axes: Axes
    info: CallInfo
    block_lists: tuple[Any, ...]
    options: dict[str, Any]

    def matrices(self, *views: View) -> list[tuple[Any, ...]]:
        return [self.axes.argument(view, self.config.unit) for view in views]


def prepare_launch(
    call: Call,
    kernel: str,
    matrices: Sequence[View],
    others: Sequence[View] = (),
    inner: Collection[int] | None = None,
    split_fp16: bool = False,
) -> Launch:
    """Configures a kernel's launch, and builds the block mask if that pays.

    `matrices` are q, k, v and their like, and `others` any further views. The `inner` axes are those of `Axes`.
    """
    tiles = call.tiles(kernel, split_fp16)
    skipping = Skipping(call, enabled=kernel in ("fwd", "bwd_dq", "bwd_dkdv"), over_keys=kernel != "bwd_dkdv")
    config = _config(call, tiles, call.work(kernel, split_fp16), skipping, matrices, others)
    block_lists = skipping.block_lists(config) if config.listed else call.q
    heads = tiles.heads if preparing_pays(call.scores) and not config.listed else 1
    near = _axes_that_share_aux(call, 0 if heads > 1 else FITS_L2)
    axes = Axes(call.outer, (*matrices, *others, *call.aux, block_lists), call.groups if inner is None else inner, near)
    config = replace(config, rank=len(axes.sizes), shared_axis=axes.sizes[-1] % axes.shared == 0)
    if heads > 1 and near:
        common = sum((not axes.outer_strides(view)[-1]) << n for n, view in enumerate(call.aux))
        config = replace(config, heads=heads, common_aux=common)
    # Contracting a product into a later sum would let a score differ from the maximum that was taken of it.
    options = {"num_warps": tiles.warps, "num_stages": 1, "maxnreg": tiles.registers, "enable_fp_fusion": False}
    if config.may_lift and call.masked_stay_low is None:
        call.masked_stay_low = check_lifts(call, Skipping(call).lifts)
    info = call.info(axes, skipping.band, config.late_scale, split_fp16)
    return Launch(config, axes, info, axes.unspecialized_argument(block_lists), options)


def _config(
    call: Call, tiles: Tiles, work: Work, skipping: Skipping, matrices: Sequence[View], others: Sequence[View]
) -> Config:
    """The part of the config that does not depend on the order of the outer axes."""
    spec, steps = call.spec, list(map(call.static_step, range(len(call.steps))))
    split_fp16, listed = work.arithmetic == "split_fp16", bool(skipping.block_masked)
    length, block = (call.keys, tiles.keys) if skipping.over_keys else (call.queries, tiles.queries)
    masked = bool(skipping.banded) or listed
    short = is_short_loop(length, block, skipping.over_keys and not masked)
    has_edges = masked or length % block != 0
    aligned = all(view.strides[-1] == 1 for view in matrices)
    return Config(
        unit=math.gcd(8, *(stride for view in matrices for stride in view.strides[:-1])) if aligned else 1,
        wide=any(view.span >= 2**31 for view in (*matrices, *others, *call.aux)),
        dim=call.q.shape[-1],
        value_dim=call.v.shape[-1],
        block_q=tiles.queries,
        block_k=tiles.keys,
        ragged_q=call.queries % tiles.queries != 0,
        ragged_k=call.keys % tiles.keys != 0,
        stages=tiles.stages,
        edge_stages=edge_stages(tiles, work, listed, call.plan.capability) if masked or short else 1,
        mma_name="float16" if split_fp16 or call.dtype == torch.float16 else "bfloat16",
        components=call.components(split_fp16),
        split_fp16=split_fp16,
        along_queries=tuple(view.strides[-2] != 0 for view in call.aux),
        along_keys=tuple(view.strides[-1] != 0 for view in call.aux),
        steps=paired(call, steps),
        clear_steps=paired(call, skipping.in_a_clear_block(steps)),
        late_scale=call.may_scale_late(split_fp16),
        rounds=spec.rounds and call.dtype != torch.float32,
        has_sinks=spec.sinks,
        safe_softmax=spec.safe_softmax,
        dropout=spec.dropout,
        banded=bool(skipping.banded),
        listed=listed,
        has_clear=not (short and has_edges),
        has_edges=has_edges,
        has_masked_rows=skipping.has_masked_rows,
        may_lift=bool(skipping.lifts),
        checks_range=call.out_of_range is not None,
    )


def paired(call: Call, steps: list[StaticStep]) -> tuple[StaticStep, ...]:
    """Adds two bfloat16 biases to each other first, which takes one instruction for two scores.

    The `steps` may lack those that change nothing in a clear block. The pairs are chosen among all of them, so that a
    score is rounded alike in every block and kernel. In float16 such a sum could overflow where eager's does not.
    """
    if not call.spec.rounds or call.dtype != torch.bfloat16:
        return tuple(steps)
    plain = [s.kind in ("add", "hold") and s.number == 1 and s.tensor.dtype == torch.bfloat16 for s in call.steps]
    result, last_paired = {step.index: step for step in steps}, None
    for first in range(len(call.steps) - 1):
        second, is_free = first + 1, first != last_paired and not call.follows_a_hold(first)
        if is_free and plain[first] and plain[second] and call.steps[second].kind == "add":
            last_paired = second
            if first in result and second in result:
                result[first] = replace(call.static_step(first), kind="hold", narrow=True)
                result[second] = replace(call.static_step(second), joins=True, narrow=True)
    return tuple(result.values())


def _axes_that_share_aux(call: Call, least_bytes: int) -> list[int]:
    """The outer axes along which the largest aux tensor repeats, if it is larger than `least_bytes`."""
    sizes = {view: math.prod(view.distinct) * view.dtype.itemsize for view in call.aux}
    largest = max(sizes, key=sizes.__getitem__, default=None)
    if largest is None or sizes[largest] <= least_bytes:
        return []
    return [axis for axis, size in enumerate(call.outer) if size > 1 and not largest.strides[axis]]


def align_aux(call: Call, axis: int = -1, but: Collection[View] = ()) -> None:
    """Copies each aux tensor that several heads share, unless 16 bytes at a time can be read along `axis` as it is.

    Only such loads are pipelined.
    """

    def aligned(aux: View) -> View:
        view = aux.transposed(axis, -1)
        *outer, rows, columns = shape = view.distinct
        numbers = (*view.strides[:-1], columns + aux.padding[axis])
        is_aligned = view.strides[-1] == 1 and not any(number % 16 for number in numbers)
        shared = preparing_pays(call.scores) and call.scores >= 4 * math.prod(shape)
        is_short = columns == 1 or (rows == len(call.aux) == 1 and columns <= SHORT_VECTOR)
        if is_aligned or is_short or not shared or aux in but or aux.is_packed or math.prod(shape) > view.reach:
            return aux
        padding = -columns % 16
        copy = call.plan.empty((*outer, rows, columns + padding), view.dtype)
        _copy(call.plan, View(view.buffer, shape, view.strides), copy)
        return replace(View.of(copy, shape).transposed(axis, -1), padding=(0, padding) if axis == -1 else (padding, 0))

    call.replace_aux(aligned)


def _copy(plan: LaunchPlan, source: View, target: Buffer) -> None:
    """Copies a view into the first columns of a buffer."""
    *outer, rows, columns = shape = source.shape
    strides = source.strides
    if strides[-2] != 1:
        plan.call(lambda to, tensor: to[..., :columns].copy_(tensor.as_strided(shape, strides)), target, source.buffer)
        return
    views = source, View.of(target, shape)
    axes = Axes(outer, views)
    grid = (axes.count * triton.cdiv(rows, _TRANSPOSE_TILE) * triton.cdiv(columns, _TRANSPOSE_TILE),)
    tensors = map(axes.argument, views)
    plan.launch(fusepass_attention_transpose_bias, grid, *tensors, axes.sizes, rows, columns, _TRANSPOSE_TILE)
