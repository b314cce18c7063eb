"""Errors and times, as `verify`, the demo and the benchmarks take them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Sets torch's precision of fp32 products inside the block."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def relative_error(result: Tensor, expected: Tensor) -> float:
    """‖result − expected‖ / ‖expected‖."""
    result, expected = result.detach(), expected.detach()
    dtype = torch.promote_types(expected.dtype, torch.float32)
    return float((result.to(dtype) - expected.to(dtype)).norm() / expected.to(dtype).norm())


def allowed_error(dtype: torch.dtype, precision: str) -> float:
    """A coarse bound on the distance from eager, for sizes at which float64 would be slow."""
    return 3e-2 if dtype != torch.float32 else 2e-3 if precision == "high" else 2e-5


def median_ms(call: Callable[[], object]) -> float:
    """The median time of a call on the GPU, with L2 flushed before each."""
    from triton.testing import do_bench

    return do_bench(call, warmup=20, rep=120, return_mode="median")
