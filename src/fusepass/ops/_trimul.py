"""The op behind `fusepass.ops.trimul` and the trimul pattern. It trusts its arguments.

Dispatch costs time for each argument, so the tensors go in as one list. A string, the form, names them in order
and holds the settings. Which tensors are there decides what is computed:

    x and out_weight    the whole update, [..., N, N, C] to the same
    x alone             the front, up to t as [..., H, N, N]
    t and out_weight    the back, from t and the gate's `logits`

The other names are those of `fusepass.ops.trimul`, and `left_mask` and `right_mask` in place of one `mask`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass.ops._library import register
from fusepass.precision import torch_precision

WIDEST = 1024  # a normalised value is at most √width, and must fit fp16 once scaled
LONGEST = 32768  # a position within a plane is a 32-bit number


class _Form(NamedTuple):
    names: tuple[str, ...]
    incoming: bool
    select: bool
    gate: str
    working: torch.dtype
    precision: str | None
    dtype: torch.dtype


def call(
    operands: Mapping[str, Any],
    *,
    working: torch.dtype,
    precision: str | None,
    dtype: torch.dtype,
    eps: float = 0.0,
    out_eps: float = 0.0,
    incoming: bool = False,
    select: bool = False,
    gate: str = "none",
) -> Any:
    """`operands` start with x or t, and may be None.

    `working` is the dtype of the matrix products, and `dtype` the result's. `gate` is "first", "last" or "none".
    With `select`, a zero in a mask gives zero even against NaN, as `masked_fill` does.
    """
    present = {name: operand for name, operand in operands.items() if operand is not None}
    form = f"{','.join(present)} {int(incoming)} {int(select)} {gate} {working} {precision} {dtype}"
    return OP(list(present.values()), form, eps, out_eps)


@functools.cache
def _parse(form: str) -> _Form:
    names, incoming, select, gate, working, precision, dtype = form.replace("torch.", "").split()
    numerics = getattr(torch, working), None if precision == "None" else precision, getattr(torch, dtype)
    return _Form(tuple(names.split(",")), incoming == "1", select == "1", gate, *numerics)


@functools.cache
def _forward() -> Callable[..., Tensor]:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.trimul.forward import forward

    return forward


def _run(operands: list[Tensor], form: str, eps: float, out_eps: float) -> Tensor:
    if operands[0].numel() == 0:
        return _fake(operands, form, eps, out_eps)
    if operands[0].shape[-2] > LONGEST:
        raise ValueError(f"trimul takes N up to {LONGEST}, not {operands[0].shape[-2]}")
    names, incoming, select, gate, working, precision, dtype = _parse(form)
    if working == torch.bfloat16:
        arithmetic, cublas = "bf16", True
    elif working == torch.float32 and (precision or torch_precision()) == "highest":
        arithmetic, cublas = "fp32", False
    else:  # with this switch cuBLAS adds in fp16, which neither an fp32 model nor an fp32 contraction asks for
        arithmetic, cublas = "fp16", not torch.backends.cuda.matmul.allow_fp16_accumulation
    return _forward()(operands, names, eps, out_eps, incoming, select, gate, arithmetic, cublas, dtype)


def _fake(operands: list[Tensor], form: str, eps: float, out_eps: float) -> Tensor:
    named = dict(zip(_parse(form).names, operands, strict=True))
    shape: tuple[int, ...] = operands[0].shape
    if "t" in named:
        shape = (*shape[:-3], *shape[-2:], named["out_weight"].shape[0])
    elif "out_weight" not in named:
        shape = (*shape[:-3], named["left_weight"].shape[0], *shape[-3:-1])
    return operands[0].new_empty(shape, dtype=_parse(form).dtype)


OP = register("trimul(Tensor[] operands, str form, float eps, float out_eps) -> Tensor", _run, _fake)
