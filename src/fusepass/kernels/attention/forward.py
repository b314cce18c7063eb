"""The forward's launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import triton

from fusepass._torch.strides import dense_strides
from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.attend import fusepass_attention_combine, fusepass_attention_fwd
from fusepass.kernels.attention.hopper.selection import for_attend
from fusepass.kernels.attention.launch import prepare_launch
from fusepass.kernels.attention.layout import View
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.scores import EXPONENT
from fusepass.kernels.attention.spec import Spec
from fusepass.kernels.attention.split_fp16 import LARGEST, fusepass_attention_split_fp16
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned


@planned
def forward(
    program: LaunchPlan, buffers: list[Buffer], spec: Spec, numbers: Sequence[float], limits: Sequence[int], saves: bool
) -> list[Buffer]:
    """The result. If it `saves` for a backward, also the result in fp32, and [..., 2, Lq] statistics."""
    problem = Problem(program, buffers, spec, numbers, limits)
    shape = (*problem.outer, problem.queries, problem.v.shape[-1])
    results = [program.empty(shape, problem.dtype, dense_strides(shape, spec.order))]
    problem.align_sides()
    if saves:
        results += [program.empty(s, torch.float32) for s in (shape, (*problem.outer, 2, problem.queries))]
        _whole(problem, [View.of(result) for result in results], saves=True)
        return results
    out = _with_heads_as_queries(problem, View.of(results[0]))
    if problem.dtype == torch.bfloat16 and not (spec.steps or problem.sides):
        problem.tall = tuning.tall_tiles_pay(problem.width, math.prod(problem.outer), problem.queries, problem.keys)
    if _may_split_fp16(problem):
        _try_split_fp16(problem, out)
    elif (splits := _kv_splits(problem)) > 1:
        _split_kv(problem, out, splits)
    else:
        _whole(problem, [out] * 3, saves=False)
    return results


def _whole(problem: Problem, targets: Sequence[View], saves: bool) -> None:
    if on_hopper := for_attend(problem, targets, saves):
        on_hopper.attend(problem.k, problem.v, targets)
    else:
        _attend(problem, problem.k, problem.v, *targets, saves=saves)


def _attend(
    problem: Problem, k: View, v: View, out: View, exact: View, stats: View,
    *, saves: bool = False, splits: int = 1, unusual: Buffer | None = None, split_fp16: bool = False,
) -> None:  # fmt: skip
    matrices = (problem.q, k, v, out, exact)
    launch = prepare_launch(problem, "fusepass_attention_fwd", matrices, [stats], split_fp16=split_fp16)
    axes, plan = launch.axes, replace(launch.plan, saves=saves, split_kv=splits > 1, gated=unusual is not None)
    needs_maximum = saves or plan.split_kv or plan.banded or plan.dropout or plan.has_sinks or plan.may_lift
    if problem.dtype == torch.bfloat16 and not needs_maximum:
        pays = tuning.unshifted_pays(max(plan.dim, plan.value_dim), problem.queries, problem.keys)
        plan = replace(plan, unshifted=pays or problem.tall)
    tensors = (*launch.matrices(*matrices), axes.argument(stats), launch.lists)
    groups = math.prod(axes.sizes[:-1]) * triton.cdiv(axes.sizes[-1], plan.heads)
    grid = (groups * triton.cdiv(problem.queries, plan.block_q), splits)
    problem.program.launch(fusepass_attention_fwd, grid, *tensors, *launch.scene, unusual or 0, plan, **launch.options)
    if splits > 1:
        totals, result = launch.matrices(exact, out)
        numbers = (launch.scene[3][EXPONENT], problem.queries, splits, max(8, triton.next_power_of_2(splits)))
        grid = (axes.count * problem.queries, 1)
        warps = 1 if numbers[-1] * plan.value_dim <= 2048 else 4
        tensors = totals, axes.unspecialized_argument(stats), result
        problem.program.launch(
            fusepass_attention_combine, grid, *tensors, axes.sizes, *numbers, plan.without_loop(), num_warps=warps
        )


def _with_heads_as_queries(problem: Problem, out: View) -> View:
    """Lone queries that share their keys fill one tile together."""
    if problem.queries > 1 or not problem.groups or problem.spec.dropout or any(s.band for s in problem.spec.steps):
        return out
    axis = max(problem.groups, key=problem.outer.__getitem__)
    problem.q, out, *problem.sides = (view.exchanged(axis, -2) for view in (problem.q, out, *problem.sides))
    problem.readable = [(problem.queries, keys) for _, keys in problem.readable]
    return out


def _kv_splits(problem: Problem) -> int:
    sizes = problem.width, math.prod(problem.outer), problem.queries, problem.keys
    return tuning.kv_splits(
        problem.tiles("fusepass_attention_fwd"), problem.parts(False), *sizes, problem.program.processors
    )


def _split_kv(problem: Problem, out: View, splits: int) -> None:
    rows = splits * problem.queries
    shapes = (*problem.outer, rows, out.shape[-1]), (*problem.outer, 2, rows)
    vectors = problem.program.vectors(*((math.prod(shape), torch.float32) for shape in shapes))
    totals, stats = (
        View.of(vector, shape, dense_strides(shape, range(len(shape))))
        for vector, shape in zip(vectors, shapes, strict=True)
    )
    _attend(problem, problem.k, problem.v, out, totals, stats, splits=splits)


def _may_split_fp16(problem: Problem) -> bool:
    """Whether this call is fp32, and large enough for split-fp16.

    A tensor scale could magnify the error of faint values.
    """
    readers = problem.queries * math.prod(problem.outer[axis] for axis in problem.groups)
    large = readers >= tuning.SPLIT_FP16_FROM_QUERIES and problem.scores >= tuning.PREPARE_FROM_SCORES
    gain = abs(problem.scale) > 2**-40 and all(step.kind != "times" for step in problem.spec.steps)
    return problem.dtype == torch.float32 and large and gain


def _try_split_fp16(problem: Problem, out: View) -> None:
    program, parts = problem.program, problem.parts(split_fp16=True)
    k_parts, v_parts = (
        View.of(program.empty((*view.shape[:-1], parts * tuning.padded(view.shape[-1])), torch.float16))
        for view in (problem.k, problem.v)
    )
    unusual = program.empty((1,), torch.int32)
    program.call(torch.Tensor.zero_, unusual)
    matrices = (problem.q, problem.k, problem.v, k_parts, v_parts)
    launch = prepare_launch(problem, "fusepass_attention_split_fp16", matrices, split_fp16=True)
    axes, caps = launch.axes, zip(problem.spec.steps, problem.numbers, strict=True)
    gain = abs(problem.scale) * math.prod(abs(number) for step, number in caps if step.kind == "cap")
    bound, on_hopper = LARGEST / max(1.0, gain), for_attend(problem, [out] * 3, parts=(k_parts, v_parts))
    sizes = (axes.sizes, 0 if on_hopper else problem.queries, problem.keys, axes.shared, bound)  # it checks Q itself
    grid = (axes.count // axes.shared * triton.cdiv(problem.keys, launch.plan.block_k),)
    program.launch(
        fusepass_attention_split_fp16, grid, *launch.matrices(*matrices), unusual, *sizes, launch.plan, **launch.options
    )
    if on_hopper:
        on_hopper.attend(k_parts, v_parts, [out] * 3, (unusual, bound))
    else:
        _attend(problem, k_parts, v_parts, out, out, out, unusual=unusual, split_fp16=True)
    _attend(problem, problem.k, problem.v, out, out, out, unusual=unusual)
