"""One call's tensors, steps and numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton

from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.plan import SPLIT_FP16_SCALE, PlannedStep, Side
from fusepass.kernels.attention.spec import MASKED_OUT, Spec
from fusepass.kernels.attention.transposing import TILE, fusepass_attention_transpose_bias
from fusepass.kernels.runtime.launch_plan import Buffer, LaunchPlan
from fusepass.kernels.runtime.launcher import aligned_together

_LARGEST = torch.finfo(torch.float32).max


class Problem:
    def __init__(
        self,
        program: LaunchPlan,
        buffers: Sequence[Buffer],
        spec: Spec,
        numbers: Sequence[float],
        limits: Sequence[int],
    ) -> None:
        self.program, self.spec = program, spec
        self.scale, self.rate, *self.numbers = numbers
        self.q, self.k, self.v, *self.sides = map(View.of, buffers)
        self.dtype, self.keys = buffers[0].meta.dtype, self.k.shape[-2]
        limits = [min(max(limit, -self.queries), self.keys) for limit in limits]
        self.bands = list(zip(limits[::2], limits[1::2], strict=False))
        self.readable = [(self.queries, self.keys)] * len(self.sides)
        self.tall = False  # the forward sets it
        self.masked_stay_low: Buffer | None = None  # from `check_lifts`, once a launch needs it
        self._step_sides = sum(step.tensor for step in spec.steps)

    @property
    def outer(self) -> tuple[int, ...]:
        return self.q.shape[:-2]

    @property
    def queries(self) -> int:
        return self.q.shape[-2]

    @property
    def scores(self) -> int:
        return math.prod(self.outer) * self.queries * self.keys

    @property
    def width(self) -> int:
        """The size of the wider kind of head, padded."""
        return tuning.padded(max(self.q.shape[-1], self.v.shape[-1]))

    @property
    def may_use_block_mask(self) -> bool:
        return self.keys >= tuning.BLOCK_MASK_FROM_KEYS and self.scores >= tuning.PREPARE_FROM_SCORES

    @property
    def groups(self) -> list[int]:
        """The outer axes along which heads share K and V."""
        return [axis for axis, size in enumerate(self.outer) if self.k.shape[axis] < size]

    def side(self, index: int) -> Side:
        return Side(index, *(stride != 0 for stride in self.sides[index].strides[-2:]))

    def steps(self) -> list[PlannedStep]:
        steps, sides = [], 0
        for n, (step, (lower, upper)) in enumerate(zip(self.spec.steps, self.bands, strict=True)):
            side = self.side(sides) if step.tensor else Side()
            sides += step.tensor
            bounded = step.band and lower > -self.queries, step.band and upper < self.keys
            joins = n > 0 and self.spec.steps[n - 1].kind == "hold"
            steps.append(PlannedStep(step.kind, n, side, step.inverted, *bounded, self.numbers[n] != 1, joins))
        return steps

    def parts(self, split_fp16: bool) -> int:
        return 1 if self.dtype != torch.float32 else 2 + (self.spec.precision == "highest") - split_fp16

    def tiles(self, kernel: str, split_fp16: bool = False) -> tuning.Tiles:
        work = tuning.Work(
            kernel,
            arithmetic="split_fp16" if split_fp16 else "fp32" if self.dtype == torch.float32 else "half",
            parts=self.parts(split_fp16),
            width=self.width,
            tile_bytes=sum(view.buffer.meta.element_size() for view in self.sides if all(view.strides[-2:])),
            queries=self.queries,
            keys=self.keys,
            light=len(self.spec.steps) <= 2 and not self.spec.dropout,
            masks_keys=self.may_use_block_mask and any(view.strides[-1] for view in self.sides[: self._step_sides]),
            tall=self.tall,
        )
        return tuning.tiles(work, self.program.capability)

    def align_sides(self, axis: int = -1, but: Sequence[int] = ()) -> None:
        """Copies each side that several heads share, unless 16 bytes at a time can be read along `axis` as it is.

        Only such loads are pipelined.
        """
        for n, side in enumerate(self.sides):
            view = side.exchanged(axis, -1)
            *outer, rows, columns = shape = view.distinct
            numbers = (*view.strides[:-1], self.readable[n][axis])
            aligned = view.strides[-1] == 1 and not any(number % 16 for number in numbers)
            shared = self.scores >= max(tuning.PREPARE_FROM_SCORES, 4 * math.prod(shape))
            if aligned or columns == 1 or not shared or n in but or math.prod(shape) > view.reach:
                continue
            pitch = triton.cdiv(columns, 16) * 16
            copy = self.program.empty((*outer, rows, pitch), view.buffer.meta.dtype)
            self._fill(copy, View(view.buffer, shape, view.strides))
            self.sides[n] = View.of(copy, shape).exchanged(axis, -1)
            self.readable[n] = (self.queries, pitch) if axis == -1 else (pitch, self.keys)

    def _fill(self, copy: Buffer, view: View) -> None:
        *outer, rows, columns = shape = view.shape
        if view.strides[-2] != 1:
            strides = view.strides

            def fill(target: Any, source: Any) -> None:
                target[..., :columns].copy_(source.as_strided(shape, strides))

            self.program.call(fill, copy, view.buffer)
            return
        views = view, View.of(copy, shape)
        axes = Axes(outer, views)
        programs = axes.count * triton.cdiv(rows, TILE) * triton.cdiv(columns, TILE)
        self.program.launch(
            fusepass_attention_transpose_bias, (programs,), *map(axes.argument, views), axes.sizes, rows, columns, TILE
        )

    def scene(self, axes: Axes, band: tuple[int, int], late: bool = False, split_fp16: bool = False) -> tuple[Any, ...]:
        """The kernels' arguments from `sizes` to `keys`, with the numbers and limits in the order that `scores` has.

        With a `late` scale the scores stay in the units of Q Kᵀ.
        """
        scale = self.scale / (SPLIT_FP16_SCALE**2 if split_fp16 else 1)
        unit = scale if late else 1.0
        exponent = math.log2(math.e) * unit
        coarse = min(1.0, 2.0 ** math.floor(math.log2(exponent)))
        kept_scale = 1 / (1 - self.rate) if self.rate < 1 else 0.0
        steps = [n if math.isinf(n) else min(max(n / unit, -_LARGEST), _LARGEST) for n in self.numbers]
        flag = [self.masked_stay_low] if self.masked_stay_low else []
        numbers = (scale, exponent, coarse, MASKED_OUT / 2 / unit, kept_scale, self.scale, *steps, *flag)
        drop_below = min(round(self.rate * 2**32), 2**32 - 1) - 2**31
        limits = (*band, drop_below, *(limit for band in self.bands for limit in band))
        sides = zip(self.sides, self.readable, strict=True)
        layouts = tuple(
            number for view, readable in sides for number in (*aligned_together(axes.strides(view)), *readable)
        )
        tensors = tuple(view.buffer for view in self.sides)
        return axes.sizes, tensors or (0,), layouts or (0,), numbers, limits, self.queries, self.keys
