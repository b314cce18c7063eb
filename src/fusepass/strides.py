"""Memory orders. One lists a tensor's axes from the slowest in memory to the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return strides


def order_of(strides: Sequence[int]) -> list[int]:
    """A broadcast axis counts as the slowest."""
    return sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -strides[axis]))
