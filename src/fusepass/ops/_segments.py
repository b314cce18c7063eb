"""The ops behind the segments pattern and its direct functions. They trust their arguments, but for an index's values.

`segments` serves inference, and `segments_into` writes into its target. Only `segments_forward` pays for autograd's
wrapper. `kernels/segments/spec.py` has the order of the tensors. The bounds are a start, a stop and a table row for
each segment, with starts and stops as in Python's slices.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd
from fusepass.kernels.segments.spec import Form, Operands, table_rows
from fusepass.ops import _segments_bounds as bounded
from fusepass.ops._first_order import anchored, first_order
from fusepass.ops._forms import parsed
from fusepass.ops._library import register, viewed_inputs
from fusepass.ops._snapshot import snapshot


def call(operands: Operands, form: str, bounds: Sequence[Any], *, differentiable: bool) -> Any:
    return (_FORWARD if differentiable else _INFERENCE)(operands.flat(), form, list(bounds))


def call_into(operands: Operands, target: Any, form: str, bounds: Sequence[Any]) -> Any:
    """The operands that the form says are updated must be None: inductor copies a tensor that is read and written."""
    return _INTO(operands.flat(), target, form, list(bounds))


def _check_index(operands: Operands, form: Form) -> None:
    """On a GPU the kernel asserts this."""
    if operands.index is None or not operands.index.is_cpu or not operands.index.numel():
        return
    count = table_rows(operands)
    for index in map(int, operands.index.aminmax()):
        if not (-count if form.choice == "wrapping" else 0) <= index < count:
            raise IndexError(f"index {index} is out of range for a table of {count} rows")


def _run_forward(tensors: list[Tensor], spelling: str, bounds: list[int]) -> Tensor:
    form = parsed(Form, spelling)
    operands = form.operands(tensors)
    _check_index(operands, form)
    return bounded.forward(operands, form, bounds)


def _run_into(tensors: list[Tensor], target: Tensor, spelling: str, bounds: list[int]) -> None:
    """Dynamo does not guard against inputs that share memory, so a graph may meet some that it was not traced with."""
    form = parsed(Form, spelling)
    tensors = [tensor.clone() if autograd.share_storage(target, tensor) else tensor for tensor in tensors]
    for name in form.updated:
        tensors.insert(Operands._fields.index(name), target)
    operands = form.operands(tensors)
    _check_index(operands, form)
    bounded.forward_into(operands, target, form, bounds)
    torch.autograd.graph.increment_version(target)


def _run_backward(
    tensors: list[Tensor], spelling: str, bounds: list[int], dx_dtype: torch.dtype | None, summing: bool, *unread: Any
) -> list[Tensor]:
    form = parsed(Form, spelling)
    return bounded.backward(form.operands(tensors[:-1]), tensors[-1], form, bounds, dx_dtype, summing)


def _fake_forward(tensors: list[Tensor], spelling: str, bounds: list[Any]) -> Tensor:
    x, form = tensors[0], parsed(Form, spelling)
    length = x.shape[-2]
    if form.joined:  # by the model's own slices, so that a symbolic length is the same expression
        slices = zip(bounds[::3], bounds[1::3], strict=True)
        length = sum(torch.ops.aten.slice.Tensor(x, -2, start, stop).shape[-2] for start, stop in slices)
    return bounded.new_rows(x, length, form, form.dtype)


def _fake_backward(
    tensors: list[Tensor], spelling: str, bounds: list[Any], dx_dtype: torch.dtype | None, summing: bool, *unread: Any
) -> list[Tensor]:
    x, form = tensors[0], parsed(Form, spelling)
    results = [bounded.new_rows(x, x.shape[-2], form, dx_dtype)] if dx_dtype else []
    if summing:
        shape = x.shape[0] if x.ndim == 3 else 1, table_rows(form.operands(tensors)) + 1, form.sums, x.shape[-1]
        results.append(x.new_empty(shape, dtype=torch.float32))
    if form.addend and not form.passes_gradient:
        results.append(bounded.new_rows(x, x.shape[-2], form, tensors[-1].dtype))
    return results


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spelling: str, bounds: list[Any], *tensors: Tensor) -> Tensor:
        """The backward reads neither the addend nor the shifts, unless it must repeat overlapping updates."""
        form = parsed(Form, spelling)
        operands, needs = form.operands(tensors), form.operands(ctx.needs_input_grad[2:])
        ctx.settings, ctx.shapes = (spelling, bounds), form.operands([tensor.shape for tensor in tensors])
        ctx.dx_dtype = operands.x.dtype if needs.x else None
        ctx.summing = any((*needs.scales, *needs.shifts, needs.weight, needs.bias))
        reads = form.operands([True] * len(tensors))
        reads = reads._replace(x=ctx.summing or bool(form.norm) or form.joined)
        reads = reads._replace(addend="x" in form.updated and ctx.summing if form.addend else None)
        saved = [tensor if read else None for tensor, read in zip(tensors, reads.flat(), strict=True)]
        if form.overwritten and reads.x:
            copy = snapshot(operands.x)
            saved = [copy if tensor is operands.x else tensor for tensor in saved]
        ctx.save_for_backward(*saved)
        return _INFERENCE(list(tensors), spelling, bounds)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        form, saved = parsed(Form, ctx.settings[0]), ctx.saved_tensors
        tensors = [dy if tensor is None else tensor for tensor in saved]  # it stands in for what is not read
        unread = viewed_inputs([tensor for tensor in saved if tensor is not None])
        results = iter(_BACKWARD([*tensors, dy], *ctx.settings, ctx.dx_dtype, ctx.summing, unread))
        dx = next(results) if ctx.dx_dtype else None
        sums = iter(next(results).unbind(2) if ctx.summing else [None] * form.sums)
        tables = [_for_tables(next(sums), shapes) for shapes in (ctx.shapes.scales, ctx.shapes.shifts) if shapes]
        vectors = [None if total is None else total.sum((0, 1)) for total in sums]
        gradients = [dx, *[next(results, dy)] * form.addend, *functools.reduce(list.__add__, tables), *vectors]
        gradients += [None] * (len(saved) - len(gradients))
        pairs = zip(gradients, ctx.needs_input_grad[2:], strict=True)
        return None, None, *(gradient if needed else None for gradient, needed in pairs)


def _for_tables(sums: Tensor | None, shapes: Sequence[Any]) -> list[Any]:
    """From [B, T + 1, H], whose last row is no table's."""
    if sums is None:
        return [None] * len(shapes)
    rows = [sums[:, :-1]] if len(shapes) == 1 else [sums[:, at : at + 1] for at in range(len(shapes))]
    return [part.sum_to_size(shape) for part, shape in zip(rows, shapes, strict=True)]


def _with_autograd(tensors: list[Tensor], spelling: str, bounds: list[Any]) -> Tensor:
    return anchored(_Differentiable.apply(spelling, bounds, *tensors), tensors)


_ARGUMENTS = "Tensor[] operands, str form, SymInt[] bounds"
_INFERENCE = register(f"segments({_ARGUMENTS}) -> Tensor", _run_forward, _fake_forward)
_FORWARD = register(f"segments_forward({_ARGUMENTS}) -> Tensor", _run_forward, _fake_forward, _with_autograd)
_INTO = register(
    "segments_into(Tensor[] operands, Tensor(a!) target, str form, SymInt[] bounds) -> ()",
    _run_into,
    lambda *arguments: None,
)
_BACKWARD = register(
    f"segments_backward({_ARGUMENTS}, ScalarType? dx_dtype, bool summing, Tensor[] unread) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
