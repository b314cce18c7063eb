"""A segments call as plain ops with eager's roundings, which inductor fuses into their neighbours.

It has the arguments of the kernels' op, but no norm, and any bounds tile the rows. Inductor computes in fp32 across
casts, and Triton makes one fma of a product and a sum. So a value passes through an integer wherever it is rounded or
added.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import compiler
from fusepass.kernels.codec import decode, encode
from fusepass.kernels.segments.spec import ROUNDINGS, Operands, Spec, table_rows
from fusepass.ops._library import define_composite

_DTYPES = {step: dtype for dtype, step in ROUNDINGS.items()}


def call(operands: Operands, spec: Spec, bounds: Sequence[Any]) -> Any:
    return _INLINE(operands.flat(), encode(spec), list(bounds))


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The value at this precision, in fp32. Inductor would drop two views in a row, and LLVM drops the inversions."""
    if dtype == torch.float32:
        return value
    return value.to(dtype).view(torch.int16).bitwise_not().bitwise_not().view(dtype).float()


def _apart(value: Tensor) -> Tensor:
    """The same value, which no compiler takes for a product: a NaN gets one more bit. LLVM sees through a select."""
    return (value.view(torch.int32) | (value != value)).view(torch.float32)


def _after(value: Tensor, steps: str) -> Tensor:
    """The value after a string of the spec's steps. It is first rounded to its dtype, which its producer may not do."""
    value = _rounded(value, value.dtype)
    for step in steps:
        value = _apart(value) + 1 if step == "1" else _rounded(value, _DTYPES[step])
    return value


class _Chooser:
    """Spreads tables of [B, T, H] over x's rows, and sums a gradient back into them."""

    def __init__(self, operands: Operands, bounds: Sequence[Any]) -> None:
        x, index, self._count = operands.x, operands.index, table_rows(operands)
        rows_used = [row if self._count > 1 else 0 for row in bounds[2::3]]
        self._used = sorted(set(rows_used))  # if bounds choose
        if index is None:
            rows = torch.arange(x.shape[-2], device=x.device)
            index = torch.zeros_like(rows)
            for start, row in zip(bounds[::3], rows_used, strict=True):
                index = torch.where(rows >= start, row, index)
        self._index = index.long().expand(x.shape[:-1])

    def spread(self, tables: Sequence[Tensor]) -> Tensor:
        result, *others = tables
        for row, vector in enumerate(others, 1):
            result = torch.where(self._chooses(row), vector, result)
        return result[self._indices(result)] if self._is_whole(tables) else result

    def gradients(self, tables: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """A gather's is added atomically. Slices are summed, all in one pass."""

        def total(row: int, shape: Sequence[Any]) -> Tensor:
            return torch.where(self._chooses(row), gradient, 0).sum_to_size(shape)

        table = tables[0]
        if len(tables) > 1:
            return [total(row, vector.shape) for row, vector in enumerate(tables)]
        if not self._is_whole(tables):
            return [gradient.sum_to_size(table.shape)]
        result = gradient.new_zeros((*table.shape[:-1], gradient.shape[-1]))
        if not self._used:
            result = result.index_put(self._indices(table), gradient, accumulate=True)
        for row in self._used:
            is_row = torch.arange(self._count, device=table.device)[:, None] == row
            result = torch.where(is_row, total(row, (*table.shape[:-2], 1, gradient.shape[-1])), result)
        return [result.sum_to_size(table.shape)]

    def _is_whole(self, tables: Sequence[Tensor]) -> bool:
        """Whether they are one tensor with all the table rows."""
        return len(tables) == 1 and tables[0].shape[-2] == self._count

    def _chooses(self, row: int) -> Tensor:
        return self._index[..., None] == row

    def _indices(self, table: Tensor) -> tuple[Tensor, ...]:
        batch = [torch.arange(table.shape[0], device=table.device)[:, None]] if table.ndim == 3 else []
        return *batch, self._index


def _run(tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    spec = decode(Spec, encoded)
    operands = spec.operands(tensors)
    if spec.choice == "index":  # a negative one is to fail as one past the end does
        operands = operands._replace(index=torch.where(operands.index < 0, table_rows(operands), operands.index.long()))
    chooser = _Chooser(operands, bounds)
    x, scale = _after(operands.x, spec.x_steps), _after(chooser.spread(operands.scales), spec.scale_steps)
    sums = [(_after(operands.addend, spec.addend_steps), spec.sum_steps)] if spec.addend else []
    sums += [(_after(chooser.spread(operands.shifts), spec.shift_steps), spec.last_steps)] if spec.shifts else []
    if spec.fused:
        (other, steps), *sums = sums
        result = _after(compiler.fma(x, scale, other), steps)
    else:
        result = _after(x * scale, spec.product_steps)
    for other, steps in sums:
        result = _after(_apart(result) + _apart(other), steps)
    return spec.new_rows(x, x.shape[-2], spec.dtype).copy_(_apart(_rounded(result, spec.dtype)))


def _forward(ctx: Any, tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    """Saves the index, the scale, and x if the scale needs a gradient.

    A gathered scale is saved as eager saves it, which leaves AOTAutograd the choice that it has without fusepass.
    """
    spec = decode(Spec, encoded)
    operands = spec.operands(tensors)
    ctx.shapes = spec.operands([tensor.shape for tensor in tensors])
    x = operands.x if any(spec.operands(ctx.needs).scales) else None
    scales = operands.scales if bounds else [_Chooser(operands, bounds).spread(operands.scales)]
    ctx.save_for_backward(x, operands.index, *scales)
    return _run(tensors, encoded, bounds)


def _backward(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    spec, bounds = decode(Spec, ctx.settings[0]), ctx.settings[1]
    (x, index, *saved), wide = ctx.saved_tensors, dy.float()
    scales, shifts = ([dy.new_empty(shape) for shape in shapes] for shapes in (ctx.shapes.scales, ctx.shapes.shifts))
    chooser = _Chooser(Operands(dy, None, scales, shifts, index=index), bounds)
    scale = (chooser.spread(saved) if bounds else saved[0]).float()  # unrounded: the forward's would be saved whole
    dx = wide * (scale + spec.scale_steps.count("1") if "1" in spec.scale_steps else scale)
    dscales = [None] * len(scales) if x is None else chooser.gradients(scales, wide * x)
    dshifts = chooser.gradients(shifts, wide) if shifts else []
    return [dx, *[dy] * spec.addend, *dscales, *dshifts, *[None] * (index is not None)]


_INLINE = define_composite(
    "segments_inline(Tensor[] operands, str spec, SymInt[] bounds) -> Tensor", _run, _forward, _backward
)
