"""The backward's launches: which kernel gives each gradient. `backward_kernels.py` has the formulas."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from fusepass.kernels.attention.backward_kernels import (
    fusepass_attention_bwd_dbias,
    fusepass_attention_bwd_dbias_combine,
    fusepass_attention_bwd_dkdv,
    fusepass_attention_bwd_dq,
)
from fusepass.kernels.attention.block_mask import Skipping
from fusepass.kernels.attention.call import BackwardTensors, Call, Results, View
from fusepass.kernels.attention.config import dbias_combine_tile, dbias_splits
from fusepass.kernels.attention.forward import launch_portable
from fusepass.kernels.attention.hopper import selection as hopper
from fusepass.kernels.attention.launch import align_aux, prepare_launch
from fusepass.kernels.attention.spec import Spec
from fusepass.kernels.attention.split_fp16 import launch_range_check, may_split_fp16, new_flag
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan, planned


class Arithmetic(NamedTuple):
    """What the kernels read and write in one kind of arithmetic."""

    tensors: BackwardTensors
    units: View | None = None  # of the rows of dO, in split-fp16

    @property
    def split_fp16(self) -> bool:
        return self.units is not None

    @property
    def vectors(self) -> tuple[View, View, View]:
        """The kernels' `stats`, `deltas` and `units`."""
        return self.tensors.stats, self.tensors.deltas, self.units or self.tensors.deltas


@planned
def backward(
    plan: LaunchPlan,
    buffers: list[Buffer],
    spec: Spec,
    numbers: Sequence[float],
    limits: Sequence[int],
    wanted: Sequence[int],
    orders: Sequence[int],
) -> list[Buffer]:
    """δ, dQ, dK and dV in these memory `orders`, and the gradients of the `wanted` aux tensors.

    The buffers are the forward's operands, the two that it saved, and the result's gradient.
    """
    *operands, saved_out, stats, d_out = buffers
    call = Call(plan, operands, spec, numbers, limits)
    if d_out.strides[-1] != 1:
        d_out = plan.contiguous(d_out)
    tensors = call.new_gradients(View.of(d_out), View.of(saved_out), call.unpadded(stats), orders)
    align_aux(call)
    d_aux = {n: plan.empty(operands[3 + n].shape, operands[3 + n].meta.dtype) for n in wanted}
    arithmetics = _both_arithmetics(call, tensors) if may_split_fp16(call, trains=True) else [Arithmetic(tensors)]
    for arithmetic in arithmetics:
        done = _launch_dq(call, arithmetic, d_aux)
    for index, step in enumerate(call.steps):
        if step.tensor and (n := call.aux.index(step.tensor)) in d_aux and n != done:
            _launch_dbias(call, arithmetics, index, d_aux[n])
    _launch_dkdv(call, arithmetics)
    return [view.buffer for view in (tensors.deltas, tensors.d_q, tensors.d_k, tensors.d_v)] + list(d_aux.values())


def _both_arithmetics(call: Call, tensors: BackwardTensors) -> list[Arithmetic]:
    """Checks the data's range, and gives the split-fp16 arithmetic and the general one, of which one does the work.

    The weights must come from the very scores whose statistics they use. dO alone may be out of range, so the general
    arithmetic runs the forward again. The result goes where dQ will, whose kernel reads each row before it writes it.
    """
    stats = call.new_vectors(2)  # split-fp16 has the units of dO there
    new_flag(call)
    launch_range_check(call, True, (tensors.d_out, stats))
    shape = tensors.saved_out.shape
    out = tensors.d_q if tensors.d_q.shape == shape else View.of(call.plan.empty(shape, torch.float32))
    launch_portable(call, Results(out, out, stats), saves=True)
    return [Arithmetic(tensors, stats), Arithmetic(tensors._replace(saved_out=out, stats=stats))]


