"""What a Gluon kernel is compiled for. No length is part of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from fusepass.kernels.attention.layout import View


class Steps(NamedTuple):
    """What a call does to its scores, in the forms that the Gluon kernels have."""

    upper: int | None = None  # the highest diagonal that a causal mask keeps
    pair: View | None = None
    key_bias: View | None = None


@dataclass(frozen=True)
class Plan:
    dim: int
    part_name: str
    causal: bool
    rounds: bool  # the model holds its scores in half precision
    step: int  # keys in one step of the loop, or queries for the keys' gradients
    stacked: int  # warpgroups that share a matrix
    matrices: int  # in one tile
    stages: int
    own_stages: int  # for the rows that the warpgroups own
    holds: bool  # those rows are kept in registers
    pingpong: bool  # the warpgroups alternate at the tensor cores, by ping-pong barriers
    order: str  # of a step's two products in the forward: see `key_loop`
    ragged: bool = False  # the steps do not divide the loop's length
    split_fp16: bool = False
    pair_steps: int = 0  # for which the pair bias has room
    key_bias: bool = False
    saves: bool = False
    unshifted: bool = False

    @property
    def groups(self) -> int:
        return self.stacked * self.matrices

    @property
    def rows(self) -> int:
        return 64 * self.stacked

    @property
    def parts(self) -> int:
        return 2 if self.split_fp16 else 1

    @property
    def part_type(self) -> Any:
        return getattr(tl, self.part_name)
