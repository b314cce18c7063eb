"""The current GPU, its stream, its allocator and a check of layouts, as inductor's own code gets them.

On a host-bound step (ESMFold's block, Llama, T5), `torch.cuda`'s functions for the first two would add 4 to 7%, and a
check of layouts in Python 2 to 3%. `torch.empty_strided` would add 6% to a small site's step.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch


def current_gpu() -> int:
    """`torch.cuda.current_device()`, for callers that already hold a CUDA tensor."""
    return torch._C._cuda_getDevice()


def stream_getter(device: torch.device) -> Callable[[], int]:
    """A function that gives the address of the device's current stream, or 0 for a CPU."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else int


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on the CPU or the current GPU, as a function of shape, strides and dtype."""
    guards: Any = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu


def layout_check(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """A function that tells whether its arguments have the shapes, strides, dtypes and devices of these tensors.

    It keeps none of them alive, and says no whenever one object is given twice.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
