"""The fusion that calls torch's scaled_dot_product_attention, where cuDNN does just the same and does it faster."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusepass import compat
from fusepass.graph.fusion import Context, Fusion, Operand, example
from fusepass.graph.indices import Axis, extent, indices
from fusepass.graph.layout import memory_order
from fusepass.graph.sameness import same
from fusepass.graph.terms import Term
from fusepass.ops._attention import UNLIMITED, Change, beats_cudnn
from fusepass.ops._sdpa import watched
from fusepass.patterns.attention.changes import Changes
from fusepass.patterns.attention.payoff import inductor_calls_sdpa, threshold
from fusepass.patterns.attention.reading import Attention
from fusepass.patterns.attention.scores import Scores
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


def applies(attention: Attention, scores: Scores, changes: Changes, context: Context) -> bool:
    """cuDNN plans again for every shape, so it gets symbolic sizes only where inductor would call it too."""
    root, weights = attention.root.value, attention.weights
    *sizes, dim, value_dim = (extent(axis) for axis in (*changes.axes, scores.product.summed, attention.channels))
    if not (isinstance(dim, int) and isinstance(value_dim, int) and dim == value_dim and dim in _WIDTHS):
        return False
    if root.requires_grad and (root.storage.exposed or root.storage.writes[root.writes_seen :]):
        return False  # SDPA's backward reads its result
    dtype = scores.product.op.outputs[0].dtype
    half = dtype != torch.float32 and dtypes(attention, scores) == (dtype, dtype)
    if not (half and has_cudnn(root.device)) or weights.sinks or scores.scale <= 0:
        return False
    unshifted = dtype == torch.bfloat16 and dim == 64 and not (changes.items or root.requires_grad)
    if weights.dropout or not all(isinstance(size, int) for size in sizes):
        gains = dim > 64 or not (weights.dropout or unshifted)
        draws_freely = not (weights.dropout and context.fallback_random) and weights.dropout < 1
        if changes.items or not (gains and draws_freely and inductor_calls_sdpa(attention)):
            return False
    elif changes.items and not (
        len(changes.items) == 1 and sizes[-2] == sizes[-1] and _is_causal(changes.items[0], dtype)
    ):
        return False
    held = [set(term.core().indices) & set(attention.outer) for term in (scores.query, scores.key, attention.value)]
    heads = held[0] == set(attention.outer) and held[1] == held[2]
    operands = (term for start in (scores.query, scores.key, attention.value) for term in start.history())
    aligned = all(isinstance(term.value.offset, int) and term.value.offset % 8 == 0 for term in operands)
    grouped = held[0] != held[1]
    if not (heads and aligned and _is_large(sizes, dim, root.requires_grad, grouped, unshifted)):
        return False
    return not _ours_are_ahead(attention, scores, changes, dtype, grouped)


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


def _is_causal(change: Change, dtype: torch.dtype) -> bool:
    """Every row keeps a key, so a low enough number does what −inf does."""
    low = change.number <= max(-1e9, torch.finfo(dtype).min)
    known = change.band is not None and all(isinstance(limit, int) for limit in change.band)
    return known and change.band == (-UNLIMITED, 0) and change.tensor is None and low


def fusion(attention: Attention, scores: Scores, changes: Changes) -> Fusion:
    held, dim, dtype = scores.key.core().indices, scores.product.summed, scores.product.op.outputs[0].dtype
    own = tuple(index for index in attention.outer if index in held)
    group = tuple(index for index in attention.outer if index not in held)
    batch, heads = own[:-1], own[-1:]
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
        aligned = same(last, 1) and all(same(stride % 8, 0) and compat.hint(stride) for stride in strides)
        tensor = tensor if fake.dtype == working else tensor.to(working)
        return tensor if aligned else tensor.contiguous()

    result = F.scaled_dot_product_attention(*map(ready, operands), **settings)
    result = watched(result) if trains else result
    return result if dtype == working else result.to(dtype)
