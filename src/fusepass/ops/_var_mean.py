"""The ops behind `fusepass.ops.var_mean` and the var_mean pattern."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import fake_tensor, symbolic
from fusepass._torch.strides import dense_strides, order_of
from fusepass.kernels.codec import decode, encode
from fusepass.kernels.var_mean.spec import Spec
from fusepass.ops._library import define_op


def call(x: Any, spec: Spec) -> tuple[Any, Any]:
    """The variance, or its root, and the mean."""
    results = _VAR_MEAN([x], encode(spec))
    return results[0], results[1]


def _run(operands: list[Tensor], encoded: str, saves: bool = False) -> tuple[Tensor, ...]:
    from fusepass.kernels.var_mean.forward import forward

    return tuple(forward(operands, decode(Spec, encoded), saves))


def _fake(operands: list[Tensor], encoded: str, saves: bool = False) -> tuple[Tensor, ...]:
    (x,), spec = operands, decode(Spec, encoded)
    shape = spec.shape(x.shape)
    results = [x.new_empty(shape, dtype=spec.dtype) for _ in range(2)]
    return *results, *[x.new_empty([2, *shape], dtype=torch.float32)] * saves


def _run_backward(operands: list[Tensor], encoded: str) -> Tensor:
    from fusepass.kernels.var_mean.backward import backward

    return backward(operands, decode(Spec, encoded))


def _fake_backward(operands: list[Tensor], encoded: str) -> Tensor:
    x = operands[0]
    return x.new_empty_strided(x.shape, dense_strides(x.shape, order_of([*map(symbolic.hint, x.stride())])))


def _forward(ctx: Any, operands: list[Tensor], encoded: str) -> tuple[Tensor, Tensor]:
    """Saves its own fp32 copy of the results, so the caller may overwrite them."""
    spread, mean, both = _FORWARD(operands, encoded)
    ctx.set_materialize_grads(False)  # zero times an infinite slope would be NaN
    ctx.save_for_backward(*operands, both)
    return spread, mean


def _backward(ctx: Any, dspread: Tensor | None, dmean: Tensor | None) -> list[Tensor]:
    """x's gradient: our kernel on real tensors, and plain ops for inductor where the backward is traced."""
    (x, both), spec = ctx.saved_tensors, decode(Spec, *ctx.settings)
    count = spec.count(x.shape)
    undefined = len(spec.dims) == x.ndim and count <= spec.correction
    if dspread is not None and not undefined and fake_tensor.is_real(x):
        return [_BACKWARD([x, both, dspread, *[dmean] * (dmean is not None)], *ctx.settings)]
    spread, mean = both
    shape = [1 if dim in spec.dims else size for dim, size in enumerate(x.shape)]
    level = torch.zeros_like(mean) if dmean is None else dmean.float() / count
    if dspread is None:
        return [level.to(x.dtype).reshape(shape).expand(x.shape)]
    dvar = torch.where(spread == 0, 0.0, dspread / (2 * spread)) if spec.root else dspread.float()
    slope = 2 * dvar / (count - spec.correction)  # eager's is not clamped either
    if undefined:
        return [dvar * torch.where(x == mean, math.nan, math.inf) + level]
    # Inductor fuses this with whatever else adds to x's gradient, which saves three passes over it.
    mean, slope, level = (tensor.reshape(shape) for tensor in (mean, slope, level))
    return [((x - mean) * slope + level).to(x.dtype)]


_ARGUMENTS = "Tensor[] operands, str spec"
_VAR_MEAN = define_op(f"var_mean({_ARGUMENTS}) -> (Tensor, Tensor)", _run, _fake, _forward, _backward)
_FORWARD = define_op(
    f"var_mean_forward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", partial(_run, saves=True), partial(_fake, saves=True)
)
_BACKWARD = define_op(f"var_mean_backward({_ARGUMENTS}) -> Tensor", _run_backward, _fake_backward)
