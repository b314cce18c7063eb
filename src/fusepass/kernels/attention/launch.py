"""The plan and the common arguments of one kernel's launch."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.lifting import check_lifts
from fusepass.kernels.attention.plan import SPLIT_FP16_SCALE, Plan, PlannedStep, Side, Steps
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.skipping import Skipping


@dataclass(frozen=True)
class Launch:
    plan: Plan
    axes: Axes
    scene: tuple[Any, ...]
    lists: tuple[Any, ...]
    options: dict[str, Any]

    def matrices(self, *views: View) -> list[tuple[Any, ...]]:
        return [self.axes.argument(view, self.plan.unit) for view in views]


def prepare_launch(
    problem: Problem,
    kernel: str,
    matrices: Sequence[View],
    others: Sequence[View] = (),
    inner: Collection[int] | None = None,
    split_fp16: bool = False,
) -> Launch:
    """Plans a kernel's launch, and builds the block mask if that pays.

    `matrices` are q, k, v and their like, and `others` any further views.
    """
    tiles, over_keys = problem.tiles(kernel, split_fp16), kernel != "fusepass_attention_bwd_dkdv"
    skipping = Skipping(
        problem,
        kernel in ("fusepass_attention_fwd", "fusepass_attention_bwd_dq", "fusepass_attention_bwd_dkdv"),
        over_keys,
    )
    plan = _plan(problem, tiles, skipping, over_keys, split_fp16, matrices, others)
    lists = skipping.lists(plan, over_keys) if plan.listed else problem.q
    heads = 1 if plan.listed or problem.scores < tuning.PREPARE_FROM_SCORES else tiles.heads
    near = _sharing_a_side(problem, 0 if heads > 1 else tuning.FITS_L2)
    views = (*matrices, *others, *problem.sides, lists)
    axes = Axes(problem.outer, views, problem.groups if inner is None else inner, near)
    plan = replace(plan, rank=len(axes.sizes), shared_axis=axes.sizes[-1] % axes.shared == 0)
    if heads > 1 and near:
        common = sum((not axes.strides(view)[-3]) << n for n, view in enumerate(problem.sides))
        plan = replace(plan, heads=heads, common_sides=common)
    # Contracting a product into a later sum would let a score differ from the maximum that was taken of it.
    options = {"num_warps": tiles.warps, "num_stages": 1, "maxnreg": tiles.registers, "enable_fp_fusion": False}
    if plan.may_lift and problem.masked_stay_low is None:
        problem.masked_stay_low = check_lifts(problem, Skipping(problem).lifts)
    scene = problem.scene(axes, skipping.band, plan.late_scale, split_fp16)
    return Launch(plan, axes, scene, axes.unspecialized_argument(lists), options)


def _plan(
    problem: Problem,
    tiles: tuning.Tiles,
    skipping: Skipping,
    over_keys: bool,
    split_fp16: bool,
    matrices: Sequence[View],
    others: Sequence[View],
) -> Plan:
    spec, steps, sides = problem.spec, problem.steps(), len(problem.sides)
    length, block = (problem.keys, tiles.keys) if over_keys else (problem.queries, tiles.queries)
    masked, short = bool(skipping.banded or skipping.block_masked), length <= 2 * block
    has_edges = masked or length % block != 0
    aligned = all(view.strides[-1] == 1 for view in matrices)
    absorbs = problem.dtype == torch.float16 and spec.rounds and Steps(tuple(steps)).adds
    return Plan(
        unit=math.gcd(8, *(stride for view in matrices for stride in view.strides[:-1])) if aligned else 1,
        wide=any(view.span >= 2**31 for view in (*matrices, *others, *problem.sides)),
        dim=problem.q.shape[-1],
        value_dim=problem.v.shape[-1],
        block_q=tiles.queries,
        block_k=tiles.keys,
        even_q=problem.queries % tiles.queries == 0,
        even_k=problem.keys % tiles.keys == 0,
        stages=tiles.stages,
        edge_stages=tiles.stages if masked or short else 1,
        part_name="float16" if split_fp16 or problem.dtype == torch.float16 else "bfloat16",
        parts=problem.parts(split_fp16),
        split_fp16=split_fp16,
        sides=sides,
        steps=paired(problem, steps),
        clear_steps=paired(problem, skipping.in_a_clear_block(steps)),
        late_scale=may_scale_late(problem, steps, split_fp16) and not absorbs,
        rounds=spec.rounds and problem.dtype != torch.float32,
        sinks=problem.side(sides - 1 - 2 * spec.dropout) if spec.sinks else Side(),
        row_keys=problem.side(sides - 2) if spec.dropout else Side(),
        column_keys=problem.side(sides - 1) if spec.dropout else Side(),
        banded=bool(skipping.banded),
        listed=bool(skipping.block_masked),
        has_clear=not (short and has_edges),
        has_edges=has_edges,
        strands=skipping.strands,
        may_lift=bool(skipping.lifts),
    )


def may_scale_late(problem: Problem, steps: list[PlannedStep], split_fp16: bool) -> bool:
    """Whether the scale can wait until the softmax's exponent.

    The masks' numbers are then divided by the scale. One may be cut to fp32's range, but two would become equal.
    """
    if not 2**-40 < problem.scale < 2**40 or problem.spec.sinks or not all(step.is_mask for step in steps):
        return False
    limit = torch.finfo(torch.float32).max / 16 * problem.scale / (SPLIT_FP16_SCALE**2 if split_fp16 else 1)
    return sum(limit < abs(number) < math.inf for number in problem.numbers) <= 1


def paired(problem: Problem, steps: list[PlannedStep]) -> Steps:
    """Adds two bfloat16 biases to each other first, which takes one instruction for two scores.

    The `steps` may lack those that change nothing in a clear block. The pairs are chosen among all of them, so that a
    score is rounded alike in every block and kernel. In float16 such a sum could overflow where eager's does not.
    """

    def is_plain(step: PlannedStep) -> bool:
        adds = step.kind in ("add", "hold") and not step.scaled
        return adds and problem.sides[step.side.index].buffer.meta.dtype == problem.dtype == torch.bfloat16

    result, last_paired = {step.index: step for step in steps}, None
    for first, second in pairwise(problem.steps() if problem.spec.rounds else ()):
        if is_plain(first) and is_plain(second) and second.kind == "add" and not (first.joins or first == last_paired):
            last_paired = second
            if first.index in result and second.index in result:
                result[first.index] = replace(first, kind="hold", narrow=True)
                result[second.index] = replace(second, joins=True, narrow=True)
    return Steps(tuple(result.values()))


def _sharing_a_side(problem: Problem, least_bytes: int) -> list[int]:
    """The outer axes along which the largest side repeats, if it is larger than `least_bytes`."""
    sizes = {view: math.prod(view.distinct) * view.buffer.meta.element_size() for view in problem.sides}
    largest = max(sizes, key=sizes.__getitem__, default=None)
    if largest is None or sizes[largest] <= least_bytes:
        return []
    return [axis for axis, size in enumerate(problem.outer) if size > 1 and not largest.strides[axis]]
