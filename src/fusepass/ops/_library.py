"""Registers opaque ops in the `fusepass::` namespace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusepass._torch import autograd, compiler, cuda, dispatcher
from fusepass.ops._first_order import anchored

_LIBRARY = torch.library.Library("fusepass", "DEF")
_DIRECT: list[Any] = []  # the ops without autograd
_DIRECT_TO_AUTOGRAD: list[Any] = []


class Programs(NamedTuple):
    """Of a pattern whose op can also write into a target."""

    forward: Callable[..., Any]
    forward_into: Callable[..., Any]
    backward: Callable[..., Any]


def needs_no_dispatch(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether the dispatcher would only call the op's `run`. A direct call costs the host less.

    Compiled autograd has Dynamo trace a backward, and must find the op there.
    """
    if torch.compiler.is_dynamo_compiling():
        return False
    return dispatcher.go_straight_to_cuda(tensors) and tensors[0].get_device() == cuda.current_gpu()


def applied(function: Any, run: Callable[..., Any], op: Any, settings: tuple[Any, ...], operands: Sequence[Any]) -> Any:
    """`function.apply(run or op, settings, *operands)`. Plain tensors skip the dispatcher and torch.func's checks.

    An operand may be None.
    """
    if needs_no_dispatch([tensor for tensor in operands if tensor is not None]):
        results = super(torch.autograd.Function, function).apply(run, settings, *operands)  # type: ignore[attr-defined]
    else:
        results = function.apply(op, settings, *operands)
    return anchored(results, operands)


def viewed_inputs(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """For a backward op to take, unread, beside these saved tensors.

    A compiled graph checks the version of a saved input, but not of a saved view of one. If the caller overwrote
    that before the backward, the gradients would be silently wrong.
    """
    bases = map(autograd.base_of, tensors)
    return [base for base in bases if base is not None and autograd.may_be_an_input(base)]


def register(
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any] | None = None,
    with_autograd: Any = None,
    takes_padding: bool = False,
) -> Any:
    """The op's first argument is a list of tensors, and `run` is called with their GPU as the current one.

    An op that returns nothing writes its second argument.

    `Library.impl` dispatches in a third of `custom_op`'s time. Inductor pads the rows of its buffers, and copies one
    back to eager's strides for an op, unless that `takes_padding`.
    """

    def run_on_their_gpu(tensors: list[torch.Tensor], *args: Any) -> Any:
        if tensors[0].get_device() == cuda.current_gpu():
            return run(tensors, *args)
        with torch.cuda.device(tensors[0].get_device()):
            return run(tensors, *args)

    def run_on_a_negated_target(tensors: list[torch.Tensor], target: torch.Tensor, *args: Any) -> None:
        """The dispatcher's own handling of the negative bit expects an op to return what it writes."""
        plain = target.resolve_neg()
        op([tensor.resolve_neg() for tensor in tensors], plain, *args)
        if plain is not target:
            target.copy_(plain)

    def directly(tensors: list[torch.Tensor], *args: Any) -> Any:
        """For compiled graphs, whose tensors are plain. Amid other work, dispatch takes as long as a launch."""
        given = [*tensors, args[0]] if writes else tensors
        if dispatcher.is_observed() or dispatcher.has_lazy_values(given):
            return op(tensors, *args)
        device = tensors[0].get_device()
        return run(tensors, *args) if device < 0 or device == cuda.current_gpu() else op(tensors, *args)

    writes = schema.endswith("-> ()")
    tags = [torch.Tag.pt2_compliant_tag, *[torch.Tag.needs_fixed_stride_order] * takes_padding]
    name = _LIBRARY.define(schema, tags=tags)
    _LIBRARY.impl(name, run_on_their_gpu, "CUDA")
    _LIBRARY.impl(name, run, "CPU")
    if writes:
        _LIBRARY.impl(name, run_on_a_negated_target, "Negative")
    if with_autograd:
        _LIBRARY.impl(name, with_autograd, "Autograd")
    if fake:
        torch.library.register_fake(f"fusepass::{name}", fake, lib=_LIBRARY)
    op = getattr(torch.ops.fusepass, name).default
    if not with_autograd:
        op.directly = directly
        _DIRECT.append(op)
    return op


def allow_direct_calls(op: Any, with_autograd: Callable[..., Any]) -> None:
    """Lets `skip_dispatch_in` call the op's autograd kernel in its place, which shortens a step's host time."""

    def directly(*args: Any) -> Any:
        return op(*args) if dispatcher.is_observed() or dispatcher.skips_autograd() else with_autograd(*args)

    op.directly = directly
    _DIRECT_TO_AUTOGRAD.append(op)


@functools.cache
def skip_dispatch_in_inductor() -> None:
    for op in _DIRECT:
        compiler.call_directly_from_inductor(op, "directly")


def skip_dispatch_in(module: torch.fx.GraphModule) -> None:
    """For a graph that is run as it is."""
    for node in module.graph.nodes:
        if node.target in _DIRECT or node.target in _DIRECT_TO_AUTOGRAD:
            node.target = node.target.directly
    module.recompile()
