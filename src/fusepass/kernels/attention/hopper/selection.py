"""Which calls the Gluon kernels take. Gluon is imported only once one is taken."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from fusepass.kernels.attention.hopper import tuning
from fusepass.kernels.attention.hopper.plan import Plan, Steps
from fusepass.kernels.attention.launch import may_scale_late
from fusepass.kernels.attention.layout import Axes, View
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.spec import acts_as_minus_infinity

if TYPE_CHECKING:
    from fusepass.kernels.attention.hopper.launch import Launch

_LONGEST_STRIDE = 1 << 38  # a descriptor has 40 bits for one, in bytes
_MOST_ROWS = 1 << 30  # in all matrices together, so that tiles can be counted in 32 bits


def for_attend(
    problem: Problem, targets: Sequence[View], saves: bool = False, parts: Sequence[View] = ()
) -> Launch | None:
    """The forward's launch, or None where the portable kernel is to run. Split-fp16 gives the `parts` of K and V."""
    split_fp16 = bool(parts)
    if not problem.program.hopper or (
        problem.dtype == torch.float32 and not (split_fp16 and problem.parts(split_fp16) == 2)
    ):
        return None
    steps, views = _read_steps(problem, split_fp16), (problem.q, *(parts or (problem.k, problem.v)), *problem.sides)
    if steps is None or not _have_rows_in_line(problem, *views, *targets[:2]):
        return None
    if steps.pair:
        kind = "saving_with_pairs" if saves else "triangle"
    else:
        kind = "split_fp16" if split_fp16 else tuning.kind_of(problem.dtype, saves)
    if not (launch := _planned(problem, kind, steps, (*views, *targets))):
        return None
    unshifted = problem.dtype == torch.bfloat16 and not saves
    return replace(launch, plan=replace(launch.plan, split_fp16=split_fp16, saves=saves, unshifted=unshifted))


def for_key_gradients(problem: Problem, others: Sequence[View]) -> Launch | None:
    """The launch for dK and dV, or None. The `others` are dO, the statistics, δ, dK and dV."""
    if not problem.program.hopper or problem.dtype == torch.float32 or problem.groups:
        return None
    steps, views = _read_steps(problem, False), (problem.q, problem.k, problem.v, *problem.sides, *others)
    if steps is None or not _have_rows_in_line(problem, *views):
        return None
    kind = "key_gradients_with_pairs" if steps.pair else "key_gradients"
    return _planned(problem, kind, steps, views, over_keys=False)


def for_query_gradient(problem: Problem, saved: Sequence[View], targets: Sequence[View]) -> Launch | None:
    """The launch for dQ, or None. The others are the arguments of `Launch.query_gradient`."""
    if not problem.program.hopper or problem.dtype == torch.float32 or problem.sides:
        return None
    steps, views = _read_steps(problem, False), (problem.q, problem.k, problem.v, *saved, targets[0])
    if steps is None or not _have_rows_in_line(problem, *views):
        return None
    return _planned(problem, "query_gradient", steps, (*views, targets[1]))


def for_pair_gradient(problem: Problem, side: int, saved: Sequence[View], targets: Sequence[View]) -> Launch | None:
    """The launch for dQ and a side's gradient, or None.

    That side must be a pair bias. The others are the arguments of `Launch.pair_gradient`.
    """
    steps = _read_steps(problem, False) if problem.program.hopper else None
    if not steps or steps.pair is not problem.sides[side] or targets[2].shape != steps.pair.distinct:
        return None
    views = (problem.q, problem.k, problem.v, *problem.sides, *saved, targets[0])
    if not _have_rows_in_line(problem, *views):
        return None
    launch = _planned(problem, "pair_gradient", steps, (*views, *targets))
    return launch if launch and launch.axes.shared == launch.axes.sizes[-1] else None


def _planned(problem: Problem, kind: str, steps: Steps, views: Sequence[View], over_keys: bool = True) -> Launch | None:
    from fusepass.kernels.attention.hopper.launch import Launch

    rows, loop_length = (problem.queries, problem.keys) if over_keys else (problem.keys, problem.queries)
    (upper, pair, key_bias), dim, processors = steps, problem.q.shape[-1], problem.program.processors
    inner = [axis for axis, stride in enumerate(pair.strides[:-2]) if not stride] if pair else problem.groups
    axes, causal = Axes(problem.outer, views, inner), upper is not None
    if len(axes.sizes) > 3 or dim != problem.v.shape[-1] or axes.count * max(rows, loop_length) > _MOST_ROWS:
        return None
    tiles = tuning.tiles(kind, dim, causal)
    if not (
        tiles and tuning.pays(kind, dim, causal, tuning.Work(axes.count, rows, loop_length, processors, axes.sizes[-1]))
    ):
        return None
    if pair and (
        axes.strides(pair)[-3] or max(rows, loop_length) > min(tuning.PAIR_LENGTH, 64 * tiles.stacked * processors)
    ):
        return None
    part_name = "bfloat16" if problem.dtype == torch.bfloat16 else "float16"
    plan = Plan(dim, part_name, causal, problem.spec.rounds and problem.dtype != torch.float32, *tiles)
    pair_steps = tuning.PAIR_LENGTH // tiles.step if pair else 0
    ragged = loop_length % tiles.step != 0 and not (causal and over_keys)  # the mask ends at the last key
    plan = replace(plan, ragged=ragged, pair_steps=pair_steps, key_bias=bool(key_bias))
    return Launch(problem, plan, steps, axes, rows, loop_length)


def _read_steps(problem: Problem, split_fp16: bool) -> Steps | None:
    """The call's steps as the Gluon kernels take them.

    None, unless there are none, or only a causal mask, or a pair bias and perhaps a key bias in bfloat16.
    """
    spec, steps = problem.spec, problem.steps()
    if spec.sinks or spec.dropout or len(steps) > 2:
        return None
    if problem.sides:
        return _read_biases(problem)
    if not may_scale_late(problem, steps, split_fp16):
        return None
    if not steps:
        return Steps()
    step, (_, upper) = steps[0], problem.bands[0]
    low = acts_as_minus_infinity(step.kind, problem.numbers[0], problem.dtype if spec.rounds else torch.float32)
    is_causal = len(steps) == 1 and step.has_upper and not step.has_lower and upper >= 0 and low
    absorbed = problem.dtype == torch.float16 and step.kind == "penalty" and spec.rounds
    return Steps(upper) if is_causal and not (split_fp16 or absorbed) else None


def _read_biases(problem: Problem) -> Steps | None:
    steps, sides = problem.steps(), sorted(problem.sides, key=lambda side: not side.strides[-2])
    plain = all(step.kind in ("add", "hold") and step.has_side and not step.scaled for step in steps)
    in_bf16 = all(view.buffer.meta.dtype == torch.bfloat16 for view in (problem.q, *sides))
    one_term = len(steps) == 1 or problem.spec.rounds  # two are added in half precision, here as in `paired`
    shaped = sides[0].strides[-2] and not any(side.strides[-2] for side in sides[1:])
    return Steps(None, *sides) if plain and in_bf16 and one_term and shaped else None


def _have_rows_in_line(problem: Problem, *views: View) -> bool:
    """Whether each row is dense and starts at a multiple of 8 elements, and only a side's rows repeat."""

    def fits(view: View) -> bool:
        aligned = all(stride % 8 == 0 and stride < _LONGEST_STRIDE for stride in view.strides[:-1])
        distinct = view.strides[-2] or view.shape[-2] == 1 or view in problem.sides
        return bool(aligned and distinct and view.strides[-1] == 1 and problem.program.is_aligned(view.buffer))

    return all(map(fits, views))
