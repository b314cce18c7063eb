"""The fusion that calls torch's scaled_dot_product_attention, where cuDNN does just the same and does it faster."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from fusepass.graph.fusion import Fusion, Operand, example
from fusepass.graph.indices import extent
from fusepass.ops._attention import UNLIMITED, Change
from fusepass.ops._sdpa import watched
from fusepass.patterns.attention.changes import Changes
from fusepass.patterns.attention.reading import Attention
from fusepass.patterns.attention.scores import Scores
from fusepass.patterns.attention.triton_call import describe, dtypes

# Measured on an H100. Below these, our kernels and their cheaper launch are level or ahead.
_WIDTHS = range(64, 129, 8)
_LEAST_LENGTH = 192
_LEAST_SCORES = 1 << 23
_LEAST_FOR_ONE_QUERY = 512  # keys, from which ours take two launches
_OURS_FROM_LENGTH = 4096  # for plain bf16 inference with heads of 64, where ours needs no maximum


def has_cudnn(device: torch.device) -> bool:
    """Whether torch would choose cuDNN's kernel, as it does on Hopper unless told otherwise."""
    if device.type != "cuda" or not torch.cuda.is_available() or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    deterministic = torch.are_deterministic_algorithms_enabled()
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled() and not deterministic


def applies(attention: Attention, scores: Scores, changes: Changes) -> bool:
    """Symbolic sizes stay with our kernels, since cuDNN builds a new plan for every shape."""
    sizes = [extent(axis) for axis in (*changes.axes, scores.product.summed, attention.channels)]
    if not all(isinstance(size, int) for size in sizes) or not has_cudnn(attention.root.value.device):
        return False
    root = attention.root.value
    if root.requires_grad and (root.storage.exposed or root.storage.writes[root.writes_seen :]):
        return False  # SDPA's backward reads its result
    *_, queries, keys, dim, value_dim = sizes
    dtype = scores.product.op.outputs[0].dtype
    half = dtype != torch.float32 and dtypes(attention, scores) == (dtype, dtype)
    plain = not attention.weights.sinks and not attention.weights.dropout and scores.scale > 0
    causal = len(changes.items) == 1 and queries == keys and _is_causal(changes.items[0], dtype)
    held = [set(term.core().indices) & set(attention.outer) for term in (scores.query, scores.key, attention.value)]
    heads = held[0] == set(attention.outer) and held[1] == held[2]
    large = min(queries, keys) >= _LEAST_LENGTH and math.prod(sizes[:-2]) >= _LEAST_SCORES
    large |= queries == 1 and held[0] == held[1] and keys >= _LEAST_FOR_ONE_QUERY
    unshifted = dtype == torch.bfloat16 and dim == 64 and not (changes.items or root.requires_grad)
    large &= not (unshifted and min(queries, keys) >= _OURS_FROM_LENGTH)
    operands = (term for start in (scores.query, scores.key, attention.value) for term in start.history())
    aligned = all(isinstance(term.value.offset, int) and term.value.offset % 8 == 0 for term in operands)
    return (
        half
        and aligned
        and plain
        and (causal or not changes.items)
        and heads
        and large
        and dim == value_dim
        and dim in _WIDTHS
    )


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
    return Fusion(
        root=attention.root,
        axes=(batch, heads + group, attention.queries, attention.channels),
        function=partial(_call, working=dtype, dtype=root.dtype, trains=root.requires_grad, settings=settings),
        operands=operands,
        dtype=dtype,
        replaces=[scores.product.op, attention.weights.softmax, attention.product.op],
        deduced=[*scores.deduced, *changes.deduced],
        detail=describe("SDPA", attention, changes),
    )


def _call(operands: list[Any], working: torch.dtype, dtype: torch.dtype, trains: bool, settings: dict[str, Any]) -> Any:
    def ready(tensor: Any) -> Any:
        fake = example(tensor)
        *strides, last = fake.stride()
        aligned = last == 1 and not any(stride % 8 or not stride for stride in strides)
        tensor = tensor if fake.dtype == working else tensor.to(working)
        return tensor if aligned else tensor.contiguous()

    result = F.scaled_dot_product_attention(*map(ready, operands), **settings)
    result = watched(result) if trains else result
    return result if dtype == working else result.to(dtype)
