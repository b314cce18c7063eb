"""Argument checks that the public functions in `fusepass.ops` share."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from fusepass._torch import autograd
from fusepass._torch.precision import FLOATS, autocast_dtype
from fusepass.hardware import obstacle


def is_integer(number: Any) -> bool:
    return isinstance(number, int | SymInt) and not isinstance(number, bool)


def check_dense(name: str, tensor: Any, first_name: str, first: Tensor) -> None:
    """Requires a dense tensor on the device of the function's `first` tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'a nested one' if tensor.is_nested else tensor.layout}")
    if tensor.device != first.device:
        raise ValueError(f"{name} is on {tensor.device}, and {first_name} on {first.device}")


def check_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16 or float16, not {tensor.dtype}")


def broadcasts(tensor: Tensor, shape: Sequence[int]) -> bool:
    """Whether the tensor can be expanded to `shape`."""
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size == 1 or size == full for size, full in pairs)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be {', '.join(map(repr, choices[:-1]))} or {choices[-1]!r}, not {value!r}")


def check_eps(eps: Any) -> None:
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"eps must be a number that is not negative, not {eps!r}")


def check_parameter(name: str, tensor: Any, shape: tuple[int, ...], x: Tensor, beside: str) -> None:
    """Requires a weight or a bias of the shape that follows from x and the weights that are named `beside` it."""
    check_dense(name, tensor, "x", x)
    check_float(name, tensor)
    if tensor.shape != shape:
        given = "x" if name == beside else f"x and {beside}"
        raise ValueError(f"{name} must have shape {list(shape)} to fit {given}, not {list(tensor.shape)}")


def check_mask(function: str, mask: Any, x: Tensor) -> None:
    """Requires a factor for each of x's tokens that needs no gradient."""
    check_dense("mask", mask, "x", x)
    if mask.is_complex():
        raise TypeError(f"mask must be boolean or real, not {mask.dtype}")
    if mask.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"mask needs a gradient, which {function} does not give: pass mask.detach()")
    if not broadcasts(mask, x.shape[:-1]):
        raise ValueError(f"mask must broadcast to {list(x.shape[:-1])}, x's tokens, and has shape {list(mask.shape)}")


def check_residual(residual: Any, x: Tensor, shape: Sequence[int]) -> None:
    check_dense("residual", residual, "x", x)
    check_float("residual", residual)
    if not broadcasts(residual, shape):
        raise ValueError(f"residual must broadcast to the result's {list(shape)}, and has shape {list(residual.shape)}")


def working_and_result_dtypes(x: Tensor, residual: Tensor | None) -> tuple[torch.dtype, torch.dtype]:
    """The dtype of linear layers on x, which is autocast's if that is on, and that of their sum with the residual."""
    working = autocast_dtype(x.device) or x.dtype
    return working, working if residual is None else torch.promote_types(working, residual.dtype)


def check_can_run(function: str, first_name: str, first: Tensor) -> None:
    """Requires a device that the kernels run on, and no forward-mode differentiation. Compiled code skips this."""
    if torch.compiler.is_compiling():
        return
    if autograd.in_forward_mode():
        raise RuntimeError(f"fusepass's {function} does not support forward-mode differentiation")
    if reason := lasting_obstacle(first.device):
        raise ValueError(f"{function} cannot run on {first_name}: {reason}")


@functools.cache
def lasting_obstacle(device: torch.device) -> str | None:
    """`hardware.obstacle`, cached: asking for the chip and for Triton would take as long as a launch."""
    return obstacle(device, interpret=True)
