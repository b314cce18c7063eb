"""`Switches`, which say how a class of module is made to run plain PyTorch code, and the registry of them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from inspect import Parameter
from itertools import takewhile
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusepass.patterns import PATTERNS


@dataclass(frozen=True)
class Switches:
    """What selects a module's unchunked, out-of-place PyTorch code. `register_block` explains the first five."""

    arguments: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    needs: Mapping[str, int] = field(default_factory=dict)
    in_place_flag: str | None = None
    writes: tuple[str | None, ...] = ()
    newer_arguments: Mapping[str, Any] = field(default_factory=dict)  # which a version may lack
    residual_flag: str | None = None  # with this and the in-place flag, the result is added to what it would overwrite
    inference_needs: Mapping[str, int] = field(default_factory=dict)  # for chunks that save nothing in training
    is_block: bool = True  # otherwise it is only switched, as a part of a block
    applies: Callable[[nn.Module], bool] = lambda module: True  # otherwise the module counts as not listed
    extra_keywords: tuple[str, ...] = ()  # those of the names above that `forward` takes through its `**kwargs`

    def missing(self, module: nn.Module) -> list[str]:
        """The arguments and attributes that this version of the module lacks."""
        flags = self.in_place_flag, self.residual_flag
        known = [*parameter_names(type(module)), *self.extra_keywords]
        absent = [name for name in (*self.arguments, *self.writes, *flags) if name and name not in known]
        return list(dict.fromkeys(absent + [name for name in self.attributes if not hasattr(module, name)]))


def _parameters(cls: type[nn.Module]) -> list[Parameter]:
    """The parameters of the class's `forward`, without `self`."""
    return list(inspect.signature(MethodType(cls.forward, cls)).parameters.values())


def parameter_names(cls: type[nn.Module]) -> list[str]:
    """The parameters that the class's `forward` has by name, in their order."""
    return [p.name for p in _parameters(cls) if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


class PlainCall(NamedTuple):
    """The arguments of a block's plain path, and what is to be done with its results."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    targets: tuple[Tensor | None, ...] = ()  # for each result, the tensor that the caller expects it in
    adds: bool = False  # to the targets, in place of overwriting them


class Switchboard:
    """Applies an entry to the calls of one class."""

    def __init__(self, cls: type[nn.Module], entry: Switches) -> None:
        names, parameters = parameter_names(cls), _parameters(cls)
        self._entry = entry
        self._positional = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._positional_only = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        newer = {name: value for name, value in entry.newer_arguments.items() if name in names}
        self.values = {**entry.arguments, **newer, **({entry.in_place_flag: False} if entry.in_place_flag else {})}

    def plain_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PlainCall:
        """The call with the switched values, each passed as the caller has passed its own."""
        if not self.values:
            return PlainCall(args, kwargs)
        entry = self._entry
        named: dict[Any, Any] = {**self._defaults, **dict(zip(self._positional, args, strict=False)), **kwargs}
        omitted = takewhile(named.__contains__, self._positional_only[len(args) :])
        given, keywords = [*args, *(named[name] for name in omitted)], dict(self.values)
        for at, name in enumerate(self._positional[: len(given)]):
            given[at] = keywords.pop(name, given[at])
        targets = tuple(map(named.get, entry.writes)) if named.get(entry.in_place_flag) else ()
        return PlainCall(tuple(given), kwargs | keywords, targets, bool(targets and named.get(entry.residual_flag)))


REGISTERED: dict[str, Switches] = {}  # users' entries, by the class's full name


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def register_block(
    cls: type[nn.Module],
    *,
    arguments: Mapping[str, Any] | None = None,
    attributes: Mapping[str, Any] | None = None,
    needs: Mapping[str, int] | None = None,
    in_place_flag: str | None = None,
    writes: tuple[str | None, ...] | str = (),
) -> None:
    """Tells later calls of `compile_blocks` that `cls` is a block, and what selects its plain PyTorch code.

    Args:
        cls: the class. The entry also holds for subclasses that keep its `forward`, and replaces any earlier one.
        arguments: values that replace the caller's for these parameters of `forward`.
        attributes: values that the block's attributes have during its call. A function stands for a method.
        needs: how many sites of each pattern must fuse. With fewer, the block runs as it would without fusepass.
        in_place_flag: the parameter with which a caller asks for writes in place. It is switched to False.
        writes: for each result, the parameter that the caller then expects it in, or None.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_block takes a subclass of nn.Module, not {cls!r}")
    for label, mapping in {"arguments": arguments, "attributes": attributes, "needs": needs}.items():
        if not isinstance(mapping, Mapping | None):
            raise TypeError(f"`{label}` must be a dict, not {type(mapping).__name__}")
    arguments, attributes, needs = dict(arguments or {}), dict(attributes or {}), dict(needs or {})
    writes = (writes,) if isinstance(writes, str) else tuple(writes)
    if any(writes) and not in_place_flag:
        raise ValueError("`writes` needs an `in_place_flag`")
    names = parameter_names(cls)
    others = tuple(name for name in (*arguments, *writes, in_place_flag) if name and name not in names)
    if others and not any(p.kind is p.VAR_KEYWORD for p in _parameters(cls)):
        raise ValueError(f"{cls.__name__}.forward has no parameter {others[0]!r}; it has {', '.join(names)}")
    for name, count in needs.items():
        if name not in PATTERNS:
            raise ValueError(f"needs: unknown pattern {name!r}; the patterns are {', '.join(PATTERNS)}")
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"needs: the count of {name} sites must be a positive integer, not {count!r}")
    REGISTERED[full_name(cls)] = Switches(arguments, attributes, needs, in_place_flag, writes, extra_keywords=others)
