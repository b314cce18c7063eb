"""When mlp pays. It saves the hidden tensor's trips through memory, so that must be large."""

import math
from typing import Any

import torch

from fusepass.graph.match.indices import Axis, extent
from fusepass.graph.match.profitability import at_least, threshold_fields

_HIDDEN_ELEMENTS = 2**22


def threshold(
    tokens: list[Axis], dim: int, hidden: int, out: int, gated: bool, dtype: torch.dtype, precision: str, trains: bool
) -> dict[str, Any]:
    """The fields of a `Fusion` that say when it pays."""
    rule = at_least(math.prod(map(extent, tokens)), _HIDDEN_ELEMENTS // hidden, "tokens")
    return threshold_fields(f"an MLP of {dim} × {hidden}", [rule])
