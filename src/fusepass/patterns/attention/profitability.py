"""Where our kernels are behind inductor's, as `make sweep` measured it on an H100."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from fusepass._torch import symbolic
from fusepass._torch.precision import torch_precision
from fusepass.graph.match.equivalence import same
from fusepass.graph.match.indices import extent
from fusepass.graph.match.profitability import Rule, at_least, fields
from fusepass.graph.match.terms import MOVES, Term
from fusepass.graph.trace.ir import call_name
from fusepass.patterns.attention.changes import Changes
from fusepass.patterns.attention.reading import Attention

_SHORT_WALK = 16384  # bytes of keys that a program reads in the time of one of inductor's launches
_WALKS = 128  # for each channel of a head, to fill the GPU
_WIDEST_BYTES = 512  # of a head in inference, and half of that in training. Wider ones spill from the registers
_WIDE_SCORES = (1 << 21, 1 << 24)  # that the widest need in inference, in float32 and otherwise
_WIDE_DECODING = 1 << 13  # likewise for one query, in float32
_LONG_BAND = 2048  # keys, from which a band halves the work
_MOST_BYTES = 1 << 34  # of the scores. Inductor keeps three such tensors, which few GPUs can


def steps_between(attention: Attention) -> Iterator[Term]:
    """The first product, and the arithmetic on it up to the softmax."""
    term = attention.scores.product.left.via
    while term is not None and term is not attention.weights.scores.via:
        if term.op.name not in MOVES:
            yield term
        term = term.via


def keeps_scores_in(attention: Attention, dtype: torch.dtype) -> bool:
    return all(term.value.dtype == dtype for term in steps_between(attention))


def inductor_calls_sdpa(attention: Attention) -> bool:
    """Whether it is spelled as inductor's own rewrite expects. That also takes float32, but only as TF32."""
    products = attention.scores.product.op, attention.product.op
    by_matmul = all("matmul" in call_name(op.node) for op in products) and len(attention.weights.scores.axes) == 4
    allowed = products[0].outputs[0].dtype != torch.float32 or torch_precision() == "high"
    steps = [term.op.name for term in steps_between(attention)][1:]
    return by_matmul and allowed and steps in (["mul"], ["div"], ["div", "add"])


def threshold(attention: Attention, changes: Changes, dtype: torch.dtype, precision: str | None) -> dict[str, Any]:
    """The fusion's fields for it. `precision` is None if SDPA is to run, whose wide heads do not spill.

    These rules compare with stored scores. Where inductor calls SDPA instead, `sdpa_call` chooses the faster kernel.
    """
    if inductor_calls_sdpa(attention):
        return {}
    *_, queries, keys = sizes = list(map(extent, changes.axes))
    scores, trains = math.prod(sizes), attention.root.value.requires_grad
    dim = max(symbolic.hint(extent(axis)) for axis in (attention.scores.product.summed, attention.channels))
    width, most = max(32, 1 << (dim - 1).bit_length()), _MOST_BYTES // dtype.itemsize
    head_bytes, exact = width * dtype.itemsize, dtype == torch.float32
    rules: list[Rule] = []
    if precision and head_bytes > _WIDEST_BYTES // (1 + trains):
        banded = trains and any(change.band is not None for change in changes.items)
        gains = banded and head_bytes == _WIDEST_BYTES and (precision == "highest" or not exact)
        rules.append(at_least(keys, _LONG_BAND, "keys") if gains else at_least(scores, most, "scores"))
    if trains:
        rules.append(_fills_the_gpu(attention, scores, queries, keys, width, head_bytes))
    elif head_bytes == _WIDEST_BYTES and not same(queries, 1):
        rules.append(at_least(scores, _WIDE_SCORES[not exact], "scores"))
    elif head_bytes == _WIDEST_BYTES and exact:
        rules.append(at_least(scores, _WIDE_DECODING, "scores"))
    subject = (
        f"{'training' if trains else 'inference'} with {str(dtype).removeprefix('torch.')} heads of {dim} channels"
    )
    return fields(subject, rules, saves_memory=scores >= most)


def _fills_the_gpu(attention: Attention, scores: Any, queries: Any, keys: Any, width: int, head_bytes: int) -> Rule:
    """In training a program walks through all the keys twice, and through the queries of all heads that share them."""
    held = set(attention.scores.key.core().indices) | set(attention.value.core().indices)
    steps = 2 * keys + queries * math.prod(index.size for index in attention.outer if index not in held)
    steps *= 1 + any(edit.term and edit.term.value.requires_grad for edit in attention.scores.edits)
    enough = at_least(scores, steps * width * _WALKS // 3, "scores at these lengths")
    return Rule(enough.met | (steps * head_bytes <= 3 * _SHORT_WALK), enough.text)
