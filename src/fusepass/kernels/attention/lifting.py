"""Whether a key that a finite number masks out is sure to weigh nothing.

Other terms of its score can lift it again: the biases, and Q Kᵀ if the mask is added. Where one might, its block is
skipped only after the GPU has shown that all of them together are too small to do so.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

from fusepass.kernels.attention import tuning
from fusepass.kernels.attention.layout import View
from fusepass.kernels.attention.plan import PlannedStep
from fusepass.kernels.attention.problem import Problem
from fusepass.kernels.attention.spec import BELOW_ANY_PRODUCT
from fusepass.kernels.runtime.launch_plan import Buffer

# The share of a mask's size that the other terms may add. A masked score then stays under −40,000, and a row skips
# only if its maximum is over −30,000.
_MOST_LIFT = 1 / 3


class Lift:
    """The terms that may raise a score after `step` has masked it, by giving or adding `level` or less."""

    def __init__(self, problem: Problem, step: PlannedStep, level: float) -> None:
        self._problem, self.level = problem, level
        first = step.index if step.kind == "fill" else 0
        others = [other for other in problem.steps()[first:] if other.index != step.index and level > -math.inf]
        self.biases = {other for other in others if other.kind in ("add", "hold")}
        self.has_product = step.kind != "fill" and level > BELOW_ANY_PRODUCT
        numbers = [(other.kind, problem.numbers[other.index]) for other in others if other not in self.biases]
        self.constant = sum(abs(n) if kind == "cap" else max(n, 0.0) for kind, n in numbers if kind != "times")
        self._is_scaled = any(kind == "times" for kind, _ in numbers)

    @property
    def needs_a_check(self) -> bool:
        return bool(self.biases or self.has_product)

    @property
    def can_be_ruled_out(self) -> bool:
        """Whether the terms can be shown to be too small, at less cost than the skipping saves."""
        problem = self._problem
        if not self.constant < -self.level * _MOST_LIFT:
            return False
        sizes = (math.prod(problem.sides[bias.side.index].distinct) for bias in self.biases)
        least = tuning.BOUND_PRODUCT_FROM_SCORES if self.has_product else tuning.PREPARE_FROM_SCORES
        pays = problem.scores >= least and all(4 * size <= problem.scores for size in sizes)
        return not self.needs_a_check or (pays and not self._is_scaled)


def check_lifts(problem: Problem, lifts: Sequence[Lift]) -> Buffer:
    """One boolean on the device: whether they are all too small. A NaN makes it false."""
    biases = sorted({bias for lift in lifts for bias in lift.biases}, key=lambda bias: bias.index)
    has_product, factors = any(lift.has_product for lift in lifts), [problem.numbers[bias.index] for bias in biases]
    room = min(-lift.level * _MOST_LIFT - lift.constant for lift in lifts) / (len(biases) + has_product)  # for each
    views = [problem.sides[bias.side.index] for bias in biases] + [problem.q, problem.k] * has_product
    layouts = [_without_repeats(view, n >= len(biases)) for n, view in enumerate(views)]
    scale = abs(problem.scale)

    def check(result: torch.Tensor, *given: torch.Tensor) -> None:
        tensors = [tensor.detach().as_strided(*layout) for tensor, layout in zip(given, layouts, strict=True)]
        terms = list(map(_highest, tensors, factors))
        if has_product:
            q, k = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).amax() for x in tensors[-2:])
            terms.append(scale * q * k)
        torch.lt(functools.reduce(torch.maximum, terms), room, out=result)

    result = problem.program.empty((), torch.bool)
    problem.program.call(check, result, *(view.buffer for view in views))
    return result


def _highest(bias: torch.Tensor, factor: float) -> torch.Tensor:
    extreme = (bias.amax() if factor > 0 else bias.amin()).float()
    return extreme if factor == 1 else extreme * factor


def _without_repeats(view: View, whole_rows: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*view.distinct[:-1], view.shape[-1]) if whole_rows else view.distinct, view.strides
