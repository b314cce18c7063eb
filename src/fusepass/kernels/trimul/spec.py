"""What one trimul call computes, apart from its tensors. The ops and the kernels share it.

Which operands are there decides what is computed:

    x and out_weight    the whole update, [..., N, N, C] to the same
    x alone             the front, up to t as [..., H, N, N]
    t and out_weight    the back, from t and the gate's `logits`

The other names are those of `fusepass.ops.trimul`, `left_mask` and `right_mask` in place of one `mask`, and `keep`,
which multiplies the update before the residual is added.
"""

from dataclasses import dataclass

import torch

WIDEST = 1024  # a normalised value is at most √width, and must fit fp16 once scaled
LONGEST = 32768  # a position within a plane is a 32-bit number
SIDES = ("left", "left_gate", "right", "right_gate")


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    """The operands' names, the dtypes, and the variant of the formula."""

    names: tuple[str, ...]  # of the operands, x or t first
    working: torch.dtype  # of the matrix products
    precision: str | None  # of fp32 products; None follows torch's setting
    dtype: torch.dtype  # of the result
    incoming: bool = False
    select: bool = False  # a zero in a mask gives zero even against NaN, as `masked_fill` does
    gate: str = "none"  # or "first" or "last"
    fp32_product: bool = False  # the model keeps t in fp32, so that bf16 is too coarse for it

    @property
    def arithmetic(self) -> str:
        if self.working == torch.float32:
            return "fp32" if self.precision == "highest" else "tf32"
        return "bf16" if self.working == torch.bfloat16 and not self.fp32_product else "fp16"

    @property
    def masks(self) -> tuple[str, ...]:
        """The names of a's and b's masks, or of the one that they share. An absent one stands for ones."""
        return ("left_mask", "right_mask") if {"left_mask", "right_mask"} & set(self.names) else ("mask",)

    @property
    def has_front(self) -> bool:
        return "x" in self.names

    @property
    def has_back(self) -> bool:
        return "out_weight" in self.names


@dataclass(frozen=True, eq=False, kw_only=True)
class BackwardSpec(Spec):
    """One of the backward's two calls. What only the first one reads can be freed before the second."""

    given: tuple[str, ...]  # its tensors: "dy" first in the first half, and "x" in the second
    wanted: tuple[tuple[str, torch.dtype], ...]  # all the operands that need a gradient, with their dtypes
    dim: int
    hidden: int

    @property
    def is_first(self) -> bool:
        return self.given[0] == "dy"


def is_of_the_front(name: str) -> bool:
    """Whether the operand of this name gets its gradient in the backward's second half."""
    return not name.startswith("out_") and name not in ("t", "logits", "residual")
