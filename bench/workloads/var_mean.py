"""A tensor's variance and mean, alone and as the first step of a normalisation."""

import torch
from torch import Tensor, nn

from workloads import Workload


class Statistics(nn.Module):
    """The variance and mean over `dim`, in one call."""

    def __init__(self, dim: int | tuple[int, ...] | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor] | Tensor:
        return torch.var_mean(x, self.dim)


class TwoCalls(Statistics):
    """The standard deviation and mean, in a call each."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.std(self.dim), x.mean(self.dim)


class Normalisation(Statistics):
    """(x − mean) / √(var + ε)."""

    def forward(self, x: Tensor) -> Tensor:
        var, mean = torch.var_mean(x, self.dim, correction=0, keepdim=True)
        return (x - mean) * torch.rsqrt(var + 1e-5)


def var_mean(
    shape: tuple[int, ...],
    dim: int | tuple[int, ...] | None,
    dtype: torch.dtype = torch.float32,
    kind: type[Statistics] = Statistics,
    train: bool = False,
) -> Workload:
    x = (torch.randn(shape, dtype=dtype) + 1).requires_grad_(train)
    return Workload(kind(dim), (x,), x.nbytes * (3 if train else 2 if kind is Normalisation else 1), 0)
