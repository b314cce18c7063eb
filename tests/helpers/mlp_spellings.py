"""A bag of layers whose forward is any function, and the parts from which the tests spell an MLP."""

import torch
import torch.nn.functional as F
from torch import nn

from helpers.blocks import shaken
from helpers.support import DEVICE, FP32

C, H = 16, 32


class Layers(nn.Module):
    def __init__(self, body, dim=C, hidden=H, bias=True, dtype=FP32):
        super().__init__()
        self.body, self.norm, self.scale = body, nn.LayerNorm(dim, eps=1e-3), nn.Parameter(torch.empty(dim))
        self.up, self.value, self.both = (nn.Linear(dim, width, bias) for width in (hidden, hidden, 2 * hidden))
        self.down = nn.Linear(hidden, dim, bias)
        shaken(self).to(DEVICE, dtype)

    def forward(self, *args):
        return self.body(self, *args)


def tokens(shape=(2, 3, 3), dim=C, dtype=FP32, grad=False):
    """x and a mask of random bits."""
    x, mask = torch.randn(*shape, dim), (torch.rand(*shape, 1) < 0.7).float()
    return x.to(DEVICE, dtype).requires_grad_(grad), mask.to(DEVICE, dtype)


def swiglu(m, z):
    return F.silu(m.up(z)) * m.value(z)


def update(m, x):
    return m.down(swiglu(m, m.norm(x)))


def transition(m, x, mask):
    return x + update(m, x) * mask


def with_hidden(make):
    """The update, with its hidden tensor from `make(m, z)`."""
    return lambda m, x, mask: m.down(make(m, m.norm(x)))


def with_norm(make):
    """The update, with z from `make(m, x)`."""
    return lambda m, x, mask: m.down(swiglu(m, make(m, x)))
