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


def far_apart(tensors, axis):
    """Copies in which this axis spans over 2³¹ elements. They share one allocation, of which little is touched."""
    page, used, views = 1 << 20, 0, []
    for x in tensors:
        at = min(axis, x.ndim - 1) if axis >= 0 else max(x.ndim + axis, 0)
        strides = list(x.select(at, 0).clone(memory_format=torch.contiguous_format).stride())
        strides.insert(at, (2**31 // max(x.shape[at] - 1, 1) // page + 1) * page)
        views.append((strides, used // x.element_size(), (x.shape[at] - 1) * strides[at] * x.element_size()))
        used += -(-x.numel() // x.shape[at] * x.element_size() // 16) * 16
    assert used <= page, "they would overlap"
    memory = tensors[0].new_empty(max(reach for *_, reach in views) + page, dtype=torch.uint8)
    pairs = zip(tensors, views, strict=True)
    return [memory.view(x.dtype).as_strided(x.shape, strides, start).copy_(x) for x, (strides, start, _) in pairs]
