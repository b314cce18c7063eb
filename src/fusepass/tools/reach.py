"""Everything that a model and its arguments hold, as far as it is the user's."""

from __future__ import annotations

import functools
import inspect
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CodeType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy

_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "numpy", "triton", "fusepass"}  # loggers, locks, process groups
_OPEN = nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler, SimpleNamespace


def reachable(model: Any, arguments: Any) -> list[Any]:
    found: dict[int, Any] = {}
    pending = [arguments, model]
    while pending:
        if id(item := pending.pop()) not in found:
            found[id(item)] = item
            pending += reversed(list(_parts(item)))
    return list(found.values())


def slots(item: Any) -> dict[Any, Any]:
    """Those of a user's object that are set, by their descriptors."""
    kinds = (kind for kind in type(item).__mro__ if "__slots__" in vars(kind) and _is_the_users(kind.__module__))
    members = (member for kind in kinds for member in vars(kind).values() if isinstance(member, MemberDescriptorType))
    values = {}
    for member in members:
        with suppress(AttributeError):  # `hasattr` would also find a class attribute or a `__getattr__` of that name
            values[member] = member.__get__(item)
    return values


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Tensor):
        return [item.grad] if item.is_leaf and not is_lazy(item) else []
    if isinstance(item, LazyModuleMixin | ModuleType):  # a lazy module's first call changes its class
        return []
    if isinstance(item, nn.parallel.DistributedDataParallel):  # its own flags must keep in step with its reducer
        return [item.module]
    if isinstance(item, type):
        return [value for kind in item.__mro__ if _is_a_script(kind.__module__) for value in vars(kind).values()]
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.isfunction(item):
        return *_named_by(item), getattr(item, "__wrapped__", None)
    held = item.values() if isinstance(item, dict) else item if isinstance(item, list | tuple | set | deque) else ()
    if not (isinstance(item, _OPEN) or _is_the_users(type(item).__module__)):
        return held
    return *held, *slots(item).values(), getattr(item, "__dict__", None), type(item)


def _is_the_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _NOT_THE_USERS


def _is_a_script(module: str | None) -> bool:
    """And not an installed library, whose globals are registries and caches."""
    return _is_the_users(module) and "-packages" not in str(getattr(sys.modules.get(module or ""), "__file__", ""))


def _named_by(function: Any) -> Iterator[Any]:
    if not _is_the_users(function.__module__):
        return
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    if _is_a_script(function.__globals__.get("__name__")):
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _names(constant) if isinstance(constant, CodeType) else ()
