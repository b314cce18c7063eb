"""Attention's operands and its written-out reference."""

import math
from functools import partial

import torch
from torch import nn

from fusepass.ops import attention
from helpers.support import DEVICE, FP32, check, check_training


def written_out(q, k, v, *, scale=None, bias=(), mask=None, causal=False, window=None, softcap=None, sinks=None, **_):
    if q.ndim > 2 and k.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    for term in bias:
        scores = scores + term
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    before, after = (keys + queries if side is None else side for side in window or (None, None))
    keep = (ahead >= -before) & (ahead <= (0 if causal else after)) & (True if mask is None else mask)
    scores = scores.masked_fill(~keep, -math.inf)
    if sinks is None:
        return scores.softmax(-1).to(v.dtype) @ v
    return torch.cat([scores, sinks[..., None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v


def randn(*shape, dtype=FP32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


def qkv(queries=19, keys=23, dim=16, heads=2, dtype=FP32):
    return [randn(1, heads, length, dim, dtype=dtype) for length in (queries, keys, keys)]


def compare(q, k, v, *learned, train=True, floor=None, **settings):
    """The `learned` tensors are biases, but for one of a single axis: that is the sinks."""

    def call(function, q, k, v, *learned):
        sinks = next((x for x in learned if x.ndim == 1), None)
        biases = [*settings.get("bias", ()), *(x for x in learned if x.ndim != 1)]
        return function(q, k, v, **(settings | {"bias": biases, "sinks": sinks}))

    args = [x.requires_grad_(train) for x in (q, k, v, *learned)]
    ours = partial(call, attention)
    (check_training if train else check)(partial(call, written_out), *args, compiler=lambda _: ours, floor=floor)


class Wrapped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model.to(DEVICE).eval()
        for parameter in model.parameters():  # initial zeros would hide a dropped bias or sink
            parameter.detach().add_(torch.randn_like(parameter) * 0.2)

    def forward(self, *args):
        result = self.model(args[0], attention_mask=args[1]) if len(args) == 2 else self.model(*args)
        return result[0]
