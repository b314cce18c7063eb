"""Which calls the Gluon kernels take, and their launches."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton

from fusepass.kernels.attention.hopper import tuning
from fusepass.kernels.attention.hopper.attend import attend_on_hopper
from fusepass.kernels.attention.hopper.gradients import key_gradients_on_hopper
from fusepass.kernels.attention.hopper.plan import Plan
from fusepass.kernels.attention.launch import may_scale_late
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.scores import FIRST_STEP
from fusepass.kernels.launcher import Descriptor, loosened
from fusepass.kernels.program import Buffer

_REGISTERS = {2: 168, 3: 128, 4: 96}  # for each thread at the start, by the number of warpgroups that compute
_LONGEST_STRIDE = 1 << 38  # a descriptor has 40 bits for one, in bytes
_MOST_ROWS = 1 << 30  # in all matrices together, so that tiles can be counted in 32 bits


class _Steps(NamedTuple):
    upper: int | None = None  # the highest diagonal that a causal mask keeps
    pair: View | None = None
    key_bias: View | None = None


@dataclass(frozen=True)
class Launch:
    """One that can run, and that is worth it."""

    problem: Problem
    plan: Plan
    steps: _Steps
    axes: Axes

    def attend(self, k: View, v: View, targets: Sequence[View], check: tuple[Buffer, float] | None = None) -> None:
        """The `targets` are the result, the same in fp32, and the statistics. `check` is for the quick path."""
        problem, plan, (_, pair, key_bias) = self.problem, self.plan, self.steps
        sources = (
            *(self._blocks(view, rows, plan.dim) for view, rows in ((problem.q, 64), (k, plan.step), (v, plan.step))),
            pair and self._blocks(pair, 64, plan.step),
            key_bias and self._blocks(key_bias, 1, plan.step),
        )
        written = tuple(map(self._target, targets, (8, 8, 1)))
        self._launch(attend_on_hopper, problem.queries, problem.keys, (*sources, written), check or loosened((0, 0)))

    def key_gradients(self, d_out: View, rows: Sequence[View], targets: Sequence[View]) -> None:
        """The `rows` are the statistics and δ, and the `targets` are dK and dV."""
        problem, plan = self.problem, self.plan
        heights = (problem.q, plan.step), (problem.k, 64), (problem.v, 64), (d_out, plan.step)
        sources = [self._blocks(view, height, plan.dim) for view, height in heights]
        sources += [self._blocks(view, 1, plan.step) for view in rows]
        written = tuple(self._target(view, 8) for view in targets)
        self._launch(key_gradients_on_hopper, problem.keys, problem.queries, (*sources, written))

    def _launch(self, kernel: Any, rows: int, walked: int, tensors: Sequence[Any], *rest: Any) -> None:
        problem, plan, blocks = self.problem, self.plan, triton.cdiv(rows, self.plan.rows)
        work = loosened(self._sizes), *loosened((rows, walked, self.steps.upper or 0))
        numbers = problem.scene(self.axes, (0, 0), not plan.pair_steps, plan.quick)[3][: FIRST_STEP.value]
        tiles = math.prod(self._sizes[:2]) * triton.cdiv(self._sizes[2], plan.matrices) * blocks
        team = blocks if plan.pair_steps else 1
        programs = min(problem.program.processors // team * team, tiles)
        options = {"num_warps": 4, "maxnreg": _REGISTERS[plan.groups], "enable_fp_fusion": False}
        problem.program.launch(kernel, (programs,), *tensors, work, numbers, *rest, plan, **options)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (1, 1, *self.axes.sizes)[-3:]

    def _strides(self, view: View) -> tuple[int, ...]:
        return (0, 0, *self.axes.strides(view))[-5:]

    def _blocks(self, view: View, rows: int, columns: int) -> Descriptor:
        strides, sizes = self._strides(view), (*self._sizes, *view.shape[-2:])
        shape = [size if stride else 1 for size, stride in zip(sizes, strides, strict=True)]
        return Descriptor(view.buffer, shape, [stride or 8 for stride in strides], [1, 1, 1, rows, columns])

    def _target(self, view: View, unit: int) -> tuple[Any, ...]:
        return view.buffer, *loosened([stride // unit for stride in self._strides(view)[:4]])


def for_attend(
    problem: Problem, targets: Sequence[View], saves: bool = False, parts: Sequence[View] = ()
) -> Launch | None:
    """The quick path gives the `parts` of K and V."""
    quick = bool(parts)
    if not problem.program.hopper or (problem.dtype == torch.float32 and not (quick and problem.parts(quick) == 2)):
        return None
    steps, views = _read_steps(problem, quick), (problem.q, *(parts or (problem.k, problem.v)), *problem.sides)
    if steps is None or (saves and steps.pair) or not _have_rows_in_line(problem, *views, *targets[:2]):
        return None
    pair, unshifted = steps.pair, problem.dtype == torch.bfloat16 and not saves
    inner = [axis for axis, stride in enumerate(pair.strides[:-2]) if not stride] if pair else problem.groups
    axes = Axes(problem.outer, (*views, *targets), inner)
    kind = "triangle" if pair else "quick" if quick else tuning.kind_of(problem.dtype, saves)
    if pair and (axes.strides(pair)[-3] or problem.keys > tuning.PAIR_KEYS):
        return None
    if not (launch := _planned(problem, kind, steps, axes)):
        return None
    pair_steps = tuning.PAIR_KEYS // launch.plan.step if pair else 0
    changes: Any = {"pair_steps": pair_steps, "key_bias": bool(steps.key_bias), "saves": saves, "unshifted": unshifted}
    ragged = problem.keys % launch.plan.step != 0 and not launch.plan.causal
    return replace(launch, plan=replace(launch.plan, quick=quick, ragged=ragged, **changes))


def for_key_gradients(problem: Problem, others: Sequence[View]) -> Launch | None:
    """The `others` are dO, the statistics, δ, dK and dV."""
    if not problem.program.hopper or problem.dtype == torch.float32 or problem.groups or problem.sides:
        return None
    steps, views = _read_steps(problem, False), (problem.q, problem.k, problem.v, *others)
    if steps is None or not _have_rows_in_line(problem, *views):
        return None
    launch = _planned(problem, "key_gradients", steps, Axes(problem.outer, views))
    return launch and replace(launch, plan=replace(launch.plan, ragged=problem.queries % launch.plan.step != 0))


def _planned(problem: Problem, kind: str, steps: _Steps, axes: Axes) -> Launch | None:
    dim, causal, fp32 = problem.q.shape[-1], steps.upper is not None, problem.dtype == torch.float32
    rows = axes.count * max(problem.queries, problem.keys)
    if len(axes.sizes) > 3 or dim != problem.v.shape[-1] or rows > _MOST_ROWS:
        return None
    lengths = (problem.keys, problem.queries) if kind == "key_gradients" else (problem.queries, problem.keys)
    tiles, work = tuning.tiles(kind, dim, causal), tuning.Work(axes.count, *lengths, problem.program.processors)
    if not (tiles and tuning.pays(kind, dim, causal, work)):
        return None
    if steps.pair and triton.cdiv(problem.queries, 64 * tiles.stacked) > problem.program.processors:
        return None
    part_name = "bfloat16" if problem.dtype == torch.bfloat16 else "float16"
    return Launch(problem, Plan(dim, part_name, causal, problem.form.rounds and not fp32, *tiles), steps, axes)


def _read_steps(problem: Problem, quick: bool) -> _Steps | None:
    """None, unless there are none, or only a causal mask, or a pair bias and perhaps a key bias in bfloat16."""
    form, steps = problem.form, problem.steps()
    if form.sinks or form.dropout or len(steps) > 2:
        return None
    if problem.sides:
        return _read_biases(problem)
    if not may_scale_late(problem, steps, quick):
        return None
    if not steps:
        return _Steps()
    step, (_, upper) = steps[0], problem.bands[0]
    low = problem.numbers[0] <= max(-1e9, torch.finfo(problem.dtype).min)  # as good as −inf, where each row keeps a key
    is_causal = len(steps) == 1 and step.has_upper and not step.has_lower and upper >= 0 and low
    absorbed = problem.dtype == torch.float16 and step.kind == "penalty" and form.rounds
    return _Steps(upper) if is_causal and not (quick or absorbed) else None


def _read_biases(problem: Problem) -> _Steps | None:
    steps, sides = problem.steps(), sorted(problem.sides, key=lambda side: not side.strides[-2])
    plain = all(step.kind in ("add", "hold") and step.has_side and not step.scaled for step in steps)
    in_bf16 = all(view.buffer.meta.dtype == torch.bfloat16 for view in (problem.q, *sides))
    one_term = len(steps) == 1 or problem.form.rounds  # two are added in half precision
    shaped = sides[0].strides[-2] and not any(side.strides[-2] for side in sides[1:])
    return _Steps(None, *sides) if plain and in_bf16 and one_term and shaped else None


def _have_rows_in_line(problem: Problem, *views: View) -> bool:
    """Whether each row is dense and starts at a multiple of 8 elements, and only a side's rows repeat."""

    def fits(view: View) -> bool:
        aligned = all(stride % 8 == 0 and stride < _LONGEST_STRIDE for stride in view.strides[:-1])
        distinct = view.strides[-2] or view.shape[-2] == 1 or view in problem.sides
        return bool(aligned and distinct and view.strides[-1] == 1 and problem.program.is_aligned(view.buffer))

    return all(map(fits, views))
