"""Strides and memory orders. An order lists a tensor's axes from the slowest in memory to the fastest."""

from collections.abc import Sequence
from typing import Any

import torch


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The strides of a tensor without gaps that has this shape and memory order."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return strides


def order_of(strides: Sequence[int]) -> list[int]:
    """The memory order of these strides. A broadcast axis counts as the slowest."""
    return sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -strides[axis]))


def reach(tensor: torch.Tensor) -> int:
    """How many elements of memory lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def relocated(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A copy with the same strides, also where they repeat elements or leave gaps."""
    memory = tensor.as_strided((reach(tensor),), (1,))
    return memory.to(dtype or tensor.dtype, copy=True).as_strided(tensor.shape, tensor.stride())


def same_bytes(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors hold the same bits, in any memory order. So NaNs are equal, and 0 and -0 differ."""
    dense = (x.resolve_conj().resolve_neg().unsqueeze(-1).clone(memory_format=torch.contiguous_format) for x in (a, b))
    return torch.equal(*(x.view(torch.uint8) for x in dense))
