"""Notices the first call of each model, and costs nothing after it.

`Module.__call__` first reads `_compiled_call_impl`, which the class sets to None. A descriptor takes that place, and
writes the None into each module that it has seen, so Python never asks it again. A global forward hook would put every
call on torch's slow path, and be traced by Dynamo.

It imports nothing of fusepass, since worker processes load it by its path.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch._C._dynamo import eval_frame
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

_CALL = "_compiled_call_impl"
_CALLER = nn.Module._wrapped_call_impl.__code__


@contextmanager
def watching(on_model: Callable[[nn.Module], None]) -> Iterator[None]:
    """Inside, `on_model` gets the outermost module around each one with parameters, just before it is first called.

    Calls under torch.compile, under a tracer and in a DataLoader's worker do not count.
    """
    watcher, earlier, set_state = _Watcher(on_model), vars(nn.Module)[_CALL], nn.Module.__setstate__

    def on_new_child(parent: nn.Module, *child: object) -> None:
        if not torch.compiler.is_compiling():
            watcher.parents[id(parent)] = parent

    def on_copy(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        on_new_child(module)

    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT)
    for function in (_Watcher.__get__, on_new_child, on_copy):  # else Dynamo would compile them after a graph break
        eval_frame.set_code_exec_strategy(function.__code__, skip)
    with nn.modules.module.register_module_module_registration_hook(on_new_child):
        setattr(nn.Module, _CALL, watcher)
        nn.Module.__setstate__ = on_copy  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            setattr(nn.Module, _CALL, earlier)
            nn.Module.__setstate__ = set_state  # type: ignore[method-assign]


class _Watcher:
    """The descriptor."""

    def __init__(self, on_model: Callable[[nn.Module], None]) -> None:
        self._on_model = on_model
        self.parents: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()  # by id: some modules redefine `==`

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        if module is None or torch.compiler.is_compiling() or eval_frame.get_eval_frame_callback() is not None:
            return None
        if sys._getframe(1).f_code is not _CALLER or isinstance(module, torch.fx.GraphModule):
            return None
        if torch.jit.is_tracing() or is_fx_symbolic_tracing():
            return None
        _mark(module)
        if _is_new(module) and torch.utils.data.get_worker_info() is None:
            for model in self._models_around(module):
                for part in model.modules():
                    _mark(part)
                self._on_model(model)
        return vars(module)[_CALL]

    def _models_around(self, module: nn.Module) -> list[nn.Module]:
        """The modules that hold this one and are held by none. A training step often calls only a model's parts."""
        holders = defaultdict(list)
        living: list[Any] = [reference() for reference in self.parents.valuerefs()]  # safe beside other threads
        for parent in (parent for parent in living if parent is not None):
            for child in vars(parent).get("_modules", {}).values():
                holders[id(child)].append(parent)
        reached, pending = {id(module): module}, [module]
        while pending:
            new = {id(parent): parent for parent in holders[id(pending.pop())] if id(parent) not in reached}
            reached |= new
            pending += new.values()
        return [part for key, part in reached.items() if not holders[key]] or [module]


def _mark(module: nn.Module) -> None:
    vars(module).setdefault(_CALL, None)


def _is_new(module: nn.Module) -> bool:
    """Whether it is worth a search. Code makes some modules in each step, such as a loss or a slice of its layers."""
    if "_modules" not in vars(module) or next(nn.Module.parameters(module), None) is None:
        return False
    return not module._modules or any(_CALL not in vars(part) for part in module.modules())


def compiled_call(module: nn.Module) -> Any:
    """What `Module.compile` or `compile_blocks` has put in the place of the module's call, or None."""
    return vars(module).get(_CALL)


def uncompile(module: nn.Module) -> None:
    """Takes that away."""
    vars(module)[_CALL] = None


def has_compiled_forward(module: nn.Module) -> bool:
    """Whether its `forward` is a result of torch.compile, with any backend. torch.compile's own wrapper aside."""
    forward = None if "_orig_mod" in module._modules else getattr(module, "forward", None)
    return hasattr(forward, "_torchdynamo_orig_callable") and not getattr(forward, "_torchdynamo_disable", False)
