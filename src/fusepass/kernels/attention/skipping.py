"""Which of a call's masks let a kernel skip blocks, and the launches that list those blocks."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
import triton

from fusepass.kernels.attention.key_loop import fusepass_attention_block_list, fusepass_attention_block_mask
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.lifting import Lift
from fusepass.kernels.attention.plan import Plan, PlannedStep, Side, Steps
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.spec import BELOW_ANY_PRODUCT, MASKED_OUT


class Skipping:
    def __init__(self, problem: Problem, enabled: bool = True, over_keys: bool = True) -> None:
        self._problem = problem
        self._cut = self._choose_cut()
        self._removers = self._find_removers() if enabled else []
        self.banded = [step for step in self._removers if step.has_lower or step.has_upper]
        self.block_masked = self._worth_a_block_mask(over_keys)
        bands = [problem.bands[step.index] for step in self.banded] or [(-problem.queries, problem.keys)]
        self.band = max(lower for lower, _ in bands), min(upper for _, upper in bands)

    def _choose_cut(self) -> float:
        """The highest value by which a bias masks a key out. One above fp32's lowest costs a pass over Q and K."""
        problem = self._problem
        biases = [step for step in problem.steps() if step.kind == "add" and not step.joins]
        in_fp16 = any(problem.sides[step.side.index].buffer.meta.dtype == torch.float16 for step in biases)
        cut = MASKED_OUT if in_fp16 else BELOW_ANY_PRODUCT
        return cut if all(Lift(problem, step, cut).can_be_ruled_out for step in biases) else -math.inf

    def _lift(self, step: PlannedStep) -> Lift:
        return Lift(self._problem, step, self._problem.numbers[step.index] if step.is_mask else self._cut)

    @property
    def lifts(self) -> list[Lift]:
        """The lifts that the GPU must rule out.

        A fill counts even if it skips nothing, as it replaces an earlier −inf.
        """
        used = [*self.banded, *self.block_masked]
        lifts = (self._lift(step) for step in self._removers if used and (step in used or step.kind == "fill"))
        return [lift for lift in lifts if lift.needs_a_check]

    def _find_removers(self) -> list[PlannedStep]:
        """The steps that can mask a key out, and that no other step is left to undo."""
        removers = []
        for step in reversed(self._problem.steps()):
            number = self._problem.numbers[step.index]
            masks = (step.is_mask and number <= MASKED_OUT) or (step.kind == "add" and not step.joins)
            if masks and self._lift(step).can_be_ruled_out:
                removers.append(step)
            elif step.kind in ("times", "cap", "fill") or (step.kind == "penalty" and not number <= 0):
                break
        return removers[::-1]

    def _shape(self, step: PlannedStep) -> tuple[int, ...]:
        return self._problem.sides[step.side.index].distinct

    def _heads(self, step: PlannedStep) -> int:
        """The number of heads over which a step's tensor varies.

        What all heads share is likely a mask. A bias for each head would leave no block clear.
        """
        return math.prod(self._shape(step)[-3:-2])

    def _worth_a_block_mask(self, over_keys: bool) -> list[PlannedStep]:
        problem = self._problem
        if not problem.may_use_block_mask:
            return []
        chosen: list[PlannedStep] = []
        candidates = [step for step in self._removers if step.side.along_keys]
        for step in sorted(candidates, key=lambda s: (not s.is_mask, self._heads(s), math.prod(self._shape(s)))):
            joint = math.prod(map(max, zip(*map(self._shape, (*chosen, step)), strict=True)))
            if step.is_mask or (2 * joint <= problem.scores and not (chosen and self._heads(step) > 1)):
                chosen.append(step)
        # A list slows a wide head's loop over the queries by a quarter, and a key mask tells it nothing about those.
        is_flat = not any(step.side.along_queries for step in chosen)
        return [] if is_flat and not over_keys and problem.width > 64 else chosen

    @property
    def seldom_read(self) -> list[int]:
        """The sides that are likely needed only in a few blocks."""
        return [step.side.index for step in self.block_masked if self._heads(step) == 1]

    @property
    def strands(self) -> bool:
        """Whether a row might need the removed blocks. It cannot if −inf removes them and no later fill undoes that."""
        problem, (lower, upper) = self._problem, self.band
        every_row_has_a_key = lower <= min(upper, problem.keys - problem.queries) and upper >= 0
        deciding = [step for step in self._removers if step in self.banded or step.kind == "fill"]
        certain = every_row_has_a_key and all(problem.numbers[step.index] == -math.inf for step in deciding)
        return bool(self.block_masked or (self.banded and not certain))

    def in_a_clear_block(self, steps: list[PlannedStep]) -> list[PlannedStep]:
        left = []
        for step in steps:
            rest = replace(step, has_lower=False, has_upper=False) if step in self.banded else step
            rest = replace(rest, side=Side()) if step in self.block_masked else rest
            if rest.has_side or rest.has_lower or rest.has_upper or rest.kind == "cap":
                left.append(rest)
        return left

    def lists(self, plan: Plan, over_keys: bool) -> View:
        """Each program's blocks in the order of its loop. Heads that share the masks share the lists."""
        problem, program = self._problem, self._problem.program
        *outer, mask_rows, _ = map(max, zip(*map(self._shape, self.block_masked), strict=True))
        flat = mask_rows == 1 and not self.banded
        rows = 1 if flat else triton.cdiv(problem.queries, plan.block_q)
        columns = triton.cdiv(problem.keys, plan.block_k)
        length, block = (problem.keys, plan.block_k) if over_keys else (problem.queries, plan.block_q)
        owners, total = rows if over_keys else columns, triton.cdiv(length, block)
        table = View.of(program.empty((*outer, rows, columns), torch.int8))
        lists = View.of(program.empty((*outer, owners, 2 + total), torch.int32))
        axes = Axes(outer, (table, lists, *(problem.sides[step.side.index] for step in self.block_masked)))
        read = self.block_masked + [replace(step, side=Side()) for step in self.banded if step not in self.block_masked]
        plan = plan.without_loop(rank=len(axes.sizes), steps=Steps(tuple(read)))

        args = axes.unspecialized_argument(table), *problem.scene(axes, self.band), rows, columns, self._cut, plan
        program.launch(fusepass_attention_block_mask, (axes.count * rows * columns,), *args, num_warps=1 if flat else 4)
        kinds = axes.unspecialized_argument(table if over_keys else table.exchanged(-2, -1))
        sizes = axes.sizes, owners, length // block, total
        program.launch(
            fusepass_attention_block_list,
            (axes.count * owners,),
            kinds,
            axes.unspecialized_argument(lists),
            *sizes,
            plan,
            num_warps=1,
        )
        return lists
