"""What one attention call computes, apart from its tensors and numbers. The op and the kernels share it.

Tensors come in this order: q, k, v, one for each step that has one, the sinks, and dropout's random numbers for the
queries and for the keys. All have the same rank, and broadcast. A mask's summary comes last. The numbers are the scale,
the dropout rate and one for each step. The limits are a lower and an upper one for each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

WIDEST = 256  # channels in a head
UNLIMITED = 2**30  # as a limit of a band
LONGEST = UNLIMITED - 1  # queries or keys: a position plus a band's limit is a 32-bit number
SPLIT_FP16_TRAINS_FROM_SCORES = 1 << 26  # it takes eight more launches
# Below these, the launches that find a mask's blocks cost more than skipping can save. Measured on an H100.
BLOCK_MASK_FROM_SCORES = 1 << 25
BLOCK_MASK_FROM_KEYS = 1024
BOOLEAN_BLOCK_MASK_FROM_KEYS = 384  # where no bias is read too, whose tiles several heads could otherwise share
CELL = 32  # queries and keys for one entry of a summary, and keys in a word of a packed mask
MASKS = ("fill", "penalty")
MASKED_OUT = -6e4  # a score that gets this or less is masked out; fp16's lowest number is just beyond it
BELOW_ANY_PRODUCT = -3e38  # as are the lowest numbers of bf16 and fp32: only an overflowing Q Kᵀ makes up for it


def padded_length(length: Any) -> Any:
    """The room for a vector with a number for each query or key. TMA and wide loads need each such to be aligned."""
    return (length + 15) // 16 * 16


def block_mask_pays(keys: int, scores: int, has_bias: bool) -> bool:
    least_keys = BLOCK_MASK_FROM_KEYS if has_bias else BOOLEAN_BLOCK_MASK_FROM_KEYS
    return keys >= least_keys and scores >= BLOCK_MASK_FROM_SCORES


def acts_as_minus_infinity(kind: str, number: float, score_dtype: torch.dtype) -> bool:
    """Whether this mask gives what −inf would, where it is the only step and every row keeps a key."""
    return number <= BELOW_ANY_PRODUCT or (kind == "fill" and number <= torch.finfo(score_dtype).min)


class Band(NamedTuple):
    """The diagonals for which lower ≤ key − query ≤ upper."""

    lower: Any
    upper: Any


CAUSAL = Band(-UNLIMITED, 0)


class Step(NamedTuple):
    """One change to the scores s, with a number n and perhaps a tensor t.

        add       s + n · t, where any terms held just before are added to n · t first
        hold      keeps n · t for the next add
        times     s · t
        cap       n · tanh(s)
        fill      n, where the mask removes the key
        penalty   s + n, where the mask removes the key

    A mask keeps the keys at which t is true, or false if `inverted`. With a `band` it keeps only those among them
    that lie in it.

    The matcher puts the graph's terms in these fields, and the op's caller tensors and sizes. A spec keeps only
    their `outline`, since the op takes the values as arguments. `call.Call` puts those back, each tensor as a `View`.
    """

    kind: str
    number: Any = 1.0
    tensor: Any = None
    inverted: bool = False
    band: Any = None  # a `Band`

    def outline(self) -> Step:
        """The step without its number, and with True or False for its tensor and its band."""
        return Step(self.kind, None, self.tensor is not None, self.inverted, self.band is not None)


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    """The part of a call that is fixed when its graph is compiled."""

    steps: tuple[Step, ...]
    sinks: bool
    dropout: bool
    rounds: bool  # the model rounds its scores to the dtype of q after each step, so we may too
    precision: str | None  # for fp32; None follows torch's setting
    order: tuple[int, ...]  # the axes of the result, from the slowest in memory
    safe_softmax: bool = False  # as in SDPA, a row whose scores are all −inf gives zeros, and not NaN
    summarized: int | None = None  # the step whose tensor has a summary, and is packed if a mask's: see `summary.py`
    saves_copy: bool = True  # of the result in fp32. Otherwise the backward reads the result, as SDPA's kernels do

    def vectors_shape(self, q_shape: Sequence[Any], count: int) -> tuple[Any, ...]:
        """The shape of the statistics or of δ. With sinks torch's ops read them too, so they have no padding."""
        *outer, queries, _ = q_shape
        return *outer, count, queries if self.sinks else padded_length(queries)
