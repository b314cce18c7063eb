"""Lets the layers of a transformers model share their graphs, though each has its own entry in the KV cache.

Dynamo takes `layer_idx` for a symbol, but `cache.layers[layer_idx]` would tie the graph to its value. So during a
block's call, the cache's list gives way to a view in which that block's entry is an attribute. The graph then only
guards that the two indices are equal. The view holds what the list does at every index, so a block that reads another
layer's entry gets it, and at worst needs a graph of its own.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn


def layer_index(block: nn.Module) -> int | None:
    """The index under which the block is likely to look for its entry."""
    indices = (vars(part).get("layer_idx") for part in block.modules())
    return next((index for index in indices if type(index) is int and index >= 0), None)


def single_out(values: Iterable[Any], index: int, undo: ExitStack) -> None:
    """Gives each cache among the values views for this layer, until `undo` closes. That writes their changes back."""
    cache_class = getattr(sys.modules.get("transformers.cache_utils"), "Cache", ())
    for value in values:
        if cache_class not in type(value).__mro__:
            continue
        attributes = vars(value)
        for name, container, view in ("layers", list, _Layers), ("is_updated", dict, _Flags):
            if type(attributes.get(name)) is container:
                attributes[name] = view(attributes[name], index)
                undo.callback(_put_back, attributes, name, attributes[name])
        if "self_attention_cache" in attributes:
            single_out((value.self_attention_cache, value.cross_attention_cache), index, undo)


def _put_back(attributes: dict[str, Any], name: str, view: "_Layers | _Flags") -> None:
    view.write_back()
    if attributes.get(name) is view:
        attributes[name] = view.real


class _Layers(Sequence[Any]):
    """A view of a cache's list of layers. A cache that was made without a configuration appends them as it goes."""

    def __init__(self, real: list[Any], position: int) -> None:
        self.real, self.position, self.length = real, position, len(real)
        self.own = real[position] if position < len(real) else None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter([self[at] for at in range(self.length)])

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return list(self)[at]
        at = self._from_the_start(at)
        return self.own if at == self.position else self.real[at]

    def __setitem__(self, at: int, layer: Any) -> None:
        at = self._from_the_start(at)
        if at == self.position:
            self.own = layer
        else:
            self.real[at] = layer

    def append(self, layer: Any) -> None:
        if self.length == self.position:
            self.own = layer
        else:
            self.write_back()
            self.real.append(layer)
        self.length += 1

    def write_back(self) -> None:
        if self.position < len(self.real):
            self.real[self.position] = self.own
        elif self.position < self.length:
            self.real.append(self.own)

    def _from_the_start(self, at: int) -> int:
        if at < -self.length or at >= self.length:
            raise IndexError("list index out of range")
        return at + self.length if at < 0 else at


class _Flags(Mapping[int, Any]):
    """A view of the dict in which an encoder-decoder's cache notes which layers hold the encoder's keys."""

    def __init__(self, real: dict[int, Any], position: int) -> None:
        self.real, self.position = real, position
        self.has_own, self.own = position in real, real.get(position)

    def __len__(self) -> int:
        self.write_back()
        return len(self.real)

    def __iter__(self) -> Iterator[int]:
        self.write_back()
        return iter(self.real)

    def __getitem__(self, at: int) -> Any:
        return self.own if at == self.position and self.has_own else self.real[at]

    def __setitem__(self, at: int, flag: Any) -> None:
        if at == self.position:
            self.has_own, self.own = True, flag
        else:
            self.real[at] = flag

    def get(self, at: int, default: Any = None) -> Any:
        if at == self.position:
            return self.own if self.has_own else default
        return self.real.get(at, default)

    def write_back(self) -> None:
        if self.has_own:
            self.real[self.position] = self.own
