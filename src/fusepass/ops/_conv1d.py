"""The ops behind `fusepass.ops.conv1d` and the conv1d pattern. `kernels/conv1d/spec.py` has the tensors' order."""

from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, symbolic
from fusepass._torch.strides import dense_strides
from fusepass.kernels.codec import decode, encode
from fusepass.kernels.conv1d.spec import Spec
from fusepass.ops._library import define_op, viewed_inputs


def call(operands: list[Any], spec: Spec, left: Any, outputs: Any, gap: Any = 0) -> Any:
    """The convolution's first `outputs` steps, after `left` steps of padding. A negative `left` skips steps of x."""
    return _CONV1D(operands, encode(spec), left, outputs, gap)


def call_into(operands: list[Any], out: Any, spec: Spec, left: Any) -> Any:
    return _INTO(operands, out, encode(spec), left)


def _run(operands: list[Tensor], encoded: str, left: int, outputs: int, gap: int) -> Tensor:
    from fusepass.kernels.conv1d.forward import forward

    return forward(operands, decode(Spec, encoded), left, outputs, gap)


def _fake(operands: list[Tensor], encoded: str, left: int, outputs: int, gap: int) -> Tensor:
    spec = decode(Spec, encoded)
    shape, strides = spec.result(operands[0].shape[0], operands[1].shape[0], outputs, gap)
    return operands[0].new_empty_strided(shape, strides, dtype=spec.dtype)


def _run_into(operands: list[Tensor], out: Tensor, encoded: str, left: int) -> None:
    """Writes into `out`. Dynamo does not guard against inputs that share its memory, so those are copied first."""
    from fusepass.kernels.conv1d.forward import forward_into

    if any(autograd.share_storage(out, operand) for operand in operands):
        operands = [operand.clone() for operand in operands]
    forward_into([*operands, out], decode(Spec, encoded), left)
    torch.autograd.graph.increment_version(out)


def _run_backward(
    operands: list[Tensor], encoded: str, left: int, order: list[int], parameters: bool, unread: Any
) -> list[Tensor]:
    """x's gradient if it has a memory `order`, and then those of the `parameters`. The last operand is dy."""
    from fusepass.kernels.conv1d.backward import backward

    return backward(operands, decode(Spec, encoded), left, tuple(order), parameters)


def _fake_backward(
    operands: list[Tensor], encoded: str, left: int, order: list[int], parameters: bool, unread: Any
) -> list[Tensor]:
    x = operands[0]
    gradients = [x.new_empty_strided(x.shape, dense_strides(x.shape, order))] if order else []
    return gradients + [tensor.new_empty(tensor.shape) for tensor in operands[1:-1] if parameters]


def _forward(ctx: Any, operands: list[Tensor], encoded: str, *numbers: Any) -> Tensor:
    """Saves the operands. The backward reads the bias only for SiLU."""
    reads_bias = len(operands) < 3 or decode(Spec, encoded).silu
    ctx.unread_bias = None if reads_bias else operands[2].dtype
    ctx.save_for_backward(*(operands if reads_bias else operands[:2]))
    return _CONV1D(operands, encoded, *numbers)


def _backward(ctx: Any, dy: Tensor) -> list[Tensor | None]:
    tensors, (for_x, *for_others) = list(ctx.saved_tensors), ctx.needs
    if ctx.unread_bias:  # the op takes its gradient's shape and dtype from it
        tensors.append(tensors[1].new_empty(tensors[1].shape[:1], dtype=ctx.unread_bias))
    strides, parameters = [symbolic.hint(stride) for stride in tensors[0].stride()], any(for_others)
    order = sorted(range(3), key=strides.__getitem__, reverse=True) if for_x else []
    gradients = _BACKWARD([*tensors, dy], *ctx.settings[:2], order, parameters, viewed_inputs(tensors))
    return [*[None] * (not for_x), *gradients, *[None] * len(for_others) * (not parameters)]


_CONV1D = define_op(
    "conv1d(Tensor[] operands, str spec, SymInt left, SymInt outputs, SymInt gap) -> Tensor",
    *(_run, _fake, _forward, _backward),
    takes_padding=True,
)
_INTO = define_op(
    "conv1d_into(Tensor[] operands, Tensor(a!) out, str spec, SymInt left) -> ()", _run_into, lambda *arguments: None
)
_BACKWARD = define_op(
    "conv1d_backward(Tensor[] operands, str spec, SymInt left, int[] order, bool parameters, Tensor[] unread)"
    " -> Tensor[]",
    *(_run_backward, _fake_backward),
    takes_padding=True,
)
