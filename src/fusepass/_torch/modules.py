"""How an `nn.Module` is called."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def replace_call(module: nn.Module, call: Callable[..., Any]) -> None:
    """Has `module(...)` run `call`, where `Module.compile` puts its function. Copies and pickles leave that out."""
    _leave_out_of_replicas(type(call))
    module._compiled_call_impl = call


def call_with_hooks(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls the module as if it were not compiled."""
    return module._call_impl(*args, **kwargs)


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
