"""The one way into a Triton kernel: on the GPU, or for CPU tensors in the interpreter."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch


class Chip(NamedTuple):
    """What the launch rules need to know of a GPU."""

    capability: int  # 90 for sm_90


HOPPER = Chip(90)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    """The interpreter runs with an H100's tiles, so that tests on a CPU cover those."""
    if device.type != "cuda":
        return HOPPER
    major, minor = torch.cuda.get_device_capability(device)
    return Chip(10 * major + minor)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream. A CUDA `device` must be the current one."""
    if device.type == "cuda":
        kernel.run(*args, grid=grid, warmup=False, **options)
    else:
        from fusepass.kernels.interpreter import interpret

        interpret(kernel, grid, args)
