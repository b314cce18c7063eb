"""Whether a key that a finite number masks out is sure to weigh nothing.

Other terms of its score can lift it again: the biases, and Q Kᵀ if the mask is added. Where one might, its block is
skipped only after the GPU has shown that all of them together are too small to do so.
"""

import functools
import math
from collections.abc import Sequence

import torch

from fusepass.kernels.attention.call import Call, View
from fusepass.kernels.attention.config import preparing_pays
from fusepass.kernels.attention.spec import BELOW_ANY_PRODUCT, MASKS
from fusepass.kernels.runtime.launch_plan import Buffer

# The share of a mask's size that the other terms may add. A masked score then stays under −40,000, and a row skips
# only if its maximum is over −30,000.
_MOST_LIFT = 1 / 3


class Lift:
    """The terms that may raise a score after step `index` has masked it, by giving or adding `level` or less."""

    def __init__(self, call: Call, index: int, level: float) -> None:
        self._call, self.level = call, level
        fills = call.steps[index].kind == "fill"
        first = index if fills else 0
        others = {n: step for n, step in enumerate(call.steps) if n >= first and n != index and level > -math.inf}
        self.biases = {n for n, step in others.items() if step.kind in ("add", "hold")}
        self.has_product = not fills and level > BELOW_ANY_PRODUCT
        bounded = [step for step in others.values() if step.kind in ("cap", *MASKS)]
        self.constant = sum(abs(step.number) if step.kind == "cap" else max(step.number, 0.0) for step in bounded)
        self._is_scaled = any(step.kind == "times" for step in others.values())

    @property
    def needs_a_check(self) -> bool:
        return bool(self.biases or self.has_product)

    @property
    def can_be_ruled_out(self) -> bool:
        """Whether the terms can be shown to be too small, at less cost than the skipping saves."""
        call = self._call
        if not self.constant < -self.level * _MOST_LIFT:
            return False
        sizes = (math.prod(call.steps[n].tensor.distinct) for n in self.biases)
        pays = preparing_pays(call.scores, self.has_product) and all(4 * size <= call.scores for size in sizes)
        return not self.needs_a_check or (pays and not self._is_scaled)


def check_lifts(call: Call, lifts: Sequence[Lift]) -> Buffer:
    """One boolean on the device: whether they are all too small. A NaN makes it false."""
    biases = [step for n, step in enumerate(call.steps) if any(n in lift.biases for lift in lifts)]
    has_product, factors = any(lift.has_product for lift in lifts), [bias.number for bias in biases]
    room = min(-lift.level * _MOST_LIFT - lift.constant for lift in lifts) / (len(biases) + has_product)  # for each
    views = [bias.tensor for bias in biases] + [call.q, call.k] * has_product
    layouts = [_without_repeats(view, n >= len(biases)) for n, view in enumerate(views)]
    scale = abs(call.scale)

    def check(result: torch.Tensor, *given: torch.Tensor) -> None:
        tensors = [tensor.detach().as_strided(*layout) for tensor, layout in zip(given, layouts, strict=True)]
        terms = list(map(_highest, tensors, factors))
        if has_product:
            q, k = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32).amax() for x in tensors[-2:])
            terms.append(scale * q * k)
        torch.lt(functools.reduce(torch.maximum, terms), room, out=result)

    result = call.plan.empty((), torch.bool)
    call.plan.call(check, result, *(view.buffer for view in views))
    return result


def _highest(bias: torch.Tensor, factor: float) -> torch.Tensor:
    extreme = (bias.amax() if factor > 0 else bias.amin()).float()
    return extreme if factor == 1 else extreme * factor


def _without_repeats(view: View, whole_rows: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and strides under which each element comes once. A norm needs `whole_rows`."""
    return (*view.distinct[:-1], view.shape[-1]) if whole_rows else view.distinct, view.strides
