"""`fusepass.ops.attention`: checks its arguments, and lines them up for the op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch.precision import check_precision
from fusepass.kernels.attention.spec import LONGEST, UNLIMITED, WIDEST, Band, Step
from fusepass.ops._attention import call
from fusepass.ops._checks import broadcasts, check_can_run, check_dense, check_float
from fusepass.ops._snapshot import snapshot

_LARGEST = torch.finfo(torch.float32).max


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None = None,
    bias: Tensor | Sequence[Tensor] | None = None,
    mask: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    precision: str | None = None,
) -> Tensor:
    """softmax(scale · Q Kᵀ + biases) V, with gradients for the three, the biases and the sinks.

    The backward reads `query`, `key` and `value`, and copies of the other tensors.

    Args:
        query: [..., H, Lq, D], in float32, bfloat16 or float16, with any strides. D is at most 256.
        key: [..., Hk, Lk, D]. H is a multiple of Hk, and neighbouring heads share a key. Other leading axes broadcast.
            Lq and Lk are below 2³⁰.
        value: [..., Hk, Lk, Dv].
        scale: 1 / √D by default.
        bias: one or several tensors that broadcast to [..., H, Lq, Lk]. Their sum is never built.
        mask: boolean, and broadcast likewise. True keeps a key. A query that is left without one gives NaN.
        causal: keeps the keys up to a query's own position. The last query stands at the last key.
        window: keeps (before, after) keys on either side of that position. None is no limit.
        softcap: replaces each scaled product s by softcap · tanh(s / softcap), ahead of the biases.
        sinks: one more score for each row, which has no value. It broadcasts to [..., H].
        dropout: the share of weights to drop. It is applied whenever it is not zero.
        precision: for float32, "highest" or "high" (TF32 accuracy). By default it follows torch's setting.

    Returns:
        [..., H, Lq, Dv], contiguous and in the query's dtype. Autocast does not apply.
    """
    biases: list[Any] = [] if bias is None else list(bias) if isinstance(bias, list | tuple) else [bias]
    _check_tensors(query, key, value, biases, mask, sinks)
    _check_numbers(scale, causal, window, softcap, dropout, precision)
    outer = _outer_shape(query, key, value)
    (queries, dim), keys = query.shape[-2:], key.shape[-2]
    scores = (*outer, queries, keys)
    for name, tensor in (*(("bias", tensor) for tensor in biases), ("mask", mask)):
        _check_broadcast(name, tensor, scores, "the scores of query and key")
    _check_broadcast("sinks", sinks, outer, "the heads of query")
    learned = [query, key, value, *biases] + ([] if sinks is None else [sinks])
    if 0 in (*scores, value.shape[-1]):  # still part of autograd's graph
        zero = torch.stack([x.flatten()[:0].sum().to(query.dtype) for x in learned]).sum()
        return zero + query.new_zeros((*scores[:-1], value.shape[-1]))

    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in learned):
        biases = [snapshot(tensor) for tensor in biases]
        mask, sinks = (None if tensor is None else snapshot(tensor) for tensor in (mask, sinks))
    shared = list(map(max, _outer_sizes(key, len(scores)), _outer_sizes(value, len(scores))))
    groups = outer[-1] // shared[-1] if outer else 1

    def lined_up(tensor: Tensor, heads_share: int = groups) -> Tensor:
        """Heads in groups become two axes: those of the keys, and the members of a group."""
        tensor = _lifted(tensor, max(len(scores), 3))
        if groups == 1:
            return tensor
        return tensor.unsqueeze(-3) if tensor.shape[-3] == 1 else tensor.unflatten(-3, (-1, heads_share))

    scale = 1 / math.sqrt(dim) if scale is None else float(scale)
    steps = [] if softcap is None else [Step("cap", float(softcap))]
    steps += [Step("add", 1.0, lined_up(tensor)) for tensor in biases]
    band = _band(causal, window, keys - queries)
    if mask is not None or band is not None:
        steps.append(Step("fill", -math.inf, None if mask is None else lined_up(mask), False, band))
    q, k, v = (
        lined_up(_expanded(query, outer)),
        lined_up(_expanded(key, shared), 1),
        lined_up(_expanded(value, shared), 1),
    )
    result = call(
        q,
        k,
        v,
        steps,
        scale=scale if softcap is None else scale / softcap,
        sinks=None if sinks is None else lined_up(sinks[..., None, None]),
        dropout=float(dropout),
        rounds=True,
        precision=precision,
        order=range(q.ndim),
    )
    return result if result.ndim == len(scores) else result.view(*outer, queries, value.shape[-1])


def _outer_sizes(tensor: Tensor, rank: int) -> tuple[int, ...]:
    return (1,) * (rank - tensor.ndim) + tuple(tensor.shape)[:-2]


def _expanded(tensor: Tensor, outer: Sequence[int]) -> Tensor:
    """The tensor with these outer sizes. Even a view that changes nothing costs the host a few microseconds."""
    return tensor if tuple(tensor.shape)[:-2] == tuple(outer) else tensor.expand(*outer, -1, -1)


def _lifted(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _band(causal: bool, window: Any, offset: int) -> Band | None:
    """The limits of key − query, where the first query stands at the key `offset`. None if there are none."""
    before, after = window or (None, None)
    after = 0 if causal else after
    if before is None and after is None:
        return None
    lower = -UNLIMITED if before is None else offset - min(before, UNLIMITED)
    return Band(lower, UNLIMITED if after is None else offset + min(after, UNLIMITED))


def _check_tensors(query: Any, key: Any, value: Any, biases: list[Any], mask: Any, sinks: Any) -> None:
    """Raises for a wrong type, dtype, device or size, and names the argument."""
    named = [("query", query), ("key", key), ("value", value), *(("bias", tensor) for tensor in biases)]
    named += [(name, tensor) for name, tensor in (("mask", mask), ("sinks", sinks)) if tensor is not None]
    for name, tensor in named:
        check_dense(name, tensor, "query", query)
        if name != "mask":
            check_float(name, tensor)
        elif tensor.dtype != torch.bool:
            raise TypeError(f"mask must be boolean, not {tensor.dtype}; pass an additive mask as bias")
    for name, tensor in named[:3]:
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} is {tensor.dtype}, and query {query.dtype}")
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be [..., length, channels], not {list(tensor.shape)}")
        *_, length, channels = tensor.shape
        if not (name == "value" or channels) or channels > WIDEST:
            raise ValueError(f"{name} has {channels} channels, and attention takes 1 to {WIDEST}")
        if not torch.compiler.is_compiling() and length > LONGEST:  # a graph's op checks it, with no guard
            raise ValueError(f"{name} has length {length}, and attention takes up to {LONGEST}")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has {key.shape[-1]} channels, and query {query.shape[-1]}")
    if value.shape[-2] != key.shape[-2]:
        raise ValueError(f"value has length {value.shape[-2]}, and key {key.shape[-2]}")
    check_can_run("attention", "query", query)


def _check_numbers(scale: Any, causal: Any, window: Any, softcap: Any, dropout: Any, precision: Any) -> None:
    """Raises for a setting of the wrong type or out of its range."""
    for name, number in (("scale", scale), ("softcap", softcap), ("dropout", dropout)):
        if not isinstance(number, int | float) and (number is not None or name == "dropout"):
            raise TypeError(f"{name} must be a number, not {type(number).__name__}")
    if scale is not None and not -_LARGEST < scale < _LARGEST:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    if softcap is not None and not 2.0**-60 < softcap < 2.0**60:
        raise ValueError(f"softcap must be positive, and from 2⁻⁶⁰ to 2⁶⁰, not {softcap}")
    if not isinstance(causal, bool):
        raise TypeError(f"causal must be True or False, not {type(causal).__name__}")
    if not 0 <= dropout <= 1:
        raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
    if window is not None:
        pair = isinstance(window, tuple | list) and len(window) == 2
        if not pair or not all(count is None or (isinstance(count, int) and count >= 0) for count in window):
            raise ValueError(f"window must be (before, after), each None or a count from 0, not {window!r}")
    if precision is not None:
        check_precision("precision", precision)


def _outer_shape(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """The result's leading axes. It raises unless the three broadcast or form groups of heads."""
    rank = max(query.ndim, key.ndim, value.ndim)
    outer = []
    for axis, (q, k, v) in enumerate(zip(*[_outer_sizes(x, rank) for x in (query, key, value)], strict=True)):
        shared = v if k == 1 else k
        grouped = axis == rank - 3 and 0 < shared < q and q % shared == 0
        if v not in (1, shared) or not (grouped or q == 1 or shared in (1, q)):
            shapes = ", ".join(str(list(tensor.shape[:-2])) for tensor in (query, key, value))
            raise ValueError(f"the leading axes of query, key and value neither broadcast nor form groups: {shapes}")
        outer.append(shared if q == 1 else q)
    return tuple(outer)


def _check_broadcast(name: str, tensor: Tensor | None, shape: Sequence[int], what: str) -> None:
    if tensor is not None and not broadcasts(tensor, shape):
        raise ValueError(f"{name} of shape {list(tensor.shape)} does not broadcast to {what}, {list(shape)}")
