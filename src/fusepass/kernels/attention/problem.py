"""One call's tensors, steps and numbers, and the arguments and plan of each launch that works on them."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton

from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.form import MASKED_OUT, MASKS, Form
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.plan import QUICK_SCALE, Plan, PlannedStep, Side, Steps
from fusepass.kernels.attention.walk import schedule, survey
from fusepass.kernels.program import Buffer, Program

_LARGEST = torch.finfo(torch.float32).max


@dataclass(frozen=True)
class Launch:
    plan: Plan
    axes: Axes
    scene: tuple[Any, ...]  # the arguments from `sizes` to `keys`
    lists: tuple[Any, ...]
    options: dict[str, Any]

    def matrices(self, *views: View) -> list[tuple[Any, ...]]:
        return [self.axes.argument(view, self.plan.unit) for view in views]


class Problem:
    def __init__(
        self, program: Program, buffers: Sequence[Buffer], form: Form, numbers: Sequence[float], limits: Sequence[int]
    ) -> None:
        self.program, self.form = program, form
        self.scale, self.rate, *self.numbers = numbers
        self.q, self.k, self.v, *self.sides = map(View.of, buffers)
        self.dtype, self.keys = buffers[0].meta.dtype, self.k.shape[-2]
        lowest, highest = -self.queries, self.keys
        self.bands = [
            tuple(min(max(limit, lowest), highest) for limit in limits[2 * n : 2 * n + 2]) if step.band else (lowest, highest)
            for n, step in enumerate(form.steps)
        ]  # fmt: skip
        self.readable = [(self.queries, self.keys)] * len(self.sides)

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
    def groups(self) -> list[int]:
        """The outer axes along which heads share K and V."""
        return [axis for axis, size in enumerate(self.outer) if self.k.shape[axis] < size]

    def align_sides(self, axis: int = -1) -> None:
        """Copies each side that several heads share, unless 16 bytes at a time can be read along `axis` as it is.

        Only such loads are pipelined. A surveyed mask is mostly not read at all, and is not worth transposing.
        """
        masks = [step.side.index for step in self._surveyed(self._removers(self.steps()))] if axis == -2 else []
        for n, side in enumerate(self.sides):
            view = side.exchanged(axis, -1)
            *outer, rows, columns = shape = view.distinct
            numbers = (*view.strides[:-1], self.readable[n][axis])
            aligned = view.strides[-1] == 1 and not any(number % 16 for number in numbers)
            shared = self.scores >= max(tuning.PREPARE_FROM_SCORES, 4 * math.prod(shape))
            if aligned or columns == 1 or not shared or (n in masks and math.prod(outer[-1:]) == 1):
                continue
            pitch = triton.cdiv(columns, 16) * 16
            copy = self.program.empty((*outer, rows, pitch), view.buffer.meta.dtype)

            def fill(target: Any, source: Any, shape: Any = shape, strides: Any = view.strides) -> None:
                target[..., : shape[-1]].copy_(source.as_strided(shape, strides))

            self.program.call(fill, copy, view.buffer)
            self.sides[n] = View.of(copy, shape).exchanged(axis, -1)
            self.readable[n] = (self.queries, pitch) if axis == -1 else (pitch, self.keys)

    def _side(self, index: int) -> Side:
        return Side(index, *(stride != 0 for stride in self.sides[index].strides[-2:]))

    def steps(self) -> list[PlannedStep]:
        steps, sides = [], 0
        for n, (step, (lower, upper)) in enumerate(zip(self.form.steps, self.bands, strict=True)):
            side = self._side(sides) if step.tensor else Side()
            sides += step.tensor
            bounded = step.band and lower > -self.queries, step.band and upper < self.keys
            joins = n > 0 and self.form.steps[n - 1].kind == "hold"
            steps.append(PlannedStep(step.kind, n, side, step.inverted, *bounded, self.numbers[n] != 1, joins))
        return steps

    def _removers(self, steps: list[PlannedStep]) -> list[PlannedStep]:
        """The steps that can mask a key out, and that no later step can undo."""
        removers = []
        for step in reversed(steps):
            low = self.numbers[step.index] <= MASKED_OUT
            if step.kind in ("times", "cap") or (step.is_mask and not low):
                break
            if step.is_mask or (step.kind == "add" and not step.joins):
                removers.append(step)
        return removers[::-1]

    def _surveyed(self, removers: list[PlannedStep]) -> list[PlannedStep]:
        """Those whose tensors are worth reading ahead: boolean masks first, then what all heads share."""
        if self.keys < tuning.SURVEY_FROM_KEYS or self.scores < tuning.PREPARE_FROM_SCORES:
            return []
        shapes = {step: self.sides[step.side.index].distinct for step in removers if step.side.along_keys}
        chosen: list[PlannedStep] = []
        for step in sorted(shapes, key=lambda s: (not s.is_mask, math.prod(shapes[s][-3:-2]), math.prod(shapes[s]))):
            joint = math.prod(map(max, zip(*(shapes[other] for other in (*chosen, step)), strict=True)))
            dense = chosen and math.prod(shapes[step][-3:-2]) > 1  # a bias for each head would leave no block clear
            if step.is_mask or (2 * joint <= self.scores and not dense):
                chosen.append(step)
        return chosen

    def tiles(self, kernel: str, quick: bool = False) -> tuning.Tiles:
        work = tuning.Work(
            kernel,
            arithmetic="quick" if quick else "fp32" if self.dtype == torch.float32 else "half",
            parts=self._parts(quick),
            width=tuning.padded(max(self.q.shape[-1], self.v.shape[-1])),
            tile_bytes=sum(view.buffer.meta.element_size() for view in self.sides if all(view.strides[-2:])),
            light=len(self.form.steps) <= 2 and not self.form.dropout,
        )
        tiles = tuning.tiles(work, self.program.capability)
        queries, keys = min(tiles.queries, tuning.padded(self.queries)), min(tiles.keys, tuning.padded(self.keys))
        owned, full = (keys, tiles.keys) if kernel == "key_gradients" else (queries, tiles.queries)
        return tiles._replace(queries=queries, keys=keys, warps=tiles.warps if owned == full else min(tiles.warps, 4))

    def _parts(self, quick: bool) -> int:
        return 1 if self.dtype != torch.float32 else 2 + (self.form.precision == "highest") - quick

    def launch(
        self,
        kernel: str,
        matrices: Sequence[View],
        others: Sequence[View] = (),
        inner: Collection[int] | None = None,
        quick: bool = False,
    ) -> Launch:
        """Also surveys the masks, if that pays. `matrices` are q, k, v and the like, and `others` any further views."""
        tiles, steps = self.tiles(kernel, quick), self.steps()
        removers = self._removers(steps) if kernel in ("attend", "query_gradient", "key_gradients") else []
        surveyed = self._surveyed(removers)
        banded = [step for step in removers if step.has_lower or step.has_upper]
        lower = max((self.bands[step.index][0] for step in banded), default=-self.queries)
        upper = min((self.bands[step.index][1] for step in banded), default=self.keys)
        every_row_has_a_key = lower <= min(upper, self.keys - self.queries) and upper >= 0
        certain = every_row_has_a_key and all(self.numbers[step.index] == -math.inf for step in banded)

        def in_clear_block(step: PlannedStep) -> PlannedStep:
            rest = replace(step, has_lower=False, has_upper=False) if step in banded else step
            return replace(rest, side=Side()) if step in surveyed else rest

        left = [rest for rest in map(in_clear_block, steps) if rest.has_side or rest.has_lower or rest.has_upper or rest.kind == "cap"]  # fmt: skip
        over_keys = kernel != "key_gradients"
        length, block = (self.keys, tiles.keys) if over_keys else (self.queries, tiles.queries)
        has_edges = bool(banded or surveyed or length % block)
        late = 2**-40 < self.scale < 2**40 and not self.form.sinks and all(step.kind in MASKS for step in steps)
        aligned = all(view.strides[-1] == 1 for view in matrices)
        count = len(self.sides)
        plan = Plan(
            rank=0,
            unit=math.gcd(8, *(stride for view in matrices for stride in view.strides[:-1])) if aligned else 1,
            wide=any(view.span >= 2**31 for view in (*matrices, *others, *self.sides)),
            dim=self.q.shape[-1],
            value_dim=self.v.shape[-1],
            block_q=tiles.queries,
            block_k=tiles.keys,
            even_q=self.queries % tiles.queries == 0,
            even_k=self.keys % tiles.keys == 0,
            stages=tiles.stages,
            edge_stages=tiles.stages if banded or surveyed or length <= 2 * block else 1,
            part_name="float16" if quick or self.dtype == torch.float16 else "bfloat16",
            parts=self._parts(quick),
            quick=quick,
            sides=count,
            steps=Steps(tuple(steps)),
            clear_steps=Steps(tuple(left)),
            late_scale=late,
            sinks=self._side(count - 1 - 2 * self.form.dropout) if self.form.sinks else Side(),
            row_keys=self._side(count - 2) if self.form.dropout else Side(),
            column_keys=self._side(count - 1) if self.form.dropout else Side(),
            banded=bool(banded),
            listed=bool(surveyed),
            has_clear=length > 2 * block or not has_edges,
            has_edges=has_edges,
            strands=bool(surveyed or (banded and not certain)),
        )
        drop_below = min(round(self.rate * 2**32), 2**32 - 1) - 2**31
        limits = (lower, upper, drop_below, *(limit for band in self.bands for limit in band))
        lists = self.q
        if surveyed:
            read = [step if step in surveyed else replace(step, side=Side()) for step in steps if step in surveyed + banded]
            lists = self._lists(replace(plan, steps=Steps(tuple(read))), limits, over_keys)
        views = (*matrices, *others, *self.sides, lists)
        near = self._sharing_a_side(0 if tiles.heads > 1 and not surveyed else tuning.FITS_L2)
        axes = Axes(self.outer, views, self.groups if inner is None else inner, near)
        if tiles.heads > 1 and near and not surveyed and self.scores >= tuning.PREPARE_FROM_SCORES:
            common = sum((not axes.strides(view)[-3]) << n for n, view in enumerate(self.sides))
            plan = replace(plan, heads=tiles.heads, common_sides=common)
        plan = replace(plan, rank=len(axes.sizes), shared_axis=axes.sizes[-1] % axes.shared == 0)
        # Contracting a product into a later sum would let a score differ from the maximum that was taken of it.
        options = {"num_warps": tiles.warps, "num_stages": 1, "maxnreg": tiles.registers, "enable_fp_fusion": False}
        scene = self._scene(axes, self._numbers(late, quick), limits)
        return Launch(plan, axes, scene, axes.argument(lists), options)

    def _sharing_a_side(self, least_bytes: int) -> list[int]:
        sizes = {view: math.prod(view.distinct) * view.buffer.meta.element_size() for view in self.sides}
        largest = max(sizes, key=sizes.__getitem__, default=None)
        if largest is None or sizes[largest] <= least_bytes:
            return []
        return [axis for axis in range(len(self.outer)) if self.outer[axis] > 1 and not largest.strides[axis]]

    def _numbers(self, late: bool, quick: bool) -> tuple[float, ...]:
        """In the order that `scores` names. With a late scale the scores stay in the units of Q Kᵀ."""
        scale = self.scale / (QUICK_SCALE**2 if quick else 1)
        unit = scale if late else 1.0
        steps = [n if math.isinf(n) else min(max(n / unit, -_LARGEST), _LARGEST) for n in self.numbers]
        kept_scale = 1 / (1 - self.rate) if self.rate < 1 else 0.0
        exponent = math.log2(math.e) * unit
        coarse = min(1.0, 2.0 ** math.floor(math.log2(exponent)))
        return (scale, exponent, coarse, MASKED_OUT / 2 / unit, kept_scale, self.scale, *steps)

    def _scene(self, axes: Axes, numbers: tuple[float, ...], limits: tuple[int, ...]) -> tuple[Any, ...]:
        sides = zip(self.sides, self.readable, strict=True)
        layouts = tuple(number for view, readable in sides for number in (*axes.strides(view), *readable))
        tensors = tuple(view.buffer for view in self.sides)
        return axes.sizes, tensors or (0,), layouts or (0,), numbers, limits, self.queries, self.keys

    def _lists(self, plan: Plan, limits: tuple[int, ...], over_keys: bool) -> View:
        """Each program's blocks in the order of its walk. Heads that share the masks share the lists."""
        program, steps = self.program, plan.steps.items
        masks = [self.sides[step.side.index] for step in steps if step.has_side]
        *outer, mask_rows, _ = map(max, zip(*(mask.distinct for mask in masks), strict=True))
        rows = triton.cdiv(self.queries, plan.block_q) if mask_rows > 1 or plan.banded else 1
        columns = triton.cdiv(self.keys, plan.block_k)
        length, block, owners = (self.keys, plan.block_k, rows) if over_keys else (self.queries, plan.block_q, columns)
        total = triton.cdiv(length, block)
        table = View.of(program.empty((*outer, rows, columns), torch.int8))
        lists = View.of(program.empty((*outer, owners, 2 + total), torch.int32))
        axes = Axes(outer, (table, lists, *masks))
        plan = replace(plan, rank=len(axes.sizes))
        scene = self._scene(axes, self._numbers(False, False), limits)
        warps = 4 if mask_rows > 1 or plan.banded else 1
        program.launch(survey, (axes.count * rows * columns,), axes.argument(table), *scene, rows, columns, plan, num_warps=warps)  # fmt: skip
        kinds = axes.argument(table if over_keys else table.exchanged(-2, -1))
        sizes = (axes.sizes, owners, length // block, total, max(128, triton.next_power_of_2(total)))
        program.launch(schedule, (axes.count * owners,), kinds, axes.argument(lists), *sizes, plan, num_warps=1)
        return lists
