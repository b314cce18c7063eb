"""What a match finds, whichever way the model spells its attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusepass.graph.match.indices import Axis, Index, indices
from fusepass.graph.match.terms import Term
from fusepass.graph.trace.ir import Op
from fusepass.kernels.attention.spec import Step


class Computed(NamedTuple):
    """A step's tensor that the replacement has to make first, as `function(q, *arguments)`."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # terms among them become tensors


@dataclass(frozen=True)
class Attention:
    """root = dropout(softmax(steps(scale · query keyᵀ), sinks)) value."""

    root: Term
    query: Term
    key: Term
    value: Term
    axes: Sequence[Axis]  # of the scores: the outer ones, the queries and the keys
    dim: Axis  # the channels of Q and K
    channels: Axis  # those of V
    scale: float
    steps: Sequence[Step]  # each tensor is a term, or `Computed`
    sinks: Term | None
    dropout: float
    working: torch.dtype  # the coarser of the two products' dtypes
    computed: torch.dtype  # of the kernels' operands
    rounds: bool  # the model keeps its scores in that dtype
    replaces: Sequence[Op]
    deduced: Sequence[Term]  # read by the model, and not by us
    inductor_calls_sdpa: bool
    is_call: bool = False  # the model itself calls SDPA
    stored_like: Term | None = None  # the result's memory order, if that is not the root's

    @property
    def queries(self) -> Axis:
        return self.axes[-2]

    @property
    def keys(self) -> Axis:
        return self.axes[-1]

    @property
    def outer(self) -> tuple[Index, ...]:
        return indices(digit for axis in self.axes[:-2] for digit in axis)

    @property
    def trains(self) -> bool:
        return self.root.value.requires_grad


def outer_axes(axes: Sequence[Axis], inner: Axis) -> list[Axis]:
    """`axes` without the `inner` indices, and with one index on each. Those of size 1 stay, so no view is needed."""
    skipped = set(indices(inner))
    split = [[(index,) for index in indices(axis) if index not in skipped] if axis else [()] for axis in axes]
    return [axis for parts in split for axis in parts]
