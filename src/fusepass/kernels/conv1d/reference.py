"""conv1d in plain torch."""

import torch.nn.functional as F
from torch import Tensor


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    padding: tuple[int, int],
    dilation: int = 1,
    activation: str | None = None,
    channels_last: bool = False,
) -> Tensor:
    y = F.conv1d(F.pad(x, padding), weight, bias, dilation=dilation, groups=x.shape[1] // weight.shape[1])
    y = F.silu(y) if activation else y
    return y.mT.contiguous().mT if channels_last else y
