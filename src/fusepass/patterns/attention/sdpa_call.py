"""The fusion that calls torch's scaled_dot_product_attention, where that does the same and may be faster."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from fusepass._torch import symbolic
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import Axis, extent, indices
from fusepass.graph.match.layout import memory_order
from fusepass.graph.match.terms import Term
from fusepass.kernels.attention.spec import UNLIMITED, Step, acts_as_minus_infinity
from fusepass.ops._attention import beats_cudnn
from fusepass.ops._sdpa import watched
from fusepass.patterns.attention.changes import Changes
from fusepass.patterns.attention.profitability import inductor_calls_sdpa, keeps_scores_in, threshold
from fusepass.patterns.attention.reading import Attention
from fusepass.patterns.attention.scores import Scores
from fusepass.patterns.attention.sdpa_backends import Call, chosen_backend, is_right
from fusepass.patterns.attention.triton_call import describe, dtypes

# Measured on an H100. Below these, our kernels and their cheaper launch are level or ahead.
_WIDTHS = range(40, 257, 8)
_LEAST_LENGTH = 192
_LEAST_SCORES = 1 << 23
_LEAST_FOR_ONE_QUERY = 257  # keys, from which ours take two launches
_LEAST_FOR_WIDE_HEADS = 65  # as a length, for heads of over 64 channels
_OURS_FROM_LENGTH = 4096  # for plain bf16 inference with heads of 64, where ours needs no maximum


def has_cudnn(device: torch.device) -> bool:
    """Whether torch would choose cuDNN's kernel, as it does on Hopper unless told otherwise."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled() and not deterministic


def is_unmeasured(device: torch.device) -> bool:
    """Whether it is a GPU on which our kernels have not been timed against SDPA's, which is any but Hopper."""
    return device.type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability(device)[0] != 9


def applies(attention: Attention, scores: Scores, changes: Changes, context: Context) -> bool:
    """On Hopper SDPA gets a site where cuDNN is ahead. Elsewhere it gets all that its flash or cuDNN kernel takes."""
    call = _as_call(attention, scores, changes, context)
    if call is None:
        return False
    if has_cudnn(call.device):
        backend, takes = SDPBackend.CUDNN_ATTENTION, _cudnn_is_ahead(attention, scores, changes, call)
    elif is_unmeasured(call.device):
        backend = chosen_backend(call._replace(dim=attention.root.sizes.fixed(call.dim)))
        takes = backend == SDPBackend.FLASH_ATTENTION or (
            backend == SDPBackend.CUDNN_ATTENTION and (_is_static(call) or inductor_calls_sdpa(attention))
        )
    else:
        return False
    return takes and is_right(backend, call, attention.root.sizes)


def _as_call(attention: Attention, scores: Scores, changes: Changes, context: Context) -> Call | None:
    """The site as a call of SDPA in half precision without a mask tensor, if that computes just the same."""
    root, weights, dtype = attention.root.value, attention.weights, scores.product.op.outputs[0].dtype
    queries, keys, dim = map(extent, (attention.queries, attention.keys, scores.product.summed))
    if dtype == torch.float32 or dtypes(attention, scores) != (dtype, dtype):
        return None
    if weights.sinks or scores.scale <= 0 or not _are_equal(dim, extent(attention.channels)):
        return None
    if weights.dropout and (context.fallback_random or weights.dropout >= 1):
        return None
    score_dtype = dtype if keeps_scores_in(attention, dtype) else torch.float32
    causal = len(changes.items) == 1 and _is_causal(changes.items[0], score_dtype) and _are_equal(queries, keys)
    if changes.items and not causal:
        return None
    if root.requires_grad and (root.storage.exposed or root.storage.writes[root.writes_seen :]):
        return None  # SDPA's backward reads its result
    held = [set(term.core().indices) & set(attention.outer) for term in (scores.query, scores.key, attention.value)]
    operands = (term for start in (scores.query, scores.key, attention.value) for term in start.history())
    aligned = all(same(term.value.offset % 8, 0) for term in operands)
    if not (aligned and held[0] == set(attention.outer) and held[1] == held[2]):
        return None
    batch, heads, group = map(extent, _outer_axes(attention, scores))
    sizes = batch, heads * group, heads, queries, keys, dim
    return Call(root.device, dtype, *sizes, causal, weights.dropout, root.requires_grad)


def _are_equal(a: Any, b: Any) -> bool:
    """For all the sizes that the graph may get."""
    return symbolic.is_settled(a == b) and symbolic.hint(a == b)


def _outer_axes(attention: Attention, scores: Scores) -> tuple[Axis, Axis, Axis]:
    """The batch, the heads of K and V, and the query heads that share each of those."""
    held = scores.key.core().indices
    own = tuple(index for index in attention.outer if index in held)
    return own[:-1], own[-1:], tuple(index for index in attention.outer if index not in held)


def _is_static(call: Call) -> bool:
    """cuDNN plans again for every shape, so it gets symbolic sizes only where inductor would call it too."""
    return all(isinstance(size, int) for size in (call.batch, call.heads, call.queries, call.keys, call.dim))


