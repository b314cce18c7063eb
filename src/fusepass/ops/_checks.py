"""Argument checks that the public functions in `fusepass.ops` share."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from fusepass._torch import autograd
from fusepass._torch.precision import FLOATS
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
