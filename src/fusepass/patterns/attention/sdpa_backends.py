"""Which of its kernels torch's scaled_dot_product_attention would run, and where those are wrong."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from fusepass._torch import dispatcher, fake_tensor, symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import Sizes

_LARGEST_GRID = 65535  # the batch and the heads are the second and third axes of the kernels' grids
_CUDNN_DROPOUT_STEPS = 16  # it rounds the probability to sixteenths
_CUDNN_MASKS_ITS_LAST_TILE = 92600  # version 9.26
_PROBE_LENGTH = 128


class Call(NamedTuple):
    """A call in half precision without a mask tensor. Its sizes may be symbolic."""

    device: torch.device
    dtype: torch.dtype
    batch: Any
    heads: Any
    kv_heads: Any
    queries: Any
    keys: Any
    dim: Any
    causal: bool
    dropout: float
    trains: bool


def chosen_backend(call: Call) -> SDPBackend:
    """Torch's choice for a short call of this form. It depends on the chip, the release and the user's switches."""
    group, queries, keys, dim = map(symbolic.hint, (call.heads // call.kv_heads, call.queries, call.keys, call.dim))
    with fake_tensor.unfaked(), torch.inference_mode(False), torch.set_grad_enabled(call.trains):
        q, kv = (
            torch.empty(1, count, min(length, _PROBE_LENGTH), dim, dtype=call.dtype, device=call.device)
            for count, length in ((group, queries), (1, keys))
        )
        return dispatcher.sdpa_backend(q.requires_grad_(call.trains), kv, call.dropout, call.causal)


def is_right(backend: SDPBackend, call: Call, sizes: Sizes) -> bool:
    """Whether the flash or cuDNN kernel gets the call right. Symbolic sizes are guarded so that this stays true."""
    if backend == SDPBackend.CUDNN_ATTENTION:
        if call.dropout * _CUDNN_DROPOUT_STEPS % 1:
            return False
        # Its backward gives NaN for very low scores: with one query, and with a last tile of keys that is half empty.
        if call.trains and same(call.queries, 1):
            return False
        masks_tile = call.causal or (torch.backends.cudnn.version() or 0) >= _CUDNN_MASKS_ITS_LAST_TILE
        if call.trains and not masks_tile and not sizes.holds(call.keys % 128 != 64):
            return False
    return sizes.holds(call.batch <= _LARGEST_GRID) and sizes.holds(call.heads <= _LARGEST_GRID)
