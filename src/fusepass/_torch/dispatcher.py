"""The dispatcher: ops and their schemas, dispatch modes, and when a call may go past it."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["HigherOrderOperator", "OpOverload", "TorchDispatchMode"]


@contextmanager
def dispatch_modes_restored() -> Iterator[None]:
    """Puts the dispatch modes back after an error. A `RecursionError` inside a mode's `__exit__` leaves it on."""
    state: Any = torch.utils._python_dispatch
    modes = state._get_current_dispatch_mode_stack()
    flags = {name: value for name, value in vars(state).items() if name.startswith("_is_in_")}
    try:
        yield
    except Exception:
        while torch._C._len_torch_dispatch_stack():
            state._pop_mode()
        for mode in modes:
            state._push_mode(mode)
        vars(state).update(flags)
        state.set_is_in_mode_without_ignore_compile_internals(state._is_in_any_mode_without_ignore_compile_internals)
        raise


def schemas(function: Any) -> list[Any]:
    """The schema of a library op, or those of all its overloads. Any other function has none."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [schema(getattr(function, name)) for name in function.overloads()]
    return [schema(function)] if isinstance(function, OpOverload) else []


def schema(op: OpOverload) -> Any:
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether torch runs the op by calling other ops."""
    return torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()


def sdpa_backend(q: torch.Tensor, kv: torch.Tensor, dropout: float, causal: bool) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would run on these real tensors, with `kv` as K and as V."""
    return SDPBackend(torch._fused_sdp_choice(q, kv, kv, None, dropout, causal, enable_gqa=q.size(1) != kv.size(1)))


def below_autograd() -> AbstractContextManager[Any]:
    """Inside, an op goes straight to its kernel."""
    return torch._C._AutoDispatchBelowAutograd()


def is_observed() -> bool:
    """Whether a dispatch mode or the profiler expects to see each op."""
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._autograd._profiler_enabled()


def has_lazy_values(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether one is negated or zero without its memory showing it, which only the dispatcher resolves."""
    return any(map(torch.Tensor.is_neg, tensors)) or any(map(torch.Tensor._is_zerotensor, tensors))


def names_sdpa_backend(allowed: set[str] | None = None) -> bool:
    """Whether the user has chosen among SDPA's backends, by the present switches or by a graph that `allowed` these.

    To turn off cuDNN's alone, as many programs do, is no choice.
    """
    present = {backend.name for backend in torch.nn.attention._cur_sdpa_kernel_backends()}
    return allowed not in (None, present) or not {"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"} <= present


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by the schema's names, with the defaults of those that it leaves out."""
    names = [parameter.name for parameter in schema(op).arguments]
    return {**defaults(op), **dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def defaults(op: OpOverload) -> dict[str, Any]:
    """The default values of an op's arguments, by name. The dictionary is shared, and only to be read."""
    return {one.name: one.default_value for one in schema(op).arguments if one.has_default_value()}