def _launch_dq(call: Call, arithmetic: Arithmetic, d_aux: dict[int, Buffer]) -> int | None:
    """Launches the kernel for dQ and δ. If an aux tensor's gradient comes with them, it says which."""
    tensors = arithmetic.tensors
    if arithmetic.split_fp16 and (on_hopper := hopper.for_dq(call, tensors, split_fp16=True)) and on_hopper.pays:
        from fusepass.kernels.attention.hopper.split_fp16 import backward as split_backward

        split_backward.launch_dq(on_hopper, tensors)
        return None
    for n, d_bias in d_aux.items():
        if (on_hopper := hopper.for_dq_dbias(call, tensors, call.aux[n], View.of(d_bias))) and on_hopper.pays:
            from fusepass.kernels.attention.hopper.backward.dq_dbias import launch_dq_dbias

            launch_dq_dbias(on_hopper, tensors, View.of(d_bias))
            return n
    if (on_hopper := hopper.for_dq(call, tensors)) and on_hopper.pays:
        from fusepass.kernels.attention.hopper.backward.dq import launch_dq

        launch_dq(on_hopper, tensors)
        return None
    matrices = call.q, call.k, call.v, tensors.d_out, tensors.saved_out, tensors.d_q
    launch = prepare_launch(call, "bwd_dq", matrices, arithmetic.vectors, split_fp16=arithmetic.split_fp16)
    args = *launch.matrices(*matrices), *map(launch.axes.argument, arithmetic.vectors), launch.block_lists, launch.info
    grid = (launch.axes.count * triton.cdiv(call.queries, launch.config.block_q),)
    call.plan.launch(fusepass_attention_bwd_dq, grid, *args, launch.config, **launch.options)
    return None


def _launch_dkdv(call: Call, arithmetics: list[Arithmetic]) -> None:
    """Launches the kernel for dK and dV. The portable one reads the aux tensors along the queries."""
    tensors = arithmetics[0].tensors
    if (on_hopper := hopper.for_dkdv(call, tensors)) and on_hopper.pays:
        from fusepass.kernels.attention.hopper.backward.dkdv import launch_dkdv

        launch_dkdv(on_hopper, tensors)
        return
    align_aux(call, -2, but=Skipping(call).seldom_read)
    matrices = call.q, call.k, call.v, tensors.d_out, tensors.d_k, tensors.d_v
    for arithmetic in arithmetics:
        if arithmetic.units and (on_hopper := hopper.for_dkdv(call, tensors, split_fp16=True)) and on_hopper.pays:
            from fusepass.kernels.attention.hopper.split_fp16 import backward as split_backward

            split_backward.launch_dkdv(on_hopper, tensors, arithmetic.units)
            continue
        launch = prepare_launch(call, "bwd_dkdv", matrices, arithmetic.vectors, split_fp16=arithmetic.split_fp16)
        args = (
            *launch.matrices(*matrices),
            *map(launch.axes.argument, arithmetic.vectors),
            launch.block_lists,
            launch.info,
        )
        shared = launch.axes.shared
        grid = (launch.axes.count // shared * triton.cdiv(call.keys, launch.config.block_k),)
        call.plan.launch(fusepass_attention_bwd_dkdv, grid, *args, shared, launch.config, **launch.options)


def _launch_dbias(call: Call, arithmetics: list[Arithmetic], step: int, result: Buffer) -> None:
    """Launches the kernel for the gradient of one step's tensor, and adds up its splits."""
    plan, block, shape = call.plan, call.tiles("bwd_dbias"), tuple(result.shape)
    *outer, height, width = shape

    def programs(queries: int, keys: int) -> int:
        return math.prod(outer) * triton.cdiv(height, queries) * triton.cdiv(width, keys)

    count = math.prod(call.outer) * triton.cdiv(call.queries, block.queries) * triton.cdiv(call.keys, block.keys)
    owners = programs(block.queries, block.keys)
    splits = dbias_splits(owners, count // owners, plan.processors)
    sums = plan.empty((splits, *shape), torch.float32) if splits > 1 else result
    matrices = call.q, call.k, call.v, arithmetics[0].tensors.d_out
    broadcast = [axis for axis, size in enumerate(outer) if size == 1]
    for arithmetic in arithmetics:
        others = View.of(sums, shape, result.strides), *arithmetic.vectors
        launch = prepare_launch(call, "bwd_dbias", matrices, others, broadcast, arithmetic.split_fp16)
        args = *launch.matrices(*matrices), *map(launch.axes.argument, others), launch.info
        settings = launch.axes.shared, math.prod(shape), step, height > 1, width > 1, launch.config
        grid: tuple[int, ...] = programs(launch.config.block_q, launch.config.block_k), splits
        plan.launch(fusepass_attention_bwd_dbias, grid, *args, *settings, **launch.options)
    if splits > 1:
        size, (rows, columns) = math.prod(shape), dbias_combine_tile(splits)
        grid = (triton.cdiv(size, columns),)
        plan.launch(fusepass_attention_bwd_dbias_combine, grid, sums, result, splits, size, rows, columns, num_warps=8)
