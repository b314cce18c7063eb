"""Sites of a chosen size, for the tests of limits and thresholds."""

import torch.nn.functional as F

from helpers.blocks import outgoing


def trimul(x, values, gates, out):
    z = F.layer_norm(x, x.shape[-1:])
    t = outgoing(*(F.linear(z, values[side]) * F.linear(z, gates[side]).sigmoid() for side in (0, 1)))
    return F.linear(F.layer_norm(t, t.shape[-1:]), out)


def mlp(x, up, down):
    return F.linear(F.linear(F.layer_norm(x, x.shape[-1:]), up).relu(), down)


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def gathered(x, table, index):
    return x * (1 + table[index]) + table[index]
