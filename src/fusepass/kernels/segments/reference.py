"""segments in plain torch, without a norm and with an index that chooses the table rows."""

from torch import Tensor


def modulate_(x: Tensor, shift: Tensor, scale: Tensor, index: Tensor) -> Tensor:
    return x.mul_(1 + _gathered(scale, index, x)).add_(_gathered(shift, index, x))


def gate_add_(residual: Tensor, update: Tensor, gate: Tensor, index: Tensor) -> Tensor:
    return residual.addcmul_(update, _gathered(gate, index, residual))


def _gathered(table: Tensor, index: Tensor, x: Tensor) -> Tensor:
    """The table row of each row of x, in x's dtype."""
    table, index = table.expand(*x.shape[:-2], -1, -1), index.expand(x.shape[:-1])
    return table.take_along_dim(index[..., None].long(), -2).to(x.dtype)
