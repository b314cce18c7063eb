"""The ops behind `fusepass.ops.attention` and the attention pattern. They trust their arguments.

`attention` serves inference. `attention_forward` also gives what `attention_backward` needs, and only it pays for
autograd's wrapper. `kernels/attention/spec.py` has the order of the tensors, numbers and limits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass._torch import dispatcher, symbolic
from fusepass._torch.precision import torch_precision
from fusepass._torch.strides import dense_strides, order_of
from fusepass.hardware import obstacle
from fusepass.kernels.attention.spec import Form, Step
from fusepass.ops._first_order import first_order
from fusepass.ops._library import allow_direct_calls, applied, needs_no_dispatch, register, viewed_inputs
from fusepass.ops._snapshot import snapshot

__all__ = ["LONGEST", "UNLIMITED", "WIDEST", "Change", "beats_cudnn", "call"]

WIDEST = 256  # channels in a head
UNLIMITED = 2**30  # as a limit of a band
LONGEST = UNLIMITED - 1  # queries or keys: a position plus a band's limit is a 32-bit number


class Change(NamedTuple):
    """A step with its tensor and numbers. `Step` has the kinds."""

    kind: str
    number: Any = 1.0
    tensor: Any = None
    inverted: bool = False
    band: Any = None  # (lower, upper)


def call(
    q: Any,
    k: Any,
    v: Any,
    changes: Sequence[Change],
    *,
    scale: float,
    sinks: Any = None,
    dropout: float = 0.0,
    rounds: bool,
    precision: str | None,
    order: Sequence[int],
    differentiable: bool,
) -> Any:
    """All tensors have one rank. q has every outer axis whole, and k and v have the same outer shape."""
    operands, numbers, steps = [q, k, v], [scale, dropout], []
    limits: list[Any] = []
    for kind, number, tensor, inverted, band in changes:
        steps.append(f"{kind}:{int(tensor is not None)}{int(inverted)}{int(band is not None)}")
        operands += [] if tensor is None else [tensor]
        numbers.append(number)
        limits += (0, 0) if band is None else band
    if sinks is not None:
        operands.append(sinks)
    if dropout:  # torch's own generator makes them, so seeds, checkpointing and CUDA graphs work as for any dropout
        shape = [q.size(axis) for axis in range(len(order) - 2)] + [1, k.size(-2) + q.size(-2)]
        drawn = torch.randint_like(q.new_empty(shape, dtype=torch.int32), -(2**31), 2**31 - 1)
        drawn = snapshot(drawn) if differentiable else drawn  # to save memory, inductor might draw them again
        operands += drawn.narrow(-1, k.size(-2), q.size(-2)).transpose(-1, -2), drawn.narrow(-1, 0, k.size(-2))
    axes = ",".join([str(axis) for axis in order])
    form = f"{int(sinks is not None)} {int(bool(dropout))} {int(rounds)} {precision} {axes} {' '.join(steps)}"
    arguments = operands, form, numbers, limits or [0]
    return _FORWARD(*arguments)[0] if differentiable else _INFERENCE(*arguments)


@functools.cache
def _parse(form: str, default_precision: str = "highest") -> Form:
    sinks, dropout, rounds, precision, order, *words = form.split()
    steps = tuple(Step(kind, *(flag == "1" for flag in flags)) for kind, flags in (w.split(":") for w in words))
    precision = default_precision if precision == "None" else precision
    return Form(steps, sinks == "1", dropout == "1", rounds == "1", precision, tuple(map(int, order.split(","))))


@functools.cache
def _programs() -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Imported on first use, so that fusepass loads, and declines, without Triton."""
    from fusepass.kernels.attention.backward import backward
    from fusepass.kernels.attention.forward import forward

    return forward, backward


def beats_cudnn(
    device: torch.device, dtype: torch.dtype, sizes: tuple[int, int, int], dim: int, causal: bool, trains: bool
) -> bool:
    """Whether the Gluon kernels run, and are ahead, at so many matrices, queries and keys in half precision."""
    if obstacle(device, interpret=False):
        return False
    from fusepass.kernels.attention.hopper import tuning
    from fusepass.kernels.runtime import hopper, program

    if not hopper.runs_on(device.type, program.capability(device)):
        return False
    work = tuning.Work(*sizes, program.processors(device))
    return tuning.beats_cudnn(tuning.kind_of(dtype, trains), dim, causal, work)


def _settings(form: str, numbers: list[float], limits: list[int]) -> tuple[Any, ...]:
    return _parse(form, torch_precision()) if "None" in form else _parse(form), tuple(numbers), tuple(limits)


def _check_lengths(operands: list[Tensor]) -> None:
    """A graph has no guard for this if they have a declared range."""
    if operands[0].size(-2) > LONGEST or operands[1].size(-2) > LONGEST:
        raise ValueError(f"attention takes up to {LONGEST} queries and keys")


def _run_inference(operands: list[Tensor], form: str, numbers: list[float], limits: list[int]) -> Tensor:
    _check_lengths(operands)
    return _programs()[0](operands, *_settings(form, numbers, limits), False)[0]


