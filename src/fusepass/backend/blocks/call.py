"""The call of a compiled block. Its own hooks run eagerly, and its `forward` runs as a graph that its kind shares."""

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn

from fusepass._torch import modules, steering
from fusepass.backend.blocks import kv_cache
from fusepass.backend.blocks.compiled import Attempt, Kind, NotCompiled
from fusepass.backend.blocks.discovery import switches_of
from fusepass.backend.scope import BlockScope
from fusepass.report import BLOCK, Site

_ABSENT = object()
_SWITCHING = threading.RLock()  # one for all blocks whose attributes are switched, since they may share parts


class CompiledBlock:
    """Takes the place of one block's `__call__`. The module holds nothing else of fusepass between calls.

    It refers to the modules weakly, so that a model that is dropped is freed at once, as it is without fusepass.
    """

    def __init__(self, block: nn.Module, kind: Kind) -> None:
        self._block: Callable[[], Any] = weakref.ref(block)
        self._kind, self.__wrapped__ = kind, kind.whole
        self._layer_index = kv_cache.layer_index(block)
        attributes = [
            (part, name, value)
            for part in block.modules()
            if (entry := switches_of(part)) and not entry.missing(part)
            for name, value in entry.attributes.items()
        ]
        self._attributes = [(weakref.ref(part), name, value) for part, name, value in attributes]
        self._switches_forward = any(part is block and name == "forward" for part, name, _ in attributes)
        self._lock = _SWITCHING if attributes else threading.RLock()
        switched = [_described(name, value) for name, value in kind.switchboard.values.items()]
        switched += dict.fromkeys(_described(f"{type(p).__name__}.{name}", value) for p, name, value in attributes)
        site = Site(BLOCK, kind.source, None, f"{kind.name}: {', '.join(switched)}") if switched else None
        self._scope = BlockScope(kind.name, kind.needs, site)
        self._untraced_call = _untraced_call()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is None, also for a module with a `__getstate__` or `__deepcopy__` of its own."""
        return NoneType, ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the caller's graph takes the block as it is
            return modules.call_with_hooks(self._block(), args, kwargs)
        return self._untraced_call(self, args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        block = self._block()
        if modules.is_traced():
            return modules.call_with_hooks(block, args, kwargs)
        if not (self._attributes or modules.has_hooks(block)):
            return self._forward(block.forward, *args, **kwargs)
        with self._lock, ExitStack() as undo:
            _assign(block, "forward", functools.partial(self._forward, block.forward), undo)
            return modules.call_with_hooks(block, args, kwargs)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs the plain path compiled, or else the model's own."""
        call = self._kind.switchboard.plain_call(args, kwargs)
        attempt = Attempt(self._kind, self._block(), self._scope, call)
        try:
            with ExitStack() as undo:
                for reference, name, value in self._attributes:
                    if (part := reference()) is not None:
                        _assign(part, name, MethodType(value, part) if isinstance(value, FunctionType) else value, undo)
                if self._layer_index is not None:
                    kv_cache.single_out((*args, *kwargs.values()), self._layer_index, undo)
                result = attempt.run(self._block().forward if self._switches_forward else forward)
        except NotCompiled:
            result = _ABSENT  # so that an error of the model's own is not chained to this
        if result is _ABSENT:
            result = forward(*args, **kwargs)
        attempt.conclude()
        return result


@functools.cache
def _untraced_call() -> Callable[..., Any]:
    """`CompiledBlock._call`, hidden from a torch.compile around the model that has left this call to Python."""
    steering.never_compile_alone(CompiledBlock.__call__.__code__)
    return torch.compiler.disable(CompiledBlock._call)


def _assign(module: nn.Module, name: str, value: Any, undo: ExitStack) -> None:
    """Gives the module's attribute this value until `undo` closes."""
    attributes = vars(module)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value


def _described(name: str, value: Any) -> str:
    """The report's words for a switch."""
    return f"{name} in plain PyTorch" if isinstance(value, FunctionType) else f"{name}={value!r}"
