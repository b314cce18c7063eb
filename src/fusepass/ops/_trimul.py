"""The trimul ops: the whole update, and its halves before and after the contraction. They trust their arguments.

    front     the input norm's weight and bias, then a weight and a bias for a's value, a's gate, b's value, b's gate
    masks     one for both a and b, or one each; None stands for ones
    select    a zero in a mask gives zero even against NaN, as `masked_fill` does
    back      the output norm's weight and bias, Wo and its bias; in the whole update also the gate's weight and bias
    gate      "first", "last" or "none"
    working   the dtype of the matrix products; for float32, `precision` says how accurate they are
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fusepass.ops._library import register
from fusepass.precision import torch_precision

WIDEST = 1024  # a normalised value is at most √width, and must fit fp16 once scaled
LONGEST = 32768  # a position within a plane is a 32-bit number

_FRONT = "Tensor x, Tensor?[] front, Tensor?[] masks, float eps, bool select, bool incoming"
_BACK = "Tensor?[] back, float out_eps, str gate, Tensor? residual"
_NUMERICS = "ScalarType working, str? precision, ScalarType dtype"


@functools.cache
def _kernels() -> ModuleType:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.trimul import forward

    return forward


def _arithmetic(working: torch.dtype, precision: str | None) -> str:
    if working == torch.float32:
        return "fp32" if (precision or torch_precision()) == "highest" else "fp16"
    return "bf16" if working == torch.bfloat16 else "fp16"


def _batched(tensor: Tensor | None, shape: tuple[int, ...], rank: int) -> Tensor | None:
    """Broadcast to `shape`, with the leading dimensions as one, so that it has `rank` in all."""
    if tensor is None or (tensor.shape == shape and len(shape) == rank):
        return tensor
    return tensor.expand(shape).reshape(-1, *shape[1 - rank :])


def _check_length(n: int) -> None:
    if n > LONGEST:
        raise ValueError(f"trimul takes N up to {LONGEST}, not {n}")


def _front_of(x: Tensor, front: list[Any], masks: list[Any], eps: float, select: bool, incoming: bool) -> Any:
    kernels, shape = _kernels(), x.shape
    _check_length(shape[-2])
    sides = tuple(map(kernels.linear, front[2::2], front[3::2]))
    planes = tuple(_batched(mask, shape[:-1], 3) for mask in masks)
    return kernels.Front(_batched(x, shape, 4), kernels.norm(*front[:2]), eps, sides, planes, select, incoming)


def _back_of(back: list[Any], eps: float, gate: str, residual: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Any:
    kernels = _kernels()
    return kernels.Back(kernels.norm(*back[:2]), eps, kernels.linear(*back[2:4]), gate, _batched(residual, shape, 4), dtype)


def _run_whole(x: Tensor, *args: Any) -> Tensor:
    *front, back, out_eps, gate, residual, working, precision, dtype = args
    if x.numel() == 0:
        return _fake_whole(x, *args)
    kernels = _kernels()
    gate_layer = None if gate == "none" else kernels.linear(*back[4:])
    halves = _front_of(x, *front), _back_of(back, out_eps, gate, residual, x.shape, dtype)
    return kernels.whole(*halves, gate_layer, _arithmetic(working, precision), x.shape)


def _fake_whole(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=args[-1])


def _run_front(x: Tensor, *args: Any) -> Tensor:
    *front, working, precision, _ = args
    t = _fake_front(x, *args)
    if t.numel():
        _kernels().front_only(_front_of(x, *front), _arithmetic(working, precision), t)
    return t


def _fake_front(x: Tensor, front: list[Any], *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-3], front[2].shape[0], *x.shape[-3:-1]), dtype=args[-1])


def _run_back(t: Tensor, logits: Tensor | None, *args: Any) -> Tensor:
    back, out_eps, gate, residual, working, precision, dtype = args
    if t.numel() == 0:
        return _fake_back(t, logits, *args)
    _check_length(t.shape[-1])
    shape = _result_shape(t, back)
    logits = _batched(logits, (*shape[:-1], t.shape[-3]) if gate == "first" else shape, 4)
    planes, half = t.contiguous().view(-1, *t.shape[-3:]), _back_of(back, out_eps, gate, residual, shape, dtype)
    return _kernels().back_only(planes, half, logits, _arithmetic(working, precision), shape)


def _result_shape(t: Tensor, back: list[Any]) -> tuple[int, ...]:
    return (*t.shape[:-3], *t.shape[-2:], back[2].shape[0])


def _fake_back(t: Tensor, logits: Tensor | None, back: list[Any], *args: Any) -> Tensor:
    return t.new_empty(_result_shape(t, back), dtype=args[-1])


whole = register(f"trimul({_FRONT}, {_BACK}, {_NUMERICS}) -> Tensor", _run_whole, _fake_whole)
"""[..., N, N, C] to the same."""
front = register(f"trimul_front({_FRONT}, {_NUMERICS}) -> Tensor", _run_front, _fake_front)
"""[..., N, N, C] to t as [..., H, N, N]."""
back = register(f"trimul_back(Tensor t, Tensor? logits, {_BACK}, {_NUMERICS}) -> Tensor", _run_back, _fake_back)
"""[..., H, N, N] and the gate's logits to [..., N, N, C]."""
