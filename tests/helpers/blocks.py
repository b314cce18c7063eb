"""A bag of layers whose forward is any function, and the parts from which the tests spell trimul."""

import torch
from torch import einsum, nn

from helpers.support import DEVICE, FP32

C, H, N = 32, 16, 6


class Block(nn.Module):
    def __init__(self, body, dim=C, hidden=H, bias=True, dtype=FP32):
        super().__init__()
        self.body = body
        self.norm, self.out_norm = nn.LayerNorm(dim), nn.LayerNorm(hidden, eps=1e-3)
        widths = {"left": hidden, "left_gate": hidden, "right": hidden, "right_gate": hidden, "first_gate": hidden}
        widths |= {"gate": dim, "values": 2 * hidden, "gates": 2 * hidden, "packed": 4 * hidden + dim}
        for name, width in widths.items():
            self.add_module(name, nn.Linear(dim, width, bias))
        self.out = nn.Linear(hidden, dim, bias)
        shaken(self).to(DEVICE, dtype)

    def forward(self, *args):
        return self.body(self, *args)


def shaken(module):
    """Initial zeros and ones would hide a dropped weight or bias."""
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.7)
    return module.eval()


def pair(n=N, dim=C, leading=(2,), dtype=FP32):
    """x and a mask of random bits, which is not symmetric."""
    x, mask = torch.randn(*leading, n, n, dim), (torch.rand(*leading, n, n) < 0.7).float()
    return x.to(DEVICE, dtype), mask.to(DEVICE, dtype)


def sides(m, z, mask=None):
    a, b = m.left(z) * m.left_gate(z).sigmoid(), m.right(z) * m.right_gate(z).sigmoid()
    return (a, b) if mask is None else (a * mask[..., None], b * mask[..., None])


def outgoing(a, b):
    return einsum("...ikd,...jkd->...ijd", a, b)


def finish(m, z, t):
    return m.out(m.out_norm(t)) * m.gate(z).sigmoid()


def plain(m, x, mask):
    z = m.norm(x)
    return finish(m, z, outgoing(*sides(m, z, mask)))


def with_sides(make):
    """The plain block, with a and b from `make(m, z, mask)`."""

    def body(m, x, mask):
        z = m.norm(x)
        return finish(m, z, outgoing(*make(m, z, mask)))

    return body


def with_product(contract):
    """The plain block, with t from `contract(a, b)`."""

    def body(m, x, mask):
        z = m.norm(x)
        return finish(m, z, contract(*sides(m, z, mask)))

    return body


def with_ending(end):
    """The plain block, with its result from `end(m, x, z, t)`."""

    def body(m, x, mask):
        z = m.norm(x)
        return end(m, x, z, outgoing(*sides(m, z, mask)))

    return body
