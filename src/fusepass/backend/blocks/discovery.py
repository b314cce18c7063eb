"""Finds the blocks of a model: those that the table lists, and elsewhere the outermost modules that repeat."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from traceback import walk_stack
from typing import Any

import torch
from torch import nn

from fusepass._torch import dynamo
from fusepass.backend.blocks.known import KNOWN
from fusepass.backend.blocks.switches import REGISTERED, Switches, full_name
from fusepass.report import BLOCK, Site, definition_of, publish

NO_BLOCKS = "has no repeated blocks"  # `fusepass run` knows this message by these words
_LISTED = {f"{package}.{path}": entry for package, entries in KNOWN.items() for path, entry in entries.items()}


def switches_of(module: nn.Module) -> Switches | None:
    """The entry of the module's class, or of the base class whose `forward` it runs."""
    for cls in type(module).__mro__:
        entry = REGISTERED.get(full_name(cls)) or _LISTED.get(full_name(cls))
        if entry or "forward" in vars(cls):
            return entry if entry and entry.applies(module) else None
    return None


def kind_of(module: nn.Module) -> tuple[object, ...]:
    """What blocks have in common if they may share their graphs: their parts' classes and their parameters' shapes.

    Classes count by name, since a parametrization gives each module a class of its own.
    """
    shapes = ((name, None if nn.parameter.is_lazy(p) else p.shape) for name, p in module.named_parameters())
    return _forward(type(module)), *(full_name(type(part)) for part in module.modules()), *shapes


def find_blocks(model: nn.Module) -> list[tuple[nn.Module, Switches | None]]:
    """The blocks that are not yet compiled, each with its entry if it has one. It warns of what it has to leave."""
    search, name = _Search(model), type(dynamo.uncompiled(model)).__name__
    found = dict(search.visit(model, is_listed=False, in_known_package=False))
    for cls, missing in search.differing.items():
        reason = f"this version of {cls.__name__} has no {', '.join(missing)}, so it is left as it is"
        _tell(cls, reason, ". `fusepass.register_block` can describe it.")
    if found and dynamo.is_compiled(model):
        reason = f"{name} is compiled as a whole, which takes its blocks as they are: call it without torch.compile"
        _tell(type(dynamo.uncompiled(model)), reason)
    if not (found or search.differing or any(map(dynamo.is_compiled, model.modules()))):
        _tell(type(model), f"{name} {NO_BLOCKS}: use torch.compile(model, backend='fusepass')")
    return list(found.items())


def _tell(cls: type[nn.Module], reason: str, remedy: str = "") -> None:
    publish([Site(BLOCK, definition_of(_forward(cls)), reason)])
    warnings.warn(f"fusepass: {reason}{remedy}", stacklevel=_level_of_the_user())


def _level_of_the_user() -> int:
    """The caller's `stacklevel` for the nearest frame that is neither fusepass's nor a decorator's from contextlib."""
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in walk_stack(sys._getframe(1)))
    return 1 + len(list(takewhile({"fusepass", "contextlib"}.__contains__, packages)))


class _Search:
    """One walk down a model's tree."""

    def __init__(self, model: nn.Module) -> None:
        self._kinds = {module: kind_of(module) for module in model.modules() if _has_parts(module)}
        self._counts = Counter(self._kinds.values())
        self._stacks = {module for module in self._kinds if self._is_stack(module)}
        self.differing: dict[type[nn.Module], list[str]] = {}  # listed classes, with the switches that they lack

    def visit(
        self, module: nn.Module, is_listed: bool, in_known_package: bool
    ) -> Iterator[tuple[nn.Module, Switches | None]]:
        """The blocks in `module`, itself included.

        `is_listed` says that its parent holds it as one of several layers. In a known package only the table counts,
        since other modules there may loop over chunks. The search goes through torch.compile's wrapper of a stack,
        because some models call the stack without it in inference.
        """
        is_compiled, module = dynamo.is_compiled(module), dynamo.uncompiled(module)
        if dynamo.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            return
        if not _is_torchs(module):
            in_known_package = any(f"{type(module).__module__}.".startswith(f"{package}.") for package in KNOWN)
        entry = switches_of(module)
        if entry and (missing := entry.missing(module)):
            self.differing[type(module)] = missing
            return
        if entry.is_block if entry else not in_known_package and self._is_block(module, is_listed):
            if not is_compiled:
                yield module, entry
            if is_compiled or not entry:
                return
        siblings = Counter(map(type, _layers(module)))
        for child in module.children():
            is_layer = isinstance(module, nn.ModuleList) or siblings[type(child)] > 1
            yield from self.visit(child, is_layer, in_known_package or bool(entry))

    def _is_block(self, module: nn.Module, is_listed: bool) -> bool:
        """Whether it repeats, is more than one of torch's layers, and holds neither a stack nor a listed block."""
        if type(module).forward is nn.Module.forward:
            return False
        if not _has_parts(module):
            return is_listed and not _is_torchs(module) and next(module.parameters(), None) is not None
        if not is_listed and self._counts[self._kinds[module]] < 2:
            return False
        return not any(p in self._stacks or getattr(switches_of(p), "is_block", False) for p in module.modules())

    def _is_stack(self, module: nn.Module) -> bool:
        """Whether it is a container in which a kind of module with parts repeats, as layers and experts do."""
        kinds = [self._kinds[layer] for layer in _layers(module) if layer in self._kinds]
        return len(set(kinds)) < len(kinds)


def _layers(module: nn.Module) -> list[nn.Module]:
    """What a container holds. A layer that it holds twice is there twice."""
    if isinstance(module, nn.ModuleDict):
        return list(module.values())
    return list(module) if isinstance(module, nn.ModuleList | nn.Sequential) else []


def _forward(cls: type[nn.Module]) -> Any:
    """The class's `forward`. That of a TorchScript module is a descriptor, which raises without an instance."""
    return next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))


def _has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")
