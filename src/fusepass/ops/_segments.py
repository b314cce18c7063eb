"""The ops behind the segments pattern and its direct functions. `kernels/segments/spec.py` has the tensors' order.

The bounds are a start, a stop and a table row for each segment, with starts and stops as in Python's slices.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass.kernels.codec import decode, encode
from fusepass.kernels.segments.spec import Operands, Spec, table_rows
from fusepass.ops._library import define_op, viewed_inputs
from fusepass.ops._snapshot import snapshot


def call(operands: Operands, spec: Spec, bounds: Sequence[Any]) -> Any:
    return _SEGMENTS(operands.flat(), encode(spec), list(bounds))


def call_into(operands: Operands, target: Any, spec: Spec, bounds: Sequence[Any]) -> Any:
    """Writes into `target`. The updated operands must be None: inductor copies a tensor that is read and written."""
    return _INTO(operands.flat(), target, encode(spec), list(bounds))


def _check_index(operands: Operands, spec: Spec) -> None:
    """Raises for an index on the CPU that is outside the table. On a GPU the kernel asserts this."""
    if operands.index is None or not operands.index.is_cpu or not operands.index.numel():
        return
    count = table_rows(operands)
    for index in map(int, operands.index.aminmax()):
        if not (-count if spec.choice == "wrapping" else 0) <= index < count:
            raise IndexError(f"index {index} is out of range for a table of {count} rows")


def _run(tensors: list[Tensor], encoded: str, bounds: list[int]) -> Tensor:
    from fusepass.kernels.segments.bounds import run_forward

    spec = decode(Spec, encoded)
    operands = spec.operands(tensors)
    _check_index(operands, spec)
    return run_forward(operands, spec, bounds)


def _run_into(tensors: list[Tensor], target: Tensor, encoded: str, bounds: list[int]) -> None:
    """Writes into `target`. Dynamo does not guard against inputs that share its memory, so those are copied first."""
    from fusepass.kernels.segments.bounds import run_forward_into

    spec = decode(Spec, encoded)
    tensors = [tensor.clone() if autograd.share_storage(target, tensor) else tensor for tensor in tensors]
    for name in spec.updated:
        tensors.insert(Operands._fields.index(name), target)
    operands = spec.operands(tensors)
    _check_index(operands, spec)
    run_forward_into(operands, target, spec, bounds)
    torch.autograd.graph.increment_version(target)


def _run_backward(
    tensors: list[Tensor], encoded: str, bounds: list[int], dx_dtype: torch.dtype | None, summing: bool, unread: Any
) -> list[Tensor]:
    from fusepass.kernels.segments.bounds import run_backward

    spec = decode(Spec, encoded)
    return run_backward(spec.operands(tensors[:-1]), tensors[-1], spec, bounds, dx_dtype, summing)


def _fake(tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    x, spec = tensors[0], decode(Spec, encoded)
    length = x.shape[-2]
    if spec.joined:  # by the model's own slices, so that a symbolic length is the same expression
        slices = zip(bounds[::3], bounds[1::3], strict=True)
        length = sum(torch.ops.aten.slice.Tensor(x, -2, start, stop).shape[-2] for start, stop in slices)
    return spec.new_rows(x, length, spec.dtype)


def _fake_backward(
    tensors: list[Tensor], encoded: str, bounds: list[Any], dx_dtype: torch.dtype | None, summing: bool, unread: Any
) -> list[Tensor]:
    x, spec = tensors[0], decode(Spec, encoded)
    results = [spec.new_rows(x, x.shape[-2], dx_dtype)] if dx_dtype else []
    if summing:
        shape = x.shape[0] if x.ndim == 3 else 1, table_rows(spec.operands(tensors)) + 1, spec.sums, x.shape[-1]
        results.append(x.new_empty(shape, dtype=torch.float32))
    if spec.addend and not spec.passes_gradient:
        results.append(spec.new_rows(x, x.shape[-2], tensors[-1].dtype))
    return results


def _forward(ctx: Any, tensors: list[Tensor], encoded: str, bounds: list[Any]) -> Tensor:
    """Saves what the backward reads: not the addend, unless it must repeat overlapping updates."""
    spec = decode(Spec, encoded)
    operands, needs = spec.operands(tensors), spec.operands(ctx.needs)
    ctx.shapes = spec.operands([tensor.shape for tensor in tensors])
    ctx.dx_dtype = operands.x.dtype if needs.x else None
    ctx.summing = any((*needs.scales, *needs.shifts, needs.weight, needs.bias))
    reads = spec.operands([True] * len(tensors))
    reads = reads._replace(x=ctx.summing or bool(spec.norm) or spec.joined)
    reads = reads._replace(addend="x" in spec.updated and ctx.summing if spec.addend else None)
    saved = [tensor if read else None for tensor, read in zip(tensors, reads.flat(), strict=True)]
    if spec.overwritten and reads.x:
        copy = snapshot(operands.x)
        saved = [copy if tensor is operands.x else tensor for tensor in saved]
    ctx.save_for_backward(*saved)
    return _SEGMENTS(tensors, encoded, bounds)


def _backward(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    spec, saved = decode(Spec, ctx.settings[0]), ctx.saved_tensors
    tensors = [dy if tensor is None else tensor for tensor in saved]  # it stands in for what is not read
    unread = viewed_inputs([tensor for tensor in saved if tensor is not None])
    results = iter(_BACKWARD([*tensors, dy], *ctx.settings, ctx.dx_dtype, ctx.summing, unread))
    dx = next(results) if ctx.dx_dtype else None
    sums = iter(next(results).unbind(2) if ctx.summing else [None] * spec.sums)
    tables = [_for_tables(next(sums), shapes) for shapes in (ctx.shapes.scales, ctx.shapes.shifts) if shapes]
    vectors = [None if total is None else total.sum((0, 1)) for total in sums]
    gradients = [dx, *[next(results, dy)] * spec.addend, *itertools.chain(*tables), *vectors]
    return gradients + [None] * (len(saved) - len(gradients))


def _for_tables(sums: Tensor | None, shapes: Sequence[Any]) -> list[Any]:
    """The tables' gradients, from sums of [B, T + 1, H] whose last row is no table's."""
    if sums is None:
        return [None] * len(shapes)
    rows = [sums[:, :-1]] if len(shapes) == 1 else [sums[:, at : at + 1] for at in range(len(shapes))]
    return [part.sum_to_size(shape) for part, shape in zip(rows, shapes, strict=True)]


_ARGUMENTS = "Tensor[] operands, str spec, SymInt[] bounds"
_SEGMENTS = define_op(f"segments({_ARGUMENTS}) -> Tensor", _run, _fake, _forward, _backward)
_INTO = define_op(
    "segments_into(Tensor[] operands, Tensor(a!) target, str spec, SymInt[] bounds) -> ()", _run_into, lambda *_: None
)
_BACKWARD = define_op(
    f"segments_backward({_ARGUMENTS}, ScalarType? dx_dtype, bool summing, Tensor[] unread) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
