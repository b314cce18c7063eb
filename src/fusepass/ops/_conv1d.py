"""The ops behind `fusepass.ops.conv1d` and the conv1d pattern. They trust their arguments.

`conv1d` serves inference, and `conv1d_into` writes into its last tensor. Only `conv1d_forward` pays for autograd's
wrapper. `kernels/conv1d/spec.py` has the order of the tensors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, symbolic
from fusepass._torch.strides import dense_strides
from fusepass.kernels.conv1d.spec import Form
from fusepass.ops._first_order import first_order
from fusepass.ops._library import Programs, applied, needs_no_dispatch, register, viewed_inputs

MOST_DILATION = 2**24  # a lane reaches under 128 dilations from its start, and counts that in 32 bits


def form(
    *,
    dilation: int,
    flipped: bool,
    silu: bool,
    dtype: torch.dtype,
    order: Sequence[int],
    skips_padding: bool,
    transposed: bool = False,
    gates: Iterable[str] = (),
) -> str:
    """A `Form`, as the ops take it."""
    flags = int(flipped), int(silu), int(skips_padding)
    words = dilation, *flags, str(dtype)[6:], "".join(map(str, order)), int(transposed), *gates
    return " ".join(map(str, words))


def call(operands: list[Any], form: str, left: Any, outputs: Any, gap: Any = 0, *, differentiable: bool) -> Any:
    """`left` may be negative, which skips steps of x."""
    return (_FORWARD if differentiable else _INFERENCE)(operands, form, left, outputs, gap)


def call_into(operands: list[Any], out: Any, form: str, left: Any) -> Any:
    return _INTO(operands, out, form, left)


@functools.cache
def _parse(form: str) -> Form:
    dilation, flipped, silu, skips, dtype, order, transposed, *gates = form.split()
    layout = tuple(map(int, order)), transposed == "1"
    return Form(int(dilation), flipped == "1", silu == "1", skips == "1", getattr(torch, dtype), *layout, tuple(gates))


@functools.cache
def _programs() -> Programs:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.conv1d.backward import backward
    from fusepass.kernels.conv1d.forward import forward, forward_into

    return Programs(forward, forward_into, backward)


def _run_forward(operands: list[Tensor], form: str, left: int, outputs: int, gap: int) -> Tensor:
    return _programs().forward(operands, _parse(form), left, outputs, gap)


def _run_into(operands: list[Tensor], out: Tensor, form: str, left: int) -> None:
    """Dynamo does not guard against inputs that share memory, so a graph may meet some that it was not traced with."""
    if any(autograd.share_storage(out, operand) for operand in operands):
        operands = [operand.clone() for operand in operands]
    _programs().forward_into([*operands, out], _parse(form), left)
    torch.autograd.graph.increment_version(out)


def _run_backward(
    operands: list[Tensor], form: str, left: int, order: list[int], parameters: bool, *unread: Any
) -> list[Tensor]:
    return _programs().backward(operands, _parse(form), left, tuple(order), parameters)


def _fake_forward(operands: list[Tensor], form: str, left: int, outputs: int, gap: int) -> Tensor:
    shape, strides = _parse(form).result(operands[0].shape[0], operands[1].shape[0], outputs, gap)
    return operands[0].new_empty_strided(shape, strides, dtype=_parse(form).dtype)


def _fake_backward(
    operands: list[Tensor], form: str, left: int, order: list[int], parameters: bool, *unread: Any
) -> list[Tensor]:
    x = operands[0]
    gradients = [x.new_empty_strided(x.shape, dense_strides(x.shape, order))] if order else []
    return gradients + [tensor.new_empty(tensor.shape) for tensor in operands[1:-1] if parameters]


class _Differentiable(torch.autograd.Function):
    """A short training step waits for the host, so plain tensors take every short cut here."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], settings: tuple[Any, ...], *operands: Tensor) -> Tensor:
        ctx.settings = settings
        reads_bias = len(operands) < 3 or _parse(settings[0]).silu
        ctx.unread_bias = None if reads_bias else operands[2].dtype
        ctx.save_for_backward(*(operands if reads_bias else operands[:2]))
        return run(list(operands), *settings)

    @staticmethod
    @first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        tensors, (for_x, *for_others) = [*ctx.saved_tensors, dy], ctx.needs_input_grad[2:]
        if ctx.unread_bias:  # the op takes its gradient's shape and dtype from it
            tensors.insert(2, tensors[1].new_empty(tensors[1].shape[:1], dtype=ctx.unread_bias))
        is_plain, parameters = needs_no_dispatch(tensors), any(for_others)
        strides = tensors[0].stride() if is_plain else [symbolic.hint(stride) for stride in tensors[0].stride()]
        order = sorted(range(3), key=strides.__getitem__, reverse=True) if for_x else []
        args = tensors, ctx.settings[0], ctx.settings[1], order, parameters
        gradients = _run_backward(*args) if is_plain else _BACKWARD(*args, viewed_inputs(tensors[:-1]))
        return None, None, *[None] * (not for_x), *gradients, *[None] * len(for_others) * (not parameters)


def _with_autograd(operands: list[Tensor], *settings: Any) -> Tensor:
    return applied(_Differentiable, _run_forward, _INFERENCE, settings, operands)


_ARGUMENTS = "Tensor[] operands, str form, SymInt left, SymInt outputs, SymInt gap"
_INFERENCE = register(f"conv1d({_ARGUMENTS}) -> Tensor", _run_forward, _fake_forward, takes_padding=True)
_FORWARD = register(
    f"conv1d_forward({_ARGUMENTS}) -> Tensor", _run_forward, _fake_forward, _with_autograd, takes_padding=True
)
_INTO = register(
    "conv1d_into(Tensor[] operands, Tensor(a!) out, str form, SymInt left) -> ()", _run_into, lambda *arguments: None
)
_BACKWARD = register(
    "conv1d_backward(Tensor[] operands, str form, SymInt left, int[] order, bool parameters, Tensor[] unread)"
    " -> Tensor[]",
    _run_backward,
    _fake_backward,
    takes_padding=True,
)
