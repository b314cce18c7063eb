"""What one attention call computes, apart from its tensors and numbers. The op and the kernels share it.

Tensors come in this order: q, k, v, one for each step that has one, the sinks, and dropout's row and column keys.
All have the same rank, and broadcast. The numbers are the scale, the dropout rate and one for each step. The limits
are a lower and an upper one for each step.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

MASKS = ("fill", "penalty")
MASKED_OUT = -6e4  # a score that gets this or less is masked out; fp16's lowest number is just beyond it
BELOW_ANY_PRODUCT = -3e38  # as are the lowest numbers of bf16 and fp32: only an overflowing Q Kᵀ makes up for it


def acts_as_minus_infinity(kind: str, number: float, score_dtype: torch.dtype) -> bool:
    """Whether this mask gives what −inf would, where it is the only step and every row keeps a key."""
    return number <= BELOW_ANY_PRODUCT or (kind == "fill" and number <= torch.finfo(score_dtype).min)


@dataclass(frozen=True)
class Step:
    """One change to the scores s, with a number n and perhaps a tensor t.

        add       s + n · t, where any terms held just before are added to n · t first
        hold      keeps n · t for the next add
        times     s · t
        cap       n · tanh(s)
        fill      n, where the mask removes the key
        penalty   s + n, where the mask removes the key

    A mask keeps the keys at which t is true, or false if `inverted`. With a `band` it keeps only those among them
    for which lower ≤ key − query ≤ upper.
    """

    kind: str
    tensor: bool = False
    inverted: bool = False
    band: bool = False


@dataclass(frozen=True, eq=False)  # there is one for each form string, and hashing it is on every call's path
class Form:
    steps: tuple[Step, ...]
    sinks: bool
    dropout: bool
    rounds: bool  # the model rounds its scores to the dtype of q after each step, so we may too
    precision: str  # for fp32
    order: tuple[int, ...]  # the axes of the result, from the slowest in memory
