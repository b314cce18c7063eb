"""The fusion that runs our own kernels."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass.graph.match.fusion import Context, Fusion, Operand, example
from fusepass.graph.match.indices import extent
from fusepass.graph.match.layout import memory_order
from fusepass.graph.refusal import require
from fusepass.kernels.attention.spec import LONGEST, UNLIMITED, WIDEST, Step
from fusepass.ops import _attention as ops
from fusepass.patterns.attention.changes import Changes, made
from fusepass.patterns.attention.profitability import keeps_scores_in, threshold
from fusepass.patterns.attention.reading import Attention
from fusepass.patterns.attention.scores import Scores

_WORDS = {"add": "bias", "hold": "bias", "times": "tensor scale", "cap": "soft cap"}


def fusion(attention: Attention, scores: Scores, changes: Changes, context: Context) -> Fusion:
    root, weights, sizes = attention.root, attention.weights, attention.root.sizes
    dim = scores.product.summed
    for axis in (dim, attention.channels):
        require(sizes.at_most(extent(axis), WIDEST), f"a head is wider than {WIDEST} channels")
    require(
        not (weights.dropout and context.fallback_random),
        "inductor's fallback_random asks for eager's dropout mask, which the kernels cannot draw",
    )
    *outer, queries, keys = changes.axes
    for length in map(symbolic.hint_if_bounded, (extent(queries), extent(keys))):
        require(sizes.at_most(length, LONGEST), f"there are over {LONGEST} queries or keys")
    axes = (*outer, queries, attention.channels)
    working, computed = dtypes(attention, scores)
    operands = {
        "tensors": [
            Operand(term, (*outer, *inner), broadcasts=True)
            for term, inner in (
                (scores.query, (queries, dim)),
                (scores.key, (keys, dim)),
                (attention.value, (keys, axes[-1])),
            )
        ],
        "shapes": [
            [extent(axis) for axis in (*outer, *inner)] for inner in ((queries, dim), (keys, dim), (keys, axes[-1]))
        ],
        "changes": changes.items,
        "sinks": weights.sinks and Operand(weights.sinks, (*outer, queries, ()), broadcasts=True),
    }
    settings = {"scale": scores.scale, "dropout": weights.dropout, "precision": context.precision}
    settings |= {"rounds": keeps_scores_in(attention, computed)}
    settings |= {"order": memory_order(root, axes), "trains": root.value.requires_grad}
    return Fusion(
        root=root,
        axes=axes,
        function=partial(_call, computed=computed, dtype=root.value.dtype, settings=settings),
        operands=operands,
        dtype=working,
        replaces=[scores.product.op, weights.softmax, attention.product.op],
        deduced=[*scores.deduced, *changes.deduced],
        detail=describe("Triton", attention, changes),
        **threshold(attention, changes, computed, context.precision),
    )


def dtypes(attention: Attention, scores: Scores) -> tuple[torch.dtype, torch.dtype]:
    """The coarser of the two products' dtypes, and the one for the kernels.

    Products of half-precision numbers are exact in fp32, so a model that only widens Q and K needs no fp32 kernel.
    """
    first, second = (product.op.outputs[0].dtype for product in (scores.product, attention.product))
    working = first if second == torch.float32 else second
    widened = all(any(step.value.dtype == second for step in term.history()) for term in (scores.query, scores.key))
    narrow = first == second or (widened and all(edit.kind != "cap" for edit in scores.edits))
    return working, second if narrow else torch.float32


def describe(runner: str, attention: Attention, changes: Changes) -> str:
    words = []
    for change in changes.items:
        if change.band is not None:
            open_below = isinstance(change.band[0], int) and change.band[0] == -UNLIMITED
            words.append("causal" if open_below else "window")
        if change.kind in _WORDS or change.tensor is not None:
            words.append(_WORDS.get(change.kind, "mask"))
    words += ["sinks"] * bool(attention.weights.sinks) + ["dropout"] * bool(attention.weights.dropout)
    return f"{runner}: {', '.join(words) or 'plain'}"


def _along_keys(change: Step, outer: int) -> Step:
    """A bias that the `outer` matrices share, with its keys adjacent, as T5's are not.

    The op would copy it on every call. Inductor writes it in that order at once, and once for all layers.
    """
    if change.tensor is None or (bias := example(change.tensor)) is None:
        return change
    *_, rows, keys = shape = list(map(symbolic.hint, bias.shape))
    strides = list(map(symbolic.hint, bias.stride()))
    repeats = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    scattered = min(rows, keys) > 1 and strides[-1] != 1 and not repeats
    return change._replace(tensor=change.tensor.contiguous()) if scattered and outer > math.prod(shape[:-2]) else change


def _call(operands: dict[str, Any], computed: torch.dtype, dtype: torch.dtype, settings: dict[str, Any]) -> Any:
    """Only K and V together may be shared by heads. Whatever else is broadcast is expanded, which copies nothing."""
    held = [[not isinstance(size, int) or size > 1 for size in example(x).shape] for x in operands["tensors"]]
    grouped = [not (k or v) for k, v in zip(held[1][:-2], held[2][:-2], strict=True)] + [False, False]
    tensors = []
    for n, (tensor, shape) in enumerate(zip(operands["tensors"], operands["shapes"], strict=True)):
        tensor = tensor if example(tensor).dtype == computed else tensor.to(computed)
        sizes = [-1 if held[n][axis] or (n and grouped[axis]) else size for axis, size in enumerate(shape)]
        tensors.append(tensor if all(isinstance(size, int) and size <= 1 for size in sizes) else tensor.expand(sizes))
    q, k, v = tensors
    extents = zip(*(map(symbolic.hint, example(x).shape[:-2]) for x in operands["tensors"]), strict=True)
    outer = math.prod(map(max, extents))
    result = ops.call(
        q,
        k,
        v,
        [_along_keys(made(change, operands["tensors"][0]), outer) for change in operands["changes"]],
        sinks=operands["sinks"],
        **settings,
    )
    return result if dtype == computed else result.to(dtype)