def _run_forward(operands: list[Tensor], form: str, numbers: list[float], limits: list[int]) -> tuple[Tensor, ...]:
    _check_lengths(operands)
    return tuple(_programs()[0](operands, *_settings(form, numbers, limits), True))


def _run_backward(
    operands: list[Tensor],
    form: str,
    numbers: list[float],
    limits: list[int],
    wanted: list[int],
    orders: list[int],
    *unread: Any,
) -> list[Tensor]:
    return _programs()[1](operands, *_settings(form, numbers, limits), tuple(wanted), tuple(orders))


def _gradient_orders(inputs: Sequence[Tensor]) -> list[int]:
    """Each input's own, one after another, so that the views behind it need no copy. Channels come last."""
    return [axis for x in inputs for axis in _with_channels_last(tuple(map(symbolic.hint, x.stride())))]


@functools.lru_cache(maxsize=1024)
def _with_channels_last(strides: tuple[int, ...]) -> tuple[int, ...]:
    return *order_of(strides[:-1]), len(strides) - 1


def _in_order(like: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    return like.new_empty_strided(shape, dense_strides(shape, order))


def _fake_inference(operands: list[Tensor], form: str, numbers: list[float], limits: list[int]) -> Tensor:
    return _in_order(operands[0], (*operands[0].shape[:-1], operands[2].shape[-1]), _parse(form).order)


def _fake_forward(operands: list[Tensor], form: str, numbers: list[float], limits: list[int]) -> tuple[Tensor, ...]:
    out = _fake_inference(operands, form, numbers, limits)
    shapes = out.shape, (*out.shape[:-2], 2, out.shape[-2])
    return out, *(out.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _fake_backward(
    operands: list[Tensor],
    form: str,
    numbers: list[float],
    limits: list[int],
    wanted: list[int],
    orders: list[int],
    unread: Any,
) -> list[Tensor]:
    q, sides = operands[0], [operands[3 + side] for side in wanted]
    deltas = q.new_empty((*q.shape[:-2], 1, q.shape[-2]), dtype=torch.float32)
    gradients = (_in_order(x, x.shape, orders[n * x.ndim : (n + 1) * x.ndim]) for n, x in enumerate(operands[:3]))
    return [deltas, *gradients, *(x.new_empty(x.shape) for x in sides)]


class _Differentiable(torch.autograd.Function):
    """`torch.library.register_autograd` would do, but its handling of tensor lists costs the host more than the op."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Any], settings: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        form, *rest = settings
        if "None" in form:  # the backward must rebuild the same scores
            form = form.replace("None", torch_precision())
        ctx.settings = form, *rest
        out, *saved = run(list(operands), *ctx.settings)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *saved)
        return out, *saved

    @staticmethod
    @first_order
    def backward(ctx: Any, d_out: Tensor | None, *unused: Any) -> tuple[Any, ...]:  # type: ignore[override]
        saved, needed, form = ctx.saved_tensors, ctx.needs_input_grad[2:], _parse(ctx.settings[0])
        gradients: list[Tensor | None] = [None] * len(needed)
        if d_out is None:
            return None, None, *gradients
        count = sum(step.tensor for step in form.steps)
        wanted = [side for side in range(count) if needed[3 + side]]
        tensors = [*saved, d_out]
        args: Any = tensors, *ctx.settings, wanted, _gradient_orders(saved[:3])
        deltas, *results = (
            _run_backward(*args) if needs_no_dispatch(tensors) else _BACKWARD(*args, viewed_inputs(saved))
        )
        for position, gradient in zip([0, 1, 2, *(3 + side for side in wanted)], results, strict=True):
            gradients[position] = gradient if needed[position] else None
        if form.sinks and needed[3 + count]:
            sinks, (peak, log_mass) = saved[3 + count], saved[-1].mT.split(1, -1)
            weights = torch.exp2((sinks.float() - peak) * math.log2(math.e) - log_mass)
            gradients[3 + count] = -(weights * deltas.mT).sum_to_size(sinks.shape).to(sinks.dtype)
        return None, None, *gradients


def _below_autograd(operands: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    with dispatcher.below_autograd():
        return _FORWARD(operands, *settings)


def _with_autograd(operands: list[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        return applied(_Differentiable, _run_forward, _below_autograd, settings, operands)
    return _below_autograd(operands, *settings)


_ARGUMENTS = "Tensor[] operands, str form, float[] numbers, SymInt[] limits"
_INFERENCE = register(f"attention({_ARGUMENTS}) -> Tensor", _run_inference, _fake_inference)
_FORWARD = register(
    f"attention_forward({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _run_forward, _fake_forward, _with_autograd
)
allow_direct_calls(_FORWARD, _with_autograd)
_BACKWARD = register(
    f"attention_backward({_ARGUMENTS}, int[] wanted, int[] orders, Tensor[] unread) -> Tensor[]",
    _run_backward,
    _fake_backward,
)
