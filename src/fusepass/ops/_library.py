"""`define_op`, which makes every opaque op in the `fusepass::` namespace.

A fusion's differentiable op has the fusion's name. `NAME_forward` also gives what the backward needs, where the
operands do not suffice, `NAME_backward` gives the gradients, and `NAME_into` writes into a target. The ops trust their
arguments, and import their kernels on first use, so that fusepass loads without Triton.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from fusepass._torch import autograd, compiler, cuda, dispatcher, fake_tensor
from fusepass.ops._first_order import anchored, first_order

_LIBRARY = torch.library.Library("fusepass", "DEF")
_OPS: list[Any] = []
_TILE = 64
_planned_ahead: ContextVar[set[str] | None] = ContextVar("planned_ahead", default=None)  # inside `building_ahead`


def define_op(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    forward: Callable[..., Any] | None = None,
    backward: Callable[..., Sequence[Tensor | None]] | None = None,
    takes_padding: bool = False,
) -> Any:
    """Registers an op whose first argument is its list of tensors, and gives it.

    `torch.library.custom_op` would do, but takes three times as long to dispatch.

    Args:
        schema: an op that returns nothing writes its second argument.
        run: launches the kernels. It is called with the tensors' GPU as the current one.
        fake: gives empty results of the right shapes, strides and dtypes.
        forward: `forward(ctx, *arguments)` takes the op's place where a gradient is needed. It saves tensors on `ctx`
            and calls ops. `ctx.needs` says which operands need a gradient, and `ctx.settings` has the other arguments.
        backward: `backward(ctx, *gradients)` gives a gradient, or None, for each operand.
        takes_padding: whether inductor may pad the rows of the operands. Otherwise they have eager's strides.
    """
    writes = schema.endswith("-> ()")

    def run_on_their_gpu(tensors: list[Tensor], *args: Any) -> Any:
        device = tensors[0].get_device()
        if device < 0 or device == cuda.current_gpu():
            return run(tensors, *args)
        with torch.cuda.device(device):
            return run(tensors, *args)

    def run_on_a_negated_target(tensors: list[Tensor], target: Tensor, *args: Any) -> None:
        """Writes a lazily negated target. The dispatcher's own way expects an op to return what it writes."""
        plain = target.resolve_neg()
        op([tensor.resolve_neg() for tensor in tensors], plain, *args)
        if plain is not target:
            target.copy_(plain)

    def below_autograd(tensors: list[Tensor], *args: Any) -> Any:
        with dispatcher.below_autograd():
            return op(tensors, *args)

    def directly(tensors: list[Tensor], *args: Any) -> Any:
        """What inductor's code calls. The dispatcher would add 4 to 7% to a host-bound step (ESMFold, Llama, T5)."""
        if dispatcher.is_observed() or dispatcher.has_lazy_values([*tensors, args[0]] if writes else tensors):
            return op(tensors, *args)
        return run_on_their_gpu(tensors, *args)

    def fake_and_build(tensors: list[Tensor], *args: Any) -> Any:
        planned = _planned_ahead.get()
        if (
            planned is not None
            and tensors[0].is_cuda
            and (call := fake_tensor.outline([name, tensors, args])) not in planned
        ):
            planned.add(call)  # a graph is traced four times
            _build_ahead(run, [tensors, *args])
        return fake(tensors, *args)

    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.needs_fixed_stride_order] * takes_padding]
    name = _LIBRARY.define(schema, tags=tags)
    for device_type in ("CUDA", "CPU"):
        _LIBRARY.impl(name, run_on_their_gpu, device_type)
    if writes:
        _LIBRARY.impl(name, run_on_a_negated_target, "Negative")
    if forward and backward:
        _LIBRARY.impl(name, _with_autograd(name, below_autograd, forward, backward), "Autograd")
    torch.library.register_fake(f"fusepass::{name}", fake_and_build, lib=_LIBRARY)
    op = getattr(torch.ops.fusepass, name).default
    op.directly = directly
    _OPS.append(op)
    return op


@contextmanager
def building_ahead() -> Iterator[None]:
    """Inside, each op that is traced for a GPU starts to build its kernels, for its present sizes and likely others."""
    token = _planned_ahead.set(set())
    try:
        yield
    finally:
        _planned_ahead.reset(token)


def _build_ahead(run: Callable[..., Any], arguments: list[Any]) -> None:
    """Calls `run` on meta tensors in place of fake ones. If that fails, the kernels are built at their first launch."""
    for resize in (int, _otherwise_aligned):
        with suppress(Exception), fake_tensor.unfaked(), torch.cuda.device(arguments[0][0].device):
            run(*fake_tensor.as_meta(arguments, resize))


def _otherwise_aligned(length: int) -> int:
    """A ragged length for a whole number of tiles, and the reverse. Those two need most of a kernel's builds."""
    return length if length < _TILE else length + (-length % _TILE or 1)


def define_composite(
    schema: str,
    run: Callable[..., Any],
    forward: Callable[..., Any] | None = None,
    backward: Callable[..., Sequence[Tensor | None]] | None = None,
) -> Any:
    """Registers an op that only calls other ops. Unlike Dynamo, AOTAutograd traces through it.

    Without `forward` and `backward`, which are as for `define_op`, it has the gradients of those ops.
    """
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(
        name, _with_autograd(name, run, forward, backward) if forward and backward else run, "CompositeImplicitAutograd"
    )
    return getattr(torch.ops.fusepass, name).default


def _with_autograd(
    name: str, run: Callable[..., Any], forward: Callable[..., Any], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """`run`, or where a gradient is needed an `autograd.Function` of `define_op`'s `forward` and `backward`."""

    def run_forward(ctx: Any, settings: tuple[Any, ...], *operands: Tensor) -> Any:
        ctx.settings, ctx.needs = settings, ctx.needs_input_grad[1:]
        return forward(ctx, list(operands), *settings)

    def run_backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        gradients = zip(backward(ctx, *incoming), ctx.needs, strict=True)
        return None, *(gradient if needed else None for gradient, needed in gradients)

    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(first_order(run_backward))}
    function: Any = type(f"fusepass_{name}", (torch.autograd.Function,), methods)

    def call(tensors: list[Tensor], *args: Any) -> Any:
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return anchored(function.apply(args, *tensors), tensors)
        return run(tensors, *args)

    return call


def viewed_inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The graph inputs of which these saved tensors are views. A backward op takes them as its `unread` argument.

    A compiled graph checks the version of a saved input, but not of a saved view of one. If the caller overwrote
    that before the backward, the gradients would be silently wrong.
    """
    if torch.compiler.is_dynamo_compiling():  # compiled autograd, whose tensors were checked as it unpacked them
        return []
    bases = map(autograd.base_of, tensors)
    return [base for base in bases if base is not None and autograd.may_be_an_input(base)]


@functools.cache
def introduce_to_inductor() -> None:
    """From now on, the code that inductor generates calls each op's `directly`, and stores their inputs once."""
    for op in _OPS:
        compiler.call_directly_from_inductor(op, "directly")
        compiler.store_inputs_once(op)
