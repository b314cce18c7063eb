"""Ways to write a modulation or a gate that several tests use."""

import torch

from helpers.segments import randn
from helpers.support import BF16, DEVICE, FP32

S, H = 23, 24
SPANS = [(0, 4, 1), (4, 5, 4), (5, 16, 3), (16, S, 1)]


def args(dtype=BF16, tables=FP32, batch=(), rows=S, width=H, train=False):
    """x, an update, a shift and a scale."""
    tensors = [randn(*batch, rows, width, dtype=dtype) for _ in range(2)]
    return [t.requires_grad_(train) for t in (*tensors, *(randn(5, width, dtype=tables) for _ in range(2)))]


def index_of(spans=SPANS):
    return torch.tensor([row for a, b, row in spans for _ in range(a, b)], device=DEVICE)


def modulate_(x, u, shift, scale, spans=SPANS):
    for a, b, row in spans:
        x[..., a:b, :].mul_(1 + scale[row].to(x.dtype)).add_(shift[row].to(x.dtype))
    return x


def gate_(x, u, shift, gate, spans=SPANS):
    for a, b, row in spans:
        x[..., a:b, :].addcmul_(u[..., a:b, :], gate[row].to(x.dtype))
    return x


def augmented(x, u, shift, scale, spans=SPANS):
    for a, b, row in spans:
        x[..., a:b, :] *= 1 + scale[row]
        x[..., a:b, :] += shift[row]
    return x


def augmented_gate(x, u, shift, gate, spans=SPANS):
    for a, b, row in spans:
        x[..., a:b, :] += gate[row].to(x.dtype) * u[..., a:b, :]
    return x


def reassigned(x, u, shift, scale, spans=SPANS):
    for a, b, row in spans:
        x[..., a:b, :] = x[..., a:b, :] * (scale[row] + 1) + shift[row]
    return x


def narrowed(x, u, shift, scale, spans=SPANS):
    for a, b, row in spans:
        part = x.narrow(-2, a, b - a)
        part.mul_(scale[row : row + 1])
        part.add_(shift.select(0, row))
    return x


def assigned(x, u, shift, scale, spans=SPANS):
    out = torch.zeros_like(x)
    for a, b, row in spans:
        out[..., a:b, :] = x[..., a:b, :] * (1 + scale[row].to(x.dtype)) + shift[row].to(x.dtype)
    return out


def assigned_gate(x, u, shift, gate, spans=SPANS):
    out = x.clone()
    for a, b, row in spans:
        out[..., a:b, :] = x[..., a:b, :] + u[..., a:b, :] * gate[row]
    return out


def joined(x, u, shift, scale, spans=SPANS):
    return torch.cat([x[..., a:b, :] * (1 + scale[r]).to(x.dtype) + shift[r].to(x.dtype) for a, b, r in spans], -2)


def joined_gate(x, u, shift, gate, spans=SPANS):
    return torch.cat([torch.addcmul(x[..., a:b, :], gate[r].to(x.dtype), u[..., a:b, :]) for a, b, r in spans], -2)


IN_PLACE = {
    modulate_: "modulate",
    gate_: "gate",
    augmented: "modulate",
    augmented_gate: "gate",
    reassigned: "modulate",
    narrowed: "modulate",
}


def on_a_copy(loop):
    return lambda x, *others: loop(x.clone(), *others)
