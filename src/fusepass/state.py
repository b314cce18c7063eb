"""Puts a model, its arguments and the random state back as they were before a trial run."""

from __future__ import annotations

import functools
import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

from fusepass import compat

_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "numpy", "triton", "fusepass"}  # loggers, locks, process groups


def reachable(model: Any, arguments: Any) -> list[Any]:
    """Whatever they hold. Globals are followed only in the module that defines `model`, if that is a function."""
    home = getattr(inspect.unwrap(model), "__globals__", None)
    found: dict[int, Any] = {}
    pending = [arguments, model]
    while pending:
        if id(item := pending.pop()) not in found:
            found[id(item)] = item
            pending += reversed(list(_parts(item, home)))
    return list(found.values())


def _parts(item: Any, home: dict[str, Any] | None) -> Iterable[Any]:
    if isinstance(item, Tensor):
        return [item.grad] if item.is_leaf and not is_lazy(item) else []
    if isinstance(item, LazyModuleMixin | type | ModuleType):  # a lazy module's first call changes its class
        return []
    if inspect.ismethod(item):
        return [item.__self__]
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.isfunction(item):
        named = [home[name] for name in item.__code__.co_names if name in home] if item.__globals__ is home else []
        return *named, *(_contents(item) if _is_the_users(item.__module__) else ()), getattr(item, "__wrapped__", None)
    held = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple | set | deque) else ()
    is_open = isinstance(item, nn.Module | torch.optim.Optimizer | SimpleNamespace) or _is_the_users(
        type(item).__module__
    )
    return *held, *([vars(item)] if is_open and hasattr(item, "__dict__") else ())


def _is_the_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _NOT_THE_USERS


def _contents(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue


@contextmanager
def preserved(items: list[Any], parameters: bool) -> Iterator[None]:
    """Copies of GPU tensors wait on the host. Without `parameters`, the contents of those are not copied."""
    with ExitStack() as stack:
        devices = {item.device.index for item in items if isinstance(item, Tensor) and item.is_cuda}
        devices |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        stack.enter_context(torch.random.fork_rng(devices=devices))
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        for item in items:
            if isinstance(item, Tensor):
                stack.callback(_tensor_restorer(item, parameters or not isinstance(item, nn.Parameter)))
            elif isinstance(item, torch.Generator):
                stack.callback(item.set_state, item.get_state())
            elif isinstance(item, dict | list | set | deque) and not _is_sharded_parameters(item):
                stack.callback(_refill, item, _entries(item))
        yield


def _is_sharded_parameters(item: Any) -> bool:
    """FSDP swaps these itself, and keeps track of it."""
    values = item.values() if isinstance(item, dict) else ()
    return any(isinstance(value, compat.dtensor_type()) and isinstance(value, nn.Parameter) for value in values)


def _entries(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, entries: list[Any]) -> None:
    if list(map(id, _entries(container))) == list(map(id, entries)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(entries[::2], entries[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(entries)


def _tensor_restorer(tensor: Tensor, with_contents: bool) -> Callable[[], None]:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or tensor.is_quantized:
        return lambda: None
    memory, gradient = compat.local_shard(tensor).detach(), tensor.grad if tensor.is_leaf else None
    repeated = [stride == 0 for stride in memory.stride()]
    memory = memory[tuple(slice(1 if is_repeated else None) for is_repeated in repeated)]
    copy = memory.to("cpu", copy=True) if with_contents and memory.untyped_storage().size() else None

    def restore() -> None:
        if tensor.is_leaf and tensor.grad is not gradient:
            tensor.grad = gradient
        if copy is not None and not torch.equal(_bytes(memory.cpu()), _bytes(copy)):
            with torch.inference_mode(memory.is_inference()):
                memory.copy_(copy)

    return restore


def _bytes(tensor: Tensor) -> Tensor:
    """NaNs equal themselves, and zeros of two signs differ."""
    return (
        tensor.resolve_conj().resolve_neg().unsqueeze(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
    )
