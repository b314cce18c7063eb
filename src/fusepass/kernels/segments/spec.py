"""What one segments call computes, apart from its tensors and its bounds. The op and the kernels share it.

    y = (norm(x) · scale[i] + addend) + shift[i],    where i is the table row that the row of x chooses

A string of steps says what happens to a value on its way: "b" rounds it to bfloat16, "h" rounds it to float16, and
"1" adds one. Everything between steps is in fp32, as it is inside one of eager's ops.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusepass._torch.strides import dense_strides

ROUNDINGS = {torch.bfloat16: "b", torch.float16: "h", torch.float32: ""}
MOST_SEGMENTS = 512  # their bounds are kernel arguments
WIDEST_NORM = 16384  # a row stays in registers

Segment = tuple[int, int, int]  # start, stop, table row


class Operands(NamedTuple):
    """The tensors of one call.

    The ops take these as one flat list. A batch axis may be missing, or, but for x and the addend, of size 1.
    """

    x: Any  # [B, S, H]
    addend: Any  # [B, S, H] or None
    scales: Sequence[Any]  # one table [B, T, H], or one vector [B, 1, H] for each table row. T = 1 serves all rows
    shifts: Sequence[Any]  # likewise, or none
    weight: Any = None  # the norm's, [H]
    bias: Any = None
    index: Any = None  # [B, S], integer or boolean

    def flat(self) -> list[Any]:
        tensors = self.x, self.addend, *self.scales, *self.shifts, self.weight, self.bias, self.index
        return [tensor for tensor in tensors if tensor is not None]


@dataclass(frozen=True, eq=False)  # `decode` makes each once, and hashing it is on every call's path
class Spec:
    dtype: torch.dtype  # of the result
    order: tuple[int, ...]  # the result's axes, from the slowest in memory
    choice: str  # of the table row: by "bounds", by an "index", or by a "wrapping" one that may be negative
    scales: int = 1  # how many tensors
    shifts: int = 0
    addend: bool = False
    norm: str = ""  # "rms" or "layer"
    weight: bool = False
    bias: bool = False
    eps: float = 0.0
    x_steps: str = ""  # after the norm
    scale_steps: str = ""
    product_steps: str = ""
    addend_steps: str = ""
    sum_steps: str = ""  # after the addend
    shift_steps: str = ""
    last_steps: str = ""  # after the shift
    fused: bool = False  # the product and the first sum are one fma, as in `addcmul`
    overwritten: bool = False  # the caller writes x before the backward, which therefore keeps a copy
    # The rest is about bounds that do not tile the rows.
    joined: bool = False  # each segment's result follows the one before, as in `cat`
    gaps: str = "zeros"  # rows in no segment hold "zeros", "x" after its steps, the "addend", or the "target" as it was
    updated: tuple[str, ...] = ()  # of "x" and "addend", those that are read from the result so far

    def operands(self, tensors: Sequence[Any]) -> Operands:
        """The inverse of `Operands.flat`."""
        scales = 1 + self.addend
        shifts = scales + self.scales
        vectors = shifts + self.shifts
        return Operands(
            tensors[0],
            tensors[1] if self.addend else None,
            list(tensors[scales:shifts]),
            list(tensors[shifts:vectors]),
            tensors[vectors] if self.weight else None,
            tensors[vectors + self.weight] if self.bias else None,
            tensors[vectors + self.weight + self.bias] if self.choice != "bounds" else None,
        )

    def new_rows(self, x: torch.Tensor, length: Any, dtype: torch.dtype) -> torch.Tensor:
        """An empty tensor like x with so many rows, in the result's memory order."""
        shape = (*x.shape[:-2], length, x.shape[-1])
        return x.new_empty_strided(shape, dense_strides(shape, self.order), dtype=dtype)

    @property
    def sums(self) -> int:
        """How many gradients are summed over rows: the scale's, then the shift's, the weight's and the bias's."""
        return 1 + bool(self.shifts) + self.weight + self.bias

    @property
    def passes_gradient(self) -> bool:
        """Whether the addend's gradient is the result's, whatever the bounds."""
        return self.gaps == "addend" and "x" not in self.updated


def table_rows(operands: Operands) -> Any:
    """T, the number of rows in the tables."""
    count = _rows_of(operands.scales)
    return _rows_of(operands.shifts) if operands.shifts and count == 1 else count


def _rows_of(tables: Sequence[Any]) -> Any:
    return len(tables) if len(tables) > 1 else tables[0].shape[-2]
