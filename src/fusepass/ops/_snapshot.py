"""A copy for a backward to read, where the original might change first.

It is an op of its own because inductor drops a `clone`, or repeats it in the backward from the changed original.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusepass._torch import compiler
from fusepass.ops._library import needs_no_dispatch, register


def snapshot(tensor: Any) -> Any:
    """A copy in the original's memory order, and with its strides of 0. Gradients pass through."""
    return _FORWARD([tensor])


def _run(operands: list[Tensor]) -> Tensor:
    return operands[0].clone()


def _taken(tensor: Tensor) -> Tensor:
    distinct = tensor
    for axis, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 0 and tensor.numel():
            distinct = distinct.narrow(axis, 0, 1)
    if needs_no_dispatch([distinct]):
        copy = distinct.clone()
    else:
        with compiler.never_recomputed():
            copy = _COPY([distinct])
    return copy if distinct is tensor else copy.expand(tensor.shape)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return _taken(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


def _with_autograd(operands: list[Tensor]) -> Tensor:
    (tensor,) = operands
    return _Differentiable.apply(tensor) if tensor.requires_grad else _taken(tensor)


def _without_autograd(operands: list[Tensor]) -> Tensor:
    return _taken(operands[0])


_COPY = register("snapshot(Tensor[] operands) -> Tensor", _run, _run)
_FORWARD = register(
    "snapshot_forward(Tensor[] operands) -> Tensor", _without_autograd, _without_autograd, _with_autograd
)
