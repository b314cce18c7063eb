"""`Switches`, which say how a class of module is made to run plain PyTorch code, and the registry of them."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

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
    kept_chunks: str | None = None  # a chunk size that no kernel replaces. It is dropped only if it covers all the rows
    is_block: bool = True  # otherwise it is only switched, as a part of a block

    def missing(self, module: nn.Module) -> list[str]:
        """The arguments and attributes that this version of the module lacks."""
        flags = self.in_place_flag, self.residual_flag, self.kept_chunks
        known = parameter_names(type(module))
        absent = [name for name in (*self.arguments, *self.writes, *flags) if name and name not in known]
        return list(dict.fromkeys(absent + [name for name in self.attributes if not hasattr(module, name)]))


def parameter_names(cls: type[nn.Module]) -> list[str]:
    """The parameters of the class's `forward`, in their order."""
    return list(inspect.signature(cls.forward).parameters)[1:]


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
    writes = (writes,) if isinstance(writes, str) else tuple(writes)
    if any(writes) and not in_place_flag:
        raise ValueError("`writes` needs an `in_place_flag`")
    names = parameter_names(cls)
    for name in (*(arguments or {}), *writes, in_place_flag):
        if name and name not in names:
            raise ValueError(f"{cls.__name__}.forward has no parameter {name!r}; it has {', '.join(names)}")
    for name in needs or {}:
        if name not in PATTERNS:
            raise ValueError(f"needs: unknown pattern {name!r}; the patterns are {', '.join(PATTERNS)}")
    given = (dict(mapping or {}) for mapping in (arguments, attributes, needs))
    REGISTERED[full_name(cls)] = Switches(*given, in_place_flag, writes)  # type: ignore[arg-type, call-arg, misc]
