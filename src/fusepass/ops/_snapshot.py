"""A copy for a backward to read, where the original might change first.

It is an op of its own because inductor drops a `clone`, or repeats it in the backward from the changed original.
"""

from typing import Any

import torch
from torch import Tensor

from fusepass._torch import compiler
from fusepass.ops._library import define_composite, define_op


def _clone(operands: list[Tensor]) -> Tensor:
    return operands[0].clone()


def _compact_copy(operands: list[Tensor]) -> Tensor:
    """Copies each element of memory once, however often a stride of 0 repeats it."""
    distinct = tensor = operands[0]
    for axis, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 0 and tensor.numel():
            distinct = distinct.narrow(axis, 0, 1)
    with compiler.never_recomputed():
        copy = _COPY([distinct])
    return copy if distinct is tensor else copy.expand(tensor.shape)


def _snapshot(operands: list[Tensor]) -> Tensor:
    return _COPY(operands) if torch.is_grad_enabled() and operands[0].requires_grad else _compact_copy(operands)


def snapshot(tensor: Any) -> Any:
    """A copy in the original's memory order, and with its strides of 0. Gradients pass through."""
    return _SNAPSHOT([tensor])


_SNAPSHOT = define_composite("snapshot(Tensor[] operands) -> Tensor", _snapshot)
_COPY = define_op(
    "copy(Tensor[] operands) -> Tensor",
    run=_clone,
    fake=_clone,
    forward=lambda ctx, operands: _compact_copy(operands),
    backward=lambda ctx, dy: [dy],
)
_SNAPSHOT.is_preparation = True  # so sites that copy one tensor share the copy
