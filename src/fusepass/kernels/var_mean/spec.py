"""What one var_mean call computes, apart from its tensor. The op and the kernels share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    dims: tuple[int, ...]  # reduced, none negative
    keepdim: bool
    correction: float
    root: bool  # the first result is the standard deviation
    dtype: torch.dtype  # of the results. x is rounded to it first

    def shape(self, sizes: Sequence[Any]) -> list[Any]:
        """The shape of a result."""
        return [
            1 if dim in self.dims else size for dim, size in enumerate(sizes) if self.keepdim or dim not in self.dims
        ]

    def count(self, sizes: Sequence[Any]) -> Any:
        return math.prod([sizes[dim] for dim in self.dims])
