"""The backward's launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton

from fusepass._torch.strides import dense_strides
from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.gradients import (
    fusepass_attention_bwd_dbias,
    fusepass_attention_bwd_dkdv,
    fusepass_attention_bwd_dq,
)
from fusepass.kernels.attention.hopper.selection import for_key_gradients, for_pair_gradient, for_query_gradient
from fusepass.kernels.attention.launch import prepare_launch
from fusepass.kernels.attention.layout import View
from fusepass.kernels.attention.plan import PlannedStep
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.skipping import Skipping
from fusepass.kernels.attention.spec import Spec
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned


@planned
def backward(
    program: LaunchPlan,
    buffers: list[Buffer],
    spec: Spec,
    numbers: Sequence[float],
    limits: Sequence[int],
    wanted: Sequence[int],
    orders: Sequence[int],
) -> list[Buffer]:
    """δ as [..., 1, Lq], the gradients of q, k and v, and those of the `wanted` sides.

    The buffers are the forward's operands, the two that it saved, and the result's gradient. `orders` has the
    three gradients' memory orders, one after another.
    """
    *operands, saved, statistics, incoming = buffers
    problem = Problem(program, operands, spec, numbers, limits)
    if incoming.strides[-1] != 1:
        incoming = program.contiguous(incoming)
    results = [program.empty((*problem.outer, 1, problem.queries), torch.float32)]
    for n, x in enumerate(operands[:3]):
        order = orders[n * len(x.shape) : (n + 1) * len(x.shape)]
        results.append(program.empty(x.shape, problem.dtype, dense_strides(x.shape, order)))
    deltas, d_q, d_k, d_v, exact, stats, d_out = map(View.of, (*results, saved, statistics, incoming))
    inputs, rows = (problem.q, problem.k, problem.v, d_out), (stats, deltas)
    problem.align_sides()

    d_sides = {side: program.empty(operands[3 + side].shape, operands[3 + side].meta.dtype) for side in wanted}
    results += d_sides.values()
    done = _query_gradient(problem, inputs, (exact, *rows), d_q, d_sides)
    steps = {step.side.index: step for step in problem.steps()}
    for side, result in d_sides.items():
        if side != done:
            _side_gradient(problem, inputs, rows, steps[side], result)

    if on_hopper := for_key_gradients(problem, (d_out, *rows, d_k, d_v)):
        on_hopper.key_gradients(d_out, rows, (d_k, d_v))
        return results
    problem.align_sides(-2, but=Skipping(problem).seldom_read)
    launch = prepare_launch(problem, "fusepass_attention_bwd_dkdv", (*inputs, d_k, d_v), rows)
    tensors = (*launch.matrices(*inputs, d_k, d_v), *map(launch.axes.argument, rows), launch.lists)
    shared = launch.axes.shared
    programs = launch.axes.count // shared * triton.cdiv(problem.keys, launch.plan.block_k)
    program.launch(
        fusepass_attention_bwd_dkdv, (programs,), *tensors, *launch.scene, shared, launch.plan, **launch.options
    )
    return results


def _query_gradient(
    problem: Problem, inputs: Sequence[View], others: Sequence[View], d_q: View, d_sides: dict[int, Buffer]
) -> int | None:
    """Launches the kernel for dQ and δ. If a side's gradient comes with them, it says which."""
    exact, stats, deltas = others
    saved = inputs[3], exact, stats
    if on_hopper := for_query_gradient(problem, saved, (d_q, deltas)):
        on_hopper.query_gradient(saved, (d_q, deltas))
        return None
    for side, result in d_sides.items():
        targets = d_q, deltas, View.of(result)
        if on_hopper := for_pair_gradient(problem, side, saved, targets):
            on_hopper.pair_gradient(saved, targets)
            return side
    launch = prepare_launch(problem, "fusepass_attention_bwd_dq", (*inputs, exact, d_q), (stats, deltas))
    tensors = (*launch.matrices(*inputs, exact, d_q), *map(launch.axes.argument, (stats, deltas)), launch.lists)
    programs = launch.axes.count * triton.cdiv(problem.queries, launch.plan.block_q)
    problem.program.launch(
        fusepass_attention_bwd_dq, (programs,), *tensors, *launch.scene, launch.plan, **launch.options
    )
    return None


def _side_gradient(
    problem: Problem, inputs: Sequence[View], rows: Sequence[View], step: PlannedStep, result: Buffer
) -> None:
    program, tiles, shape = problem.program, problem.tiles("fusepass_attention_bwd_dbias"), tuple(result.shape)
    *outer, height, width = shape
    programs = math.prod(outer) * triton.cdiv(height, tiles.queries) * triton.cdiv(width, tiles.keys)
    work = (
        math.prod(problem.outer) * triton.cdiv(problem.queries, tiles.queries) * triton.cdiv(problem.keys, tiles.keys)
    )
    splits = max(1, min(16 * program.processors // programs, work // programs // tuning.TILES_PER_SPLIT))
    if splits > 1:  # they are added up anyway, so there may as well be enough to fill the GPU
        splits = max(splits, min(2 * program.processors // programs, work // programs))
    sums = program.empty((splits, *shape), torch.float32) if splits > 1 else result
    target = View.of(sums, shape, result.strides)
    broadcast = [axis for axis, size in enumerate(outer) if size == 1]
    launch = prepare_launch(problem, "fusepass_attention_bwd_dbias", inputs, (*rows, target), inner=broadcast)
    tensors = (*launch.matrices(*inputs), *map(launch.axes.argument, (target, *rows)))
    settings: tuple[Any, ...] = (launch.axes.shared, math.prod(shape), step, height > 1, width > 1, launch.plan)
    program.launch(
        fusepass_attention_bwd_dbias, (programs, splits), *tensors, *launch.scene, *settings, **launch.options
    )
    if splits > 1:
        program.call(lambda result, sums: result.copy_(sums.sum(0)), result, sums)
