"""Each computation between the layers that a model has around it, so that inductor compiles the rest of the graph."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from workloads import Workload


class _Block(nn.Module):
    """A site with a norm and two linear layers, which a subclass puts around it."""

    def __init__(self, site: nn.Module, width: int, inner: int, results: int | None = None) -> None:
        super().__init__()
        self.site, self.norm = site, nn.LayerNorm(width)
        self.before, self.after = nn.Linear(width, inner, bias=False), nn.Linear(results or inner, width, bias=False)


class _Pairs(_Block):
    """An update and a transition, as in a Pairformer."""

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.site(x, mask)
        return x + self.after(self.before(self.norm(x)).relu())


class _Transformer(_Block):
    """An attention layer with its projections."""

    def __init__(self, site: nn.Module, heads: int, dim: int) -> None:
        super().__init__(site, heads * dim, 3 * heads * dim, heads * dim)
        self.heads = heads

    def forward(self, x: Tensor, *biases: Tensor) -> Tensor:
        q, k, v = self.before(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.after(self.site(q, k, v, *biases).transpose(1, 2).flatten(2))


class _Mixer(_Block):
    """Mamba's mixer, without the scan."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        signal, gate = self.before(self.norm(x)).chunk(2, -1)
        return x + self.after(self.site(signal, weight, bias) * F.silu(gate))


class _Modulated(_Block):
    """A modulation after a residual sum, which inductor can fuse into the norm."""

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        return self.after(self.site(x + self.before(x), *others))


class _Measured(nn.Module):
    """Statistics and a little arithmetic on them. A layer before them would hide the host behind the GPU's work."""

    def __init__(self, site: nn.Module) -> None:
        super().__init__()
        self.site = site

    def forward(self, x: Tensor) -> Tensor:
        spread, mean = self.site(x)
        return mean * torch.rsqrt(spread + 1e-5)


def in_a_block(pattern: str, workload: Workload) -> Workload:
    """The workload with its model inside the block for this pattern."""
    site, (x, *others) = workload.model, workload.args
    width = x.shape[-1]
    if pattern == "attention":
        batch, heads, length, _ = x.shape
        block: nn.Module = _Transformer(site, heads, width)
        x, others = torch.randn(batch, length, heads * width, dtype=x.dtype).requires_grad_(x.requires_grad), others[2:]
    elif pattern == "conv1d":
        block = _Mixer(site, width, 2 * width, width)
    elif pattern == "trimul":
        block = _Pairs(site, width, 2 * width)
    elif pattern == "segments":
        block = _Modulated(site, width, width)
        del block.norm
    else:
        block = _Measured(site)
    return replace(workload, model=block.to(x.dtype), args=(x, *others), trains_parameters=x.requires_grad)
