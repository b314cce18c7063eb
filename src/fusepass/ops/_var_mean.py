"""The ops behind `fusepass.ops.var_mean` and the var_mean pattern. They trust their arguments.

`var_mean` serves inference. Only `var_mean_forward` pays for autograd's wrapper.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch import fake_tensor, symbolic
from fusepass._torch.strides import dense_strides, order_of
from fusepass.kernels.var_mean.spec import Form
from fusepass.ops._first_order import anchored, first_order
from fusepass.ops._forms import parsed, spelled
from fusepass.ops._library import register


def call(
    x: Any, dims: Sequence[int], *, keepdim: bool, correction: float, root: bool, dtype: torch.dtype,
    differentiable: bool,
) -> tuple[Any, Any]:  # fmt: skip
    """The variance, or its `root`, and the mean."""
    form = spelled(dtype, dims=tuple(dims), keepdim=keepdim, correction=correction, root=root)
    results = _FORWARD([x], form) if differentiable else _INFERENCE([x], form, False)
    return results[0], results[1]


class _Programs(NamedTuple):
    forward: Callable[..., Any]
    backward: Callable[..., Any]


@functools.cache
def _programs() -> _Programs:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.var_mean.backward import backward
    from fusepass.kernels.var_mean.forward import forward

    return _Programs(forward, backward)


def _run(operands: list[Tensor], form: str, for_backward: bool = False) -> list[Tensor]:
    return _programs().forward(operands, parsed(Form, form), for_backward)


def _fake(operands: list[Tensor], form: str, for_backward: bool = False) -> list[Tensor]:
    (x,), settings = operands, parsed(Form, form)
    shape = settings.shape(x.shape)
    results = [x.new_empty(shape, dtype=settings.dtype) for _ in range(2)]
    return results + [x.new_empty([2, *shape], dtype=torch.float32)] * for_backward


def _run_backward(operands: list[Tensor], form: str) -> Tensor:
    return _programs().backward(operands, parsed(Form, form))


def _fake_backward(operands: list[Tensor], form: str) -> Tensor:
    x = operands[0]
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order_of([*map(symbolic.hint, x.stride())])))


class _Differentiable(torch.autograd.Function):
    """It saves its own fp32 copy of the results, so the caller may overwrite them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, form: str) -> tuple[Tensor, Tensor]:
        spread, mean, both = _INFERENCE([x], form, True)
        ctx.form = form
        ctx.set_materialize_grads(False)  # zero times an infinite slope would be NaN
        ctx.save_for_backward(x, both)
        return spread, mean

    @staticmethod
    @first_order
    def backward(ctx: Any, dspread: Tensor | None, dmean: Tensor | None) -> tuple[Any, None]:  # type: ignore[override]
        (x, both), form = ctx.saved_tensors, parsed(Form, ctx.form)
        count = form.count(x.shape)
        undefined = len(form.dims) == x.ndim and count <= form.correction
        if dspread is not None and not undefined and fake_tensor.is_real(x):
            return _BACKWARD([x, both, dspread, *[dmean] * (dmean is not None)], ctx.form), None
        spread, mean = both
        shape = [1 if dim in form.dims else size for dim, size in enumerate(x.shape)]
        level = torch.zeros_like(mean) if dmean is None else dmean.float() / count
        if dspread is None:
            return level.to(x.dtype).reshape(shape).expand(x.shape), None
        dvar = torch.where(spread == 0, 0.0, dspread / (2 * spread)) if form.root else dspread.float()
        slope = 2 * dvar / (count - form.correction)  # eager's is not clamped either
        if undefined:
            return dvar * torch.where(x == mean, math.nan, math.inf) + level, None
        # Inductor fuses this with whatever else adds to x's gradient, which saves three passes over it.
        mean, slope, level = (tensor.reshape(shape) for tensor in (mean, slope, level))
        return ((x - mean) * slope + level).to(x.dtype), None


def _with_autograd(operands: list[Tensor], form: str) -> list[Tensor]:
    return list(anchored(_Differentiable.apply(operands[0], form), operands))


_INFERENCE = register("var_mean(Tensor[] operands, str form, bool for_backward) -> Tensor[]", _run, _fake)
_FORWARD = register("var_mean_forward(Tensor[] operands, str form) -> Tensor[]", _run, _fake, _with_autograd)
_BACKWARD = register("var_mean_backward(Tensor[] operands, str form) -> Tensor", _run_backward, _fake_backward)
