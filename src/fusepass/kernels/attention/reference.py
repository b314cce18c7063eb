"""Attention written out in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    bias: Sequence[Tensor] = (),
    mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """What `fusepass.ops.attention` computes without dropout."""
    if q.ndim > 2 and k.ndim > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    for term in bias:
        scores = scores + term
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    before, after = (keys + queries if limit is None else limit for limit in window or (None, None))
    keep = (ahead >= -before) & (ahead <= (0 if causal else after)) & (True if mask is None else mask)
    scores = scores.masked_fill(~keep, -math.inf)
    if sinks is None:
        return scores.softmax(-1).to(v.dtype) @ v
    return torch.cat([scores, sinks[..., None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1] @ v
