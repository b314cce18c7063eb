"""var_mean in plain torch."""

from torch import Tensor


def var_mean(x: Tensor, dim: int | tuple[int, ...], correction: float = 1) -> tuple[Tensor, Tensor]:
    mean = x.mean(dim, keepdim=True)
    count = x.numel() // mean.numel()
    return (x - mean).square().sum(dim) / max(0, count - correction), mean.squeeze(dim)
