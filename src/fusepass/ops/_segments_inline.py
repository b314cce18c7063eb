"""A segments call as plain ops with eager's roundings, which inductor fuses into their neighbours.

It has the arguments of the kernels' op, but no norm, and any bounds tile the rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass.kernels.codec import decode, encode
from fusepass.kernels.segments.spec import ROUNDINGS, Operands, Spec, table_rows
from fusepass.ops._exact import exact
from fusepass.ops._library import define_composite

_DTYPES = {step: dtype for dtype, step in ROUNDINGS.items()}


def call(operands: Operands, spec: Spec, bounds: Sequence[Any]) -> Any:
    return _INLINE(operands.flat(), encode(spec), list(bounds))


def _step(name: str, operands: Sequence[Tensor], steps: str) -> Tensor:
    """One of `exact`'s operations and a string of the spec's steps. A first rounding is a part of the operation."""
    dtype = _DTYPES.get(steps[:1], torch.float32)
    return _after(exact(name, operands, dtype), steps.removeprefix(ROUNDINGS[dtype]))


def _after(value: Tensor, steps: str) -> Tensor:
    """The value after a string of the spec's steps."""
    if steps.startswith("1"):
        return _step("increment", [value], steps[1:])
    return _step("cast", [value], steps) if steps else value


class _Gather:
    """Spreads tables of [B, T, H] over x's rows by an index, and sums a gradient back into them."""

    def __init__(self, operands: Operands, bounds: Sequence[Any] = ()) -> None:
        x, index, self._count = operands.x, operands.index, table_rows(operands)
        if index is None:
            rows = torch.arange(x.shape[-2], device=x.device)
            index = torch.zeros_like(rows)
            for start, row in zip(bounds[::3], bounds[2::3], strict=True) if self._count > 1 else ():
                index = torch.where(rows >= start, row, index)
        self._index = index.long().expand(x.shape[:-1])

    def spread(self, tables: Sequence[Tensor]) -> Tensor:
        result, *others = tables
        for row, vector in enumerate(others, 1):
            result = torch.where(self._chooses(row), vector, result)
        return result[self._indices(result)] if self._is_whole(tables) else result

    def gradients(self, tables: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        table = tables[0]
        if len(tables) > 1:
            return [torch.where(self._chooses(row), gradient, 0).sum_to_size(t.shape) for row, t in enumerate(tables)]
        if self._is_whole(tables):
            zeros = gradient.new_zeros((*table.shape[:-1], gradient.shape[-1]))
            gradient = zeros.index_put(self._indices(table), gradient, accumulate=True)
        return [gradient.sum_to_size(table.shape)]

    def _is_whole(self, tables: Sequence[Tensor]) -> bool:
        """Whether they are one tensor with all the table rows."""
        return len(tables) == 1 and tables[0].shape[-2] == self._count

    def _chooses(self, row: int) -> Tensor:
        return self._index[..., None] == row

    def _indices(self, table: Tensor) -> tuple[Tensor, ...]:
        batch = [torch.arange(table.shape[0], device=table.device)[:, None]] if table.ndim == 3 else []
        return *batch, self._index


class _Slices:
    """Does the same by bounds, in the backward. Its sums are then inductor's own, and no index is saved."""

    def __init__(self, x: Tensor, bounds: Sequence[Any]) -> None:
        self._batch, self._segments = x.shape[:-2], list(zip(bounds[::3], bounds[1::3], bounds[2::3], strict=True))

    def spread(self, tables: Sequence[Tensor]) -> Tensor:
        width = max(table.shape[-1] for table in tables)
        return torch.cat([_row(tables, row).expand(*self._batch, b - a, width) for a, b, row in self._segments], -2)

    def gradients(self, tables: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        results = [gradient.new_zeros(table.shape) for table in tables]
        for start, stop, row in self._segments:
            at, total = row % len(tables), gradient[..., start:stop, :].sum_to_size(_row(tables, row).shape)
            if (count := tables[at].shape[-2]) != 1:  # a write into one row would double inductor's code each time
                total = torch.where(torch.arange(count, device=total.device)[:, None] == row, total, 0)
            results[at] = results[at] + total
        return results


def _row(tables: Sequence[Tensor], row: int) -> Tensor:
    """A view of one table row, as [B, 1, H]."""
    if len(tables) > 1:
        return tables[row]
    return tables[0] if tables[0].shape[-2] == 1 else tables[0].narrow(-2, row, 1)


def _run(tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    spec = decode(Spec, encoded)
    operands = spec.operands(tensors)
    if spec.choice == "index":  # a negative one is to fail as one past the end does
        operands = operands._replace(index=torch.where(operands.index < 0, table_rows(operands), operands.index.long()))
    gather, x = _Gather(operands, bounds), _after(operands.x, spec.x_steps)
    scale = _after(gather.spread(operands.scales).expand_as(x), spec.scale_steps)
    chain = [("mul", [scale], spec.product_steps)]  # each operation, with its other operands and the steps after it
    if spec.addend:
        chain.append(("add", [_after(operands.addend, spec.addend_steps)], spec.sum_steps))
    if spec.shifts:
        shift = _after(gather.spread(operands.shifts).expand_as(x), spec.shift_steps)
        chain.append(("add", [shift], spec.last_steps))
    if spec.fused:
        chain[:2] = [("fma", [scale, *chain[1][1]], chain[1][2])]
    result = x
    for at, (name, others, steps) in enumerate(chain, 1):
        result = _step(name, [result, *others], steps + ROUNDINGS[spec.dtype] * (at == len(chain)))
    # Not from x: inductor merges the sum that made x only into elementwise ops, and otherwise copies for `addmm`.
    return spec.new_rows(result, x.shape[-2], spec.dtype).copy_(result)


def _forward(ctx: Any, tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    """Saves the index, the scale, and x if the scale needs a gradient.

    A gathered scale is saved as eager saves it, which leaves AOTAutograd the choice that it has without fusepass.
    """
    spec = decode(Spec, encoded)
    operands = spec.operands(tensors)
    ctx.shapes = spec.operands([tensor.shape for tensor in tensors])
    x = operands.x if any(spec.operands(ctx.needs).scales) else None
    scales = operands.scales if bounds else [_Gather(operands).spread(operands.scales)]
    ctx.save_for_backward(x, operands.index, *scales)
    return _run(tensors, encoded, bounds)


def _backward(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    spec, bounds = decode(Spec, ctx.settings[0]), ctx.settings[1]
    (x, index, *saved), wide = ctx.saved_tensors, dy.float()
    scales, shifts = ([dy.new_empty(shape) for shape in shapes] for shapes in (ctx.shapes.scales, ctx.shapes.shifts))
    chooser = _Slices(dy, bounds) if bounds else _Gather(Operands(dy, None, scales, shifts, index=index))
    scale = (chooser.spread(saved) if bounds else saved[0]).float()  # unrounded: the forward's would be saved whole
    dx = wide * (scale + spec.scale_steps.count("1") if "1" in spec.scale_steps else scale)
    dscales = [None] * len(scales) if x is None else chooser.gradients(scales, wide * x)
    dshifts = chooser.gradients(shifts, wide) if shifts else []
    return [dx, *[dy] * spec.addend, *dscales, *dshifts, *[None] * (index is not None)]


_INLINE = define_composite(
    "segments_inline(Tensor[] operands, str spec, SymInt[] bounds) -> Tensor", _run, _forward, _backward
)
