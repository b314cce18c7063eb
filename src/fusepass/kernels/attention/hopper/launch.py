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
from fusepass.kernels.attention.hopper.key_gradients import key_gradients_on_hopper
from fusepass.kernels.attention.hopper.pair_gradient import SLAB_STRIP, SLAB_TILE, add_slabs, pair_gradient_on_hopper
from fusepass.kernels.attention.hopper.plan import Plan
from fusepass.kernels.attention.hopper.query_gradient import query_gradient_on_hopper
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
    rows: int  # as in `tuning.Work`
    walked: int

    def attend(self, k: View, v: View, targets: Sequence[View], check: tuple[Buffer, float] | None = None) -> None:
        """The `targets` are the result, the same in fp32, and the statistics. `check` is for the quick path."""
        problem, plan, (_, pair, key_bias) = self.problem, self.plan, self.steps
        sources = (
            *(self._blocks(view, rows, plan.dim) for view, rows in ((problem.q, 64), (k, plan.step), (v, plan.step))),
            pair and self._blocks(pair, 64, plan.step),
            key_bias and self._blocks(key_bias, 1, plan.step),
        )
        written = tuple(map(self._target, targets, (8, 8, 1)))
        self._launch(attend_on_hopper, self._programs, (*sources, written), check or loosened((0, 0)))

    def key_gradients(self, d_out: View, rows: Sequence[View], targets: Sequence[View]) -> None:
        """The `rows` are the statistics and δ, and the `targets` are dK and dV."""
        problem, plan, (_, pair, key_bias) = self.problem, self.plan, self.steps
        heights = (problem.q, plan.step), (problem.k, 64), (problem.v, 64), (d_out, plan.step)
        sources = [self._blocks(view, height, plan.dim) for view, height in heights]
        sources += [self._blocks(view, 1, plan.step) for view in rows]
        biases = pair and self._blocks(pair, plan.step, 64), key_bias and self._blocks(key_bias, 1, 64)
        written = tuple(self._target(view, 8) for view in targets)
        self._launch(key_gradients_on_hopper, self._programs, (*sources, *biases, written))

    def query_gradient(self, saved: Sequence[View], targets: Sequence[View]) -> None:
        """`saved` is dO, the fp32 result and the statistics, and the `targets` are dQ and δ."""
        written = tuple(map(self._target, targets, (8, 1)))
        self._launch(query_gradient_on_hopper, self._programs, (*self._for_queries(saved), written))

    def pair_gradient(self, saved: Sequence[View], targets: Sequence[View]) -> None:
        """As `query_gradient`, with the bias's gradient as a third target."""
        plan, (_, pair, key_bias), program = self.plan, self.steps, self.problem.program
        assert pair and plan.step == 64
        sources = (
            *self._for_queries(saved),
            self._blocks(pair, 64, plan.step),
            key_bias and self._blocks(key_bias, 1, plan.step),
        )
        team = math.prod(self._sizes[:2]) * triton.cdiv(self.rows, plan.rows)
        pieces = max(1, min(program.processors // team, self._sizes[2] // 2))
        size = team * plan.groups * triton.cdiv(self.walked, plan.step) * SLAB_TILE.value
        slabs, (*written, result) = program.empty((pieces, size), torch.float32), map(self._target, targets, (8, 1, 1))
        self._launch(pair_gradient_on_hopper, team * pieces, (*sources, tuple(written), slabs))
        arguments = slabs, result, self._work, *loosened([pieces]), plan
        program.launch(add_slabs, (size // SLAB_STRIP.value,), *arguments, num_warps=8)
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
        numbers = problem.scene(self.axes, (0, 0), not plan.pair_steps, plan.quick)[3][: FIRST_STEP.value]
        options = {"num_warps": 4, "maxnreg": _REGISTERS[plan.groups], "enable_fp_fusion": False}
        problem.program.launch(kernel, (programs,), *tensors, self._work, numbers, *rest, plan, **options)

    @property
    def _work(self) -> tuple[Any, ...]:
        return loosened(self._sizes), *loosened((self.rows, self.walked, self.steps.upper or 0))

    @property
    def _programs(self) -> int:
        """Of a kernel that follows the rota."""
        blocks = triton.cdiv(self.rows, self.plan.rows)
        tiles = math.prod(self._sizes[:2]) * triton.cdiv(self._sizes[2], self.plan.matrices) * blocks
        team = blocks if self.plan.pair_steps else 1
        return min(self.problem.program.processors // team * team, tiles)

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
    kind = "triangle" if steps.pair else "quick" if quick else tuning.kind_of(problem.dtype, saves)
    if not (launch := _planned(problem, kind, steps, (*views, *targets))):
        return None
    unshifted = problem.dtype == torch.bfloat16 and not saves
    return replace(launch, plan=replace(launch.plan, quick=quick, saves=saves, unshifted=unshifted))


def for_key_gradients(problem: Problem, others: Sequence[View]) -> Launch | None:
    """The `others` are dO, the statistics, δ, dK and dV."""
    if not problem.program.hopper or problem.dtype == torch.float32 or problem.groups:
        return None
    steps, views = _read_steps(problem, False), (problem.q, problem.k, problem.v, *problem.sides, *others)
    if steps is None or not _have_rows_in_line(problem, *views):
        return None
    kind = "key_gradients_with_pairs" if steps.pair else "key_gradients"
    return _planned(problem, kind, steps, views, walks_keys=False)


def for_query_gradient(problem: Problem, saved: Sequence[View], targets: Sequence[View]) -> Launch | None:
    """The others are the arguments of `Launch.query_gradient`."""
    if not problem.program.hopper or problem.dtype == torch.float32 or problem.sides:
        return None
    steps, views = _read_steps(problem, False), (problem.q, problem.k, problem.v, *saved, targets[0])
    if steps is None or not _have_rows_in_line(problem, *views):
        return None
    return _planned(problem, "query_gradient", steps, (*views, targets[1]))


def for_pair_gradient(problem: Problem, side: int, saved: Sequence[View], targets: Sequence[View]) -> Launch | None:
    """Only if that side is a pair bias. The others are the arguments of `Launch.pair_gradient`."""
    steps = _read_steps(problem, False) if problem.program.hopper else None
    if not steps or steps.pair is not problem.sides[side] or targets[2].shape != steps.pair.distinct:
        return None
    views = (problem.q, problem.k, problem.v, *problem.sides, *saved, targets[0])
    if not _have_rows_in_line(problem, *views):
        return None
    launch = _planned(problem, "pair_gradient", steps, (*views, *targets))
    return launch if launch and launch.axes.shared == launch.axes.sizes[-1] else None


def _planned(
    problem: Problem, kind: str, steps: _Steps, views: Sequence[View], walks_keys: bool = True
) -> Launch | None:
    rows, walked = (problem.queries, problem.keys) if walks_keys else (problem.keys, problem.queries)
    (upper, pair, key_bias), dim, processors = steps, problem.q.shape[-1], problem.program.processors
    inner = [axis for axis, stride in enumerate(pair.strides[:-2]) if not stride] if pair else problem.groups
    axes, causal = Axes(problem.outer, views, inner), upper is not None
    if len(axes.sizes) > 3 or dim != problem.v.shape[-1] or axes.count * max(rows, walked) > _MOST_ROWS:
        return None
    tiles = tuning.tiles(kind, dim, causal)
    if not (
        tiles and tuning.pays(kind, dim, causal, tuning.Work(axes.count, rows, walked, processors, axes.sizes[-1]))
    ):
        return None
    if pair and (
        axes.strides(pair)[-3] or max(rows, walked) > min(tuning.PAIR_LENGTH, 64 * tiles.stacked * processors)
    ):
        return None
    part_name = "bfloat16" if problem.dtype == torch.bfloat16 else "float16"
    plan = Plan(dim, part_name, causal, problem.form.rounds and problem.dtype != torch.float32, *tiles)
    pair_steps = tuning.PAIR_LENGTH // tiles.step if pair else 0
    ragged = walked % tiles.step != 0 and not (causal and walks_keys)  # the mask ends at the last key
    plan = replace(plan, ragged=ragged, pair_steps=pair_steps, key_bias=bool(key_bias))
    return Launch(problem, plan, steps, axes, rows, walked)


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
    one_term = len(steps) == 1 or problem.form.rounds  # two are added in half precision, here as in `paired`
    shaped = sides[0].strides[-2] and not any(side.strides[-2] for side in sides[1:])
    return _Steps(None, *sides) if plain and in_bf16 and one_term and shaped else None


def _have_rows_in_line(problem: Problem, *views: View) -> bool:
    """Whether each row is dense and starts at a multiple of 8 elements, and only a side's rows repeat."""

    def fits(view: View) -> bool:
        aligned = all(stride % 8 == 0 and stride < _LONGEST_STRIDE for stride in view.strides[:-1])
        distinct = view.strides[-2] or view.shape[-2] == 1 or view in problem.sides
        return bool(aligned and distinct and view.strides[-1] == 1 and problem.program.is_aligned(view.buffer))

    return all(map(fits, views))
