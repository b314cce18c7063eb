"""The same numbers, placed awkwardly in memory. What lies around and between them is NaN, where the dtype has one."""

import math

import torch

LAYOUTS = ("plain", "shifted", "transposed", "spaced", "repeated")


def _filler(values, *shape):
    return values.new_full(shape, math.nan if values.is_floating_point() else 1)


def laid_out(values, *words):
    """A copy in the layout that `words` name. Only a repeated one, whose stride is 0, changes the numbers."""
    if not values.ndim:
        return values.clone()
    if "shifted" in words:  # contiguous, but not aligned
        return _filler(values, values.numel() + 2)[1:-1].view(values.shape).copy_(values)
    if "transposed" in words:
        backwards = list(reversed(range(values.ndim)))
        return _filler(values, *reversed(values.shape)).permute(backwards).copy_(values)
    if "spaced" in words:
        return _filler(values, *values.shape[:-1], 2 * values.shape[-1] + 1)[..., 1::2].copy_(values)
    if "repeated" in words:
        return values[:1].clone().expand(values.shape)
    return values.clone(memory_format=torch.contiguous_format)
