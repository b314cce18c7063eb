"""How an `nn.Module` is called."""

import functools
from typing import Any

import torch
from torch import nn
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.nn.modules import module as globally


def replace_call(module: nn.Module, call: Any) -> None:
    """Has `module(...)` run `call`, where `Module.compile` puts its function. Copies and pickles leave that out."""
    _leave_out_of_replicas(call.__class__)
    _leave_out_of_torchscript()
    module._compiled_call_impl = call


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the module as if it were not compiled."""
    return module._call_impl(*args, **kwargs)


def has_hooks(module: nn.Module) -> bool:
    """Whether a call of the module does more than run its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or globally._global_forward_hooks
        or globally._global_forward_pre_hooks
        or globally._global_backward_hooks
        or globally._global_backward_pre_hooks
    )


def is_traced() -> bool:
    """Whether the present call is being recorded by torch.export, torch.jit.trace or torch.fx."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing() or is_fx_symbolic_tracing()


@functools.cache
def _leave_out_of_replicas(kind: type) -> None:
    """From now on `nn.DataParallel`'s replicas drop a call of this kind, which would run the first GPU's weights."""
    replicate = nn.Module._replicate_for_data_parallel

    def replicate_uncompiled(module: nn.Module) -> nn.Module:
        replica = replicate(module)
        if isinstance(replica._compiled_call_impl, kind):
            del replica._compiled_call_impl
        return replica

    nn.Module._replicate_for_data_parallel = replicate_uncompiled  # type: ignore[method-assign, assignment]


@functools.cache
def _leave_out_of_torchscript() -> None:
    """From now on `torch.jit.script` passes over the attribute that holds such a call, on whose type it would fail."""
    from torch.jit._recursive import ignored_attributes

    ignored_attributes.append("_compiled_call_impl")
