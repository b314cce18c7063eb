"""Modulations and gates over segments of rows, as video diffusion models write them."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workloads import Workload

_TABLE_ROWS = 9


class Loop(nn.Module):
    """A module that loops over segments of growing length, as of text, audio and video."""

    def __init__(self, rows: int, count: int) -> None:
        super().__init__()
        cuts = [at + (rows - count) * at**3 // count**3 for at in range(count + 1)]
        self.spans = [(a, b, 4 * at % _TABLE_ROWS) for at, (a, b) in enumerate(itertools.pairwise(cuts))]


class Modulate(Loop):
    """x · (1 + scale) + shift in place, after an RMSNorm if there is a weight."""

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor, weight: Tensor | None = None) -> Tensor:
        x = x if weight is None else F.rms_norm(x, weight.shape, weight, 1e-5)
        for a, b, row in self.spans:
            x[a:b].mul_(1 + scale[row].to(x.dtype)).add_(shift[row].to(x.dtype))
        return x


class Gate(Loop):
    """x += update · gate."""

    def forward(self, x: Tensor, update: Tensor, gate: Tensor) -> Tensor:
        for a, b, row in self.spans:
            x[a:b].addcmul_(update[a:b], gate[row].to(x.dtype))
        return x


class Joined(Loop):
    """x · (1 + scale) + shift, as a `cat` of slices."""

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return torch.cat([x[a:b] * (1 + scale[row].to(x.dtype)) + shift[row].to(x.dtype) for a, b, row in self.spans])


class Gathered(nn.Module):
    """A modulation by gathered rows, after an RMSNorm if there is a weight, as diffusers writes MiniMax H3."""

    def forward(self, x: Tensor, shift: Tensor, scale: Tensor, index: Tensor, weight: Tensor | None = None) -> Tensor:
        shift, scale = (table.index_select(0, index).to(x.dtype) for table in (shift, scale))
        x = x if weight is None else F.rms_norm(x, weight.shape, weight, 1e-5)
        return x * (1 + scale) + shift


def segments(kind: str, rows: int, width: int, count: int = 4, train: bool = False) -> Workload:
    """In bf16. `kind` is "modulate", "gate", "joined", "indexed", or with a norm "norm" or "gathered"."""
    x, weight = torch.randn(rows, width, dtype=torch.bfloat16), torch.randn(width, dtype=torch.bfloat16)
    shift, scale = (0.01 * torch.randn(_TABLE_ROWS, width) for _ in range(2))
    if kind == "gate":
        return Workload(Gate(rows, count), (x, torch.randn_like(x), scale), 3 * x.nbytes, 0, in_place=True)
    model, least_bytes = Modulate(rows, count), x.nbytes * (5 if train else 2)
    if kind == "modulate":
        return Workload(model, (x, shift, scale), least_bytes, 0, in_place=True)
    narrow = kind in ("gathered", "indexed") and not train  # eager sums their gradients in the tables' dtype
    tables = [table.to(x.dtype) if narrow else table for table in (shift, scale)]
    args = tuple(tensor.requires_grad_(train) for tensor in (x, *tables, weight))
    if kind == "norm":
        return Workload(model, args, least_bytes, 0)
    if kind == "joined":
        return Workload(Joined(rows, count), args[:3], least_bytes, 0)
    index = torch.cat([torch.full((b - a,), row) for a, b, row in model.spans])
    return Workload(Gathered(), (*args[:3], index, *args[3:] * (kind == "gathered")), least_bytes, 0)