def _cudnn_is_ahead(attention: Attention, scores: Scores, changes: Changes, call: Call) -> bool:
    """Of our kernels, on Hopper."""
    if not (isinstance(call.dim, int) and call.dim in _WIDTHS):
        return False
    unshifted = call.dtype == torch.bfloat16 and call.dim == 64 and not (call.causal or call.trains)
    if call.dropout or not _is_static(call):
        gains = call.dim > 64 or not (call.dropout or unshifted)
        if call.causal or not (gains and inductor_calls_sdpa(attention)):
            return False
    sizes, grouped = list(map(extent, changes.axes)), not same(call.heads, call.kv_heads)
    if not _is_large(sizes, call.dim, call.trains, grouped, unshifted):
        return False
    return not _ours_are_ahead(attention, scores, changes, call.dtype, grouped)


def _ours_are_ahead(attention: Attention, scores: Scores, changes: Changes, dtype: torch.dtype, grouped: bool) -> bool:
    """Only the Gluon kernels are, so the call must be certain to meet their needs."""
    root, (*outer, queries, keys) = attention.root, map(extent, changes.axes)
    if attention.weights.dropout or not all(isinstance(size, int) for size in (*outer, queries, keys)):
        return False
    trains, dim, axes = root.value.requires_grad, scores.product.summed, (*changes.axes[:-1], attention.channels)
    if sum(size > 1 for size in outer) > 3 or memory_order(root, axes)[-1] != len(axes) - 1:
        return False
    if (trains and (grouped or queries % 8)) or any(dtype == torch.float16 and c.kind != "fill" for c in changes.items):
        return False
    operands = (
        (scores.query, attention.queries, dim),
        (scores.key, attention.keys, dim),
        (attention.value, attention.keys, attention.channels),
    )
    for start, rows, channels in operands:
        if not all(_has_rows_in_line(term, rows, channels) for term in start.history() if term.value.visible):
            return False
    sizes = math.prod(outer), queries, keys
    return beats_cudnn(root.value.device, dtype, sizes, extent(dim), bool(changes.items), trains)


def _has_rows_in_line(term: Term, rows: Axis, channels: Axis) -> bool:
    """Whether the channels are adjacent, all other strides are multiples of 8, and the rows do not repeat."""
    own = indices(channels)
    for size, stride, axis in zip(term.value.shape, term.value.strides, map(indices, term.axes), strict=True):
        if set(axis) & set(own):
            fits = axis[-len(own) :] == own and same(stride, 1)
        else:
            repeats = same(stride, 0) and set(axis) & set(indices(rows))
            fits = same(size, 1) or (same(stride % 8, 0) and not repeats)
        if not fits:
            return False
    return True


def _is_large(sizes: list[Any], dim: int, trains: bool, grouped: bool, unshifted: bool) -> bool:
    """A symbolic size counts as large, so that no guard is needed. Decoding meets too many lengths for that."""

    def reaches(size: Any, least: int) -> bool:
        return not isinstance(size, int) or size >= least

    *_, queries, keys = sizes
    if not reaches(queries, 2):
        return isinstance(math.prod(sizes), int) and keys >= _LEAST_FOR_ONE_QUERY and not grouped
    if dim > 128:
        return reaches(keys, _LEAST_FOR_WIDE_HEADS)
    if unshifted and reaches(queries, _OURS_FROM_LENGTH) and reaches(keys, _OURS_FROM_LENGTH):
        return False
    least = _LEAST_LENGTH if dim <= 64 else min(_LEAST_LENGTH, _LEAST_FOR_WIDE_HEADS)
    long = reaches(keys, least) and (trains or reaches(queries, least))
    return long and reaches(math.prod(sizes), _LEAST_SCORES)


def _is_causal(change: Step, score_dtype: torch.dtype) -> bool:
    low = acts_as_minus_infinity(change.kind, change.number, score_dtype)
    return change.band is not None and same(change.band, (-UNLIMITED, 0)) and change.tensor is None and low


def fusion(attention: Attention, scores: Scores, changes: Changes) -> Fusion:
    dim, dtype = scores.product.summed, scores.product.op.outputs[0].dtype
    batch, heads, group = _outer_axes(attention, scores)
    operands = [
        Operand(scores.query, (batch, heads + group, attention.queries, dim)),
        Operand(scores.key, (batch, heads, attention.keys, dim)),
        Operand(attention.value, (batch, heads, attention.keys, attention.channels)),
    ]
    root = attention.root.value
    settings = {"scale": scores.scale, "is_causal": bool(changes.items), "enable_gqa": bool(group)}
    settings["dropout_p"] = attention.weights.dropout
    return Fusion(
        root=attention.root,
        axes=(batch, heads + group, attention.queries, attention.channels),
        function=partial(_call, working=dtype, dtype=root.dtype, trains=root.requires_grad, settings=settings),
        operands=operands,
        dtype=dtype,
        replaces=[scores.product.op, attention.weights.softmax, attention.product.op],
        deduced=[*scores.deduced, *changes.deduced],
        detail=describe("SDPA", attention, changes),
        **threshold(attention, changes, dtype, None),
    )


def _call(operands: list[Any], working: torch.dtype, dtype: torch.dtype, trains: bool, settings: dict[str, Any]) -> Any:
    def ready(tensor: Any) -> Any:
        fake = example(tensor)
        *strides, last = fake.stride()
        aligned = same(last, 1) and all(same(stride % 8, 0) and symbolic.hint(stride) for stride in strides)
        tensor = tensor if fake.dtype == working else tensor.to(working)
        return tensor if aligned else tensor.contiguous()

    result = F.scaled_dot_product_attention(*map(ready, operands), **settings)
    result = watched(result) if trains else result
    return result if dtype == working else result.to(dtype)
