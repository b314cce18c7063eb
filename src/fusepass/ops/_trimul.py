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


def _numerics(working: torch.dtype, precision: str | None, dtype: torch.dtype) -> tuple[str, bool, torch.dtype]:
    """The kernels' arithmetic, whether cuBLAS may take the contraction, and the result's dtype."""
    if working == torch.bfloat16:
        return "bf16", True, dtype
    if working == torch.float32 and (precision or torch_precision()) == "highest":
        return "fp32", False, dtype
    # With this switch cuBLAS adds in fp16, which is not what an fp32 model or an fp32 contraction asks for.
    return "fp16", not torch.backends.cuda.matmul.allow_fp16_accumulation, dtype


def _is_empty(tensor: Tensor) -> bool:
    """Also checks N, which is the last axis but one of both x and t."""
    if tensor.size(-2) > LONGEST:
        raise ValueError(f"trimul takes N up to {LONGEST}, not {tensor.size(-2)}")
    return tensor.numel() == 0


def _run_whole(*args: Any) -> Tensor:
    return _fake_whole(*args) if _is_empty(args[0]) else _kernels().whole(*args[:-3], *_numerics(*args[-3:]))


def _run_front(*args: Any) -> Tensor:
    return _fake_front(*args) if _is_empty(args[0]) else _kernels().front_only(*args[:-3], *_numerics(*args[-3:]))


def _run_back(*args: Any) -> Tensor:
    return _fake_back(*args) if _is_empty(args[0]) else _kernels().back_only(*args[:-3], *_numerics(*args[-3:]))


def _fake_whole(x: Tensor, *args: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=args[-1])


def _fake_front(x: Tensor, front: list[Any], *args: Any) -> Tensor:
    return x.new_empty((*x.shape[:-3], front[2].shape[0], *x.shape[-3:-1]), dtype=args[-1])


def _fake_back(t: Tensor, logits: Tensor | None, back: list[Any], *args: Any) -> Tensor:
    return t.new_empty((*t.shape[:-3], *t.shape[-2:], back[2].shape[0]), dtype=args[-1])


whole = register(f"trimul({_FRONT}, {_BACK}, {_NUMERICS}) -> Tensor", _run_whole, _fake_whole)
"""[..., N, N, C] to the same."""
front = register(f"trimul_front({_FRONT}, {_NUMERICS}) -> Tensor", _run_front, _fake_front)
"""[..., N, N, C] to t as [..., H, N, N]."""
back = register(f"trimul_back(Tensor t, Tensor? logits, {_BACK}, {_NUMERICS}) -> Tensor", _run_back, _fake_back)
"""[..., H, N, N] and the gate's logits to [..., N, N, C]."""
