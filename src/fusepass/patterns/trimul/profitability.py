"""When trimul pays. `make sweep` measured this on an H100.

Each tile of pairs walks through all the weights, so wide layers need enough pairs to fill the GPU.
"""

import math
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.indices import Axis, extent
from fusepass.graph.match.profitability import at_least, threshold_fields

_NARROW = 256 * 256  # weights in a layer. Each counts twice at fp32 accuracy, and twice again in training
_WEIGHTS_FOR_A_PAIR = 32
_WIDEST_TILE = 768  # channels. With more, a tile holds half as many pairs, and only long contractions make up for that


def threshold(
    pair_axes: list[Axis], channels: Axis, hidden: Axis, dtype: torch.dtype, precision: str, trains: bool
) -> dict[str, Any]:
    """The fields of a `Fusion` that say when it pays."""
    pairs = math.prod(map(extent, pair_axes))
    dim, width = symbolic.hint(extent(channels)), symbolic.hint(extent(hidden))
    exact = dtype == torch.float32 and precision == "highest"
    weights = dim * width * (1 + exact) * (1 + trains)
    if weights <= _NARROW and dim * width < _NARROW:
        return {}
    least = weights // _WEIGHTS_FOR_A_PAIR * (16 if max(dim, width) > _WIDEST_TILE else 1)
    return threshold_fields(f"{'training with ' * trains}a layer of {dim} × {width}", [at_least(pairs, least, "pairs")])
