"""Which sites torch's scaled_dot_product_attention can take, which kernel it would run, and where that is wrong."""

from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend

from fusepass._torch import dispatcher, fake_tensor, symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import Axis, Sizes, extent
from fusepass.kernels.attention.spec import CAUSAL, Step, acts_as_minus_infinity
from fusepass.patterns.attention.match import Attention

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


def as_call(attention: Attention, fallback_random: bool) -> Call | None:
    """The site as a call of SDPA, if that computes just the same."""
    root, dtype, steps = attention.root.value, attention.computed, attention.steps
    queries, keys, dim = map(extent, (attention.queries, attention.keys, attention.dim))
    if dtype == torch.float32 or any(attention.replaces[at].outputs[0].dtype != dtype for at in (0, -1)):
        return None
    if attention.sinks or attention.scale <= 0 or not _are_equal(dim, extent(attention.channels)):
        return None
    if attention.dropout and (fallback_random or attention.dropout >= 1):
        return None
    score_dtype = dtype if attention.rounds else torch.float32
    causal = len(steps) == 1 and _is_causal(steps[0], score_dtype) and _are_equal(queries, keys)
    if steps and not causal:
        return None
    if root.requires_grad and (root.storage.exposed or root.storage.writes[root.writes_seen :]):
        return None  # SDPA's backward reads its result
    operands = attention.query, attention.key, attention.value
    of_query, of_key, of_value = (set(term.core().indices) & set(attention.outer) for term in operands)
    aligned = all(same(term.value.offset % 8, 0) for operand in operands for term in operand.history())
    if not (aligned and of_query == set(attention.outer) and of_key == of_value):
        return None
    batch, heads, group = map(extent, head_axes(attention))
    sizes = batch, heads * group, heads, queries, keys, dim
    return Call(root.device, dtype, *sizes, causal, attention.dropout, root.requires_grad)


def head_axes(attention: Attention) -> tuple[Axis, Axis, Axis]:
    """The batch, the heads of K and V, and the query heads that share each of those."""
    held = attention.key.core().indices
    own = tuple(index for index in attention.outer if index in held)
    return own[:-1], own[-1:], tuple(index for index in attention.outer if index not in held)


def _are_equal(a: Any, b: Any) -> bool:
    """For all the sizes that the graph may get."""
    return symbolic.is_settled(a == b) and symbolic.hint(a == b)


def _is_causal(step: Step, score_dtype: torch.dtype) -> bool:
    low = acts_as_minus_infinity(step.kind, step.number, score_dtype)
    return step.band is not None and same(step.band, CAUSAL) and step.tensor is None and low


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
