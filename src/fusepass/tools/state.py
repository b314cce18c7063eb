"""Undoes a trial run: `reachable` finds what a model and its arguments hold, and `preserved` puts that back.

Running a deep copy instead would miss the globals and closures that the model writes, and need its GPU memory twice.
"""

import functools
import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fusepass._torch import autograd, distributed, fake_tensor
from fusepass._torch.strides import same_bytes

# The objects of these packages (loggers, locks, process groups) are left alone, but for those of the _OPEN classes.
_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "numpy", "triton", "fusepass"}
_OPEN = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, SimpleNamespace


def reachable(model: Any, arguments: Any) -> list[Any]:
    """Every object of the user's that these two hold, depth first from the model."""
    found: dict[int, Any] = {}
    pending = [arguments, model]
    while pending:
        if id(item := pending.pop()) not in found:
            found[id(item)] = item
            pending += reversed(list(_parts(item)))
    return list(found.values())


def _parts(item: Any) -> Iterable[Any]:
    """What `item` holds. `gc.get_referents` alone would lead from any function, or Cython's, into whole libraries."""
    if isinstance(item, Tensor):
        return [item.grad] if item.is_leaf and not is_lazy(item) else []
    if isinstance(item, LazyModuleMixin | ModuleType):  # a lazy module's first call changes its class
        return []
    if isinstance(item, nn.parallel.DistributedDataParallel):  # its own flags must keep in step with its reducer
        return [item.module]
    if isinstance(item, type):
        return [value for kind in item.__mro__ if _is_a_script(kind.__module__) for value in vars(kind).values()]
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial | CellType):
        return gc.get_referents(item)
    if isinstance(item, FunctionType):
        own = item.__defaults__, item.__kwdefaults__, item.__closure__, _globals_named(item.__code__, item.__globals__)
        return *(own if _is_the_users(item.__module__) else ()), getattr(item, "__wrapped__", None)
    held = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple | set | deque) else ()
    if isinstance(item, _OPEN) or _is_the_users(type(item).__module__):
        return *held, *_slots(item).values(), getattr(item, "__dict__", None), type(item)
    return held


def _is_the_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _NOT_THE_USERS


def _is_a_script(module: str | None) -> bool:
    """Whether it is the user's own code, and not an installed library, whose globals are registries and caches."""
    return _is_the_users(module) and "-packages" not in str(getattr(sys.modules.get(module or ""), "__file__", ""))


def _globals_named(code: CodeType, namespace: dict[str, Any]) -> tuple[Any, ...]:
    """The globals of a script that `code` names, with a nested tuple for each function that it defines."""
    inner = (_globals_named(constant, namespace) for constant in code.co_consts if isinstance(constant, CodeType))
    return (*map(namespace.get, code.co_names), *inner) if _is_a_script(namespace.get("__name__")) else ()


def _slots(item: Any) -> dict[Any, Any]:
    """The values in the `__slots__` of a user's object, by their descriptors."""
    kinds = (kind for kind in type(item).__mro__ if "__slots__" in vars(kind) and _is_the_users(kind.__module__))
    members = (member for kind in kinds for member in vars(kind).values() if isinstance(member, MemberDescriptorType))
    values = {}
    for member in members:
        with suppress(AttributeError):  # `hasattr` would also find a class attribute or a `__getattr__` of that name
            values[member] = member.__get__(item)
    return values


@contextmanager
def preserved(items: list[Any]) -> Iterator[None]:
    """On leaving, puts back the contents of `items`, the grad mode and the global random states."""
    devices = {item.device.index for item in items if isinstance(item, Tensor) and item.is_cuda}
    devices |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
    with torch.random.fork_rng(devices=devices), torch.set_grad_enabled(torch.is_grad_enabled()), ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        for item in items:
            _save(item, undo)
        yield


def _save(item: Any, undo: ExitStack) -> None:
    """Has `undo` put back what `item` itself holds now. An object's attributes are another item, its `__dict__`."""
    if isinstance(item, Tensor):
        _save_tensor(item, undo)
    elif isinstance(item, torch.Generator | numpy.random.RandomState):
        undo.callback(item.set_state, item.get_state())  # type: ignore[arg-type]
    elif isinstance(item, numpy.random.Generator):
        undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
    elif type(item) is random.Random:
        undo.callback(item.setstate, item.getstate())
    elif type(item) is numpy.ndarray and item.flags.writeable:
        undo.callback(numpy.copyto, item, item.copy())
    elif isinstance(item, dict | list | set | deque) and not _holds_sharded_parameters(item):
        undo.callback(_refill, item, _entries(item))
    for member, value in _slots(item).items():
        undo.callback(member.__set__, item, value)


def _holds_sharded_parameters(item: Any) -> bool:
    """Whether it is a module's dict of parameters under FSDP, which swaps them itself and keeps track of that."""
    values = item.values() if isinstance(item, dict) else ()
    return any(isinstance(value, distributed.dtensor_type()) and isinstance(value, nn.Parameter) for value in values)


def _entries(container: Any) -> list[Any]:
    """A container's elements, or a dict's keys and values in turn."""
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, entries: list[Any]) -> None:
    """Gives a container its old entries. One that still has them is not touched, since it may be immutable."""
    if list(map(id, _entries(container))) == list(map(id, entries)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)


def _save_tensor(tensor: Tensor, undo: ExitStack) -> None:
    """Saves a dense tensor's `data`, `requires_grad`, `grad`, version and elements. Those wait on the host."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized:
        return
    data, trained = distributed.local_shard(tensor).detach(), tensor.requires_grad
    gradient = tensor.grad if tensor.is_leaf else None
    memory = data[tuple(slice(None if stride else 1) for stride in data.stride())]  # an expanded one cannot be written
    copy = memory.to("cpu", copy=True) if memory.untyped_storage().size() else None
    version = None if memory.is_inference() else autograd.version(memory)

    @undo.callback
    def restore() -> None:
        with torch.inference_mode(version is None):
            if fake_tensor.is_real(tensor) and (tensor.dtype, tensor.device) == (data.dtype, data.device):
                if not tensor.is_set_to(data):
                    tensor.data = data
                if tensor.is_leaf and tensor.requires_grad != trained:
                    tensor.requires_grad_(trained)
            if tensor.is_leaf and tensor.grad is not gradient:
                tensor.grad = gradient
            if copy is not None and not same_bytes(memory.cpu(), copy):
                memory.copy_(copy)
        if version is not None:  # a backward that is still to come may have saved it
            autograd.set_version(memory, version)
