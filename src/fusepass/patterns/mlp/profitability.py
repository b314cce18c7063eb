"""When mlp pays. This was measured on an H100.

Each tile of tokens walks through all the weights, so there must be enough tiles to fill the GPU. What the kernels save
grows with the width and what they compute with its square, so from some width on cuBLAS is ahead at any size.
"""

import math
from typing import Any

import torch

from fusepass.graph.match.indices import Axis, extent
from fusepass.graph.match.profitability import at_least, threshold_fields
from fusepass.graph.refusal import require

_LEAST_TOKENS = 8192  # for each 128 channels
_WIDEST = {"half": (256, 128), "high": (128, 64), "highest": (128, 64)}  # that pays, in inference and in training
_WORDS = {"half": "in half precision", "high": "at TF32 accuracy", "highest": "at float32 accuracy"}


def require_a_paying_width(width: int, dtype: torch.dtype, precision: str, trains: bool) -> None:
    arithmetic = precision if dtype == torch.float32 else "half"
    widest, where = _WIDEST[arithmetic][trains], "in training " * trains + _WORDS[arithmetic]
    reason = f"{where} it gains nothing above {widest} channels: the option fusepass.force fuses it, to save memory"
    require(width <= widest, reason)


def threshold(tokens: list[Axis], width: int) -> dict[str, Any]:
    """The fields of a `Fusion` that say when it pays."""
    least = _LEAST_TOKENS * -(-width // 128)
    return threshold_fields(f"an MLP of {width} channels", [at_least(math.prod(map(extent, tokens)), least, "tokens")])
