"""What one conv1d call computes, apart from its tensors and its padding. The op and the kernels share it.

Tensors come in this order: x [B, C, L], the weight [D, C / groups, K], perhaps the bias [D], and any gates.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fusepass._torch.strides import dense_strides

MOST_TAPS = 32
MOST_DILATION = 2**24  # a lane reaches under 128 dilations from its start, and counts that in 32 bits
WIDEST_GROUP = 8  # channels, of the input and of the result


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    dilation: int
    flipped: bool  # the weight's taps are read from the last
    silu: bool
    skips_padding: bool  # as a convolution does its own. Otherwise an infinite tap makes NaN of it, as after `F.pad`
    dtype: torch.dtype  # of the result
    order: tuple[int, ...]  # the result's batch (0), channels (1) and time (2), from the slowest in memory
    transposed: bool = False  # x and the result are [B, L, C], so that the op needs no views around it
    gates: tuple[str, ...] = ()  # "before" multiplies x, and "after" the result. Only in inference

    def result(self, batch: Any, channels: Any, steps: Any, gap: Any) -> tuple[list[Any], list[Any]]:
        """The result's shape and strides, where `gap` unused steps follow its last in memory."""
        shape, strides = (batch, channels, steps), dense_strides((batch, channels, steps + gap), self.order)
        axes = (0, 2, 1) if self.transposed else (0, 1, 2)
        return [shape[axis] for axis in axes], [strides[axis] for axis in axes]
