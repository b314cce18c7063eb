"""Finds the blocks of a model: those that the table lists, and elsewhere the outermost modules that repeat."""

import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from fusepass._torch import dynamo
from fusepass.backend.blocks.known import KNOWN
from fusepass.backend.blocks.switches import REGISTERED, Switches, full_name
from fusepass.report import BLOCK, Site, definition_of, publish

_LISTED = {f"{package}.{path}": entry for package, entries in KNOWN.items() for path, entry in entries.items()}


def switches_of(module: nn.Module) -> Switches | None:
    """The entry of the module's class, or of the base class whose `forward` it runs."""
    for cls in type(module).__mro__:
        entry = REGISTERED.get(full_name(cls)) or _LISTED.get(full_name(cls))
        if entry or "forward" in vars(cls):
            return entry
    return None


def kind_of(module: nn.Module) -> tuple[object, ...]:
    """What blocks have in common if they may share their graphs: the class, and the parameters' names and shapes."""
    shapes = ((name, None if nn.parameter.is_lazy(p) else p.shape) for name, p in module.named_parameters())
    return type(module), *shapes


def find_blocks(model: nn.Module) -> list[tuple[nn.Module, Switches | None]]:
    """The blocks that are not yet compiled, each with its entry if it has one."""
    search = _Search(model)
    found = dict(search.visit(model, is_listed=False, in_known_package=False))
    for cls, missing in search.differing.items():
        reason = f"this version of {cls.__name__} has no {', '.join(missing)}, so it is left as it is"
        publish([Site(BLOCK, definition_of(cls.forward), reason)])
        warnings.warn(f"fusepass: {reason}. `fusepass.register_block` can describe it.", stacklevel=3)
    if not (found or search.differing or any(map(dynamo.is_compiled, model.modules()))):
        reason = f"{type(model).__name__} has no repeated blocks: use torch.compile(model, backend='fusepass')"
        publish([Site(BLOCK, definition_of(type(model).forward), reason)])
        warnings.warn(f"fusepass: {reason}", stacklevel=3)
    return list(found.items())


class _Search:
    """One walk down a model's tree."""

    def __init__(self, model: nn.Module) -> None:
        self._counts = Counter(kind_of(module) for module in model.modules() if _has_parts(module))
        self.differing: dict[type[nn.Module], list[str]] = {}  # listed classes, with the switches that they lack

    def visit(
        self, module: nn.Module, is_listed: bool, in_known_package: bool
    ) -> Iterator[tuple[nn.Module, Switches | None]]:
        """The blocks in `module`, itself included.

        `is_listed` says that its parent holds it as one of several layers. In a known package only the table counts,
        since other modules there may loop over chunks.
        """
        if dynamo.is_compiled(module) or isinstance(module, torch.jit.ScriptModule):
            return
        home = type(module).__module__
        if not home.startswith("torch."):
            in_known_package = any(f"{home}.".startswith(f"{package}.") for package in KNOWN)
        if entry := switches_of(module):
            if missing := entry.missing(module):
                self.differing[type(module)] = missing
                return
            if entry.is_block:
                yield module, entry
            in_known_package = True
        elif not in_known_package and _is_whole(module) and (is_listed or self._counts[kind_of(module)] > 1):
            yield module, None
            return
        siblings = Counter(map(type, module.children()))
        for child in module.children():
            in_sequence = isinstance(module, nn.Sequential) and siblings[type(child)] > 1
            yield from self.visit(child, isinstance(module, nn.ModuleList) or in_sequence, in_known_package)


def _has_parts(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_whole(module: nn.Module) -> bool:
    """Whether it can be one block: it is called, has parts, and holds neither a stack of layers nor a listed block."""
    if type(module).forward is nn.Module.forward or not _has_parts(module):
        return False
    return not any(_is_stack(part) or getattr(switches_of(part), "is_block", False) for part in module.modules())


def _is_stack(module: nn.Module) -> bool:
    """Whether it is a container of several layers of one class."""
    layers = list(module.children()) if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) else []
    return len(layers) > 1 and len(set(map(type, layers))) == 1 and _has_parts(layers[0])
