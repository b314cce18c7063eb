"""Autograd's nodes, saved tensors, views and version counters."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def watching_saved_tensors() -> Iterator[list[torch.Tensor]]:
    """Inside `faking`, lists the tensors that autograd saves. No backward of theirs can run once it has ended."""
    tensors: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    autograd = torch._C._autograd
    was_tracing = autograd._saved_tensors_hooks_set_tracing(False)
    why_disabled = autograd._saved_tensors_hooks_get_disabled_error_message()
    autograd._saved_tensors_hooks_enable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, tensors.__getitem__):
            yield tensors
    finally:
        autograd._saved_tensors_hooks_set_tracing(was_tracing)
        if why_disabled is not None:
            autograd._saved_tensors_hooks_disable(why_disabled, False)
        tensors.clear()  # a saved result would keep itself alive


def in_forward_mode() -> bool:
    """Whether a `forward_ad.dual_level` is open."""
    return torch.autograd.forward_ad._current_level >= 0


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor of which it is a view, if it is one."""
    return tensor._base


def is_read_only_view(tensor: torch.Tensor) -> bool:
    """Whether autograd cannot record a write to it: `chunk` or its kin made it, or it was made without gradients."""
    autograd: Any = torch._C._autograd
    return tensor._base is not None and autograd._get_creation_meta(tensor) != autograd.CreationMeta.DEFAULT


def next_node_number() -> int:
    """The number of the next autograd node. Each thread numbers them in the order in which it makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def nodes_since(start: int, values: Iterable[Any]) -> set[Any]:
    """The autograd nodes behind `values` that were made since `next_node_number` gave `start`."""
    found, pending = set(), [getattr(value, "grad_fn", None) for value in values]
    while pending:
        if (node := pending.pop()) is not None and node not in found and node_number(node) >= start:
            found.add(node)
            pending += (before for before, _ in node.next_functions)
    return found


def blank_gradients(node: Any) -> list[torch.Tensor]:
    """Empty gradients with which to call an autograd node: one for each result of its forward."""
    return [torch.empty(like.shape, dtype=like.dtype, device=like.device) for like in node._input_metadata]


def behind_an_error(message: str, tensor: torch.Tensor, sources: Sequence[torch.Tensor]) -> torch.Tensor:
    """An alias of `tensor` that autograd takes for a function of the `sources`, and whose backward raises."""
    return torch._C._functions.DelayedError(message.encode(), 1 + len(sources))(tensor, *sources)[0]  # type: ignore[attr-defined]


def function_of(node: Any) -> Any:
    """The `autograd.Function` that made the node."""
    return node._forward_cls


def is_compiled_backward(node: Any) -> bool:
    """Whether it is the autograd node of a graph that AOTAutograd compiled."""
    return type(node).__name__ == "CompiledFunctionBackward"


def may_be_an_input(tensor: torch.Tensor) -> bool:
    """Whether it may be an input of the graph that AOTAutograd is tracing, where an error node is its history."""
    return tensor.grad_fn is None or tensor.grad_fn.name() == "torch::autograd::Error"


def version(tensor: torch.Tensor) -> int:
    """How often it has been written in place, as far as autograd knows."""
    return tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def release_saved_tensors(ctx: Any) -> None:
    """Lets a backward free each saved tensor once it is done with it, unless the graph is retained."""
    if not torch.compiler.is_dynamo_compiling():  # compiled autograd cannot trace the call, and would warn
        ctx.maybe_clear_saved_tensors()


def no_gradient(like: torch.Tensor) -> torch.Tensor | None:
    """What a backward gives for an input whose gradient it has put elsewhere. Compiled autograd cannot add None."""
    return like.new_zeros(()).expand_as(like) if torch.compiler.is_dynamo_compiling() else None
