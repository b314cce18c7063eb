"""What one call of mlp or projections computes, apart from its tensors. The ops and the kernels share it.

Operands go by name. x comes first, and any of the others may be absent but for the layers' weights:

    both           x, norm_weight, norm_bias, and LAYER_weight and LAYER_bias for each of the `layers`
    mlp            its layers are up, and perhaps value; then value, down_weight, down_bias, scale, keep, residual
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch

WIDEST = 256  # of x and of an mlp's result: a token's channels are all in registers
WIDEST_FP32 = 128  # in parts, a wider token overflows some chips' shared memory, and is far slower than in cuBLAS
MOST_TOKENS = 2**31 - 2**20  # a token's number has 32 bits, also in the tiles that are fetched past the end
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid")


def least_wide_tokens(dim: int, hidden: int, activation: str, gated: bool) -> int:
    """From how many tokens a wide MLP's kernel pays. Fitted on an H200, and checked on an H100.

    A wave has 132 tiles of 128 × 256 sums, and the last may be nearly empty. What the kernel saves makes up for that
    the sooner, the narrower x is and the less its activation costs.
    """
    waves = max(4 if gated or activation == "relu" else 12, dim // 512)
    return -(-waves * 132 * 128 * 256 // (hidden * (1 + gated)))


class Layer(NamedTuple):
    """A linear layer that reads the norm."""

    name: str
    height: int  # the channels of its result

    @property
    def is_narrow(self) -> bool:
        """Whether a projection stores it channel by channel, as attention reads a pair bias."""
        return self.height < 16


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    """The operands' names, the widths, the dtypes, and the variant of the formula."""

    names: tuple[str, ...]
    dim: int  # x's channels
    layers: tuple[Layer, ...]
    norm: str  # "layer", "rms" or "none"
    working: torch.dtype  # of the matrix products
    precision: str | None  # of fp32 products; None follows torch's setting
    dtype: torch.dtype  # of the results
    activation: str = "none"  # for projections
    out: int = 0  # the channels of an mlp's result
    keeps_tokens: bool = False  # `keep` has one number for all of a token's channels
    passes_x: bool = False  # projections give x as their last result, and add that one's gradient to x's


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardSpec(Spec):
    """The backward's call."""

    given: tuple[str, ...]  # its tensors, x first. The results' gradients follow them
    wanted: tuple[tuple[str, torch.dtype], ...]  # the operands that need a gradient, with their dtypes
    adds_dy: bool  # x is the residual, or is passed on, so its gradient includes the last result's
