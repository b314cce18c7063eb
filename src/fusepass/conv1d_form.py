"""What one conv1d call computes, apart from its tensors and its padding. The op and the kernels share it.

Tensors come in this order: x [B, C, L], the weight [D, C / groups, K] and perhaps the bias [D].
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

MOST_TAPS = 32
WIDEST_GROUP = 8  # channels, of the input and of the result


@dataclass(frozen=True, eq=False)  # there is one for each form string, and hashing it is on every call's path
class Form:
    dilation: int
    flipped: bool  # the weight's taps are read from the last
    silu: bool
    dtype: torch.dtype  # of the result
    order: tuple[int, ...]  # the result's axes, from the slowest in memory
