"""The Gluon kernels' launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton

from fusepass.kernels.attention.hopper.attend import fusepass_attention_fwd_sm90
from fusepass.kernels.attention.hopper.key_gradients import fusepass_attention_bwd_dkdv_sm90
from fusepass.kernels.attention.hopper.pair_gradient import (
    SLAB_STRIP,
    SLAB_TILE,
    fusepass_attention_bwd_dq_dbias_sm90,
    fusepass_attention_dbias_reduce,
)
from fusepass.kernels.attention.hopper.plan import Plan, Steps
from fusepass.kernels.attention.hopper.query_gradient import fusepass_attention_bwd_dq_sm90
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.scores import FIRST_STEP
from fusepass.kernels.runtime.launch_plan import Buffer
from fusepass.kernels.runtime.launcher import Descriptor, unspecialized

_REGISTERS = {2: 168, 3: 128, 4: 96}  # for each thread at the start, by the number of warpgroups that compute


@dataclass(frozen=True)
class Launch:
    """A Gluon kernel's launch that can run, and that is worth it."""

    problem: Problem
    plan: Plan
    steps: Steps
    axes: Axes
    rows: int  # as in `tuning.Work`
    loop_length: int

    def attend(self, k: View, v: View, targets: Sequence[View], check: tuple[Buffer, float] | None = None) -> None:
        """Launches the forward.

        The `targets` are the result, the same in fp32, and the statistics. `check` is for split-fp16.
        """
        problem, plan, (_, pair, key_bias) = self.problem, self.plan, self.steps
        sources = (
            *(self._blocks(view, rows, plan.dim) for view, rows in ((problem.q, 64), (k, plan.step), (v, plan.step))),
            pair and self._blocks(pair, 64, plan.step),
            key_bias and self._blocks(key_bias, 1, plan.step),
        )
        if plan.saves:
            written: tuple[Any, ...] = *map(self._output, targets[:2]), self._target(targets[2], 1)
        else:
            written = self._target(targets[0], 8), None, None
        self._launch(fusepass_attention_fwd_sm90, self._programs, (*sources, *written), check or unspecialized((0, 0)))

    def key_gradients(self, d_out: View, rows: Sequence[View], targets: Sequence[View]) -> None:
        """Launches the kernel for dK and dV. The `rows` are the statistics and δ, and the `targets` are dK and dV."""
        problem, plan, (_, pair, key_bias) = self.problem, self.plan, self.steps
        heights = (problem.q, plan.step), (problem.k, 64), (problem.v, 64), (d_out, plan.step)
        sources = [self._blocks(view, height, plan.dim) for view, height in heights]
        sources += [self._blocks(view, 1, plan.step) for view in rows]
        biases = pair and self._blocks(pair, plan.step, 64), key_bias and self._blocks(key_bias, 1, 64)
        self._launch(fusepass_attention_bwd_dkdv_sm90, self._programs, (*sources, *biases, *map(self._output, targets)))

    def query_gradient(self, saved: Sequence[View], targets: Sequence[View]) -> None:
        """Launches the kernel for dQ.

        `saved` is dO, the fp32 result and the statistics, and the `targets` are dQ and δ.
        """
        written = self._output(targets[0]), self._target(targets[1], 1)
        self._launch(fusepass_attention_bwd_dq_sm90, self._programs, (*self._for_queries(saved), *written))

    def pair_gradient(self, saved: Sequence[View], targets: Sequence[View]) -> None:
        """As `query_gradient`, with the bias's gradient as a third target."""
        plan, (_, pair, key_bias), program = self.plan, self.steps, self.problem.program
        assert pair and plan.step == 64
        sources = (
            *self._for_queries(saved),
            self._blocks(pair, 64, plan.step),
            key_bias and self._blocks(key_bias, 1, plan.step),
        )
        programs_per_split = math.prod(self._sizes[:2]) * triton.cdiv(self.rows, plan.rows)
        splits = max(1, min(program.processors // programs_per_split, self._sizes[2] // 2))
        size = programs_per_split * plan.groups * triton.cdiv(self.loop_length, plan.step) * SLAB_TILE.value
        slabs, (d_q, deltas, d_pair) = program.empty((splits, size), torch.float32), targets
        written = self._output(d_q), self._target(deltas, 1)
        self._launch(fusepass_attention_bwd_dq_dbias_sm90, programs_per_split * splits, (*sources, *written, slabs))
        arguments = slabs, self._target(d_pair, 1), self._work, *unspecialized([splits]), plan
        program.launch(fusepass_attention_dbias_reduce, (size // SLAB_STRIP.value,), *arguments, num_warps=8)
        program.free(slabs)

    def _for_queries(self, saved: Sequence[View]) -> tuple[Descriptor, ...]:
        problem, plan = self.problem, self.plan
        return (
            *(self._blocks(view, 64, plan.dim) for view in (problem.q, *saved[:2])),
            self._blocks(saved[2], 1, 64),
            *(self._blocks(view, plan.step, plan.dim) for view in (problem.k, problem.v)),
        )

    def _launch(self, kernel: Any, programs: int, tensors: Sequence[Any], *rest: Any) -> None:
        problem, plan = self.problem, self.plan
        numbers = problem.scene(self.axes, (0, 0), not plan.pair_steps, plan.split_fp16)[3][: FIRST_STEP.value]
        options = {"num_warps": 4, "maxnreg": _REGISTERS[plan.groups], "enable_fp_fusion": False}
        problem.program.launch(kernel, (programs,), *tensors, self._work, numbers, *rest, plan, **options)

    @property
    def _work(self) -> tuple[Any, ...]:
        return unspecialized(self._sizes), *unspecialized((self.rows, self.loop_length, self.steps.upper or 0))

    @property
    def _programs(self) -> int:
        """The grid size of a kernel that follows the tile scheduler."""
        blocks = triton.cdiv(self.rows, self.plan.rows)
        tiles = math.prod(self._sizes[:2]) * triton.cdiv(self._sizes[2], self.plan.matrices) * blocks
        group_size = blocks if self.plan.pair_steps else 1
        return min(self.problem.program.processors // group_size * group_size, tiles)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (1, 1, *self.axes.sizes)[-3:]

    def _strides(self, view: View) -> tuple[int, ...]:
        return (0, 0, *self.axes.strides(view))[-5:]

    def _blocks(self, view: View, rows: int, columns: int) -> Descriptor:
        strides, sizes = self._strides(view), (*self._sizes, *view.shape[-2:])
        shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        return Descriptor(view.buffer, shape, [stride or 8 for stride in strides], [1, 1, 1, rows, columns])

    def _output(self, view: View) -> Descriptor:
        return self._blocks(view, 64, self.plan.dim)

    def _target(self, view: View, unit: int) -> tuple[Any, ...]:
        return view.buffer, *unspecialized([stride // unit for stride in self._strides(view)[:4]])
